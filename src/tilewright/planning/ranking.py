"""Which instance runs a problem, and in how many slices."""

import difflib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tilewright.kernels import instances_for
from tilewright.kernels.instance import Instance
from tilewright.kernels.typical import typical
from tilewright.planning import tuning
from tilewright.planning.options import Options
from tilewright.problem import Gemm
from tilewright.targets.chips import Chip, Gpu
from tilewright.targets.launch import Schedule
from tilewright.targets.target import Target

MAX_SPLIT_BYTES = 4 << 30  # of partial sums, for a split that the caller forces


@dataclass(frozen=True)
class Candidate:
    """An instance, as it would do on one problem."""

    name: str
    reason: str | None  # why it does not support the problem
    split_k: int = 1
    seconds: float = float("inf")  # what it is ranked by: the model's estimate (on a CPU, for one thread) and `penalty`
    penalty: float = 0.0  # the compile-cost penalty of an instance that suits few sizes
    origin: str = field(default="the model", compare=False, repr=False)

    @property
    def supported(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return self.name


def _forced_splits(options: Options) -> int | None:
    return options.split_k or (1 if options.batch_invariant else None)


def _refusal(instance: Instance[Chip], problem: Gemm, chip: Chip, options: Options) -> str | None:
    if not (problem.is_dense or instance.takes_domains):
        return f"it does not take {'a triangle' if problem.triangle else 'groups'}"
    if problem.slots and not instance.gathers:
        return "it does not gather rows"
    if problem.form.products > 1 and problem.form.decoded.is_scaled:
        return "two products can share a factor only if their block scales are decoded with the codes"
    splits, reason = _forced_splits(options) or 1, instance.refusal(problem, chip)
    if reason is None and options.batch_invariant and not instance.is_batch_invariant(problem, splits):
        reason = "its order of summation is not the batch-invariant one"
    return _split_refusal(instance, problem, chip, splits) if reason is None and splits > 1 else reason


def _estimate(instance: Instance[Chip], problem: Gemm, chip: Chip, options: Options) -> Candidate:
    if reason := _refusal(instance, problem, chip, options):
        return Candidate(instance.name, reason)
    problem = problem.evened
    choices = (forced,) if (forced := _forced_splits(options)) else instance.split_choices(problem, chip)
    seconds, splits = min((instance.seconds(problem, chip, splits), splits) for splits in choices)
    penalty = compile_cost_penalty(instance, problem, chip, seconds)
    return Candidate(instance.name, None, splits, seconds + penalty, penalty)


def _split_refusal(instance: Instance[Chip], problem: Gemm, chip: Chip, splits: int) -> str | None:
    if not instance.can_split:
        return "it does not split K"
    schedule = instance.schedule(problem, chip, splits)
    if schedule.workspace_bytes > MAX_SPLIT_BYTES:
        size, limit = schedule.workspace_bytes >> 20, MAX_SPLIT_BYTES >> 20
        return f"split_k={splits} would need {size} MiB for partial sums, and the limit is {limit} MiB"
    if max(launch.groups for launch in schedule.launches) >= 1 << 31:
        return f"split_k={splits} would need more workgroups than a launch can have"
    return None


def compile_cost_penalty(instance: Instance[Chip], problem: Gemm, chip: Chip, seconds: float) -> float:
    """The seconds that a seldom used instance must save on each call. Other chips, and wide types, take longer."""
    if not instance.has_compile_penalty(problem):
        return 0.0
    if not (isinstance(chip, Gpu) and chip.hopper):
        return 4e-6
    bits, is_long = problem.form.operand.bits, seconds > 20e-6 or problem.k > max(problem.m, problem.n)
    share = 0.2 * seconds * (bits >= 32)
    if problem.batch == 1 and is_long:  # a layer; brief and batched products come in many more shapes
        return 0.4e-6 + share
    is_contested = bits != 16 and not problem.a.row_major  # wgmma needs a copy of it, so more families compete
    return (2e-6 if is_contested else 1e-6) + share


@lru_cache(256)
def _estimates(problem: Gemm, chip: Chip, options: Options, only: Instance[Chip] | None) -> list[tuple[Any, Candidate]]:
    instances = [only] if only else instances_for(chip)
    return sorted(((each, _estimate(each, problem, chip, options)) for each in instances), key=lambda x: x[1].seconds)


def _assessed(problem: Gemm, chip: Chip, options: Options, only: Instance[Chip] | None = None) -> Iterator[Candidate]:
    """The order and the figures are those of the typical sizes. What an instance supports goes by the true ones."""
    for instance, estimate in _estimates(typical(problem, chip), chip, options, only):
        if not estimate.supported:  # a limit may lie between the two
            yield _estimate(instance, problem, chip, options)
        else:
            yield Candidate(instance.name, why) if (why := _refusal(instance, problem, chip, options)) else estimate


def rank(problem: Gemm, chip: Chip, options: Options) -> list[Candidate]:
    """Every instance of the chip: those that support the problem first, the best by the model in front."""
    return sorted(_assessed(problem, chip, options), key=lambda each: not each.supported)


def instance_named(name: str, chip: Chip) -> Instance[Chip] | None:
    return next((each for each in instances_for(chip) if each.name.lower() == name.strip().lower()), None)


def choose(problem: Gemm, target: Target, options: Options) -> Candidate:
    """The instance that the caller names, or else the tuned one, or else the model's."""
    chip = target.chip
    if options.instance is not None:
        instance = instance_named(options.instance, chip)
        if instance is None:
            close = difflib.get_close_matches(options.instance, [each.name for each in instances_for(chip)], 1)
            hint = f"did you mean '{close[0]}'?" if close else "tw.instances(a, b) lists them"
            raise ValueError(f"{chip.name} has no instance '{options.instance}': {hint}")
        forced = next(_assessed(problem, chip, options, instance))
        if not forced.supported:
            raise ValueError(f"the instance {forced.name} does not support this product: {forced.reason}")
        return replace(forced, origin="the caller")
    supporting = (each for each in _assessed(problem, chip, options) if each.supported)
    best = _tuned(problem, target, options) or next(supporting, None)
    if best is None:
        reasons = [each.reason or "" for each in rank(problem, chip, options)]
        limits = [reason for reason in reasons if reason.startswith(("split_k", "on a GPU"))]
        raise ValueError(f"no instance on {chip.name} supports this product: {(limits or reasons)[-1]}")
    return best


def _tuned(problem: Gemm, target: Target, options: Options) -> Candidate | None:
    winner = None if options.batch_invariant or not problem.is_dense else tuning.look_up(problem, target)
    if winner is None or options.split_k not in (None, winner.split_k):
        return None
    instance = instance_named(winner.instance, target.chip)
    if instance is None:
        reason: str | None = "this version has no such instance"
    else:
        candidate = next(_assessed(problem, target.chip, replace(options, split_k=winner.split_k), instance))
        if candidate.supported:
            return replace(candidate, origin=str(tuning.path_for(target)))
        reason = candidate.reason
    where = tuning.path_for(target)
    warnings.warn(
        f"ignoring the entry for {winner.instance!r} in {where}: {reason}", tuning.TuningWarning, stacklevel=2
    )
    return None


def schedule_of(candidate: Candidate, problem: Gemm, chip: Chip) -> Schedule:
    instance = instance_named(candidate.name, chip)
    assert instance is not None
    return instance.schedule(problem, chip, candidate.split_k)
