"""The threads that run a CPU launch's workgroups.

Groups are claimed from an atomic counter in generated code, by the caller and by workers. A worker that
runs out of groups spins briefly, so that the next launch costs it no wake-up, and then sleeps in Python.
The caller never waits for a worker that has not claimed a group, so a late one only costs speed.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache as once
from functools import cached_property, partial

import numpy as np

from tilewright.integers import round_up
from tilewright.targets import cache
from tilewright.targets.host import loader
from tilewright.targets.host.chips import HOST_TRIPLE
from tilewright.targets.host.machine import SCRATCH_BYTES
from tilewright.targets.host.threads import allowed_cores, thread_count
from tilewright.targets.llvm import Backend
from tilewright.targets.process import after_fork, uninterrupted

_HUGE_PAGE = 2 << 20
_SPINS = 20_000  # about half a millisecond
_SHARE_SECONDS = 50e-6  # less work than this gains nothing even from workers that are spinning
_WAKE_SECONDS = 150e-6  # less work than this is over before a sleeping worker has woken
_RELAX = "llvm.x86.sse2.pause(" if HOST_TRIPLE.startswith("x86") else "llvm.aarch64.isb(i32 15"

# A job is {unclaimed, padding, unfinished, padding, kernel, arguments, groups}: each counter has its own
# cache line. A claim is made before the rest is read, so it always belongs to the job that is running.
_SOURCE = f"""
%Job = type {{ i64, [7 x i64], i64, [7 x i64], ptr, ptr, i64 }}

define internal i1 @help(ptr %job, ptr %scratch) nounwind {{
  %left = load atomic i64, ptr %job monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %idle
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %job, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %won, label %work, label %busy
work:
  %kernel.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %arguments.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %groups.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 2
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %groups = load i64, ptr %groups.at
  %group = sub i64 %groups, %left
  call void %kernel(ptr %arguments, ptr %scratch, i64 %group, i64 %groups)
  %before = atomicrmw sub ptr %unfinished, i64 1 release
  br label %busy
busy:
  ret i1 true
idle:
  call void @{_RELAX})
  ret i1 false
}}

define void @run(ptr %job, ptr %scratch, ptr %kernel, ptr %arguments, i64 %groups) nounwind {{
  %kernel.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %arguments.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %groups.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 2
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %groups, ptr %groups.at
  store atomic i64 %groups, ptr %unfinished monotonic, align 8
  store atomic i64 %groups, ptr %job release, align 8
  br label %turn
turn:
  %busy = call i1 @help(ptr %job, ptr %scratch)
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %done = icmp eq i64 %left, 0
  br i1 %done, label %end, label %turn
end:
  ret void
}}

define void @serve(ptr %job, ptr %scratch) nounwind {{
start:
  br label %turn
turn:
  %idle = phi i32 [ 0, %start ], [ %next, %turn ]
  %busy = call i1 @help(ptr %job, ptr %scratch)
  %longer = add i32 %idle, 1
  %next = select i1 %busy, i32 0, i32 %longer
  %bored = icmp eq i32 %next, {_SPINS}
  br i1 %bored, label %end, label %turn
end:
  ret void
}}
"""


@once
def _runtime() -> tuple[Callable[..., None], Callable[..., None]]:
    backend, address = Backend(HOST_TRIPLE, ""), ctypes.c_void_p
    binary = cache.cached(f"pool {backend}", lambda: cache.Binary(backend.object_code(_SOURCE)))
    run, serve = loader.load(binary.code, "run", "serve")
    return (
        ctypes.CFUNCTYPE(None, address, address, address, ctypes.c_char_p, ctypes.c_int64)(run),
        ctypes.CFUNCTYPE(None, address, address)(serve),
    )


class _Block:
    """Zeroed memory on a boundary. Pages that are never touched cost nothing."""

    def __init__(self, size: int, boundary: int) -> None:
        self._memory = np.zeros(size + boundary, np.uint8)
        self.address = round_up(self._memory.ctypes.data, boundary)


def _job() -> _Block:
    return _Block(192, 64)


def _scratch() -> _Block:
    return _Block(SCRATCH_BYTES, _HUGE_PAGE)


class _Caller(threading.local):
    """What a calling thread needs to run groups. Nobody else watches its job."""

    def __init__(self) -> None:
        self._job, self.scratch = _job(), _scratch()
        self._addresses = ctypes.c_void_p(self._job.address), ctypes.c_void_p(self.scratch.address)

    @cached_property
    def run(self) -> Callable[[int, bytes, int], None]:
        return partial(_runtime()[0], *self._addresses)


class _Pool:
    def __init__(self) -> None:
        self.job, self.in_use = _job(), threading.Lock()
        self.workers: dict[threading.Lock, int] = {}  # threads' ids by their gates, which are open when there is work
        self.cores: set[int] = set()
        self.last_brief = 0.0  # when the last brief launch ended

    def wake(self, count: int, cores: set[int]) -> None:
        """Have exactly `count` workers, on the caller's cores, and get them spinning."""
        if len(self.workers) != count or cores != self.cores:
            # Where the system grants no more threads, as at exit, those that there are do the work.
            with uninterrupted(), suppress(RuntimeError, OSError):
                self._staff(count, cores)
        for gate in self.workers:
            _open(gate)

    def _staff(self, count: int, cores: set[int]) -> None:
        while len(self.workers) > count:
            _open(self.workers.popitem()[0])
        self.cores = cores
        if hasattr(os, "sched_setaffinity"):
            for worker_id in self.workers.values():
                os.sched_setaffinity(worker_id, cores)
        while len(self.workers) < count:
            (gate := threading.Lock()).acquire()
            worker = threading.Thread(target=self._work, args=(gate, _scratch()), name="tilewright", daemon=True)
            worker.start()  # on the caller's cores
            self.workers[gate] = worker.native_id or 0

    def _work(self, gate: threading.Lock, scratch: _Block) -> None:
        serve = _runtime()[1]
        while gate.acquire() and gate in self.workers:
            serve(self.job.address, scratch.address)


def _open(gate: threading.Lock) -> None:
    if gate.locked():
        gate.release()


_caller, _pool = _Caller(), _Pool()
after_fork(_pool.__init__)  # type: ignore[misc]


def threads_for(seconds: float) -> int:
    """How many threads to cut a launch for, if one would take `seconds` over it."""
    return 1 if seconds < _SHARE_SECONDS else int(min(thread_count(), max(2 * seconds / _WAKE_SECONDS, 2)))


def runner(seconds: float, groups: int) -> Callable[[int, bytes, int], None]:
    if groups == 1 or threads_for(seconds) == 1:
        return _run_serially
    return _run_brief if seconds < _WAKE_SECONDS else _run_in_parallel


def _run_brief(kernel: int, arguments: bytes, groups: int) -> None:
    """Waking the workers only pays in a stream of such launches, which then keeps them spinning."""
    in_stream = time.perf_counter() - _pool.last_brief < _WAKE_SECONDS
    (_run_in_parallel if in_stream else _run_serially)(kernel, arguments, groups)
    _pool.last_brief = time.perf_counter()


def _run_serially(kernel: int, arguments: bytes, groups: int) -> None:
    _caller.run(kernel, arguments, groups)


def _run_in_parallel(kernel: int, arguments: bytes, groups: int) -> None:
    """Share the groups with the workers; while another thread has them, run all here instead."""
    if _pool.in_use.locked():
        return _run_serially(kernel, arguments, groups)
    with _pool.in_use:
        run = _runtime()[0]
        _pool.wake(thread_count() - 1, allowed_cores())
        run(_pool.job.address, _caller.scratch.address, kernel, arguments, groups)
    return None
