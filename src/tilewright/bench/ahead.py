"""Compiling a workload's kernels on all cores, into the caches that the timing process then reads."""

import multiprocessing
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice

from tilewright.bench.case import EXPERT_OPS, Case
from tilewright.planning.options import Options
from tilewright.runtime.plan import Plan
from tilewright.targets import running_target
from tilewright.targets.host.threads import allowed_cores
from tilewright.targets.launcher.target import NativeTarget

_MAX_WORKERS = 8  # on a GPU each has a context of its own
_CASES_PER_WORKER = 4  # with fewer, starting it costs more than it saves
_LOOK_AHEAD = 1024  # cases; kernels serve many sizes, so later ones seldom need another


def _compile(target: str, case: Case, options: Options) -> None:
    device = running_target(target)
    assert isinstance(device, NativeTarget)
    for launch in Plan(case.problem(device.device), options, device).schedule.launches:
        device.loaded(launch)


@contextmanager
def compiling_ahead(jobs: Iterable[tuple[Case, Options]], target: str) -> Iterator[None]:
    """Other processes compile while the block runs, and are gone when it is left, so that they disturb no timing.

    What goes wrong in them is not looked at: it goes wrong again, and is reported, when its problem is measured.
    """
    first = [job for job in islice(jobs, _LOOK_AHEAD) if not (job[0].is_interaction or job[0].op in EXPERT_OPS)]
    if (workers := min(len(allowed_cores()) - 1, len(first) // _CASES_PER_WORKER, _MAX_WORKERS)) < 2:
        yield
        return
    deaf = (signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for this process to handle
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), signal.signal, deaf)
    try:
        compiled = [pool.submit(_compile, target, *job) for job in first]
        yield
        wait(compiled)
    finally:
        pool.shutdown(cancel_futures=True)
