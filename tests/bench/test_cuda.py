"""The GPU rig: on a GPU, and on host tensors with a stand-in for torch.cuda whose clock counts calls."""

import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from tilewright.bench import cuda
from tilewright.bench.budgets import calls
from tilewright.bench.case import Case
from tilewright.bench.devices import open_rig
from tilewright.bench.measure import measure
from tilewright.bench.workload import Workload
from tilewright.planning.options import Options
from tilewright.targets import running_target


class FakeCuda:
    """A graph is the list of durations that were launched while it was captured."""

    def __init__(self):
        self.now, self.captured, self.graphs = 0.0, None, []
        self.set_device = self.synchronize = self.empty_cache = self.Stream = lambda *device: None
        self.stream, self.mem_get_info = nullcontext, lambda: (1 << 30, 1 << 30)
        self.is_available = lambda: True

    def launch(self, seconds):
        if self.captured is not None:
            self.captured.append(seconds)

    @contextmanager
    def graph(self, graph, stream):
        self.captured = graph.work
        yield
        self.captured = None

    def CUDAGraph(self):  # noqa: N802
        def replay():
            self.now += sum(graph.work) or 0.01

        self.graphs.append(graph := SimpleNamespace(work=[], replay=replay))
        return graph

    def Event(self, enable_timing):  # noqa: N802
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: 1e3 * (end.at - event.at)
        return event


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(torch, "cuda", fake := FakeCuda())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda, "running_target", lambda name: running_target("cpu"))
    monkeypatch.setattr(cuda, "ROTATION_BYTES", 20_000)
    monkeypatch.setattr(cuda, "nvidia_sensor", lambda uuid: None)
    return fake


def test_sets_fill_the_rotation_and_are_apart_and_aligned(fake):
    sets = Workload(Case(9, 7, 33, dtype="f16"), cuda.CudaRig()).sets
    assert len(sets) == 10  # of 1024 + 512 + 512 bytes
    for name in ("a", "b", "out"):
        offsets = [getattr(each, name).data_ptr() - getattr(sets[0], name).data_ptr() for each in sets]
        assert len(set(offsets)) == len(sets)
        assert all(offset % 512 == 0 for offset in offsets)


def test_tiny_problems_get_a_bounded_number_of_sets(fake, monkeypatch):
    monkeypatch.setattr(cuda, "ROTATION_BYTES", 200_000_000)
    assert cuda.CudaRig().set_count(1536) == cuda.MAX_SETS


def test_graphs_hold_equally_many_calls_and_last_a_millisecond(fake):
    contenders = [lambda x, seconds=seconds: lambda: fake.launch(seconds) for seconds in (3e-6, 20e-6)]
    fast, slow = cuda.CudaRig().timers(contenders, sets=range(7))
    assert fast.calls == slow.calls
    assert fast.calls % 7 == 0
    assert all(sum(graph.work) >= 1e-3 for graph in fake.graphs[-2:])
    assert (fast.settled_block(), slow.settled_block()) == pytest.approx((3e-6, 20e-6))


@pytest.mark.parametrize(
    ("case", "peers"),
    [
        (Case(9, 7, 33, 2, "bf16", "TN"), {"cuBLAS"}),
        (Case(9, 16, 32, layout="NT", op="bias_gelu"), {"eager", "cuBLASLt"}),
        (Case(9, 7, 33, dtype="c64", ldc=8), {"cuBLAS"}),
        (Case(17, 16, 32, dtype="i8", layout="NT"), {"_int_mm", "cuBLAS f32"}),
        (Case(9, 16, 32, dtype="e4m3", layout="NT"), {"_scaled_mm", "cuBLAS bf16"}),
        (Case(9, 16, 32, 2, "e5m2", ldc=17), {"cuBLAS bf16"}),
    ],
    ids=lambda each: "+".join(sorted(each)) if isinstance(each, set) else str(each),
)
def test_a_row_runs_on_tensors_from_allocation_to_speed_up(fake, case, peers):
    result = measure(case, cuda.CudaRig(), rounds=1)
    assert (result.status, set(result.peer_seconds)) == ("ok", peers), result.note


def test_a_type_that_torch_lacks_is_skipped(fake):
    result = measure(Case(9, 7, 33, dtype="e2m3"), cuda.CudaRig())
    assert result.status == "skipped"
    assert "torch has no arrays of e2m3" in result.note


def test_a_timer_keeps_alive_what_its_graph_reads(fake):
    owners = weakref.WeakSet()

    def contender(x):
        owners.add(call := lambda: fake.launch(1e-3))
        return call

    timers = cuda.CudaRig().timers([contender], sets=range(3))
    assert len(owners) == timers[0].calls == 3


def test_the_peer_takes_the_math_mode_only_while_it_runs(fake, monkeypatch):
    seen, case = [], Case(4, 4, 4)
    monkeypatch.setattr(torch, "matmul", lambda a, b, out: seen.append(torch.get_float32_matmul_precision()))
    for math in ("tf32", "default", "bf16", "ieee"):
        Workload(case, cuda.CudaRig(), math).peers()
    assert seen == ["high", "highest", "medium", "highest"]


def test_each_face_is_checked_and_takes_turns_with_torch(fake, monkeypatch):
    turns = []
    monkeypatch.setattr(calls, "_HOST_CASES", [Case(24, 40, 96)])
    monkeypatch.setattr(calls, "_BURSTS", 2)
    monkeypatch.setattr(calls, "repeat", lambda call, count: turns.append(call) or 1 + (call in turns[6:7]))
    monkeypatch.setattr(calls, "_new_sizes", lambda rig: None)
    faces = [*calls.host_times(cuda.CudaRig())][4:]
    assert turns[6].func is torch.mm
    assert turns[6:10] == turns[:9:-1]
    assert [(each.measured, each.budget) for each in faces] == [(0.5, 0.7), (0.5, 1.0), (0.5, 0.6)]


def test_torch_without_cuda_gets_advice(fake, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(ValueError, match=r"CUDA build of torch.*pip install"):
        cuda.CudaRig()


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["matmul", "bias_gelu"])
def test_every_contenders_graph_computes_the_last_set(op):
    case, rig = Case(1024, 1024, 1024, dtype="bf16", layout="NT", op=op), open_rig("cuda")
    workload = Workload(case, rig)
    x = workload.sets[-1]
    expected = x.a.float() @ x.b.float()
    if x.bias is not None:
        expected = torch.nn.functional.gelu(expected + x.bias, approximate="tanh")
    for timer in rig.timers([workload.ours(Options()), *rig.peers(case).values()], workload.sets):
        x.out.fill_(torch.nan)
        assert timer.run(1) > 0
        torch.testing.assert_close(x.out.float(), expected, rtol=0.02, atol=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "math", "peer"),
    [
        ("bf16", "default", "cuBLAS"),
        ("f32", "tf32", "cuBLAS"),
        ("c64", "default", "cuBLAS"),
        ("c128", "default", "cuBLAS"),
        ("i8", "default", "_int_mm"),
        ("e4m3", "default", "_scaled_mm"),
        ("e4m3", "fast", "_scaled_mm"),
        ("e5m2fnuz", "default", "cuBLAS bf16"),
    ],
)
def test_a_row_is_measured_on_the_gpu_and_its_peer_passes_the_check(dtype, math, peer):
    if peer == "_scaled_mm" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8 matrix units")
    case, rig = Case(32, 512, 7168, dtype=dtype, layout="NT"), open_rig("cuda")
    result = measure(case, rig, Options(math), rounds=1)
    assert result.status == "ok", result.note
    assert peer in result.peer_seconds, result.note
    if dtype not in ("bf16", "e5m2fnuz"):  # torch lets cuBLAS add the slices of a bf16 product in bf16
        Workload(case, rig, math).timers(rig.peers(case, math)[peer])
