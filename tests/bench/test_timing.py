"""The method of timing, on a clock that the test controls."""

from types import SimpleNamespace

import pytest

from tilewright.bench import cpu
from tilewright.bench.timing import BLOCK_SECONDS, Timer, race


def test_a_block_lasts_long_enough_and_gives_the_time_of_one_call():
    spent = []

    def run(count):
        spent.append(count * 3e-4)
        return spent[-1]

    assert Timer(run, calls=10).settled_block() == pytest.approx(3e-5)
    assert BLOCK_SECONDS <= sum(spent) < 1.1 * BLOCK_SECONDS


def test_a_steady_drift_does_not_tilt_a_race():
    order = []

    def timer(name, seconds):
        def run(count):
            return count * seconds * (1 + 0.05 * len(order))

        return Timer(run, settle=lambda: order.append(name))

    assert race(timer("A", 1e-3), timer("B", 2e-3), rounds=2).speed_up == pytest.approx(2)
    assert "".join(order) == "ABBAABBA"


@pytest.mark.parametrize(("spin", "least", "most"), [(0, 0.1, 0.12), (0.135, 0.135, 0.16), (99, 0.3, 0.5)])
def test_the_pause_between_cpu_blocks_outlasts_spinning_threads_but_ends(monkeypatch, spin, least, most):
    slept = []
    monkeypatch.setattr(cpu, "time", SimpleNamespace(sleep=slept.append, process_time=lambda: min(sum(slept), spin)))
    cpu.settle()
    assert least <= sum(slept) <= most
