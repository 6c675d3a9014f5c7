"""Products by quantised weights as problems to time."""

from functools import partial

import pytest

import tilewright as tw
from tilewright.arrays.view import CPU, Device
from tilewright.bench import cpu, timing, weight_peers
from tilewright.bench.case import BLOCK_FP8, WEIGHT_OPS, Case
from tilewright.bench.devices import open_rig
from tilewright.bench.measure import measure
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.weights import WeightWorkload
from tilewright.planning.options import Options
from tilewright.products.matmul import Matmul
from tilewright.runtime.dispatch import describe

from commands import run, run_json


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(cpu, "settle", lambda: None)
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 0.002)


def posed(x, target):
    arrays = {"a": x.a, "b": tw.prepack(x.b, target=target), "out": x.out}
    return repr(describe(Matmul, arrays, ((), target, None, None, "default", None, False, None)).plan.problem)


def case_of(op, m=4, n=128, k=512):
    return Case(m, n, k, dtype="e4m3" if op == BLOCK_FP8 else "bf16", layout="NT", op=op)


@pytest.mark.parametrize("op", WEIGHT_OPS)
def test_a_case_describes_the_problem_that_the_public_call_poses(op):
    case = case_of(op, n=200)
    (x,) = WeightWorkload(case, open_rig("cpu")).sets
    for device, target in ((CPU, "cpu"), (Device("cuda"), "sim:sm_90")):
        assert repr(case.problem(device).normalised("default")) == posed(x, target)


@pytest.mark.parametrize("op", ["uint4", "nvfp4"])
def test_the_check_passes_our_result_and_fails_one_with_a_k_dropped(op):
    workload = WeightWorkload(case_of(op, k=4096), open_rig("cpu"))
    workload.judge(workload.compute(workload.ours(Options())))
    (a := workload.sets[0].a.copy())[:, -1] = 0
    with pytest.raises(UnmeasuredError, match="further from the f64 result"):
        workload.timers(lambda x: partial(tw.matmul, a, x.b, out=x.out))


def test_a_further_peer_is_timed_without_deciding_and_may_fail(monkeypatch):
    monkeypatch.setattr(weight_peers, "int4_mm", lambda x: lambda: None)
    (row,) = run_json("bench --op int4 -m 4 -n 128 -k 512 --target cpu --rounds 1")["results"]
    assert row["peer"] in ("ours bf16", "torch")
    assert row["peer_seconds"]["torch int4"] < row["peer_seconds"][row["peer"]]
    monkeypatch.setattr(weight_peers, "int4_mm", lambda x: x.no_such_part)
    assert "torch int4 is absent" in run("bench --op int4 -m 4 -n 128 -k 512 --target cpu --rounds 1").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [("int4 -k 100", "blocks of 128"), ("nf4 -k 64 --layout NN", "layout NT"), ("int3 -k 64", "unknown --op")],
)
def test_a_problem_that_a_scheme_cannot_have_is_refused(flags, message):
    assert message in run(f"asm -m 1 -n 64 --op {flags}", status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["uint4", "nvfp4", BLOCK_FP8])
def test_a_row_is_measured_on_the_gpu_on_the_problem_that_its_case_describes(op):
    case, rig = case_of(op, 16, 2048, 2048), open_rig("cuda")
    (x,) = WeightWorkload(case, rig, sets=1).sets
    assert repr(case.problem(rig.target.device).normalised("default")) == posed(x, "cuda")
    result = measure(case, rig, rounds=1)
    assert result.status == "ok" or "there is no peer" in result.note, result.note
