"""A matrix times its own transpose."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tilewright.products import symmetric

from support import SMALL_HOPPER, TORCH_GPU, assert_product, bf16, f32, normal, on, poisoned


@pytest.fixture
def mirrorings(afresh):
    """Counts the schedules that compute one triangle."""
    with mock.patch.object(symmetric, "mirroring", side_effect=symmetric.mirroring) as spy:
        yield spy


@pytest.mark.parametrize(
    ("backend", "dtype", "shape"),
    [("cpu", f32, (2, 333, 600)), (SMALL_HOPPER, bf16, (520, 512)),
     *(pytest.param("torch", dtype, (3000, 2048), marks=pytest.mark.gpu) for dtype in (bf16, f32, np.float64))],
    indirect=["backend"],
)  # fmt: skip
def test_half_is_computed_and_the_result_is_exactly_symmetric(backend, dtype, shape, mirrorings):
    a, side = normal(shape, dtype), shape[-2]
    out = backend.matmul(a, a.mT, out=poisoned((*shape[:-2], side, side), dtype), alpha=0.5)
    assert mirrorings.call_count == 1
    assert_product(out[..., ::7, :], a[..., ::7, :], a.mT, alpha=0.5)
    np.testing.assert_array_equal(out, out.mT)


@on("cpu", TORCH_GPU)
def test_factors_that_only_lie_alike_get_the_whole_product(backend, mirrorings):
    a, b = normal((600, 300), f32, 1), normal((600, 300), f32, 2)
    for right in (a, b, a):
        assert_product(backend.matmul(a.T, right), a.T, right)


def test_terms_that_break_the_symmetry_get_the_whole_product(mirrorings):
    a, bias = normal((300, 600), f32), normal((300,), f32)
    assert_product(tw.matmul(a, a.T, bias=bias), a, a.T, bias=bias)
    assert_product(tw.matmul(a, a.T, batch_invariant=True), a, a.T)
    assert not mirrorings.called


def test_the_result_may_lie_over_the_factor(mirrorings):
    a = normal((300, 300), f32)
    before = a.copy()
    assert_product(tw.matmul(a, a.T, out=a), before, before.T)
