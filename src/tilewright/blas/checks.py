"""A call against rocBLAS's rules, and then the checks that a bare pointer would not allow."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.arrays.dtypes import DType, u8
from tilewright.arrays.view import Device, span
from tilewright.blas.call import Call, Operand
from tilewright.blas.enums import DTYPES, BlasError, Operation, Status
from tilewright.blas.pointers import Buffer, Flaw, Pointer, Scalar
from tilewright.blas.rules import MIXES, OF_OPERANDS, OF_SIZES, PRECISIONS, passes
from tilewright.planning.request import Number
from tilewright.problem import N
from tilewright.products.bench_lines import type_name
from tilewright.symbolic import opaque


class Given(NamedTuple):
    """A call's pointers and scalars, without their values."""

    a: Pointer
    b: Pointer
    c: Pointer
    d: Pointer
    alpha: Scalar
    beta: Scalar
    compute: DType
    in_place: bool  # whether c and d are the same pointer


class ScalarsNeeded(Exception):  # noqa: N818
    """An operand is null, so the status depends on scalars that are on the device."""


def has_work(call: Call, given: Given, device: Device) -> bool:
    """False for a quick return. Raises for a call that fails."""
    names = _names(call, given)
    if not passes(OF_SIZES, names):
        return False
    if any(abs(number) >> 63 for number in call.sizes):
        raise BlasError(Status.invalid_size, "a size, a stride or an offset does not fit in 64 bits")
    for name in ("alpha", "beta")[call.k == 0 :]:
        if not isinstance(scalar := getattr(given, name), Number):
            _check_buffer(scalar, name, call.scalar_type(given.compute), device, 0, 1, allows_bytes=call.is_ex)
    if isinstance(given.beta, Buffer) and None in given[0 if call.k else 2 : 3]:
        raise ScalarsNeeded
    if not passes(OF_OPERANDS, names):
        return False

    for operand, pointer, dtype in zip(call.operands, given[:4], types_of(call, given.compute), strict=True):
        if isinstance(pointer, Buffer | Flaw):
            _check_operand(call, operand, pointer, dtype, device)
    if isinstance(given.d, Buffer) and not given.d.writable:
        raise BlasError(Status.invalid_pointer, f"{call.operands[3].name} is read-only: pass a writable array")
    if not call.has_pointer_arrays and call.cut != N and _overlap(result := call.operands[3], call.batch):
        cause = f"stride_{result.name} is {result.stride}, so the matrices of {result.name} overlap each other"
        raise BlasError(Status.invalid_size, f"{cause}: {result.leading * result.columns} keeps them apart")
    return True


def types_of(call: Call, compute: DType) -> tuple[DType, ...]:
    """Of A, B, C and D, if they go together."""
    if not call.is_ex:
        if compute not in PRECISIONS:
            offered = ", ".join(map(str, PRECISIONS))
            raise BlasError(Status.not_implemented, f"the arrays hold {compute}: use {offered}, or an _ex function")
        return (compute,) * 4
    names = [each for each in call.types[:4] if each]
    a, b, c, d = dtypes = tuple(DTYPES.get(each, u8) for each in names)
    if a is not b or c is not d or (a, c, compute) not in MIXES:
        asked = ", ".join(f"{name}_type={each.name}" for name, each in zip("abcd", names, strict=True))
        raise BlasError(Status.not_implemented, f"rocBLAS has no {asked} with compute_type={type_name(compute)}")
    return dtypes


def _names(call: Call, given: Given) -> dict[str, object]:
    """What the rules ask about."""
    a, b, c, d = call.operands
    banned = {"syrk": Operation.C, "herk": Operation.T}.get(call.routine, 0) if given.compute.is_complex else 0
    return {
        **{name: each is not None for name, each in zip(given._fields[:6], given, strict=False)},
        **{f"ld{name}": each.leading for name, each in zip("abcd", call.operands, strict=True)},
        "m": call.m,
        "n": call.n,
        "k": call.k,
        "batch_count": call.batch,
        "rows_a": a.rows,
        "rows_b": b.rows,
        "trans_a": a.operation or 1,
        "trans_b": b.operation or 1,
        "banned": banned,
        "uplo": call.fill,
        "c_type": c.type,
        "d_type": d.type,
        "stride_c": c.stride,
        "stride_d": d.stride,
        "is_ex": call.is_ex,
        "is_triangular": call.routine != "gemm",
        "in_place": call.is_ex and given.in_place,
        "beta_is_zero": given.beta is Number.ZERO,
        "beta_is_one": given.beta is Number.ONE,
        "multiplies": call.k > 0 and given.alpha is not Number.ZERO,
    }


@opaque
def _overlap(operand: Operand, batch: int) -> bool:
    """Whether two matrices of a strided batch share an element. They may lie between each other's columns."""
    _, _, _, rows, columns, leading, stride, _ = operand
    for distance in range(1, batch):
        column, row = divmod(distance * abs(stride), leading)
        if column >= columns:
            break
        if row < rows or (leading - row < rows and column + 1 < columns):
            return True
    return False


def _check_operand(call: Call, operand: Operand, pointer: Buffer | Flaw, dtype: DType, device: Device) -> None:
    if isinstance(pointer, Buffer) and pointer.dtype is None and call.compute is None:
        mend = "use a function that names the type, such as sgemm_batched"
        raise BlasError(Status.invalid_value, f"{operand.name} is an array of addresses, which has no type: {mend}")
    low, high = span((call.batch, operand.rows, operand.columns), (operand.stride, 1, operand.leading), 1)
    shift = operand.offset if high else 0
    _check_buffer(pointer, operand.name, dtype, device, low + shift, high + shift, allows_bytes=call.is_ex)


def _check_buffer(
    buffer: Buffer | Flaw, name: str, dtype: DType, device: Device, low: int, high: int, *, allows_bytes: bool
) -> None:
    """That the elements from `low` up to `high` can be read through a pointer."""
    if isinstance(buffer, Flaw):
        raise BlasError(*buffer)
    if buffer.device != device:
        raise BlasError(Status.invalid_pointer, f"{name} is on {buffer.device} but the handle is on {device}: move it")
    if buffer.dtype not in (dtype, None, u8 if allows_bytes else None):
        raise BlasError(Status.invalid_value, f"{name} holds {buffer.dtype} where {dtype} is needed: convert it")
    if buffer.alignment < dtype.size:
        raise BlasError(Status.invalid_size, f"{name} is not aligned to the {dtype.size} bytes of an element")
    if (low < 0 or high * dtype.size > buffer.size) if buffer.dtype else max(-low, high) * dtype.size >> 62:
        end = f"has {buffer.size // dtype.size}" if buffer.dtype else "no memory holds"
        raise BlasError(Status.invalid_size, f"the sizes reach from element {low} to {high - 1} of {name}, which {end}")
