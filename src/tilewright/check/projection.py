"""The first pass over a large result: C·t against A·(B·t), at a sixty-fourth of the arithmetic.

Each t weighs 32 neighbours in a row, a *strip*, so that a fault must stand out from the rounding of only 31 others,
and shows where it is. The strips that stand worst are then recomputed. Projections only point: no result is called
wrong but for an element that is.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np
from numpy.random import default_rng

from tilewright.arrays.dtypes import i32
from tilewright.check.blocks import Block, blocks, cut
from tilewright.check.claim import Claim
from tilewright.check.error_map import ErrorMap
from tilewright.check.precision import roundoff, smallest_normal
from tilewright.check.spaces import Array
from tilewright.check.sums import runs
from tilewright.check.survey import Survey, leaders
from tilewright.check.values import Values
from tilewright.integers import ceil_div

_STRIP = 32
_RECOMPUTED = 32  # strips
_SHORTEST = 256  # of M, N and K; below it, reading the operands costs as much as multiplying them
_DEVIATIONS = 4  # with random signs, a strip's errors add up to about their norm, and seldom to this many times it
_WEIGHT_STEPS = 1024  # few enough that projections of integers are exact in f64


class _Strips(NamedTuple):
    """For each strip of a block: two weighted sums, and the weighted norms of two parts of the elements' bounds."""

    got: Array
    expected: Array
    store: Array
    slack: Array


def is_worthwhile(claim: Claim) -> bool:
    """Whether the product is large, and its result linear in the sums."""
    is_linear = claim.activation is None and claim.precision.out.bits > 8
    is_large = math.prod(claim.shape) * claim.depth >= claim.space.large_product
    return is_linear and is_large and min(*claim.shape[-2:], claim.depth) >= _SHORTEST


def by_projection(claim: Claim) -> Survey | None:
    """None where projections cannot tell, as when NaN, Inf or wrapped integers belong in the result."""
    xp, (*lines, n) = claim.space.xp, claim.shape
    survey, shape = Survey(claim, ErrorMap(claim.shape, _STRIP)), (*lines, ceil_div(n, _STRIP))
    projector, worst, bounds = _Projector(claim), list[tuple[float, int]](), list[float]()
    for block in blocks(shape, 0, claim.space.block_elements // 4):
        got, expected, store, slack = projector.strips(block)
        residual, bound = abs(got - expected), store + slack
        is_known = xp.isfinite(residual) & xp.isfinite(bound)
        scores = xp.where(is_known, residual / bound, math.inf)
        worst = heapq.nlargest(_RECOMPUTED, worst + leaders(claim, shape, block, scores, _RECOMPUTED))
        survey.error_map.add(claim.space, block, xp.where(is_known, (residual / _DEVIATIONS - store) / slack, math.inf))
        survey.weigh(got, expected)
        bounds.append(float(xp.median(bound)))

    for score, position in worst:
        *line, strip = map(int, np.unravel_index(position, shape))
        found = survey.examine((*(slice(at, at + 1) for at in line), slice(strip * _STRIP, (strip + 1) * _STRIP)))
        if score > _DEVIATIONS and not (found.severity > 1).any():
            return None
    # A fault must lift its strip among those recomputed, though the strip's rounding may point the other way.
    survey.blind_spot = 0.0 if survey.wrong else 2 * worst[-1][0] * float(np.median(bounds))
    return survey


class _Projector:
    def __init__(self, claim: Claim) -> None:
        random = default_rng(0)
        # All differ, so that neighbours that trade places show; none is under 1, so that no element hides.
        sizes = 1 + random.choice(_WEIGHT_STEPS, _STRIP, replace=False) / _WEIGHT_STEPS
        self._claim, self._weights = claim, claim.space.widen(sizes * random.choice([-1, 1], _STRIP))

    def strips(self, block: Block) -> _Strips:
        claim, precision = self._claim, self._claim.precision
        block = (*block[:-1], slice(block[-1].start * _STRIP, block[-1].stop * _STRIP))
        total: Array = 0.0
        row_squares: Array = 0.0
        column_squares: Array = 0.0
        for a, b in runs(claim, block):
            total += a @ self._fold(b.mT, self._weights)
            row_squares += self._squares(a)
            column_squares += self._squares(b)
        # By Cauchy and Schwarz, no sum of magnitudes exceeds the product of the two lines' norms.
        magnitude = row_squares[..., None] ** 0.5 * self._fold(column_squares[..., None, :], self._weights**2) ** 0.5
        epilogue = precision.epilogue_roundings * precision.rounding
        expected = claim.alpha * total
        slack = claim.gain * (precision.worst_loss(claim.depth, 1.0, 1.0, 1.0) + epilogue) * magnitude
        for scale, addend in claim.addends:
            folded, norm = self._project(addend, block)
            expected = expected + scale * folded
            slack = slack + (claim.depth * precision.addition + epilogue) * abs(scale) * norm
        got, norm = self._project(claim.result, block)
        if precision.out is i32:  # any residual is a fault
            return _Strips(got, expected, 0.0, claim.space.xp.full_like(got, 0.5 / (_WEIGHT_STEPS * _DEVIATIONS)))
        store = roundoff(precision.out) * (norm + _STRIP * smallest_normal(precision.out))
        return _Strips(got, expected, store, slack + claim.depth * precision.underflow)

    def _project(self, values: Values, block: Block) -> tuple[Array, Array]:
        """The weighted sum and the weighted norm of each strip, from a few rows at a time."""
        space, (*batch, rows, columns) = self._claim.space, block
        values = values.viewed(lambda array: array[*batch, rows, columns])
        *matrices, m, n = values.array.shape
        sums, squares = [], []
        for some in cut(m, max(1, space.block_elements // (math.prod(matrices) * n))):
            sums.append(self._fold(part := values[..., some, :], self._weights))
            squares.append(self._fold(abs(part) ** 2, self._weights**2))
        return space.xp.concatenate(sums, -2), space.xp.concatenate(squares, -2) ** 0.5

    def _squares(self, lines: Array) -> Array:
        return self._claim.space.xp.einsum("...k,...k->...", lines, lines.conj()).real

    def _fold(self, x: Array, weights: Array) -> Array:
        """[..., N] to [..., strips]."""
        *lines, n = x.shape
        weights, whole = weights if x.dtype == weights.dtype else weights + 0j, n - n % _STRIP
        folded = x[..., :whole].reshape(*lines, whole // _STRIP, _STRIP) @ weights
        if whole == n:
            return folded
        return self._claim.space.xp.concatenate([folded, x[..., whole:] @ weights[: n - whole, None]], -1)
