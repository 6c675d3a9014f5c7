"""The values of a quantised array of any format."""

from dataclasses import replace

from tilewright.arrays.dtypes import DType, bf16, e8m0, f32, f64, i32, i64
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.integers import ceil_div
from tilewright.kernels.tensor import Tensor, address_of, matrix_arguments
from tilewright.kernels.weights.runs import each_run, run_launch
from tilewright.matrix import Access, Matrix
from tilewright.problem import merge_batch
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import Launch


def _working_type(codes: Access, out: DType, has_tensor_scale: bool) -> DType:
    """Ahead of a tensor's scale, a value could leave the range of f32."""
    scale, zero = codes.qparam_types
    return f64 if f64 in (scale, zero, out) or (has_tensor_scale and scale in (f32, bf16, e8m0)) else f32


def dequantize(
    k: Builder, codes: Access, dtype: DType, width: int, has_tensor_scale: bool, has_order: bool, batch_rank: int
) -> None:
    """Into rows that are contiguous."""
    sources = Tensor.argument(k, "codes", codes, batch_rank)
    targets = Tensor.argument(k, "out", Access(dtype, None, 1, row_major=True), batch_rank, writable=True)
    factors = Tensor.argument(k, "factor", Access(f32, 0, 0, row_major=True), batch_rank) if has_tensor_scale else None
    columns, wide = k.argument("columns", i64), _working_type(codes, dtype, has_tensor_scale)

    def store(batch: list[Value], row: Value, column: Value, count: int) -> None:
        values, target = sources.matrix(batch).read(row, column, count, wide), targets.matrix(batch)
        values = (values * factors.matrix(batch).origin.load().to(wide) if factors else values).to(dtype)
        if not has_order:
            return target.write(row, column, values)
        for value, place in zip(values, (k.pointer("order", i32) + column).load(count), strict=True):
            target.at(row, k.minimum(k.maximum(place.to(i64), 0), columns - 1)).store(value)
        return None

    for batch, row, place in each_run(k, batch_rank):
        whole, ragged = k.fork((place + 1) * width <= columns)
        with whole:
            store(batch, row, place * width, width)
        with ragged:
            for column in k.range(place * width, columns):
                store(batch, row, column, 1)


def dequantizing(codes: Matrix, factor: Matrix | None, out: Matrix, chip: Chip) -> list[Launch]:
    """The values of column j, times the tensor's scale `factor`, go to column j, or to that of the codes' order."""
    if 0 in out.shape:
        return []
    order, (codes, out, *factors) = codes.order, merge_batch((codes, out, *([factor] if factor else [])))
    width = 2 * chip.lanes(f32) if isinstance(chip, Cpu) else VECTOR_BYTES // out.dtype.size
    arguments = matrix_arguments("codes", codes) | matrix_arguments("out", out) | {"columns": out.shape[-1]}
    arguments |= matrix_arguments("factor", factors[0]) if factors else {}
    arguments |= {"order": address_of(order)} if order else {}
    scale, zero = (replace(x.broadcast_access, field=x.field) if x else None for x in (codes.scale, codes.zero))
    facts = replace(codes.access.unaligned, scale=scale, zero=zero), out.dtype, width, bool(factor), bool(order)
    return [run_launch(dequantize, facts, (*out.shape[:-1], ceil_div(out.shape[-1], width)), arguments, chip)]
