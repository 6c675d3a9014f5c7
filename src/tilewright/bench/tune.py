"""Finding the fastest instance by measurement, and storing it for later calls."""

from dataclasses import dataclass, field, replace

from tilewright.bench.case import Case
from tilewright.bench.measure import workload_type
from tilewright.bench.results import Result, UnmeasuredError
from tilewright.bench.rig import Rig
from tilewright.bench.sweep import fastest_first, forced, supporting, trial
from tilewright.bench.timing import ROUNDS, race
from tilewright.bench.triangular import TriangularWorkload
from tilewright.bench.workload import Workload, plan_for
from tilewright.planning import tuning
from tilewright.planning.options import Options
from tilewright.planning.ranking import Candidate

_LEADERS = 3
_SPLIT_FACTORS = (0.5, 0.75, 1.5, 2)  # of the model's count
_MARGIN = 1.01  # a lead that is smaller is noise


@dataclass
class Tuning(Result):
    """The winner, which is stored if it is "ok"."""

    gain: float | None = None  # its speed over that of the model's pick
    trials: list[Result] = field(default_factory=list)


def contestants(case: Case, rig: Rig, options: Options) -> list[Candidate]:
    """The supporting instances, the model's pick first; then each with split counts around the model's."""
    kernels = supporting(case, rig, options)
    if options.split_k is not None or case.terms.needs_blas:  # `tw.blas` cannot force a split
        return kernels
    nearby = {
        kernel.name: {round(kernel.split_k * factor) for factor in _SPLIT_FACTORS} - {0, kernel.split_k}
        for kernel in kernels
    }
    return kernels + [
        kernel
        for splits in sorted(set().union(*nearby.values()))
        for kernel in supporting(case, rig, replace(options, split_k=splits))
        if splits in nearby.get(kernel.name, ())
    ]


def tune(case: Case, rig: Rig, options: Options | None = None, rounds: int = ROUNDS) -> Tuning:
    """Try every contestant briefly, let the leaders challenge the model's pick, and store the winner."""
    options = options or Options()
    with Tuning(case).attempt() as found:
        if case.is_routed or workload_type(case) is TriangularWorkload:
            raise UnmeasuredError("skipped", "tuning files do not hold grouped products or triangles")
        if not (kernels := contestants(case, rig, options)):
            raise UnmeasuredError("skipped", "no instance supports this problem")
        workload = workload_type(case)(case, rig, options.math)
        found.trials = [trial(workload, kernel, options, rounds) for kernel in kernels]
        if not (right := [each for each in found.trials if each.status == "ok"]):
            return Tuning(**vars(found.trials[0]), trials=found.trials)
        leaders = [right[0], *fastest_first(right)[:_LEADERS]]
        found.kernel, found.seconds, lead = _play_off(workload, leaders, options, rounds)
        found.gain = lead if right[0] is found.trials[0] else None
    if found.kernel and found.seconds:
        problem = plan_for(case, rig, options).problem
        assert problem is not None
        tuning.store(problem, rig.target, tuning.Winner(found.kernel.name, found.kernel.split_k), found.seconds)
    return found


def _play_off(
    workload: Workload, leaders: list[Result], options: Options, rounds: int
) -> tuple[Candidate, float | None, float]:
    """The first holds the title until another beats it in a full race. With its time, and its lead over the first."""
    kernels = list(dict.fromkeys(each.kernel for each in leaders if each.kernel))
    timers = workload.timers(*(forced(workload, kernel, options) for kernel in kernels))
    timers[0].settle()  # once, after the checks: from here on all share our threads
    for timer in timers:
        timer.settle = lambda: None
    holder, seconds, lead = 0, leaders[0].seconds, 1.0
    for challenger in range(1, len(kernels)):
        outcome = race(timers[challenger], timers[holder], rounds)
        if outcome.speed_up > _MARGIN:
            holder, seconds, lead = challenger, outcome.seconds, lead * outcome.speed_up
        else:
            seconds = outcome.rival_seconds
    return kernels[holder], seconds, lead
