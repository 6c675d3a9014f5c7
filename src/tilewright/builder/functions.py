"""Elementary functions of f32 and f64 values, made of plain arithmetic so that every target has them."""

import math
from collections.abc import Sequence

from tilewright.arrays.dtypes import f32, f64, u32, u64
from tilewright.builder.values import KernelTypeError, Value

LN2_HIGH = 0.693145751953125  # ln 2 to 16 bits, so that its products with an exponent are exact
LN2_LOW = 1.4286068203094173e-06

# Chebyshev fits of erfc(z)·exp(z²)/t in u = 2t - 1, where t = 2/(2 + z), as far as erfc is above zero.
# Highest power first.
_ERFC = {
    f32: (
        3.61319233e-05, -0.000281717153, 0.000353541101, 0.0015384052, -0.00321552822,
        -0.0107567738, 0.018217804, 0.139736314, 0.343580469, 0.510791348,
    ),
    f64: (
        5.268625702286753e-09, -2.5731423152484697e-08, 2.2551082546924424e-08, 1.071580660689344e-07,
        -2.911170466250431e-07, 5.443146327204596e-08, 9.894663835023985e-07, -1.8559634724190091e-06,
        -5.497227940904279e-07, 8.073736555665067e-06, -1.0854821748275555e-05, -1.7077727572594924e-05,
        7.223736333013274e-05, -1.718522299728556e-05, -0.00033153710309155886, 0.00041864798922954617,
        0.0015453060647395737, -0.0032395925322064004, -0.01075533094652558, 0.01822111575342312,
        0.13973604627806233, 0.34358034220690514, 0.5107913526210114,
    ),
}  # fmt: skip


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.k.constant(coefficients[0], x.dtype, x.width)
    for coefficient in coefficients[1:]:
        total = x.k.fma(total, x, coefficient)
    return total


def fast_reciprocal(x: Value) -> Value:
    """For operands and results that are never subnormal, or whose flush to zero cannot show."""
    estimate = x.k.machine.estimate("reciprocal", x) if x.dtype is f32 else None
    return 1.0 / x if estimate is None else estimate


def fast_exp(x: Value, rate: float = 1.0) -> Value:
    """exp(rate·x), for uses in which the flush of a subnormal result cannot show."""
    estimate = x.k.machine.estimate("exp2", x * (rate * math.log2(math.e))) if x.dtype is f32 else None
    return _exp_by_series(x * rate) if estimate is None else estimate


def fast_exp2(x: Value) -> Value:
    return fast_exp(x, math.log(2))  # on a GPU the factor comes to one, and is folded away


def exp(x: Value) -> Value:
    """A GPU's exp2 flushes its result, so one that may be subnormal is the square of its root."""
    if x.dtype not in (f32, f64):
        raise KernelTypeError(f"exp is defined on f32 and f64, not on {x.type_name}")
    if x.dtype is f32:
        k, exponent = x.k, x * math.log2(math.e)
        is_tiny = exponent < -125.0
        if (estimate := k.machine.estimate("exp2", k.select(is_tiny, exponent * 0.5, exponent))) is not None:
            return k.select(is_tiny, estimate * estimate, estimate)
    return _exp_by_series(x)


def _exp_by_series(x: Value) -> Value:
    n, r = reduced_by_ln2(x)
    series = [1 / math.factorial(power) for power in range(7 if x.dtype is f32 else 13, -1, -1)]
    return ldexp(polynomial(x.k.fma(n, -LN2_LOW, r), series), n)


def reduced_by_ln2(x: Value) -> tuple[Value, Value]:
    """The whole n nearest to x / ln 2, and x - n·LN2_HIGH, which is exact."""
    k, dtype = x.k, x.dtype
    limit = (dtype.exponent_bias + dtype.fraction_bits + 2) * math.log(2)  # past it, exp has only 0 and infinity
    x = k.minimum(k.maximum(x, -limit), limit)
    n = k.fma(x, math.log2(math.e), _rounder(x)) - _rounder(x)
    return n, k.fma(n, -LN2_HIGH, x)


def ldexp(x: Value, n: Value) -> Value:
    """x·2ⁿ. The power comes as two factors, since it may itself be out of range."""
    half = x.k.fma(n, 0.5, _rounder(x)) - _rounder(x)
    for power in (half, n - half):
        biased = _bits(power + (_rounder(x) + x.dtype.exponent_bias))
        x *= (biased << x.dtype.fraction_bits).bitcast(x.dtype)
    return x


def frexp(x: Value) -> tuple[Value, Value]:
    """The m within √2 of one and the whole n for which a positive, finite x is m·2ⁿ."""
    k, dtype, fraction = x.k, x.dtype, x.dtype.fraction_bits
    is_subnormal = x < 2.0 ** (1 - dtype.exponent_bias)
    bits = _bits(k.select(is_subnormal, x * 2.0**fraction, x))
    lowest = _bits(k.constant(math.sqrt(0.5), dtype))
    shifted = bits - lowest + (dtype.exponent_bias << fraction)
    m = ((shifted & (1 << fraction) - 1) + lowest).bitcast(dtype)
    n = (shifted >> fraction).to(u32).to(dtype) - k.select(is_subnormal, k.constant(fraction, dtype), 0.0)
    return m, n - dtype.exponent_bias


def _erfcx(x: Value) -> Value:
    """erfc(|x|)·exp(x²)."""
    t = fast_reciprocal(x.k.fma(abs(x), 0.5, 1.0))
    return polynomial(x.k.fma(t, 2.0, -1.0), _ERFC[x.dtype]) * t


def erfc(x: Value) -> Value:
    """1 - erf(x), with a small relative error all the way down the tail."""
    root = fast_exp(x * x, -0.5)  # of the Gaussian, which may be subnormal
    tail = _erfcx(x) * root * root
    return x.k.select(x < 0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    """Near zero 1 - erfc would cancel, and the power series is short."""
    powers = range(5 if x.dtype is f32 else 12, -1, -1)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in powers]
    far = with_sign_of(x, 1.0 - _erfcx(x) * fast_exp(x * x, -1.0))
    return x.k.select(abs(x) < 0.5, x * polynomial(x * x, series), far)


def tanh(x: Value) -> Value:
    """e / (e + 2), where e = exp(2x) - 1 comes from its power series when it is small."""
    k, twice = x.k, x.k.minimum(abs(x), 20.0) * 2.0
    series = [1 / math.factorial(power) for power in range(9 if x.dtype is f32 else 17, 0, -1)]
    e = k.select(twice < 0.7, twice * polynomial(twice, series), fast_exp(twice) - 1.0)
    return with_sign_of(x, k.select(twice < 40.0, e * fast_reciprocal(e + 2.0), k.select(x == x, 1.0, x)))


def log(x: Value) -> Value:
    """x is 2ⁿ·m with m within √2 of one, and ln m = 2 atanh s, where s = (m - 1) / (m + 1)."""
    k, dtype, (m, n) = x.k, x.dtype, frexp(x)
    s = (m - 1.0) / (m + 1.0)
    series = [2 / power for power in range(9 if dtype is f32 else 21, 0, -2)]
    result = k.fma(n, LN2_HIGH, k.fma(n, LN2_LOW, s * polynomial(s * s, series)))
    special = k.select(x == 0, -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), result, special)


def sqrt(x: Value) -> Value:
    return x.k.float_intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    """Adding the first power of two without a fraction rounds to a whole number."""
    k, rounder = x.k, 2.0**x.dtype.fraction_bits
    nearest = with_sign_of(x, k.select(abs(x) < rounder, abs(x) + rounder - rounder, abs(x)))
    return k.select(nearest > x, nearest - 1.0, nearest)


def _rounder(x: Value) -> float:
    """Adding 1.5 times the first power of two without a fraction rounds to a whole number."""
    return 1.5 * 2.0**x.dtype.fraction_bits


def _bits(x: Value) -> Value:
    return x.bitcast(u32 if x.dtype is f32 else u64)


def with_sign_of(x: Value, magnitude: Value) -> Value:
    return (_bits(magnitude) | _bits(x) & 1 << x.dtype.bits - 1).bitcast(x.dtype)
