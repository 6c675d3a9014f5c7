"""Instance against instance on one problem."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from tilewright.bench.case import Case
from tilewright.bench.operands import Contender
from tilewright.bench.results import Result
from tilewright.bench.rig import Rig
from tilewright.bench.timing import ROUNDS
from tilewright.bench.workload import Workload, plan_for
from tilewright.planning.options import Options
from tilewright.planning.ranking import Candidate

_BLOCK_SECONDS = 0.01  # enough to rank kernels of one library, which need no pause between them


def supporting(case: Case, rig: Rig, options: Options) -> list[Candidate]:
    """What `tw.instances` lists for the problem: the model's pick is first."""
    return [each for each in plan_for(case, rig, options).candidates if each.supported]


def forced(workload: Workload, kernel: Candidate, options: Options) -> Contender:
    return workload.ours(replace(options, instance=kernel.name, split_k=kernel.split_k))


def trial(workload: Workload, kernel: Candidate, options: Options, rounds: int = ROUNDS) -> Result:
    """Check one instance, and time it alone."""
    with Result(workload.case, kernel).attempt() as result:
        (timer,) = workload.timers(forced(workload, kernel, options))
        timer.settle()  # the check has left NumPy's threads spinning
        result.seconds = median(timer.block(_BLOCK_SECONDS) for _ in range(rounds))
    return result


def fastest_first(trials: Iterable[Result]) -> list[Result]:
    return sorted(trials, key=lambda each: each.seconds or float("inf"))
