"""Quantising: which launches do it, and how each cuts up the matrices.

By the largest magnitudes it is one launch wherever a block stays in the cache. Larger blocks take three: the maxima of
their parts go to the workspace, the scales are found from those, and the values are then encoded. A search takes one
launch for the scales, and one for the codes.

Codes are a `Matrix` with the shape of the values and a `scale`. Results are new arrays with contiguous rows.
"""

from dataclasses import replace
from math import gcd, prod

from tilewright.arrays.dtypes import e2m1, e2m1x2, f32, f64
from tilewright.arrays.view import contiguous_strides
from tilewright.formats.format import WHOLE, Block
from tilewright.integers import ceil_div
from tilewright.kernels.operands import batch_arguments
from tilewright.kernels.quantize.bodies import ScaleFinding, encode_values, find_scales
from tilewright.kernels.quantize.cells import AxisCut, CellGrid, ThreadTile
from tilewright.kernels.quantize.search import RUN, Search, search_scales
from tilewright.kernels.tensor import address_of, matrix_arguments
from tilewright.matrix import Access, Matrix
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import WORKSPACE, Argument, KernelSpec, Launch, Schedule

_THREADS = 256
_LOADS = 4  # in flight for each work-item of a GPU; twice as many if they are of single elements or pairs
_STEPS = 8  # over a cell on a GPU. A longer cell would have left the cache by its second sweep, and leaves SMs idle
_CPU_CELL = (128, 1 << 16)  # the most rows, and values, of a cell on a CPU, for the same reasons
_LONG_RUNS = 128  # a row of a cell with this many runs has several for each lane of a wave
_SEARCHERS = 64  # in a workgroup; few, so that a weight with a scale for each row still spreads over the SMs
_CPU_SEARCHED, _SECONDS_A_SEARCHED_VALUE = 1 << 14, 5e-9  # values in a thread's share


def quantizing(x: Matrix, data: Matrix, block: Block | None, chip: Chip) -> Schedule:
    """By the largest magnitudes. Without a `block`, one scale serves the whole batch."""
    if block is None and (0 in x.shape or (_is_flat(x) and _is_flat(data))):
        x, data = _flat(x), _flat(data)
    assert data.scale
    return _scaling(x, data.scale, data.dtype.plain.largest, block, chip, data)


def measuring(x: Matrix, scale: Matrix, largest: float, chip: Chip) -> Schedule:
    """The one scale that takes the largest magnitude of a batch to `largest`."""
    return _scaling(_flat(x) if 0 in x.shape or _is_flat(x) else x, scale, largest, None, chip)


def searching(
    x: Matrix, data: Matrix, block: Block, tensor_scale: Matrix | None, chip: Chip, *, tries_all: bool
) -> tuple[Launch, ...]:
    """A block is a stretch of one row or of one column."""
    assert data.scale
    lines, found = (x, data) if block[0] == 1 else (x.transposed, data.transposed)
    (*batch, rows, columns), side = lines.shape, block[block[0] == 1]
    side, across = (columns, 1) if side == WHOLE else (side, ceil_div(columns, side))
    if not (blocks := prod(batch) * rows * across):
        return ()
    scale, zero = (Access(q.dtype, None, None, row_major=True) if q else None for q in (found.scale, found.zero))
    assert scale
    codes = e2m1x2 if data.dtype is e2m1 else data.dtype
    config = Search(_read(lines, chip), scale, zero, codes, columns % RUN != 0, tries_all, len(batch))
    threads, share = (1, ceil_div(_CPU_SEARCHED, side or 1)) if isinstance(chip, Cpu) else (_SEARCHERS, _SEARCHERS)
    arguments = matrix_arguments("x", lines) | batch_arguments(tuple(batch))
    for name, qparam in zip(("scale", "zero"), found.qparams, strict=False):
        arguments |= matrix_arguments(name, qparam)
    arguments |= {"rows": rows, "columns": columns, "side": side, "across": across, "blocks": blocks, "share": share}
    shared: dict[str, Argument] = {"tensor_scale": address_of(tensor_scale)} if tensor_scale else {}
    kernel, seconds = KernelSpec(search_scales, (config,), threads), prod(x.shape) * _SECONDS_A_SEARCHED_VALUE
    search = Launch(kernel, ceil_div(blocks, share), arguments | shared, seconds=seconds)
    return (search, _encoding(x, data, chip, shared)) if columns else (search,)


def _scaling(
    x: Matrix, scale: Matrix, largest: float, block: Block | None, chip: Chip, data: Matrix | None = None
) -> Schedule:
    """With `data` it also writes the codes."""
    sides, packing = block or (WHOLE, WHOLE), data.block if data else (1, 1)
    blocks = _blocks_as_cells(x, sides, packing, chip)
    if 0 in x.shape:  # a whole axis has a scale, however short it is
        return Schedule((_finding(blocks, x, scale, largest, chip),) if blocks.count else ())
    parts = _parted(blocks)
    if parts is blocks and (block or not blocks.batch):
        if data and (blocks.rows.side % packing[0] or blocks.patch.width % packing[1]):  # a byte spans two cells
            return Schedule((_finding(blocks, x, scale, largest, chip), _encoding(x, data, chip)))
        return Schedule((_finding(blocks, x, scale, largest, chip, data),))

    dtype, shape = f64 if x.dtype is f64 else f32, (*parts.batch, parts.rows.results, parts.columns.results)
    maxima = Matrix(WORKSPACE, dtype, shape, contiguous_strides(shape), alignment=dtype.size)
    launches = [_finding(parts, x, maxima, None, chip)]
    if block is None:
        maxima, scale = _flat(maxima), replace(scale, shape=(1, 1), strides=(0, 0))
    rows, columns = (WHOLE if side == WHOLE else cut.parts for side, cut in zip(sides, parts.cuts, strict=True))
    launches.append(_finding(_blocks_as_cells(maxima, (rows, columns), (1, 1), chip), maxima, scale, largest, chip))
    launches += [_encoding(x, data, chip)] if data else []
    return Schedule(tuple(launches), prod(shape) * dtype.size)


def _is_flat(matrix: Matrix) -> bool:
    dense = zip(matrix.elements, matrix.strides, contiguous_strides(matrix.elements), strict=True)
    return matrix.block[0] == 1 and all(stride == wanted for size, stride, wanted in dense if size > 1)


def _flat(matrix: Matrix) -> Matrix:
    """A contiguous matrix as one row. If it has a scale, that is a single one."""
    scale = matrix.scale and replace(matrix.scale, shape=(1, 1), strides=(0, 0), block=(1, 1))
    return replace(matrix, shape=(1, prod(matrix.shape)), strides=(0, 1), scale=scale)


def _read(matrix: Matrix, chip: Chip) -> Access:
    """A CPU loads as fast from any address, and so needs no kernel for each alignment."""
    return matrix.access.unaligned if isinstance(chip, Cpu) else matrix.access


def _written(matrix: Matrix) -> Access:
    scale, zero = (each.broadcast_access if each else None for each in (matrix.scale, matrix.zero))
    return Access(matrix.dtype, None, 1, row_major=True, block=matrix.block, scale=scale, zero=zero)


def _threads(chip: Chip) -> int:
    return 1 if isinstance(chip, Cpu) else _THREADS


def _widest(source: Matrix, packing: Block, chip: Chip) -> int:
    """The values in a run. A GPU has no masked vector loads, so there a row must be made of whole runs."""
    if isinstance(chip, Cpu):
        return 2 * chip.lanes(f32)
    return max(source.access.vector, packing[1])


def _patch(width: int, chip: Chip, *, along: bool) -> ThreadTile:
    """Its runs lie `along` one row, or else one under the other."""
    if isinstance(chip, Cpu):
        return ThreadTile(1 if along else 2, 1, width, ragged=width > 1)
    loads = _LOADS if width > 2 else 2 * _LOADS
    return ThreadTile(1, loads, width, ragged=False) if along else ThreadTile(loads, 1, width, ragged=False)


def _blocks_as_cells(x: Matrix, block: Block, packing: Block, chip: Chip) -> CellGrid:
    """A cell is one block, or as many small ones as a patch covers."""
    columns, width = block[1], _widest(x, packing, chip)
    if columns != WHOLE and width % columns:
        width = gcd(width, columns)
    patch = _patch(width, chip, along=packing[0] == 1 and (columns == WHOLE or columns >= _LONG_RUNS * width))

    def cut(size: int, side: int, covered: int) -> AxisCut:
        if side == WHOLE:
            return AxisCut(size, 1, size)
        blocks = 1 if covered % side else covered // side
        return AxisCut(size, ceil_div(size, blocks * side), blocks * side, blocks)

    rows, across = map(cut, x.shape[-2:], block, (patch.rows, width))
    return CellGrid(x.shape[:-2], rows, across, patch, _threads(chip))


def _parted(blocks: CellGrid) -> CellGrid:
    """With cells that are too large cut into parts of half the largest size, as long as they can be."""
    step_rows, step_columns = blocks.step
    down, across = ceil_div(blocks.rows.extent, step_rows), ceil_div(blocks.columns.extent, step_columns)
    tallest = steps = _STEPS
    if blocks.threads == 1:
        tallest, steps = _CPU_CELL[0] // step_rows, _CPU_CELL[1] // (step_rows * step_columns)
    if down <= tallest and down * across <= steps:
        return blocks
    across = min(across, steps // 2)
    down = min(steps // across, tallest) // 2
    rows, columns = blocks.rows.parted(down * step_rows), blocks.columns.parted(across * step_columns)
    return replace(blocks, rows=rows, columns=columns)


def _finding(
    tiling: CellGrid, x: Matrix, scale: Matrix, largest: float | None, chip: Chip, data: Matrix | None = None
) -> Launch:
    """Without the `largest` code it stores maxima in place of scales. With `data` it also writes the codes."""
    scales, codes = _written(replace(scale, block=(1, 1))), _written(replace(data, scale=None)) if data else None
    blocks = (tiling.rows.blocks, tiling.columns.blocks)
    config = ScaleFinding(_read(x, chip), scales, codes, largest, tiling.patch, blocks, len(tiling.batch))
    arguments = matrix_arguments("x", x) | matrix_arguments("scale", scale)
    kernel = KernelSpec(find_scales, (config,), tiling.threads)
    return tiling.launch(kernel, arguments | (matrix_arguments("data", data) if data else {}))


def _encoding(x: Matrix, data: Matrix, chip: Chip, more: dict[str, Argument] | None = None) -> Launch:
    """A cell is one step of a wave, or a few pages of a CPU's rows."""
    (*batch, rows, columns), width = x.shape, _widest(x, data.block, chip)
    patch = _patch(width, chip, along=rows == 1)
    side = (_LONG_RUNS if isinstance(chip, Cpu) else chip.wave_size) * patch.runs * width
    cuts = AxisCut(rows, ceil_div(rows, patch.rows), patch.rows), AxisCut(columns, ceil_div(columns, side), side)
    tiling = CellGrid(tuple(batch), *cuts, patch, _threads(chip))
    kernel = KernelSpec(encode_values, (_read(x, chip), _written(data), patch, len(batch)), tiling.threads)
    return tiling.launch(kernel, matrix_arguments("x", x) | matrix_arguments("data", data) | (more or {}))
