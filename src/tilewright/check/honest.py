"""What honest summation loses on given terms, found by doing it. All arrays are NumPy's, as [elements, K].

Kernels choose their order without looking at the values. Terms of random sign then cancel as they come, and so do
rounding errors: partial sums reach about √K terms, not K / 2, and lose about √K ulp, not K. Constants and data of
one sign break each of those rules, so both are measured here, never assumed.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.arrays.dtypes import DType
from tilewright.check.claim import Claim
from tilewright.check.precision import PROMOTION_DEPTH, ErrorModel, roundoff, smallest_normal
from tilewright.check.spaces import Array
from tilewright.check.sums import Sums, in_any_order
from tilewright.integers import next_power_of_two

_SHALLOW = 256  # below this K the worst case is close already, and lanes are too short to show a pattern
_TERMS_PER_LANE = 16  # enough that a lane of one sign stands well clear of one with random signs
GROUP = 4  # the fewest terms that any tensor core adds before it truncates
# The last binade that a sum crosses in full holds a quarter of its terms or more, and no order meets coarser ones.
_DRIFT_MARGIN = 4
_BINS_PER_ULP = 16  # terms that share a bin round alike
_OUTLIER_MARGIN = 2  # for an element that was picked for being the worst of millions
_HALF_ULPS = 3  # about seven standard deviations of a rounding error, which is even over ±1 half ulp at most


def in_kernel_order(claim: Claim, a: Array, b: Array, *, outliers: bool) -> Sums:
    """The sums of single elements, with the least of the worst case and a multiple of what honest sums lose."""
    precision, depth, terms = claim.precision, claim.depth, a * b
    if precision.weights:
        sums = in_kernel_order(replace(claim, precision=replace(precision, weights=None)), a, b, outliers=outliers)
        weights, others = (b, a) if precision.weights.factor else (a, b)
        return replace(sums, loss=sums.loss + _rounding(weights, others, precision.weights.dtype))
    magnitude = abs(terms).sum(-1)
    sums = in_any_order(claim, terms.sum(-1), magnitude)
    if depth < _SHALLOW or not precision.addition:
        return sums

    if claim.is_complex:  # the four real products may be summed apart or together
        pairs = (a.real * b.real, -a.imag * b.imag), (a.real * b.imag, a.imag * b.real)
        measured = np.fmax(*(_reach(first) + _reach(second) for first, second in pairs))
        sequences = [each for pair in pairs for each in (*pair, np.stack(pair, -1).reshape(len(a), -1))]
    else:
        measured, sequences = _reach(terms), [terms]
    # Even sorted by sign, such terms have rounding errors that add up as a random walk: √K of them, not K.
    reach = np.fmin(np.fmax(measured, sums.reach / math.sqrt(depth)), sums.reach)
    reaches = np.fmin(_reaches(terms), magnitude) if precision.unpromoted else magnitude
    sums = replace(sums, reach=reach, loss=precision.worst_loss(depth, magnitude, reach, reaches))
    if precision.on_fp8_units:  # whose loss dwarfs that of f32, and is not documented well enough to imitate
        return sums

    honest = (1 + claim.is_complex) * np.max([_summing(each, reach, precision) for each in sequences], 0)
    if precision.shortening:
        honest += _shortening(a, b, precision)
    return replace(sums, loss=np.fmin(sums.loss, precision.product * magnitude + _OUTLIER_MARGIN**outliers * honest))


def drift(terms: Array, dtype: DType) -> Array:
    """How far the error wanders as the terms are added one by one in a type."""
    added = np.add.accumulate(terms.astype(dtype.numpy), -1, dtype.numpy).astype(np.float64)
    added[:, 1:] -= added[:, :-1]
    return _swing(added - terms)


def shortened(x: Array, fraction_bits: int, rounding: Callable[[Array], Array]) -> Array:
    if np.iscomplexobj(x):
        return shortened(x.real, fraction_bits, rounding) + 1j * shortened(x.imag, fraction_bits, rounding)
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(np.ldexp(fraction, fraction_bits + 1)), exponent - fraction_bits - 1)


def _swing(terms: Array) -> Array:
    """Any run of consecutive k, in either direction, is a difference of two prefix sums."""
    prefixes = np.cumsum(terms, -1)
    return prefixes.max(-1, initial=0) - prefixes.min(-1, initial=0)


def _reach(terms: Array) -> Array:
    # Vector lanes and warps take interleaved k, so signs that alternate cancel in runs but not for them.
    # Random signs leave the lanes' totals below √lanes times the terms' norm; what exceeds that is a pattern.
    count, depth = terms.shape
    lanes = next_power_of_two(depth // (2 * _TERMS_PER_LANE))
    lane_totals = terms[:, : depth - depth % lanes].reshape(count, -1, lanes).sum(1)
    return np.fmax(_swing(terms), abs(lane_totals).sum(-1) - math.sqrt(lanes) * np.linalg.norm(terms, axis=-1))


def _reaches(terms: Array) -> Array:
    count, depth = terms.shape
    whole = depth - depth % PROMOTION_DEPTH
    return _swing(terms[:, :whole].reshape(count, -1, PROMOTION_DEPTH)).sum(-1) + abs(terms[:, whole:]).sum(-1)


def _summing(terms: Array, reach: Array, precision: ErrorModel) -> Array:
    depth, half_ulp = terms.shape[-1], precision.rounding * reach
    measured = np.fmax(drift(terms, precision.sums), drift(terms[:, ::-1], precision.sums))
    measured *= precision.rounding / roundoff(precision.sums)  # the reference drifts too
    # Twice the half ulp is seven standard deviations of errors that are independent, and the limit of any that are not.
    loss = np.fmax(_DRIFT_MARGIN * measured, 2 * half_ulp * _coherence(terms, 2 * half_ulp / _BINS_PER_ULP))
    if precision.truncated_depth:
        # A tensor core cuts each term toward zero, which cancels where signs do, and then each group's sum.
        cuts = _swing(np.sign(terms)) + depth / GROUP
        loss += half_ulp * cuts * min(1, precision.truncated_depth / depth)
    return loss


def _coherence(terms: Array, width: Array) -> Array:
    """Equal terms round alike, and their errors add up in full. This is √K if all differ, and K for a constant."""
    bins = np.sort(np.rint(terms / width[:, None]), -1)
    starts = np.ones(bins.shape, bool)
    starts[:, 1:] = bins[:, 1:] != bins[:, :-1]
    first = np.flatnonzero(starts)
    counts = np.diff(first, append=bins.size)
    squares = np.where(bins.flat[first] == 0, counts, counts**2.0)  # those near zero hardly count
    return np.sqrt(np.bincount(first // bins.shape[-1], squares))


def _rounding(weights: Array, others: Array, dtype: DType) -> Array:
    """What it costs to round the weights once, whether ahead of a scale that is the same all along K or after it.

    Weights with one significand then share their error, and those of other significands add up as a random walk.
    """
    errors = np.nan_to_num(
        weights.astype(np.float32).astype(dtype.numpy).astype(np.float64) - weights, posinf=0, neginf=0
    )
    sizes = np.where(errors == 0, 0, np.copysign(np.fmax(abs(weights), smallest_normal(dtype)), weights))
    significands = np.where(abs(sizes) > abs(weights), 0, abs(np.frexp(weights)[0]))
    ranks = np.argsort(significands, -1)
    significands, terms = (np.take_along_axis(each, ranks, -1) for each in (significands, sizes * others))
    starts = np.flatnonzero((np.diff(significands, prepend=-1) != 0) | (significands == 0))
    shared, element = abs(np.add.reduceat(terms.ravel(), starts)), starts // max(terms.shape[-1], 1)
    worst, squares = (np.bincount(element, each, len(terms)) for each in (shared, shared**2))
    walk = roundoff(dtype) * np.fmin(worst, _HALF_ULPS * np.sqrt(squares))
    return np.fmax(walk, abs((errors * others).sum(-1)) + walk / _HALF_ULPS)


def _shortening(a: Array, b: Array, precision: ErrorModel) -> Array:
    """What it costs to shorten either operand or both, by truncation or to nearest."""
    first_order = sum(
        np.fmax(*(abs(((x - shortened(x, precision.kept_bits, how)) * other).sum(-1)) for how in (np.trunc, np.rint)))
        for x, other in ((a, b), (b, a))
    )
    # The rest: the product of the two losses, and ties that are broken away from zero.
    terms = a * b
    spread = abs(terms.sum(-1)) + 2 * np.linalg.norm(terms, axis=-1)
    return first_order + precision.shortening * (spread + precision.shortening * abs(terms).sum(-1))
