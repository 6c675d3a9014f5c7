"""Fit the GPU model's rates to surveys from a Hopper GPU, and print them as they stand in kernels/gpu/cost.py.

    python tools/fit.py survey.jsonl [more.jsonl ...] [--family SLICED]

It needs SciPy, and no GPU. Errors are in the logarithm of the time; what all instances of a problem share counts
less than how they differ, since only the differences decide the pick. Instances far from the best count less too.
Beside the errors, the fit weighs how much time the picks lose.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import typer
from scipy.optimize import least_squares
from survey import in_teams_of

from tilewright.arrays.view import CPU
from tilewright.bench.case import Case
from tilewright.kernels import instances_for
from tilewright.kernels.gpu import cost
from tilewright.targets import GPUS

FAMILIES = ("PERSISTENT", "ONE_WAVE", "SLICED", "TILED")
_SHARED_WEIGHT, _PICK_WEIGHT, _PRIOR_WEIGHT = 0.3, 4, 0.05
_SHARPNESS = 50  # a pick is blurred, so that its loss has a slope: an estimate 2% longer has 1/e of the odds


class Sample(NamedTuple):
    problem: int
    family: str
    work: cost.Work  # with its memory traffic scaled to the nominal bandwidth
    others: float  # seconds that the rates do not decide, such as repacking
    seconds: float
    sustained: float | None  # its time at the power limit


def samples_of(number: int, row: dict[str, Any]) -> list[Sample]:
    nominal, problem = GPUS["sm_90"], Case(**row["case"]).request(CPU).problem.normalised(row.get("math", "default"))
    chip, found, estimate = replace(nominal, bandwidth=row["bandwidth"]), [], cost.seconds
    instances = {each.name: each for each in instances_for(chip)}
    for (name, splits, peers, seconds), sustained in zip_longest(row["trials"], row.get("sustained", ())):
        if name not in instances:
            continue
        in_a_burst = patch.object(cost, "sustained", lambda burst, *_: burst)  # as a survey times it
        with in_teams_of(peers), in_a_burst, patch.object(cost, "seconds", wraps=estimate) as spy:
            whole = instances[name].seconds(problem, chip, splits)
        if spy.called:
            work, rates, _ = min((call.args for call in spy.call_args_list), key=lambda args: estimate(*args))
            family = next(each for each in FAMILIES if getattr(cost, each) is rates)
            scaled = work._replace(memory_bytes=work.memory_bytes * nominal.bandwidth / chip.bandwidth)
            found.append(Sample(number, family, scaled, whole - estimate(work, rates, chip), seconds, sustained))
    return found


def stacked(works: list[cost.Work]) -> cost.Work:
    """As one record of arrays, which the model takes as it does numbers."""
    steps, *others = zip(*works, strict=True)
    return cost.Work(cost.Step(*np.array(steps, float).T), *np.array(others, float))


def fit(samples: list[Sample], fitted: Sequence[str]) -> tuple[dict[str, cost.Rates], np.ndarray]:
    """The rates of these families, and the estimates for all samples."""
    problems, families, _, others, measured, _ = zip(*samples, strict=True)
    members = {family: np.array(families) == family for family in set(families)}
    works = {family: stacked([each.work for each in samples if each.family == family]) for family in members}
    start = np.array([astuple(getattr(cost, family)) for family in fitted])

    def rates(shifts: np.ndarray) -> dict[str, cost.Rates]:
        table = start * np.exp(shifts.reshape(start.shape))
        return {family: cost.Rates(*row) for family, row in zip(fitted, table, strict=True)}

    def estimates(shifts: np.ndarray) -> np.ndarray:
        total, moved = np.array(others), rates(shifts)
        for family, work in works.items():
            total[members[family]] += cost.seconds(work, moved.get(family, getattr(cost, family)), GPUS["sm_90"])
        return total

    best = _best_shifts(estimates, start.size, problems, measured)
    return rates(best), estimates(best)


def fit_energies(samples: list[Sample]) -> cost.Energies:
    """From times in bursts and at the power limit."""
    problems, _, works, others, bursts, measured = zip(*samples, strict=True)
    work, start = stacked(list(works)), np.array(astuple(cost.ENERGIES))

    def estimates(shifts: np.ndarray) -> np.ndarray:
        energies = cost.Energies(*start * np.exp(shifts))
        return others + cost.sustained(np.subtract(bursts, others), work, GPUS["sm_90"], energies)

    return cost.Energies(*start * np.exp(_best_shifts(estimates, start.size, problems, measured)))


def _best_shifts(estimates: Callable, count: int, problems: tuple[int, ...], measured: tuple[float, ...]) -> np.ndarray:
    """The logarithms of the factors by which so many rates should change."""
    _, members, counts = np.unique(problems, return_inverse=True, return_counts=True)
    best = np.full(len(counts), np.inf)
    np.minimum.at(best, members, measured)
    loss, times = np.log(measured / best[members]), np.array(measured)
    weights = np.exp(-2 * loss)

    def mean_by_problem(values: np.ndarray, by: np.ndarray) -> np.ndarray:
        return np.bincount(members, values * by) / np.bincount(members, by)

    def errors(shifts: np.ndarray) -> np.ndarray:
        error = np.log(estimates(shifts) / times)
        own = error - (1 - _SHARED_WEIGHT) * mean_by_problem(error, weights)[members]
        lost = mean_by_problem(loss, np.exp(-_SHARPNESS * (error + loss)))
        return np.concatenate([own * weights / counts[members] ** 0.25, _PICK_WEIGHT * lost, _PRIOR_WEIGHT * shifts])

    return least_squares(errors, np.zeros(count), loss="soft_l1", f_scale=0.1, max_nfev=40).x


def as_source(name: str, record: cost.Rates | cost.Energies) -> str:
    used = (f"{field}={float(f'{value:.3g}'):g}" for field, value in asdict(record).items() if value)
    return f"{name} = {type(record).__name__}({', '.join(used)},)"


def main(
    surveys: list[Path],
    family: list[str] = typer.Option(FAMILIES, help="A family to fit; may be repeated."),  # noqa: B008
) -> None:
    if unknown := [name for name in family if name.upper() not in FAMILIES]:
        raise typer.BadParameter(f"unknown family '{unknown[0]}': use one of {', '.join(FAMILIES)}")
    rows = [json.loads(line) for path in surveys for line in path.read_text().splitlines()]
    samples = [sample for number, row in enumerate(rows) for sample in samples_of(number, row)]
    if limited := [each for each in samples if each.sustained and each.family != "TILED"]:
        print(as_source("ENERGIES", fit_energies(limited)))
    rates, estimates = fit(samples, [name.upper() for name in family])
    for name, fitted in rates.items():
        print(as_source(name, fitted))
    measured, problems = np.array([each.seconds for each in samples]), np.array([each.problem for each in samples])
    errors, mine = np.log(estimates / measured), [problems == number for number in set(problems)]
    share = np.mean([measured[each].min() / measured[each][estimates[each].argmin()] for each in mine])
    print(f"# {len(samples)} times of {len(rows)} problems, off by {errors.std():.1%} (root mean square)")
    print(f"# the pick has {share:.3f} of the best speed")


if __name__ == "__main__":
    typer.run(main)
