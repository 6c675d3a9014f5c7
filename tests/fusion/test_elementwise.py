"""Element-wise graphs against NumPy in f64."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest
from fusing import fused
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright import ops

from support import ACTIVATIONS, CUPY_GPU, TORCH_GPU, bf16, e4m3, f16, f32, f64, normal, on, widened

EVERYWHERE = on("cpu", "sim:sm_80", TORCH_GPU)
erf = np.vectorize(math.erf, otypes=[f64])

# Ours, NumPy's, and the steepest slope. They are kept smooth, so that errors can be bounded as they pass through.
UNARY = [
    (operator.neg, np.negative, 1),
    (abs, abs, 1),
    (ops.tanh, np.tanh, 1),
    (ops.erf, erf, 1.2),
    (lambda x: ops.exp(-abs(x)), lambda x: np.exp(-abs(x)), 1),
    (lambda x: ops.log(abs(x) + 1), lambda x: np.log(abs(x) + 1), 1),
    (lambda x: ops.sqrt(x * x + 1), lambda x: np.sqrt(x * x + 1), 1),
    (lambda x: 2 / (x**2 + 1), lambda x: 2 / (x**2 + 1), 1.3),
    *((getattr(ops, name), ACTIVATIONS[name], 1.2) for name in ("relu", "gelu", "gelu_tanh", "silu", "sigmoid")),
]
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (ops.minimum, np.minimum),
    (ops.max, np.maximum),
    (lambda a, b: ops.where((a > b) & ~(a == b), a, b), np.maximum),
]


def check_a_drawn_graph(backend, data, side):
    dtype = data.draw(st.sampled_from([f32, f32, f64, f16, bf16]), label="type")
    batch, m, n, k = data.draw(st.tuples(st.integers(1, 2), *[st.integers(1, side)] * 3), label="sizes")
    shapes = [(batch, m, n), *data.draw(st.lists(st.sampled_from([(m, n), (n,), (m, 1), (batch, 1, n)]), max_size=2))]
    arrays = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    arrays = [x.T.copy().T if data.draw(st.booleans(), label="turned") else x for x in arrays]
    x, *weights = (normal(shape, dtype, seed) for seed, shape in enumerate([(batch, m, k), (k, n), (k, n)], 7))
    products = data.draw(st.sampled_from([0, 0, 1, 2]), label="products")
    picks = st.tuples(st.integers(0, len(UNARY) + 2 * len(BINARY) - 1), st.integers(0, 3), st.integers(0, 99))
    steps = data.draw(st.lists(picks, min_size=1, max_size=7), label="steps")
    count = data.draw(st.integers(1, 2), label="results")

    def function(scale, x, gate, up, *arrays):
        values = [*arrays, arrays[0] * scale, *(x @ w for w in (gate, up)[:products])]
        for choice, first, second in steps:
            a, b = values[-1 - first % len(values)], values[second % len(values)]
            values.append(UNARY[choice][0](a) if choice < len(UNARY) else BINARY[choice % len(BINARY)][0](a, b))
        return tuple(values[-count:])

    results, _ = fused(backend, function, 0.75, x, *weights, *arrays)

    eps, wide = float(np.finfo(f64 if dtype is f64 else f32).eps), list(map(widened, arrays))
    values = [*((each, 0) for each in wide), (wide[0] * 0.75, eps * abs(wide[0]))]
    for w in map(widened, weights[:products]):
        values.append((widened(x) @ w, (4 + math.sqrt(k)) * eps * (abs(widened(x)) @ abs(w))))
    for choice, first, second in steps:
        (a, a_error), (b, b_error) = values[-1 - first % len(values)], values[second % len(values)]
        if choice < len(UNARY):
            value, error = UNARY[choice][1](a), UNARY[choice][2] * a_error + 8 * eps * (1 + abs(a))
        else:
            value = (reference := BINARY[choice % len(BINARY)][1])(a, b)
            error = a_error * abs(b) + b_error * abs(a) if reference is operator.mul else a_error + b_error
        values.append((value, error + eps * abs(value)))
    limits = ml_dtypes.finfo(dtype)
    for result, (value, error) in zip(results, values[-count:], strict=True):
        assert (result.dtype, result.shape) == (dtype, value.shape)
        allowed = error + float(limits.eps) / 2 * (abs(value) + error) + float(limits.smallest_subnormal)
        assert ((abs(widened(result) - value) <= allowed) | (abs(value) > float(limits.max))).all()


@on("cpu", "sim:sm_80", "sim:gfx942")
@settings(max_examples=14)
@given(data=st.data())
def test_drawn_graphs(backend, data):
    check_a_drawn_graph(backend, data, side=40)


@on(TORCH_GPU)
@pytest.mark.parametrize("side", [40, 300, 700])
@settings(max_examples=15)
@given(data=st.data())
def test_drawn_graphs_on_the_gpu(backend, side, data):
    check_a_drawn_graph(backend, data, side)


@EVERYWHERE
@pytest.mark.parametrize("dtype", [f32, f64])
@np.errstate(all="ignore")
def test_functions_are_accurate_over_their_whole_range(backend, dtype):
    limits = np.finfo(dtype)
    ends = [0, limits.smallest_subnormal, limits.smallest_normal, 1, limits.max, np.inf, np.nan]
    x = np.concatenate([ends, 10 ** np.linspace(-30, 30, 300), np.linspace(0, 6, 700)]).astype(dtype)
    x = np.concatenate([x, -x])
    references = {ops.log: np.log, ops.sqrt: np.sqrt, ops.tanh: np.tanh, ops.erf: erf, ops.floor: np.floor}
    references |= {ops.exp: np.exp, (lambda v: v**2.5): lambda v: v**2.5}
    results, kernels = fused(backend, lambda x: tuple(each(x) for each in references), x)
    assert len(kernels) == 1
    for number, (result, reference) in enumerate(zip(results, references.values(), strict=True)):
        expected = reference(widened(x))
        ulps = 4 + (number >= 5) * 2 * np.nan_to_num(abs(np.log(abs(expected))), posinf=0)
        close = abs(result - expected) <= ulps * limits.eps * abs(expected) + limits.smallest_subnormal
        right = close | (result == expected.astype(dtype)) | (np.isnan(result) & np.isnan(expected))
        assert right.all(), (number, x[~right], result[~right])


@EVERYWHERE
def test_the_logarithm_of_a_subnormal_exponential(backend):
    x = np.array([-90, -87.5, -87, -1], f32)
    np.testing.assert_allclose(fused(backend, lambda x: ops.log(ops.exp(x)), x)[0], x, rtol=1e-6)


@EVERYWHERE
@pytest.mark.parametrize(
    ("name", "tail"),
    [
        ("sigmoid", (-103, -80)),
        ("silu", (-103, -80)),
        ("gelu", (-14, -12)),
        ("gelu_tanh", (-10.7, -9)),
        ("relu", (0, 1)),
    ],
)
@pytest.mark.usefixtures("small_tiles")
@np.errstate(all="ignore")
def test_activations_take_and_give_subnormals_and_nan(backend, name, tail):
    x = np.array([*np.linspace(*tail, 57), 1e-40, -1e-40, 200, 3e38, -3e38, np.inf, np.nan], f32)[None]
    expected, quantum = ACTIVATIONS[name](widened(x)), 2.0**-149
    in_epilogue = backend.matmul(np.zeros((1, 8), f32), np.zeros((8, 64), f32), bias=x, activation=name)
    for result in (fused(backend, getattr(ops, name), x)[0], in_epilogue):
        # All but sigmoid are x times a factor that is rounded first.
        allowed = 5e-5 * abs(expected) + quantum * (1 + np.minimum(abs(widened(x)), 104) * (name != "sigmoid"))
        right = (abs(result - expected) <= allowed) | (result == expected) | (np.isnan(result) & np.isnan(x))
        assert right.all(), (x[~right], result[~right])


@EVERYWHERE
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
@np.errstate(all="ignore")
def test_integers_behave_as_numpys(backend, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, -7, -1, 0, 1, 3, 7, 8, 33, 64, limits.max]).astype(dtype)

    def function(a, b, n):
        return a + b, a - b * n, -a, abs(a), a // b, a % b, a << b, a >> b, (a & b) | ~a ^ 5, a < b, np.maximum(a, b)

    for result, expected in zip(
        fused(backend, function, edges[:, None], edges, 3)[0], function(edges[:, None], edges, 3), strict=True
    ):
        np.testing.assert_array_equal(result, expected, strict=True)


@EVERYWHERE
def test_conversions_round_once_and_saturate(backend):
    x = np.array([0.3, -2.7, 1000.5, -1e10, np.inf, np.nan, 0], f32)
    function = lambda x: (x.astype(np.int8), x.astype("i32"), x.astype(bool), x.astype(e4m3), x.astype(f16) * 3 > 0.9)  # noqa: E731
    small, whole, truth, narrow, compared = fused(backend, function, x)[0]
    assert small.tolist() == [0, -2, 127, -128, 127, 0, 0]
    assert whole.tolist() == [0, -2, 1000, -(2**31), 2**31 - 1, 0, 0]
    assert truth.tolist() == [True] * 6 + [False]
    np.testing.assert_array_equal(widened(narrow), [0.3125, -2.75, 448, -448, 448, np.nan, 0])
    assert compared.tolist() == [True, False, True, False, True, False, False]  # 0.3 rounds up in f16


@EVERYWHERE
def test_nan_passes_through_minimum_and_maximum_from_either_side(backend):
    a, b = np.array([np.nan, 1, 2], f32), np.array([1, np.nan, 3], f32)
    low, high = fused(backend, lambda a, b: (ops.min(a, b), ops.max(a, b)), a, b)[0]
    np.testing.assert_array_equal([low, high], [np.minimum(a, b), np.maximum(a, b)])


@EVERYWHERE
@pytest.mark.parametrize("dtype", [bf16, e4m3])
@pytest.mark.usefixtures("small_tiles")
def test_stochastic_rounding_is_unbiased_and_follows_its_seed_alone(backend, dtype):
    levels = np.array([1.3, -0.01, 300.7, 2, 0], f32)[:, None]
    count = 2048 if backend.name.startswith("sim") else 8192
    x, rounding = np.broadcast_to(levels, (5, count)), lambda x, seed: x.astype(dtype, seed=seed)
    first, again, other = (widened(fused(backend, rounding, x, seed)[0]) for seed in (1, 1, 2))
    for row, level in zip(first, widened(levels[:, 0]), strict=True):
        low, high = row.min(), row.max()
        assert low <= level <= high
        assert set(widened(np.linspace(low, high, 9).astype(dtype))) == {low, high}  # they are neighbours
        assert abs(row.mean() - level) <= 2 * (high - low) / math.sqrt(row.size)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    after_product, kernels = fused(backend, lambda a, b: rounding(a @ b, 1), levels, np.ones((1, count), f32))
    assert len(kernels) == 1
    assert np.array_equal(widened(after_product), first)


@on("cpu", "sim:sm_80", "sim:gfx942", TORCH_GPU)
@pytest.mark.parametrize("shape", [(256, 512), (2, 19, 37)])
def test_a_tiling_stages_one_input_and_keeps_the_other_in_registers(backend, shape):
    """rocRoller's Add test, and the same with edges."""
    a, b = (np.random.default_rng(seed).uniform(-100, 100, shape).astype(f16) for seed in (0, 1))
    tiling = tw.Tiling(macro=(16, 8), thread=(4, 4), shared=("a",))
    result, (kernel,) = fused(backend, lambda a, b: (a + a) + (b + b), a, b, tiling=tiling)
    assert "macro tile 16x8, thread tile 4x4, a through shared memory;" in kernel
    assert result.tobytes() == (2 * widened(a) + 2 * widened(b)).astype(f16).tobytes()


@on("cpu", "sim:gfx1100", CUPY_GPU)
def test_views_and_any_strides(backend):
    x, y = normal((3, 70, 90), f32), normal((90, 141), f32, 1)

    def function(x, y):
        return x[1:, :, ::-1] + y[::-1, 1::2].T * x[0, :, 3, None], (x * 2).mT.reshape(3, -1)[:, 5], x[2, 3, 4] + 1

    for result, expected in zip(fused(backend, function, x, y)[0], function(widened(x), widened(y)), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_complex_arithmetic_and_empty_arrays():
    function = lambda z, x, s: -z * z + x * s - 1j  # noqa: E731
    z, x = normal((5, 33), np.complex64), normal((33,), f32)
    np.testing.assert_allclose(tw.fuse(function)(z, x, 2 - 3j), function(widened(z), x, 2 - 3j), atol=1e-5)
    assert tw.fuse(function)(z[:0], x, 1).shape == (0, 33)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_zero_keeps_its_sign_from_call_to_call_at_the_same_addresses(device):
    ones, divide = pytest.importorskip("torch").ones(8, device=device), tw.fuse(lambda x, by: x / by)
    for zero in (0.0, -0.0) * 3:
        assert divide(ones, zero).tolist() == [math.copysign(math.inf, zero)] * 8
