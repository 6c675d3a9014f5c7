"""Time the model's pick and its rivals on problems drawn at random, and say how much time the picks lose.

    python tools/survey.py --suite full --count 450 --seconds 260 --out survey.jsonl

On a GPU it needs the `cuda` extra and a CUDA build of torch. Results are not checked, and GPU times are short bursts
from a cold L2: they rank instances, and are no benchmark. The best few of long products also run at the power limit.

A survey has a line of JSON for the device, and then one for each problem, with microseconds by instance and split.
A split is the number of slices of K. "12/4" is 12 slices in clusters of 4, and "12/c" has a cooperative fix-up.
"""

import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from math import ceil, inf
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest.mock import patch

import typer
from shapes import PORTABLE, draw

from tilewright.bench import suites
from tilewright.bench.case import EXPERT_OPS, Case
from tilewright.bench.devices import default_target, open_rig
from tilewright.bench.measure import workload_type
from tilewright.formats.array import QuantizedArray
from tilewright.kernels import instances_for
from tilewright.kernels.gpu.hopper.sliced import Sliced
from tilewright.kernels.gpu.scheduler import Grid
from tilewright.planning.options import Options
from tilewright.planning.ranking import rank
from tilewright.targets import running_target
from tilewright.targets.host.threads import allowed_cores
from tilewright.targets.launch import Schedule
from tilewright.targets.target import Target

FORMAT = 1
PROBLEM_FIELDS = ("m", "n", "k", "batch", "dtype", "layout", "op", "group")
# A dual GEMM's second b goes as c.
_SLOTS = ("a", "b", "out", "c", "bias", "ends", "a.scale", "b.scale", "b.zero", "b.tensor_scale")
_SLACK, _MOST_TRIALS = 1.6, 40  # rivals are estimated within this factor of the pick
_VARIETY = 0.025  # each further split of an instance counts as this much slower, so that more instances get a trial
_BURST_SECONDS, _MOST_CALLS = 250e-6, 24
_WARMING_SECONDS, _BLOCK_SECONDS = 0.015, 0.03  # the clock takes some tens of milliseconds to follow the load
_LONG_SECONDS, _NEAR, _MOST_SUSTAINED = 20e-6, 1.12, 5
_SUSTAINED_SHARE = 0.45  # of the time spent on drawn problems

Call = Callable[[int], object]  # takes a stream


class Trial(NamedTuple):
    instance: str
    split: str
    estimate: float
    schedule: Schedule


@contextmanager
def forcing(split: str) -> Iterator[int]:
    """It yields the number of slices, and keeps the model from choosing how they are added up."""
    slices, _, cluster = split.partition("/")
    size = int(cluster) if cluster.isdigit() else 1

    def only(grid: Grid) -> list[Grid]:
        return [replace(grid, cluster_splits=size, global_splits=grid.splits // size, is_cooperative=cluster == "c")]

    with patch.object(Grid, "regroupings", only if cluster else Grid.regroupings):
        yield int(slices)


def _splits(instance: Any, problem: Any, chip: Any) -> Iterator[str]:
    for slices in instance.split_choices(problem, chip):
        if slices > 1 and isinstance(instance, Sliced):
            grids = instance._grid(problem, chip, slices).regroupings()
            yield from (f"{slices}/{'c' if grid.is_cooperative else grid.cluster_splits}" for grid in grids)
        else:
            yield str(slices)


def trials(case: Case, target: Target) -> list[Trial]:
    """The model's pick comes first."""
    problem, chip = case.problem(target.device).normalised("default"), target.chip
    instances, family = {each.name: each for each in instances_for(chip)}, "tiled" * (case.group == PORTABLE)
    names = [each.name for each in rank(problem, chip, Options()) if each.supported and each.name.startswith(family)]

    def estimate(name: str, split: str) -> float:
        with forcing(split) as slices:
            return instances[name].seconds(problem.evened, chip, slices)

    def trial(name: str, split: str, seconds: float) -> Trial:
        with forcing(split) as slices:
            return Trial(name, split, seconds, instances[name].schedule(problem, chip, slices))

    found = []
    for name in names:
        splits = sorted((estimate(name, split), split) for split in _splits(instances[name], problem.evened, chip))
        found += [(time * (1 + _VARIETY * place), name, split, time) for place, (time, split) in enumerate(splits)]
    pick, *others = found
    rivals = sorted(each for each in others if each[-1] < _SLACK * pick[-1])
    return [trial(*each[1:]) for each in (pick, *rivals[: _MOST_TRIALS - 1])]


def _trials_on(target: str, case: Case) -> list[Trial]:
    return trials(case, running_target(target))


def _compile(target: str, schedule: Schedule) -> None:
    running_target(target).prepare(schedule, _SLOTS)


def _medians(timers: Sequence[Callable[[], float]], warm: bool) -> list[float]:
    """An H100's clock dips by a tenth about once a second, so each has three turns, in orders that share no rhythm."""
    times: list[list[float]] = [[] for _ in timers]
    for turn in range(3 + warm):
        for index in Random(turn).sample(range(len(timers)), len(timers)):
            times[index].append(timers[index]())
    return [statistics.median(each[warm:]) for each in times]


def _time_on_cpu(call: Call) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.004 or not count:
        call(0)
        count += 1
    return elapsed / count


def _graph_timer(calls: list[Call], count: int, replays: int, before: Callable[[Any], object]) -> Callable[[], float]:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream().cuda_stream
    graph.capture_begin()
    for number in range(count):
        calls[number % len(calls)](stream)
    graph.capture_end()

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before(graph)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / (replays * count)

    return measure


@cache
def _larger_than_l2() -> Any:
    import torch

    return torch.zeros(48 << 20, device="cuda")


def _burst_timer(calls: list[Call], seconds: float) -> Callable[[], float]:
    count = min(max(round(_BURST_SECONDS / seconds), 2), _MOST_CALLS)
    return _graph_timer(calls, count, 1, lambda _: _larger_than_l2().sum())


def _sustained_timer(calls: list[Call], seconds: float) -> Callable[[], float]:
    count = len(calls) * ceil(1e-3 / seconds / len(calls))
    warming, replays = (ceil(span / seconds / count) for span in (_WARMING_SECONDS, _BLOCK_SECONDS))
    return _graph_timer(calls, count, replays, lambda graph: [graph.replay() for _ in range(warming)])


def measure(case: Case, rig: Any, listed: list[Trial], sustain: bool) -> dict[str, Any]:
    """A problem's line. Only those of the suite have an origin."""
    on_gpu = rig.target.device.kind == "cuda"
    workload = workload_type(case)(case, rig, sets=min(rig.set_count(case.traffic), _MOST_CALLS))

    def addresses(x: Any) -> tuple[int, ...]:
        a, b = (each.data if isinstance(each, QuantizedArray) else each for each in (x.a, x.b))
        qparams = (getattr(getattr(x, factor), part, None) for factor, part in (slot.split(".") for slot in _SLOTS[6:]))
        arrays = (a, b, x.out, x.up, x.bias, getattr(workload, "ends", None), *qparams)
        return tuple(0 if each is None else each.data_ptr() if on_gpu else each.ctypes.data for each in arrays)

    def table(indices: Sequence[int], times: list[float]) -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = {}
        for index, seconds in zip(indices, times, strict=True):
            found.setdefault(listed[index].instance, {})[listed[index].split] = float(f"{seconds * 1e6:.4g}")
        return found

    arguments, launchers = (
        list(map(addresses, workload.sets)),
        [rig.target.prepare(each.schedule, _SLOTS) for each in listed],
    )
    calls = [[partial(launcher, each) for each in arguments] for launcher in launchers]
    timers = [_burst_timer(each, listed[0].estimate) if on_gpu else partial(_time_on_cpu, each[0]) for each in calls]
    bursts, everyone = _medians(timers, warm=True), range(len(listed))
    line = {"problem": [getattr(case, name) for name in PROBLEM_FIELDS], "suite": bool(case.origin)}
    line["burst"], best = table(everyone, bursts), min(bursts)
    # The estimates count energy, and so add what bursts cannot show.
    likely = sorted(everyone, key=lambda index: bursts[index] * listed[index].estimate)
    near = [0, *(index for index in likely if index and bursts[index] < _NEAR * best)][:_MOST_SUSTAINED]
    if on_gpu and sustain and case.group != PORTABLE and best > _LONG_SECONDS and len(near) > 1:
        line["sustained"] = table(near, _medians([_sustained_timer(calls[each], best) for each in near], warm=False))
    return line


def main(
    seed: int = 0,
    count: int = 40,
    kind: list[str] = typer.Option([], help="A kind of problem in shapes.py; may be repeated."),  # noqa: B008
    suite: str = typer.Option("", help="Start with this suite, such as full or llm, as a test set that no fit sees."),
    seconds: float = typer.Option(inf, help="Start no problem after this long."),
    out: Path | None = None,
) -> None:
    name, deadline = default_target(), time.monotonic() + seconds
    try:
        cases = draw(name == "cuda", seed, count, kind)
        if suite:
            rows = suites.load(suite, running_target(name).device)
            cases[:0] = [each for each in rows if not each.is_interaction and each.op not in EXPERT_OPS]
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    with multiprocessing.get_context("spawn").Pool(len(allowed_cores())) as pool:
        listings = pool.map(partial(_trials_on, name), cases, 4)
        schedules = {tuple(each.kernel for each in x.schedule.launches): x.schedule for y in listings for x in y}
        compiling = pool.map_async(partial(_compile, name), schedules.values(), 1)
        rig = open_rig(name)
        compiling.get()
    if name == "cuda":
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    losses, credit = [], 0.0
    with open(out or os.devnull, "w") as file:
        write = partial(print, file=file, flush=True)
        write(json.dumps({"format": FORMAT, **rig.describe(), "bandwidth": getattr(rig.target.chip, "bandwidth", 0)}))
        for case, listed in zip(cases, listings, strict=True):
            if (start := time.monotonic()) > deadline:
                break
            line = measure(case, rig, listed, sustain=credit >= 0)
            write(json.dumps(line, separators=(",", ":")))
            credit += (time.monotonic() - start) * (_SUSTAINED_SHARE - ("sustained" in line)) * (not case.origin)
            times = [(time, name, split) for name, each in line["burst"].items() for split, time in each.items()]
            losses.append(times[0][0] / min(times)[0])
            print(f"{case!s:30}{case.op:10}{losses[-1]:.2f}  {' '.join(times[0][1:])}, best {' '.join(min(times)[1:])}")
    loss = statistics.geometric_mean(losses or [1])
    print(f"{rig.target.title}: on {len(losses)} problems the pick takes {loss:.3f} of the best time")


if __name__ == "__main__":
    typer.run(main)
