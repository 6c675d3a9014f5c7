"""Streams and graphs, on a real GPU."""

import numpy as np
import pytest

from tilewright import blas

from blas.calls import MODES, Call, put
from support import TORCH_GPU, capturing, f32, on

pytestmark = on(TORCH_GPU)
KINDS = pytest.mark.parametrize(
    ("function", "tables"), [("gemm", None), ("gemm_batched_ex", "sequence"), ("gemm_batched_ex", "addresses")]
)


@pytest.fixture
def cuda(backend):
    return pytest.importorskip("torch").cuda


def captured(cuda, function):
    graph = cuda.CUDAGraph()
    with capturing(graph):
        function()
    return graph


@KINDS
@pytest.mark.parametrize("explicit", [False, True])
def test_a_call_joins_its_stream_and_does_not_wait_for_it(backend, cuda, function, tables, explicit):
    call, stream = Call(backend, function, mode="device", tables=tables), cuda.Stream()
    call.handle.stream = stream if explicit else None
    alpha, right = call.scalar(0), call["alpha"]
    with cuda.stream(stream):
        call.run(alpha=alpha)
    cuda.synchronize()
    call.reset()
    cuda.synchronize()
    with cuda.stream(stream):
        alpha.copy_(right).zero_()  # loading a kernel for the first time may wait for the GPU
        cuda._sleep(400_000_000)
        alpha.copy_(right)
    with cuda.stream(None if explicit else stream):
        call.run(alpha=alpha)
    assert not stream.query()
    stream.synchronize()
    call.check()


def test_queued_calls_each_keep_their_own_pointers(backend, cuda):
    calls = [Call(backend, "gemm_batched", (4, 4, 4), count) for count in (5000, 20, 20, 20, 5000)]
    calls[0].run().reset()
    cuda._sleep(400_000_000)
    for call in calls:
        call.run()
    for call in calls:
        call.check()


@KINDS
@pytest.mark.parametrize("mode", MODES)
def test_a_first_call_may_be_captured(backend, cuda, function, tables, mode):
    call, other = (Call(backend, function, (23, 9, 3001), mode=mode, tables=tables) for _ in range(2))
    graph = captured(cuda, call.run)
    call.assert_untouched(call.d)
    captured(cuda, other.run).replay()
    for _ in range(2):
        other.reset().run().check()
        call.reset()
        graph.replay()
        call.check()


def test_a_graph_reads_device_scalars_when_it_is_replayed(backend, cuda):
    call = Call(backend, "gemm", mode="device", beta=np.nan)
    call["beta"].fill_(1)
    graph = captured(cuda, call.run)
    call["beta"].zero_()
    graph.replay()
    call.check()


def test_a_null_operand_waits_for_the_scalars_that_decide_its_status(backend, cuda):
    call = Call(backend, "gemm", mode="device", alpha=0)
    call["alpha"].fill_(1)
    cuda._sleep(100_000_000)
    call["alpha"].zero_()
    call.run(a=None).check()


def test_a_null_operand_cannot_be_captured_in_device_mode(backend, cuda):
    call = Call(backend, "gemm", mode="device", alpha=0)

    def refused_then_passed():
        with pytest.raises(blas.BlasError, match="capture"):
            call.run(a=None)
        call.run()

    captured(cuda, refused_then_passed).replay()
    call.check()


def test_pointers_must_be_on_the_handle_s_device(backend):
    call, on_device = Call(backend, "gemm"), Call(backend, "gemm_batched_ex", mode="device", tables="addresses")
    assert call.status(a=call.a.before) == call.status(handle=blas.Handle("cpu")) == "invalid_pointer"
    assert call.status(alpha=put(backend, np.ones(1, f32))) == "invalid_pointer"
    assert on_device.status(alpha=np.ones(1, f32)) == on_device.status(a=on_device["a"].cpu()) == "invalid_pointer"
