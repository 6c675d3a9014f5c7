"""Streams, graphs and the three libraries, on a real GPU."""

import gc
import threading

import numpy as np
import pytest

import tilewright as tw
from tilewright.targets.nvidia.device import NvidiaDevice

from support import TYPES, assert_product, capturing, f16, f32, f64, factors, from_torch, run_python

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def full(rows, columns, value, dtype=torch.bfloat16):
    return torch.full((rows, columns), value, dtype=dtype, device="cuda")


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("explicit", [False, True])
def test_torch_calls_run_in_order_on_their_stream(explicit):
    a, b, stream = full(256, 256, 0), full(256, 256, 1), torch.cuda.Stream()
    tw.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        a.fill_(1)
        out = None if explicit else tw.matmul(a, b)
    out = tw.matmul(a, b, stream=stream) if explicit else out
    stream.synchronize()
    assert (out == 256).all()


@pytest.mark.parametrize("explicit", [False, True])
def test_cupy_calls_run_in_order_on_their_stream(explicit):
    cupy = pytest.importorskip("cupy")
    a, b, stream = (cupy.zeros((256, 256), f32), cupy.ones((256, 256), f32), cupy.cuda.Stream(non_blocking=True))
    tw.matmul(a, b)
    cupy.cuda.Device().synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(50_000_000)
    with stream:
        a.fill(1)
        out = None if explicit else tw.matmul(a, b)
    out = tw.matmul(a, b, stream=stream) if explicit else out
    stream.synchronize()
    assert isinstance(out, cupy.ndarray)
    assert (out.get() == 256).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sizes", [(520, 264, 136), (33, 17, 4099)])
def test_jax_arrays(dtype, sizes):
    jax = pytest.importorskip("jax")
    a, b = factors(*sizes, dtype)
    with jax.enable_x64(dtype is f64):
        gpu = jax.devices("gpu")[0]
        x, y = jax.device_put(a, gpu) * 2, jax.device_put(b, gpu)
        out = tw.matmul(x, y, bias=y[0], activation="relu")
        assert isinstance(out, jax.Array)
        assert out.devices() == {gpu}
        assert_product(np.asarray(out), a, b, alpha=2, bias=b[0], activation="relu")


@pytest.mark.parametrize(("sizes", "split_k"), [((384, 520, 72), None), ((301, 403, 205), None), ((24, 40, 5000), 11)])
def test_a_problems_first_call_may_be_captured_by_torch(sizes, split_k):
    a, b = (torch.from_numpy(x).cuda() for x in factors(*sizes, f16))
    graph, out = captured(lambda: tw.matmul(a, b, split_k=split_k))
    for _ in range(3):
        a.normal_()
        out.fill_(torch.nan)
        graph.replay()
        assert_product(from_torch(out), from_torch(a), from_torch(b))


def test_a_programs_first_call_may_be_captured():
    script = """
import torch, tilewright as tw
a, graph = torch.ones(384, 384, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = tw.matmul(a.half(), a.half()), tw.matmul(a, a, split_k=2)
graph.replay()
print(*(each.unique().item() for each in results))
"""
    assert run_python(script).split() == ["384.0", "384.0"]


def test_a_graph_that_is_collected_while_compiling_does_not_spoil_the_capture(monkeypatch):
    a, compile_kernel = full(64, 64, 1), NvidiaDevice.binary
    garbage = [captured(lambda: a + 1)]

    def collect_and_compile(device, kernel):
        garbage.clear()
        return compile_kernel(device, kernel)

    monkeypatch.setattr(NvidiaDevice, "binary", collect_and_compile)
    graph, out = captured(lambda: tw.matmul(a, a, bias=-4, activation="relu", out_dtype="f64"))
    graph.replay()
    assert not garbage
    assert (out == 60).all()


def test_a_problems_first_call_may_be_captured_by_cupy():
    cupy = pytest.importorskip("cupy")
    a, b = factors(40, 24, 3000, f32)
    x, y, out = cupy.asarray(a), cupy.asarray(b), cupy.empty((40, 24), f32)
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        tw.matmul(x, y, out=out, split_k=13)
        graph = stream.end_capture()
        for _ in range(2):
            out.fill(np.nan)
            graph.launch()
            assert_product(out.get(), a, b)


@pytest.mark.parametrize("split_k", [8, 11, 24])
def test_captured_graphs_never_share_a_workspace(split_k):
    b, streams = full(32768, 640, 1), [torch.cuda.Stream(), torch.cuda.Stream()]
    ones, twos = full(640, 32768, 1), full(640, 32768, 2)
    first, from_ones = captured(lambda: tw.matmul(ones, b, split_k=split_k))
    second, from_twos = captured(lambda: tw.matmul(twos, b, split_k=split_k))
    wrong = [torch.zeros((), device="cuda") for _ in streams]
    torch.cuda.synchronize()
    for _ in range(20):
        for index, (graph, out) in enumerate([(first, from_ones), (second, from_twos)]):
            with torch.cuda.stream(streams[index]):
                out.fill_(torch.nan)
                graph.replay()
                wrong[index] += (out != 32768 * (index + 1)).sum()
    torch.cuda.synchronize()
    assert wrong[0] == wrong[1] == 0

    del first, graph
    gc.collect()
    assert (tw.matmul(full(1280, 32768, 1), b, split_k=3 * split_k) == 32768).all()
    torch.cuda.empty_cache()
    from_twos.fill_(torch.nan)
    second.replay()
    assert (from_twos == 65536).all()


def test_a_split_product_does_not_wait_for_the_stream():
    a, b, event = full(64, 8192, 1), full(8192, 64, 1), torch.cuda.Event()
    out = tw.matmul(a, b, split_k=11)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        event.record()
        tw.matmul(a, b, out=out, split_k=11)
        assert not event.query()
    torch.cuda.synchronize()
    assert (out == 8192).all()


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_may_split_and_repack_at_once(own_streams):
    b, right = full(4099, 520, 1), {}

    def work(level):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            a = full(300, 4099, level)
            results = [tw.matmul(a, b, out_dtype=f32, split_k=11) for _ in range(50)]
            right[level] = all((result == 4099 * level).all() for result in results)

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(level,)) for level in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == dict.fromkeys(range(1, 5), True)


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((2048,), 1024, {}),
        ((8,), 4096, {}),
        ((16,), 2048, {"split_k": 11}),
        ((1001,), 1001, {}),
        ((256,), 512, {"instance": "tiled_64x64x64B_w2x2x1"}),
        ((5000, 8), 8, {}),
    ],
)
def test_each_product_of_a_chain_sees_the_last_ones_output(shape, size, options):
    """Kernels start before the one ahead has ended, so a missing wait would read, or overwrite, too soon."""
    shift = torch.eye(size, dtype=torch.bfloat16, device="cuda").roll(1, 1).expand(*shape[:-1], size, size).contiguous()
    start = torch.randn(*shape, size, device="cuda").bfloat16()
    buffers = [start.clone(), torch.empty_like(start)]

    def chain():
        for step in range(30):
            tw.matmul(buffers[step % 2], shift, out=buffers[1 - step % 2], **options)

    chain()
    assert torch.equal(buffers[0], start.roll(30, -1))
    graph, _ = captured(chain)
    graph.replay()
    assert torch.equal(buffers[0], start.roll(60, -1))


def test_a_bound_plan_follows_the_current_stream_into_a_graph():
    a, b = full(64, 64, 1), full(64, 64, 1)
    bound = tw.plan(a, b).bind(a, b)
    graph, out = captured(bound)
    a.fill_(2)
    graph.replay()
    assert (out == 128).all()


def test_scalars_on_the_host_may_scale_tensors_on_the_gpu():
    a = full(8, 8, 1)
    assert (tw.matmul(a, a, alpha=torch.tensor(2), c=a, beta=np.array(0.5)) == 16.5).all()


def test_arrays_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="b is on cpu but a is on cuda:0"):
        tw.matmul(full(4, 4, 1), torch.ones(4, 4))
