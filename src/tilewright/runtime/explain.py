"""Telling a person why a product runs as it does."""

from tilewright.kernels import roofline
from tilewright.planning.ranking import Candidate
from tilewright.runtime.plan import Plan
from tilewright.targets.chips import Cpu

_RUNNERS_UP = 5


def explain(plan: Plan) -> str:
    problem, choice, target = plan.problem, plan.choice, plan.target
    if problem is None or choice is None:
        return "The result is empty, so there is nothing to compute."
    layout = "".join("N" if factor.row_major else "T" for factor in (problem.a, problem.b))
    math, memory = roofline(problem, target.chip)
    schedule = plan.schedule
    others = [each for each in plan.candidates if each.supported and each.name != choice.name]
    width = max(len(each.name) for each in (choice, *others[:_RUNNERS_UP]))
    rows = [f"{c.name:<{width}}  split_k={c.split_k:<3}  {_cost(c)}" for c in (choice, *others[:_RUNNERS_UP])]
    launches = ", ".join(f"{launch.kernel.name} x {launch.groups}" for launch in schedule.launches)
    return "\n".join(
        [
            f"problem     m={problem.m} n={problem.n} k={problem.k} batch={problem.batch} {layout}, "
            f"{problem.a.dtype} @ {problem.b.dtype} -> {problem.out.dtype}",
            f"target      {target.title}" + ", estimates for one thread" * isinstance(target.chip, Cpu),
            f"chosen      {rows[0]}  (by {choice.origin})",
            *(f"{'' if index else 'runners-up':<12}{row}" for index, row in enumerate(rows[1:])),
            f"launches    {launches}; {schedule.workspace_bytes:,} bytes of workspace",
            f"roofline    {_time(max(math, memory))}, bound by {'arithmetic' if math > memory else 'memory'} "
            f"(arithmetic {_time(math)}, memory {_time(memory)})",
        ]
    )


def _cost(candidate: Candidate) -> str:
    return _time(candidate.seconds) + f", of which {_time(candidate.penalty)} is a compile-cost penalty" * bool(
        candidate.penalty
    )


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
