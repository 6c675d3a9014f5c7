"""Every code under the extreme scales, and the faults that other libraries have had with quantised weights."""

import ml_dtypes
import numpy as np
import pytest
from weights import MEANINGS, SCHEMES, WeightScheme, assembled, e8m0, prepacked, put, u8

import tilewright as tw

from quantized import in_turns, to_host
from support import EVERYTHING, GPU_LIBRARIES, Backend, bf16, e4m3, f16, f32, f64, poisoned

HOPPER = ("direct_8x32_w4", "hopper_decoding_sliced_16x128", "hopper_decoding_128x128", "tiled_64x64x128B_w2x2x1")
SIMULATED = [*(("sim:sm_90", name) for name in HOPPER), ("sim:sm_80", None), ("sim:gfx942", None)]


def pytest_generate_tests(metafunc):
    """A GPU and the CPU take every scheme. The simulated kernels take turns, unless all are asked for."""
    if "instance" not in metafunc.fixturenames:
        return
    rows = []
    for turn, name in enumerate(SCHEMES):
        own = f16 if SCHEMES[name].scale is f16 else bf16
        for site in SIMULATED if EVERYTHING else [SIMULATED[turn % len(SIMULATED)]]:
            rows += [(*site, name, dtype) for dtype in ((f16, bf16) if EVERYTHING else (own,))]
        rows.append(("cpu", None, name, (own, f32)[turn % 2]))
        on_gpu = [*(("torch", each, name, own) for each in HOPPER), (GPU_LIBRARIES[turn % 2], None, name, f16)]
        rows += [pytest.param(*each, marks=pytest.mark.gpu) for each in on_gpu]
    metafunc.parametrize("site, instance, name, dtype", rows)


def every_code(name):
    """A row for each code under each scale. It has that code in one column, and codes that stand for 0 in the rest."""
    scheme, limits = SCHEMES[name], ml_dtypes.finfo(SCHEMES[name].scale)
    meanings, least = MEANINGS[scheme.dtype], 2.0**-127 if scheme.scale is e8m0 else limits.smallest_subnormal
    scales = np.repeat([float(least), 1, float(limits.max), np.nan], len(meanings)).astype(scheme.scale)
    rows, (tall, wide) = np.arange(len(scales)), scheme.block
    fillers = (rows * 7 % len(meanings) if scheme.zero else np.full(len(rows), np.argmin(meanings != 0))).astype(u8)
    codes = np.repeat(fillers[:, None], 128, 1)
    codes[rows, rows * 5 % 128] = rows % len(meanings)
    scale = np.repeat(scales[::tall, None], 1 if wide == -1 else 128 // wide, 1)
    return assembled(scheme, codes, scale, fillers[:, None] if scheme.zero else None)


@in_turns("name", SCHEMES, hosts=("cpu", "sim:sm_80", "cpu", "sim:gfx942"))
def test_every_code_dequantizes_as_its_makers_have_it(backend, name):
    q, values = every_code(name)
    with np.errstate(over="ignore"):
        wanted = values.astype(f32)
    np.testing.assert_array_equal(to_host(prepacked(backend, q).dequantize(target=backend.target), f32), wanted)


def test_every_code_multiplies_as_its_makers_have_it(site, instance, name, dtype):
    """The result is the value, or no further from it than its rounding to the activations' type is."""
    if site in GPU_LIBRARIES:
        pytest.importorskip(site)
    backend = Backend(site)
    (q, values), options = every_code(name), {"target": backend.target, "instance": instance}
    x, p, out = put(backend, np.ones((2, 128), dtype)), prepacked(backend, q), poisoned((2, len(values)), f32)
    if backend.is_gpu and instance and instance not in map(str, tw.instances(x, p.T, all=True, target=backend.target)):
        pytest.skip("this GPU is no Hopper")
    got = to_host(tw.matmul(x, p.T, out=put(backend, out), **options), f32).astype(f64)
    with np.errstate(all="ignore"):
        exact = values.sum(-1)
        rounded, stored = (exact.astype(f32).astype(each).astype(f64) for each in (dtype, f32))
        allowed = np.where(np.isinf(rounded), 0, abs(rounded - exact)) + abs(exact) * 2.0**-23 + 2.0**-149
        is_right = (abs(got - exact) <= allowed) | (got == rounded) | (got == stored)
    is_right |= np.isnan(got) & np.isnan(exact)
    assert is_right.all(), [(row, got[0, row], exact[row]) for row in np.flatnonzero(~is_right.all(0))[:5]]


def filled(scheme, code, scale, zero=None):
    codes, blocks = np.full((16, 128), code, u8), (16, 128 // scheme.block[1])
    return assembled(
        scheme, codes, np.full(blocks, scale, scheme.scale), zero if zero is None else np.full(blocks, zero, u8)
    )[0]


UINT4, NVFP4 = SCHEMES["uint4"], WeightScheme("e2m1x2", (1, 16), e4m3)
KNOWN_FAULTS = {  # the weight, the activations that are 1, and the result
    "a zero point of 0 is kept": (filled(UINT4, 3, 0.5, 0), 1, 1.5),
    "zero points are not off by one": (filled(UINT4, 9, 1, 8), 128, 128),
    "the zero comes off ahead of the scale": (filled(UINT4, 15, 5000, 15), 128, 0),
    "small scales are kept": (filled(NVFP4._replace(tensor_scale=1), 7, 2.0**-9), 16, 0.1875),
    "the tensor's scale multiplies": (filled(NVFP4._replace(tensor_scale=1 / 2688), 7, 448), 1, 1),
}


@pytest.mark.parametrize("backend", ["cpu", "sim:sm_80", pytest.param("torch", marks=pytest.mark.gpu)], indirect=True)
def test_known_faults(backend):
    def multiplied(x, p):
        return to_host(tw.matmul(put(backend, np.tile(x, (2, 1)).astype(f16)), p.T, target=backend.target), f16)

    for case, (q, ones, expected) in KNOWN_FAULTS.items():
        assert (multiplied(np.arange(128) < ones, prepacked(backend, q)) == expected).all(), case

    groups = np.tile([0, 1], 128)  # GPTQ's g_idx
    q = assembled(UINT4, np.full((16, 256), 9, u8), np.tile(f16([1, 10]), (16, 1)), np.full((16, 2), 8, u8))[0]
    p = prepacked(backend, q, order=np.argsort(groups, kind="stable"))
    assert (multiplied(np.tile([1, 2, 3, 4], 64), p) == 64 * 64).all()
