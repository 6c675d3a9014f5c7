"""Telling a person why a product runs as it does."""

from collections.abc import Sequence

from tilewright.arrays.dtypes import e4m3, e8m0
from tilewright.formats.format import WHOLE
from tilewright.kernels import roofline
from tilewright.planning.ranking import Candidate, instance_named
from tilewright.planning.request import Scaling
from tilewright.runtime.plan import Plan
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import Address

_RUNNERS_UP = 5
_SCHEMES = {"i4": "int4", "u4": "uint4", "i8": "int8", "u8": "uint8", "e2m3": "fp6", "e3m2": "fp6"}
_SCHEMES |= dict.fromkeys(("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"), "fp8")
_FP4_SCHEMES = {e8m0: "mxfp4", e4m3: "nvfp4"}


def explain(plan: Plan, scalings: Sequence[Scaling | None] = (None, None)) -> str:
    problem, choice, target = plan.whole, plan.choice, plan.target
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
            *(f"{name:<12}{_quantised(plan, name, x)}" for name, x in zip("ab", scalings, strict=True) if x),
            f"target      {target.title}" + ", estimates for one thread" * isinstance(target.chip, Cpu),
            f"chosen      {rows[0]}  (by {choice.origin})",
            *(f"{'' if index else 'runners-up':<12}{row}" for index, row in enumerate(rows[1:])),
            f"launches    {launches}; {schedule.workspace_bytes:,} bytes of workspace",
            f"roofline    {_time(max(math, memory))}, bound by {'arithmetic' if math > memory else 'memory'} "
            f"(arithmetic {_time(math)}, memory {_time(memory)})",
        ]
    )


def _quantised(plan: Plan, slot: str, scaling: Scaling) -> str:
    format, name = scaling.format, scaling.format.dtype.name.removesuffix("x2")
    scheme = _FP4_SCHEMES.get(format.scale_dtype, "fp4") if name == "e2m1" else _SCHEMES.get(name, name)
    sides = " x ".join("all" if side == WHOLE else str(side) for side in format.block or (WHOLE, WHOLE))
    facts = [f"{name} codes", f"{format.scale_dtype} scales for blocks of {sides}"]
    facts += [f"{format.zero_dtype} zero points"] * bool(scaling.zero) + ["a tensor scale"] * bool(scaling.tensor_scale)
    facts += ["an order of K"] * bool(scaling.order) + ["prepacked" if format.prepacking else "not prepacked"]
    return f"{scheme} ({', '.join(facts)}), {_decoding(plan, slot)}"


def _decoding(plan: Plan, slot: str) -> str:
    problem, chip = plan.problem, plan.target.chip
    assert problem is not None
    assert plan.choice is not None
    sources = (launch.arguments.get("source") for launch in plan.schedule.launches)
    if any(isinstance(source, Address) and source.slot == slot for source in sources):
        return "copied to the workspace first"
    instance = instance_named(plan.choice.name, chip)
    assert instance is not None
    if isinstance(chip, Cpu):
        return f"decoded {instance.decoding_site}"
    if dtype := problem.form.decodes_to[problem.b.slot == slot]:
        return f"decoded to {dtype} {instance.decoding_site}"
    return "multiplied as codes, whose sums are then scaled"


def _cost(candidate: Candidate) -> str:
    return _time(candidate.seconds) + f", of which {_time(candidate.penalty)} is a compile-cost penalty" * bool(
        candidate.penalty
    )


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
