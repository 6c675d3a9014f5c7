"""What the simulator cannot see for itself."""

import re
import runpy
from pathlib import Path

import pytest

from support import plan_for

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(("name", "dtype"), [("hopper_128x128", "bf16"), ("hopper_sliced_64x16", "f32")])
def test_in_ptx_each_run_of_wgmma_lies_between_a_fence_and_a_commit(name, dtype):
    text = plan_for("sm_90", 512, 512, 512, dtype, "NT", instance=name).assembly()
    order = " ".join(re.findall(r"wgmma\.(fence|mma|commit)", text))
    assert re.fullmatch(r"(fence (mma )+commit ?)+", order)


def test_each_fault_that_the_tool_plants_still_has_its_place():
    for name, (file, right, _) in runpy.run_path(ROOT / "tools/faults.py")["FAULTS"].items():
        assert (ROOT / "src/tilewright" / file).read_text().count(right) == 1, name
