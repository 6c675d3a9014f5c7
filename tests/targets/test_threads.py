"""The CPU's threads."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tilewright.targets.host import pool

from support import assert_product, bf16, f32, f64, factors, poisoned, small_integers


@pytest.fixture
def eight_cores(monkeypatch):
    """The pool takes the machine to have eight, whatever it has."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None, raising=False)
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    yield
    tw.set_num_threads(None)


def test_the_setting_overrides_the_environment_and_neither_exceeds_the_cores(eight_cores, monkeypatch):
    assert tw.get_num_threads() == 8
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", " 3 ")
    assert tw.get_num_threads() == 3
    tw.set_num_threads(5)
    assert tw.get_num_threads() == 5
    tw.set_num_threads(100)
    assert tw.get_num_threads() == 8


def test_a_bad_number_of_threads_is_refused(eight_cores, monkeypatch):
    with pytest.raises(ValueError, match="at least 1, not 0"):
        tw.set_num_threads(0)
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="TILEWRIGHT_NUM_THREADS must be a whole number"):
        tw.get_num_threads()


@pytest.mark.parametrize(
    "problem",
    [
        (700, 900, 1100, f32, "NN"),
        (300, 500, 700, f64, "TT"),
        (5, 3000, 2000, bf16, "NT"),
        (12, 3000, 900, f32, "NN"),
        (16, 16, 200_000, f32, "NT"),
        (7, 9, 11, f32, "NN", (20_000,)),
    ],
    ids=lambda problem: "x".join(map(str, problem[:3])),
)
def test_the_bits_do_not_depend_on_the_number_of_threads(eight_cores, problem):
    (a, b), results = factors(*problem), []
    for count in (1, 2, 3, 8):
        tw.set_num_threads(count)
        results.append(tw.matmul(a, b, out=poisoned((*a.shape[:-1], b.shape[-1]), f64 if a.dtype == f64 else f32)))
    assert_product(results[0][..., :4, :], a[..., :4, :], b)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize(("gap", "shared"), [(0.5, 2), (2, 0)])
def test_brief_launches_use_the_workers_only_in_a_stream(eight_cores, monkeypatch, gap, shared):
    (a, b), wakes = factors(200, 200, 200, f32, "NN"), []
    tw.set_num_threads(2)  # forgets earlier plans
    monkeypatch.setattr(pool, "SHARE_SECONDS", 0)
    monkeypatch.setattr(pool, "_WAKE_SECONDS", 1)
    monkeypatch.setattr(pool, "time", SimpleNamespace(perf_counter=itertools.count(10, gap).__next__))
    monkeypatch.setattr(pool._pool, "last_brief", 0.0)
    monkeypatch.setattr(pool._pool, "wake", lambda *call: wakes.append(call))
    for _ in range(3):
        assert_product(tw.matmul(a, b, out=poisoned((200, 200), f32)), a, b)
    assert len(wakes) == shared


def test_a_limit_of_one_thread_bypasses_the_pool(eight_cores, monkeypatch):
    (a, b), wakes = factors(1100, 200, 200, f32, "NN"), []
    tw.set_num_threads(1)
    monkeypatch.setattr(pool._pool, "wake", lambda *call: wakes.append(call))
    assert_product(tw.matmul(a, b, out=poisoned((1100, 200), f32)), a, b)
    assert not wakes


def test_callers_on_many_threads_share_no_workspace():
    def work(level):
        a, b = np.full((40, 20_000), level, f32), np.ones((20_000, 50), f32)
        return all((tw.matmul(a, b, split_k=7) == 20_000 * level).all() for _ in range(20))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(1, 7)))


def mixed_problems(put, get, surroundings=nullcontext):
    """Eight threads start at once, each at another place in one list of problems. The results are exact."""
    fused = tw.fuse(lambda a, b: tw.ops.relu(a) + b)
    problems = [
        (tw.matmul, np.matmul, factors(300, 300, 300, f32, fill=small_integers)),
        (tw.matmul, np.matmul, factors(12, 900, 300, f32, fill=small_integers)),
        (partial(tw.matmul, split_k=7), np.matmul, factors(40, 50, 4000, f32, fill=small_integers)),
        (tw.matmul, np.matmul, factors(2, 3, 2, f64, batch=(500,), fill=small_integers)),
        (fused, lambda a, b: np.maximum(a, 0) + b, factors(64, 64, 64, f32, fill=small_integers)),
    ]
    expected, start = [reference(*arrays) for _, reference, arrays in problems], threading.Barrier(8)

    def work(number):
        start.wait()
        with surroundings():
            for turn in range(number, number + 4 * len(problems)):
                function, _, (a, b) = problems[turn % len(problems)]
                np.testing.assert_array_equal(get(function(put(a), put(b))), expected[turn % len(problems)])
                if turn == 9:
                    tw.set_num_threads(1 + number)  # which also forgets every plan
        return True

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_eight_threads_on_mixed_problems(eight_cores):
    assert all(mixed_problems(np.asarray, np.asarray))


@pytest.mark.gpu
@pytest.mark.parametrize("streams", ["one each", "shared"])
def test_eight_threads_on_mixed_problems_on_a_gpu(eight_cores, streams):
    torch = pytest.importorskip("torch")
    stream = (lambda: torch.cuda.stream(torch.cuda.Stream())) if streams == "one each" else nullcontext
    assert all(mixed_problems(lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy(), stream))
