"""The self-test as machine code: through the launcher and HIP's bindings, and then in an outside emulator."""

import os
from dataclasses import replace

import pytest
from llvmlite import ir

from tilewright.builder.fragments import LaneLayout, down
from tilewright.cli.self_test.checks import CROWDED_SPLIT, checks_for
from tilewright.cli.self_test.comparing import NotHereError, WrongResultError
from tilewright.cli.self_test.site import Site
from tilewright.targets import assembling_target, running_target
from tilewright.targets.amd import buffers
from tilewright.targets.amd import target as amd_target
from tilewright.targets.amd.chips import AMD_CHIPS
from tilewright.targets.amd.machine import AmdMachine
from tilewright.targets.driver import DriverError

from amd.emulator.gpu import FaultError

CHIPS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
SMALL = "Skinny: bf16"
CHECKS = [  # a sample, since the emulator takes a second to compile 20 kinds of instruction, and five for a WMMA
    ("gfx90a", "Groups: of rows, in f32"),
    ("gfx942", SMALL),
    ("gfx942", "Weights: int4, prepacked, by 3 rows of bf16"),
    ("gfx950", "Scaled products: MX, e2m3 by e4m3"),
    ("gfx1100", "Element-wise: f32, with a transposed operand"),
    ("gfx1201", "Types: e4m3, TT"),
]
if os.environ.get("TILEWRIGHT_TEST_ALL"):
    CHECKS = [(chip, str(check)) for chip in CHIPS for check in checks_for(assembling_target(chip))]


def run(name):
    target = running_target("hip:0")
    next(each for each in checks_for(target) if str(each) == name).run(Site(target))


@pytest.mark.parametrize(("chip", "check"), CHECKS)
def test_the_self_test_passes(emulate, monkeypatch, chip, check):
    """Its split-K is cut short, since workgroups cannot race here."""
    for name, value in {"sizes": (40, 48, 4096), "times": 2}.items():
        monkeypatch.setitem(CROWDED_SPLIT, name, value)
    runtime = emulate(chip)
    try:
        run(check)
    except NotHereError as reason:
        pytest.skip(str(reason))
    assert runtime.launched


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """Patches, whose kernels stay out of the cache that other tests read."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return monkeypatch


def test_a_wrong_argument_offset_fails_there_but_not_in_the_simulator(emulate, planted):
    def with_kernel(program, real=amd_target.with_kernel):
        offset = next(offset for name, _, offset in program.parameters if name == "a")
        wrong = next(offset for name, _, offset in program.parameters if name == "a.row")
        before, after = (f"{program.function.args[0].get_reference()}, i32 {each}\n" for each in (offset, wrong))
        assert before in real(program)
        return real(program).replace(before, after)

    planted.setattr(amd_target, "with_kernel", with_kernel)
    runtime = emulate("gfx942")
    with pytest.raises(DriverError):
        run(SMALL)
    assert isinstance(runtime.faults.pop(), FaultError)
    runtime.emulator = None
    run(SMALL)


def test_a_missing_wait_for_loads_into_lds_fails(emulate, planted):
    planted.setattr(buffers, "await_loads", lambda k: None)
    planted.setattr(AmdMachine, "barrier", lambda self, k: k.call("llvm.amdgcn.s.barrier", ir.VoidType(), []))
    runtime = emulate("gfx950")
    with pytest.raises(DriverError):
        run("Tiles: tiled_64x64x64B_w2x2x1")
    assert "without having waited" in str(runtime.faults.pop())


def test_a_wrong_lane_layout_fails_there_but_not_in_the_simulator(emulate, planted):
    chip = AMD_CHIPS["gfx942"]
    wrong = [replace(each, c=LaneLayout(each.c.lane_steps[:4] + down(1, 2), down(4, 8))) for each in chip.instructions]
    planted.setitem(AMD_CHIPS, "gfx942", replace(chip, instructions=tuple(wrong)))
    runtime = emulate("gfx942")
    with pytest.raises(WrongResultError):
        run(SMALL)
    runtime.emulator = None
    run(SMALL)
