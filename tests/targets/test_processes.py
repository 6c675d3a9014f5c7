"""Forks, kills, Ctrl-C and memory. The scenarios are in processes.py."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import stress

import processes
from processes import isolated
from support import EVERYTHING, run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or sets an affinity mask")


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))


def test_a_forked_child_compiles_and_gets_a_pool_of_its_own():
    isolated(processes.fork_after_use)


@pytest.mark.parametrize("doing", ["generating", "compiling", "loading", "multiplying"])
def test_a_child_works_whatever_another_thread_was_doing_at_the_fork(doing):
    isolated(processes.fork_while_another_thread_is, doing)


def test_a_fork_waits_for_whatever_another_thread_imports_late():
    printed = run_python("""if True:
        import os, signal, sys, threading, time, numpy as np, tilewright as tw
        from tilewright import process

        class Watch:
            def find_spec(name, *_):
                if threading.get_ident() not in process._delaying.values():
                    print(name, flush=True)
                if name == "tilewright.targets.host.pool":
                    arrived.set()
                    time.sleep(0.1)

        def use_each_face(a=np.ones((8, 8), "f4")):
            assert tw.matmul(a, a).sum() == 512
            assert tw.fuse(lambda x: x + x)(a).sum() == 128
            assert tw.check.verify(a, a, tw.matmul(a, a, out_dtype="bf16", target="sim:sm_80"))
            print("computed", flush=True)

        arrived = threading.Event()
        sys.meta_path.insert(0, Watch)
        (thread := threading.Thread(target=use_each_face)).start()
        arrived.wait()
        if os.fork():
            os.wait(), thread.join()
        else:
            signal.alarm(60)
            use_each_face()
        sys.meta_path.remove(Watch)
    """)
    assert printed.split() == ["computed"] * 2


def test_an_exit_handler_loads_a_new_kernel():
    printed = run_python("""if True:
        import atexit
        atexit.register(lambda: print(tw.matmul(a, a, activation="relu")[0, 0]))
        import numpy as np, tilewright as tw
        tw.matmul(a := np.ones((400, 400), "f4"), a)
    """)
    assert printed == "400.0\n"


@pytest.mark.parametrize("ending", stress.ENDINGS)
def test_threads_forks_and_an_exit_all_at_once(ending):
    assert stress.run(ending, seed=0) is None


@on_linux
def test_openmps_binding_of_the_main_thread_leaves_us_every_core(monkeypatch):
    torch = Path(importlib.util.find_spec("torch").origin)
    if not (openmp := next(torch.parent.glob("lib/libgomp*"), None)) or len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs torch's OpenMP, and two cores")
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    monkeypatch.setenv("OMP_PLACES", "threads")
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    printed = run_python(f"""if True:
        import ctypes, os
        ctypes.CDLL({str(openmp)!r})
        import numpy as np, tilewright as tw
        from tilewright.targets.host import pool
        tw.matmul(a := np.ones((400, 400), "f4"), a)
        masks = [os.sched_getaffinity(each) for each in (0, *pool._pool.workers.values())]
        print(tw.get_num_threads(), *map(len, masks))
    """)
    assert list(map(int, printed.split())) == [len(cores), 1] + [len(cores)] * (len(cores) - 1)


def test_a_spawned_child_finds_its_parents_kernels():
    isolated(processes.spawn_after_use)


@on_linux
def test_threads_follow_the_affinity_mask():
    isolated(processes.threads_follow_the_affinity_mask)


def test_products_go_on_where_no_thread_can_start():
    isolated(processes.multiply_where_no_thread_starts)


def test_eight_processes_share_a_cold_cache(cold_cache):
    isolated(processes.share_a_cold_cache)


def test_no_code_is_run_from_a_truncated_or_misplaced_entry(cold_cache):
    isolated(processes.damage_the_cache)


def test_neither_a_kill_nor_two_tunes_at_once_lose_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    isolated(processes.kill_one_tune_and_run_two_at_once)


def test_ctrl_c_in_a_compile_arrives_and_leaves_no_lock_shut():
    isolated(processes.interrupt_compiles)


@pytest.mark.parametrize("threads", [1, 4])
def test_ctrl_c_stops_a_product_that_would_not_end(threads):
    isolated(processes.press_ctrl_c_in_endless_jobs, threads)


def test_a_signal_handler_may_multiply_during_a_product():
    isolated(processes.multiply_in_a_signal_handler)


def test_ctrl_c_in_a_threaded_product_arrives_and_leaves_the_pool_whole():
    isolated(processes.interrupt_threaded_products)


@on_linux
def test_memory_stays_flat_over_many_calls():
    isolated(processes.repeat_one_call, 100_000 if EVERYTHING else 20_000)


@on_linux
def test_plans_and_loaded_code_are_bounded_over_many_shapes():
    isolated(processes.meet_many_shapes)


@on_linux
def test_compiling_and_loading_leave_nothing_behind():
    isolated(processes.compile_and_load_again_and_again)


@on_linux
def test_a_kernel_reaches_its_constants_however_memory_is_cut_up():
    isolated(processes.load_between_large_arrays)
