"""`tw.bench.compare`: no speed without a right result."""

import sys
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.bench import cpu, cuda, timing
from tilewright.bench.arena import Arena
from tilewright.bench.contest import Contest
from tilewright.bench.sensors import nvidia_sensor
from tilewright.targets import running_target

from support import f16, f32, factors, normal, run_python

A, B = factors(9, 7, 33, f32)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(cpu, "settle", lambda: None)
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 0.0005)


def honest(a, b, out):
    out[...] = a @ b


def test_a_right_kernel_is_timed_beside_the_peers_and_ours():
    found = tw.bench.compare(honest, A, B, rounds=1)
    assert found
    assert found.verdict
    assert set(found.peers) == {"Tilewright", "NumPy", "torch"}
    assert found.speed_up == min(each.speed_up for each in found.peers.values())
    assert all(word in str(found) for word in ("honest is right", "TFLOP/s", "Tilewright"))


def only_at_first(times):
    calls = count()
    return lambda a, b, out: next(calls) < times and honest(a, b, out)


def one_too_many(a, b, out):
    honest(a, b, out)
    np.lib.stride_tricks.as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0


def clears_a(a, b, out):
    a[...] = out[...] = 0


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda a, b, out: None, "never written"),
        (lambda a, b, out: a @ b, "never written"),
        (only_at_first(1), "when called again"),
        (only_at_first(5), "once it had been timed"),
        (lambda a, b, out: honest(A, B, out), "on random data"),
        (clears_a, "on the given data, wrong"),
        (one_too_many, "wrote outside"),
    ],
)
def test_impossible_speeds_are_not_reported(kernel, cause):
    found = tw.bench.compare(kernel, A, B, peers={}, rounds=1)
    assert (bool(found), found.seconds, found.speed_up, found.peers) == (False, None, None, {})
    assert cause in str(found)
    assert A.all()


def test_small_integers_show_a_k_that_rounding_hides():
    a, b = factors(2, 2, 1 << 16, f16)

    def kernel(a, b, out):
        out[...] = a[:, :-1].astype(f32) @ b[:-1].astype(f32)

    assert "on small integers" in str(tw.bench.compare(kernel, a, b, accumulate="f16", peers={}))


def test_a_wrong_peer_gets_no_speed_and_costs_the_others_nothing():
    found = tw.bench.compare(honest, A, B, peers={"idle": lambda a, b, out: None, "twin": honest}, rounds=1)
    assert {name for name, each in found.peers.items() if each.seconds} == {"Tilewright", "twin"}
    assert "never written" in found.peers["idle"].note


def test_a_kernel_gets_the_users_strides_and_alignment():
    a, b, out = normal((9, 67), f32)[::-1, 1::2], np.broadcast_to(B[:, :1], (33, 7)), np.empty((9, 12), f32)[:, :7]
    seen = set()

    def layout(*arrays):
        return tuple((each.strides, each.ctypes.data % 64) for each in arrays)

    def kernel(*arrays):
        seen.add(layout(*arrays))
        honest(*arrays)

    assert tw.bench.compare(kernel, a, b, out=out, peers={}, rounds=1)
    assert seen == {layout(a, b, out)}


def test_options_say_what_a_kernel_on_tensors_computes():
    a, b, bias = (torch.from_numpy(each).bfloat16() for each in (A, B, B[0]))

    def kernel(a, b, out):
        out.copy_(torch.relu(0.3 * (a.float() @ b.float()) + bias))

    found = tw.bench.compare(kernel, a, b, alpha=0.3, bias=bias, activation="relu", rounds=1)
    assert all(each.seconds for each in (found, *found.peers.values())), found
    assert not tw.bench.compare(kernel, a, b, bias=bias, activation="relu")


def test_quantised_factors_stay_quantised():
    codes, scale = np.arange(8 * 16, dtype=np.uint8).reshape(8, 16), np.full((8, 1), 0.3, f32)
    a, w = A[:, :32], tw.Quantized(codes, scale, (1, -1), dtype="e2m1x2")
    found = tw.bench.compare(lambda a, b, out: tw.matmul(a, b, out=out), a, w.T, rounds=1)
    assert list(found.peers) == ["Tilewright"], found


def test_a_weight_keeps_its_zero_points_tensor_scale_and_order():
    def forgetful(a, b, out):
        out[...] = a @ b.unpack().dequantize()

    codes, scale = np.arange(8 * 16, dtype=np.uint8).reshape(8, 16), np.full((8, 2), 0.3, np.float16)
    q = tw.Quantized(codes, scale, (1, 16), dtype="u4", zero=codes[:, :2] % 16, tensor_scale=0.7)
    a, w = A[:, :32], tw.prepack(q, order=range(31, -1, -1), target="sim:sm_80")
    assert tw.bench.compare(lambda a, b, out: np.matmul(a, b.dequantize(), out=out), a, w.T, rounds=1)
    assert not tw.bench.compare(forgetful, a, w.T, rounds=1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rounds": 0}, ValueError, "at least one round"),
        ({"fn": None}, TypeError, "fn must be a function"),
        ({"peers": [honest]}, TypeError, "peers must map"),
        ({"peers": {"Tilewright": honest}}, ValueError, "is taken"),
        ({"graphs": True}, ValueError, "on a GPU"),
        ({"a": A[:0]}, ValueError, "nothing to time"),
        ({"a": [[1.0]]}, TypeError, "a must be"),
        ({"b": A}, ValueError, "shape"),
        ({"out": B, "c": B}, ValueError, "out cannot be c"),
        ({"iterations": 0}, TypeError, "iterations"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        tw.bench.compare(**{"fn": honest, "a": A, "b": B} | change)


def test_bench_is_loaded_on_first_use_and_stays_light():
    script = "import sys, tilewright as tw; tw.bench.compare; print(*sys.modules)"
    assert not {"torch", "ml_dtypes", "typer", "rich", "matplotlib", "pynvml"} & set(run_python(script).split())


@pytest.fixture
def nvml(monkeypatch):
    field = SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=690_000))
    module = SimpleNamespace(
        NVMLError=KeyError,
        NVML_SUCCESS=0,
        NVML_CLOCK_SM=1,
        NVML_FI_DEV_POWER_INSTANT=186,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID={"GPU-1": field}.__getitem__,
        nvmlDeviceGetClockInfo=lambda device, clock: 1755,
        nvmlDeviceGetFieldValues=lambda device, fields: [device],
        nvmlDeviceGetPowerUsage=lambda device: 500_000,
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return field


def test_power_is_the_average_where_a_gpu_has_no_instant_reading(nvml, monkeypatch):
    read = nvidia_sensor(lambda: 1)
    assert read() == (1755, 690)
    nvml.nvmlReturn = 3
    assert read() == (1755, 500)
    assert nvidia_sensor(lambda: 2) is None
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvidia_sensor(lambda: 1) is None


@pytest.mark.usefixtures("nvml")
@pytest.mark.parametrize("graphs", [False, True])
def test_the_gpu_rig_records_clock_and_power_and_sees_an_empty_graph(graphs, monkeypatch):
    """On host tensors, with a stand-in for torch.cuda whose graphs hold nothing."""

    def event(enable_timing):
        query = iter([False, True]).__next__
        return SimpleNamespace(record=int, synchronize=int, query=query, elapsed_time=lambda end: 1.0)

    stand_in = SimpleNamespace(
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "Stream"), lambda *device: None),
        **dict.fromkeys(("stream", "graph"), lambda *what, **options: nullcontext()),
        is_available=lambda: True,
        mem_get_info=lambda: (1 << 30, 1 << 30),
        get_device_properties=lambda device: SimpleNamespace(uuid=1),
        CUDAGraph=lambda: SimpleNamespace(replay=int),
        Event=event,
    )
    monkeypatch.setattr(torch, "cuda", stand_in)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, value in (
        ("running_target", lambda name: running_target("cpu")),
        ("READING_SECONDS", 0),
        ("MAX_SETS", 3),
    ):
        monkeypatch.setattr(cuda, name, value)
    arena, a, b = Arena(cuda.CudaRig(graphs=graphs)), torch.from_numpy(A), torch.from_numpy(B)[:, :1].expand(33, 7)
    found = Contest(arena, a, b, a @ b, None, {}).hold("fn", honest, None, 1)
    if graphs:
        assert "replayed from a graph" in str(found)
    else:
        assert found.conditions == found.peers["cuBLAS"].conditions == (1755, 690)
        assert "1755 MHz   690 W" in str(found)
    timers = arena.rig.timers([lambda x: int] * 2, [None])
    assert timing.race(*timers, rounds=1).conditions == (1755, 690)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_kernel_is_timed_on_the_gpu_with_its_clock_and_power(graphs, monkeypatch):
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 0.03)
    a, b = (torch.from_numpy(each).cuda() for each in factors(1024, 1024, 1024, f16, "NT"))
    assert not tw.bench.compare(lambda a, b, out: None, a, b, graphs=graphs)
    found = tw.bench.compare(lambda a, b, out: tw.matmul(a, b, out=out), a, b, rounds=1, graphs=graphs)
    assert found, found
    assert all(found.peers[name].seconds for name in ("Tilewright", "cuBLAS")), found
    pytest.importorskip("pynvml")
    assert 100 < found.conditions.megahertz < 5000
    assert 10 < found.conditions.watts < 2000


@pytest.mark.gpu
def test_a_kernel_on_cupy_arrays_gets_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    a, b = map(cupy.asarray, factors(1024, 1024, 1024, f32))
    found = tw.bench.compare(lambda a, b, out: cupy.matmul(a, b, out=out), a, b, rounds=1)
    assert found, found
    assert found.peers["Tilewright"].seconds, found
