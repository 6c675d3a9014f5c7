"""Values at the ends of their types' range come through by default, on every instance."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

from quantized import to_device, to_host
from support import BACKENDS, SIMULATORS, TORCH_GPU, bf16, e4m3, e5m2, f16, f32, f64, laid_out, on, poisoned

EVERYWHERE = on("cpu", "sim:sm_80", "sim:sm_90", "sim:gfx942", TORCH_GPU)


def one_of_each_family(instances):
    return {each.name.split("x")[0].rstrip("0123456789"): each.name for each in reversed(instances)}.values()


@pytest.mark.every_simulator
@on(*BACKENDS)
@pytest.mark.parametrize("math", ["tf32", "bf16"])
@pytest.mark.parametrize("layout", "NT")
def test_a_nan_whose_set_bits_a_math_mode_cuts_off_stays_nan(backend, math, layout):
    a, b = np.ones((64, 32), f32), np.ones((32, 64), f32)
    a.view(np.uint32)[3, 5], b.view(np.uint32)[7, 9] = 0x7F800001, 0xFF800001
    a, b = laid_out(a, layout), laid_out(b, "T")
    expected = np.full((64, 64), 32, f32)
    expected[3], expected[:, 9] = np.nan, np.nan
    for name in one_of_each_family(backend.instances(a, b, math=math)):
        np.testing.assert_array_equal(backend.matmul(a, b, math=math, instance=name), expected, name)


@pytest.mark.every_simulator
@on("cpu", *SIMULATORS, "sim:gfx90a", TORCH_GPU)
@pytest.mark.parametrize(("dtype", "small", "large"), [(f16, -24, 10), (bf16, -130, 120), (e5m2, -16, 4)])
def test_subnormal_factors_count(backend, dtype, small, large):
    a, b = np.full((32, 32), 2.0**small).astype(dtype), np.full((32, 32), 2.0**large).astype(dtype)
    assert (backend.matmul(a, b, out=poisoned((32, 32), f32)) == 2.0 ** (5 + small + large)).all()


def test_only_fast_math_lets_a_matrix_unit_flush():
    a = np.full((32, 32), 2.0**-24, f16)
    assert not tw.matmul(a, a * f16(2**12) * f16(2**12), math="fast", out_dtype=f32, target="sim:gfx90a").any()
    x = np.stack([np.full((4, 16), 2.0**-24, f16), np.ones((4, 16), f16)], axis=1)
    assert (tw.dot_interaction(x, target="sim:gfx90a")[:, 16] == 2.0**-20).all()


def quantized(backend, shape, code, exponent, block, scale_type):
    counts = [1 if side == -1 else size // side for size, side in zip(shape, block, strict=True)]
    scale = np.full(counts, 2.0**exponent).astype(scale_type)
    return tw.Quantized(to_device(backend, np.full(shape, code, e4m3)), to_device(backend, scale), block)


@EVERYWHERE
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("block", [(1, 32), (1, -1)])
def test_sums_do_not_overflow_ahead_of_the_least_scale(backend, dtype, block):
    x = np.full((5, 64), 2.0**120, dtype)
    x[1], x[2, 3], x[3, 3] = 2.0**100, np.nan, np.inf
    expected = np.repeat(x.astype(f64).sum(axis=1, keepdims=True) * 448 * 2.0**-127, 24, axis=1)
    x, w = to_device(backend, x), quantized(backend, (24, 64), 448, -127, block, ml_dtypes.float8_e8m0fnu)
    options = {"target": backend.target}
    np.testing.assert_array_equal(to_host(tw.matmul(x, w.T, out_dtype="f32", **options), f32), expected)
    both = tw.fuse(lambda x, w: ((x @ w.T).astype("f32"), (x @ w.T)[1:].astype("f32")), **options)(x, w)
    np.testing.assert_array_equal(to_host(both[0], f32), expected)
    np.testing.assert_array_equal(to_host(both[1], f32), expected[1:])


@EVERYWHERE
@pytest.mark.parametrize("blocks", [((1, 128), (1, 128)), ((1, -1), (1, -1)), ((1, 128), (1, -1))])
@pytest.mark.parametrize(("of_a", "of_b"), [(118, -110), (-110, 118), (-80, -80)])
def test_two_scales_give_any_result_that_f32_holds(backend, blocks, of_a, of_b):
    a, b = (quantized(backend, (32, 256), 256, *each, f32) for each in zip((of_a, of_b), blocks, strict=True))
    for name in one_of_each_family(tw.instances(a, b.T, out_dtype="f32", target=backend.target)):
        result = to_host(tw.matmul(a, b.T, out_dtype="f32", instance=name, target=backend.target), f32)
        assert (result == 2.0 ** (24 + of_a + of_b)).all(), name


@EVERYWHERE
@pytest.mark.parametrize(("dtype", "gradient"), [(f16, 40000), (bf16, 1.5 * 2.0**127), (f32, 1.5 * 2.0**127)])
def test_a_diagonal_gradient_counts_twice_without_overflowing(backend, dtype, gradient):
    x, grad = np.array([[[0, 2.0**-6]]], dtype), np.array([[0, 0, gradient]], dtype)
    given = (to_device(backend, each) for each in (x, grad))
    grad_x, _ = tw.dot_interaction_backward(*given, diagonal=True, target=backend.target)
    assert to_host(grad_x, dtype).astype(f64).tolist() == [[[0, gradient / 32]]]
