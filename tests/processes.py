"""Scenarios that fork, kill or interrupt, and so need a process of their own.

`isolated` forks that process from a server which has imported the library and nothing heavier.
"""

import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cache as once
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

import tilewright as tw
from tilewright.runtime import dispatch, resizing
from tilewright.targets import cache, running_target
from tilewright.targets.host import loader, pool, target
from tilewright.targets.launch import KernelSpec

SPIN_LIMIT = 120  # seconds after which a scenario has hung


@once
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "tilewright", "tilewright.cli"])
    return context


def _enter(scenario, environment, arguments):
    os.setpgrp()
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.freeze()
    gc.set_threshold(50_000)
    scenario(*arguments)


def isolated(scenario, *arguments):
    if not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    child = _server().Process(target=_enter, args=(scenario, dict(os.environ), arguments))
    child.start()
    child.join(SPIN_LIMIT)
    if child.is_alive():
        os.killpg(child.pid, signal.SIGKILL)
        pytest.fail("it hangs")
    assert child.exitcode == 0


def forked(work, *arguments):
    if child := os.fork():
        return child
    try:
        work(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def multiply(m, n, k, batch=(), **options):
    """Whole numbers, so the result is exact. Reading it takes no BLAS, which has its own troubles with forks."""
    rows, columns = np.arange(m, dtype="f4")[:, None] % 7, np.arange(n, dtype="f4") % 5
    a, b = np.tile(rows, (*batch, 1, k)), np.tile(columns, (*batch, k, 1))
    result = tw.matmul(a, b, out=np.full((*batch, m, n), np.nan, "f4"), **options)
    assert (result == rows * columns * k).all()


def tiny(k):
    """The quickest kernel to compile, and a new one for each `k`."""
    multiply(1, 1, k, (64,), instance="tiny")


def large():
    multiply(400, 400, 400)


def on_another_thread(work, *arguments):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(work, *arguments).result()


def pretend_four_cores():
    os.sched_getaffinity, os.sched_setaffinity = lambda _: {0, 1, 2, 3}, lambda *_: None
    os.environ.pop("TILEWRIGHT_NUM_THREADS", None)


def workers():
    return sum(thread.name == "tilewright" for thread in threading.enumerate())


# Forks


def _use_everything():
    large()
    on_another_thread(tiny, 2)
    assert workers() == 3


def fork_after_use():
    pretend_four_cores()
    large()
    child = forked(_use_everything)
    _use_everything()
    assert status(child) == 0


def fork_while_another_thread_is(doing):
    owner, name, work = {
        "generating": (KernelSpec, "generate", lambda: tiny(1)),
        "compiling": (binding, "parse_assembly", lambda: tiny(1)),
        "loading": (binding.JITLibraryBuilder, "link", lambda: tiny(1)),
        "multiplying": (pool._Pool, "wake", large),
    }[doing]
    pretend_four_cores()
    large()
    os.environ["TILEWRIGHT_CACHE_MIB"] = "0"
    real, arrived, released = getattr(owner, name), threading.Event(), threading.Event()

    def paused(*arguments):
        setattr(owner, name, real)
        if doing in ("generating", "multiplying"):
            arrived.set()
            released.wait()
            return real(*arguments)
        with binding.ffi.lib._lock:  # as each call of LLVM holds it
            arrived.set()
            released.wait(0.1)  # in vain if, as it should, the fork waits for us
            return real(*arguments)

    setattr(owner, name, paused)
    with ThreadPoolExecutor(1) as threads:
        outcome = threads.submit(work)
        arrived.wait()
        child = forked(_use_everything)
        released.set()
        outcome.result()
    assert status(child) == 0


def _multiply_without_compiling():
    with mock.patch.object(KernelSpec, "generate", None):
        large()


def spawn_after_use():
    large()
    os.environ["PYTHONHASHSEED"] = "random"
    sys.modules["__main__"].__dict__.pop("__file__", None)  # else the child imports pytest's
    child = multiprocessing.get_context("spawn").Process(target=_multiply_without_compiling)
    child.start()
    child.join()
    assert child.exitcode == 0


def threads_follow_the_affinity_mask():
    os.environ.pop("TILEWRIGHT_NUM_THREADS", None)
    cores = sorted(os.sched_getaffinity(0))[:2]
    for mask in (cores, cores[:1], cores):
        os.sched_setaffinity(0, mask)
        large()
        assert tw.get_num_threads() == len(pool._pool.workers) + 1 == len(mask)


# The cache


def share_a_cold_cache():
    running_target("cpu")
    gate, opener = os.pipe()

    def work():
        os.read(gate, 1)
        tiny(1)

    children = [forked(work) for _ in range(8)]
    os.write(opener, bytes(8))
    assert list(map(status, children)) == [0] * 8
    assert sorted(cache.directory().iterdir()) == sorted(entry.path for entry in cache.entries())
    with mock.patch.object(cache, "_write", None):
        tiny(1)


def damage_the_cache():
    def compile_and_multiply():
        assert status(forked(tiny, 1)) == 0
        return {entry.path: entry.path.read_bytes() for entry in cache.entries()}

    running_target("cpu")
    whole = compile_and_multiply()
    contents = list(whole.values())  # of the kernel, the launcher and the pool
    for damaged in ([each[:-99] for each in contents], contents[1:] + contents[:1]):
        for path, content in zip(whole, damaged, strict=True):
            path.write_bytes(content)
        assert compile_and_multiply() == whole


# Tuning


def _tune(m, killed_in=None):
    from tilewright.bench import tune
    from tilewright.cli import app

    every = tune.contestants
    tune.contestants = lambda *arguments: every(*arguments)[:1]
    if killed_in:
        setattr(os, killed_in, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    sys.modules["torch"] = None  # a peer, and slow to import
    assert not app(f"tune -m {m} -n 8 -k 8 --dtype f32 --rounds 1 --target cpu".split(), standalone_mode=False)


def kill_one_tune_and_run_two_at_once():
    from tilewright.planning import tuning

    _tune(8)
    path = tuning.path_for(running_target("cpu"))
    before = path.read_bytes()
    assert status(forked(_tune, 12, "fsync")) == -signal.SIGKILL  # while it holds the lock
    assert path.read_bytes() == before

    both_have_read, real = multiprocessing.get_context("fork").Barrier(2), tuning.write_atomically

    def write_late(*arguments, **options):
        with pytest.raises(threading.BrokenBarrierError):  # since the lock keeps the other from reading
            both_have_read.wait(0.5)
        real(*arguments, **options)

    tuning.write_atomically = write_late
    assert list(map(status, [forked(_tune, 16), forked(_tune, 20)])) == [0, 0]
    assert sorted(entry["m"] for entry in tuning.read_entries(path)) == [8, 16, 20]


# Ctrl-C


def press_ctrl_c_in_endless_jobs(threads):
    """Each would take minutes at least. Zero strides let them fit in memory."""

    def ones(*shape):
        return np.broadcast_to(np.float32(1), shape)

    pretend_four_cores()
    tw.set_num_threads(threads)
    one_block = tw.plan(a := ones(256, 1 << 36), a.T, split_k=1), a, a.T
    many_blocks = tw.plan(a := ones(3000, 1 << 24), a.T), a, a.T
    for plan, a, b in (one_block, many_blocks):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            plan(a, b)
        large()


def multiply_in_a_signal_handler():
    """The handler does not raise, so the product that it came into goes on."""
    pretend_four_cores()
    pool._PATIENCE_SECONDS, handled = 1e-4, []
    large()
    signal.signal(signal.SIGALRM, lambda *_: handled.append(large()))
    for _ in range(5):
        signal.setitimer(signal.ITIMER_REAL, 0.004)
        multiply(400, 400, 4000)
    assert handled


def _interrupted(work, moment, files):
    """Press Ctrl-C at that call or return among those in the files. False if there are not so many."""
    events, pressed = itertools.count(), []

    def profile(frame, event, argument):
        if event != "c_call" and any(each in frame.f_code.co_filename for each in files) and next(events) == moment:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not pressed, "Ctrl-C was lost"
    return False


def interrupt_compiles():
    def compile_afresh():
        running_target("cpu")._loaded.cache_clear()
        tw.set_num_threads(None)  # which forgets the plans
        tiny(1)

    os.environ["TILEWRIGHT_CACHE_MIB"] = "0"
    tiny(1)
    # A run of neighbours has every step of taking and giving back llvmlite's lock.
    places = {"builder/core.py": (0, 50), "binding/ffi.py": range(40, 52), "host/loader.py": (1,)}
    for file, moments in places.items():
        for moment in moments:
            assert _interrupted(compile_afresh, moment, [file]), (file, moment)
            on_another_thread(binding.get_host_cpu_name)
    on_another_thread(compile_afresh)


def interrupt_threaded_products():
    def on_new_workers():
        pool._pool.wake(0, pool.allowed_cores())
        tw.matmul(a, a)

    pretend_four_cores()
    a = np.ones((256, 256), "f4")
    assert (tw.matmul(a, a) == 256).all()
    assert pool._pool.workers
    for moment in itertools.count(0, 7):
        was_interrupted = _interrupted(on_new_workers, moment, ["host/pool.py", "threading.py"])
        assert (tw.matmul(a, a, out=np.zeros_like(a)) == 256).all()
        assert len(pool._pool.workers) == 3
        assert not pool._pool.in_use.locked()
        if not was_interrupted:
            break
    assert moment > 30


def multiply_where_no_thread_starts():
    pretend_four_cores()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        large()
    large()
    assert workers() == 3


# Memory


def resident_kib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 10


def growth_kib(work, items):
    before = resident_kib()
    for item in items:
        work(item)
    return resident_kib() - before


def repeat_one_call(count):
    a = np.ones((8, 8), "f4")
    growth_kib(lambda _: tw.matmul(a, a), range(100))
    assert growth_kib(lambda _: tw.matmul(a, a), range(count)) < 256


def meet_many_shapes():
    """With small limits, so that a hundred shapes pass them many times over."""

    def held(kind):
        gc.unfreeze()
        gc.collect()
        return sum(type(each).__name__ == kind for each in gc.get_objects())

    dispatch.MAX_SIGNATURES, resizing.MAX_RECORDINGS, target.MAX_LOADED = 2, 2, 1
    plan = tw.plan(a := np.ones((64, 1, 9), "f4"), a.mT, instance="tiny")
    plan(a, a.mT)
    for k in range(1, 6):
        tiny(k)
    assert held("LoadedObject") <= 2 + 1 + 2  # with the plan's, the launcher's and the pool's
    assert (plan(a, a.mT) == 9).all()
    growth_kib(lambda batch: multiply(1, 1, 5, (batch,), instance="tiny"), range(64, 100))
    assert growth_kib(lambda batch: multiply(1, 1, 5, (batch,), instance="tiny"), range(100, 200)) < 256
    assert held("Plan") < 8


def compile_and_load_again_and_again():
    def turn(number):
        source = f'@t = global [50000 x i8] c"{number:050000}"'
        loader.LoadedObject(backend.object_code(source), "t")

    backend = running_target("cpu").backend
    growth_kib(turn, range(36))
    assert growth_kib(turn, range(36, 100)) < 1024


def load_between_large_arrays():
    """The only single pages that are free lie 5 GiB from the only room for code."""
    a = np.ones((40, 40), np.float32)
    tw.matmul(a, a)
    pages = [mmap.PAGESIZE] * 10_000
    maps = [mmap.mmap(-1, size, mmap.MAP_PRIVATE, 0) for size in (*pages, 5 << 30, *pages)]
    for each in maps[: len(pages) : 2]:
        each.close()
    assert (tw.matmul(a, a, activation="gelu") == 40).all()
