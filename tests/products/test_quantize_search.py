"""`quantize` for weights, against a search in NumPy that tries far more scales, and every zero point."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.formats.format import NF4_LEVELS
from tilewright.runtime import op
from tilewright.targets import assembling_target

from quantized import in_turns, to_device, to_host, uneven
from support import TORCH_GPU, bf16, capturing, f16, f32, f64, laid_out, normal, on

TYPES = {"f32": f32, "f16": f16, "bf16": bf16, "e4m3": ml_dtypes.float8_e4m3fn, "e8m0": ml_dtypes.float8_e8m0fnu}
LEVELS = {  # by code
    "i4": np.array([*range(8), *range(-8, 0)], f64),
    "u4": np.arange(16.0),
    "u8": np.arange(256.0),
    "nf4": np.array(NF4_LEVELS),
    "e2m1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(f64),
}
FORMATS = {
    "int4": ("i4", 128, "bf16"),
    "uint4": ("u4", 128, "f16"),
    "nf4": ("nf4", 64, "f32"),
    "mxfp4": ("e2m1", 32, "e8m0"),
    "nvfp4": ("e2m1", 16, "e4m3"),
    "uint8": ("u8", 48, "bf16"),
}


def quantize(x, name, **options):
    dtype, side, scale_dtype = FORMATS[name]
    return tw.quantize(x, dtype, **{"block": (1, side), "scale_dtype": scale_dtype} | options)


def parts(q):
    """On the host: a code to a byte, and the scales that apply and the zero points in f64."""
    codes = to_host(q.data, np.uint8)
    if q.dtype != "u8":
        codes = np.stack([codes & 15, codes >> 4], q.packed_axis).reshape(q.shape)
    scale = to_host(q.scale, TYPES[q.format.scale_dtype.name]).astype(f64)
    scale *= 1 if q.tensor_scale is None else float(q.tensor_scale)
    return codes, scale, np.zeros_like(scale) if q.zero is None else to_host(q.zero, np.uint8).astype(f64)


def least_errors(blocks, levels, scale, zero):
    """Of each block, with the nearest codes."""
    levels, places = np.unique(levels), blocks / scale + zero
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, places)]
    return (((nearest - places) * scale) ** 2).sum(-1)


def searched(blocks, name, tensor_scale):
    """The least error of each block, over 80 scales of either sign and each likely zero point."""
    dtype, _, scale_dtype = FORMATS[name]
    levels, is_unsigned = LEVELS[dtype], dtype[0] == "u"
    low, high = np.minimum(blocks.min(-1, keepdims=True), 0), np.maximum(blocks.max(-1, keepdims=True), 0)
    usual = (high - low if is_unsigned else np.maximum(high, -low)) / abs(levels).max()
    spread = {"u8": 0.02, "e2m1": 1.2}.get(dtype, 0.5)
    scales = usual * 2 ** np.linspace(-spread, spread, 80)[:, None, None] / tensor_scale
    scales = np.minimum(scales, float(ml_dtypes.finfo(TYPES[scale_dtype]).max)).astype(TYPES[scale_dtype])
    scales = scales.astype(f64) * tensor_scale
    if is_unsigned:
        tries = [(scales, np.clip(np.rint(-low / scales) + step, 0, levels.max())) for step in range(-3, 4)]
    else:
        tries = [(scales, 0), (-scales, 0)]
    return np.min([least_errors(blocks, levels, *each) for each in tries], (0, 1))


def errors(q, x, name):
    """Of each block of a matrix, whose codes must be the nearest under its scale."""
    (codes, scale, zero), side, levels = parts(q), q.block[1], LEVELS[FORMATS[name][0]]
    blocks, scale, zero = x.astype(f64).reshape(-1, side), scale.reshape(-1, 1), zero.reshape(-1, 1)
    found = (((levels[codes.reshape(-1, side)] - zero) * scale - blocks) ** 2).sum(-1)
    np.testing.assert_allclose(found, least_errors(blocks, levels, scale, zero), rtol=1e-4)
    return found


@pytest.mark.parametrize("name", FORMATS)
def test_the_error_is_close_to_the_least_that_the_format_allows(name):
    x = (normal((16, 384), f64) * 2 ** np.linspace(-6, -3, 16)[:, None]).astype(bf16)
    q = quantize(x, name)
    found, usual = errors(q, x, name), errors(quantize(x, name, search=False), x, name)
    least = searched(x.astype(f64).reshape(-1, q.block[1]), name, float(q.tensor_scale or 1))
    assert (found <= usual * 1.0001).all()
    assert np.mean(found / least) < 1.02 < np.mean(usual / least)
    assert np.linalg.norm(q.dequantize("f64") - x) ** 2 == pytest.approx(found.sum(), rel=1e-4)


def assert_same(q, wanted):
    for part, other in zip(parts(q), parts(wanted), strict=True):
        np.testing.assert_array_equal(part, other, strict=True)


@in_turns("name", FORMATS, hosts=("sim:sm_90", "sim:gfx942", "cpu:sse2"))
def test_every_device_gives_the_same_bits(backend, name):
    x = uneven((2, 300 if backend.is_gpu else 5, 384), bf16)
    assert_same(quantize(to_device(backend, x), name, target=backend.target), quantize(x, name))


@pytest.mark.parametrize("chip", ["sm_90", "sm_80"])
def test_nvidias_assembler_is_left_no_multiplication_to_fuse(chip, monkeypatch):
    """It fuses those that name no rounding, which no simulator would show."""
    target, schedules = assembling_target(chip), []
    prepare = lambda schedule, *_: schedules.append(schedule) or (lambda values, stream: None)  # noqa: E731
    fake = SimpleNamespace(chip=target.chip, prepare=prepare, read_back=lambda *_: None)
    monkeypatch.setattr(op, "find_target", lambda *_: fake)
    quantize(np.zeros((3, 128), bf16), "uint4", target=f"sim:{chip}")
    code = target.assembly(schedules[0].launches[-2].kernel)
    assert "mul.rn.f32" in code
    assert not any(each in code for each in ("fma.", "mul.f32", "div.full", "approx"))


@in_turns("name", ["uint4", "mxfp4"])
def test_a_short_last_block_is_as_if_zeros_followed(backend, name):
    x = uneven((5, 256), f32)
    x[:, 234:] = 0
    whole, short = quantize(x, name), quantize(to_device(backend, x[:, :234]), name, target=backend.target)
    for part, wanted in zip(parts(short), parts(whole), strict=True):
        np.testing.assert_array_equal(part, wanted[:, : part.shape[1]])


def test_a_weight_may_be_column_major_or_transposed_and_have_a_scale_for_each_row():
    x = uneven((6, 256), f32)
    wanted = quantize(x, "uint4", block=(1, 256))
    assert_same(quantize(laid_out(x, "T"), "uint4", block=(1, -1)), wanted)
    for transposed in (x.T, x.T.copy()):
        assert_same(quantize(transposed, "uint4", block=(256, 1)).T, wanted)


def test_signed_codes_use_minus_eight_for_the_extreme_of_either_sign():
    x = np.resize(np.arange(-8, 8), (2, 128)).astype(bf16) * np.array([[0.5], [-0.25]], bf16)
    q = quantize(x, "int4")
    assert q.scale.astype(f32).tolist() == [[0.5], [-0.25]]
    assert np.array_equal(q.dequantize("bf16"), x)


@pytest.mark.parametrize("name", ["int4", "nf4", "mxfp4"])
def test_the_search_does_not_depend_on_a_blocks_magnitude(name):
    powers = 2.0 ** np.array([[0], [-110], [120]])
    codes, scale, _ = parts(quantize((normal((1, 384), bf16) * powers).astype(bf16), name))
    assert (codes == codes[0]).all()
    assert (scale == scale[0] * powers).all()


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros_and_a_weight_may_be_empty(name):
    assert not quantize(np.zeros((16, 384), bf16), name).dequantize().any()
    assert quantize(np.zeros((0, 384), bf16), name).shape == (0, 384)


@in_turns("name, bad", [("int4", np.nan), ("mxfp4", np.inf), ("nvfp4", -np.inf)])
def test_a_weight_that_is_not_finite_is_refused(backend, name, bad):
    x = uneven((16, 384), bf16)
    x[-1, -1] = bad
    with pytest.raises(ValueError, match="x holds NaN or Inf"):
        quantize(to_device(backend, x), name, target=backend.target)


def test_without_a_search_only_its_block_is_lost():
    x = uneven((16, 384), bf16)
    x[3, 130] = np.inf
    assert np.argwhere(np.isnan(quantize(x, "uint4", search=False).scale)).tolist() == [[3, 1]]


@on(TORCH_GPU)
def test_a_search_may_be_captured_and_then_gives_a_nan_scale(backend):
    host, graph = uneven((16, 384), f32), torch.cuda.CUDAGraph()
    x = torch.from_numpy(host).cuda()
    with capturing(graph):
        q = quantize(x, "nf4")
    graph.replay()
    assert_same(q, quantize(host, "nf4"))
    x[3, 130] = torch.nan
    graph.replay()
    assert q.scale.isnan().nonzero().tolist() == [[3, 2]]


@pytest.mark.parametrize("scale_dtype", ["bf16", "f16"])
def test_bytes_are_chosen_under_their_scale_as_it_is_stored(scale_dtype):
    x = uneven((9, 128), f32)
    q = tw.quantize(x, "i8", block=(1, -1), scale_dtype=scale_dtype)
    assert np.array_equal(q.scale, (abs(x).max(1, keepdims=True) / 127).astype(TYPES[scale_dtype]))
    assert np.array_equal(q.data, np.clip(np.rint(x / q.scale.astype(f32)), -127, 127))


X = np.ones((4, 64), f32)


@pytest.mark.parametrize(
    ("x", "dtype", "options", "error", "message"),
    [
        (X, "i4", {}, ValueError, "block=None does not fit i4"),
        (X, "nf4", {"block": (1, 24)}, ValueError, "multiple of 16"),
        (X, "u8", {"block": (2, 32)}, ValueError, r"takes \(1, n\)"),
        (X, "e2m1", {"block": (16, 16), "scale_dtype": "e4m3"}, ValueError, "does not fit"),
        (X[:, :63], "u4", {"block": (1, 16)}, ValueError, "two to a byte"),
        (X, "i4", {"block": (1, 32), "scale_dtype": "e8m0"}, TypeError, "no e8m0 scales"),
        (X, "i8", {"block": (1, 32), "scale_dtype": "e4m3"}, TypeError, "for codes of four bits"),
        (X * 1e6, "i4", {"block": (1, 32), "scale_dtype": "f16"}, ValueError, "x reaches 1e.06, and i4 codes"),
    ],
)
def test_what_does_not_fit_is_named(x, dtype, options, error, message):
    with pytest.raises(error, match=message):
        tw.quantize(x, dtype, **options)
