"""How much each step of an honest product may lose, from the types and the math mode.

With u for half an ulp of 1 in the type of the sums, S for the element of |A|·|B|, and a *reach* that bounds every
partial sum, which is (S + |A·B|) / 2 in any order, an element is allowed the total of:

    2u · K · reach          for additions: K and not √K, since on constant or positive data all errors lean one way
    u · S                   for products, which need not be fused; and 2u · S for each scale and zero point
    3 · 2^-22 · S           for f32 that is split into pieces
    2^-10 · S or 2^-7 · S   for each operand that the math mode shortens
    2^-11 · S or 2^-8 · S   for quantised weights that are rounded to f16 or bf16
    1.06 · 2^-13 · reach    for each addition on an fp8 matrix unit, with the reach since the last promotion
    5u · reach              for the epilogue's scales and addends

`bounds.py` carries that through the activation and the store. `honest.py` narrows it for a deep K.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, accumulator_for, bf16, f16, f32, f64, i32
from tilewright.check.spaces import Array
from tilewright.check.values import FactorValues

MATH_MODES = ("default", "ieee", "tf32", "bf16", "fast")
PROMOTION_DEPTH = 128  # of K, after which the sums of an fp8 matrix unit move into f32
_SPLIT_DEPTH = 64  # the same for f32 that is split into pieces, which could not match SGEMM otherwise
_FRACTION_BITS_KEPT = {"tf32": 10, "bf16": 7}  # of each operand
# An fp8 matrix unit cuts each term 13 bits below its largest addend, and its own sum too after 16 terms or more.
_FP8_UNIT_LOSS = 2.0**-13 * (1 + 1 / 16)
# Split into two tf32 halves, each operand loses up to 2^-22, and so does leaving out low * low.
# Three bf16 pieces lose less.
_SPLIT_LOSS = 3 * 2.0**-22
_SCALE_ROUNDINGS = 2  # a scale's conversion, and its product
_EPILOGUE_ROUNDINGS = 5  # the most that one term meets: its conversion, its scale's, a product and two sums


def checked_mode(mode: str) -> str:
    if mode not in MATH_MODES:
        raise ValueError(f"unknown math mode {mode!r}: use one of {', '.join(MATH_MODES)}")
    return mode


def roundoff(dtype: DType) -> float:
    """The largest relative error of rounding to nearest: half an ulp of 1."""
    return math.ldexp(0.5, -dtype.fraction_bits)


def smallest_normal(dtype: DType) -> float:
    return math.ldexp(1, 1 - dtype.exponent_bias)


class RoundedWeights(NamedTuple):
    """The values of a quantised factor may be rounded once to the 16 bits of the other."""

    factor: int  # 0 for a, 1 for b
    dtype: DType


@dataclass(frozen=True)
class ErrorModel:
    out: DType
    sums: DType  # or the type of the epilogue, where the sums are integers
    rounding: float  # the relative error of one operation on sums
    underflow: float  # the absolute error of one operation on values too small for their type
    wraps: bool = False  # whether the sums are exact, modulo 2^32
    product: float = 0.0  # the relative error of one a[i, k] * b[k, j]
    shortening: float = 0.0  # the same from cutting the operands to `kept_bits` of fraction
    kept_bits: int = f32.fraction_bits
    addition: float = 0.0  # what adding one such term may lose, relative to the partial sum
    unpromoted: float = 0.0  # the same, relative to the partial sum since the last promotion
    truncated_depth: float = 0.0  # how much of K a tensor core may sum before a rounded addition takes over
    on_fp8_units: bool = False
    weights: RoundedWeights | None = None

    @classmethod
    def of(cls, a: FactorValues, b: FactorValues, out: DType, mode: str, accumulate: DType | None) -> "ErrorModel":
        standard, scales = accumulator_for(a.dtype, b.dtype), a.qparam_count + b.qparam_count
        wraps = standard is i32 and not scales
        if standard is i32:
            standard = f64 if wraps and out.part is f64 else f32
        sums = max(standard, accumulate or standard, key=roundoff).part
        rounding = roundoff(sums) + roundoff(f64)  # the reference rounds too, which counts for f64 results
        subnormal = smallest_normal(sums) * (2 * roundoff(sums))
        underflow = max(subnormal, 0 if mode == "ieee" else smallest_normal(standard))
        if wraps:
            return cls(out, sums, rounding, underflow, wraps=True)

        operands = [f32 if each.scale else each.dtype.part for each in (a, b)] if standard.part is f32 else []
        splits, kept = f32 in operands and mode != "ieee", _FRACTION_BITS_KEPT.get(mode, f32.fraction_bits)
        # A whole ulp for each operand that is shortened, since hardware may just ignore the low bits.
        shortening = math.prod(1 + 2.0**-kept for dtype in operands if dtype.fraction_bits > kept) - 1
        on_fp8_units = mode != "ieee" and all(each.dtype.is_float and each.dtype.bits == 8 for each in (a, b))
        coarse = _FP8_UNIT_LOSS * on_fp8_units
        if sums is not f32:
            truncated_depth = 0.0
        elif operands == [f32, f32] and not (scales or shortening):
            truncated_depth = _SPLIT_DEPTH * splits
        else:
            truncated_depth = math.inf
        pairs = enumerate(((a, b), (b, a)) if mode != "ieee" else ())
        weights = [
            RoundedWeights(at, other.dtype) for at, (own, other) in pairs if own.scale and other.dtype in (f16, bf16)
        ]
        return cls(
            out,
            sums,
            rounding,
            underflow,
            product=(1 + scales * _SCALE_ROUNDINGS) * rounding + _SPLIT_LOSS * splits,
            shortening=shortening,
            kept_bits=kept,
            # A whole ulp, not half of one, because tensor cores truncate. A complex term is two for each part.
            addition=2 * rounding * (1 + standard.is_complex) + coarse * (mode == "fast"),
            unpromoted=coarse * (mode != "fast"),
            truncated_depth=truncated_depth,
            on_fp8_units=on_fp8_units,
            weights=weights[0] if weights else None,
        )

    @property
    def epilogue_roundings(self) -> int:
        return _EPILOGUE_ROUNDINGS * (1 + self.out.is_complex)

    def magnitudes(self, a: Array, b: Array) -> list[Array]:
        """Of the factors' values. A weight that is rounded to a subnormal loses as much as the least normal one."""
        sizes = [abs(a), abs(b)]
        if self.weights:
            own, least = sizes[self.weights.factor], smallest_normal(self.weights.dtype)
            sizes[self.weights.factor] = own.clip(least) * (own != 0)
        return sizes

    def worst_loss(self, depth: int, magnitude: Array, reach: Array, reaches: Array) -> Array:
        """The most that a sum can lose, with every error at its limit and leaning the same way.

        `reaches` is the total of the reaches of the runs between promotions, each summed from zero.
        """
        decoding = roundoff(self.weights.dtype) if self.weights else 0.0
        loss = (self.product + self.shortening + decoding) * magnitude + depth * self.addition * reach
        return loss + min(depth, PROMOTION_DEPTH) * self.unpromoted * reaches if self.unpromoted else loss
