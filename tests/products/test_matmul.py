"""What tw.matmul computes, on every device."""

import numpy as np
import pytest

import tilewright as tw

from support import (
    ACTIVATIONS,
    CUPY_GPU,
    LAYOUTS,
    TORCH_GPU,
    TYPES,
    assert_product,
    bf16,
    f16,
    f32,
    f64,
    factors,
    normal,
    on,
    poisoned,
    small_integers,
)

ONE_OF_EACH = on("cpu", "sim:sm_80", TORCH_GPU)


def test_the_tolerance_notices_one_dropped_k():
    for dtype in TYPES:
        a, b = factors(70, 52, 200, dtype)
        with pytest.raises(AssertionError, match="are wrong"):
            assert_product((a[:, 1:].astype(f64) @ b[1:].astype(f64)).astype(dtype), a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_in_every_layout(backend, dtype, layout):
    m, n = (24, 40) if backend.name.startswith("sim") else (72, 88)
    a, b = factors(m, n, 136, dtype, layout)
    out = poisoned((m, n), dtype)
    assert backend.matmul(a, b, out=out) is out
    assert_product(out, a, b)


@pytest.mark.parametrize(
    ("left", "right", "result"), [(f16, bf16, f32), (f32, f16, f32), (bf16, f64, f64), (f64, f32, f64)]
)
@pytest.mark.usefixtures("small_tiles")
def test_mixed_types_give_the_wider(backend, left, right, result):
    a, b = normal((33, 40), left), normal((40, 24), right)
    out = backend.matmul(a, b)
    assert out.dtype == result
    assert_product(out, a, b)


@ONE_OF_EACH
@pytest.mark.parametrize(("dtype", "result"), [(bf16, f32), (f16, f64), (f32, bf16), (f64, f16)])
@pytest.mark.usefixtures("small_tiles")
def test_out_dtype_rounds_once(backend, dtype, result):
    a, b = factors(40, 72, 64, dtype)
    out = backend.matmul(a, b, out_dtype=result)
    assert out.dtype == result
    assert_product(out, a, b)


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((19,), (19,)),
        ((19,), (19, 7)),
        ((7, 19), (19,)),
        ((19,), (3, 19, 7)),
        ((2, 3, 7, 19), (19,)),
        ((3, 7, 19), (19, 5)),
        ((7, 19), (3, 19, 5)),
        ((2, 1, 7, 19), (3, 19, 5)),
        ((2, 1, 2, 1, 7, 19), (2, 1, 3, 19, 5)),
        ((1, 1), (1, 1)),
    ],
)
def test_shapes_follow_numpy(backend, left, right):
    a, b = normal(left, f32, 1), normal(right, f32, 2)
    bias = normal(np.matmul(a, b).shape, f32, 3)
    assert_product(backend.matmul(a, b, bias=bias), a, b, bias=bias)


@on("cpu", "sim:gfx942", CUPY_GPU)
@pytest.mark.parametrize("dtype", [f16, f32])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:41, 3:43],
        lambda x: x[::2, ::2],
        lambda x: x[:40, :40][::-1, ::-1],
        lambda x: x.T[::-2, 1:41],
        lambda x: np.broadcast_to(x[0, :40], (40, 40)),
        lambda x: np.broadcast_to(x[:40, :1], (40, 40)),
    ],
    ids=["offset", "gaps", "reversed", "transposed gaps", "one row", "one column"],
)
def test_factors_may_have_any_strides(backend, dtype, view):
    a, b = view(normal((80, 80), dtype, 1)), view(normal((80, 80), dtype, 2))
    assert_product(backend.matmul(a, b, out=poisoned((40, 40), dtype)), a, b)


@on("cpu", "sim:sm_80", CUPY_GPU)
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:70, :72], lambda x: x[1:71, 3:75], lambda x: x.T[2:72, :72], lambda x: x[139::-2, :144:2]],
    ids=["padded", "offset", "transposed", "reversed gaps"],
)
def test_nothing_around_out_is_written(backend, view):
    a, b = factors(70, 72, 48, f16)
    memory = poisoned((152, 152), f16)
    assert_product(backend.matmul(a, b, out=view(memory)), a, b)
    assert np.isfinite(memory).sum() == 70 * 72


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.usefixtures("small_tiles")
def test_the_whole_epilogue(backend, activation):
    a, b = factors(37, 48, 24, f16, "NT", batch=(2,))
    terms = {"alpha": 0.3, "beta": -1.5, "c": normal((2, 37, 48), f32), "bias": normal((48,), bf16)}
    out = backend.matmul(a, b, out=poisoned((2, 37, 48), f32), activation=activation, **terms)
    assert_product(out, a, b, activation=activation, **terms)


@ONE_OF_EACH
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "sigmoid"])
@pytest.mark.parametrize(("dtype", "reach", "relative"), [(f32, 9, 4e-5), (f64, 20, 1e-12)])
@pytest.mark.usefixtures("small_tiles")
def test_activations_keep_their_relative_accuracy_in_the_tails(backend, activation, dtype, reach, relative):
    x = np.linspace(-reach, reach, 200).astype(dtype)
    out = backend.matmul(np.ones((1, 1), dtype), x[None], activation=activation)
    np.testing.assert_allclose(out[0], ACTIVATIONS[activation](x.astype(f64)), rtol=relative)


@ONE_OF_EACH
@pytest.mark.parametrize("shape", [(), (1,), (24,), (20, 1), (3, 1, 24), (20, 24)])
@pytest.mark.usefixtures("small_tiles")
def test_c_and_bias_broadcast(backend, shape):
    a, b = factors(20, 24, 16, f32, batch=(3,))
    c, bias = np.array(normal(shape, f32, 3)), np.array(normal(shape, f64, 4))
    assert_product(backend.matmul(a, b, c=c, bias=bias), a, b, c=c, bias=bias)


@pytest.mark.parametrize("dtype", [bf16, f64])
@pytest.mark.usefixtures("small_tiles")
def test_alpha_and_beta_may_live_on_the_device(backend, dtype):
    a, b = factors(136, 72, 64, dtype)
    terms = {"alpha": np.array([0.5], f32), "beta": np.array([-2.0], f32), "c": normal((136, 72), dtype)}
    assert_product(backend.matmul(a, b, **terms), a, b, **terms)


@ONE_OF_EACH
@pytest.mark.parametrize("zero", [0, np.zeros(1, f32)], ids=["host", "device"])
def test_a_zero_alpha_does_not_read_the_factors(backend, zero):
    a, b, c = poisoned((40, 64), f16), poisoned((64, 72), f16), normal((40, 72), f16)
    np.testing.assert_array_equal(backend.matmul(a, b, alpha=zero, c=c), c)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_nan_and_infinity_come_out_where_they_should(backend, activation):
    a, b = factors(40, 40, 35, f16, fill=small_integers)
    a[3, 34], a[39, 0], b[7, 39], b[34, 5] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = ACTIVATIONS[activation]((a.astype(f64)[:, :, None] * b.astype(f64)).sum(axis=1))
    np.testing.assert_array_equal(backend.matmul(a, b, activation=activation), expected)


def test_out_may_be_c(backend):
    a, b = factors(70, 88, 32, f16)
    c = normal((70, 88), f16)
    before = c.copy()
    assert_product(backend.matmul(a, b, c=c, beta=2, out=c), a, b, c=before, beta=2)


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("overlap", "dtype", "split_k"),
    [
        *(("a", f16, None), ("a", f64, 2), ("b", f16, 2), ("b", f64, None)),
        *(("shifted c", f16, None), ("shifted c", f16, 2), ("transposed c", f64, 2), ("bias", f16, None)),
    ],
)
def test_out_may_overlap_what_is_read(backend, dtype, overlap, split_k):
    side = 72 if backend.name.startswith("sim") else 136
    memory, other = normal((side + 1, side), dtype, 1), normal((side, side), dtype, 2)
    out = memory[:side]
    a, b, terms = {
        "a": (out, other, {}),
        "b": (other, memory[1:], {}),
        "shifted c": (other, other, {"c": memory[1:]}),
        "transposed c": (other, other, {"c": out.T}),
        "bias": (other, other, {"bias": memory[0]}),
    }[overlap]
    copies = a.copy(), b.copy(), {name: term.copy() for name, term in terms.items()}
    backend.matmul(a, b, out=out, split_k=split_k, **terms)
    assert_product(out, copies[0], copies[1], **copies[2])


def test_byte_swapped_and_misaligned_arrays_work():
    a, b = factors(9, 7, 5, f32)
    packed = np.zeros((5, 7), [("tag", "u1"), ("value", "f4")])
    packed["value"] = b
    out = poisoned((9, 7), ">f4")
    assert tw.matmul(a.astype(">f4"), packed["value"], out=out) is out
    assert_product(out.astype(f32), a, b)


def test_a_new_value_of_a_scalar_gives_a_new_result():
    a, b = factors(5, 6, 7, f32)
    for alpha in (2.0, -3, np.float32(0.25), 1, 0.0, 1.0):
        assert_product(tw.matmul(a, b, alpha=alpha, bias=alpha), a, b, alpha=alpha, bias=alpha)
