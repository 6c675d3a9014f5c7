"""What only CDNA's kernels have: the pipeline without branches, and gfx950's scaled instruction. In the simulator."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.targets.amd.chips import SCALED_FORMATS

from support import bf16, e4m3, f16, f32, factors, normal, plan_for, poisoned, small_integers, widened

MX = "tiled_64x64x128B_w2x2x1_mx"


def assert_exact(chip, a, b, **options):
    out = tw.matmul(a, b, out=poisoned((len(a), b.shape[1]), f32), target=f"sim:{chip}", **options)
    np.testing.assert_array_equal(out, widened(a) @ widened(b))


@pytest.mark.parametrize(
    ("chip", "instance", "dtype", "layout"),
    [
        ("gfx942", "tiled_128x128x128B_w2x2x1", f16, "NN"),
        ("gfx950", "tiled_64x64x128B_w2x2x1", f16, "TN"),
        ("gfx950", "tiled_16x16x512B_w1x1x4", bf16, "TT"),  # too narrow for a panel, so it is turned in registers
        ("gfx950", "tiled_64x64x64B_w2x2x1", f32, "NN"),  # one tile has padding, so neither goes straight to LDS
    ],
)
def test_slices_of_ragged_tiles_come_through_buffers(chip, instance, dtype, layout):
    plan = plan_for(chip, 24, 40, 264, np.dtype(dtype), layout, instance=instance)
    assert plan.schedule.launches[0].kernel.facts[1].buffered
    assert_exact(chip, *factors(24, 40, 264, dtype, layout, fill=small_integers), instance=instance, split_k=2)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_both_halves_of_a_dual_product_are_turned(chip):
    x, gate, up = (small_integers(shape, bf16, seed) for seed, shape in enumerate([(24, 72), (72, 88), (72, 88)]))
    options = {"instance": "tiled_128x128x128B_w2x2x1", "target": f"sim:{chip}"}
    found = tw.fuse(lambda x, gate, up: ((x @ gate) - 2 * (x @ up)).astype("f32"), **options)(x, gate, up)
    np.testing.assert_array_equal(found, widened(x) @ (widened(gate) - 2 * widened(up)))


@pytest.mark.parametrize("stride", [0, 8, -64], ids=["repeated", "overlapping", "reversed"])
def test_rows_that_no_buffer_can_hold_are_loaded_under_branches(stride):
    line, (_, b) = small_integers((4096,), f16, 3), factors(24, 40, 64, f16, "NT", fill=small_integers)
    a = np.lib.stride_tricks.as_strided(line[2048:], (24, 64), (2 * stride, 2))
    assert_exact("gfx942", a, b, instance="tiled_64x64x64B_w2x2x1")


def test_offsets_never_pass_the_range_of_a_buffer():
    def is_buffered(k):
        plan = plan_for("gfx942", 256, 256, k, "bf16", "NT", instance="tiled_256x128x64B_w4x2x1", split_k=1)
        return bool(plan.schedule.launches[0].kernel.facts[1].buffered)

    assert (is_buffered(2**22 - 8), is_buffered(2**22)) == (True, False)


def mx(rows, dtype, seed, block=(1, 32)):
    x = normal((rows, 320), f32, seed) * 2.0 ** small_integers((rows, 10), f32, seed).repeat(32, 1)
    return tw.quantize(x, dtype.name, block=block, scale_dtype="e8m0")


@pytest.mark.parametrize("turn", range(len(SCALED_FORMATS)), ids=[each.name for each in SCALED_FORMATS])
def test_the_scaled_instruction_takes_every_mx_type_on_either_side(turn):
    a, b = mx(20, SCALED_FORMATS[turn], 1), mx(36, SCALED_FORMATS[turn - 2], 2)
    options = {"instance": MX, "split_k": 1 + turn % 2, "math": ("default", "fast")[turn // 3], "target": "sim:gfx950"}
    found = tw.matmul(a, b.T, out=poisoned((20, 36), f32), **options)
    expected = a.dequantize("f64") @ b.dequantize("f64").T
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * abs(expected).max())


def test_a_factor_may_have_no_scales_and_a_nan_scale_spoils_only_its_rows():
    a, b = mx(32, SCALED_FORMATS[0], 1, (16, 64)), normal((320, 24), e4m3, 2).T.copy().T
    a.scale.view(np.uint8)[1, 4] = 0xFF
    found = tw.matmul(a, b, out_dtype="f32", instance=MX, target="sim:gfx950")
    expected = (
        widened(a.data) * widened(a.scale.view(ml_dtypes.float8_e8m0fnu)).repeat(16, 0).repeat(64, 1) @ widened(b)
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * np.nanmax(abs(expected)))
    assert np.isnan(found).all(1).tolist() == [False] * 16 + [True] * 16


@pytest.mark.parametrize(
    ("block", "scale_dtype", "options", "reason"),
    [
        ((1, 16), "e8m0", {}, "for a multiple of 32"),
        ((1, 32), "f32", {}, "takes e8m0 scales"),
        ((1, 32), "e8m0", {"math": "ieee"}, "forbids"),
    ],
)
def test_it_refuses_other_scales_and_strict_arithmetic(block, scale_dtype, options, reason):
    q = tw.quantize(normal((32, 128), f32), "e4m3", block=block, scale_dtype=scale_dtype)
    with pytest.raises(ValueError, match=reason):
        tw.matmul(q, q.T, instance=MX, target="sim:gfx950", **options)
