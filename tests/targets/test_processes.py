"""Forks, kills, Ctrl-C and memory. The scenarios are in processes.py."""

import os
import sys

import pytest

import processes
from processes import isolated

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or sets an affinity mask")


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))


def test_a_forked_child_compiles_and_gets_a_pool_of_its_own():
    isolated(processes.fork_after_use)


@pytest.mark.parametrize("doing", ["generating", "compiling", "loading", "multiplying"])
def test_a_child_works_whatever_another_thread_was_doing_at_the_fork(doing):
    isolated(processes.fork_while_another_thread_is, doing)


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


def test_ctrl_c_in_a_threaded_product_arrives_and_leaves_the_pool_whole():
    isolated(processes.interrupt_threaded_products)


@on_linux
def test_memory_stays_flat_over_many_calls():
    isolated(processes.repeat_one_call, 100_000 if os.environ.get("TILEWRIGHT_TEST_ALL") else 20_000)


@on_linux
def test_plans_and_loaded_code_are_bounded_over_many_shapes():
    isolated(processes.meet_many_shapes)


@on_linux
def test_compiling_and_loading_leave_nothing_behind():
    isolated(processes.compile_and_load_again_and_again)


@on_linux
def test_a_kernel_reaches_its_constants_however_memory_is_cut_up():
    isolated(processes.load_between_large_arrays)
