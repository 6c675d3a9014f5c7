"""Every GPU family under compute-sanitizer, on arrays that each have an allocation to themselves."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.targets import GPUS, running_target

from edges import families

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).parents[1] / "edges.py"
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}


def ran(*command):
    """The status, and what was printed: the script names each case before it runs it."""
    pytest.importorskip("torch")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["timeout", "--kill-after=5", "120", *command]  # which ends its whole group
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)
    return run.returncode, run.stdout


def sanitized(tool, part):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=3", "--print-limit=5"]
    if tool == "memcheck":  # without padding, an overrun could land in the next allocation
        command += ["--padding=4096", "--report-api-errors=no"]
    return ran(*command, sys.executable, SCRIPT, "cuda", part)


@pytest.mark.parametrize("tool", CLEAN)
@pytest.mark.parametrize("part", [*families(GPUS["sm_90"]), "others"])
def test_no_access_leaves_its_array_or_races(tool, part):
    """Repacking and splitting come with Hopper's families. The others: graphs, quantize and the interaction."""
    if part not in (*families(running_target("cuda").chip), "others"):
        pytest.skip("this GPU does not have the family")
    status, output = sanitized(tool, part)
    assert status == 0, output[-6000:]
    assert "all are right" in output
    assert CLEAN[tool] in output


@pytest.mark.parametrize("family", ["Persistent", "Sliced", "Tiled"])
def test_no_access_leaves_the_pages_of_its_array(family):
    if family not in families(running_target("cuda").chip):
        pytest.skip("this GPU does not have the family")
    status, output = ran(sys.executable, SCRIPT, "fenced", family)
    assert status == 0, output[-6000:]


def test_the_sanitizer_sees_a_planted_overrun():
    output = sanitized("memcheck", "overrun")[1]
    assert "Invalid __global__ read" in output, output[-6000:]
