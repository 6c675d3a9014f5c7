"""Arrays that would take a kernel to memory that is not theirs. Each operation gives the right result, or refuses."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch._subclasses.fake_tensor import FakeTensorMode

import tilewright as tw
from tilewright.arrays.in_flight import InFlight

from support import f32, poisoned, run_python

ONES = np.ones((4, 4), f32)
# Each takes a 4x4 array as its last argument, and gives this first element if that holds ones.
READERS = {
    "matmul": (lambda good, x: tw.matmul(good, x), 4),
    "c": (lambda good, x: tw.matmul(good, good, c=x), 5),
    "plan": (lambda good, x: tw.plan(good, good)(good, x), 4),
    "instances": (lambda good, x: np.array(tw.instances(good, x)[0].supported), True),
    "quantize": (lambda good, x: tw.quantize(x, "i8").data, 127),
    "interaction": (lambda good, x: tw.dot_interaction(x, good[:, None])[:, 4], 4),
    "backward": (lambda good, x: tw.dot_interaction_backward(good[:, None], x)[1], 1),
}
# Each writes ones to a 4x4 array.
WRITERS = {
    "matmul": lambda good, out: tw.matmul(good, good, alpha=0.25, out=out),
    "plan": lambda good, out: tw.plan(good, good, alpha=0.25)(good, good, out=out),
    "interaction": lambda good, out: tw.dot_interaction(good[:, None], out=out),
    "backward": lambda good, out: tw.dot_interaction_backward(good[:, None], good, out=(good[:, None] * 2, out))[1],
}


def freed(offset=0, size=0, pitch=4):
    """As FSDP leaves a parameter."""
    tensor = torch.ones(offset + 4 * pitch)[offset:].view(4, pitch)[:, :4]
    tensor.untyped_storage().resize_(size)
    return tensor


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    array.flags.writeable = False
    return array


UNREADABLE = [  # most have the signature of a tensor that has just been used
    (freed, ValueError, "has no memory behind it"),
    (lambda: freed(offset=4), ValueError, "has no memory behind it"),
    (lambda: freed(size=64, pitch=77), ValueError, "or too little"),
    (lambda: torch._efficientzerotensor(4, 4), ValueError, "has no memory behind it"),
    (lambda: torch._to_functional_tensor(torch.ones(4, 4)), ValueError, "has no memory behind it"),
    (lambda: torch.ones(4, 4, device="meta"), TypeError, "is on meta"),
    (lambda: torch.ones(4, 4).to_sparse(), TypeError, "is a sparse or nested tensor"),
    (lambda: torch.ones(4, 4).to_sparse_csr(), TypeError, "is a sparse or nested tensor"),
    (lambda: torch.masked.masked_tensor(torch.ones(4, 4), torch.ones(4, 4) > 0), TypeError, "wraps its data"),
    (lambda: np.ma.masked_array(ONES), TypeError, "is a masked array"),
    (lambda: SimpleNamespace(shape=(4, 4), dtype=ONES.dtype, data=ONES, nnz=16), TypeError, "must be a NumPy"),
    (object, TypeError, "must be a NumPy"),
]


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype)")
@pytest.mark.parametrize("name", READERS)
def test_what_cannot_be_read_is_refused_also_on_a_warm_call(name):
    (call, first), good = READERS[name], torch.ones(4, 4)
    for make, error, message in UNREADABLE:
        assert call(good, good).flatten()[0] == first
        with pytest.raises(error, match=message):
            call(ONES if isinstance(bad := make(), np.ndarray) else good, bad)


@pytest.mark.parametrize("name", READERS)
def test_irregular_arrays_are_read_as_their_values(name):
    call, first = READERS[name]
    for x in (ONES.astype(">f4"), misaligned(ONES), read_only(ONES.copy()), torch._neg_view(-torch.ones(4, 4))):
        assert call(ONES if isinstance(x, np.ndarray) else torch.ones(4, 4), x).flatten()[0] == first


@pytest.mark.parametrize("name", WRITERS)
def test_irregular_results_get_their_values(name):
    blank = poisoned((4, 4), f32)
    for out in (blank.astype(">f4"), misaligned(blank), torch._neg_view(torch.tensor(blank))):
        assert WRITERS[name](ONES if isinstance(out, np.ndarray) else torch.ones(4, 4), out) is out
        assert (out == 1).all()


@pytest.mark.parametrize("name", WRITERS)
def test_the_copy_of_an_irregular_result_does_not_hide_its_faults(name):
    for out, message in (
        (read_only(np.full((4, 4), 7, ">f4")), "is read-only"),
        (as_strided(np.full(7, 7, ">f4"), (4, 4), (4, 4)), "may share memory"),
        (as_strided(np.zeros(16, f32), (4, 4), (16, 2)), "may share memory"),
        (torch._neg_view(torch.ones(4).expand(4, 4)), "may share memory"),
    ):
        before = out.tolist()
        with pytest.raises(ValueError, match=message):
            WRITERS[name](ONES if isinstance(out, np.ndarray) else torch.ones(4, 4), out)
        assert out.tolist() == before


@pytest.mark.parametrize("name", WRITERS)
def test_a_result_without_memory_is_refused_on_a_warm_call(name):
    assert (WRITERS[name](torch.ones(4, 4), torch.zeros(4, 4)) == 1).all()
    with pytest.raises(ValueError, match="has no memory behind it"):
        WRITERS[name](torch.ones(4, 4), freed())


def test_a_result_that_torch_only_pretends_to_allocate_is_not_written():
    ones = torch.ones(4, 4)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="FakeTensorMode is active"):
        tw.matmul(ones, ones)


def test_a_lent_array_without_memory_is_refused():
    class Foreign:
        __dlpack__, __dlpack_device__ = freed().__dlpack__, freed().__dlpack_device__

    # torch 2.8 refuses to lend it.
    with pytest.raises((ValueError, RuntimeError), match=r"a has no memory behind it|storage of size 0"):
        tw.matmul(Foreign(), Foreign())


def test_the_two_gradients_may_interleave_but_not_share_memory():
    both = poisoned((4, 2, 4), f32)
    with pytest.raises(ValueError, match="grad_x and grad_dense share memory"):
        tw.dot_interaction_backward(ONES[:, None], ONES, out=(both[:, :1], both[:, 0]))
    assert np.isnan(both).all()
    tw.dot_interaction_backward(ONES[:, None], ONES, out=(both[:, :1], both[:, 1]))
    assert (both == [[0], [1]]).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda q: q.data.resize_(5000, 4, 4),
        lambda q: q.scale.unsqueeze_(0),
        lambda q: setattr(q.scale, "data", q.scale.to(torch.uint8)),
        lambda q: setattr(q.data, "data", q.data.float()),
    ],
    ids=["batch", "rank", "scale_type", "data_type"],
)
def test_a_quantized_array_whose_parts_were_changed_in_place_is_refused(change):
    change(q := tw.Quantized(torch.ones(2, 4, 4, dtype=torch.int8), torch.ones(2, 4, 1), (1, -1)))
    for call in (q.dequantize, lambda: tw.matmul(q, torch.ones(4, 4)), lambda: tw.plan(torch.ones(4, 4), q)):
        with pytest.raises(ValueError, match="no longer fits its data"):
            call()


def test_a_bound_plan_follows_a_tensor_to_other_memory_and_checks_it_again():
    a, b, out = torch.ones(4, 4), torch.ones(4, 4), torch.zeros(4, 4)
    bound = tw.plan(a, b).bind(a, b, out=out)
    a.data, out.data = torch.full((4, 4), 2.0), torch.zeros(4, 4)
    assert bound() is out
    assert (out == 8).all()
    b.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="b has no memory behind it"):
        bound()
    b.untyped_storage().resize_(64)
    b.fill_(3)
    a.resize_(4000, 4)
    with pytest.raises(ValueError, match=r"out has shape \(4, 4\)"):
        bound()
    assert (out == 8).all()
    assert (a.resize_(4, 4) == 2).all()
    assert (bound() == 24).all()


def test_numpy_cannot_resize_what_a_plan_is_bound_to():
    a, block = ONES.copy(), np.ones((8, 4), f32)
    bound = tw.plan(a, a).bind(a, block[4:])
    for array in (a, block, bound()):
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize((1, 1), refcheck=False)
    assert (bound() == 4).all()


def test_a_bound_plan_reads_a_scalar_array_at_each_call():
    bound = tw.plan(ONES, ONES).bind(ONES, ONES, alpha=(alpha := np.array(1, f32)))
    alpha[...] = 0.25
    assert (bound() == 1).all()


def test_arrays_in_flight_are_kept_until_their_stream_is_done():
    flight, array, done = InFlight(), ONES.copy(), []
    alive = weakref.ref(array)
    flight.keep([array], until=lambda: bool(done))
    del array
    flight.keep([], until=bool)
    assert alive() is not None
    done.append(True)
    flight.keep([], until=bool)
    assert alive() is None


def giant(*shape, dtype=f32):
    return np.broadcast_to(np.ones((), dtype), shape)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.matmul(giant(1 << 30, 4), giant(4, 1 << 30)), MemoryError, "Unable to allocate"),
        (lambda: tw.matmul(giant(1 << 40, 4), giant(4, 1 << 40)), ValueError, "too big"),
        (lambda: tw.matmul(giant(1, 1 << 58, dtype=">f4"), giant(1 << 58, 1)), MemoryError, "Unable to allocate"),
        (lambda: tw.plan(giant(1, 1 << 31), giant(1 << 31, 1), target="sim:sm_80"), ValueError, "at most 2147418112"),
        (lambda: tw.plan(giant(1 << 30, 1), giant(1, 1 << 30), target="sim:gfx942"), ValueError, "at most 2147418112"),
        (lambda: tw.dot_interaction(giant(1 << 55, 1, 4)), MemoryError, "Unable to allocate"),
        (lambda: tw.dot_interaction(giant(1 << 31, 1, 4), target="sim:sm_80"), ValueError, "at most 2147418112"),
        (lambda: tw.quantize(giant(1 << 30, 1 << 30), "i8", target="sim:sm_80"), MemoryError, "Unable to allocate"),
    ],
)
def test_sizes_past_a_limit_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert (tw.matmul(ONES, ONES) == 4).all()


OUT_OF_MEMORY = """
import mmap, resource, numpy as np, tilewright as tw

a, b, x = np.ones((2048, 8), "f4"), np.ones((8, 2048), "f4"), np.ones((1 << 20, 1, 4), "f4")
out = np.ones((2048, 2048), "f4")
codes = tw.Quantized(np.ones((2048, 2048), "i1"), np.ones((), "f4"))
calls = {
    "result": lambda: tw.matmul(a, b),
    "workspace": lambda: tw.matmul(out[:, :8], b, out=out),
    "copy": lambda: tw.matmul(a, b, out=out.view(">f4")),
    "dequantize": codes.dequantize,
    "interaction": lambda: tw.dot_interaction(x),
}
for call in calls.values():  # LLVM cannot recover from a failed allocation, so it has its turn first
    call()
out[...] = 1
limits = resource.getrlimit(resource.RLIMIT_AS)
in_use = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (in_use + (8 << 20), limits[1]))
for name, call in calls.items():
    try:
        call()
    except MemoryError:
        print(name)
resource.setrlimit(resource.RLIMIT_AS, limits)
assert (out == 1).all()
print(*(float(calls[name]().min()) for name in ("result", "workspace", "dequantize", "interaction")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_memory_running_out_leaves_out_untouched_and_the_library_usable(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")  # else malloc keeps what the first calls freed
    *refused, results = run_python(OUT_OF_MEMORY).splitlines()
    assert refused == ["result", "workspace", "copy", "dequantize", "interaction"]
    assert results == "8.0 8.0 1.0 1.0"
