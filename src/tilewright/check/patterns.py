"""Naming a fault. Each pattern is a guess at what the kernel did, which the wrong elements must then bear out."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from tilewright.arrays.dtypes import bf16, f16, f32, tf32
from tilewright.check.bounds import Deviations, compare
from tilewright.check.claim import Claim
from tilewright.check.error_map import LARGEST_TILE, ErrorMap
from tilewright.check.honest import GROUP, drift, shortened
from tilewright.check.precision import roundoff
from tilewright.check.sample import ElementSample
from tilewright.check.spaces import Array
from tilewright.check.sums import Sums

_COINCIDENCE = 1e-3  # a pattern that would fit by luck more often than this is not named
_TILES = tuple(LARGEST_TILE >> halvings for halvings in range(6))
_DRIFTS = 4  # the worst elements of a result are off by up to this many times what a sum usually drifts
_ROUNDINGS = (("rounded", np.rint), ("rounded", lambda x: np.trunc(x + np.copysign(0.5, x))), ("truncated", np.trunc))


@dataclass(frozen=True)
class Evidence:
    """Copies of all that the guesses need, so that they can wait until someone asks."""

    error_map: ErrorMap
    wrong: int
    examples: ElementSample  # of the wrong elements
    transposed: dict[str, ElementSample]  # the same, had one of the matrices been
    is_widespread: bool  # whether elements drawn at random are mostly off too

    @classmethod
    def of(cls, claim: Claim, positions: Array, error_map: ErrorMap, wrong: int, *, is_widespread: bool) -> Self:
        examples, (m, n) = ElementSample.of(claim, positions), claim.shape[-2:]
        matrices, offsets = np.divmod(positions, m * n)
        mirrored = ElementSample.of(claim, matrices * m * n + offsets % m * n + offsets // m)
        transposed = {"the result was stored": mirrored.supposing(result=examples.claim.result)}
        if m == claim.depth:
            misread = replace(claim, rows=claim.rows.as_lines(claim.rows.shape, transposed=True))
            transposed["a was read"] = ElementSample.of(misread, positions)
        if n == claim.depth:
            misread = replace(claim, columns=claim.columns.as_lines(claim.columns.shape, transposed=True))
            transposed["b was read"] = ElementSample.of(misread, positions)
        return cls(error_map, wrong, examples, transposed, is_widespread)

    @property
    def claim(self) -> Claim:
        return self.examples.claim

    @cached_property
    def sums(self) -> Sums:
        return self.examples.sums()

    @cached_property
    def found(self) -> Deviations:
        return self.examples.compared(self.sums)

    def fits(self, guess: Deviations, guesses: int = 1) -> bool:
        """A guess counts for as much as its bounds are narrower than the errors that it explains."""
        allowed = np.maximum(guess.allowed, 0.5 * self.claim.precision.out.is_integer)
        luck = np.fmin(allowed / abs(self.found.got - self.found.expected), 1).prod()
        return bool((guess.severity <= 1).all() and luck * guesses < _COINCIDENCE)


@np.errstate(all="ignore")
def patterns(evidence: Evidence) -> dict[str, str]:
    """By name: the first account of the wrong values that fits, and whatever their places show."""
    accounts = {
        "never written": _never_written,
        "transposed": _transposed,
        "epilogue": _epilogue,
        "dropped k": _dropped_k,
        "lower precision": _lower_precision,
    }
    named = next(({name: text} for name, guess in accounts.items() if (text := guess(evidence))), {})
    return named | {name: text for name, at in (("edge tile", _edge), ("one batch", _batch)) if (text := at(evidence))}


def _never_written(evidence: Evidence) -> str | None:
    got, expected = evidence.found.got, evidence.found.expected
    if np.isnan(got).all():
        return "the worst elements are NaN"
    if (got == got[0]).all() and np.isfinite(got[0]) and (got[0] == 0 or np.ptp(abs(expected)) > 0):
        return f"the worst elements all hold {got[0]:.10g}"
    if any((got == addend.array).all() for _, addend in evidence.claim.addends):
        return "the worst elements hold c or the bias, without the product"
    return None


def _transposed(evidence: Evidence) -> str | None:
    fitting = (text for text, guess in evidence.transposed.items() if evidence.fits(guess.compared()))
    return next((f"{text} with rows and columns swapped" for text in fitting), None)


def _epilogue(evidence: Evidence) -> str | None:
    examples, addends = evidence.examples, evidence.claim.addends
    guesses = [("alpha", examples.supposing(alpha=1.0)), ("the activation", examples.supposing(activation=None))]
    for at in range(len(addends)):
        guesses.append(("c or the bias", examples.supposing(addends=addends[:at] + addends[at + 1 :])))
    fitting = (part for part, guess in guesses if evidence.fits(guess.compared(evidence.sums)))
    return next((f"{part} was left out" for part in fitting), None)


def _dropped_k(evidence: Evidence) -> str | None:
    claim, sums, depth = evidence.claim, evidence.sums, evidence.claim.depth
    terms = np.multiply(*evidence.examples.factors)

    def explained_by(totals: Array) -> int | None:
        """The column of [examples, guesses] that fits, if any. One example after another thins them out."""
        left = np.arange(totals.shape[-1])
        for at in range(len(totals)):
            guesses = Sums(totals[at, left], sums.reach[at], np.broadcast_to(sums.loss, len(totals))[at])
            left = left[compare(claim, (np.full(len(left), at),), guesses).severity <= 1]
            if not len(left):
                return None
        guess = evidence.examples.compared(replace(sums, total=totals[:, left[-1]]))
        return int(left[-1]) if evidence.fits(guess, depth) else None

    if (last := explained_by(np.cumsum(terms, -1)[:, :-1])) is not None:
        return f"the sums stop at k = {last}, and lack the last {depth - 1 - last:,} of {depth:,} terms"
    if (k := explained_by(sums.total[:, None] - terms)) is not None:
        return f"the sums lack the term of k = {k}"
    return None


def _lower_precision(evidence: Evidence) -> str | None:
    return _short_operands(evidence) or _narrow_sums(evidence)


def _short_operands(evidence: Evidence) -> str | None:
    # Such operands go to tensor cores, whose truncation the claim itself may not allow.
    sums = evidence.sums
    loss = sums.loss + evidence.claim.depth / GROUP * roundoff(f32) * sums.reach
    for dtype, (verb, rounding) in product((tf32, bf16), _ROUNDINGS):
        a, b = (shortened(each, dtype.fraction_bits, rounding) for each in evidence.examples.factors)
        if evidence.fits(evidence.examples.compared(replace(sums, total=(a * b).sum(-1), loss=loss))):
            return f"the operands were {verb} to {dtype}"
    return None


def _narrow_sums(evidence: Evidence) -> str | None:
    """Such errors depend on the order of summation, so only their size can be matched."""
    claim, examples, precision = evidence.claim, evidence.examples, evidence.claim.precision
    if precision.wraps or not evidence.is_widespread:
        return None
    if precision.unpromoted:
        fast = replace(precision, addition=precision.addition + precision.unpromoted, unpromoted=0.0)
        if (examples.supposing(precision=fast).compared().severity <= 1).all():
            return "errors are everywhere, and no larger than those of fp8 sums that never move into f32"
    error, terms = np.linalg.norm(evidence.found.got - evidence.found.expected), np.multiply(*examples.factors).real
    for dtype in (f32, f16, bf16):
        is_narrower = roundoff(dtype) > roundoff(precision.sums)
        if is_narrower and error <= _DRIFTS * claim.gain * np.linalg.norm(drift(terms, dtype)):
            return f"errors are everywhere, and no larger than those of sums in {dtype}"
    return None


def _edge(evidence: Evidence) -> str | None:
    (_, m, n), first_wrong = evidence.error_map.shape, evidence.error_map.first_wrong_columns
    heights, widths = ({0} | {(size - 1) % tile + 1 for tile in _TILES if tile < size} for size in (m, n))
    fitting = [
        (1 - (1 - rows / m) * (1 - columns / n), rows, columns)
        for rows, columns in product(heights, widths)
        if first_wrong[rows:].min() >= n - columns
    ]
    share, rows, columns = min(fitting, default=(1, m, n))
    if share**evidence.wrong > _COINCIDENCE:
        return None
    edges = [f"{name} from {size - last}" for name, size, last in (("rows", m, rows), ("columns", n, columns)) if last]
    return f"all that is wrong lies in the {' or the '.join(edges)} on"


def _batch(evidence: Evidence) -> str | None:
    error_map = evidence.error_map
    (first, last), count = error_map.wrong_matrices, error_map.shape[0]
    if first != last or (1 / count) ** (evidence.wrong - 1) > _COINCIDENCE:
        return None
    return f"all that is wrong lies in matrix {list(map(int, np.unravel_index(first, error_map.batch_shape)))}"
