"""Carrying the error bound from the sums, through the epilogue, to the stored result."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tilewright.arrays.dtypes import DType, i32
from tilewright.check.claim import Claim
from tilewright.check.precision import roundoff, smallest_normal
from tilewright.check.spaces import Array
from tilewright.check.sums import Sums, wrapped

_ACTIVATION_ROUNDINGS = 16  # approximate exp2 and reciprocal, and a polynomial, at a few ulp each
_F64_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Deviations:
    """For each of some elements, in f64."""

    got: Array
    expected: Array
    allowed: Array
    slack: Array  # the part of that which is for the arithmetic; the rest is for the store
    # The share of the slack that the error needs, once the store has explained all that it can.
    # Above 1 is wrong. Never NaN.
    severity: Array


def compare(claim: Claim, where: tuple[Any, ...], sums: Sums) -> Deviations:
    """Hold `claim.result[where]` against the reference."""
    space, precision, activation = claim.space, claim.precision, claim.activation
    xp, out, got = space.xp, precision.out, claim.result[where]
    if out is i32:
        return _exactly(claim, where, got, sums.total)

    gain, roundings = claim.gain, precision.epilogue_roundings
    expected, reach, slack = claim.alpha * sums.total, gain * sums.reach, gain * sums.loss
    for scale, addend in claim.addends:
        term = scale * addend[where]
        expected, reach = expected + term, reach + abs(term)
        slack = slack + claim.depth * precision.addition * abs(term)  # a kernel may start its sums from c or the bias
    slack = slack + roundings * precision.rounding * reach
    underflow = (claim.depth * (1 + claim.is_complex) + roundings) * max(gain, 1) * precision.underflow

    is_finite = xp.isfinite(expected)
    may_overflow = is_finite & (xp.maximum(reach, sums.reach) + slack > precision.sums.largest)
    looks_overflowed = ~xp.isfinite(got)
    if activation:
        own_error = _ACTIVATION_ROUNDINGS * precision.rounding * activation.error_scale(expected)
        expected, slack = activation.function(space, expected), activation.slope * slack + own_error
        for limit in activation.limits:
            looks_overflowed |= got == limit
    slack = xp.where(is_finite, slack + underflow, precision.underflow)  # NaN and Inf propagate exactly

    if out.is_complex:
        stored = _in_parts(xp, got, expected + 0j, slack, out.part)
    elif out.bits == 8:
        stored = _saturated(xp, got, expected, slack, out)
        looks_overflowed |= (abs(got) >= out.largest) | ((got == 0) & (not _has_nan(out)))
    else:
        stored = _rounded(xp, got, expected, slack, out)
    severity = xp.where(may_overflow & looks_overflowed, -math.inf, stored.severity)
    return replace(stored, allowed=xp.where(is_finite, stored.allowed, 0.0), severity=severity)


def _exactly(claim: Claim, where: tuple[Any, ...], got: Array, total: Array) -> Deviations:
    """An i32 epilogue wraps, as the sums do."""
    space, expected = claim.space, int(claim.alpha.real) * claim.space.integers(total)
    for scale, addend in claim.addends:
        expected = wrapped(expected) + int(scale.real) * space.integers(addend.array[where])
    expected = space.widen(wrapped(expected))
    if claim.activation:
        expected = claim.activation.function(space, expected)
    nothing = space.xp.zeros_like(got)
    return Deviations(got, expected, nothing, nothing, 2 * abs(got - expected))


def _rounded(xp: Any, got: Array, expected: Array, slack: Array, out: DType) -> Deviations:
    store = _half_ulp(xp, abs(expected) + slack, out)
    explained = (got == expected) | (xp.isnan(got) & xp.isnan(expected))
    explained |= xp.isinf(got) & (xp.sign(got) * expected + slack >= out.largest + store)
    severity = (abs(got - expected) - store) / slack
    severity = xp.where(explained, -math.inf, xp.where(xp.isnan(severity), math.inf, severity))
    return Deviations(got, expected, slack + store, slack, severity)


def _saturated(xp: Any, got: Array, expected: Array, slack: Array, out: DType) -> Deviations:
    if not _has_nan(out):
        expected = xp.where(xp.isnan(expected), 0.0, expected)
    clipped = xp.clip(expected, -out.largest - out.is_integer, out.largest)
    stored = _rounded(xp, got, xp.where(got == clipped, clipped, expected), slack, out)
    return replace(stored, expected=clipped, severity=xp.where(xp.isinf(got), math.inf, stored.severity))


def _in_parts(xp: Any, got: Array, expected: Array, slack: Array, part: DType) -> Deviations:
    """Which part of a complex product is Inf, and which NaN, depends on how it was multiplied out."""
    real, imag = _rounded(xp, got.real, expected.real, slack, part), _rounded(xp, got.imag, expected.imag, slack, part)
    severity = xp.maximum(real.severity, imag.severity)
    severity = xp.where(~xp.isfinite(expected) & ~xp.isfinite(got), -math.inf, severity)
    allowed = xp.where(real.severity > imag.severity, real.allowed, imag.allowed)
    return Deviations(got, expected, allowed, slack, severity)


def _has_nan(dtype: DType) -> bool:
    return dtype.is_float and dtype.specials != "none"


def _half_ulp(xp: Any, magnitude: Array, dtype: DType) -> Array:
    if dtype.is_integer:
        return 0.5
    normal = xp.clip(magnitude, smallest_normal(dtype), dtype.largest)
    return (normal.view(xp.int64) & _F64_EXPONENT).view(xp.float64) * roundoff(dtype)
