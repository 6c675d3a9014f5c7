"""A matrix times its own transpose: half of the result is computed, and the other half is its mirror image."""

from dataclasses import replace

from tilewright.kernels.mirror import mirroring
from tilewright.problem import Triangle
from tilewright.runtime.plan import Plan
from tilewright.targets.launch import Hazard, Schedule

SAME_ADDRESS = Hazard("b", "a", -1, 1, harmless=-1)  # which only a call can tell

_LEAST_SIDE = 128
_LEAST_SECONDS = 20e-6  # such a call goes through Python, and takes a second launch


def may_be_symmetric(plan: Plan) -> bool:
    """Whether the result is, if the factors start at one address; and whether knowing that is likely to pay."""
    problem, options = plan.asked, plan.options
    if problem.m != problem.n or problem.n < _LEAST_SIDE or not problem.is_dense:
        return False
    if options.instance or options.split_k or options.batch_invariant:
        return False
    a, turned = problem.a, problem.b.transposed
    varies = any(each.strides[-2] or each.strides[-1] for each in problem.inputs)
    return (a.dtype, a.strides) == (turned.dtype, turned.strides) and not varies and plan.seconds > _LEAST_SECONDS


def symmetric_schedule(plan: Plan) -> Schedule:
    """The plan's own, if the model finds that no slower."""
    assert plan.whole is not None
    out = plan.whole.out
    half = Plan(replace(plan.whole, triangle=Triangle(is_upper=False, may_overshoot=True)), plan.options, plan.target)
    if half.seconds + plan.seconds_to_pass(out.distinct_bytes // 2) >= plan.seconds:
        return plan.schedule
    return Schedule.of(half.schedule, mirroring(out, plan.target.chip))
