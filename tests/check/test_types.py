"""Integers, complex numbers, floats of a byte, and quantised factors."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.arrays.dtypes import BYTE_TYPES, FACTOR_TYPES, RESULT_TYPES, e2m1, e4m3, e5m2, e8m0, i8
from tilewright.check import verify
from tilewright.check.spaces import NumPySpace
from tilewright.formats.array import QuantizedArray
from tilewright.formats.format import scale_shape


def drawn(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "i":
        return rng.integers(-128, 128, shape).astype(dtype)
    real = rng.standard_normal(shape)
    return (real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def factors(m, n, k, dtype, other=None):
    return drawn((m, k), dtype, 1), drawn((k, n), other or dtype, 2)


def wide(array):
    return array.astype(complex if array.dtype.kind == "c" else float)


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request):
    """To where the check runs: NumPy, or torch on a device."""

    def as_tensor(array):
        if not hasattr(torch, array.dtype.name):
            pytest.skip(f"torch has no {array.dtype}")
        memory = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).to(request.param)
        return memory.view(getattr(torch, array.dtype.name)).reshape(array.shape)

    return np.asarray if request.param == "numpy" else as_tensor


@pytest.mark.parametrize("dtype", FACTOR_TYPES, ids=str)
def test_any_pair_of_types_passes_and_fails_without_one_k(dtype, put, request):
    """On the host, NumPy and torch take turns at a type's partners."""
    turn = {"numpy": slice(0, None, 2), "cpu": slice(1, None, 2)}.get(request.node.callspec.params["put"], slice(None))
    partners = [each for each in FACTOR_TYPES if each is not dtype and hasattr(torch, each.long_name)]
    for other in (dtype, *(partners[turn] if hasattr(torch, dtype.long_name) else partners)):
        a, b = factors(8, 8, 300 if other is dtype else 30, dtype.numpy, other.numpy)
        assert verify(put(a), put(b), put(wide(a) @ wide(b))), other
        assert not verify(put(a), put(b), put(wide(a)[:, 1:] @ wide(b)[1:])), other


@pytest.mark.parametrize("out", RESULT_TYPES, ids=str)
def test_our_own_results_of_every_type_pass(out):
    a, b = factors(9, 7, 300, np.int8)
    options = {"alpha": 3 if out.name == "i32" else 1e-3, "bias": drawn((7,), np.int8), "out_dtype": out.name}
    assert verify(a, b, tw.matmul(a, b, **options), **options)


def test_an_i32_result_is_exact_and_wraps(put):
    a, b = factors(3, 4, 140_000, np.int8)
    a[0], b[:, 0] = -128, -128
    c, total = drawn((3, 4), np.int32) << 24, (wide(a) @ wide(b)).astype(np.int64).astype(np.int32)
    assert total[0, 0] < 0
    options = {"alpha": 2**31 - 5, "beta": -77, "c": put(c), "bias": 3, "activation": "relu"}
    for result, given in ((total, {}), (np.maximum(total * (2**31 - 5) - 77 * c + 3, 0), options)):
        assert verify(put(a), put(b), put(result), **given)
        result[2, 1] += 1
        verdict = verify(put(a), put(b), put(result), **given)
        assert (verdict.wrong, verdict.worst.index, verdict.worst.allowed) == (1, (2, 1), 0)
    with pytest.raises(TypeError, match="alpha is no int32"):
        verify(a, b, total, alpha=0.5)


def test_integer_sums_are_rounded_only_by_the_epilogue():
    a, b = (abs(each // 2) for each in factors(8, 8, 65_536, np.int8))
    total = wide(a) @ wide(b)
    assert verify(a, b, total.astype(np.float32))
    assert not verify(a, b, (total * (1 + 1e-6)).astype(np.float32))
    assert not verify(a, b, wide(total.astype(np.float32)))


@pytest.mark.parametrize("out", BYTE_TYPES, ids=str)
def test_a_result_of_one_byte_saturates_and_no_other_code_passes(out):
    codes = np.arange(256, dtype=np.uint8).view(out.numpy)
    limits = (np.iinfo if out.is_integer else ml_dtypes.finfo)(out.numpy)
    for total in (1.3, -0.3, 1e6, -np.inf, np.nan):
        clipped = np.clip(np.float32(total), float(limits.min), float(limits.max))
        with np.errstate(invalid="ignore"):
            right = np.rint(np.nan_to_num(clipped)) if out.is_integer else wide(clipped.astype(out.numpy))
            values, first = np.unique(wide(codes), return_index=True)
        a, b = np.full((len(values), 1), total, np.float32), np.ones(1, np.float32)
        assert verify(a, b, codes[first]).wrong == len(values) - 1
        assert verify(a[0], b, np.array(right).astype(out.numpy))


@pytest.mark.parametrize("k", [1, 300, 20_000])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_sums_pass_together_or_apart(dtype, k):
    def in_sequence(x, y):
        return np.add.accumulate(x.T[:, :, None] * y[:, None, :])[-1]

    for a, b in (factors(3, 4, k, dtype), (np.full((3, k), 0.7 + 0.7j, dtype), np.full((k, 4), 0.3 + 0.3j, dtype))):
        real = in_sequence(a.real, b.real) - in_sequence(a.imag, b.imag)
        apart = real + 1j * (in_sequence(a.real, b.imag) + in_sequence(a.imag, b.real))
        assert verify(a, b, in_sequence(a, b), math="ieee")
        assert verify(a, b, apart, math="ieee")
        assert not verify(a, b, apart.conj())


def test_complex_scales_and_addends_count(put):
    (a, b), c = factors(5, 7, 6, np.complex64, np.float32), drawn((5, 7), np.complex64)
    result, options = (2 - 1j) * (a @ b) + 0.5j * c + 1j, {"alpha": 2 - 1j, "beta": 0.5j, "c": put(c), "bias": 1j}
    assert verify(put(a), put(b), put(result), **options)
    for name in ("alpha", "beta", "bias"):
        assert not verify(put(a), put(b), put(result), **options | {name: options[name].conjugate()})
    result[1, 2] = complex(result[1, 2].real, np.nan)
    assert "[1, 2]: got" in str(verify(put(a), put(b), put(result), **options))


def test_a_complex_inf_must_not_come_out_finite():
    a, b = np.complex64([np.inf, 1]), np.complex64([1, 1])
    for value, is_right in ((complex(np.inf, np.nan), True), (np.inf, True), (1, False)):
        assert bool(verify(a, b, np.array(value, np.complex64))) == is_right


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_lazy_conjugates_are_read_as_their_values(dtype, on_host):
    a, b = map(torch.from_numpy, factors(5, 5, 300, dtype))
    result = a.conj() @ b + a[:, :5].conj()
    given = result.numpy() if on_host else result.conj().resolve_conj().conj()
    assert verify(a.conj(), b, given, c=a[:, :5].conj())
    assert not verify(a, b, given, c=a[:, :5].conj())


def test_a_math_mode_shortens_both_parts():
    a, b = factors(16, 16, 16, np.complex64)
    x, y = ((each.view(np.uint32) & 0xFFFFE000).view(np.complex64) for each in (a, b))
    assert verify(a, b, x @ y, math="tf32")
    assert not verify(a, b, x @ y)


def on_fp8_units(a, b, promoted_every, group, cut):
    """Each group of terms and the sum so far are cut 13 bits below the largest of them, and so is their total."""

    def shortened(values):
        grid = np.ldexp(1.0, np.frexp(abs(values).max(0))[1] - 14)
        return cut(values / grid) * grid

    terms, total = wide(a).T[:, :, None] * wide(b)[:, None, :], np.float32(0)
    for run in terms.reshape(-1, promoted_every // group, group, *terms.shape[1:]):
        partial = np.zeros_like(terms[:1])
        for each in run:
            partial = shortened(shortened(np.concatenate([partial, each])).sum(0, keepdims=True))
        total = total + partial[0].astype(np.float32)
    return total


@pytest.mark.parametrize(("group", "cut"), [(32, np.trunc), (16, np.trunc), (32, np.floor)])
@pytest.mark.parametrize("data", [np.asarray, abs], ids=["centred", "positive"])
@pytest.mark.parametrize("k", [32, 128, 4096])
def test_fp8_units_may_keep_few_bits_unless_ieee_is_asked_for(k, data, group, cut):
    a, b = map(data, factors(8, 8, k, e4m3.numpy))
    promoted, fast = (on_fp8_units(a, b, every, group, cut) for every in (min(k, 128), k))
    assert verify(a, b, promoted)
    assert verify(a, b, fast, math="fast")
    if k == 128:
        assert not verify(a, b, promoted, math="ieee")
    if k == 4096 and data is abs:
        assert not verify(a, b, fast)


@pytest.mark.parametrize(("math", "k"), [("fast", 256), ("default", 1024), ("ieee", 16_384)])
def test_one_dropped_k_of_fp8_fails(math, k):
    a, b = factors(32, 32, k, e4m3.numpy, e5m2.numpy)
    assert not verify(a, b, (wide(a)[:, 1:] @ wide(b)[1:]).astype(ml_dtypes.bfloat16), math=math)


@pytest.mark.gpu
@pytest.mark.parametrize("math", ["default", "fast"])
@pytest.mark.parametrize("data", [np.asarray, abs], ids=["centred", "positive"])
@pytest.mark.parametrize("k", [16, 128, 1024, 16_384])
def test_cublas_passes_on_fp8(k, data, math):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8 matrix units")
    a, w = (torch.from_numpy(data(drawn((n, k), np.float32))).cuda().to(torch.float8_e4m3fn) for n in (256, 512))
    one = torch.ones((), device="cuda")
    result = torch._scaled_mm(a, w.T, one, one, out_dtype=torch.float32, use_fast_accum=math == "fast")
    assert verify(a, w.T, result, math=math)


def quantised(shape, dtype, block, put=np.asarray, packed_axis=None):
    """A factor and its values. Packed ones are uint8, with the codes of e8m0 as their scales."""
    data = drawn(shape, dtype.numpy)
    scale = np.asarray(2.0 ** np.random.default_rng(3).uniform(-2, 2, scale_shape(shape, block)), np.float32)
    scale = scale.astype(e8m0.numpy) if packed_axis else scale
    spread = wide(scale)
    for axis, side in zip((-2, -1), block or (), strict=False):
        spread = spread.take(np.arange(shape[axis]) // (side if side > 0 else shape[axis]), axis)
    values = wide(data) * spread
    if packed_axis:
        codes = data.view(np.uint8).swapaxes(packed_axis, -1)
        data, scale = (codes[..., ::2] | codes[..., 1::2] << 4).swapaxes(packed_axis, -1), scale.view(np.uint8)
    return QuantizedArray(put(data), put(scale), block, packed_axis=packed_axis or -1), values


@pytest.mark.parametrize("block", [None, (1, -1), (-1, 1), (1, 32), (4, 128)], ids=str)
@pytest.mark.parametrize(("dtype", "packed_axis"), [(i8, None), (e4m3, None), (e2m1, -1), (e2m1, -2)])
def test_quantised_factors_stand_for_their_values(dtype, packed_axis, block, put, monkeypatch):
    monkeypatch.setattr(NumPySpace, "block_elements", 1000)
    (a, x), (w, y) = (quantised(shape, dtype, block, put, packed_axis) for shape in ((2, 10, 300), (6, 300)))
    result = (x @ y.T).astype(np.float32)
    assert verify(a, w.T, put(result))
    assert verify(put(x[0, 0]), w.T, put(x[0, 0] @ y.T))
    result[1, 9, 4] += 0.001 * (abs(x) @ abs(y).T).max()
    verdict = verify(a, w.T, put(result), math="ieee")
    assert (verdict.wrong, verdict.worst.index) == (1, (1, 9, 4))


def test_a_packed_vector_is_read_along_k():
    (b, values), a = quantised((300,), e2m1, None, packed_axis=-1), drawn((5, 300), np.float32)
    assert verify(a, b, (a @ values).astype(np.float32))


def test_our_own_product_with_a_quantised_weight_passes():
    a, (w, _) = drawn((5, 300), ml_dtypes.bfloat16), quantised((20, 300), e4m3, (1, 32))
    assert verify(a, w.T, tw.matmul(a, w.T, out_dtype="f32"))


def test_a_quantised_factor_is_never_widened_whole(monkeypatch):
    monkeypatch.setattr(NumPySpace, "block_elements", 1 << 14)
    a, (w, values) = drawn((2, 2048), np.float32), quantised((512, 2048), e2m1, (1, 32), packed_axis=-1)
    result = a @ values.T
    tracemalloc.start()
    try:
        assert verify(a, w.T, result)
        assert tracemalloc.get_traced_memory()[1] < 20 * 8 * NumPySpace.block_elements
    finally:
        tracemalloc.stop()
