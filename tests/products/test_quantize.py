"""`quantize` and `dequantize`, bit for bit against NumPy and ml_dtypes."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.arrays import libraries
from tilewright.runtime import op
from tilewright.targets import assembling_target

from ptxas import assembled
from quantized import (
    CODES,
    EACH_DEVICE,
    SCALES,
    assert_quantized,
    in_turns,
    packed,
    parts_of,
    reference,
    round_trip,
    to_device,
    to_host,
    uneven,
    values_of,
)
from support import TORCH_GPU, assert_product, bf16, capturing, f16, f32, f64, laid_out, on

KINDS = {
    "tensor": ("e4m3", None, "f32"),
    "row": ("i8", (1, -1), "f32"),
    "column": ("e5m2", (-1, 1), "f32"),
    "1x128": ("e4m3", (1, 128), "f32"),
    "128x128": ("e4m3", (128, 128), "f32"),
    "mxfp8": ("e4m3", (1, 32), "e8m0"),
    "mxfp4": ("e2m1", (1, 32), "e8m0"),
}
X, DATA = np.ones((4, 64), f32), np.ones((4, 64), np.int8)
EACH_KIND = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def poisoned_results(monkeypatch, afresh):
    """Else an allocator could hand out memory that holds the right answer from an earlier call."""

    def poisoning(allocator, byte):
        def poisoned(allocate):
            array = allocate()
            if 0 not in array.shape:
                array.reshape(-1).view(byte)[...] = 0x5A
            return array

        return lambda *arguments: partial(poisoned, allocator(*arguments))

    for library, byte in ((libraries.NumPy, np.uint8), (libraries.CuPy, np.uint8), (libraries.Torch, torch.uint8)):
        monkeypatch.setattr(library, "allocator", poisoning(library.allocator, byte))


@EACH_DEVICE
@EACH_KIND
def test_each_kind_of_block_with_edges_that_it_does_and_does_not_divide(backend, kind):
    for shape in [(256, 256), (133, 200)]:
        round_trip(backend, uneven(shape, bf16), *kind)


@on("sim:gfx942")
@pytest.mark.parametrize("name", ["column", "128x128"])
def test_waves_of_64(backend, name):
    round_trip(backend, uneven((133, 200), bf16), *KINDS[name], out=None)


@in_turns(
    "source, dtype, scale_dtype",
    [
        (f16, "i8", "e8m0"),
        (f32, "e4m3fnuz", "f32"),
        (f64, "e5m2fnuz", "e8m0"),
        (f16, "e2m3", "f32"),
        (f32, "e3m2", "e8m0"),
        (f64, "e2m1", "f32"),
    ],
)
def test_other_types_on_rows_of_odd_length(backend, source, dtype, scale_dtype):
    round_trip(backend, uneven((7, 101), source), dtype, (1, 32), scale_dtype, out=source)


@EACH_DEVICE
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((300, 520), KINDS["tensor"]),
        ((3, 70_000), KINDS["row"]),
        ((1100, 40), KINDS["column"]),
        ((700, 600), ("e4m3", (300, 400), "f32")),
    ],
)
def test_blocks_that_several_workgroups_share(backend, shape, kind):
    round_trip(backend, uneven(shape, bf16), *kind, out=None)


@in_turns("block", [(1, 1), (3, 5), (1, 1 << 30), (32, 1)])
def test_any_block_also_one_that_splits_a_packed_byte(backend, block):
    round_trip(backend, uneven((37, 22), f32), "e2m1", block, out=None)


@in_turns("block", [(16, 32), None, (-1, -1)])
def test_a_batch_has_one_scale_or_some_for_each_matrix(backend, block):
    q = round_trip(backend, uneven((3, 2, 20, 80), bf16).swapaxes(0, 1), "e4m3", block)
    assert tuple(q.scale.shape) == {None: (), (-1, -1): (2, 3, 1, 1), (16, 32): (2, 3, 2, 3)}[block]


VIEWS = {
    "offset": lambda x: x[1:, 1:-1],
    "gaps": lambda x: x[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column": lambda x: x[:, :1],
}


@in_turns("view", VIEWS, hosts=("sim:sm_80", "cpu"))
def test_any_strides(backend, view):
    round_trip(backend, VIEWS[view](uneven((20, 264), bf16)), *KINDS["1x128"], out=None)


@in_turns("name", ["tensor", "1x128", "mxfp4"])
def test_a_column_major_array_keeps_its_layout(backend, name):
    q = round_trip(backend, laid_out(uneven((40, 200), bf16), "T"), *KINDS[name])
    for array in (q.data, q.dequantize(target=backend.target)):
        assert array.stride(0) == 1 if backend.name == "torch" else array.strides[0] == array.itemsize


@EACH_DEVICE
def test_a_vector_has_a_single_scale(backend):
    assert tuple(round_trip(backend, uneven((1000,), bf16), "e4m3").scale.shape) == ()


@EACH_DEVICE
@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 8, 8)])
def test_empty_arrays(backend, shape):
    for name in ("tensor", "row", "1x128"):
        round_trip(backend, np.zeros(shape, bf16), *KINDS[name])


@EACH_DEVICE
@pytest.mark.parametrize("scale_dtype", SCALES)
def test_the_whole_range_of_f32_and_blocks_that_are_zero_or_not_finite(backend, scale_dtype):
    x = (np.clip(uneven((282, 64), f64), -1.99, 1.99) * 2.0 ** np.arange(-154, 128)[:, None]).astype(f32)
    x[100, :32], x[101, 3], x[102, 40], x[103, 63], x[104, 5] = 0, np.nan, np.inf, -np.inf, -0.0
    x[-1, 0] = np.finfo(f32).max
    values = values_of(round_trip(backend, x, "e4m3", (1, 32), scale_dtype), f32)
    assert not values[100, :32].any()
    assert np.array_equal(~np.isfinite(values), (~np.isfinite(x)).reshape(-1, 2, 32).any(-1).repeat(32, -1))


@EACH_DEVICE
def test_a_nan_reaches_a_scale_that_is_found_in_parts(backend):
    x = uneven((300, 520), bf16)
    x[-1, -1] = np.nan
    assert np.isnan(parts_of(round_trip(backend, x, "e4m3", out=None))[1])


@EACH_DEVICE
@pytest.mark.parametrize("exponent", [0, -116, 100])
def test_ties_round_as_after_a_true_division(backend, exponent):
    """Multiplying by the scale's reciprocal would put some of these on the wrong side."""
    largest = np.linspace(1, 2, 64, dtype=f32)[:, None] * f32(2.0**exponent)
    x = np.hstack([largest, (np.arange(127, dtype=f32) + 0.5) * (largest / 127)])
    round_trip(backend, x, *KINDS["row"], out=None)


def test_without_a_search_mx_scales_follow_the_largest_exponent_and_values_saturate():
    x = np.zeros((3, 32), f32)
    x[0, :4], x[1, :2] = [7.9, -1, 0.25, 0.75], [0.125, 0.0625]
    q = tw.quantize(x, "fp4", block=(1, 32), scale_dtype="e8m0", search=False)
    assert q.scale.view(np.uint8).tolist() == [[127], [122], [0]]
    assert (q.data.dtype, q.data.shape, q.data[0, :2].tolist()) == (np.uint8, (3, 16), [0xA7, 0x20])


@on(TORCH_GPU)
@EACH_KIND
@pytest.mark.parametrize(("shape", "layout"), [((300, 7168), "N"), ((2051, 1030), "N"), ((1024, 1536), "T")])
def test_large_arrays(backend, kind, shape, layout):
    round_trip(backend, laid_out(uneven(shape, bf16), layout), *kind, out=bf16)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, (1, 128)])
def test_more_than_two_billion_values(block):
    x = torch.ones((32772, 65536), dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 448
    q = tw.quantize(x, "e4m3", block=block)
    assert q.scale.reshape(-1)[-1] == 1
    assert torch.equal(q.dequantize("bf16"), x)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, (1, 128)])
def test_calls_follow_streams_and_may_be_captured(block):
    host, stream, graph = uneven((520, 1024), f32), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, fresh = torch.zeros(host.shape, device="cuda"), torch.from_numpy(host).cuda()
    with capturing(graph):
        captured = tw.quantize(x, "e4m3", block=block)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.copy_(fresh)
        current = tw.quantize(x, "e4m3", block=block)
        graph.replay()
    named = tw.quantize(x, "e4m3", block=block, stream=stream)
    stream.synchronize()
    for q in (captured, current, named):
        assert_quantized(q, host, "e4m3", block)


@pytest.mark.parametrize(("chip", "name"), [("sm_90", "column"), ("sm_90", "mxfp4"), ("sm_80", "1x128")])
def test_kernels_assemble_without_spills(chip, name, monkeypatch, tmp_path):
    target, (dtype, block, scale_dtype), kernels = assembling_target(chip), KINDS[name], []

    def prepare(schedule, *_):
        kernels.extend(launch.kernel for launch in schedule.launches)
        return lambda values, stream: None

    monkeypatch.setattr(
        op, "find_target", lambda *_: SimpleNamespace(chip=target.chip, prepare=prepare, read_back=lambda *_: None)
    )
    tw.quantize(np.zeros((1024, 4096), bf16), dtype, block=block, scale_dtype=scale_dtype).dequantize(bf16)
    assert "ld.global.v" in assembled(target, kernels, tmp_path)


def lender(name):
    """A function that gives a NumPy array to a library."""
    if name == "torch":
        return torch.from_numpy
    jax = pytest.importorskip("jax")
    return lambda x: jax.device_put(x, jax.devices(name.removeprefix("jax:"))[0])


@pytest.mark.parametrize("library", ["torch", "jax:cpu", pytest.param("jax:gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "types"),
    [
        (("e4m3", None, "f32"), ("float8_e4m3fn", "float32")),
        (("e3m2", (1, 32), "e8m0"), ("uint8", "float8_e8m0fnu")),
    ],
)
def test_results_are_of_the_same_library_and_are_bytes_where_it_lacks_a_type(library, kind, types):
    put, (dtype, block, scale_dtype), hosts = lender(library), kind, [uneven((9, 64), f32, seed) for seed in (1, 2)]
    first, second = (tw.quantize(put(x), dtype, block=block, scale_dtype=scale_dtype) for x in hosts)
    for q, x in zip((first, second), hosts, strict=True):
        assert type(q.data) is type(q.scale) is type(put(x))
        assert tuple(str(part.dtype).removeprefix("torch.") for part in (q.data, q.scale)) == types
        assert_quantized(q, x, *kind)
    assert np.array_equal(to_host(first.T.dequantize(), f32), values_of(first, f32).T)
    if block is None:
        assert_product(to_host(tw.matmul(put(hosts[1]), first.T), f32), hosts[1], values_of(first, f32).T)


def test_a_byte_swapped_array_is_copied_first():
    x = uneven((9, 64), f32)
    assert_quantized(tw.quantize(x.astype(">f4"), "e4m3"), x, "e4m3")


@in_turns(
    "dtype, block, scale_type, packed_axis",
    [("i8", (32, 1), f16, -1), ("e2m1", (1, 16), CODES["e4m3"], -1), ("e2m1", (32, 1), SCALES["e8m0"], -2)],
)
def test_a_users_own_codes_and_scales_dequantize(backend, dtype, block, scale_type, packed_axis):
    codes, scale = reference(uneven((2, 70, 48), f32), dtype, block)
    scale = scale[0].astype(scale_type)  # which both matrices share
    data = packed(codes, packed_axis) if dtype == "e2m1" else codes
    q = to_device(backend, tw.Quantized(data, scale, block, packed_axis=packed_axis))
    wanted = codes.astype(f32) * scale.astype(f32).repeat(block[0], 0).repeat(block[1], 1)[:70]
    assert (q.shape, q.T.shape, q.T.block, q.T.T.block) == ((2, 70, 48), (2, 48, 70), block[::-1], block)
    assert np.array_equal(to_host(q.dequantize(target=backend.target), f32), wanted)
    assert np.array_equal(to_host(q.T.dequantize(target=backend.target), f32), wanted.mT)


@on(TORCH_GPU)
def test_a_scale_on_another_device_is_refused(backend):
    with pytest.raises(ValueError, match=r"q\.scale is on cpu but q is on cuda:0"):
        tw.Quantized(to_device(backend, DATA), torch.tensor(1.0)).dequantize()


@pytest.mark.parametrize(
    ("scale", "block", "shape"),
    [(f32(2), None, ()), (X[:1, :1], None, ()), (X[:, 0], (1, -1), (4, 1)), (X[0], (-1, 1), (1, 64))],
)
def test_a_scale_may_have_or_lack_axes_of_size_one(scale, block, shape):
    assert tw.Quantized(DATA, scale, block).scale.shape == shape


def test_torchs_packed_fp4_is_taken_as_it_is():
    data = torch.full((4, 16), 0x72, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    q = tw.Quantized(data, torch.full((4, 1), 128, dtype=torch.uint8), (1, 32))
    assert q.dequantize().tolist() == [[2, 12] * 16] * 4


def test_a_quantized_array_can_be_copied_but_not_changed():
    q = tw.Quantized(DATA, X[:, :2].copy(), (1, 32))
    for other in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert repr(other) == "Quantized(shape=(4, 64), dtype=i8, block=(1, 32), scales=f32)"
    with pytest.raises(AttributeError, match="scale"):
        q.scale = X
    q.scale.resize((2, 4))
    with pytest.raises(ValueError, match="no longer fits"):
        q.dequantize()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.quantize([1.0], "e4m3"), TypeError, "x must be a NumPy"),
        (lambda: tw.quantize(DATA, "e4m3"), TypeError, "x has the unsupported type int8: use f16"),
        (lambda: tw.quantize(np.ones((), f32), "e4m3"), ValueError, "x is a scalar"),
        (lambda: tw.quantize(torch.ones(4, requires_grad=True), "e4m3"), TypeError, "x requires grad"),
        (lambda: tw.quantize(X, "f16"), TypeError, "dtype has the unsupported type float16: use i8, e4m3"),
        (lambda: tw.quantize(X, ["e4m3"]), TypeError, "dtype has the unsupported type"),
        (lambda: tw.quantize(X, "e4m3", scale_dtype="f64"), TypeError, "scale_dtype has .*: use f32, bf16"),
        (lambda: tw.quantize(X, "e4m3", block=32), TypeError, "block must be None, or rows and columns"),
        (lambda: tw.quantize(X, "e4m3", block=(1, 32.0)), TypeError, "block must be None"),
        (lambda: tw.quantize(X, "e4m3", block=(1, 0)), ValueError, "the sides of a block are from 1"),
        (lambda: tw.quantize(X[0], "e4m3", block=(1, 32)), ValueError, "blocks are cut from matrices"),
        (lambda: tw.quantize(X, "e4m3", target="cuda"), ValueError, "these are on cpu"),
        (lambda: tw.quantize(X, "e4m3", stream=1), ValueError, "stream is for arrays on a GPU"),
        (lambda: tw.Quantized(X, f32(1)), TypeError, "data has the unsupported type float32"),
        (lambda: tw.Quantized(np.ones((), np.int8), f32(1)), ValueError, "data is a scalar"),
        (lambda: tw.Quantized(DATA, 1.0), TypeError, "scale must be a NumPy"),
        (lambda: tw.Quantized(DATA, torch.tensor(1.0)), TypeError, "scale is a torch array but data is a NumPy one"),
        (lambda: tw.Quantized(DATA, np.int32(1)), TypeError, "scale has the unsupported type int32"),
        (lambda: tw.Quantized(DATA, X[:2, :4], (1, 32)), ValueError, r"need a scale of shape \(4, 2\), not \(2, 4\)"),
        (lambda: tw.Quantized(DATA, X[:, :1]), ValueError, r"block=None need a scale of shape \(\)"),
        (lambda: tw.Quantized(DATA.view("u1"), DATA.view("u1"), (1, 32)), ValueError, r"two to a byte, .* \(4, 4\)"),
        (lambda: tw.Quantized(DATA, f32(1), dtype="e4m3"), TypeError, "data holds i8 but dtype is e4m3"),
        (lambda: tw.Quantized(DATA, f32(1), packed_axis=0), ValueError, "packed_axis is -1, or -2"),
        (lambda: tw.Quantized(DATA, f32(1)).dequantize("i8"), TypeError, "dtype has the unsupported type int8"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
