"""The costs that a plan shows, with nothing compiled or launched: kernels and memory."""

from collections.abc import Iterator
from itertools import product

from tilewright.bench.budgets.reading import Reading
from tilewright.bench.case import Case
from tilewright.planning.options import Options
from tilewright.runtime.plan import Plan
from tilewright.targets.launch import Schedule
from tilewright.targets.target import Target

_COMPILES = 16
_BORROWED_BYTES, _COPIED_BYTES = 64 << 20, 1 << 30
# Every small size, where the choice changes fastest; then sizes of each alignment in turn.
_SWEEP = (*range(1, 65), *(size + shift for size in range(72, 4096, 72) for shift in (0, 1, 2)), 4096)
_SIDES, _DEPTHS, _BATCHES = (8, 64, 256, 1024, 16384), (512, 1 << 20), (1, 9)
_COPIED = (
    *(
        Case(*sizes, dtype="bf16")
        for sizes in ((4095,) * 3, (4096, 50257, 769), (3, 9, 1000001), (60001, 50001, 20001))
    ),
    Case(8192, 8192, 8192, dtype="f32"),
)


def _schedule(case: Case, target: Target) -> Schedule:
    return Plan(case.problem(target.device), Options(), target).schedule


def _extra_bytes(case: Case, target: Target) -> int:
    schedule = _schedule(case, target)
    return schedule.workspace_bytes + schedule.counter_bytes


def compiles(target: Target, dtype: str, layout: str, axis: str) -> Reading:
    """As `axis`, which is M, N or K, goes from 1 to 4096 with the others at 1024."""
    sizes = ([size if each == axis else 1024 for each in "MNK"] for size in _SWEEP)
    schedules = (_schedule(Case(m, n, k, 1, dtype, layout), target) for m, n, k in sizes)
    count = len({launch.kernel for schedule in schedules for launch in schedule.launches})
    problem = f"{'x'.join(each if each == axis else '1024' for each in 'MNK')} {dtype} {layout}"
    return Reading(f"compiles in a sweep of {len(_SWEEP)} sizes from 1 to 4096", problem, count, _COMPILES, "count")


def sweeps(target: Target) -> Iterator[Reading]:
    for (dtype, layout), axis in product((("bf16", "NT"), ("f32", "NN")), "MNK"):
        yield compiles(target, dtype, layout, axis)


def memory(target: Target) -> Iterator[Reading]:
    for dtype in ("bf16", "f64"):
        cases = (Case(m, n, k, batch, dtype, "NT") for m, n, k, batch in product(_SIDES, _SIDES, _DEPTHS, _BATCHES))
        sizes = {case: _extra_bytes(case, target) for case in cases}
        worst, note = max(sizes, key=sizes.__getitem__), f"the most of {len(sizes)} aligned problems"
        yield Reading("extra memory", str(worst), sizes[worst], _BORROWED_BYTES, "bytes", note)
    for case in _COPIED:
        factors = (case.m + case.n) * case.k * case.element.size
        budget = _BORROWED_BYTES + min(2 * factors, _COPIED_BYTES)
        yield Reading(
            "extra memory, with repacking or splitting", str(case), _extra_bytes(case, target), budget, "bytes"
        )
