"""Quantising and dequantising: which launches do it, and how each cuts up the matrices.

Quantising is one launch wherever a block stays in the cache. Larger blocks take three: the maxima of their
parts go to the workspace, the scales are found from those, and the values are then encoded.

Codes are a `Matrix` with the shape of the values and a `scale`. Results are new arrays with contiguous rows.
"""

from dataclasses import replace
from math import gcd, prod

from tilewright.arrays.dtypes import DType, f32, f64
from tilewright.arrays.view import ALIGNMENT, contiguous_strides
from tilewright.formats.format import WHOLE, Block
from tilewright.integers import ceil_div
from tilewright.kernels.quantize.bodies import ScaleSearch, find_scales, recode
from tilewright.kernels.quantize.cells import AxisCut, CellGrid, ThreadTile
from tilewright.kernels.tensor import matrix_arguments
from tilewright.matrix import Access, Matrix
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import WORKSPACE, KernelSpec, Launch, Schedule

_THREADS = 256
_LOADS = 4  # in flight for each work-item of a GPU; twice as many if they are of single elements or pairs
_STEPS = 8  # over a cell on a GPU. A longer cell would have left the cache by its second sweep, and leaves SMs idle
_CPU_CELL = (128, 1 << 16)  # the most rows, and values, of a cell on a CPU, for the same reasons
_LONG_RUNS = 128  # a row of a cell with this many runs has several for each lane of a wave


def quantizing(x: Matrix, data: Matrix, block: Block | None, chip: Chip) -> Schedule:
    """Without a `block`, one scale serves the whole batch."""
    if block is None and (0 in x.shape or (_is_flat(x) and _is_flat(data))):
        x, data = _flat(x), _flat(data)
    assert data.scale
    scale, element, sides = data.scale, data.dtype.plain, block or (WHOLE, WHOLE)
    blocks = _blocks_as_cells(x, sides, data.block, chip)
    if 0 in x.shape:  # a whole axis has a scale, however short it is
        return Schedule((_finding(blocks, x, scale, element, chip),) if blocks.count else ())
    parts = _parted(blocks)
    if parts is blocks and (block or not blocks.batch):
        if blocks.rows.side % data.block[0] or blocks.patch.width % data.block[1]:  # a byte spans two cells
            return Schedule((_finding(blocks, x, scale, element, chip), _recoding(x, data, chip)))
        return Schedule((_finding(blocks, x, scale, element, chip, data),))

    dtype, shape = f64 if x.dtype is f64 else f32, (*parts.batch, parts.rows.results, parts.columns.results)
    maxima = Matrix(WORKSPACE, dtype, shape, contiguous_strides(shape), alignment=dtype.size)
    launches = [_finding(parts, x, maxima, None, chip)]
    if block is None:
        maxima, scale = _flat(maxima), replace(scale, shape=(1, 1), strides=(0, 0))
    rows, columns = (WHOLE if side == WHOLE else cut.parts for side, cut in zip(sides, parts.cuts, strict=True))
    launches.append(_finding(_blocks_as_cells(maxima, (rows, columns), (1, 1), chip), maxima, scale, element, chip))
    return Schedule((*launches, _recoding(x, data, chip)), prod(shape) * dtype.size)


def dequantizing(data: Matrix, out: Matrix, chip: Chip) -> Schedule:
    assert data.scale
    if _is_flat(data) and not any(data.scale.strides):
        data, out = _flat(data), _flat(out)
    return Schedule(() if 0 in out.shape else (_recoding(data, out, chip),))


def _is_flat(matrix: Matrix) -> bool:
    dense = zip(matrix.elements, matrix.strides, contiguous_strides(matrix.elements), strict=True)
    return matrix.block[0] == 1 and all(stride == wanted for size, stride, wanted in dense if size > 1)


def _flat(matrix: Matrix) -> Matrix:
    """A contiguous matrix as one row. If it has a scale, that is a single one."""
    scale = matrix.scale and replace(matrix.scale, shape=(1, 1), strides=(0, 0), block=(1, 1))
    return replace(matrix, shape=(1, prod(matrix.shape)), strides=(0, 1), scale=scale)


def _read(matrix: Matrix, chip: Chip) -> Access:
    """A CPU loads as fast from any address, and so needs no kernel for each alignment."""
    access = matrix.access.unaligned if isinstance(chip, Cpu) else matrix.access
    return replace(access, scale=_scale_access(matrix))


def _written(matrix: Matrix) -> Access:
    return Access(matrix.dtype, None, 1, row_major=True, block=matrix.block, scale=_scale_access(matrix))


def _scale_access(matrix: Matrix) -> Access | None:
    return matrix.scale.broadcast_access if matrix.scale else None


def _threads(chip: Chip) -> int:
    return 1 if isinstance(chip, Cpu) else _THREADS


def _widest(source: Matrix, packing: Block, chip: Chip) -> int:
    """The values in a run. A GPU has no masked vector loads, so there a row must be made of whole runs."""
    if isinstance(chip, Cpu):
        return 2 * chip.lanes(f32)
    return max(source.access.vector * source.block[1], packing[1])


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
    tiling: CellGrid, x: Matrix, scale: Matrix, element: DType | None, chip: Chip, data: Matrix | None = None
) -> Launch:
    """Without an `element` type it stores maxima in place of scales. With `data` it also writes the codes."""
    scales, codes = _written(replace(scale, block=(1, 1))), _written(replace(data, scale=None)) if data else None
    blocks = (tiling.rows.blocks, tiling.columns.blocks)
    config = ScaleSearch(_read(x, chip), scales, codes, element, tiling.patch, blocks, len(tiling.batch))
    arguments = matrix_arguments("x", x) | matrix_arguments("scale", scale)
    kernel = KernelSpec(find_scales, (config,), tiling.threads)
    return tiling.launch(kernel, arguments | (matrix_arguments("data", data) if data else {}))


def _recoding(source: Matrix, target: Matrix, chip: Chip) -> Launch:
    """A cell is one step of a wave, or a few pages of a CPU's rows."""
    (*batch, rows, columns), packing = source.shape, max(source.block, target.block)
    width, lanes = _widest(source, packing, chip), _LONG_RUNS
    if not isinstance(chip, Cpu):
        width, lanes = min(width, ALIGNMENT // target.dtype.size), chip.wave_size
    patch = _patch(width, chip, along=rows == 1)
    side = lanes * patch.runs * width
    cuts = AxisCut(rows, ceil_div(rows, patch.rows), patch.rows), AxisCut(columns, ceil_div(columns, side), side)
    tiling = CellGrid(tuple(batch), *cuts, patch, _threads(chip))
    kernel = KernelSpec(recode, (_read(source, chip), _written(target), patch, len(batch)), tiling.threads)
    return tiling.launch(kernel, matrix_arguments("source", source) | matrix_arguments("target", target))
