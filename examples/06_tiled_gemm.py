"""A tiled tensor-core GEMM: a workgroup streams both factors through shared memory, and its waves share them."""

import numpy as np

import tilewright as tw
from tilewright import ir


def tiled_gemm(rows=128, columns=64, depth=32, threads=256):
    """The kernel for one size of tile, and a function that counts its workgroups."""

    def stage(k, source, top, left, tile, width):
        """The workgroup copies a block into `width` columns of a tile, 16 bytes at a time."""
        run = 16 // source.dtype.size
        for piece in k.range(k.thread, tile.shape[0] * width // run, k.threads):
            row, column = piece // (width // run), piece % (width // run) * run
            tile[row, column] = source.checked.load((top + row, left + column), run)

    @ir.kernel(threads=threads)
    def gemm(k, a: ir.In, b: ir.In, out: ir.Out):
        pad = 16 // a.dtype.size  # so that the rows which one fragment load reads fall in different banks
        a_tile = k.shared("a_tile", a.dtype, (rows, depth + pad))
        b_tile = k.shared("b_tile", b.dtype, (depth, columns + pad))
        down, across = divmod(k.group, (out.shape[1] + columns - 1) // columns)
        top, left = down * rows, across * columns

        # The waves stand in two columns. A chip with wider waves has fewer, and each takes more rows.
        wave_rows, wave_columns = rows // (k.threads // k.wave_size // 2), columns // 2
        wave_top, wave_left = k.wave // 2 * wave_rows, k.wave % 2 * wave_columns
        a_part, b_part, sums = k.fragments(a.dtype, wave_rows, wave_columns, depth)

        for step in k.range(0, a.shape[1], depth):
            stage(k, a, top, step, a_tile, depth)
            stage(k, b, step, left, b_tile, columns)
            k.barrier()  # the tiles are full
            a_part.load(a_tile, (wave_top, 0))
            b_part.load(b_tile, (0, wave_left))
            sums.mma(a_part, b_part)
            k.barrier()  # every wave has read them

        sums.store(out.checked, (top + wave_top, left + wave_left))

    return gemm, lambda out: -(-out.shape[0] // rows) * -(-out.shape[1] // columns)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in [(150, 72), (72, 88)])
    gemm, groups_for = tiled_gemm()

    for target in ("sim:sm_80", "sim:gfx942", "sim:gfx1100"):
        out = np.full((150, 88), np.nan, np.float16)
        gemm(a, b, out, groups=groups_for(out), target=target)
        assert tw.check.verify(a, b, out)

    assembly = gemm.compile(a, b, out, target="sm_90").assembly()
    print(assembly.count("mma.sync"), "mma.sync and", assembly.count("ldmatrix"), "ldmatrix for each step of K")
