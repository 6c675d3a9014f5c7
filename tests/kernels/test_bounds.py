"""No kernel touches memory outside its arrays: by guard pages on the CPU, and by the simulator's checks."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import tilewright as tw
from tilewright.kernels import instances_for
from tilewright.targets import running_target
from tilewright.targets.simulator.memory import Region, SimulationError

from edges import families
from support import f16, f32

TARGET = "sim:sm_80"
CHIP = running_target(TARGET).chip


@pytest.mark.skipif(sys.platform != "linux", reason="it needs mprotect, and Linux's signals")
def test_cpu_kernels_run_between_guard_pages_which_catch_a_planted_overrun():
    command = [sys.executable, Path(__file__).parents[1] / "edges.py", "cpu", "--then-overrun"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert run.stdout.endswith("all are right\n"), run.stdout[-300:] + run.stderr[-3000:]
    assert run.returncode == -signal.SIGSEGV


def product(family):
    """Each of these gives a call, and the arrays that it reads. The call returns those that it writes."""
    a, b = np.ones((40, 3, 5), f16), np.ones((40, 5, 7), f16)
    if family == "Direct":
        a, codes, scale = np.ones((2, 3, 160), f16), np.ones((2, 7, 80), np.uint8), np.ones((2, 7, 5), f16)
        b = tw.Quantized(codes, scale, (1, 32), dtype="i4").T
        return lambda: [tw.matmul(a, b, instance="direct_8x32_w4", target=TARGET)], [a, codes, scale]
    own = {each.name for each in instances_for(CHIP) if type(each).__name__ == family}
    name = next(each.name for each in tw.instances(a, b, target=TARGET) if each.name in own)
    return lambda: [tw.matmul(a, b, instance=name, target=TARGET)], [a, b]


def graph():
    x, doubled = np.ones((3, 5), f32), tw.fuse(lambda x: x + x, target=TARGET)
    return lambda: [doubled(x)], [x]


def quantizing():
    x = np.ones((3, 5), f32)
    return lambda: [(q := tw.quantize(x, "i8", block=(1, -1), target=TARGET)).data, q.scale], [x]


def dequantizing():
    q = tw.Quantized(np.ones((3, 5), np.int8), np.ones((3, 1), f32), (1, -1))
    return lambda: [q.dequantize(target=TARGET)], [q.data, q.scale]


def interaction():
    x = np.ones((2, 3, 5), f16)
    return lambda: [tw.dot_interaction(x, target=TARGET)], [x]


def interaction_backward():
    x, grad = np.ones((2, 3, 5), f16), np.ones((2, 8), f16)
    return lambda: tw.dot_interaction_backward(x, grad, target=TARGET), [x, grad]


CASES = {family: partial(product, family) for family in families(CHIP)}
CASES |= {each.__name__: each for each in (graph, quantizing, dequantizing, interaction, interaction_backward)}


@pytest.mark.parametrize("case", CASES)
def test_the_simulator_holds_each_family_to_the_last_byte_of_each_array(case, monkeypatch):
    (call, read), of_host, regions, shortened = CASES[case](), Region.of_host, [], None

    def watched(name, address, span):
        regions.append((address + span[0], address + span[1]))
        return of_host(name, address, (span[0], span[1] - (len(regions) - 1 == shortened)))

    monkeypatch.setattr(Region, "of_host", watched)
    arrays = [*read, *call()]
    bounds = [byte_bounds(each) for each in arrays]
    assert all(any(low <= start and end <= high for low, high in bounds) for start, end in regions if end > start)
    ends = [end for _, end in regions]
    for shortened in [ends.index(high) for _, high in bounds]:  # noqa: B007, since `watched` reads it
        regions.clear()
        with pytest.raises(SimulationError, match="which spans bytes"):
            call()
