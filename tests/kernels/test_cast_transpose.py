"""The cast for training in fp8, bit for bit."""

import numpy as np
import pytest

from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.view import View
from tilewright.kernels.quantize.cast_transpose import BY_ROW, BY_TILE
from tilewright.products import fp8
from tilewright.targets import assembling_target

from ptxas import assembled
from support import TORCH_GPU, bf16, e4m3, f16, f32, from_torch, normal, on

INPUT, GRADIENT, WEIGHT, TURNED_WEIGHT = (BY_ROW, BY_TILE), (BY_ROW, BY_ROW), (BY_TILE, None), (None, BY_TILE)


def run(backend, function, *arrays, **options):
    if not backend.is_gpu:
        return function(*arrays, **options, target=backend.target)
    blocks = {}
    made = function(*(backend._put(each, blocks) for each in arrays), **options)
    return [*map(from_torch, made)] if isinstance(made, list) else from_torch(made)


def expected(x, block):
    """The codes and the scales, and the values that they stand for."""
    (rows, columns), (tall, wide) = x.shape, block
    padded = np.pad(x.astype(f32), ((0, -rows % tall), (0, -columns % wide)))
    largest = abs(padded).reshape(-1, tall, padded.shape[1] // wide, wide).max((1, 3))
    scales = np.where(np.isfinite(largest), np.maximum(largest / 448, 2.0**-126), np.nan)
    spread = scales.repeat(tall, 0).repeat(wide, 1)[:rows]
    codes = (padded[:rows] * (1 / spread)).astype(e4m3)
    return codes, scales.astype(f32), codes.astype("f8") * spread


@on("cpu", "sim:sm_90", TORCH_GPU)
@pytest.mark.parametrize(("dtype", "blocks"), [(bf16, INPUT), (f32, GRADIENT)], ids=["input", "gradient"])
def test_both_sides_have_the_nearest_codes_under_their_blocks_scales(backend, dtype, blocks):
    sizes = 2.0 ** np.random.default_rng(0).integers(-6, 6, (131, 1))
    x = (normal((131, 160), f32) * sizes).astype(dtype)[:, 8:144]
    x[2, :128], x[3, 0], x[5] = 0, 7200, 2.0**-125
    x[130, 1], x[129, 130] = np.nan, -np.inf
    found = run(backend, fp8.cast, x, straight=blocks[0], turned=blocks[1])
    for matrix, block, codes, scales in zip((x, x.T), blocks, found[::2], found[1::2], strict=True):
        with np.errstate(invalid="ignore"):
            wanted, wanted_scales, values = expected(matrix, block)
        np.testing.assert_array_equal(scales, wanted_scales)
        np.testing.assert_array_equal(*(each.view("u1")[~np.isnan(values)] for each in (codes, wanted)))


@on("sim:sm_90", TORCH_GPU)
def test_a_weights_gradient_from_two_casts(backend):
    grad, x = normal((130, 16), f16), normal((130, 24), f16)
    left = run(backend, fp8.cast, grad, straight=None, turned=BY_ROW)
    right = run(backend, fp8.cast, x, straight=None, turned=BY_TILE)
    result = run(backend, fp8.product, *left, *right, out_dtype="f32")
    exact = expected(grad.T, BY_ROW)[2] @ expected(x.T, BY_TILE)[2].T
    np.testing.assert_allclose(
        result, exact, rtol=0, atol=2e-3 * abs(exact).max()
    )  # tensor cores drop bits of fp8's sums


def test_hoppers_cast_spills_nothing_and_moves_whole_vectors(tmp_path):
    target, x = assembling_target("sm_90"), View.contiguous(as_dtype("bf16", "x"), (256, 256))
    (launch,) = fp8.CastTranspose({"x": x}, {}, target, *INPUT).schedule.launches
    ptx = assembled(target, [launch.kernel], tmp_path)
    assert (ptx.count("ld.global"), ptx.count("e4m3x2")) == (8, 64)
