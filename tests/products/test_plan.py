"""Plans, and their bound calls."""

import gc

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import dispatch

from support import assert_product, f16, f32, f64, factors, normal, poisoned


def test_planning_writes_nothing_and_a_plan_takes_other_arrays_of_its_shapes():
    (a, b), out = factors(20, 24, 28, f32), poisoned((20, 24), f32)
    plan = tw.plan(a, b, out=out)
    assert np.isnan(out).all()
    for layout in ("NN", "TT"):
        x, y = factors(20, 24, 28, f32, layout)
        assert plan(-x, y, out=out) is out
        assert_product(out, -x, y)
        assert plan(x, y).tobytes() == tw.matmul(x, y).tobytes()


def test_a_plan_keeps_its_options_unless_a_call_passes_others():
    (a, b), bias, other = factors(20, 24, 28, f16), normal((24,), f16), normal((24,), f16, 1)
    plan = tw.plan(a, b, bias=bias, alpha=2, activation="relu", out_dtype=f32)
    assert plan(a, b).dtype == f32
    assert_product(plan(a, b), a, b, bias=bias, alpha=2, activation="relu")
    assert_product(plan(a, b, bias=other, alpha=-1), a, b, bias=other, alpha=-1, activation="relu")
    assert_product(plan(a, b, bias=None), a, b, alpha=2, activation="relu")


@pytest.mark.parametrize("change", [lambda a: a[:10], lambda a: a.astype(f64)], ids=["shape", "type"])
def test_a_plan_refuses_another_problem(change):
    a, b = factors(20, 24, 28, f32)
    with pytest.raises(ValueError, match=r"this plan is for a as f32 of shape \(20, 28\)"):
        tw.plan(a, b)(change(a), b)


def test_a_bound_plan_reads_what_its_arrays_hold_now_and_keeps_them_alive():
    a, b = factors(20, 24, 28, f32)
    bound = tw.plan(a, b).bind(a, b.copy())
    gc.collect()
    _ = [poisoned(b.shape, f32) for _ in range(10)]  # which would take the copy's place
    first = bound()
    a *= 3
    assert bound() is first
    assert_product(first, a, b)


def test_a_plan_shows_its_assembly():
    a, b = factors(200, 240, 280, f32)
    assert "packed_gemm:" in tw.plan(a, b).assembly()
    assert "v_mfma_f32_16x16x4_f32" in tw.plan(a, b, target="sim:gfx942").assembly()


def test_a_plan_for_an_empty_result():
    a, b = factors(0, 4, 3, f32)
    plan = tw.plan(a, b)
    assert (plan(a, b).shape, plan.instance, plan.assembly()) == ((0, 4), None, "")
    assert "nothing to compute" in plan.explain()


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="unknown option 'splitk'"):
        tw.plan(*factors(4, 4, 4, f32), splitk=2)


def test_only_so_many_signatures_are_kept(monkeypatch, afresh):
    monkeypatch.setattr(dispatch, "MAX_SIGNATURES", 8)
    for m in range(1, 40):
        assert (tw.matmul(np.ones((m, 3), f32), np.ones((3, 2), f32)) == 3).all()
    assert len(dispatch.ready) <= 8
