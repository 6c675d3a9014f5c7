"""Powers. A float one has C's special cases, is within an ulp, and is exact wherever its type can hold the result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from tilewright.arrays.dtypes import f32, f64
from tilewright.builder import functions
from tilewright.builder.functions import LN2_HIGH, LN2_LOW, polynomial
from tilewright.builder.values import Value, multiply, unify

_SATURATING = 2.0**70  # an exponent that takes every base but one out of range


def power(x: Value, y: Value) -> Value:
    x, y = unify("power", x, y)
    return _whole_power(x, y) if x.dtype.is_integer else _real_power(x, y)


def _whole_power(x: Value, y: Value) -> Value:
    """By squaring, which wraps. A negative power is truncated, so only 1 and -1 have one that is not zero."""
    k, result, square = x.k, x.k.constant(1, x.dtype, x.width), x
    for bit in range(x.dtype.bits):
        result = k.select(y >> bit & 1 == 1, multiply(result, square), result)
        square = multiply(square, square)
    return k.select((y < 0) & (x != 1) & (x != -1), 0, result) if x.dtype.kind == "int" else result


def _real_power(x: Value, y: Value) -> Value:
    k, size = x.k, abs(x)
    ordinary = _positive_power(size, k.minimum(k.maximum(y, -_SATURATING), _SATURATING))
    at_an_end = k.select((size > 1) ^ (y < 0), k.constant(math.inf, x.dtype), 0.0)
    result = k.select((size > 0) & (size < math.inf), ordinary, at_an_end)
    is_whole, is_even = (functions.floor(each) == each for each in (y, y * 0.5))
    result = k.select(is_whole & ~is_even, functions.with_sign_of(x, result), result)
    result = k.select((x != x) | (y != y) | (x < 0) & (size < math.inf) & ~is_whole, math.nan, result)
    result = k.select(y == 2, x * x, result)  # a square often lies halfway between two floats
    return k.select((y == 0) | (x == 1), 1.0, result)


def _positive_power(x: Value, y: Value) -> Value:
    """exp(y ln x). The exponential magnifies its argument's error, so that is kept in twice the precision."""
    if x.dtype is f32:
        return functions.exp(y.to(f64) * functions.log(x.to(f64))).to(f32)
    return _exp(_log(x) * _DoubleDouble.of(y))


@dataclass(frozen=True)
class _DoubleDouble:
    """An f64, and what its rounding lost."""

    high: Value
    low: Value

    @classmethod
    def of(cls, x: Value) -> _DoubleDouble:
        return cls(x, x.k.constant(0, f64, x.width))

    @classmethod
    def sum(cls, a: Value, b: Value | float) -> _DoubleDouble:
        """Knuth's two-sum."""
        total = a + b
        from_b = total - a
        return cls(total, (a - (total - from_b)) + (b - from_b))

    def __add__(self, other: _DoubleDouble) -> _DoubleDouble:
        total = self.sum(self.high, other.high)
        return self.sum(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: _DoubleDouble) -> _DoubleDouble:
        """Dekker's product, since SSE2 has no fused multiply-add."""
        (a, a_rest), (b, b_rest), product = _split(self.high), _split(other.high), self.high * other.high
        lost = a * b - product + a * b_rest + a_rest * b + a_rest * b_rest
        return _DoubleDouble(product, lost + (self.high * other.low + self.low * other.high))


def _split(x: Value) -> tuple[Value, Value]:
    """Into halves whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _log(x: Value) -> _DoubleDouble:
    """n ln 2 + 2s + s³(2/3 + 2s²/5 + ...), as in `functions.log`."""
    m, n = functions.frexp(x)
    denominator = _DoubleDouble.sum(m, 1.0)
    quotient = (m - 1.0) / denominator.high
    restored = denominator * _DoubleDouble.of(quotient)
    s = _DoubleDouble(quotient, (m - 1.0 - restored.high - restored.low) / denominator.high)
    square = s * s
    tail = square.high * polynomial(square.high, [2 / power for power in range(27, 3, -2)])
    series = _DoubleDouble.sum(tail + float(Fraction(2, 3) - Fraction(2 / 3)), 2 / 3)
    # LN2_LOW's own product is some 2⁻¹⁹ of the whole, so its rounding does not count.
    return _DoubleDouble.sum(n * LN2_HIGH, n * LN2_LOW) + _DoubleDouble(s.high * 2.0, s.low * 2.0) + s * square * series


def _exp(x: _DoubleDouble) -> Value:
    """2ⁿ(1 + r + r²/2 + ...), in which only the last sum has a rounding that counts."""
    k, (n, reduced) = x.high.k, functions.reduced_by_ln2(x.high)
    r = _DoubleDouble.sum(reduced, k.select(abs(x.high) < 1000.0, x.low, 0.0) - n * LN2_LOW)
    tail = r.high * r.high * polynomial(r.high, [1 / math.factorial(power) for power in range(15, 1, -1)])
    head = _DoubleDouble.sum(r.high, 1.0)
    return functions.ldexp(head.high + (tail + k.fma(r.low, head.high, head.low)), n)
