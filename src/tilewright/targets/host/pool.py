"""The threads that run a CPU launch's workgroups.

The caller shares them with workers. A worker that runs out of groups spins briefly, so that the next launch costs it
no wake-up, and then sleeps in Python. Calls on torch's tensors borrow torch's threads instead.

A thread in native code has its memory in a local variable: at exit, Python frees all else that a daemon thread owns.
"""

import _thread
import ctypes
import math
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from functools import cache, partial

import numpy as np

from tilewright.integers import round_up
from tilewright.process import after_fork, immortal, uninterrupted
from tilewright.symbolic import opaque
from tilewright.targets.host import openmp
from tilewright.targets.host.jobs import JOB_BYTES, runtime
from tilewright.targets.host.machine import SCRATCH_BYTES
from tilewright.targets.host.threads import allowed_cores, runs_on_torchs, thread_count
from tilewright.targets.launch import Launcher, Values
from tilewright.targets.launcher.table import FREE, HostStream

_HUGE_PAGE = 2 << 20
SHARE_SECONDS = 50e-6  # less work than this gains nothing even from workers that are spinning
_WAKE_SECONDS = 150e-6  # less work than this is over before a sleeping worker has woken
_PATIENCE_SECONDS = 20e-3  # that Ctrl-C may wait, by the model; starting a thread takes a two-hundredth of it
_OPENMP_SECONDS = 10e-6  # the least work to share with torch's threads, which its last operator has left spinning
_OPENMP_PATIENCE_SECONDS = 0.08  # that Ctrl-C may wait for them; in longer launches, their spinning costs ours little
_GROUPS_A_THREAD = 8


class _Block:
    """Zeroed memory on a boundary. Pages that are never touched cost nothing."""

    def __init__(self, size: int, boundary: int) -> None:
        self._memory = np.zeros(size + boundary, np.uint8)
        self.address = round_up(self._memory.ctypes.data, boundary)


def _job() -> _Block:
    return _Block(JOB_BYTES, 64)


def _scratch() -> _Block:
    return _Block(SCRATCH_BYTES, _HUGE_PAGE)


class _Place:
    """What a thread needs to run groups: a stream to a job of its own, which nobody else watches, or to the pool's."""

    def __init__(self, job: _Block | None = None, scratch: _Block | None = None) -> None:
        self.job, self.scratch = job or _job(), scratch or _scratch()
        self.host_stream = HostStream(FREE, self.job.address, self.scratch.address)
        self.address = ctypes.addressof(self.host_stream)


class _TeamPlace:
    """A stream to so many of torch's threads."""

    def __init__(self, start: int, team: openmp.Team) -> None:
        self.team = ctypes.create_string_buffer(struct.pack(f"{len(team)}q", *team))
        self.scratch = _Block(team.seats * SCRATCH_BYTES, _HUGE_PAGE)
        self.host_stream = HostStream(FREE, ctypes.addressof(self.team), self.scratch.address, start)
        self.address, self.seats = ctypes.addressof(self.host_stream), team.seats


class _Caller(threading.local):
    places: tuple[_Place, _Place] | None = None
    team: _TeamPlace | None = None  # OpenMP gives each calling thread its own

    def place(self, *, shared: bool) -> _Place:
        if self.places is None or self.places[1].job is not _pool.job:  # which a fork renews
            self.places = (own := _Place()), _Place(_pool.job, own.scratch)
        return self.places[shared]


class _Pool:
    def __init__(self) -> None:
        self.job, self.in_use = _job(), threading.Lock()
        self.workers: dict[threading.Lock, int] = {}  # threads' ids by their gates, which are open when there is work
        self.cores: Set[int] = set()
        self.last_brief = 0.0  # when the last brief launch ended

    def wake(self, count: int, cores: Set[int]) -> None:
        """Have exactly `count` workers, on those cores, and get them spinning."""
        if len(self.workers) != count or cores != self.cores:
            # Where the system grants no more threads, as at exit, those that there are do the work.
            with uninterrupted(), suppress(RuntimeError, OSError):
                self._staff(count, cores)
        for gate in self.workers:
            _open(gate)

    def _staff(self, count: int, cores: Set[int]) -> None:
        while len(self.workers) > count:
            _open(self.workers.popitem()[0])
        self.cores = cores
        while len(self.workers) < count and not sys.is_finalizing():
            (gate := threading.Lock()).acquire()
            worker = threading.Thread(target=self._work, args=(gate, _scratch()), name="tilewright", daemon=True)
            worker.start()
            self.workers[gate] = worker.native_id or 0
        if hasattr(os, "sched_setaffinity"):
            for worker_id in self.workers.values():
                os.sched_setaffinity(worker_id, cores)

    def _work(self, gate: threading.Lock, scratch: _Block) -> None:
        serve = runtime().serve
        while gate.acquire() and gate in self.workers:
            serve(self.job.address, scratch.address)


def _open(gate: threading.Lock) -> None:
    if gate.locked():
        gate.release()


_caller, _pool = _Caller(), _Pool()
_spare_scratch: list[_Block] = []  # for deputies
after_fork(_pool.__init__)  # type: ignore[misc]


@opaque
def threads_for(seconds: float) -> int:
    """How many threads to cut a launch for, if one would take `seconds` over it."""
    if runs_on_torchs():
        return int(min(thread_count(), max(2 * seconds // _OPENMP_SECONDS, 1)))
    return 1 if seconds < SHARE_SECONDS else int(min(thread_count(), max(2 * seconds / _WAKE_SECONDS, 2)))


@opaque
def groups_for(seconds: float) -> int:
    """How many groups to cut even work into: enough to balance the threads, and none so long that it delays Ctrl-C."""
    threads = threads_for(seconds)
    return max(1 if threads == 1 else threads * _GROUPS_A_THREAD, int(2 * seconds / _PATIENCE_SECONDS))


def is_brief(seconds: float) -> bool:
    """Whether launches that take so long are best run at once, by the thread that makes them."""
    if runs_on_torchs():
        return seconds < (_OPENMP_SECONDS if thread_count() > 1 else _PATIENCE_SECONDS)
    return seconds < SHARE_SECONDS


@cache
def spare_stream() -> int:
    """For brief launches from any thread. One that finds it taken falls back on its own."""
    return immortal(_Place()).address


def runner(seconds: float, groups: int) -> Callable[[Launcher, Values], None]:
    """It gives the launcher a stream, and threads that help."""
    if math.isinf(seconds):
        return _Unmodelled(groups)
    if groups == 1 or threads_for(seconds) == 1:
        return _run_serially if seconds < _PATIENCE_SECONDS else partial(_run_alone, seconds)
    if not runs_on_torchs():
        return _run_brief if seconds < _WAKE_SECONDS else partial(_run_in_parallel, seconds, groups)
    on_workers = partial(_run_in_parallel, seconds, groups, most=(threads := thread_count()))
    if seconds > _OPENMP_PATIENCE_SECONDS * min(threads, groups):
        return on_workers
    return partial(_run_on_openmp, threads, _run_serially if seconds < _WAKE_SECONDS else on_workers)


def _run_on_openmp(
    threads: int, otherwise: Callable[[Launcher, Values], None], enqueue: Launcher, values: Values
) -> None:
    if not (found := openmp.entry_points()):
        return otherwise(enqueue, values)
    if (place := _caller.team) is None or place.seats != threads:
        place = _caller.team = _TeamPlace(found[0], found[1]._replace(seats=threads))
    return enqueue(values, place.address)


class _Unmodelled:
    """A user's kernel is always shared out. It is taken to be long at first, and then as long as its last run."""

    def __init__(self, groups: int) -> None:
        self.seconds, self.groups = math.inf, groups

    def __call__(self, enqueue: Launcher, values: Values) -> None:
        threads, start = min(thread_count(), self.groups), time.perf_counter()
        if threads > 1:
            _run_in_parallel(self.seconds, self.groups, enqueue, values)
        else:
            _run_alone(self.seconds, enqueue, values)
        self.seconds = threads * (time.perf_counter() - start)


def _run_brief(enqueue: Launcher, values: Values) -> None:
    """Waking the workers only pays in a stream of such launches, which then keeps them spinning."""
    if time.perf_counter() - _pool.last_brief < _WAKE_SECONDS:
        _run_in_parallel(0, 1, enqueue, values)
    else:
        _run_serially(enqueue, values)
    _pool.last_brief = time.perf_counter()


def _run_serially(enqueue: Launcher, values: Values) -> None:
    place = _caller.place(shared=False)
    enqueue(values, place.address)


def _run_alone(seconds: float, enqueue: Launcher, values: Values) -> None:
    return _run_by_deputy(_job(), enqueue, values) if _delays_signals(seconds) else _run_serially(enqueue, values)


def _run_in_parallel(seconds: float, groups: int, enqueue: Launcher, values: Values, most: int = sys.maxsize) -> None:
    """Share the groups with the workers; while another thread has them, run all here instead."""
    if _pool.in_use.locked():
        return _run_alone(seconds, enqueue, values)
    with _pool.in_use:
        place = _caller.place(shared=True)
        _pool.wake(min(thread_count(), most) - 1, allowed_cores())
        if seconds > _PATIENCE_SECONDS and _delays_signals(seconds / min(len(_pool.workers) + 1, groups)):
            return _run_by_deputy(place.job, enqueue, values)
        return enqueue(values, place.address)


def _delays_signals(seconds: float) -> bool:
    """Only the main thread handles them, and only while it is in Python."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return seconds >= _PATIENCE_SECONDS and is_main and not sys.is_finalizing()


def _run_by_deputy(job: _Block, enqueue: Launcher, values: Values) -> None:
    """A new thread takes the caller's part, while the caller waits in Python. A handler that raises cancels the job."""
    cancel, place = runtime().cancel, _Place(job, _spare_scratch.pop() if _spare_scratch else None)
    failures: list[Exception] = []
    (done := threading.Lock()).acquire()

    def deputise() -> None:
        try:
            enqueue(values, place.address)
            _spare_scratch.append(place.scratch)
        except Exception as error:
            failures.append(error)
        done.release()

    try:
        try:
            _thread.start_new_thread(deputise, ())
        except RuntimeError:  # the system grants no more threads
            deputise()
        while not done.acquire(timeout=2 * _PATIENCE_SECONDS):  # a signal that another thread takes wakes nobody
            pass
    finally:
        cancel(job.address, place.address)
    if failures:
        raise failures[0]
