"""The values that a block's codes can stand for before they are scaled, and rounding to the nearest of them."""

from itertools import pairwise

from tilewright.arrays.dtypes import DType, e2m1, f32, i4, i32, nf4, u4, u8, u32
from tilewright.builder import Value
from tilewright.formats.format import NF4_LEVELS

_RANGES = {i4: (-8, 7), u4: (0, 15), u8: (0, 255)}
_NF4_MIDPOINTS = [(below + above) / 2 for below, above in pairwise(NF4_LEVELS)]
_F32_EXPONENT = 0x7F80_0000


def nearest_level(quotient: Value, dtype: DType, zero: Value | int = 0) -> Value:
    """As a float, with the zero point taken off. Ties go to even, and in nf4 downwards. e2m1 takes only f32."""
    k, rounder = quotient.k, 1.5 * 2.0**quotient.dtype.fraction_bits  # adding it leaves no place for a fraction
    if dtype is nf4:
        level = k.constant(NF4_LEVELS[0], quotient.dtype, quotient.width)
        for midpoint, above in zip(_NF4_MIDPOINTS, NF4_LEVELS[1:], strict=True):
            level = k.select(quotient > midpoint, above, level)
        return level
    if dtype.plain is e2m1:  # whose last place is half of its power of two
        clamped = k.minimum(k.maximum(quotient, -e2m1.largest), e2m1.largest)
        anchor = k.maximum((clamped.bitcast(u32) & _F32_EXPONENT).bitcast(f32), 1) * (rounder / 2)
        return clamped + anchor - anchor
    lowest, highest = _RANGES[dtype]
    return k.minimum(k.maximum(quotient, lowest - zero), highest - zero) + rounder - rounder


def nearest_code(quotient: Value, dtype: DType, zero: Value | int = 0) -> Value:
    """Of i4, u4, u8 or nf4, in the low bits of a byte."""
    k = quotient.k
    if dtype is nf4:
        code = k.constant(0, i32, quotient.width)
        for above, midpoint in enumerate(_NF4_MIDPOINTS, 1):
            code = k.select(quotient > midpoint, above, code)
        return code.to(u8)
    level = nearest_level(k.select(quotient == quotient, quotient, 0), dtype, zero)
    return ((level + zero).to(i32) & (15 if dtype.is_packed else 255)).to(u8)
