"""Lines of 16-bit values with an odd pitch, as attention's scores have, without a load for each value."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from tilewright.arrays.dtypes import i32, i64, u8, u16, u32, u64
from tilewright.builder import Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.kernels.gpu.loaders import CopyLoader, OperandTile
from tilewright.kernels.tensor import Tensor
from tilewright.problem import Gemm
from tilewright.targets.launch import Argument


def shifted(tiles: tuple[OperandTile, OperandTile]) -> tuple[OperandTile, OperandTile]:
    """Those that gain. Lines that are aligned to four bytes are better copied asynchronously."""

    def one(tile: OperandTile) -> OperandTile:
        access = tile.access
        is_plain = tile.dtype.bits == 16 and not (tile.codes or access.indirect or access.is_dual or access.is_encoded)
        return replace(
            tile, is_shifted=is_plain and access.vector == 1 and 1 in (access.row_stride, access.column_stride)
        )

    return one(tiles[0]), one(tiles[1])


def span_arguments(problem: Gemm) -> dict[str, Argument]:
    """What `_is_in_array` reads."""
    spans = {"a": problem.a.span, "b": problem.b.span}
    return {f"{name}.end{side}": end for name, span in spans.items() for side, end in enumerate(span)}


class ShiftingLoader(CopyLoader):
    """A run is cut out of the two aligned pieces of 16 bytes that it lies in.

    All of a work-item's runs are shifted alike, since they lie a multiple of eight lines apart.
    """

    def _fetch_runs(self, source: Tensor, target: SharedMatrix, extent: tuple[Value, Value]) -> Callable[[], None]:
        k, tile = self._k, self._tile
        line, position = divmod(k.thread * tile.vector, tile.length)
        lowers, left = range(0, tile.lines, k.threads * tile.vector // tile.length), extent[1] - position
        assert lowers.step % 8 == 0
        mine = source.starting_at(line, position)
        offset = k.index(mine.origin.address() % VECTOR_BYTES)
        starts = [mine.at(lower, 0).cast(u8) + -offset for lower in lowers]
        fits = _is_in_array(starts[0], starts[-1] + 2 * VECTOR_BYTES)
        needed = {0: left > 0, VECTOR_BYTES: left > (VECTOR_BYTES - offset) // tile.dtype.size}
        held = [
            [k.machine.load_vector(start + more, fits & (extent[0] - line > lower) & needed[more]) for more in needed]
            for lower, start in zip(lowers, starts, strict=True)
        ]

        def by_pieces() -> None:
            kept = k.select(k.constant(range(tile.vector), i32) < left, k.constant(0xFFFF, u16), 0).bitcast(u32)
            for lower, (low, high) in zip(lowers, held, strict=True):
                run = (_piece_at(low, high, offset) & kept).bitcast(tile.dtype)
                target.at(line, position).pointer(lower * target.pitch).store(run, align=VECTOR_BYTES)

        def by_elements() -> None:
            for number in k.range(line, tile.lines, lowers.step):
                run = source.read(number, position, tile.vector, tile.dtype, k.select(number < extent[0], left, 0))
                target.at(number, position).pointer().store(run, align=VECTOR_BYTES)

        return lambda: k.branch(fits, by_pieces, by_elements)


def _is_in_array(start: Pointer, end: Pointer) -> Value:
    """At the two ends of an array, a piece may hold bytes that are not its own."""
    k, name = start.k, start.name
    low, high = (k.pointer(name, u8).address() + k.argument(f"{name}.end{side}", i64) for side in (0, 1))
    return (start.address() >= low) & (end.address() <= high)


def _piece_at(low: Value, high: Value, offset: Value) -> Value:
    """The four words that start `offset` bytes into the first of two neighbouring pieces."""
    k, words = low.k, [*low.bitcast(u32), *high.bitcast(u32)]
    for step in (2, 1):
        words = [k.select(offset & 4 * step != 0, far, near) for near, far in zip(words, words[step:], strict=False)]
    bits = (offset % 4 * 8).to(u64)
    return k.vector([((x.to(u64) | y.to(u64) << 32) >> bits).to(u32) for x, y in pairwise(words)])
