"""The costs of calls whose kernels are loaded. Host times are medians of bursts too short to fill a GPU's queue."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import truediv
from statistics import fmean, geometric_mean, median

import numpy as np

from tilewright.arrays.view import CPU
from tilewright.bench import suites
from tilewright.bench.budgets.reading import Reading
from tilewright.bench.case import Case
from tilewright.bench.cpu import repeat
from tilewright.bench.cuda import CudaRig
from tilewright.bench.operands import Call, Contender
from tilewright.bench.rig import Rig
from tilewright.bench.timing import race
from tilewright.bench.workload import Workload, plan_for
from tilewright.blas import Handle, sgemm
from tilewright.fusion.fused import fuse
from tilewright.planning.options import Options
from tilewright.products.matmul import matmul, plan

_BURSTS = 60
_BURST_CALLS = 100  # a GPU's queue holds about 1,000 launches, and once it is full the host waits for the device
_HOST_CASES = (
    Case(64, 64, 64, dtype="bf16"),
    Case(1024, 1024, 1024, dtype="bf16"),
    Case(16, 32, 4096, dtype="bf16"),  # cuts K into slices
    Case(301, 403, 205, dtype="bf16"),  # unaligned, and read in place
    Case(1031, 1033, 1035, dtype="bf16"),  # repacked
    Case(2048, 2048, 1024, dtype="f32"),  # split for the tensor cores
)
_TOKENS = 4096
_FACES: dict[str, tuple[Contender, float]] = {
    "tw.matmul": (lambda x: partial(matmul, x.a, x.b, out=x.out), 0.7),
    "a Plan": (lambda x: partial(plan(x.a, x.b), x.a, x.b, out=x.out), 1.0),
    "a bound Plan": (lambda x: plan(x.a, x.b).bind(x.a, x.b, out=x.out), 0.6),
}
_INVARIANT_ON_GPU = {"large": 1.2, "medium": 1.5, "decode": 1.5}
_INVARIANT_ON_CPU = {"large": 1.2, "skinny": None}


def _bursts(calls: Sequence[Call], drain: Callable[[], None]) -> list[list[float]]:
    """For each call, its time on the host in every burst. They take turns, forwards and then backwards."""
    times: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, times, strict=True))
    for call in calls:
        call()
    for _ in range(_BURSTS):
        for call, seconds in turns:
            drain()
            seconds.append(repeat(call, _BURST_CALLS) / _BURST_CALLS)
        turns.reverse()
    drain()
    return times


def host_times(rig: Rig) -> Iterator[Reading]:
    a, target = np.ones((4, 4), np.float32), rig.target_option
    faces: dict[str, Call] = {
        "tw.matmul": partial(matmul, a, a, target=target),
        "tw.blas": partial(sgemm, Handle(target=target), "N", "N", 4, 4, 4, 1, *(a.ravel(), 4) * 2, 0, a.flatten(), 4),
        "tw.fuse": partial(fuse(lambda a, b: a @ b, target=target), a, a),
    }
    for face, seconds in zip(faces, _bursts([*faces.values()], lambda: None), strict=True):
        yield Reading(f"a warm product of NumPy arrays, by {face}", "4x4x4 f32 NN", median(seconds), 5e-6, "seconds")
    yield _new_sizes(rig)
    if isinstance(rig, CudaRig):
        for of_one_face in zip(*[list(_beside_torch(case, rig)) for case in _HOST_CASES], strict=True):
            yield from of_one_face


def _new_sizes(rig: Rig) -> Reading:
    """Every token count once, in a random order. The first half loads the kernels, and the second is the figure."""
    case = Case(_TOKENS, 16, 16) if rig.target.device == CPU else Case(_TOKENS, 4096, 4096, 1, "bf16", "NT")
    x, extra = Workload(case, rig, sets=1).sets[0], []
    for tokens in np.random.default_rng(0).permutation(_TOKENS).tolist():
        call = partial(matmul, x.a[: tokens + 1], x.b, out=x.out[: tokens + 1], target=rig.target_option)
        extra.append(repeat(call, 1) - repeat(call, 1))
        rig.wait()
    note = f"M from 1 to {_TOKENS}; the mean is {fmean(later := extra[_TOKENS // 2 :]) * 1e6:.0f} µs"
    return Reading("host time of a new size, beyond a warm call's", str(case), median(later), 100e-6, "seconds", note)


def _beside_torch(case: Case, rig: CudaRig) -> Iterator[Reading]:
    import torch

    workload, contenders = Workload(case, rig, sets=1), [contender for contender, _ in _FACES.values()]
    for contender in contenders:
        workload.judge(workload.compute(contender))
    x, launches = workload.sets[0], len(plan_for(case, rig, Options()).schedule.launches)
    peer, *ours = _bursts([partial(torch.mm, x.a, x.b, out=x.out), *(each(x) for each in contenders)], rig.wait)
    for (face, (_, budget)), seconds in zip(_FACES.items(), ours, strict=True):
        note = f"{median(seconds) * 1e6:.1f} µs against {median(peer) * 1e6:.1f}"
        note += f", in {launches} launches" * (launches > 1)
        ratio = median(map(truediv, seconds, peer))
        yield Reading(f"host time of {face}, over torch.mm's", str(case), ratio, budget, note=note)


def invariance(rig: Rig, rounds: int) -> Iterator[Reading]:
    device = rig.target.device
    for group, budget in (_INVARIANT_ON_CPU if device == CPU else _INVARIANT_ON_GPU).items():
        ratios = {case: _slowdown(case, rig, rounds) for case in suites.load("full", device, [group])}
        worst = max(ratios, key=ratios.__getitem__)
        mean, note = geometric_mean(ratios.values()), f"worst {ratios[worst]:.2f} ({worst})"
        yield Reading("time with batch_invariant, over the usual", f"the {group} group", mean, budget, note=note)


def _slowdown(case: Case, rig: Rig, rounds: int) -> float:
    both = Options(), Options(batch_invariant=True)
    if len({plan_for(case, rig, options).choice for options in both}) == 1:
        return 1.0  # the same kernel and launch
    workload = Workload(case, rig)
    usual, invariant = workload.timers(*map(workload.ours, both))
    return race(usual, invariant, rounds).speed_up
