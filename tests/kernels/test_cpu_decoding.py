"""The CPU's decoders of quantised weights, in the two families that have them and on each instruction set."""

from itertools import cycle, product

import ml_dtypes
import numpy as np
import pytest
from weights import MEANINGS, SCHEMES, assembled, weight

import tilewright as tw
from tilewright.targets.host.target import runnable_chips

from quantized import scale_shape
from support import assert_product, f32, f64, normal, poisoned

CPUS = [f"cpu:{chip.name}" for chip in runnable_chips()]
FAMILIES = "dots_2x2", "packed_3x2v"
# Each decoder meets both families. The formats that share one take turns at them.
CASES = [
    *product(CPUS[:2], ("uint4", "fp8"), FAMILIES),
    *zip(
        cycle(CPUS[:1] * 2 + CPUS[1:2] * 2),
        ("nf4", "nvfp4", "nvfp4", "nf4", "int4_by_48", "int4_by_rows"),
        cycle(FAMILIES),
    ),
    *zip(cycle(CPUS[-1:]), ("mxfp4", "int4_by_48", "uint8"), cycle(FAMILIES)),
]
EACH_DECODER = pytest.mark.parametrize(("target", "name", "instance"), CASES)


@EACH_DECODER
def test_ragged_tiles_and_slices_that_start_inside_a_block(target, name, instance):
    for n, k, split_k in ((131, 4854, 1), (35, 2128, 3)):
        x, (q, values) = normal((5, k), f32), weight(name, (2, n, k))
        out = tw.matmul(x, q.T, out=poisoned((2, 5, n), f32), target=target, instance=instance, split_k=split_k)
        assert_product(out, x, values.mT.astype(f32))


@pytest.mark.parametrize(("target", "name", "instance"), [each for each in CASES if each[1] in SCHEMES])
@np.errstate(all="ignore")
def test_every_code_under_extreme_scales_has_its_value(target, name, instance):
    """A row has one code. The last block is short, and zeros that stood for its missing codes would turn Inf to NaN."""
    scheme, x = SCHEMES[name], np.eye(3, 134, dtype=f32)
    limits, count, x[2] = ml_dtypes.finfo(scheme.scale), len(MEANINGS[scheme.dtype]), 2.0**-8
    codes = np.tile(np.arange(count, dtype=np.uint8)[:, None], (2, 1, 134))
    blocks = scale_shape(codes.shape, scheme.block)
    for extreme in (limits.smallest_subnormal, limits.max, np.inf, np.nan):
        scale, zero = (
            np.full(blocks, extreme, f32).astype(scheme.scale),
            scheme.zero and np.full(blocks, 15, scheme.zero),
        )
        q, values = assembled(scheme, codes, scale, zero)
        out = tw.matmul(x, q.T, out=poisoned((2, 3, count), f32), target=target, instance=instance)
        expected = (x[:, None].astype(f64) * values[:, None]).sum(-1).astype(f32)
        fits = (np.isinf(values) == np.isinf(values.astype(f32))).all((0, 2))  # others may give Inf or NaN
        np.testing.assert_allclose(out[:, :2, fits], expected[:, :2, fits], rtol=2e-7)
        np.testing.assert_allclose(out[:, 2, fits], expected[:, 2, fits], rtol=1e-5, atol=134 * 2.0**-149)


def test_batch_invariant_bits_are_the_same_whichever_factor_the_weight_becomes():
    x, (q, values) = normal((5, 1296), f32), weight("int4_by_48", (35, 1296))
    outs = poisoned((5, 35), f32), poisoned((35, 5), f32).T
    by_rows, by_columns = (tw.matmul(x, q.T, out=out, batch_invariant=True) for out in outs)
    assert_product(by_rows, x, values.T.astype(f32))
    assert by_rows.tobytes() == by_columns.tobytes()


@pytest.mark.parametrize("instance", FAMILIES)
def test_swiglu_decodes_each_weight_with_its_own_scales_and_zero_points(instance):
    x, (gate, gates), (up, ups) = normal((3, 640), f32) / 16, *(weight("uint4", (45, 640), seed) for seed in (1, 2))
    swiglu = tw.fuse(lambda x, gate, up: tw.ops.silu(x @ gate) * (x @ up), instance=instance)
    first, second = x.astype(f64) @ gates.T, x.astype(f64) @ ups.T
    np.testing.assert_allclose(swiglu(x, gate.T, up.T), first / (1 + np.exp(-first)) * second, rtol=1e-4, atol=1e-4)
