"""On a real GPU: arrays on the wrong device, arrays that are dropped in flight, and memory running out."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.targets import running_target

from support import f32

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

SIDE, BUSY_CYCLES = 96, 400_000_000
OPERATIONS = {  # on a matrix of ones, with what every element of the result then is
    "matmul": (lambda x, stream: tw.matmul(x, x, stream=stream), SIDE),
    "bound": (lambda x, stream: tw.plan(x, x).bind(x, x, stream=stream)(), SIDE),
    "quantize": (lambda x, stream: tw.quantize(x, "i8", block=(1, -1), stream=stream).data, 127),
    "interaction": (lambda x, stream: tw.dot_interaction(x[:, None], stream=stream), 1),
}


def ones(*shape):
    return torch.ones(shape, device="cuda")


def test_an_array_on_the_host_is_refused_in_every_place_also_on_a_warm_call():
    x, host, out = ones(4, 4), torch.ones(4, 4), ones(4, 4)
    codes, plan = x.to(torch.int8), tw.plan(x, x)
    for call in (
        lambda other: tw.matmul(x, other, out=out),
        lambda other: tw.matmul(x, x, c=other, out=out),
        lambda other: tw.matmul(x, x, alpha=other[0, :1], out=out),
        lambda other: tw.matmul(x, x, out=other),
        lambda other: plan(other, other),
        lambda other: plan.bind(x, other, out=out)(),
        lambda other: tw.matmul(tw.Quantized(codes, other[0, 0]), x, out=out),
        lambda other: tw.dot_interaction(x[:, None], out=other),
        lambda other: tw.dot_interaction_backward(x[:, None], other),
    ):
        call(ones(4, 4))
        out.fill_(-1)
        with pytest.raises(ValueError, match="on cpu"):
            call(host)
        assert (out == -1).all()
        assert (host == 1).all()


def test_a_tensor_whose_storage_was_freed_is_refused_on_a_warm_call():
    a, b = ones(8, 8), ones(8, 8)
    calls = lambda: tw.matmul(a, b), tw.plan(a, b).bind(a, b)
    assert all((call() == 8).all() for call in calls)
    b.untyped_storage().resize_(0)
    for call in calls:
        with pytest.raises(ValueError, match="b has no memory behind it"):
            call()
    assert (tw.matmul(a, a) == 8).all()


@pytest.mark.parametrize("by_handle", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_tensor_may_be_dropped_while_another_stream_has_yet_to_read_it(name, by_handle):
    (call, expected), side = OPERATIONS[name], torch.cuda.Stream()
    stream, x = side.cuda_stream if by_handle else side, ones(SIDE, SIDE)
    call(ones(SIDE, SIDE), stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
    result, address = call(x, stream), x.data_ptr()
    del x
    usurpers, is_pending = [ones(SIDE, SIDE).zero_() for _ in range(8)], not side.query()
    torch.cuda.synchronize()
    assert not is_pending or address not in [each.data_ptr() for each in usurpers]
    assert (result == expected).all()


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_cupy_array_may_be_dropped_while_another_stream_has_yet_to_read_it(name):
    cupy = pytest.importorskip("cupy")
    (call, expected), side = OPERATIONS[name], cupy.cuda.Stream(non_blocking=True)
    x = cupy.ones((SIDE, SIDE), f32)
    call(cupy.ones((SIDE, SIDE), f32), side)
    cupy.cuda.Device().synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        torch.cuda._sleep(BUSY_CYCLES)
    result, address = call(x, side), x.data.ptr
    del x
    usurpers = [cupy.zeros((SIDE, SIDE), f32) for _ in range(8)]
    cupy.cuda.Device().synchronize()
    assert address not in [each.data.ptr for each in usurpers]
    np.testing.assert_array_equal(result.get(), expected)


def test_a_named_stream_may_be_one_that_is_being_captured():
    x, side = ones(SIDE, SIDE), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side, capture_error_mode="thread_local"):
        results = [tw.matmul(x, x, stream=stream) for stream in (side, side.cuda_stream)]
    graph.replay()
    assert all((each == SIDE).all() for each in results)


def test_a_result_that_does_not_fit_is_torchs_error():
    """Under a cap far below the card's size, so that nothing large is allocated."""
    column, total = ones(1, 1).expand(1 << 17, 1), torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min((torch.cuda.memory_reserved() + (64 << 20)) / total, 1.0))
    try:
        with pytest.raises(torch.OutOfMemoryError):
            tw.matmul(column, column.T)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (tw.matmul(column[:8], column[:8].T) == 1).all()


def test_a_workspace_that_does_not_fit_leaves_out_untouched(monkeypatch):
    def refuse(size, stream):
        raise MemoryError("the GPU is out of memory")

    square = ones(4200, 4200)  # as `out` over `a`, it needs more workspace than streams keep
    a, b = square[:, :8], ones(8, 4200)
    with monkeypatch.context() as patch:
        patch.setattr(running_target("cuda").driver, "allocate", refuse)
        with pytest.raises(MemoryError):
            tw.matmul(a, b, out=square)
    assert (square == 1).all()
    assert (tw.matmul(a, b, out=square) == 8).all()
