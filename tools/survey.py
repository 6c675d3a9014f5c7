"""Time every instance on problems drawn at random, and say how near the model's picks come to the best.

    python tools/survey.py --seed 1 --count 40 --out survey.jsonl

Results are not checked, and GPU times are short bursts from a cold L2: they rank instances, and are no benchmark.
With --sustained, the first few instances of each problem also run long enough to meet the card's power limit.
"""

import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cache, partial
from math import ceil
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest.mock import patch

import typer
from shapes import draw

from tilewright.arrays.dtypes import as_dtype
from tilewright.bench import suites
from tilewright.bench.case import Case
from tilewright.bench.devices import default_target, open_rig
from tilewright.bench.workload import Workload
from tilewright.kernels import instances_for
from tilewright.kernels.gpu.scheduler import MOST_COOPERATING, Grid
from tilewright.planning.options import Options
from tilewright.runtime.plan import Plan
from tilewright.targets import running_target
from tilewright.targets.host.threads import allowed_cores
from tilewright.targets.launch import Schedule
from tilewright.targets.target import Target

_SLOTS = ("a", "b", "out")
_BURST_SECONDS, _WARMING_SECONDS, _BLOCK_SECONDS = 250e-6, 0.025, 0.045


class Trial(NamedTuple):
    instance: str
    splits: int
    peers: int | None  # the size of the teams, where it is not the model's; 0 for teams of one that wait


def in_teams_of(peers: int | None) -> AbstractContextManager[object]:
    def only(grid: Grid) -> list[Grid]:
        return [
            replace(
                grid, cluster_splits=peers or 1, global_splits=grid.splits // (peers or 1), is_cooperative=peers == 0
            )
        ]

    return patch.object(Grid, "regroupings", only) if peers is not None else nullcontext()


def trials(case: Case, target: Target, math: str, slack: float, variants: int) -> Iterator[tuple[Trial, Schedule]]:
    """The model's pick first. Instances within `slack` of it by the model follow, each in its best `variants`."""
    plan = Plan(case.request(target.device).problem, Options(math), target)
    problem, chip, pick = plan.problem, target.chip, plan.choice
    by_name = {each.name: each for each in instances_for(chip)}
    for candidate in dict.fromkeys((pick, *plan.candidates)):
        if not candidate.supported or candidate.seconds > slack * pick.seconds:
            continue
        instance, others = by_name[candidate.name], []
        for splits in instance.split_choices(problem, chip):
            teams = [size for size in (1, 2, 3, 4, 6, 8) if splits % size == 0] + [0] * (2 < splits <= MOST_COOPERATING)
            for peers in teams if "sliced" in instance.name else [None]:
                with in_teams_of(peers):
                    others.append((instance.seconds(problem, chip, splits), Trial(instance.name, splits, peers)))
        others = [trial for seconds, trial in sorted(others) if candidate.seconds < seconds < slack * pick.seconds]
        for trial in (Trial(instance.name, candidate.split_k, None), *others[: variants - 1]):
            with in_teams_of(trial.peers):
                schedule = instance.schedule(problem, chip, trial.splits)
            yield trial, schedule


def _listed(target: str, math: str, slack: float, variants: int, case: Case) -> list[tuple[Trial, Schedule]]:
    return list(trials(case, running_target(target), math, slack, variants))


def _compile(target: str, schedule: Schedule) -> None:
    running_target(target).prepare(schedule, _SLOTS)


def _time_on_cpu(call: Callable[[int], object]) -> Callable[[], float]:
    def measure() -> float:
        call(0)
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 0.004 or not count:
            call(0)
            count += 1
        return elapsed / count

    return measure


@cache
def _cache_filler() -> Any:
    import torch

    return torch.zeros(24 << 20, device="cuda")


def _captured(calls: list[Callable[[int], object]], count: int) -> tuple[Any, int]:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream().cuda_stream
    graph.capture_begin()
    for number in range(count):
        calls[number % len(calls)](stream)
    graph.capture_end()
    return graph, count


def _time_on_gpu(calls: list[Callable[[int], object]], estimate: float) -> Callable[[], float]:
    import torch

    graph, count = _captured(calls, max(round(_BURST_SECONDS / estimate), 2))

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _cache_filler().sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / count

    return measure


def _time_sustained(calls: list[Callable[[int], object]], estimate: float) -> float:
    """The clock takes some tens of milliseconds to follow the load."""
    import torch

    graph, count = _captured(calls, len(calls) * ceil(_BURST_SECONDS / estimate / len(calls)))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for seconds, event in ((_WARMING_SECONDS, start), (_BLOCK_SECONDS, end)):
        for _ in range(replays := ceil(seconds / estimate / count)):
            graph.replay()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / (replays * count)


def _times_sustained(contenders: list[list[Callable[[int], object]]], estimate: float) -> list[float]:
    """The clock dips by a tenth about once a second, so each has three turns, in orders that share no rhythm."""
    times: list[list[float]] = [[] for _ in contenders]
    for turn in range(3):
        for index in Random(turn).sample(range(len(contenders)), len(contenders)):
            times[index].append(_time_sustained(contenders[index], estimate))
    return list(map(statistics.median, times))


def survey(case: Case, rig: Any, math: str, listed: list[tuple[Trial, Schedule]], sustained: int) -> dict[str, Any]:
    workload = Workload(case, rig, math)
    on_gpu, sets = rig.target.device.kind == "cuda", workload.sets
    address = (lambda array: array.data_ptr()) if on_gpu else (lambda array: array.ctypes.data)
    values = [(address(x.a), address(x.b), address(x.out)) for x in sets]
    launchers = [rig.target.prepare(schedule, _SLOTS) for _, schedule in listed]
    contenders = [[partial(launcher, each) for each in values[:128]] for launcher in launchers]
    if on_gpu:
        peer_name, contender = next(iter(workload.peers()[0].items()))
        calls = map(contender, sets[:128])
        peer = [lambda stream, call=call: call() for call in calls]
        peer[0](0)
        contenders.append(peer)
    estimate = Plan(case.request(rig.target.device).problem, Options(math), rig.target).choice.seconds
    timers = [_time_on_gpu(calls, estimate) if on_gpu else _time_on_cpu(calls[0]) for calls in contenders]
    rounds = [[timer() for timer in timers] for _ in range(4)][1:]
    seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    return {
        "case": asdict(case),
        "math": math,
        "bandwidth": getattr(rig.target.chip, "bandwidth", None),
        "peer": seconds[-1] if on_gpu else None,
        "peer_name": peer_name if on_gpu else None,
        "trials": [(*trial, each) for (trial, _), each in zip(listed, seconds, strict=False)],
        "sustained": _times_sustained(contenders[: min(sustained * on_gpu, len(listed))], estimate),
    }


def main(
    seed: int = 0,
    count: int = 40,
    group: list[str] = typer.Option([], help="Also take this group of the full suite."),  # noqa: B008
    dtype: list[str] = typer.Option([], help="A type to draw from; may be repeated."),  # noqa: B008
    kind: list[str] = typer.Option([], help="A kind of problem in shapes.py; may be repeated."),  # noqa: B008
    math: str = "default",
    slack: float = float("inf"),
    variants: int = 1,
    sustained: int = 0,
    limit: float = typer.Option(float("inf"), help="Stop after this many seconds of timing."),
    out: Path | None = None,
) -> None:
    name = default_target()
    try:
        cases = draw(name == "cuda", seed, count, [as_dtype(each, "--dtype") for each in dtype], kind)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    rig = open_rig(name)
    if reasons := {rig.lacks(case.element) for case in cases} - {None}:
        raise typer.BadParameter("; ".join(reasons))
    if group:
        cases[:0] = [
            each for each in suites.load("full", running_target(name).device, group) if not each.is_interaction
        ]
    with multiprocessing.get_context("spawn").Pool(len(allowed_cores())) as pool:
        listings = pool.map(partial(_listed, name, math, slack, variants), cases)
        schedules = {tuple(each.kernel for each in s.launches): s for listed in listings for _, s in listed}
        pool.map(partial(_compile, name), schedules.values(), 1)
    shares, deadline = [], time.monotonic() + limit
    if name == "cuda":
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    with open(out or os.devnull, "w") as file:
        for case, listed in zip(cases, listings, strict=True):
            if time.monotonic() > deadline:
                break
            row = survey(case, rig, math, listed, sustained)
            print(json.dumps(row), file=file, flush=True)
            pick, best = row["trials"][0], min(row["trials"], key=lambda trial: trial[-1])
            shares.append(best[-1] / pick[-1])
            print(f"{case!s:36}{shares[-1]:.2f}  {pick[0]} /{pick[1]}, best {best[0]} /{best[1]}")
    print(f"{rig.target.title}: on {len(shares)} problems the pick has {statistics.mean(shares):.3f} of the best speed")


if __name__ == "__main__":
    typer.run(main)
