"""The types of traced values. A value has the type in which it would be stored, and is computed in a wider one."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilewright.arrays.dtypes import ELEMENT_TYPES, DType, as_dtype, bool8, boolean, c64, c128, f32, f64, i64, promote

BOOL, WHOLE, REAL, COMPLEX = range(4)  # the kinds of number, each of which holds those before


class Typed(NamedTuple):
    dtype: DType
    is_weak: bool = False  # a Python number, which takes the type of the arrays that it meets


def kind_of(dtype: DType) -> int:
    return BOOL if dtype is bool8 else WHOLE if dtype.is_integer else REAL if dtype.is_float else COMPLEX


def of_number(number: complex) -> Typed:
    kinds = (bool, bool8), (int, i64), (float, f64), (complex, c128)
    return Typed(next(dtype for kind, dtype in kinds if isinstance(number, kind)), is_weak=True)


def working(dtype: DType) -> DType:
    return boolean if dtype is bool8 else f32 if dtype.is_narrow else dtype.plain


def check_fits(number: float, dtype: DType, name: str = "") -> None:
    """A Python int takes the type of the integers that it meets, and would wrap if it were too large for that."""
    if not (-dtype.largest - 1 if dtype.kind == "int" else 0) <= number <= dtype.largest:
        what = f"{name} is {number}, which" if name else number
        raise ValueError(f"{what} does not fit {dtype.long_name}: widen the array with astype")


def common(operands: Sequence[Typed], least_kind: int = BOOL) -> Typed:
    """As in torch and JAX, a float outranks every integer. With no float array to follow, floats are f32."""
    kind = max(least_kind, *(kind_of(each.dtype) for each in operands))
    arrays = [each.dtype for each in operands if not each.is_weak]
    if not arrays:
        return Typed((bool8, i64, f64, c128)[kind], is_weak=True)
    if kind < REAL:
        whole = [each.numpy for each in arrays] + [i64.numpy] * (max(map(kind_of, arrays)) < kind)
        return Typed(as_dtype(np.result_type(*whole), "the result", ELEMENT_TYPES))
    inexact = [each for each in arrays if kind_of(each) >= REAL] + [c64] * (kind == COMPLEX) or [f32]
    return Typed(reduce(promote, inexact))


def numpys_common(operands: Sequence[Typed]) -> DType:
    """Of integer arrays and floats: a float that is wide enough for the integers, and f64 beside a Python float."""

    def holding(each: Typed) -> DType:
        return (f32 if each.dtype.bits <= 16 else f64) if kind_of(each.dtype) < REAL else each.dtype

    return reduce(promote, map(holding, operands))
