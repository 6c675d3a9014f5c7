"""What a verdict makes of a fault: its name, its place on the map, and the smallest that would have shown."""

import re
import sys

import numpy as np
import pytest
import torch

from tilewright.check import verify
from tilewright.check.spaces import NumPySpace

from support import bf16, c64, f16, f32, f64, factors, i8, i32, normal, widened


@pytest.fixture(params=["recomputed", "projected"])
def judge(request, monkeypatch):
    """`verify` by either kind of survey, in blocks that do not line up with anything."""
    monkeypatch.setattr(NumPySpace, "block_elements", 150 * 150)
    monkeypatch.setattr(NumPySpace, "large_product", 0 if request.param == "projected" else 1 << 60)

    def judge(*arrays, **options):
        verdict = verify(*arrays, **options)
        assert verdict.projected == (request.param == "projected")
        return verdict

    return judge


def to_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(f32)


def with_values(result, where, values):
    result[where] = values
    return result


FAULTS = {
    "none": (lambda a, b: a @ b, {}),
    "NaN": (lambda a, b: a @ b * np.nan, {"never written": "NaN"}),
    "zeros at the right": (
        lambda a, b: with_values(a @ b, np.s_[..., 256:], 0),
        {"never written": "all hold 0", "edge tile": "the columns from 256 on"},
    ),
    "garbage on both edges": (
        lambda a, b: with_values(with_values(a @ b, np.s_[:, 256:], a[:, 256:]), np.s_[..., 256:], a[..., 256:]),
        {"edge tile": "the rows from 256 or the columns from 256 on"},
    ),
    "another's matrix": (lambda a, b: (a @ b)[[0, 0]], {"one batch": "matrix [1]"}),
    "result transposed": (lambda a, b: (a @ b).mT, {"transposed": "the result was stored"}),
    "b transposed": (lambda a, b: a @ b.mT, {"transposed": "b was read"}),
    "K tail": (lambda a, b: a[..., :256] @ b[:, :256], {"dropped k": "the last 7 of 263"}),
    "first k": (lambda a, b: a[..., 1:] @ b[:, 1:], {"dropped k": "the term of k = 0"}),
    "tf32": (lambda a, b: to_tf32(a) @ to_tf32(b), {"lower precision": "tf32"}),
    "one element": (lambda a, b: with_values(a @ b, (1, 262, 5), 1e3), {}),
    "noise": (lambda a, b: 16 * a, {}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_for_what_it_is_and_nothing_else(fault, judge):
    (a, b), (kernel, named) = factors(263, 263, 263, f32, batch=(2,)), FAULTS[fault]
    verdict = judge(a, b, kernel(a, b))
    assert bool(verdict) == (fault == "none")
    assert list(verdict.patterns) == list(named), verdict
    assert all(f"\n  {name}: " in str(verdict) and text in verdict.patterns[name] for name, text in named.items())


@pytest.mark.parametrize("k", [512, 4096])
@pytest.mark.parametrize("dtype", [f16, bf16])
def test_narrow_sums_and_a_dropped_tail_are_named_through_a_narrow_store(dtype, k):
    a, b = factors(8, 8, k, dtype)
    terms = a.T[:, :, None] * b[:, None, :]
    assert f"sums in {'f16' if dtype is f16 else 'bf16'}" in str(verify(a, b, np.add.accumulate(terms)[-1]))
    assert "the last 1 of" in str(verify(a, b, (widened(a[:, :-1]) @ widened(b[:-1])).astype(dtype)))


def test_patterns_show_through_an_epilogue_and_in_integers():
    (a, b), c = factors(9, 14, 300, f32), normal((9, 14), f32)
    options = {"alpha": 0.5, "c": c, "activation": "relu"}
    assert "last 44 of" in str(verify(a, b, np.maximum(0.5 * a[:, :256] @ b[:256] + c, 0), **options))
    assert "c or the bias was left out" in str(verify(a, b, np.maximum(0.5 * a @ b, 0), **options))
    assert "never written" in verify(a, b, c, c=c).patterns
    a, b = factors(9, 14, 300, i8)
    assert "transposed" in verify(a, b, (a.astype(i32) @ b).T.reshape(9, 14)).patterns
    assert "dropped k" in verify(a, b, a[:, :-3].astype(i32) @ b[:-3]).patterns


def test_tf32_shows_where_the_worst_case_would_hide_it():
    a, b = factors(8, 8, 32_768, f32)
    x, y = to_tf32(a), to_tf32(b)
    assert not verify(a, b, x @ y)
    assert verify(a, b, x @ y, math="tf32")
    assert not verify(a, b, x[:, 1:] @ y[1:], math="tf32")


def test_errors_that_each_could_be_honest_fail_in_norm_if_all_are_as_large():
    a, b = factors(4, 4, 2048, f32, fill=lambda shape, dtype, seed: abs(normal(shape, dtype, seed)))
    exact = widened(a) @ widened(b)
    result = exact + 0.7 * verify(a, b, exact).worst.allowed
    assert verify(a, b, with_values(exact, (1, 2), result[1, 2]))
    verdict = verify(a, b, result)
    assert not verdict
    assert verdict.norm_ratio > 1


@pytest.mark.parametrize("dtype", [bf16, f32, c64, i8])
def test_a_fault_of_the_stated_size_shows_and_a_far_smaller_one_does_not(dtype, judge):
    a, b = factors(256, 290, 256, dtype, "NT")
    right = (widened(a) @ widened(b)).astype(i32 if dtype is i8 else dtype)
    verdict = judge(a, b, right)
    assert verdict
    index = np.unravel_index(abs(abs(widened(right)) - verdict.typical).argmin(), right.shape)
    for share, passes in ((1, False), (0.01, True)):
        result = right.copy()
        result[index] = widened(right[index]) + share * verdict.resolution * np.sign(widened(right[index]).real)
        found = judge(a, b, result)
        assert bool(found) == passes
        assert passes or found.worst.index == index


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [f64, c64])
def test_torch_projects_scales_and_addends(dtype, device, monkeypatch):
    monkeypatch.setattr("tilewright.check.projection.is_worthwhile", lambda claim: True)
    a, b, c = (torch.from_numpy(normal(shape, dtype)).to(device) for shape in ((2, 300, 20), (20, 70), (300, 70)))
    result, options = 3 * (a @ b) - c + 2, {"alpha": 3, "beta": -1, "c": c, "bias": 2}
    verdict = verify(a, b, result, **options)
    assert (bool(verdict), verdict.projected) == (True, True)
    result[1, 299, [68, 69]] = result[1, 299, [69, 68]]
    verdict = verify(a, b, result, **options)
    assert (verdict.wrong, verdict.worst.index[:2], verdict.projected) == (2, (1, 299), True)


def test_what_projections_cannot_judge_is_recomputed(monkeypatch):
    monkeypatch.setattr(NumPySpace, "large_product", 0)
    a, b = factors(256, 256, 256, f32)
    with_nan = with_values(a.copy(), (3, 4), np.nan)
    for verdict in (
        verify(a, b, a @ b, exhaustive=True),
        verify(a, b, np.maximum(a @ b, 0), activation="relu"),
        verify(with_nan, b, with_nan @ b),
    ):
        assert (bool(verdict), verdict.projected) == (True, False)


def test_the_error_in_norm_is_that_of_the_whole_result(judge):
    a, b = factors(256, 256, 256, f32)
    assert judge(a, b, a @ b + normal((256, 256), f32)).error == pytest.approx(1 / 16, rel=0.1)


def test_a_failed_assertion_shows_the_verdict():
    a, b = factors(3, 4, 5, f32)
    assert verify(a, b, 2 * a @ b, alpha=2)
    assert re.search(r"the worst is \[\d, \d\].*\n.*alpha was left out", repr(verify(a, b, a @ b, alpha=2)))


def test_the_heat_map_is_hot_just_where_the_fault_is(judge):
    a, b = factors(300, 520, 256, f32)
    result = a @ b
    result[64:128, 256:320] += 1
    image = judge(a, b, result).heat_map().axes[0].images[0]
    cells, (_, right, bottom, _) = image.get_array(), image.get_extent()
    hot = np.argwhere(cells > 0) * np.divide((bottom + 0.5, right + 0.5), cells.shape)
    assert hot.min(0) == pytest.approx((64, 256), abs=2)
    assert hot.max(0) == pytest.approx((127, 319), abs=32)


def test_a_heat_map_that_cannot_be_drawn_says_why(monkeypatch):
    a, b = factors(3, 4, 5, f32)
    with pytest.raises(ValueError, match="empty"):
        verify(a[:0], b, a[:0] @ b).heat_map()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        verify(a, b, a @ b).heat_map()
