"""Grouped products, against a loop of products in f64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.products.grouped import GroupedMatmul
from tilewright.runtime.dispatch import run

from exact_weights import SCHEMES, exact_weight, placed
from quantized import spread, to_device
from support import (
    SIMULATORS,
    SMALL_HOPPER,
    TORCH_GPU,
    assert_product,
    bf16,
    capturing,
    e4m3,
    f16,
    f32,
    f64,
    laid_out,
    normal,
    on,
    poisoned,
    small_integers,
    widened,
)

EVERYWHERE = on("cpu", "sim:sm_80", SMALL_HOPPER, TORCH_GPU)
SIZES = [5, 0, 131, 1, 0, 40]


def grouped(backend, a, b, shape, dtype=f32, **options):
    """Into a poisoned result."""
    given = {name: to_device(backend, x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    a, b = (to_device(backend, x) if isinstance(x, np.ndarray) else x for x in (a, b))
    out = tw.grouped_matmul(a, b, out=to_device(backend, poisoned(shape, dtype)), target=backend.target, **given)
    return backend._get(out) if backend.is_gpu else out


def stretches(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def by_rows(a, b, sizes, bias=None):
    expected = np.zeros((len(a), b.shape[-1]))
    for number, rows in enumerate(stretches(sizes)):
        expected[rows] = widened(a[rows]) @ widened(b[number]) + (0 if bias is None else widened(bias[number]))
    return expected


def by_depth(a, b, sizes):
    return np.stack([widened(a[:, each]) @ widened(b[each]) for each in stretches(sizes)])


def tokens(sizes, spare, width, dtype, seed=0):
    """Small integers, and NaN in the rows past the last group."""
    x = small_integers((sum(sizes) + spare, width), dtype, seed)
    x[sum(sizes) :] = np.nan
    return x


def table(sizes, name="sizes", dtype=np.int32):
    return {name: (np.cumsum(sizes) if name == "ends" else np.array(sizes)).astype(dtype)}


def check_drawn_groups(backend, data, most):
    sizes = data.draw(st.lists(st.just(0) | st.integers(1, 9) | st.integers(1, most), min_size=1, max_size=7))
    spare, (n, k) = data.draw(st.sampled_from([0, 3, 70])), data.draw(st.sampled_from([(72, 136), (40, 24), (19, 35)]))
    dtype, layout = data.draw(st.sampled_from([(bf16, "NT"), (f16, "NN"), (f32, "NT"), (f32, "TN")]))
    where = table(sizes, *data.draw(st.sampled_from([("sizes", np.int32), ("ends", np.int64)])))
    x = laid_out(tokens(sizes, spare, k, dtype), layout[0])
    if data.draw(st.booleans(), label="cuts K"):
        upstream = tokens(sizes, spare, n, dtype, 1)
        out, expected = grouped(backend, x.T, upstream, (len(sizes), k, n), **where), by_depth(x.T, upstream, sizes)
    else:
        w, bias = laid_out(small_integers((len(sizes), k, n), dtype), layout[1]), small_integers((len(sizes), n), f32)
        out, expected = grouped(backend, x, w, (len(x), n), bias=bias, **where), by_rows(x, w, sizes, bias)
    np.testing.assert_array_equal(out, expected)


@on("cpu", TORCH_GPU)
@settings(max_examples=20)
@given(data=st.data())
def test_drawn_groups(backend, data):
    check_drawn_groups(backend, data, 300)


@on(*SIMULATORS, SMALL_HOPPER)
@settings(max_examples=8)
@given(data=st.data())
def test_drawn_groups_in_the_simulator(backend, data):
    check_drawn_groups(backend, data, 70)


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(
    ("instance", "out_type"),
    [
        ("hopper_128x128", bf16),
        ("hopper_128x96_swapped", f32),
        ("hopper_64x128_pingpong_pairn", bf16),
        ("hopper_128x256_pairm", f32),
        ("hopper_sliced_16x64", bf16),
        ("tiled_64x64x64B_w2x2x1", f32),
    ],
)
def test_each_family_cuts_rows(backend, instance, out_type):
    x, w = tokens(SIZES, 150, 136, bf16), small_integers((len(SIZES), 152, 136), bf16).mT
    out = grouped(backend, x, w, (len(x), 152), out_type, instance=instance, **table(SIZES))
    np.testing.assert_array_equal(widened(out), widened(by_rows(x, w, SIZES).astype(out_type)))


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize("instance", ["hopper_128x128", "hopper_128x128_pingpong_pairn", "tiled_64x64x64B_w2x2x1"])
def test_each_family_cuts_k(backend, instance):
    x, upstream = tokens(SIZES, 20, 136, bf16), tokens(SIZES, 20, 72, bf16, 1)
    out = grouped(backend, x.T, upstream, (len(SIZES), 136, 72), instance=instance, **table(SIZES, "ends"))
    np.testing.assert_array_equal(out, by_depth(x.T, upstream, SIZES))


@on(SMALL_HOPPER, TORCH_GPU)
def test_hopper_takes_groups_of_f32_in_pieces(backend):
    x, w = tokens([70, 0, 9], 3, 40, f32), small_integers((3, 40, 24), f32)
    out = grouped(backend, x, w, (82, 24), instance="hopper_128x64", **table([70, 0, 9]))
    np.testing.assert_array_equal(out, by_rows(x, w, [70, 0, 9]))


@EVERYWHERE
def test_random_data_with_an_epilogue_and_slices_of_k(backend):
    x, w, bias = normal((30, 520), f16), normal((3, 520, 24), f16), normal((3, 24), f32)
    out = grouped(backend, x, w, (30, 24), bias=bias, activation="sigmoid", split_k=3, **table([7, 0, 20]))
    for number, rows in enumerate(stretches([7, 0, 20])):
        assert_product(out[rows], x[rows], w[number], bias=bias[number], activation="sigmoid")
    assert (out[27:] == 0).all()


@pytest.mark.parametrize(
    ("backend", "name", "instance"),
    [
        ("cpu", "uint4", None),
        (SMALL_HOPPER, "mxfp4", "hopper_decoding_sliced_16x64"),
        (SMALL_HOPPER, "int8", "hopper_decoding_128x128"),
        (SMALL_HOPPER, "int4", "hopper_decoding_256x16"),
        ("sim:sm_80", "int4", "direct_8x32_w4"),
        ("sim:gfx942", "nvfp4", "tiled_64x64x64B_w2x2x1"),
        *(pytest.param("torch", name, None, marks=pytest.mark.gpu) for name in SCHEMES),
    ],
    indirect=["backend"],
)
def test_quantised_weights(backend, name, instance):
    sizes, (q, values) = [3, 0, 18], exact_weight(name, (3, 72, 256))
    there, q = placed(backend, x := tokens(sizes, 4, 256, SCHEMES[name].activations), q)
    out = grouped(backend, there, q.T, (25, 72), instance=instance, **table(sizes))
    np.testing.assert_array_equal(out, by_rows(x, values.mT, sizes))


@EVERYWHERE
def test_fp8_with_block_scales(backend):
    sizes, draw = [70, 0, 133], np.random.default_rng(0)
    x, w = tokens(sizes, 5, 256, e4m3), small_integers((3, 136, 256), e4m3)
    of_x, of_w = ((2.0 ** draw.integers(-2, 3, shape)).astype(f32) for shape in ((208, 2), (3, 2, 2)))
    qx, qw = (to_device(backend, tw.Quantized(*each)) for each in ((x, of_x, (1, 128)), (w, of_w, (128, 128))))
    instance = "hopper_128x128" if backend.name == SMALL_HOPPER else None
    x, w = widened(x) * spread(of_x, (1, 128), x.shape), widened(w) * spread(of_w, (128, 128), w.shape)
    out = grouped(backend, qx, qw.T, (208, 136), instance=instance, **table(sizes))
    np.testing.assert_array_equal(out, by_rows(x, w.mT, sizes))


@on(SMALL_HOPPER, "sim:gfx942", TORCH_GPU)
@pytest.mark.parametrize(
    ("name", "entries", "sizes"),
    [("sizes", [9, -4, 2**31 - 1, 3], [9, 0, 31, 0]), ("ends", [-7, 12, 5, 2**31 - 1], [0, 12, 0, 28])],
)
def test_a_hostile_table_touches_nothing_outside_the_operands(backend, name, entries, sizes):
    """The simulator checks every access."""
    x, w, where = small_integers((40, 64), bf16), small_integers((4, 64, 24), bf16), {name: np.int32(entries)}
    np.testing.assert_array_equal(grouped(backend, x, w, (40, 24), **where), by_rows(x, w, sizes))
    np.testing.assert_array_equal(grouped(backend, x.T, x, (4, 64, 64), **where), by_depth(x.T, x, sizes))


@on("sim:sm_80", "sim:gfx942", TORCH_GPU)
@pytest.mark.every_simulator
@pytest.mark.parametrize("name", ["sizes", "ends"])
def test_a_wave_finds_groups_at_every_lane_and_past_its_last(backend, name):
    sizes = [{0: 2, 31: 1, 32: 17, 63: 1, 64: 3, 127: 2}.get(number, 0) for number in range(128)]
    x, w = tokens(sizes, 2, 16, bf16), small_integers((len(sizes), 16, 8), bf16)
    out = grouped(backend, x, w, (len(x), 8), **table(sizes, name))
    np.testing.assert_array_equal(out, by_rows(x, w, sizes))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("backend", "name", "instance"),
    [
        ("cpu", None, None),
        ("cpu", "int4", None),
        (SMALL_HOPPER, None, "hopper_sliced_16x64"),
        (SMALL_HOPPER, None, "hopper_128x96_swapped"),
        (SMALL_HOPPER, None, "hopper_128x128_pingpong"),
        (SMALL_HOPPER, "mxfp4", "hopper_decoding_sliced_16x64"),
        ("sim:sm_80", "int4", "direct_8x32_w4"),
        ("sim:gfx942", None, None),
        *(pytest.param("torch", name, None, marks=pytest.mark.gpu) for name in (None, *SCHEMES)),
        pytest.param("torch", None, "hopper_128x128_pingpong", marks=pytest.mark.gpu),
    ],
    indirect=["backend"],
)
def test_each_id_names_the_matrix_of_its_row(backend, name, instance, rows):
    """That is the way of one token through its experts."""
    ids, x = np.int64([2, -1, 0, 2**32, 2]), small_integers((rows, 256), SCHEMES[name].activations if name else bf16)
    w, values = exact_weight(name, (3, 72, 256)) if name else (small_integers((3, 72, 256), bf16),) * 2
    there, w = placed(backend, x, w) if name else (to_device(backend, x), to_device(backend, w))
    arrays = {"a": there, "b": w.T if name else w.mT, "out": to_device(backend, poisoned((5, 72), f32))}
    settings = (), backend.target, None, None, "default", None, False, instance
    out = run(GroupedMatmul, arrays | {"ids": to_device(backend, ids)}, (), settings)
    expected = np.einsum("tk,tnk->tn", np.broadcast_to(widened(x), (5, 256)), widened(values)[ids.clip(0, 2)])
    expected[1::2] = 0
    np.testing.assert_array_equal(backend._get(out) if backend.is_gpu else out, expected)


@on(SMALL_HOPPER, TORCH_GPU)
def test_hoppers_loader_gathers_the_rows_that_slots_name(backend):
    """Slots past the last group hold -1, as routing leaves them."""
    x, w, sizes = small_integers((70, 136), bf16), small_integers((3, 80, 136), bf16).mT, [150, 0, 55]
    slots = np.random.default_rng(0).permutation(210)
    slots[sum(sizes) :] = -1
    arrays = {"a": x, "b": w, "slots": slots.reshape(70, 3), **table(sizes, "ends", np.int64)}
    arrays = {name: to_device(backend, each) for name, each in arrays.items()}
    out = run(GroupedMatmul, arrays, (), ((), backend.target, "f32", None, "default", None, False, None))
    np.testing.assert_array_equal(backend._get(out) if backend.is_gpu else out, by_rows(x[slots // 3], w, sizes))


@on("cpu", "sim:sm_90", TORCH_GPU)
def test_batch_invariant_rows_do_not_depend_on_the_other_groups(backend):
    count = 4096 if backend.name == "cpu" or backend.is_gpu else 40
    x, w = normal((count + 1, 264), bf16), normal((3, 264, 40), bf16)
    among = grouped(backend, x, w, (count + 1, 40), batch_invariant=True, **table([9, count - 20, 12]))
    alone = grouped(backend, x[20:21], w, (1, 40), batch_invariant=True, **table([0, 1, 0]))
    assert among[20].tobytes() == alone.tobytes()


@on(TORCH_GPU)
def test_a_captured_graph_follows_the_table(backend):

    import torch

    x, w = small_integers((300, 64), bf16), small_integers((4, 64, 136), bf16)
    there, graph = [to_device(backend, each) for each in (x, w, np.int32([1, 2, 3, 4]))], torch.cuda.CUDAGraph()
    with capturing(graph):
        out = tw.grouped_matmul(*there[:2], sizes=there[2], out_dtype="f32")
    for sizes in ([0, 299, 0, 1], [70, 0, 130, 9]):
        there[2].copy_(torch.tensor(sizes))
        graph.replay()
        np.testing.assert_array_equal(backend._get(out), by_rows(x, w, sizes))


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_no_rows_and_no_depth(target):
    none, ones = np.ones((0, 4), f32), np.int32([0, 0])
    assert tw.grouped_matmul(none, np.ones((2, 4, 3), f32), sizes=ones, target=target).shape == (0, 3)
    np.testing.assert_array_equal(tw.grouped_matmul(none.T, none, sizes=ones, target=target), np.zeros((2, 4, 4)))


def test_the_result_may_lie_over_a_factor():
    x, w = small_integers((50, 16), f32), small_integers((2, 16, 16), f32)
    expected = by_rows(x, w, [20, 25])
    np.testing.assert_array_equal(tw.grouped_matmul(x, w, sizes=np.int32([20, 25]), out=x), expected)


X, W, TWO = np.ones((6, 4), f64), np.ones((2, 4, 3), f64), np.int32([2, 3])


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (X, W, {}, TypeError, "exactly one of sizes and ends"),
        (X, W, {"sizes": TWO, "ends": TWO}, TypeError, "exactly one of sizes and ends"),
        (X, W, {"sizes": TWO[:1]}, ValueError, "one element for each of b's 2 matrices"),
        (X, W, {"sizes": TWO.astype(f32)}, TypeError, "sizes"),
        (X, W.mT, {"sizes": TWO}, ValueError, "4 columns do not match b's 3 rows"),
        (X[0], W, {"sizes": TWO}, ValueError, r"takes \[T, K\] by \[G, K, N\]"),
        (X, W, {"sizes": TWO, "bias": X[:, :3]}, ValueError, "a row for each group"),
        (X, W, {"sizes": np.int32([2, -1])}, ValueError, r"sizes\[1\] is -1"),
        (X, W, {"ends": np.int32([3, 2])}, ValueError, "never fall"),
        (X, W, {"sizes": TWO + 1}, ValueError, "come to 7, but the axis that they cut has only 6"),
        (X.T, X, {"sizes": np.zeros(4097, np.int32)}, ValueError, "1 to 4096"),
        (tw.Quantized(X.astype(np.int8), X[:3, :1], (2, -1)), W, {"sizes": TWO}, ValueError, "blocks along the axis"),
        ([X], [W[0], W[1]], {}, TypeError, "equally long"),
        ([X, X], [W[0], W[1].T], {}, ValueError, "in pair 1"),
    ],
)
def test_bad_calls_are_refused(a, b, options, error, message):
    with pytest.raises(error, match=message):
        tw.grouped_matmul(a, b, **options)


def test_a_refused_table_leaves_the_result_unwritten():
    out = poisoned((6, 3), f64)
    with pytest.raises(ValueError, match="cannot be negative"):
        tw.grouped_matmul(X, W, sizes=np.int32([2, -1]), out=out)
    assert np.isnan(out).all()
