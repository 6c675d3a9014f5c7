"""Copying codes, scales or zero points bit for bit into another layout, whose padding repeats the last of them."""

from dataclasses import replace

from tilewright.arrays.dtypes import i64, u8
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.formats.format import CHUNK, interleaved_place
from tilewright.integers import ceil_div
from tilewright.kernels.tensor import Tensor, matrix_arguments
from tilewright.kernels.weights.runs import each_run, run_launch
from tilewright.matrix import Access, Matrix
from tilewright.problem import merge_batch
from tilewright.targets.chips import Chip
from tilewright.targets.launch import Launch


def _run(target: Access) -> int:
    """The elements that a work-item writes."""
    return VECTOR_BYTES if target.row_major and target.dtype.size == 1 else 1


def _goes_down(source: Access, target: Access) -> bool:
    return not (source.row_major and target.row_major)


def relayout(k: Builder, source_access: Access, target_access: Access, batch_rank: int) -> None:
    sources = Tensor.argument(k, "source", source_access, batch_rank)
    targets = Tensor.argument(k, "target", target_access, batch_rank, writable=True)
    rows, columns, elements = (k.argument(name, i64) for name in ("rows", "columns", "elements"))
    run, count = _run(target_access), target_access.block[1]
    is_alike = (source_access.block, source_access.column_stride) == (target_access.block, 1) and run > 1

    def copy(batch: list[Value], row: Value, first: Value) -> None:
        source = sources.matrix(batch).starting_at(k.minimum(row, rows - 1), 0)
        target = targets.matrix(batch).elements.starting_at(row, 0)

        def one_by_one() -> None:
            for element in k.range(first, k.minimum(first + run, elements)):
                place = target.at(0, element)
                place.store(_element(source, target_access, element * count, columns).bitcast(place.dtype))

        def at_once() -> None:
            chunk = source.at(0, first * count).cast(u8).load(run, align=source_access.vector)
            chunk = _reordered(chunk, source_access.is_interleaved, target_access.is_interleaved)
            target.at(0, first).cast(u8).store(chunk, align=target_access.vector)

        k.branch((first + run) * count <= columns, at_once, one_by_one) if is_alike else one_by_one()

    for batch, line, place in each_run(k, batch_rank):
        row, stretch = (place, line) if _goes_down(source_access, target_access) else (line, place)
        copy(batch, row, stretch * run)


def _element(source: Tensor, target: Access, first: Value, columns: Value) -> Value:
    """The one whose lowest field has the place `first` in its row."""
    k, count, dtype = first.k, target.block[1], u8 if target.dtype.is_packed else target.dtype
    element = k.constant(0, dtype)
    for field in range(count):
        column = first + field
        if target.is_interleaved:  # the inverse of `interleaved_place`
            column = column & -CHUNK | (column & 3) << 3 | column >> 2 & 7
        stored = source.starting_at(0, k.minimum(column, columns - 1)).stored(1)
        element |= (stored.bitcast(u8) if stored.dtype.is_packed else stored).to(dtype) << field * dtype.bits // count
    return element


def _reordered(chunk: Value, was_interleaved: bool, is_interleaved: bool) -> Value:
    if was_interleaved == is_interleaved:
        return chunk
    places = [interleaved_place(code) for code in range(CHUNK)]
    origins = places if was_interleaved else [places.index(place) for place in range(CHUNK)]
    nibbles = chunk.k.vector([chunk & 15, chunk >> 4])
    low, high = (nibbles.shuffle([at // 2 + at % 2 * chunk.width for at in origins[half::2]]) for half in (0, 1))
    return low | high << 4


def relaying(source: Matrix, target: Matrix, chip: Chip) -> list[Launch]:
    """Both hold packed codes or unsigned integers. The target may be larger, and its elements lie along its rows."""
    if 0 in source.shape:
        return []
    source, target = merge_batch((source, target))
    read, written = (replace(each.access, field=each.field) for each in (source, target))
    (*batch, rows, elements), (_, columns) = target.elements, source.shape[-2:]
    sides = rows, ceil_div(elements, _run(written))
    arguments = matrix_arguments("source", source) | matrix_arguments("target", target)
    arguments |= {"rows": source.shape[-2], "columns": columns, "elements": elements}
    shape = (*batch, *(sides[::-1] if _goes_down(read, written) else sides))
    return [run_launch(relayout, (read, written), shape, arguments, chip)]
