"""Graphs with products: what becomes one kernel, and that every cut is right."""

import numpy as np
import pytest
from fusing import fused

import tilewright as tw
from tilewright import ops

from support import (
    ACTIVATIONS,
    TORCH_GPU,
    bf16,
    f16,
    f32,
    f64,
    factors,
    i8,
    normal,
    on,
    small_integers,
    supported_or_skip,
    widened,
)

EVERYWHERE = on("cpu", "sim:sm_80", TORCH_GPU)


def swiglu(x, gate, up):
    return ops.silu(x @ gate) * (x @ up)


def one_of_each_family(backend, a, b):
    names = [each.name for each in backend.instances(a, b)]
    if backend.is_gpu:
        return [name for name in names if not name.startswith("tiled")] + [x for x in names if x.startswith("tiled")][
            :2
        ]
    return {name.split("_")[0]: name for name in reversed(names)}.values()


@EVERYWHERE
@pytest.mark.parametrize(("sizes", "layout", "batch"), [((7, 9, 8), "NN", (40,)), ((21, 70, 72), "NT", ())])
def test_every_family_runs_an_epilogue_with_several_results(backend, sizes, layout, batch):
    sizes = (301, 392, 72) if backend.is_gpu and not batch else sizes
    (a, b), bias = factors(*sizes, f16, layout, batch, small_integers), small_integers(sizes[1:2], f32)

    def function(a, b, bias, limit):
        h = a @ b + bias
        return np.maximum(h, limit).astype(f16), h, h > limit

    expected, ran = function(widened(a), widened(b), bias, 2), 0
    for instance in one_of_each_family(backend, a, b)[::3] if backend.is_gpu else one_of_each_family(backend, a, b):
        try:
            results, (kernel,) = fused(backend, function, a, b, bias, 2, instance=instance)
        except ValueError as error:
            assert "no registers for an epilogue" in str(error)  # noqa: PT017
            continue
        assert instance in kernel
        assert [each.dtype for each in results] == [f16, f32, bool]
        np.testing.assert_array_equal(results, expected)
        ran += 1
    assert ran


@on(TORCH_GPU)
@pytest.mark.parametrize("instance", ["hopper_128x192", "hopper_128x96", "hopper_128x128_swapped", "hopper_192x64"])
@pytest.mark.parametrize("first_type", [f16, f64])
def test_further_results_end_where_a_tile_does_in_the_middle_of_a_line(backend, instance, first_type):
    def function(a, b):
        h = (a @ b).astype(f32)
        return np.maximum(h, 0).astype(first_type), h + 1

    for m, n in [(301, 392), (440, 1096), (2056, 1160)]:
        a, b = factors(m, n, 72, f16, "NT", fill=small_integers)
        supported_or_skip(backend, instance, a, b)
        results, (_,) = fused(backend, function, a, b, instance=instance)
        np.testing.assert_array_equal(results, function(widened(a), widened(b)))


@on("cpu", "sim:sm_80", "sim:gfx1100", TORCH_GPU)
@pytest.mark.parametrize(
    ("dtype", "layout", "split_k"), [(bf16, "NT", None), (f16, "NN", 3), (f32, "TN", None), (f64, "NT", 2)]
)
def test_two_products_that_share_a_factor_are_one_kernel(backend, dtype, layout, split_k):
    m, n, k = (777, 1000, 264) if backend.is_gpu else (19, 75, 136)
    x, gate = factors(m, n, k, dtype, layout, fill=small_integers)
    up = np.empty_like(gate)
    up[...] = small_integers((k, n), dtype, 3)
    expected, ran = (widened(x) @ widened(gate)) * 3 - widened(x) @ widened(up), 0
    for instance in one_of_each_family(backend, x, gate) if split_k is None else [None]:
        try:
            options = {"instance": instance, "split_k": split_k}
            result, kernels = fused(backend, lambda x, g, u: ((x @ g) * 3 - x @ u).astype(f32), x, gate, up, **options)
        except ValueError as error:
            assert "two products" in str(error) or "for an epilogue" in str(error)  # noqa: PT017
            continue
        assert len(kernels) == 1
        np.testing.assert_array_equal(result, expected, instance)
        ran += 1
    assert ran


@EVERYWHERE
@pytest.mark.parametrize("m", [1, 50])
@pytest.mark.usefixtures("small_tiles")
def test_swiglu_on_the_halves_of_one_weight_and_on_either_side(backend, m):
    n, k = (1024, 512) if backend.is_gpu else (44, 64)
    x, w = normal((m, k), bf16), normal((2 * n, k), bf16)
    gated = widened(x) @ widened(w).T
    expected = ACTIVATIONS["silu"](gated[:, :n]) * gated[:, n:]
    for function, wanted in (
        (lambda x, w: swiglu(x, w[:n].T, w[n:].T), expected),
        (lambda x, w: ops.silu(w[:n] @ x.T) * (w[n:] @ x.T), expected.T),
    ):
        result, kernels = fused(backend, function, x, w)
        assert len(kernels) == 1
        np.testing.assert_allclose(widened(result), wanted, rtol=2**-8, atol=0.01)


def mlp(x, first, second, third):
    h = x @ first
    return np.maximum(h, 0) @ second + h


GRAPHS = {
    "a residual across two products": (mlp, 2),
    "three products": (lambda x, p, q, r: x @ p + x @ q + x @ r, 2),
    "unlike twins": (lambda x, p, q, r: (x @ p) * (x @ q.T), 2),
    "twins with a result each": (lambda x, p, q, r: (x @ p, x @ q + 1), 1),
    "work before a product": (lambda x, p, q, r: (x + 1) @ (p - q), 3),
    "a product that is broadcast": (lambda x, p, q, r: x + r[0] @ p, 2),
    "a product that is turned": (lambda x, p, q, r: (p @ q).T * r, 2),
    "vectors": (lambda x, p, q, r: (p @ q[0] + r[1], p[0] @ q[1]), 2),
    "a product that nothing needs": (lambda x, p, q, r: (x @ p, x - 1)[1], 1),
    "no depth": (lambda x, p, q, r: x[..., :0] @ p[:0] + x, 1),
}


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.usefixtures("small_tiles")
def test_any_graph_is_cut_into_kernels_that_are_right(backend, name):
    function, count = GRAPHS[name]
    m, n = (100, 104) if backend.is_gpu else (20, 24)
    arrays = [small_integers(shape, f32, seed) for seed, shape in enumerate([(2, m, n), *[(n, n)] * 3])]
    results, kernels = fused(backend, function, *arrays)
    assert len(kernels) == count
    expected = function(*map(widened, arrays))
    for result, wanted in zip(*(x if isinstance(x, tuple) else [x] for x in (results, expected)), strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_sums_that_pass_between_kernels_are_not_rounded():
    x, p, q = np.ones((4, 2), bf16), np.array([[256], [1]], bf16), np.array([[256], [0]], f16)
    assert (tw.fuse(lambda x, p, q: x @ p - x @ q)(x, p, q) == 1).all()


def test_an_epilogue_on_integers():
    a, b = normal((20, 64), i8), normal((64, 30), i8)
    result = tw.fuse(lambda a, b, shift: ops.clip((a @ b) >> shift, -128, 127).astype(i8))(a, b, 5)
    np.testing.assert_array_equal(result, np.clip((a.astype(int) @ b) >> 5, -128, 127).astype(i8), strict=True)


@pytest.mark.parametrize(("block", "count"), [((1, -1), 1), ((1, 32), 2)])
@pytest.mark.usefixtures("small_tiles")
def test_quantised_weights(block, count):
    x, weights = normal((5, 64), f32), [tw.quantize(normal((48, 64), f32, i), "e4m3", block=block) for i in (1, 2)]
    function = tw.fuse(lambda x, gate, up: (x @ gate.T) * (x @ up.T))
    gate, up = (widened(x) @ widened(np.asarray(each.dequantize())).T for each in weights)
    np.testing.assert_allclose(function(x, *weights), gate * up, atol=1e-3)
    assert function.explain().startswith(f"{count} kernel")
