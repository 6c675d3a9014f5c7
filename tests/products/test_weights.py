"""A quantised array as an array: making, prepacking, slicing, moving and copying one."""

import copy
import pickle

import numpy as np
import pytest
import torch
from weights import assert_same_bits, assert_values, assert_weighted, e8m0, prepacked, put, u8, weight

import tilewright as tw
from tilewright.formats.array import parts_of

from quantized import in_turns, to_host
from support import CUPY_GPU, TORCH_GPU, bf16, e4m3, f16, f32, f64, normal, on

LAYOUTS = [  # the scheme, the shape, the packed axis, and whether the data is column-major
    ("uint4_by_16", (2, 19, 80), -1, False),
    ("nvfp4", (6, 48), -2, True),
    ("fp8", (130, 200), -1, True),
    ("int4_by_rows", (6, 37), -2, False),
    ("one_scale", (3, 40), -1, False),
]


@in_turns("name, shape, axis, is_turned", LAYOUTS, hosts=("sim:sm_80", "sim:gfx942", "sim:sm_80", "cpu", "cpu"))
def test_unpacking_gives_back_every_bit(backend, name, shape, axis, is_turned):
    q, values = weight(name, shape, packed_axis=axis)
    q.data.flags.writeable = False
    q = q.unchecked(format=q.format, **parts_of(q) | {"data": q.data.mT.copy().mT if is_turned else q.data})
    p = prepacked(backend, q)
    assert (p.shape, p.T.shape, p.dtype, p.block, p.is_prepacked) == (shape, values.mT.shape, q.dtype, q.block, True)
    assert tw.prepack(p) is p is tw.prepack(p, target=backend.target)
    assert_same_bits(p.unpack(target=backend.target), q)
    assert_same_bits(p.T.unpack(target=backend.target), q.T)
    assert_values(p.T, values.mT, backend.target)


@pytest.mark.parametrize("name", ["uint4", "mxfp4"])
def test_a_gpus_layout_takes_hardly_more_than_the_codes_and_scales(name):
    q = weight(name, (65, 1152))[0]
    assert q.nbytes == sum(part.nbytes for part in parts_of(q).values())
    assert q.nbytes <= tw.prepack(q, target="sim:sm_80").nbytes <= 1.02 * q.nbytes


@pytest.mark.parametrize("target", [None, "cpu", "sim:sm_80"])
def test_indexing_takes_matrices_and_rows(target):
    (q, values), factors = weight("uint4_by_16", (2, 19, 80)), f32([2, 4])
    q = tw.Quantized(q.data, q.scale, q.block, dtype="u4", zero=q.zero[:1].copy(), tensor_scale=factors)
    q, values = q if target is None else tw.prepack(q, target=target), q.dequantize()
    for index in (1, np.s_[::-1], np.s_[-1, 3:], np.s_[..., 16:18, :], np.s_[:, 5:2]):
        assert q[index].shape == values[index].shape
        np.testing.assert_array_equal(q[index].dequantize(), values[index])
    assert_same_bits(q.T[1, :, 3:].T.unpack(), q.unpack()[1, 3:])


def test_an_array_that_is_not_prepacked_is_sliced_between_any_blocks():
    q, values = weight("fp8", (130, 200))
    assert_values(q[128:, 128:], values[128:, 128:])


@pytest.mark.parametrize(
    ("name", "axis", "index", "message"),
    [
        ("fp8", -1, np.s_[:100], "rows from 0 to 100 would cut a block of 128"),
        ("int4_by_rows", -2, np.s_[1:], "rows from 1 to 130 would cut a byte of two codes"),
        ("int4", -1, np.s_[:, 64:], "would cut a block of 128"),
        ("int4", -1, 0, "take slices without a step"),
        ("int4", -1, np.s_[::2], "take slices without a step"),
        ("int4", -1, [0, 1], "takes integers, slices and '...', not list"),
        ("int4", -1, np.s_[0, :, :], "too many"),
    ],
)
def test_an_index_that_would_cut_a_block_is_refused(name, axis, index, message):
    with pytest.raises(IndexError, match=message):
        weight(name, (130, 256), packed_axis=axis)[0][index]


def in_library(library, q):
    def converted(part):
        if library == "jax":
            return pytest.importorskip("jax").device_put(part, pytest.importorskip("jax").devices("cpu")[0])
        return torch.from_numpy(part) if library == "torch" else part

    if isinstance(q, np.ndarray):
        return converted(q)
    return tw.Quantized(converted(q.data), converted(q.scale), q.block, dtype=q.dtype, zero=converted(q.zero))


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_every_library_prepacks_multiplies_and_pickles(library):
    (q, values), x, order = weight("uint4", (5, 128)), normal((2, 128), f32), np.roll(np.arange(128), 1)
    own, p = in_library(library, x), tw.prepack(in_library(library, q), order=order)
    assert (p.ndim, p.device, p.to("cpu")) == (2, own.device, p)
    values = np.roll(values, -1, 1)
    for each in (p, copy.copy(p), copy.deepcopy(p), pickle.loads(pickle.dumps(p.T)).T):
        assert_weighted(y := own @ each.T, x, values)
        assert type(y) is type(own)
        assert_same_bits(each.unpack(), q)
    assert_weighted(np.asarray(p[1:] @ own.T).T.copy(), x, values[1:])
    assert_values(tw.prepack(p, target="sim:sm_80").T[:, 1:], values[1:].T)
    assert copy.deepcopy(p).data is not p.data


@on(TORCH_GPU, CUPY_GPU)
def test_a_prepacked_weight_is_laid_out_anew_on_its_new_device(backend):
    (q, values), x, order = weight("nvfp4", (40, 256)), normal((3, 256), f16), np.arange(256)[::-1].copy()
    home = prepacked(backend, q, order=order).to("cpu")
    back = home.to("cuda")
    assert (home.format.is_prepacked, back.format.is_prepacked, back.to("cuda:0")) == (False, True, back)
    assert_same_bits(home.unpack(), q)
    assert_weighted(tw.matmul(put(backend, x), back.T, out_dtype="f32"), x, values[:, ::-1])
    assert to_host(put(backend, x) @ back.T, f16).shape == (3, 40)


def test_parts_are_taken_in_the_forms_that_users_have_them():
    data, scale = np.full((2, 4, 16), 0x53, u8), np.ones((2, 4, 1), f16)
    q = tw.Quantized(data, scale, (1, -1), dtype="u4", zero=np.ones((2, 4), np.int64), tensor_scale=f64([1, 10]))
    assert (q.zero.dtype, q.tensor_scale.dtype) == (u8, f32)
    np.testing.assert_array_equal(q.dequantize()[:, 0, :2], [[2, 4], [20, 40]])
    assert tw.Quantized(data, np.ones((4, 2), e4m3), (1, 16), tensor_scale=torch.ones(1)).dtype == "e2m1x2"
    assert tw.Quantized(data, np.ones((4, 2), e8m0), (1, 16)).dtype == "e2m1x2"


BYTES, SCALE = np.zeros((4, 32), u8), np.ones((4, 2), bf16)
Q = tw.Quantized(BYTES, SCALE, (1, 32), dtype="i4")


def made(dtype="u4", scale=SCALE, block=(1, 32), **parts):
    return lambda: tw.Quantized(BYTES, scale, block, dtype=dtype, **parts)


def test_fp4_is_two_to_a_byte_where_only_that_fits_its_scales():
    assert made("e2m1")().shape == made("e2m1x2")().shape


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (made(None), TypeError, "data holds uint8, which could be any codes: pass dtype"),
        (made(None, BYTES[:, :2], zero=BYTES[:, :2]), TypeError, "pass dtype"),
        (made(None, BYTES[:, :4], (1, 16)), TypeError, "could be e4m3, as in NVFP4, or e8m0"),
        (made("e2m1", BYTES[:, :3]), ValueError, "if a byte holds two codes, dtype is 'e2m1x2'"),
        (made(), TypeError, "u4 codes are unsigned, and need their zero points"),
        (made("nf4", zero=SCALE), TypeError, "zero points are for integer codes"),
        (made(zero=BYTES[:2, :2]), ValueError, r"need a zero of shape \(4, 2\), not \(2, 2\)"),
        (made(zero=np.full((4, 2), 0x77777777)), ValueError, "not packed words"),
        (made(zero=torch.ones(4, 2)), TypeError, "zero is a torch array but data is a NumPy one"),
        (made("i4", tensor_scale=np.ones(4)), ValueError, "tensor_scale must be a single number"),
        (made("i4", tensor_scale=1e60), ValueError, "tensor_scale must be finite"),
        (made("i4", tensor_scale=np.array(1j)), TypeError, "tensor_scale must be real"),
        (lambda: np.asarray(Q), TypeError, "call its dequantize"),
        (lambda: tw.prepack(SCALE), TypeError, "prepack takes a tw.Quantized, not ndarray"),
        (lambda: tw.prepack(tw.Quantized(BYTES[0], f32(1), dtype="i4")), ValueError, r"\[\.\.\., N, K\]"),
        (lambda: tw.prepack(Q, order=range(63)), ValueError, "each of the weight's 64 columns"),
        (lambda: tw.prepack(Q, order=np.arange(64) // 32), ValueError, "each of 0 to 63 once, and it lacks 2"),
        (lambda: tw.prepack(Q, order=np.arange(64.0)), TypeError, "order must hold integers"),
        (lambda: tw.prepack(Q)[:, :32], IndexError, "cannot be sliced along K"),
        (lambda: tw.prepack(reversed_k(), order=range(64)), ValueError, "already prepacked"),
        (lambda: SCALE.T @ reversed_k(), ValueError, "b has an order of its K, but this product sums over its N"),
        (lambda: Q @ reversed_k().T, ValueError, "b has an order, so a is gathered"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def reversed_k():
    return tw.prepack(Q, order=range(63, -1, -1))


@pytest.mark.parametrize("part", ["data", "scale", "zero", "tensor_scale", "order"])
def test_a_prepacked_part_that_was_changed_in_place_is_refused(part):
    q = in_library("torch", weight("uint4", (16, 128))[0])
    q = tw.Quantized(q.data, q.scale, q.block, dtype="u4", zero=q.zero, tensor_scale=torch.tensor(2.0))
    getattr(p := tw.prepack(q, order=range(127, -1, -1)), part).resize_(3, 3)
    with pytest.raises(ValueError, match="no longer fits"):
        tw.matmul(torch.ones(1, 128), p.T)
