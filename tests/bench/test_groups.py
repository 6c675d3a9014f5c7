"""Grouped products and layers of experts as problems to time."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.view import CPU, Device
from tilewright.bench import cpu, suites, timing
from tilewright.bench.case import EXPERT_OPS, GROUPED, GROUPED_GRADIENT, GROUPED_OPS, TRAINING, Case
from tilewright.bench.devices import open_rig
from tilewright.bench.measure import measure, workload_type
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.routing import routed
from tilewright.planning.options import Options

from commands import run, run_json


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(cpu, "settle", lambda: None)
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 0.002)


def case_of(op, m=6, n=128, k=256, batch=16):
    return Case(m, n, k, batch, "bf16", "TN" if op == GROUPED_GRADIENT else "NT", op=op, top=2)


def test_routing_is_uneven_and_a_hot_expert_has_half_of_all_tokens():
    rows, layer = case_of(GROUPED, 4096), case_of("experts", 4096)
    assert (sum(rows.sizes), sum(layer.sizes)) == (4096, 2 * 4096)
    assert max(rows.sizes) > 2 * min(rows.sizes)
    for case in (rows, layer):
        hot = replace(case, hot=True)
        assert (hot.sizes[0], sum(hot.sizes)) == (2048, sum(case.sizes))
    np.testing.assert_allclose(routed(9, 16, 2, True)[1].sum(1), 1, rtol=1e-6)


def test_only_the_weights_that_are_used_count_as_traffic():
    assert case_of(GROUPED, 1).traffic == 2 * (128 * 256 + 256 + 128)
    assert case_of("experts", 1).traffic == 2 * (2 * 3 * 128 * 256 + 2 * 256)
    assert case_of("experts_mxfp4", 1).traffic == 2 * 3 * 128 * 256 * 17 // 32 + 2 * 2 * 256


def test_the_suites_rows_of_groups_are_grouped_problems_without_their_arrays():
    for device in (CPU, Device("cuda")):
        for case in suites.load("llm", device, ["grouped"]):
            problem = case.problem(device)
            sizes = (case.m, case.n, case.k) if case.op == GROUPED else (case.n, case.k, case.m)
            assert (problem.m, problem.n, problem.k, problem.batch) == (*sizes, case.batch)
            assert problem.groups


@pytest.mark.parametrize("op", GROUPED_OPS)
def test_a_grouped_product_is_timed_beside_loops_and_fails_with_a_k_dropped(op):
    (row,) = run_json(f"bench --op {op} -m 6 -n 128 -k 256 --batch 16 --hot --target cpu --rounds 1")["results"]
    assert (row["status"], row["hot"]) == ("ok", True)
    assert {"ours loop", "torch loop", "_grouped_mm"} <= row["peer_seconds"].keys()
    workload = workload_type(case := case_of(op))(case, open_rig("cpu"))
    (a := workload.sets[0].a.copy("K"))[:, -1] = 0
    with pytest.raises(UnmeasuredError) as caught:
        workload.timers(lambda x: partial(tw.grouped_matmul, a, x.b, ends=workload.ends, out=x.out))
    assert caught.value.status == "wrong"


def test_hot_is_refused_where_it_would_be_ignored():
    assert "--hot is for groups" in run("bench -m 4 -n 4 -k 4 --hot --target cpu", status=2).stderr


@pytest.mark.parametrize("op", [TRAINING, "experts_int4"])
def test_the_check_of_a_layer_passes_torchs_results_and_fails_each_that_is_off(op):
    workload = workload_type(case := case_of(op))(case, open_rig("cpu"))
    workload.judge(x := workload.compute(workload.offered_peers()["torch"]))
    for number, result in enumerate(x.out):
        with pytest.raises(UnmeasuredError, match="further from f64"):
            workload.judge(replace(x, out=[*x.out[:number], result * 1.02, *x.out[number + 1 :]]))
    (a := x.a.clone())[:, -1] = 0
    with pytest.raises(UnmeasuredError, match="further from f64"):
        workload.timers(lambda x: workload.offered_peers()["torch"](replace(x, a=a)))


def test_a_layer_is_measured_and_is_skipped_with_an_option_that_it_does_not_take():
    case, rig = case_of("experts"), open_rig("cpu")
    result = measure(case, rig, rounds=1)
    assert (result.status, result.peer) == ("ok", "torch"), result.note
    assert measure(case, rig, Options(split_k=2)).status == "skipped"


@pytest.mark.gpu
@pytest.mark.parametrize("op", [*GROUPED_OPS, *EXPERT_OPS])
def test_a_row_is_measured_on_the_gpu(op):
    result = measure(case_of(op, 200, 1024, 2048, 32), open_rig("cuda"), rounds=1)
    assert result.status == "ok" or "there is no peer" in result.note, result.note
