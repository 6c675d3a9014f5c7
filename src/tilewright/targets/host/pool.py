"""The threads that run a CPU launch's workgroups.

The caller shares them with workers. A worker that runs out of groups spins briefly, so that the next launch costs it
no wake-up, and then sleeps in Python.

A thread in native code has its memory in a local variable: at exit, Python frees all else that a daemon thread owns.
"""

import _thread
import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial

import numpy as np

from tilewright.integers import round_up
from tilewright.process import after_fork, uninterrupted
from tilewright.targets.host.jobs import JOB_BYTES, runtime
from tilewright.targets.host.machine import SCRATCH_BYTES
from tilewright.targets.host.threads import allowed_cores, thread_count

_HUGE_PAGE = 2 << 20
_SHARE_SECONDS = 50e-6  # less work than this gains nothing even from workers that are spinning
_WAKE_SECONDS = 150e-6  # less work than this is over before a sleeping worker has woken
_PATIENCE_SECONDS = 20e-3  # that Ctrl-C may wait, by the model; starting a thread takes a two-hundredth of it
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


class _Seat:
    """What a thread needs to run groups alone. Nobody else watches its job."""

    def __init__(self) -> None:
        self._job, self.scratch = _job(), _scratch()
        self.run = partial(runtime().run, ctypes.c_void_p(self._job.address), ctypes.c_void_p(self.scratch.address))


class _Caller(threading.local):
    seat: _Seat | None = None

    def take_seat(self) -> _Seat:
        self.seat = _Seat()
        return self.seat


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


def threads_for(seconds: float) -> int:
    """How many threads to cut a launch for, if one would take `seconds` over it."""
    return 1 if seconds < _SHARE_SECONDS else int(min(thread_count(), max(2 * seconds / _WAKE_SECONDS, 2)))


def groups_for(seconds: float) -> int:
    """How many groups to cut even work into: enough to balance the threads, and none so long that it delays Ctrl-C."""
    threads = threads_for(seconds)
    return max(1 if threads == 1 else threads * _GROUPS_A_THREAD, int(2 * seconds / _PATIENCE_SECONDS))


def runner(seconds: float, groups: int) -> Callable[[int, bytes, int], None]:
    if math.isinf(seconds):
        return _Unmodelled()
    if groups == 1 or threads_for(seconds) == 1:
        return _run_serially if seconds < _PATIENCE_SECONDS else partial(_run_alone, seconds)
    return _run_brief if seconds < _WAKE_SECONDS else partial(_run_in_parallel, seconds)


class _Unmodelled:
    """A user's kernel is always shared out. It is taken to be long at first, and then as long as its last run."""

    seconds = math.inf

    def __call__(self, kernel: int, arguments: bytes, groups: int) -> None:
        threads, start = min(thread_count(), groups), time.perf_counter()
        (_run_in_parallel if threads > 1 else _run_alone)(self.seconds, kernel, arguments, groups)
        self.seconds = threads * (time.perf_counter() - start)


def _run_brief(kernel: int, arguments: bytes, groups: int) -> None:
    """Waking the workers only pays in a stream of such launches, which then keeps them spinning."""
    if time.perf_counter() - _pool.last_brief < _WAKE_SECONDS:
        _run_in_parallel(0, kernel, arguments, groups)
    else:
        _run_serially(kernel, arguments, groups)
    _pool.last_brief = time.perf_counter()


def _run_serially(kernel: int, arguments: bytes, groups: int) -> None:
    seat = _caller.seat or _caller.take_seat()
    seat.run(kernel, arguments, groups)


def _run_alone(seconds: float, kernel: int, arguments: bytes, groups: int) -> None:
    if _delays_signals(seconds):
        return _run_by_deputy(_job(), kernel, arguments, groups)
    return _run_serially(kernel, arguments, groups)


def _run_in_parallel(seconds: float, kernel: int, arguments: bytes, groups: int) -> None:
    """Share the groups with the workers; while another thread has them, run all here instead."""
    if _pool.in_use.locked():
        return _run_alone(seconds, kernel, arguments, groups)
    with _pool.in_use:
        seat, job = _caller.seat or _caller.take_seat(), _pool.job
        _pool.wake(thread_count() - 1, allowed_cores())
        if seconds > _PATIENCE_SECONDS and _delays_signals(seconds / min(len(_pool.workers) + 1, groups)):
            return _run_by_deputy(job, kernel, arguments, groups)
        return runtime().run(job.address, seat.scratch.address, kernel, arguments, groups)


def _delays_signals(seconds: float) -> bool:
    """Only the main thread handles them, and only while it is in Python."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return seconds >= _PATIENCE_SECONDS and is_main and not sys.is_finalizing()


def _run_by_deputy(job: _Block, kernel: int, arguments: bytes, groups: int) -> None:
    """A new thread takes the caller's part, while the caller waits in Python. A handler that raises cancels the job."""
    native, scratch = runtime(), _spare_scratch.pop() if _spare_scratch else _scratch()
    (done := threading.Lock()).acquire()

    def deputise() -> None:
        native.finish(job.address, scratch.address)
        _spare_scratch.append(scratch)
        done.release()

    try:
        native.post(job.address, kernel, arguments, groups)
        try:
            _thread.start_new_thread(deputise, ())
        except RuntimeError:  # the system grants no more threads
            deputise()
        while not done.acquire(timeout=2 * _PATIENCE_SECONDS):  # a signal that another thread takes wakes nobody
            pass
    finally:
        native.cancel(job.address)
