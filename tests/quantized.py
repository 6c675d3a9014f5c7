"""Quantisation as NumPy and ml_dtypes do it, and quantised arrays on their way to and from a device."""

from itertools import cycle

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

from support import CUPY_GPU, GPU_LIBRARIES, TORCH_GPU, bf16, f16, f32, f64, normal, on

CODES = {
    "i8": np.int8,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
SCALES = {"f32": f32, "e8m0": ml_dtypes.float8_e8m0fnu}
EACH_DEVICE = on("cpu", "sim:sm_80", TORCH_GPU, CUPY_GPU)


def in_turns(names, cases, hosts=("cpu", "sim:sm_80")):
    """Parametrises `backend` too. A GPU runs every case, and the hosts take turns at them, to spare compiles."""
    rows = [
        pytest.param(backend, *(case if "," in names else [case]), marks=[pytest.mark.gpu] * (backend != host))
        for case, host in zip(cases, cycle(hosts))
        for backend in (host, *GPU_LIBRARIES)
    ]
    return pytest.mark.parametrize(f"backend, {names}", rows, indirect=["backend"])


def uneven(shape, dtype, seed=0):
    """Normal data with rows and columns of many sizes, so that no two blocks have one scale."""
    rng = np.random.default_rng([seed, *shape])
    rows, columns = (2 ** rng.uniform(-3, 3, size) for size in ((*shape[:-1], 1), shape[-1]))
    return (normal(shape, f64, seed) * rows * columns).astype(dtype)


def block_maxima(x, block):
    if block is None:
        return np.max(abs(x), initial=0)
    for axis, side in zip((-2, -1), block, strict=True):
        if side == -1:
            x = np.max(abs(x), axis, keepdims=True, initial=0)
        else:
            x = np.maximum.reduceat(abs(x), np.arange(0, x.shape[axis], side), axis)
    return x


def spread(scale, block, shape):
    """The scale of each value."""
    for axis, side in zip((-2, -1), block or (-1, -1), strict=True):
        scale = scale if side == -1 else np.take(scale, np.arange(shape[axis]) // side, axis)
    return np.broadcast_to(scale, shape)


def nearest(values, dtype):
    """Rounded once. ml_dtypes goes through f32, and so would round an f64 twice."""
    if dtype is np.int8:
        return np.rint(values).astype(dtype)
    limits = ml_dtypes.finfo(dtype)
    place = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant)
    return (np.rint(values / place) * place).astype(dtype)


def reference(x, dtype, block=None, scale_dtype="f32"):
    """The codes, one to a byte, and the scales."""
    wide, dtype = f64 if x.dtype == f64 else f32, CODES[dtype]
    largest = 127.0 if dtype is np.int8 else float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        x = x.astype(wide)
        maxima = block_maxima(x, block)
        if scale_dtype == "e8m0":
            scale = 2.0 ** np.clip(np.where(maxima == 0, -127, np.frexp(maxima)[1] - np.frexp(largest)[1]), -127, 127)
        else:
            scale = np.maximum((maxima / wide(largest)).astype(f32), np.finfo(f32).smallest_normal)
        scale = np.where(np.isfinite(maxima) & np.isfinite(scale), scale, np.nan).astype(f32)
        quotients = np.clip(x / spread(scale, block, x.shape), -largest, largest)
        return nearest(quotients.astype(f64), dtype), scale.astype(SCALES[scale_dtype])


def to_device(backend, array):
    """With its strides and alignment. Quantised parts travel as bytes where the library lacks their type."""
    if not backend.is_gpu:
        return array
    if isinstance(array, np.ndarray):
        return backend._put(array, {})

    def put(part):
        is_held = part.dtype in (np.int8, f16, bf16, f32) or (backend.name == "torch" and "float8" in part.dtype.name)
        return backend._put(part if is_held else part.view(np.uint8), {})

    if backend.name == "cupy" and array.scale.dtype == CODES["e4m3"]:
        pytest.skip("CuPy has no fp8, and bytes would stand for e8m0 scales")
    return tw.Quantized(
        put(array.data), put(array.scale), array.block, dtype=array.dtype, packed_axis=array.packed_axis
    )


def packed(codes, axis):
    """fp4 two to a byte, the first in the low bits."""
    nibbles = codes.view(np.uint8).swapaxes(-1, axis)
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).swapaxes(-1, axis).copy()


def scale_shape(shape, block):
    return np.shape(block_maxima(np.zeros(shape, np.int8), block))


def to_host(array, dtype):
    """Any library's array as a NumPy one of `dtype`, which is as wide as the array's own type."""
    if type(array).__module__.startswith("torch"):
        import torch

        array = array.view(getattr(torch, f"int{8 * array.itemsize}")).cpu().numpy()
    elif type(array).__module__.startswith("cupy"):
        array = array.view(f"i{array.itemsize}").get()
    return np.asarray(array).view(dtype)


def parts_of(q):
    """The codes, one to a byte, and the scales."""
    scale = to_host(q.scale, SCALES[q.format.scale_dtype.name])
    if q.dtype != "e2m1x2":
        return to_host(q.data, CODES[q.dtype]), scale
    pairs = to_host(q.data, np.uint8)
    return np.stack([pairs & 15, pairs >> 4], q.packed_axis).reshape(q.shape).view(CODES["e2m1"]), scale


def values_of(q, dtype=f64):
    codes, scale = parts_of(q)
    return codes.astype(dtype) * spread(scale.astype(dtype), q.block, q.shape)


def assert_quantized(q, x, dtype, block=None, scale_dtype="f32"):
    """Bit for bit, but for the codes under a NaN scale."""
    (codes, scale), (wanted_codes, wanted_scale) = parts_of(q), reference(x, dtype, block, scale_dtype)
    assert (q.shape, q.block) == (x.shape, block)
    assert q.dtype == ("e2m1x2" if dtype == "e2m1" and x.shape[-1] % 2 == 0 else dtype)
    np.testing.assert_array_equal(scale.astype(f32), wanted_scale.astype(f32), strict=True)
    counts = ~np.isnan(spread(wanted_scale.astype(f32), block, x.shape))
    np.testing.assert_array_equal(codes.view(np.uint8)[counts], wanted_codes.view(np.uint8)[counts])


def round_trip(backend, x, dtype, block=None, scale_dtype="f32", out=f32):
    """Quantise by the largest magnitudes and dequantise on a backend, and check both."""
    options = {"block": block, "scale_dtype": scale_dtype, "target": backend.target}
    q = tw.quantize(to_device(backend, x), dtype, search=dtype != "e2m1", **options)
    assert_quantized(q, x, dtype, block, scale_dtype)
    if out is not None:
        values = to_host(q.dequantize(out, target=backend.target), out)
        with np.errstate(all="ignore"):
            wanted = values_of(q, f64 if out is f64 else f32).astype(out)
        np.testing.assert_array_equal(values.astype(f64), wanted.astype(f64), strict=True)
    return q
