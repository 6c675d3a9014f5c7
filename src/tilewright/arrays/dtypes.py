"""Number types, shared by arrays and by the values inside kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from tilewright.process import delaying_forks


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A number type. There is one object for each, so they compare by identity."""

    name: str
    long_name: str  # NumPy's and torch's
    kind: Literal["float", "complex", "int", "uint", "bool"]
    bits: int  # in memory, where fp6 and fp4 take a byte each
    exponent_bits: int = 0
    fraction_bits: int = 0
    # Which codes are no numbers: IEEE's; those of all ones; the one that would be -0; or none at all.
    specials: Literal["ieee", "fn", "fnuz", "none"] = "ieee"
    conjugated: bool = False  # memory holds the conjugate of the value, as in torch's lazy views

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Copying or pickling gives the same object: the module's global of this name."""
        return "boolean" if self.kind == "bool" else self.name

    @property
    def size(self) -> int:
        """Bytes in one element."""
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Whether this is a float that is only stored, and is widened to f32 for arithmetic."""
        return self.is_float and self.fraction_bits < 23

    @property
    def part(self) -> DType:
        """The type of a real or an imaginary part."""
        return self if not self.is_complex else f32 if self.bits == 64 else f64

    @property
    def conjugate(self) -> DType:
        """The type under which the same memory holds the conjugate values."""
        return _CONJUGATES.get(self, self)

    @property
    def plain(self) -> DType:
        """The type of one value or code, however it is stored."""
        return _PLAIN.get(self, self)

    @property
    def is_packed(self) -> bool:
        """Whether a byte holds two neighbouring codes, the first in its low four bits."""
        return self in PACKED_TYPES

    @property
    def exponent_bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - (self.specials != "fnuz")

    @property
    def largest_code(self) -> int:
        """The bits of a float's largest finite value."""
        taken = {"ieee": 1 << self.fraction_bits, "fn": 1}.get(self.specials, 0)
        return (1 << (self.exponent_bits + self.fraction_bits)) - 1 - taken

    @property
    def largest(self) -> float:
        """The largest finite value, or part of one."""
        if self.is_integer:
            return (1 << (self.bits - (self.kind == "int"))) - 1
        exponent, fraction = divmod(self.largest_code, 1 << self.fraction_bits)
        return (1 + fraction / (1 << self.fraction_bits)) * 2.0 ** (exponent - self.exponent_bias)

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.is_narrow and self is not f16:
            _teach_numpy_narrow_types()
        return np.dtype(np.uint8 if self.is_packed else self.long_name)


@cache
@delaying_forks()
def _teach_numpy_narrow_types() -> None:
    import ml_dtypes  # noqa: F401


f16 = DType("f16", "float16", "float", 16, 5, 10)
bf16 = DType("bf16", "bfloat16", "float", 16, 8, 7)
f32 = DType("f32", "float32", "float", 32, 8, 23)
f64 = DType("f64", "float64", "float", 64, 11, 52)
tf32 = DType("tf32", "float32", "float", 32, 8, 10)  # an f32 whose low bits a matrix unit ignores
c64 = DType("c64", "complex64", "complex", 64, 8, 23)
c128 = DType("c128", "complex128", "complex", 128, 11, 52)
conj_c64 = replace(c64, name="conj_c64", conjugated=True)
conj_c128 = replace(c128, name="conj_c128", conjugated=True)
e4m3 = DType("e4m3", "float8_e4m3fn", "float", 8, 4, 3, "fn")
e5m2 = DType("e5m2", "float8_e5m2", "float", 8, 5, 2)
e4m3fnuz = DType("e4m3fnuz", "float8_e4m3fnuz", "float", 8, 4, 3, "fnuz")
e5m2fnuz = DType("e5m2fnuz", "float8_e5m2fnuz", "float", 8, 5, 2, "fnuz")
e2m3 = DType("e2m3", "float6_e2m3fn", "float", 8, 2, 3, "none")
e3m2 = DType("e3m2", "float6_e3m2fn", "float", 8, 3, 2, "none")
e2m1 = DType("e2m1", "float4_e2m1fn", "float", 8, 2, 1, "none")
e2m1x2 = DType("e2m1x2", "float4_e2m1fn_x2", "uint", 8)
i4 = DType("i4", "int4_x2", "uint", 8)  # in two's complement
u4 = DType("u4", "uint4_x2", "uint", 8)
nf4 = DType("nf4", "normal_float4_x2", "uint", 8)  # places in a table
e8m0 = DType("e8m0", "float8_e8m0fnu", "float", 8, 8, 0, "fn")  # a power of two, with neither a sign nor a zero
i8 = DType("i8", "int8", "int", 8)
i16 = DType("i16", "int16", "int", 16)
i32 = DType("i32", "int32", "int", 32)
i64 = DType("i64", "int64", "int", 64)
u8 = DType("u8", "uint8", "uint", 8)
u16 = DType("u16", "uint16", "uint", 16)
u32 = DType("u32", "uint32", "uint", 32)
u64 = DType("u64", "uint64", "uint", 64)
boolean = DType("bool", "bool", "bool", 1)
bool8 = DType("bool8", "bool", "uint", 8)  # a truth value as arrays hold it

_CONJUGATES = {c64: conj_c64, conj_c64: c64, c128: conj_c128, conj_c128: c128}
_PLAIN = {conj_c64: c64, conj_c128: c128, e2m1x2: e2m1, i4: i8, u4: u8, nf4: u8}

PACKED_TYPES = (e2m1x2, i4, u4, nf4)
BYTE_TYPES = (i8, e4m3, e5m2, e4m3fnuz, e5m2fnuz, e2m3, e3m2, e2m1)
FACTOR_TYPES = (f16, bf16, f32, f64, c64, c128, *BYTE_TYPES)
RESULT_TYPES = (*FACTOR_TYPES, i32)
ELEMENT_TYPES = (*RESULT_TYPES, bool8, u8, i16, u16, u32, i64, u64)  # that element-wise work takes
ARRAY_TYPES = (*ELEMENT_TYPES, *PACKED_TYPES, e8m0)  # also packed codes and scales

_BY_NAME = {name: dtype for dtype in ARRAY_TYPES for name in (dtype.name, dtype.long_name)}
_BY_NAME |= {"e4m3fn": e4m3, "fp8": e4m3, "fp6": e2m3, "fp4": e2m1}


def as_dtype(spelling: object, argument: str, among: Sequence[DType] = FACTOR_TYPES) -> DType:
    """The type that a name, or a dtype of NumPy, torch, CuPy or JAX, stands for."""
    if isinstance(spelling, type):
        spelling = np.dtype(spelling)
    name = str(spelling).lower().removeprefix("torch.").removeprefix("conj_")
    dtype = _BY_NAME.get(name)
    if dtype is None or dtype not in among:
        offered = ", ".join(map(str, FACTOR_TYPES if among is ARRAY_TYPES else among))
        raise TypeError(f"{argument} has the unsupported type {dtype.long_name if dtype else name}: use {offered}")
    return dtype


@cache
def promote(a: DType, b: DType) -> DType:
    """A type that holds every value of both: the wider one, unless they are equally wide."""
    narrower, wider = sorted((a.plain, b.plain), key=lambda dtype: dtype.bits)
    if a.is_complex or b.is_complex:
        return c128 if f64 in (a.part, b.part) else c64
    if narrower is wider or narrower.bits < wider.bits:
        return wider
    return f16 if wider.bits == 8 else f32


def accumulator_for(a: DType, b: DType) -> DType:
    """The type in which products of `a` and `b` are summed."""
    return i32 if a is b is i8 else promote(f32, promote(a, b))


def result_type(a: DType, b: DType, *, scaled: bool = False) -> DType:
    """The type of a product, unless another is asked for."""
    if a.bits == b.bits == 8:
        return i32 if a is b is i8 and not scaled else bf16
    return promote(a, b)
