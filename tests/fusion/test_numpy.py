"""A fused function gives what the same function gives on NumPy's arrays, or is refused."""

import contextlib
import operator
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from fusing import fused

import tilewright as tw

from support import TORCH_GPU, bf16, f16, f32, f64, on

EVERYWHERE = on("cpu", "sim:sm_80", TORCH_GPU)
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
UNARY = [operator.neg, operator.invert, abs, np.floor, np.sqrt, np.square, np.isnan]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow]
BINARY += [operator.lshift, operator.rshift, operator.and_, operator.xor]
# Adding zero hides which of 0 and -0 is the larger, on which NumPy's own loops disagree.
BINARY += [lambda a, b: np.minimum(a, b) + 0, lambda a, b: np.maximum(a, b) + 0]
NUMBERS = [0, 1, 2, 3, -1, 100, 0.1, -0.0, 0.5, 2.0, 1e-40, 1e300, 16777217.0, np.inf, np.nan, True]


def edges(dtype):
    if dtype is bool:
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        some = [low, low + 1, -7, -1, 0, 1, 2, 7, 100, 2049, 2**24 + 1, 2**53, 2**53 + 1, high // 2, high - 1, high]
        return np.array([each for each in some if low <= each <= high], dtype)
    limits = ml_dtypes.finfo(dtype)
    some = [0, limits.smallest_subnormal, limits.smallest_normal, 0.1, 0.5, 1, 2, 3, 7, 2048, limits.max, np.inf]
    return np.array([*some, *(-float(each) for each in some), np.nan], dtype)


def assert_same(result, expected, what=None):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), what
    wrong = (result != expected) & ((result == result) | (expected == expected))
    assert not wrong.any(), (what, np.argwhere(wrong)[0], result[wrong][0], expected[wrong][0])


def has_one_answer(function, operands, value):
    """Not where the manual has another type or rounding than NumPy, nor where C leaves the result open."""
    arrays = [each.dtype for each in operands[function is np.where :] if isinstance(each, np.ndarray)]
    if function in COMPARISONS or value.dtype == bool:
        return True
    if value.dtype.kind != "f":
        return all(each.kind != "f" for each in arrays)
    if isinstance(function, operator.methodcaller):
        return True
    meets_a_number = len(arrays) < len(operands) - (function is np.where)
    return function is not operator.pow and value.dtype in arrays and not (value.dtype == f16 and meets_a_number)


def drawn_graph(rng, arguments):
    """A function that returns the values after each of its steps."""
    values, steps = [*arguments, *NUMBERS], []

    def run(*arguments):
        known = [*arguments, *NUMBERS]
        for function, places in steps:
            value = function(*(known[place] for place in places))
            known.append(value.astype(f16) if value.dtype == f16 else value)  # as NumPy rounds after each step
        return tuple(known[len(known) - len(steps) :])

    while len(steps) < 16:
        arrays = [place for place, each in enumerate(values) if isinstance(each, np.ndarray)]
        array, other = rng.choice(arrays), rng.choice([*arrays, 2, 3, rng.randrange(len(values))])
        function, places = rng.choice(
            [
                (rng.choice(UNARY), [array]),
                *[(rng.choice(BINARY), rng.sample([array, other], 2))] * 3,
                (rng.choice(COMPARISONS), rng.sample([array, other], 2)),
                (np.where, [rng.choice(arrays), array, other]),
                (operator.methodcaller("astype", rng.choice([bool, f16, f32, f64, *INTEGERS])), [array]),
            ]
        )
        operands = [values[place] for place in places]
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # NumPy's refusals, and ours
            value = function(*operands)
            if has_one_answer(function, operands, value):
                tw.fuse(lambda *x, function=function: function(*x)).explain(*operands)
                steps.append((function, places))
                values.append(value)
    return run, steps


@EVERYWHERE
@pytest.mark.parametrize("seed", range(16))
@np.errstate(all="ignore")
def test_drawn_graphs_of_edge_values_give_numpys_results(backend, seed):
    rng = random.Random(seed)
    x, y = (edges(rng.choice([bool, f16, f16, f32, f32, f64, f64, *INTEGERS])) for _ in range(2))
    arguments = *(each.copy() for each in np.broadcast_arrays(x[:, None], y)), rng.choice([0, 2, 7]), 0.1
    function, steps = drawn_graph(rng, arguments)
    for result, expected, step in zip(
        fused(backend, function, *arguments)[0], function(*arguments), steps, strict=True
    ):
        assert_same(result, expected, step)


@EVERYWHERE
@pytest.mark.parametrize("dtype", [f32, f64])
@np.errstate(all="ignore")
def test_powers_have_the_special_cases_of_c_and_are_within_an_ulp(backend, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    x, y = (each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype)))
    bases = np.exp(rng.uniform(-1, 1, 2000) * 10.0 ** rng.uniform(-5, 1.9, 2000)).astype(dtype)
    logarithms = rng.uniform(np.log(limits.smallest_subnormal), np.log(limits.max), 2000)
    x, y = np.concatenate([x, bases]), np.concatenate([y, (logarithms / np.log(bases)).astype(dtype)])
    result, expected = fused(backend, operator.pow, x, y)[0], (x.astype(np.longdouble) ** y).astype(dtype)
    is_nan = np.isnan(expected)
    assert_same(np.isnan(result), is_nan)
    assert_same(np.signbit(result[~is_nan]), np.signbit(expected[~is_nan]))
    assert (is_nan | (result == expected) | (abs(result - expected) <= abs(np.spacing(expected)))).all()


@on("cpu", "cpu:sse2", "sim:sm_80", TORCH_GPU)
@pytest.mark.parametrize("dtype", [f32, f64])
def test_powers_that_the_type_holds_are_exact(backend, dtype):
    limits = np.finfo(dtype)
    cases = [(x, y, x**y) for x in range(-40, 200) for y in range(54) if abs(x**y) <= 2 ** (limits.nmant + 1)]
    cases += [(2, y, Fraction(2) ** y) for y in range(limits.minexp - limits.nmant, limits.maxexp)]
    cases += [(x**4, 0.75, x**3) for x in range(64)] + [(x, 1, x) for x in edges(dtype)]
    x, y, expected = np.array(cases, dtype).T.copy()
    assert_same(fused(backend, operator.pow, x, y)[0], expected)


@EVERYWHERE
@np.errstate(all="ignore")
def test_powers_that_are_written_out(backend):
    x = np.array([*edges(f32), 15, 4097, 1e20], f32)
    powers = 0, 1.0, 2.0, 3, 7, 40, -1.0, -2, -0.5

    def function(x, two):
        return 2**x, x**2.0 == x * x, x**two == x * x, *(x**each for each in powers)

    doubled, square, passed_square, *results = fused(backend, function, x, 2.0)[0]
    assert doubled[-3] == 32768
    assert square.tolist() == passed_square.tolist() == (x == x).tolist()
    for result, power in zip(results, powers, strict=True):
        expected = np.power(x.astype(f64), np.full(x.shape, power)).astype(f32)
        np.testing.assert_allclose(result, expected, rtol=4e-7 * (power in (3, 7, -0.5)), atol=0)


@EVERYWHERE
def test_powers_of_integers_are_integers(backend):
    x = np.array([7, -3, 1, -1, 0], np.int32)
    function = lambda x, p: (x**p, x**11, 3 ** abs(x), x ** (-x), x * 2**-p, (x * 1.0) ** p)  # noqa: E731
    *whole, truncated, scaled, real = fused(backend, function, x, 2)[0]
    for result, expected in zip(whole, (x**2, x**11, 3 ** abs(x)), strict=True):
        assert_same(result, expected)
    assert truncated.tolist() == [0, -27, 1, -1, 1]
    assert (scaled.tolist(), real.tolist()) == ((x / 4).tolist(), [49, 9, 1, 1, 0])
    with pytest.raises(ValueError, match="p is -2, and integers have no negative powers"):
        fused(backend, function, x, -2)


@EVERYWHERE
@pytest.mark.parametrize("dtype", [f16, bf16, f32])
def test_a_comparison_sees_a_number_as_the_array_would_hold_it(backend, dtype):
    def function(x, tenth):
        return x == 0.1, x == tenth, np.maximum(x, 0.3) == 0.3, x * 3 == (x * 3).astype(dtype), x < 2**70

    assert np.all(fused(backend, function, np.full(3, 0.1, dtype), 0.1)[0])


@EVERYWHERE
def test_integers_are_neither_rounded_nor_wrapped_on_the_way(backend):
    def function(small, large, unsigned, n):
        compared = small < n + 1, large == 2.0**24, large < unsigned, large == unsigned
        return *compared, np.minimum(small, n + 1).astype(int), np.where(small > 0, 300, 0) + small, np.floor(large)

    arrays = np.array([0, 9, 255], np.uint8), np.array([-1, 2**24 + 1, 2**53]), np.array([0, 5, 2**53 + 1], np.uint64)
    results = fused(backend, function, *arrays, 255)[0]
    for result, expected in zip(results, function(*arrays, np.int64(255)), strict=True):
        assert_same(result, expected)


def aliased(x):
    z = y = x * 2
    y += 1
    return z


def viewed(x):
    y = x * 2
    z = y.T
    y *= 3
    return z + 1


def changed_through_a_view(x):
    row = x[0]
    row -= 1
    return x @ x.T


@pytest.mark.parametrize("function", [aliased, viewed, changed_through_a_view])
def test_a_value_that_changed_under_another_name_is_refused(function):
    with pytest.raises(TypeError, match="changed in place"):
        tw.fuse(function)(np.ones((2, 3), f32))


def test_operators_in_place_keep_the_type_and_leave_other_values_alone():
    def function(x, wide, n):
        y, m = x * 2, n
        left, right = y[:, :2], y[:, 2:]
        left += wide
        n += 1
        return left * y[:, 2:] * right * m + n

    @tw.fuse
    def incremented(x):
        x += 1
        return x

    x, wide = np.arange(8, dtype=f16).reshape(2, 4), np.ones(2, f32)
    assert_same(tw.fuse(function)(x, wide, 2), function(x, wide, 2))
    assert_same(tw.fuse(lambda x: incremented(x) * x)(x), (x + 1) * x)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_a_vector_times_a_vector_is_a_scalar(target):
    v, out = np.arange(4, dtype=f32), np.empty((), f32)
    products = tw.matmul(v, v, target=target), tw.plan(v, v, target=target)(v, v)
    for result in (*products, tw.fuse(lambda a, b: a @ b, target=target)(v, v)):
        assert (type(result), result) == (f32, 14)
        assert tw.check.verify(v, v, result)
    assert tw.matmul(v, v, out=out, target=target) is out
