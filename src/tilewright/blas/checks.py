"""rocBLAS's checks of the pointers, in its order, and then those that a bare pointer would not allow."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.arrays.dtypes import DType, bf16, c64, c128, f16, f32, f64, i8, i32, u8
from tilewright.arrays.view import Device, span
from tilewright.blas.call import Call, Operand
from tilewright.blas.enums import DTYPES, BlasError, Status
from tilewright.blas.pointers import Buffer, Flaw, Pointer, Scalar
from tilewright.planning.request import Number
from tilewright.products.bench_lines import type_name
from tilewright.symbolic import opaque

_PRECISIONS = (f16, f32, f64, c64, c128)
# The types of A and B, of C and D, and of alpha and beta
_MIXES = {(dtype, dtype, dtype) for dtype in _PRECISIONS} | {(i8, i32, i32)}
_MIXES |= {(narrow, result, f32) for narrow in (f16, bf16) for result in (narrow, f32)}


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
    call.check()
    if 0 in (call.m, call.n, call.batch):
        return False
    _require(given, "beta", *["alpha"] * (call.k > 0), *["d"] * call.is_ex)
    for name in ("alpha", "beta")[call.k == 0 :]:
        if not isinstance(scalar := getattr(given, name), Number):
            _check_buffer(scalar, name, given.compute, device, 0, 1, allows_bytes=call.is_ex)

    factors = ("a", "b") if call.k and given.alpha is not Number.ZERO else ()
    if not call.is_ex and given.beta is Number.ONE and not factors:
        return False
    needed = (*["c"] * (not call.is_ex or given.beta is not Number.ZERO), *factors)
    if isinstance(given.beta, Buffer) and any(getattr(given, name) is None for name in needed):
        raise ScalarsNeeded
    _require(given, *needed)
    if call.is_ex and given.in_place:
        _check_in_place(*call.operands[2:])

    for operand, pointer, dtype in zip(call.operands, given[:4], types_of(call, given.compute), strict=True):
        if isinstance(pointer, Buffer | Flaw):
            _check_operand(call, operand, pointer, dtype, device)
    if isinstance(given.d, Buffer) and not given.d.writable:
        raise BlasError(Status.invalid_pointer, f"{call.operands[3].name} is read-only: pass a writable array")
    if not call.has_pointer_arrays and _overlap(result := call.operands[3], call.batch):
        cause = f"stride_{result.name} is {result.stride}, so the matrices of {result.name} overlap each other"
        raise BlasError(Status.invalid_size, f"{cause}: {result.leading * result.columns} keeps them apart")
    return True


def types_of(call: Call, compute: DType) -> tuple[DType, ...]:
    """Of A, B, C and D, if they go together."""
    if not call.is_ex:
        if compute not in _PRECISIONS:
            offered = ", ".join(map(str, _PRECISIONS))
            raise BlasError(Status.not_implemented, f"the arrays hold {compute}: use {offered}, or an _ex function")
        return (compute,) * 4
    names = [each for each in call.types[:4] if each]
    a, b, c, d = dtypes = tuple(DTYPES.get(each, u8) for each in names)
    if a is not b or c is not d or (a, c, compute) not in _MIXES:
        asked = ", ".join(f"{name}_type={each.name}" for name, each in zip("abcd", names, strict=True))
        raise BlasError(Status.not_implemented, f"rocBLAS has no {asked} with compute_type={type_name(compute)}")
    return dtypes


def _require(given: Given, *names: str) -> None:
    for name in names:
        if getattr(given, name) is None:
            raise BlasError(Status.invalid_pointer, f"{name} is needed, but is None or holds a null pointer")


def _check_in_place(c: Operand, d: Operand) -> None:
    for names, differ, status in (
        ("ldc and ldd", c.leading != d.leading, Status.invalid_size),
        ("c_type and d_type", c.type != d.type, Status.invalid_value),
        ("stride_c and stride_d", c.stride != d.stride, Status.invalid_size),
    ):
        if differ:
            raise BlasError(status, f"c and d are the same pointer, so {names} must be equal")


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
