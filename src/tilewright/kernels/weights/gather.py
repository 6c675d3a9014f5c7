"""Copying activations into the order of a weight's K."""

from dataclasses import replace

from tilewright.arrays.dtypes import i32, i64
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.integers import ceil_div
from tilewright.kernels.tensor import Tensor, address_of, matrix_arguments
from tilewright.kernels.weights.runs import each_run, run_launch
from tilewright.matrix import Access, Matrix
from tilewright.targets.chips import Chip
from tilewright.targets.launch import Launch


def gather(k: Builder, access: Access, batch_rank: int) -> None:
    """The copy's rows are padded to 16 bytes. No index leads outside a row, whatever has become of the order."""
    sources, dtype = Tensor.argument(k, "source", access, batch_rank), access.dtype
    targets = Tensor.argument(k, "target", Access(dtype, None, 1, row_major=True), batch_rank, writable=True)
    order, columns, run = k.pointer("order", i32), k.argument("columns", i64), VECTOR_BYTES // dtype.size

    def read(row: Tensor, column: Value) -> Value:
        index = (order + k.minimum(column, columns - 1)).load().to(i64)
        return row.at(0, k.minimum(k.maximum(index, 0), columns - 1)).load()

    for batch, line, place in each_run(k, batch_rank):
        row = sources.matrix(batch).starting_at(line, 0)
        values = k.vector([read(row, place * run + step) for step in range(run)])
        targets.matrix(batch).at(line, place * run).store(values, align=VECTOR_BYTES)


def gathering(source: Matrix, order: Matrix, target: Matrix, chip: Chip) -> Launch:
    """Column j of the target is column `order[j]` of the source."""
    *lines, columns = source.shape
    padded = replace(target, shape=(*lines, target.strides[-2]))
    arguments = matrix_arguments("source", source) | matrix_arguments("target", padded)
    arguments |= {"order": address_of(order), "columns": columns}
    places = ceil_div(columns, VECTOR_BYTES // source.dtype.size)
    return run_launch(gather, (source.access.unaligned,), (*lines, places), arguments, chip)
