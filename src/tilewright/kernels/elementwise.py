"""The element-wise family: one expression of tensors and scalars, in one pass, on any device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import and_

from tilewright.arrays.dtypes import f32, i64
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.graph.expression import Expression, Input, Scalar
from tilewright.graph.lowering import lower
from tilewright.integers import ceil_div, next_power_of_two
from tilewright.kernels.leaves import Run, named_tensors, scalar, scalar_arguments
from tilewright.kernels.operands import batch_arguments, batch_coordinates
from tilewright.kernels.tensor import Tensor, matrix_arguments, vector_alignment
from tilewright.matrix import Access, Matrix
from tilewright.problem import merge_batch
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import Argument, KernelSpec, Launch

_THREADS, _MOST_THREADS, _MOST_GROUPS = 256, 1024, 2**31 - 1
_CPU_TILE, _CPU_BYTES_A_SECOND, _CPU_NODES_A_SECOND = 16384, 1e10, 2e10
_TURNED = (64, 64)  # the macro tile for inputs that lie the other way


@dataclass(frozen=True)
class Tiles:
    macro: Place  # the rows and columns of a workgroup
    thread: Place  # and those of a work-item, which lie together
    staged: tuple[str, ...] = ()  # the inputs that pass through shared memory

    @property
    def work_items(self) -> int:
        return prod(self.macro) // prod(self.thread)


def elementwise(
    k: Builder, expression: Expression, accesses: tuple[tuple[str, Access], ...], batch_rank: int, tiles: Tiles
) -> None:
    """A workgroup takes one macro tile. The expression stores its own results."""
    extent = rows, columns = k.argument("rows", i64), k.argument("columns", i64)
    rest, across = divmod(k.group, k.argument("across"))
    matrix, down = divmod(rest, k.argument("down"))
    top, left = down.to(i64) * tiles.macro[0], across.to(i64) * tiles.macro[1]
    batch, nodes = batch_coordinates(matrix, batch_rank), expression.walk()
    k.machine.await_earlier_kernels(k)
    tensors = {name: x.matrix(batch) for name, x in named_tensors(k, accesses, expression, batch_rank).items()}
    scalars = {node: scalar(k, node.name, node.dtype or f32) for node in nodes if isinstance(node, Scalar)}
    read = dict.fromkeys(node.name for node in nodes if isinstance(node, Input))
    staged = {name: _stage(k, name, tensors[name], (top, left), extent, tiles.macro) for name in tiles.staged}
    direct = {name: tensors[name] for name in read if name not in staged}
    if staged:
        k.barrier()
    height, width = tiles.thread
    for item in _work_items(k, tiles.work_items):
        first_row, first_column = divmod(item, tiles.macro[1] // width)
        for more in k.range(0, height) if height > 1 else [0]:
            place = first_row * height + more, first_column * width
            run = Run(tensors, top + place[0], left + place[1], width, extent, scalars)
            with k.when((run.row < rows) & (run.column < columns)):
                loaded = _load(run, direct) | {name: tile.at(*place).load(width) for name, tile in staged.items()}
                lower(k, expression, f32, width, replace(run, loaded=loaded))


def _work_items(k: Builder, count: int) -> Iterator[Value]:
    """A loop in which a workgroup's threads share out so many items. On a CPU, its one thread takes them all."""
    return iter([k.thread]) if k.threads == count else k.range(k.thread, count, k.threads)


def _load(run: Run, tensors: dict[str, Tensor]) -> dict[str, Value]:
    """All the loads stand together, behind one test, so that they are in flight together."""
    k, inside = run.row.k, replace(run, extent=None)
    assert run.extent is not None
    aligns = {name: vector_alignment(k, each.access.dtype, run.width) for name, each in tensors.items()}
    tests = [run.column + run.width <= run.extent[1]]
    for name, tensor in tensors.items():
        if tensor.access.column_stride == 1 and aligns[name] > tensor.access.dtype.part.size:
            tests.append(tensor.at(run.row, run.column).address() & (aligns[name] - 1) == 0)
    held = {}

    def at_once() -> None:
        held.update({name: k.variable(inside.load(tensor, aligns[name])) for name, tensor in tensors.items()})

    def one_by_one() -> None:
        for name, tensor in tensors.items():
            held[name].value = run.load(tensor)

    k.branch(reduce(and_, tests), at_once, one_by_one)
    return {name: each.value for name, each in held.items()}


def _stage(
    k: Builder, name: str, source: Tensor, corner: tuple[Value, Value], extent: tuple[Value, Value], shape: Place
) -> Tensor:
    """A tensor's part of the macro tile, in shared memory. It is read along its own lines, whichever way they run."""
    dtype, pitch, by_rows = source.access.dtype, _pitch(shape[1], source.access.dtype.size), source.access.row_major
    tile = Tensor(k.shared(name, dtype, shape[0] * pitch), Access(dtype, pitch, 1, row_major=True), pitch, 1)
    turns, step = ceil_div(prod(shape), k.threads), 1 if k.threads == 1 else 8
    for first in k.range(0, turns, step):
        copies = []
        for turn in range(min(step, turns)):
            number = (first + turn) * k.threads + k.thread
            place = divmod(number, shape[1]) if by_rows else divmod(number, shape[0])[::-1]
            row, column = (k.minimum(corner[axis] + place[axis], extent[axis] - 1) for axis in (0, 1))
            copies.append((tile.at(place[0], place[1]), source.at(row, column).load(), number < prod(shape)))
        for target, element, exists in copies:
            target.store(element, where=exists)
    return tile


def _pitch(columns: int, size: int) -> int:
    """An odd number of banks, so that a column meets them all."""
    return (ceil_div(columns * size, max(size, 4)) | 1) * max(size, 4) // size


def _as_matrices(tensors: Sequence[Matrix], keeps_last_axes: bool) -> list[Matrix]:
    """With as few axes as there can be, but at least three: a batch, rows and columns."""

    def with_rank(matrix: Matrix, rank: int) -> Matrix:
        return matrix.broadcast((1,) * (rank - len(matrix.shape)) + matrix.shape)

    if not keeps_last_axes:
        merged = merge_batch(tuple(replace(x, shape=(*x.shape, 1, 1), strides=(*x.strides, 0, 0)) for x in tensors))
        tensors = [replace(each, shape=each.shape[:-2], strides=each.strides[:-2]) for each in merged]
    return merge_batch(tuple(with_rank(each, 2) for each in tensors))


def _is_turned(matrix: Matrix) -> bool:
    return matrix.strides[-2] == 1 and abs(matrix.strides[-1]) > 1


def _tiles_for(matrices: Sequence[Matrix], read: Iterable[Matrix], chip: Chip) -> Tiles:
    """Work-items take runs as long as a load, and macro tiles are about as wide as the rows."""
    rows, columns = matrices[0].shape[-2:]
    if isinstance(chip, Cpu):
        run, items = chip.vector_bytes // f32.size, _CPU_TILE * f32.size // chip.vector_bytes
    else:
        run, items = min(VECTOR_BYTES // min(each.dtype.size for each in matrices), 8), _THREADS
    turned = [each for each in read if _is_turned(each)][:2]
    if turned and min(rows, columns) >= _TURNED[0] // 2 and all(each.dtype.size <= 4 for each in turned):
        height = 1 if isinstance(chip, Cpu) else prod(_TURNED) // (run * items)
        return Tiles(_TURNED, (height, run), tuple(each.slot for each in turned))
    run = min(run, max(next_power_of_two(columns), 4))
    across = next(count for count in (items, 32, 4, 1) if rows == 1 or count * run < 2 * columns or count == 1)
    return Tiles((items // across, across * run), (1, run))


class Elementwise:
    """On the host: an expression of tensors that all have one shape."""

    def __init__(self, expression: Expression, tensors: Sequence[Matrix], chip: Chip, tiles: Tiles | None) -> None:
        names = {node.name for node in expression.walk() if isinstance(node, Input)}
        self._expression, self._chip = expression, chip
        self._matrices = _as_matrices(tensors, keeps_last_axes=tiles is not None)
        self.tiles = tiles or _tiles_for(self._matrices, (x for x in self._matrices if x.slot in names), chip)
        self._threads = 1 if isinstance(chip, Cpu) else self.tiles.work_items
        (rows, columns), staged = self.tiles.macro, (x for x in self._matrices if x.slot in self.tiles.staged)
        needed = sum(rows * _pitch(columns, each.dtype.size) * each.dtype.size + VECTOR_BYTES for each in staged)
        room = 1 << 20 if isinstance(chip, Cpu) else chip.shared_bytes
        if self._threads > _MOST_THREADS:
            raise ValueError(f"tiling needs {self._threads} work-items, and a workgroup has at most {_MOST_THREADS}")
        if needed > room:
            raise ValueError(f"tiling needs {needed} bytes of shared memory, and {chip.name} has {room}")

    def launch(self) -> Launch:
        matrices, (*batch, rows, columns) = self._matrices, self._matrices[0].shape
        down, across = ceil_div(rows, self.tiles.macro[0]), ceil_div(columns, self.tiles.macro[1])
        if (groups := prod(batch) * down * across) > _MOST_GROUPS:
            raise ValueError(f"the result would need {groups} workgroups, and a launch has at most {_MOST_GROUPS}")
        arguments: dict[str, Argument] = {"rows": rows, "columns": columns, "down": down, "across": across}
        for each in matrices:
            arguments |= matrix_arguments(f"input.{each.slot}", each)
        accesses = tuple((x.slot, replace(x.broadcast_access, row_major=not _is_turned(x))) for x in matrices)
        work = prod(batch) * rows * columns * len(self._expression.walk())
        return Launch(
            KernelSpec(elementwise, (self._expression, accesses, len(batch), self.tiles), self._threads),
            groups,
            arguments | batch_arguments(batch) | scalar_arguments(self._expression),
            seconds=sum(each.distinct_bytes for each in matrices) / _CPU_BYTES_A_SECOND + work / _CPU_NODES_A_SECOND,
        )
