"""Refit the GPU model to surveys of a Hopper GPU, and report its loss on held-out shapes.

    python tools/fit.py [SURVEY...] [--ablate] [--without TERM] [--write]

It needs the `tools` extra, and no GPU. Unless surveys are named, it takes those in tools/surveys/.

The loss is the time of the model's pick over the best time measured, as a geometric mean. Drawn problems are held out
by cross-validation. The suite's problems are never fitted to: for them, the pick is set against the surveyed one.
The rates in kernels/gpu/rates.csv are the start and the prior of the fit, and one that is zero stays so.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import typer
from scipy.optimize import least_squares
from survey import FORMAT, PROBLEM_FIELDS, forcing

from tilewright.arrays.view import Device
from tilewright.bench.case import Case
from tilewright.kernels import instances_for
from tilewright.kernels.gpu import cost
from tilewright.planning.ranking import compile_cost_penalty
from tilewright.targets import GPUS

COLUMNS = ("persistent", "one_wave", "sliced", "tiled", "decoding", "direct", "energy")
TERMS = [field.name for field in fields(cost.Rates)]
SHIPPED = np.array([astuple(getattr(cost, name.upper())) for name in COLUMNS])  # a table of rates, by column and term
SURVEYS = sorted(Path(__file__).with_name("surveys").glob("*.jsonl"))
_ESSENTIAL = ("math", "memory", "launch", "norm", "step_norm")
_CHIP, _FOLDS, _WORTHWHILE = GPUS["sm_90"], 4, 1.01
_SHARED_WEIGHT = 0.3  # of the error that all the trials of a problem share, which cannot change the pick
_PICK_WEIGHT, _PRIOR_WEIGHT = 4, 0.3
_SHARPNESS = 50  # a pick is blurred, so that its loss has a slope: an estimate 2% longer has 1/e of the odds


class Sample(NamedTuple):
    seconds: float
    column: int  # of its rates; -1 for a family that has none
    work: cost.Work | None  # with its memory traffic scaled to the nominal bandwidth
    fixed: float  # the seconds that no rate decides, such as repacking
    penalty: float


class Contest(NamedTuple):
    """One problem's trials, in bursts or at the power limit. The first is what the model picked in the survey."""

    case: Case
    in_suite: bool
    is_sustained: bool
    fold: int
    samples: list[Sample]


def _sample(instance: Any, split: str, problem: Any, chip: Any, seconds: float) -> Sample:
    """The counts are taken afresh from the instance, so a survey outlives changes to the model."""
    calls, estimate = [], cost.seconds

    def noting(work: cost.Work, rates: cost.Rates, _: object) -> float:
        calls.append((work, rates))
        return 0.0

    with forcing(split) as slices:
        penalty = compile_cost_penalty(instance, problem, chip, instance.seconds(problem, chip, slices))
        with patch.multiple(cost, seconds=noting, sustained=lambda *_: 0.0):
            fixed = instance.seconds(problem, chip, slices)
    if not calls:
        return Sample(seconds, -1, None, fixed, penalty)
    work, rates = min(calls, key=lambda call: estimate(*call, chip))
    column = next(index for index, name in enumerate(COLUMNS) if getattr(cost, name.upper()) is rates)
    scaled = work._replace(memory_bytes=work.memory_bytes * _CHIP.bandwidth / chip.bandwidth)
    return Sample(seconds, column, scaled, fixed, penalty)


def read(path: Path) -> Iterator[Contest]:
    """Instances that are gone, or that no longer take a problem, are left out."""
    device, *lines = map(json.loads, path.read_text().splitlines())
    if device.get("format") != FORMAT or not device["bandwidth"]:
        raise typer.BadParameter(f"{path} is not a GPU's survey in format {FORMAT}")
    chip = replace(_CHIP, bandwidth=device["bandwidth"])
    instances = {each.name: each for each in instances_for(chip)}
    for number, line in enumerate(lines):
        case = Case(**dict(zip(PROBLEM_FIELDS, line["problem"], strict=True)))
        problem = case.problem(Device("cuda")).normalised("default").evened
        for regime in ("burst", "sustained"):
            samples = [
                _sample(instances[name], split, problem, chip, microseconds * 1e-6)
                for name, times in line.get(regime, {}).items()
                if name in instances and not instances[name].refusal(problem, chip)
                for split, microseconds in times.items()
            ]
            if samples:
                yield Contest(case, line["suite"], regime == "sustained", number % _FOLDS, samples)


class Contests:
    """Their samples as arrays, which the model takes as it does numbers."""

    def __init__(self, contests: Iterable[Contest]) -> None:
        self.contests = list(contests)
        samples = [sample for each in self.contests for sample in each.samples]
        self.sizes = np.array([len(each.samples) for each in self.contests])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.seconds, columns, self._fixed, self.penalties = np.array([x[:2] + x[3:] for x in samples]).T
        self.losses = np.log(self.seconds / self.spread(np.minimum.reduceat(self.seconds, self.starts)))
        self._is_sustained = self.spread(np.array([each.is_sustained for each in self.contests]))
        self._members, self._works = {int(each): columns == each for each in set(columns) - {-1}}, {}
        for column in self._members:
            steps, *counts = zip(*(each.work for each in samples if each.column == column), strict=True)
            self._works[column] = cost.Work(cost.Step(*np.array(steps, float).T), *np.array(counts, float))
        self._of_column = lru_cache(16)(self._of_column)  # a fit varies one rate at a time

    def spread(self, by_contest: np.ndarray) -> np.ndarray:
        return np.repeat(by_contest, self.sizes)

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(weights, self.starts)

    def _of_column(self, column: int, rates: tuple[float, ...], energy: tuple[float, ...]) -> np.ndarray:
        work, counts_energy = self._works[column], COLUMNS[column] not in ("tiled", "direct")
        is_limited = self._is_sustained[self._members[column]] & counts_energy
        burst = cost.seconds(work, cost.Rates(*rates), _CHIP)
        return np.where(is_limited, cost.sustained(burst, work, _CHIP, cost.Rates(*energy)), burst)

    def estimates(self, table: np.ndarray) -> np.ndarray:
        total = self._fixed.copy()
        for column, members in self._members.items():
            total[members] += self._of_column(column, tuple(table[column]), tuple(table[-1]))
        return total

    def pick_losses(self, table: np.ndarray) -> np.ndarray:
        """As logarithms, for each contest."""
        ranked = np.split(self.estimates(table) + self.penalties, self.starts[1:])
        return self.losses[self.starts + [each.argmin() for each in ranked]]

    def fit(self, prior: np.ndarray) -> np.ndarray:
        """Errors are in the logarithm of the time. Trials far from the best count less."""
        free, weights = prior != 0, np.exp(-2 * self.losses)

        def table(shifts: np.ndarray) -> np.ndarray:
            moved = prior.copy()
            moved[free] *= np.exp(shifts)
            return moved

        def residuals(shifts: np.ndarray) -> np.ndarray:
            estimates = self.estimates(table(shifts))
            errors, ranked = np.log(estimates / self.seconds), np.log(estimates + self.penalties)
            own = errors - (1 - _SHARED_WEIGHT) * self.spread(self.mean(errors, weights))
            odds = np.exp(_SHARPNESS * (self.spread(np.minimum.reduceat(ranked, self.starts)) - ranked))
            lost = _PICK_WEIGHT * self.mean(self.losses, odds)
            return np.concatenate([own * weights / self.spread(self.sizes) ** 0.25, lost, _PRIOR_WEIGHT * shifts])

        return table(least_squares(residuals, np.zeros(free.sum()), loss="soft_l1", f_scale=0.1, max_nfev=8).x)

    def by_kind(self, losses: np.ndarray) -> dict[str, float]:
        kinds = np.array([each.case.group for each in self.contests])
        means = {str(kind): losses[kinds == kind].mean() for kind in dict.fromkeys(kinds)} | {"all": losses.mean()}
        return {kind: float(np.exp(mean)) for kind, mean in means.items()}


def held_out(drawn: Contests, prior: np.ndarray) -> dict[str, float]:
    folds, losses = np.array([each.fold for each in drawn.contests]), np.zeros(len(drawn.contests))
    for fold in range(_FOLDS):
        table = Contests(each for each in drawn.contests if each.fold != fold).fit(prior)
        losses[folds == fold] = drawn.pick_losses(table)[folds == fold]
    return drawn.by_kind(losses)


def against_surveyed_picks(contests: Sequence[Contest], table: np.ndarray) -> dict[str, float]:
    """For the suite's groups, at the power limit wherever that was measured, as in the benchmark."""
    suite = Contests({each.case: each for each in contests if each.in_suite}.values())
    return suite.by_kind(suite.pick_losses(table) - suite.losses[suite.starts])


def without(table: np.ndarray, terms: Sequence[str]) -> np.ndarray:
    return table * [term not in terms for term in TERMS]


def ablated(drawn: Contests, prior: np.ndarray) -> np.ndarray:
    """Drop terms, the least useful first, as long as no kind of problem loses 1% by all that has been dropped."""
    full = last = held_out(drawn, prior)
    terms = [term for term, rates in zip(TERMS, prior.T, strict=True) if rates.any() and term not in _ESSENTIAL]
    print(f"{'term':22}{'gain':>7}  the kind that has lost most without it and those dropped above")
    for term in sorted(terms, key=lambda term: drawn.pick_losses(without(prior, [term])).mean()):
        losses = held_out(drawn, without(prior, [term]))
        worst, kind = max((losses[kind] / full[kind], kind) for kind in full)
        verdict = "dropped" if worst < _WORTHWHILE else "kept"
        print(f"{term:22}{losses['all'] / last['all'] - 1:7.2%}  {kind:12}{worst - 1:7.2%}  {verdict}", flush=True)
        if worst < _WORTHWHILE:
            prior, last = without(prior, [term]), losses
    return prior


def as_csv(table: np.ndarray) -> str:
    cells = [[f"{float(f'{rate:.3g}') or 0:g}" for rate in rates] for rates in table.T]
    rows = [("term", COLUMNS), *zip(TERMS, cells, strict=True)]
    return "".join(f"{term + ',':22}{', '.join(f'{cell:>10}' for cell in row)}\n" for term, row in rows)


def _show(title: str, **columns: dict[str, float]) -> None:
    print(f"\n{title:28}" + "".join(f"{name.replace('_', ' '):>16}" for name in columns))
    for kind in next(iter(columns.values())):
        print(f"{kind:28}" + "".join(f"{column[kind]:16.3f}" for column in columns.values()))


def main(
    surveys: list[Path] = typer.Argument(SURVEYS, show_default=False),  # noqa: B008
    dropped: list[str] = typer.Option([], "--without", help="A term to leave out; may be repeated."),  # noqa: B008
    ablate: bool = typer.Option(False, help="Show each term's gain, and leave out those under 1%. It takes minutes."),
    write: bool = typer.Option(False, help="Write the new rates to kernels/gpu/rates.csv."),
) -> None:
    if unknown := [term for term in dropped if term not in TERMS or term in _ESSENTIAL]:
        raise typer.BadParameter(f"'{unknown[0]}' is not a term that the model can do without")
    contests = [each for path in surveys for each in read(path)]
    drawn, prior = Contests(each for each in contests if not each.in_suite), without(SHIPPED, dropped)
    prior = ablated(drawn, prior) if ablate else prior
    table = drawn.fit(prior)
    print(f"{np.count_nonzero(table)} rates, fitted to {len(drawn.seconds)} times in {len(drawn.contests)} contests")
    _show(
        "Over the best time", shipped=drawn.by_kind(drawn.pick_losses(SHIPPED)), refit_held_out=held_out(drawn, prior)
    )
    if any(each.in_suite for each in contests):
        tables = {"shipped": SHIPPED, "refit": table}
        _show("Suite, over surveyed picks", **{name: against_surveyed_picks(contests, x) for name, x in tables.items()})
    if write:
        cost.RATES_FILE.write_text(as_csv(table))


if __name__ == "__main__":
    typer.run(main)
