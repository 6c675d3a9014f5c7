"""Each library's arrays on the CPU: the kind that goes in comes out."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.arrays import dlpack, dtypes

from support import TYPES, assert_product, bf16, f32, f64, factors, from_torch, poisoned


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_torch_tensors(dtype):
    a, b = (torch.from_numpy(x).to(dtype) for x in factors(9, 7, 33, f64, "NT", (2,)))
    out = tw.matmul(a, b, bias=b[0, 0], alpha=torch.tensor(2))
    assert (type(out), out.dtype, out.is_contiguous()) == (torch.Tensor, dtype, True)
    assert_product(from_torch(out), from_torch(a), from_torch(b), alpha=2, bias=from_torch(b)[0, 0])


def test_a_lazily_negated_tensor_keeps_its_sign():
    ones = torch.ones(3, 3)
    assert (tw.matmul(ones, ones) == 3).all()
    assert (tw.matmul(torch._neg_view(ones), ones) == -3).all()


def test_a_gradient_is_never_lost_in_silence():
    weight = torch.nn.Parameter(torch.ones(3, 3))
    with torch.no_grad():
        assert (tw.matmul(torch.ones(3, 3), weight) == 3).all()
    with pytest.raises(TypeError, match="b requires grad"):
        tw.matmul(torch.ones(3, 3), weight)


def test_autograd_notices_that_out_has_changed():
    x, saved = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    loss = (x * saved).sum()
    tw.matmul(torch.ones(3, 3), torch.ones(3, 3), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (torch.eye(3).to_sparse(), "b is a sparse or nested tensor"),
        (torch.empty(3, 3, device="meta"), "b is on meta"),
        (torch.eye(3, dtype=torch.int32), "b has the unsupported type int32"),
        (np.eye(3, dtype=f32), "b is a NumPy array but a is a torch one"),
    ],
)
def test_tensors_that_cannot_be_read_are_refused(b, message):
    with pytest.raises(TypeError, match=message):
        tw.matmul(torch.eye(3), b)


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.parametrize("dtype", TYPES)
def test_jax_arrays(jax, dtype):
    a, b = factors(9, 7, 33, dtype)
    with jax.enable_x64(dtype is f64):
        x, y = jax.numpy.asarray(a), jax.numpy.asarray(b)
        first, second = tw.matmul(x, y), tw.matmul(x, y, alpha=-1)
    assert isinstance(first, jax.Array)
    assert_product(np.asarray(first), a, b)
    assert_product(np.asarray(second), a, b, alpha=-1)


def test_jax_gets_results_though_it_lends_every_array_as_read_only(jax, monkeypatch):
    """It does so since version 0.12. NumPy's view of its memory has the same flag."""
    monkeypatch.setattr(dlpack, "export", lambda array, *_: np.asarray(array).__dlpack__(max_version=(1, 0)))
    a, b = factors(9, 7, 33, f32)
    assert_product(np.asarray(tw.matmul(jax.numpy.asarray(a), jax.numpy.asarray(b))), a, b)


def test_jax_is_eager_only_and_immutable(jax):
    x = jax.numpy.ones((3, 3))
    with pytest.raises(TypeError, match="a is a JAX tracer"):
        jax.jit(tw.matmul)(x, x)
    with pytest.raises(TypeError, match="out cannot be a JAX array"):
        tw.matmul(x, x, out=x + 1)


class Foreign:
    """An array of a library that only speaks DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_other_dlpack_array():
    (a, b), out = factors(9, 7, 33, f32, "TN"), poisoned((9, 7), f32)
    assert_product(tw.matmul(Foreign(a), Foreign(b)), a, b)
    assert tw.matmul(Foreign(a), Foreign(b[:, ::-1]), out=(lent := Foreign(out))) is lent
    assert_product(out, a, b[:, ::-1])


@pytest.mark.parametrize("spelling", ["bf16", "BFloat16", bf16, np.dtype(bf16), torch.bfloat16])
def test_a_type_may_be_spelt_as_any_library_does(spelling):
    assert tw.matmul(np.eye(2), np.eye(2), out_dtype=spelling).dtype == bf16


def test_types_keep_their_identity_when_copied():
    for dtype in (*dtypes.FACTOR_TYPES, dtypes.boolean):
        assert pickle.loads(pickle.dumps(dtype)) is copy.deepcopy(dtype) is dtype
