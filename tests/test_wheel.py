"""The wheel: what it holds, and that it works outside the checkout with the base dependencies alone."""

import json
import os
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The packages of the extras cannot be imported.
SCRIPT = """
import contextlib, io, json, sys
sys.modules.update(dict.fromkeys("cuda cupy jax matplotlib pynvml rocm torch transformers yaml".split()))
import numpy as np, tilewright as tw
from tilewright.cli import app

def run(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert not app(line.split(), standalone_mode=False), line
    return printed.getvalue()

a = np.ones((64, 2, 2), "f4")
np.save("a.npy", a)
np.save("result.npy", tw.matmul(a, a))
problem = "-m 2 -n 2 -k 2 --batch 64 --dtype f32 --layout NN"
lines = ("info", "check a.npy a.npy result.npy", f"bench {problem} --rounds 1", f"asm {problem}")
print(json.dumps({"home": tw.__file__, **{line.split()[0]: run(line) for line in lines}}))
"""


def test_the_wheel_is_complete_and_runs_without_the_checkout_or_the_extras(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (built,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(built) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
        metadata = message_from_bytes(wheel.read(next(name for name in names if name.endswith("/METADATA"))))
    sources = {path for path in (ROOT / "src" / "tilewright").rglob("*.*") if path.suffix != ".pyc"}
    assert {ROOT / "src" / name for name in names if ".dist-info/" not in name} == sources
    assert {"py.typed", "suite_cpu.csv", "suite_gpu.csv", "page.html"} <= {Path(name).name for name in names}
    assert {"LICENSE", "entry_points.txt"} <= {Path(name).name for name in names}
    assert {"cuda", "plot", "rocm", "torch"} <= set(metadata.get_all("Provides-Extra"))

    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert run.returncode == 0, run.stderr
    printed = json.loads(run.stdout)
    assert Path(printed["home"]).is_relative_to(tmp_path / "site")
    assert "pip install cuda-bindings" in printed["info"]
    assert "pip install rocm-bindings-hip" in printed["info"]
    assert "tiny" in printed["bench"]
    assert "tiny_gemm" in printed["asm"]
