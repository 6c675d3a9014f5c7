"""Quantised weights whose products with small integers are exact in f32, in whatever order they are summed."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.formats.format import NF4_LEVELS

from quantized import CODES, SCALES, scale_shape, spread
from support import bf16, e4m3, f16, f32, f64, small_integers


class Scheme(NamedTuple):
    dtype: str
    block: tuple[int, int]
    scale: Any
    activations: Any
    zero: Any = None
    tensor_scale: float | None = None


SCHEMES = {
    "int4": Scheme("i4", (1, 128), bf16, bf16),
    "uint4": Scheme("u4", (1, 128), f16, f16, np.uint8),
    "nf4": Scheme("nf4", (1, 64), f32, bf16),
    "mxfp4": Scheme("e2m1x2", (1, 32), SCALES["e8m0"], bf16),
    "nvfp4": Scheme("e2m1x2", (1, 16), e4m3, f16, tensor_scale=0.25),
    "int8": Scheme("i8", (1, -1), f32, bf16),
    "fp8": Scheme("e4m3", (128, 128), f32, bf16),
    "uint8": Scheme("u8", (1, 64), bf16, bf16, np.uint8),
    "int4 by 32": Scheme("i4", (1, 32), f16, bf16),
}
_TABLES = {
    "i4": (np.arange(16) ^ 8) - 8,
    "u4": np.arange(16),
    "nf4": np.array(NF4_LEVELS).astype(bf16),
    "e2m1x2": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn),
}


def exact_weight(name, shape, seed=0):
    """A weight [..., N, K], and its values."""
    scheme, draw = SCHEMES[name], np.random.default_rng([seed, *shape])
    if scheme.dtype in _TABLES:
        codes = draw.integers(0, 16, shape, np.uint8)
        data, values = codes[..., ::2] | codes[..., 1::2] << 4, _TABLES[scheme.dtype].astype(f64)[codes]
    else:
        low, high = {"i8": (-128, 128), "u8": (0, 256), "e4m3": (-16, 17)}[scheme.dtype]
        data = draw.integers(low, high, shape).astype(CODES.get(scheme.dtype, np.uint8))
        values = data.astype(f64)
    blocks = scale_shape(shape, scheme.block)
    scale = 2.0 ** draw.integers(-1, 2, blocks)
    zero = scheme.zero and draw.integers(0, 16 if scheme.dtype in _TABLES else 256, blocks).astype(scheme.zero)
    values -= 0 if zero is None else spread(zero, scheme.block, shape)
    values *= spread(scale, scheme.block, shape) * (scheme.tensor_scale or 1)
    parts = {"dtype": scheme.dtype, "zero": zero, "tensor_scale": scheme.tensor_scale}
    return tw.Quantized(data, scale.astype(scheme.scale), scheme.block, **parts), values


def placed(backend, x, q, *, prepacked=True):
    """Activations and a weight, where a backend wants them."""
    if backend.is_gpu:
        x, data, scale = (backend._put(each, {}) for each in (x, q.data, q.scale))
        zero, of_tensor = (each if each is None else backend._put(each, {}) for each in (q.zero, q.tensor_scale))
        q = tw.Quantized(data, scale, q.block, dtype=q.dtype, zero=zero, tensor_scale=of_tensor)
    return x, tw.prepack(q, target=backend.target) if prepacked else q


def exact_product(backend, name, m, n, k, batch=(), *, prepacked=True, **options):
    """The result, once it has been found exact."""
    x, (q, values) = small_integers((*batch, m, k), SCHEMES[name].activations), exact_weight(name, (*batch, n, k))
    expected = x.astype(f64) @ values.mT
    (x, q), out = placed(backend, x, q, prepacked=prepacked), np.full(expected.shape, np.nan, f32)
    out = backend._put(out, {}) if backend.is_gpu else out
    tw.matmul(x, q.T, out=out, target=backend.target, **options)
    out = backend._get(out) if backend.is_gpu else out
    np.testing.assert_array_equal(out, expected)
    return out
