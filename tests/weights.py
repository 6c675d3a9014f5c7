"""Quantised weights of every scheme, with their values by the makers' own tables. Nothing here runs our kernels."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.formats.array import parts_of

from quantized import packed, scale_shape, spread, to_host
from support import bf16, e4m3, f16, f32, f64, i8

e8m0, u8 = ml_dtypes.float8_e8m0fnu, np.uint8

# As bitsandbytes has them
NF4 = [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
NF4 += [-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725]
NF4 += [0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0]
_NIBBLES, _BYTES = np.arange(16, dtype=u8), np.arange(256, dtype=u8)
MEANINGS = {
    "i4": _NIBBLES.view(ml_dtypes.int4).astype(f64),
    "u4": _NIBBLES.view(ml_dtypes.uint4).astype(f64),
    "nf4": np.array(NF4),
    "e2m1x2": _NIBBLES.view(ml_dtypes.float4_e2m1fn).astype(f64),
    "i8": _BYTES.view(i8).astype(f64),
    "u8": _BYTES.astype(f64),
    "e4m3": _BYTES.view(e4m3).astype(f64),
}


class WeightScheme(NamedTuple):
    dtype: str
    block: tuple[int, int] | None
    scale: type
    zero: type | None = None
    tensor_scale: float | None = None


SCHEMES = {
    "int4": WeightScheme("i4", (1, 128), bf16),
    "uint4": WeightScheme("u4", (1, 128), f16, u8),
    "nf4": WeightScheme("nf4", (1, 64), f32),
    "mxfp4": WeightScheme("e2m1x2", (1, 32), e8m0),
    "nvfp4": WeightScheme("e2m1x2", (1, 16), e4m3, None, 0.37),
    "int8": WeightScheme("i8", (1, -1), f32),
    "fp8": WeightScheme("e4m3", (128, 128), f32),
    "uint8": WeightScheme("u8", (1, 128), bf16, u8),
}
UNUSUAL = {
    "uint4_by_16": WeightScheme("u4", (1, 16), f16, u8),
    "int4_by_48": WeightScheme("i4", (1, 48), bf16),
    "float_zeros": WeightScheme("u4", (1, 64), f32, f32),
    "int4_by_rows": WeightScheme("i4", (1, -1), f32, i8),
    "one_scale": WeightScheme("i4", None, f32, None, 3.0),
}


def assembled(scheme, codes, scale, zero=None, packed_axis=-1):
    """From codes that are one to a byte: the weight, and its values."""
    dtype, block, _, _, tensor_scale = scheme
    zeros = 0 if zero is None else spread(zero.astype(f64), block, codes.shape)
    values = (MEANINGS[dtype][codes] - zeros) * spread(scale.astype(f64), block, codes.shape)
    data = packed(codes, packed_axis) if len(MEANINGS[dtype]) == 16 else codes
    q = tw.Quantized(data, scale, block, dtype=dtype, packed_axis=packed_axis, zero=zero, tensor_scale=tensor_scale)
    return q, values * float(f32(tensor_scale or 1))


def weight(name, shape, seed=0, packed_axis=-1):
    """At random, with values of about 1."""
    scheme, rng = (SCHEMES | UNUSUAL)[name], np.random.default_rng([seed, *shape])
    meanings, blocks = MEANINGS[scheme.dtype], scale_shape(shape, scheme.block)
    codes = rng.choice(np.flatnonzero(abs(meanings) < 256), shape).astype(u8)
    scale = np.asarray(2 ** rng.uniform(0, 2, blocks) / abs(meanings[codes]).max(initial=1), f32).astype(scheme.scale)
    zero = scheme.zero and np.asarray(rng.uniform(meanings.min(), meanings.max(), blocks)).astype(scheme.zero)
    return assembled(scheme, codes, scale, zero, packed_axis)


def put(backend, array):
    """On the backend's device, with its strides. CuPy gets fp8 as bytes."""
    if not backend.is_gpu:
        return array
    if isinstance(array, tw.Quantized):
        return array.unchecked(format=array.format, **{name: put(backend, x) for name, x in parts_of(array).items()})
    return backend._put(array.view(u8) if backend.name == "cupy" and "float8" in array.dtype.name else array, {})


def prepacked(backend, q, **options):
    return tw.prepack(put(backend, q), target=backend.target, **options)


def assert_same_bits(got, wanted):
    assert (got.format, got.shape, [*parts_of(got)]) == (wanted.format, wanted.shape, [*parts_of(wanted)])
    for mine, theirs in zip(parts_of(got).values(), parts_of(wanted).values(), strict=True):
        bits = f"u{theirs.itemsize}"
        np.testing.assert_array_equal(to_host(mine, bits), to_host(theirs, bits), strict=True)


def assert_values(q, values, target=None):
    np.testing.assert_allclose(to_host(q.dequantize(target=target), f32), values, rtol=2e-7, atol=0)


def allowance(x, values):
    """For x @ values.T in f32: a rounding of each weight to x's type, whose errors mostly cancel, and f32 sums."""
    ulp, x = float(ml_dtypes.finfo(x.dtype).eps), x.astype(f64)
    return 2 * ulp * np.sqrt(x**2 @ values.mT**2) + 2.0**-20 * (abs(x) @ abs(values).mT)


def assert_close(result, expected, allowed):
    error = abs(to_host(result, f32) - expected)
    assert error.shape == expected.shape
    assert (error <= allowed).all(), f"{(~(error <= allowed)).sum()} of {error.size} are wrong"


def assert_weighted(result, x, values):
    assert_close(result, x.astype(f64) @ values.mT, allowance(x, values))
