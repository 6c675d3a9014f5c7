"""`verify`: a survey of the whole result, then a closer look at its worst elements and at some drawn at random."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.ma  # which np.median would import late, when no fork waits for it
from numpy.random import default_rng

from tilewright.check import projection
from tilewright.check.bounds import Deviations
from tilewright.check.claim import Claim, read_claim
from tilewright.check.patterns import Evidence
from tilewright.check.precision import ErrorModel
from tilewright.check.sample import ElementSample, affordable
from tilewright.check.spaces import Array
from tilewright.check.sums import in_any_order
from tilewright.check.survey import SUSPECTS, Survey, of_every_element
from tilewright.check.verdict import Element, Verdict
from tilewright.float_mode import in_ieee_mode

_DRAWN = 16
_WIDESPREAD = 0.25  # of its allowance, which honest rounding seldom reaches in half of the elements


@in_ieee_mode
def verify(a: Any, b: Any, result: Any, *, accumulate: Any = None, exhaustive: bool = False, **options: Any) -> Verdict:
    """Judge whether `result` is an honest `matmul(a, b, **options)`, whoever computed it.

    Elements are compared with an f64 reference, within bounds that follow from the types, K, the math mode and
    the data; an i32 result must be exact. Torch tensors are checked on their device, and other arrays on the host.
    That costs two f64 products, in blocks of 8 MiB (128 MiB on a GPU) of which about a dozen are alive at a time.
    Each part of a complex result is held to the bound, and which part is Inf and which NaN is left open.

    Args:
        a, b, result: NumPy, torch, CuPy, JAX or other DLPack arrays of any type that `matmul` takes.
            `a` and `b` may be `Quantized`.
        accumulate: A type narrower than f32 (f64 if a factor is) in which the kernel may sum.
        exhaustive: Recompute every element, even of a product that is large enough for random projections.
        options: Those of `matmul`. `c` must hold what it held before the product. `split_k`,
            `batch_invariant`, `instance`, `target`, `stream` and `out` are accepted and ignored.

    Returns:
        A `Verdict`, which is truthy when the result is right. Its `str` says where and how far it is off.
    """
    return _judge(read_claim(a, b, result, accumulate=accumulate, **options), exhaustive)


@in_ieee_mode
def verify_whole_numbers(a: Any, b: Any, result: Any, **options: Any) -> Verdict:
    """As `verify`, for factors whose every partial sum is exact. Only the epilogue and the store may round."""
    claim = read_claim(a, b, result, **options)
    usual, is_plain = claim.precision, claim.alpha == 1 and not (claim.addends or claim.activation)
    exact = ErrorModel(usual.out, usual.sums, 0.0 if is_plain else usual.rounding, usual.underflow, usual.wraps)
    return _judge(replace(claim, precision=exact), exhaustive=False)


class _Look(NamedTuple):
    positions: Array
    found: Deviations

    @property
    def wrong(self) -> dict[int, float]:
        pairs = zip(self.positions.tolist(), self.found.severity.tolist(), strict=True)
        return {position: severity for position, severity in pairs if severity > 1}

    def worst(self, claim: Claim) -> Element:
        at, found = self.found.severity.argmax(), self.found
        index = tuple(map(int, np.unravel_index(self.positions[at], claim.given_shape)))
        got, expected, allowed = (each[at].item() for each in (found.got, found.expected, found.allowed))
        return Element(index=index, got=got, expected=expected, allowed=allowed)


def _judge(claim: Claim, exhaustive: bool) -> Verdict:
    if 0 in claim.shape:
        return Verdict(checked=0, wrong=0, worst=None)
    with np.errstate(all="ignore"):  # NaN and Inf are values like any other here
        projected = projection.by_projection(claim) if not exhaustive and projection.is_worthwhile(claim) else None
        return _conclude(projected or of_every_element(claim), is_projected=projected is not None)


def _conclude(survey: Survey, *, is_projected: bool) -> Verdict:
    claim, error_map, size = survey.claim, survey.error_map, math.prod(survey.claim.shape)
    suspects, (drawn, sharpening) = _question(survey, thorough=False), _draw(claim)
    excess = np.maximum(drawn.found.severity, 0)
    norm_ratio, wrong, evidence = math.sqrt(np.mean(excess**2)), {}, None
    if survey.wrong or suspects.wrong or norm_ratio > 1:
        if len(suspects.positions) < affordable(claim, len(survey.suspects), thorough=True):
            suspects = _question(survey, thorough=True)
        wrong = suspects.wrong | (drawn.wrong if norm_ratio > 1 else {})
    count = max(survey.wrong, len(wrong))

    # The survey's bound is the looser by about this much, so the map comes to show the one that decides.
    error_map.scale(sharpening, ceiling=math.inf if count else 1)
    if wrong:
        error_map.mark(np.array(list(wrong)), list(wrong.values()))
        examples = np.array(list(wrong)[: affordable(claim, SUSPECTS, thorough=True)])
        evidence = Evidence.of(claim, examples, error_map, count, is_widespread=bool(np.median(excess) > _WIDESPREAD))

    # Honest error may point against a fault, which must therefore be twice what is allowed to be sure to show.
    allowed = drawn.found.allowed + (sharpening > 1) * drawn.found.slack
    resolution = max(2 * _typical(allowed), survey.blind_spot, float(claim.precision.out.is_integer))
    return Verdict(
        checked=size,
        wrong=count,
        worst=(drawn if wrong and not suspects.wrong else suspects).worst(claim),
        error=survey.error,
        norm_ratio=norm_ratio,
        resolution=resolution,
        typical=_typical(abs(drawn.found.expected)),
        projected=is_projected,
        _error_map=error_map,
        _evidence=evidence,
    )


def _question(survey: Survey, *, thorough: bool) -> _Look:
    count = affordable(survey.claim, SUSPECTS, thorough=thorough)
    positions = np.array([position for _, position in survey.suspects[:count]])
    return _Look(positions, ElementSample.of(survey.claim, positions).compared())


def _draw(claim: Claim) -> tuple[_Look, float]:
    """Elements at random, and how many times closer their bounds are than those of the survey."""
    size = math.prod(claim.shape)
    sample = ElementSample.of(claim, default_rng(0).choice(size, min(size, affordable(claim, _DRAWN)), False))
    closer = sample.compared(sums := sample.sums(outliers=False))
    looser = sample.compared(in_any_order(sample.claim, sums.total, abs(np.multiply(*sample.factors)).sum(-1)))
    return _Look(sample.positions, closer), max(1.0, _typical(looser.slack / closer.slack))


def _typical(values: Array) -> float:
    usual = values[np.isfinite(values) & (values > 0)]
    return float(np.median(usual)) if usual.size else 0.0
