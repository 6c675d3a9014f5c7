"""What a fused function takes, what it refuses, and what it compiles."""

import math
import os
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.products import log

from support import bf16, capturing, f16, f32, normal

pytestmark = pytest.mark.usefixtures("small_tiles")
X = normal((3, 4), f32)


def branches(x):
    if x > 0:
        return x
    return -x


def kept_from_a_trace():
    kept = []
    tw.fuse(lambda x: kept.append(x) or x).explain(X)
    return kept[0]


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (branches, TypeError, r"line \d+ \(`if x > 0:`\): .* Python cannot branch"),
        (lambda x: max(x, 0), TypeError, "cannot branch"),
        (lambda x: x * math.sqrt(x), TypeError, "Python cannot use it"),
        (lambda x: np.sin(x), TypeError, "no operation 'sin'"),
        (lambda x: np.sum(x), TypeError, "no operation 'sum'"),
        (lambda x: x.sum(), AttributeError, "no operation 'sum'"),
        (lambda x: x.max(1), AttributeError, "no operation 'max'"),
        (lambda x: np.max(x, 1), TypeError, "no operation 'max'"),
        (lambda x: ops.cos(x), AttributeError, "cos"),
        (lambda x: x + X, TypeError, "pass arrays to the fused function as arguments"),
        (lambda x: x + x.T, ValueError, r"\(3, 4\) and \(4, 3\) do not broadcast"),
        (lambda x: x @ x, ValueError, "4 columns do not match b's 3 rows"),
        (lambda x: x & 1, TypeError, "not defined on float32"),
        (lambda x: x[x > 0], TypeError, "indexed with integers"),
        (lambda x: x[7], IndexError, "out of bounds"),
        (lambda x: x.astype(np.int8) + 300, ValueError, "300 does not fit int8"),
        (lambda x: x.astype(f32, seed=1), TypeError, "16 bits or fewer"),
        (lambda x: [x := x + 1 for _ in range(10**6)], TypeError, "at most 2000 operations"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, error, cause):
    with pytest.raises(error, match=cause) as caught:
        tw.fuse(function)(X)
    assert f"{os.path.basename(__file__)}, line " in str(caught.value)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tw.fuse(lambda x: 1)(X), "returns what it computed"),
        (lambda: tw.fuse(lambda x: x)(1.0), "needs an array"),
        (lambda: tw.fuse(lambda x, y: x)(X, {}), "must be hashable"),
        (lambda: tw.fuse(lambda x: x)(X.astype(str)), "unsupported type"),
        (lambda: tw.fuse(lambda x: x).explain(), "call the function first"),
        (lambda: tw.fuse(lambda x, y: x + y)(X, np.ma.array(X)), "y is a masked array"),
        (lambda: tw.fuse(lambda x, *more: x)(X, X, np.ma.array(X)), "argument 3 is a masked array"),
        (lambda: tw.fuse(lambda x, n: x + n)(X, 2**63), "does not fit 64 bits"),
        (lambda: tw.fuse(lambda *x: sum(x))(*[X] * 48), "the limit is 48"),
        (lambda: tw.fuse(lambda x: x + x.T)(np.broadcast_to(X[0, 0], (2**30, 1))), "workgroups"),
        (lambda: tw.fuse(lambda x: tw.fuse(lambda y: y + x)(X[0]))(X), "belongs to another fused function"),
        (lambda: tw.fuse(lambda x: tw.fuse(lambda y: y @ x)(X[:, 0]))(X), "belongs to another fused function"),
        (lambda: tw.fuse(lambda x: x @ kept_from_a_trace())(X[:, 0]), "outlived the call"),
        (lambda: tw.Tiling((4, 4), (1, 1), None), "names of arguments"),
        (lambda: ops.exp(X), "inside a fused function"),
        (lambda: tw.Tiling((16, 8), (3, 4)), "does not divide"),
        (lambda: tw.Tiling(16, 4), "rows and columns"),
        (lambda: tw.fuse(lambda x: x, tiling=tw.Tiling((4, 4), (1, 1), ["y"])), "none of the arguments"),
        (lambda: tw.fuse(lambda x: x, tiling=tw.Tiling((64, 64), (1, 1)), target="sim:sm_80")(X), "at most 1024"),
        (lambda: tw.fuse(lambda x: x, tiling=tw.Tiling((1024, 512), (64, 8), "x"))(X), "shared memory"),
    ],
)
def test_bad_calls_name_their_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_a_new_value_of_a_number_compiles_nothing():
    traces = []
    function = tw.fuse(lambda x, w, scale: traces.append(scale) or x @ w * scale + 1)
    function(X, X.T, 0.5)
    kernels = function.assembly()
    for scale in (3.0, 0.0, np.float32(-2), bf16(2), 7):
        np.testing.assert_allclose(function(X, X.T, scale), X.astype(float) @ X.T * scale + 1, atol=1e-5)
        assert function.assembly() == kernels
    assert len(traces) == 2  # once for floats, and once for integers


def test_a_warm_function_follows_its_arrays():
    function, wide = tw.fuse(lambda x, y: x - y), normal((6, 9), f32)
    misaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(f32).reshape(X.shape)
    for x in (X, wide[:3, 1:5], wide[::-2, :4], X[0], X[:0, None], misaligned, X.astype(">f4"), X.astype(">f4"), X):
        np.testing.assert_array_equal(function(x, X), x - X)


def test_an_int_must_fit_the_integers_that_it_meets_at_every_call():
    function, x = tw.fuse(lambda x, limit: x > limit), np.array([0, 200], np.uint8)
    assert function(x, 100).tolist() == [False, True]
    for limit in (256, -1):
        with pytest.raises(ValueError, match=f"limit is {limit}, which does not fit uint8"):
            function(x, limit)


def test_arguments_that_are_equal_but_of_other_types_trace_again():
    function, x = tw.fuse(lambda x, by, flip: -x if flip else x * by[0]), np.ones(3, np.int8)
    for by, flip, dtype in [((2,), np.False_, "i8"), ((2.0,), np.False_, "f32"), ((2.0,), np.True_, "i8")]:
        assert f"({dtype}, (3,))" in function.explain(x, by, flip)


def test_a_quantised_array_that_was_changed_in_place_is_refused():
    function, w = tw.fuse(lambda x, w: x @ w), tw.Quantized(np.ones((4, 2), np.int8), np.ones((4, 1), f32), (1, -1))
    w.scale.dtype = np.int32
    with pytest.raises(ValueError, match="the scale of w no longer fits"):
        function(X, w)


def test_other_arguments_steer_the_trace_and_fused_functions_nest():
    class Pair(NamedTuple):
        low: np.ndarray
        high: np.ndarray

    doubled = tw.fuse(lambda x: x * 2)

    @tw.fuse(target="cpu")
    def function(x, *, flip=False, dtype=f32):
        return Pair((-x if flip else x).astype(dtype), doubled(x))

    assert np.array_equal(function(X).low, X)
    assert np.array_equal(function(x=X.astype(">f4"), flip=True, dtype=f16).low, (-X).astype(f16))
    assert np.array_equal(function(X).high, 2 * X)
    assert function.explain().startswith("1 kernel on")


def test_a_value_that_is_shared_many_times_over_is_traced_once():
    def function(x):
        for _ in range(200):
            x = (x + x) * 0.5
        return x

    assert np.array_equal(tw.fuse(function)(X), X)


def test_torch_tensors_and_functions():
    torch = pytest.importorskip("torch")
    x, function = torch.from_numpy(X), lambda x: torch.nn.functional.silu(x).to(torch.float16) + torch.exp(x)
    torch.testing.assert_close(tw.fuse(function)(x), function(x))
    with pytest.raises(TypeError, match="requires grad"):
        tw.fuse(function)(x.clone().requires_grad_())
    with pytest.raises(TypeError, match="x is a sparse"):
        tw.fuse(function)(x.to_sparse())
    for unlike_ours in (lambda x: torch.add(x, x, alpha=0), lambda x: torch.relu_(x)):
        with pytest.raises(TypeError, match=r"no options|no operation 'relu_'"):
            tw.fuse(unlike_ours)(x)
    with pytest.raises(TypeError, match="y is a NumPy array but x is a torch one"):
        tw.fuse(lambda x, y: x + y)(x, X)
    warm, x = tw.fuse(function), x.clone()
    warm(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has no memory"):
        warm(x)


@pytest.mark.gpu
def test_jax_arrays_and_captured_graphs():
    import jax.numpy as jnp
    import torch

    function = tw.fuse(lambda x, w: ops.relu(x @ w) @ w.T + 1)
    x, w = np.arange(12, dtype=f32).reshape(3, 4), np.arange(-4, 4, dtype=f32).reshape(4, 2)
    np.testing.assert_array_equal(function(jnp.asarray(x), jnp.asarray(w)), np.maximum(x @ w, 0) @ w.T + 1)
    mine, weights, graph = torch.zeros(3, 4, device="cuda"), torch.from_numpy(w).cuda(), torch.cuda.CUDAGraph()
    with capturing(graph):
        result = function(mine, weights)
    mine.copy_(torch.from_numpy(x))
    graph.replay()
    np.testing.assert_array_equal(result.cpu(), np.maximum(x @ w, 0) @ w.T + 1)


def test_products_are_logged(monkeypatch):
    monkeypatch.setattr(log, "PATH", "log")
    monkeypatch.setattr(log, "write", (lines := []).append)
    tw.fuse(lambda x: x @ x.T + 1)(X)
    assert [" -m 3 -n 3 -k 4 " in line for line in lines] == [True]
