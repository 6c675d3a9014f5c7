"""Streams, graphs, devices and failures, through AMD's bindings and the stand-in for the runtime."""

import ctypes
import json
import re
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import tilewright as tw
from tilewright.arrays import libraries, recognising
from tilewright.arrays.dtypes import i32
from tilewright.arrays.view import Device
from tilewright.cli import app, self_test
from tilewright.cli.self_test.checks import Check, checks_for
from tilewright.targets import find_target, running_target
from tilewright.targets.amd import driver
from tilewright.targets.driver import DriverError
from tilewright.targets.launch import COUNTERS, WORKSPACE, Address, KernelSpec, Launch, Schedule

from support import f32, factors, run_python, small_integers

STREAM, OTHER_STREAM = 0x10, 0x20


def count_up(k):
    """Fails on counters that are not zero, and leaves them so."""
    out, scratch = (k.pointer(name, i32, writable=True) for name in ("out", "scratch"))
    scratch.store(out.load() + k.pointer("counters", i32).load() + 1)
    out.store(scratch.load())


class Counter:
    """A small launch that borrows a workspace."""

    def __init__(self, target="hip:0", size=64):
        places = {"out": ("out", 4), "scratch": (WORKSPACE, size), "counters": (COUNTERS, 4)}
        arguments = {name: Address(slot, 0, (0, end)) for name, (slot, end) in places.items()}
        self.value = np.zeros(1, np.int32)
        self._run = running_target(target).prepare(
            Schedule((Launch(KernelSpec(count_up, ()), 1, arguments),), size, 4), ["out"]
        )

    def __call__(self, stream):
        self._run((self.value.ctypes.data,), stream)


def test_the_stand_in_has_the_signatures_that_the_bindings_declare(hip_library):
    from amd.runtime import SIGNATURES, hip

    declared = Path(hip.__file__).with_name("cyhip.pxd").read_text()
    narrow = {"int": 4, "unsigned int": 4, "hipMemPoolAttr": 4, "hipDeviceAttribute_t": 4, "unsigned char": 1}
    for name, types in SIGNATURES.items():
        (listed,) = re.findall(rf"cdef hipError_t {name.removesuffix('R0600')}\((.*?)\)", declared)
        sizes = [narrow.get(each.rpartition(" ")[0], 8) for each in listed.split(",") if each]
        assert sizes == list(map(ctypes.sizeof, types)), name


def workspaces(runtime):
    return [each["values"]["scratch"] for each in runtime.launched]


@pytest.mark.parametrize("has_ids", [True, False])
def test_each_stream_keeps_a_workspace_of_its_own(install, has_ids):
    runtime, counter = install(), Counter()
    if not has_ids:  # as before HIP 7.1
        running_target("hip:0").driver._has_stream_ids = running_target("hip:0").station.stream_id = 0
    for stream in (STREAM, OTHER_STREAM, 0, STREAM):
        counter(stream)
    assert counter.value == 4
    assert [each["stream"] for each in runtime.launched] == [STREAM, OTHER_STREAM, 0, STREAM]
    assert len(set(workspaces(runtime))) == 3
    assert ("hipStreamGetId" in runtime.calls) == has_ids
    assert "hipStreamSynchronize" not in runtime.calls


def test_a_workspace_that_is_outgrown_or_too_large_is_given_back(install):
    runtime = install()
    Counter()(STREAM)
    Counter(size=1 << 20)(STREAM)
    assert sorted(map(len, runtime.memory.values())) == [4096, 1 << 20]
    Counter(size=257 << 20)(STREAM)
    assert not runtime.memory


def test_launches_cut_short_leave_no_counter_set_for_the_next(install):
    runtime, counter = install(), Counter()
    counter(STREAM)
    (counters,) = (block for block in runtime.memory.values() if len(block) == 4096)

    def cut_short(values, stream):
        counters[0] = 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        running_target("hip:0")._workspaces.run(Schedule((), 64, 4), cut_short, (), STREAM)
    counter(STREAM)
    assert counter.value == 2


def test_a_graph_owns_its_workspace_until_it_is_destroyed(install):
    runtime, graphs = install(), []
    for _ in range(2):
        runtime.begin_capture(STREAM)
        (counter := Counter())(STREAM)  # the first also loads the kernel, during the capture
        graphs.append(runtime.end_capture(STREAM))
    assert (counter.value, runtime.mode) == (0, 0)
    counter(STREAM)
    first, second, own = workspaces(runtime)
    assert len({first, second, own}) == 3
    graphs[0].destroy()
    assert len(runtime.memory) == 6
    counter(OTHER_STREAM)
    assert len(runtime.memory) == 6  # two blocks have come, and two have gone
    graphs[1].replay()
    assert counter.value == 3


def test_memory_that_cannot_be_freed_during_a_capture_is_freed_later(install):
    runtime, counter = install(), Counter()
    for blocking in (False, True, False):
        runtime.begin_capture(STREAM, blocking)
        counter(STREAM)
        runtime.end_capture(STREAM).destroy()
        assert len(runtime.memory) == (4 if blocking else 2)
    assert runtime.last_error == 0


def test_tables_are_uploaded_and_scalars_read_back_but_not_during_a_capture(install):
    runtime, target, table = install(), running_target("hip:0"), np.arange(5000)
    with target.uploaded(table, STREAM) as address:
        assert target.read_back(address, table.nbytes, STREAM) == table.tobytes()
    assert not runtime.memory
    runtime.begin_capture(STREAM)
    with target.uploaded(table, STREAM) as address:
        assert target.read_back(address, 8, STREAM) is None
    assert runtime.memory[address].tobytes() == table.tobytes()


def test_another_card_is_made_current_only_meanwhile(install):
    runtime, counter = install(), Counter("hip:1")
    counter(0)
    assert (counter.value, runtime.launched[0]["device"], runtime.device) == (1, 1, 0)


@pytest.mark.parametrize(
    ("call", "status", "error", "message"),
    [
        ("hipMallocFromPoolAsync", 2, MemoryError, "out of memory"),
        ("hipModuleLoadData", 209, DriverError, "reported hipErrorNoBinaryForGpu"),
        ("hipModuleLaunchKernel", 400, DriverError, "reported hipErrorInvalid(Resource)?Handle"),
    ],
)
def test_a_failure_is_raised_and_leaves_nothing_behind(install, call, status, error, message):
    runtime = install()
    runtime.refusals[call] = status
    with pytest.raises(error, match=message):
        Counter("hip:1")(STREAM)
    assert (runtime.last_error, runtime.mode, runtime.device) == (0, 0, 0)
    runtime.refusals.clear()
    (counter := Counter("hip:1"))(STREAM)
    assert counter.value == 1


@pytest.mark.parametrize("call", ["hipMallocFromPoolAsync", "hipModuleLoadData"])
def test_a_full_card_takes_back_what_torch_keeps_idle(install, monkeypatch, call):
    runtime = install()
    runtime.refusals[call] = 2
    monkeypatch.setattr(torch.cuda, "empty_cache", runtime.refusals.clear)
    (counter := Counter())(STREAM)
    assert (counter.value, runtime.last_error) == (1, 0)


def test_streams_and_graphs_get_workspaces_on_a_card_without_pools(install):
    runtime = install()
    runtime.has_pools = False
    counter = Counter()
    for _ in range(2):
        runtime.begin_capture(STREAM)
        counter(STREAM)
        (graph := runtime.end_capture(STREAM)).replay()
        graph.destroy()
    counter(STREAM)
    Counter(size=1 << 20)(STREAM)
    assert counter.value == 3
    assert sorted(map(len, runtime.memory.values())) == [4096, 1 << 20]


def test_what_cannot_run_is_refused_in_words(install):
    runtime = install("gfx1030")
    runtime.version = 60_140_093
    with pytest.raises(DriverError, match=r"too old: install ROCm 6\.2"):
        running_target("hip")
    runtime.version = 60_342_134
    with pytest.raises(
        DriverError, match="hip:0 is AMD stand-in, and Tilewright has no kernels for the AMD chip gfx1030"
    ):
        running_target("hip")
    install()
    with pytest.raises(ValueError, match="there is no hip:2: this machine has 2 AMD GPUs"):
        running_target("hip:2")
    with pytest.raises(ValueError, match="at most 16777215: cut the batch"):
        running_target("hip").launcher(Launch(KernelSpec(count_up, (), 256), 1 << 24, {}), [])
    with pytest.raises(ValueError, match="runs arrays that are on hip:0, but these are on cpu"):
        tw.matmul(np.eye(2), np.eye(2), target="hip:0")


def test_the_bindings_take_the_runtime_that_torch_has_loaded(hip_library, tmp_path):
    """Left alone, they would load the one under ROCM_PATH."""
    (tmp_path / "lib").mkdir()
    other = shutil.copy(hip_library.path, tmp_path / "lib")
    printed = run_python(f"""if True:
        import ctypes, os
        from tilewright.targets.amd import driver
        os.environ["ROCM_PATH"] = {str(tmp_path)!r}
        ctypes.CDLL({str(hip_library.path)!r})
        driver._runtime()
        print(*driver.runtimes_in_process())
        ctypes.CDLL({other!r})
        try:
            driver.require_one_runtime()
        except driver.DriverError as error:
            print(error)
    """).splitlines()
    assert printed[0] == str(hip_library.path)
    assert "has loaded both" in printed[1]


class CuPyArray:
    def __init__(self, host):
        self.host, self.shape, self.strides, self.dtype = host, host.shape, host.strides, host.dtype
        self.data = SimpleNamespace(ptr=host.ctypes.data, device_id=1)


class RocmTensor(torch.Tensor):
    device, is_cuda = torch.device("cuda", 1), True


class Lender:
    """An array of any other library, such as JAX."""

    def __init__(self, host):
        self.host, self.handshakes = host, []

    def __dlpack_device__(self):
        return 10, 1

    def __dlpack__(self, stream, **options):
        self.handshakes.append(stream)
        return self.host.__dlpack__(**options)


@pytest.fixture
def rocm_builds(monkeypatch):
    cuda = SimpleNamespace(runtime=SimpleNamespace(is_hip=True), Device=nullcontext)
    cuda.get_current_stream = lambda device: SimpleNamespace(ptr=STREAM)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__name__="cupy", ndarray=CuPyArray, cuda=cuda))
    monkeypatch.setitem(recognising.LIBRARY_OF_TYPE, CuPyArray, libraries.CuPy())
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM, raising=False)


@pytest.mark.parametrize(
    ("wrap", "stream"),
    [(CuPyArray, STREAM), (lambda host: torch.from_numpy(host).as_subclass(RocmTensor), STREAM), (Lender, 0)],
    ids=["CuPy", "torch", "DLPack"],
)
def test_arrays_of_rocm_builds_run_on_their_card_and_their_stream(install, rocm_builds, wrap, stream):
    runtime, (a, b), out = install(), factors(20, 24, 16, f32, fill=small_integers), np.zeros((20, 24), f32)
    tw.matmul(left := wrap(a), wrap(b), out=wrap(out))
    np.testing.assert_array_equal(out, a @ b)
    assert [(each["device"], each["stream"]) for each in runtime.launched] == [(1, stream)]
    assert getattr(left, "handshakes", [0]) == [0]  # where CUDA's default stream would be 1


def test_cuda_means_the_amd_card_beside_rocm_builds(install, rocm_builds):
    install()
    assert tw.blas.Handle(torch.device("cuda", 1)).device == tw.blas.Handle("hip:1").device == "hip:1"
    assert find_target("cuda", Device("hip", 1)).name == find_target("CUDA:1", Device("hip", 1)).name == "hip:1"


def test_the_self_test_reports_the_card_and_each_failure(install, monkeypatch):
    def few(target):
        checks = list(checks_for(target))
        wrong = Check("Types", "f99", lambda site: tw.matmul(np.eye(2), np.eye(3)))
        return [wrong, next(each for each in checks if each.family == "Element-wise"), checks[-1]]

    install()
    monkeypatch.setattr(self_test, "checks_for", few)
    shown = CliRunner().invoke(app, ["info", "--self-test", "--target", "hip"])
    assert shown.exit_code == 1
    lines = [" ".join(line.split()) for line in shown.stdout.splitlines()]
    assert {"GPU hip:1: AMD stand-in (gfx942)", "Types 0 of 1 right", "Element-wise 1 of 1 right"} <= set(lines)
    assert any(line.startswith("HIP 7.1, /") for line in lines)
    assert any(line.startswith("failed: f99: ValueError") for line in lines)
    content = json.loads(CliRunner().invoke(app, ["info", "--self-test", "--target", "hip:1", "--json"]).stdout)
    assert [each["status"] for each in content["self_test"]["checks"]] == ["failed", "ok", "skipped"]


def test_a_machine_without_a_card_says_so(hip_library):
    assert driver.device_count() == 0
    with pytest.raises(DriverError, match="hipErrorNoDevice"):
        running_target("hip:0")
