"""The native launcher, on a stand-in for CUDA's driver that reads what it is handed through NVIDIA's own bindings."""

import ctypes
import itertools
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_uint, c_uint64
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from cuda.bindings import driver as cu

from tilewright.arrays.dtypes import bf16, f64, i32, i64, tf32
from tilewright.targets import running_target
from tilewright.targets.driver import DriverError
from tilewright.targets.host.functions import address_of
from tilewright.targets.launch import (
    COUNTERS,
    WORKSPACE,
    Address,
    Hazard,
    KernelSpec,
    Launch,
    Schedule,
    Slot,
    TensorMap,
)
from tilewright.targets.launcher.builtin import builtins
from tilewright.targets.nvidia import device, driver

P = c_uint64  # any pointer or handle
PRIMARY, GREEN, OTHER_GREEN, FOREIGN = 0x100, 0x200, 0x300, 0x400
STREAM, OTHER_STREAM = 0x10, 0x20
SIGNATURES = {  # as in cuda.h
    "cuCtxGetCurrent": (P,),
    "cuStreamIsCapturing": (P, P),
    "cuStreamGetId": (P, P),
    "cuTensorMapEncodeTiled": (P, c_int, c_uint, *[P] * 5, *[c_int] * 4),
    "cuLaunchKernelEx": (P,) * 4,
}
BLOCK_BYTES = 64 + 128


def attributes_of(configuration):
    """The bindings list only those that they were given themselves."""
    first, count = P.from_address(configuration + 40).value, cu.CUlaunchConfig(configuration).numAttrs
    return [cu.CUlaunchAttribute(first + 72 * number) for number in range(count)]


def test_the_stand_in_finds_attributes_where_the_bindings_put_them():
    config, given = cu.CUlaunchConfig(), [cu.CUlaunchAttribute(), cu.CUlaunchAttribute()]
    given[0].id, given[1].id = names = [*cu.CUlaunchAttributeID][1:3]
    config.attrs, config.numAttrs = given, 2
    assert [each.id for each in attributes_of(config.getPtr())] == names


class Cuda:
    """An H100 that runs nothing. The default streams of all its contexts have one id."""

    def __init__(self):
        self.launched, self.maps, self.captured, self.failures = [], [], set(), []
        self.stack, addresses = [PRIMARY], itertools.count(1 << 20, 1 << 20)
        self.functions = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *types)(getattr(self, name)) for name, types in SIGNATURES.items()
        }
        facts = {"COMPUTE_CAPABILITY_MAJOR": 9, "MULTIPROCESSOR_COUNT": 132, "MEMORY_POOLS_SUPPORTED": 1}
        facts["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"] = 227 << 10
        self.bindings = api = Mock(CUresult=cu.CUresult, CUdevice_attribute=cu.CUdevice_attribute)
        answers = {"cuDeviceGetCount": 1, "cuDeviceGetName": b"H100", "cuDriverGetVersion": 13000}
        answers |= {"cuDevicePrimaryCtxRetain": PRIMARY, "cuModuleGetFunction": 0xF00}
        for name in dir(cu):
            if name.startswith("cu"):
                getattr(api, name).return_value = 0, answers.get(name, 0)
        api.cuDeviceGetAttribute = lambda which, _: (0, facts.get(which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0))
        api.cuGetProcAddress = lambda name, *_: (0, address_of(self.functions[name]), 0)
        api.cuCtxGetCurrent = lambda: (0, self.stack[-1])
        api.cuCtxPushCurrent, api.cuCtxPopCurrent = lambda context: (self.stack.append(context),), self.stack.pop
        api.cuStreamGetGreenCtx = lambda stream: (0, self.stack[-1] * (self.stack[-1] in (GREEN, OTHER_GREEN)))
        api.cuStreamGetId.side_effect = lambda stream: (0, stream + 1)
        api.cuStreamIsCapturing = lambda stream: (0, stream in self.captured)
        api.cuStreamGetCaptureInfo.return_value = 0, 1, 1, "graph"
        api.cuMemAlloc.side_effect = api.cuMemAllocFromPoolAsync.side_effect = lambda *_: (0, next(addresses))

    # ruff: noqa: N802

    def cuCtxGetCurrent(self, result):
        P.from_address(result).value = self.stack[-1]
        return 0

    def cuStreamIsCapturing(self, stream, result):
        c_int.from_address(result).value = stream in self.captured
        return 0

    def cuStreamGetId(self, stream, result):
        P.from_address(result).value = stream + 1
        return 0

    def cuTensorMapEncodeTiled(self, result, element, rank, address, sizes, strides, box, steps, *options):
        arrays = (P, rank, sizes), (P, rank - 1, strides), (c_uint, rank, box), (c_uint, rank, steps)
        kinds = cu.CUtensorMapInterleave, cu.CUtensorMapSwizzle, cu.CUtensorMapL2promotion, cu.CUtensorMapFloatOOBfill
        names = [
            kind(each).name for kind, each in zip((cu.CUtensorMapDataType, *kinds), (element, *options), strict=True)
        ]
        self.maps.append(
            [result % 64, address, *(tuple((kind * n).from_address(at)) for kind, n, at in arrays), *names]
        )
        ctypes.memset(result, 0xEE, 128)
        return 0

    def cuLaunchKernelEx(self, configuration, function, parameters, extra):
        config = cu.CUlaunchConfig(configuration)
        attributes = {}
        for each in attributes_of(configuration):
            sides = each.value.clusterDim
            is_cluster = each.id == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            value = (sides.x, sides.y, sides.z) if is_cluster else each.value.programmaticStreamSerializationAllowed
            attributes[each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_")] = value
        block = ctypes.string_at(P.from_address(parameters).value, BLOCK_BYTES)
        shape = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        self.launched.append(
            SimpleNamespace(
                handed=(function, *shape, config.sharedMemBytes, int(config.hStream), attributes, extra),
                block=block,
                borrowed=struct.unpack_from("2Q", block),
                context=self.stack[-1],
                thread=threading.get_ident(),
            )
        )
        return self.failures.pop() if self.failures else 0


@pytest.fixture
def cuda(monkeypatch):
    stand_in = Cuda()
    for module in (driver, device):
        monkeypatch.setattr(module, "api", lambda: stand_in.bindings)
    stand_in.target = device.NvidiaDevice(0)
    return stand_in


def borrower(k):
    k.pointer("scratch", i32, writable=True).store(k.pointer("counters", i32).load())


def borrowing(cuda, size=64, launches=1):
    arguments = {"scratch": Address(WORKSPACE, 0, (0, size)), "counters": Address(COUNTERS, 0, (0, 4))}
    return cuda.target.prepare(Schedule((Launch(KernelSpec(borrower, ()), 1, arguments),) * launches, size, 4), [])


def of_every_kind(k, starts_early):
    k.pointer("x", i32)
    for name, dtype in {"small": i32, "bits": i32, "whole": i64, "scalar": f64, "real": f64, "imag": f64}.items():
        k.argument(name, dtype)
    k.record("map", 128, 64)
    k.shared("tile", i32, 1000)
    k.starts_early = starts_early


@pytest.mark.parametrize(("cluster", "starts_early"), [(1, False), (1, True), (4, False), (2, True)])
@pytest.mark.parametrize(
    ("dtype", "element", "line"), [(bf16, "UINT16", 128), (tf32, "TFLOAT32", 32), (f64, "UINT64", 64)]
)
def test_the_driver_gets_the_launch_its_arguments_and_its_tensor_map(cuda, cluster, starts_early, dtype, element, line):
    arguments = {
        "x": Address("x", -16, (0, 4)),
        "small": -7,
        "bits": Slot("n"),
        "whole": Slot("n"),
        "scalar": Slot("n"),
    }
    arguments |= {"real": Slot("z", "real"), "imag": Slot("z", "imag")}
    arguments["map"] = TensorMap(Address("x", 256, (0, 4)), dtype, (70, 1 << 32, 3), (160, 1 << 39), (8, 16, 1), line)
    launch = Launch(KernelSpec(of_every_kind, (starts_early,), 96), 12, arguments, cluster)
    cuda.target.launcher(launch, ["z", "n", "x"])((1.5 - 2j, -3, 1 << 40), STREAM)

    attributes = {"CLUSTER_DIMENSION": (cluster, 1, 1)} if cluster > 1 else {}
    attributes |= {"PROGRAMMATIC_STREAM_SERIALIZATION": 1} if starts_early else {}
    (launched,) = cuda.launched
    assert launched.handed == (0xF00, 12, 1, 1, 96, 1, 1, 4000, STREAM, attributes, 0)
    assert struct.unpack("Qiiqddd16x128s", launched.block) == ((1 << 40) - 16, -7, -3, -3, -3, 1.5, -2, b"\xee" * 128)
    names = f"DATA_TYPE_{element}", "INTERLEAVE_NONE", f"SWIZZLE_{line}B", "L2_PROMOTION_L2_128B", "FLOAT_OOB_FILL_NONE"
    geometry = (70, 1 << 32, 3), (160, 1 << 39), (8, 16, 1), (1, 1, 1)
    assert cuda.maps == [[0, (1 << 40) + 256, *geometry, *(f"CU_TENSOR_MAP_{name}" for name in names)]]


def test_once_a_stream_has_its_workspace_no_python_runs(cuda):
    run, streams = borrowing(cuda), (STREAM + 1, STREAM + 2, 0)
    for stream in streams:
        run((), stream)
    cuda.bindings.reset_mock()
    for stream in streams:
        run((), stream)
    assert not cuda.bindings.method_calls
    borrowed = [each.borrowed for each in cuda.launched]
    assert borrowed[:3] == borrowed[3:]
    assert len({block for each in borrowed for block in each}) == 6


def test_no_workspace_serves_another_stream_a_graph_or_a_larger_need(cuda):
    run = borrowing(cuda)
    run((), STREAM)
    run((), OTHER_STREAM)  # whose id has the same place among the station's
    run((), STREAM)
    cuda.captured.add(STREAM)
    run((), STREAM)
    cuda.captured.clear()
    borrowing(cuda, 1 << 20)((), STREAM)
    first, other, again, captured, larger = (each.borrowed for each in cuda.launched)
    assert first == again
    assert len({first, other, captured, larger}) == 4


def test_each_green_context_runs_its_own_launches_on_its_own_workspace(cuda):
    run = borrowing(cuda)
    for cuda.stack[0] in (GREEN, OTHER_GREEN, PRIMARY, GREEN, FOREIGN, 0, PRIMARY):
        run((), 0)
    assert [each.context for each in cuda.launched] == [GREEN, OTHER_GREEN, PRIMARY, GREEN, *[PRIMARY] * 3]
    assert (
        len({(each.context, each.borrowed) for each in cuda.launched}) == len({x.borrowed for x in cuda.launched}) == 3
    )


def test_a_failure_ends_the_launches_and_the_next_call_gets_clean_counters(cuda):
    (run := borrowing(cuda, launches=3))((), STREAM)
    cuda.failures += cu.CUresult.CUDA_ERROR_INVALID_VALUE.value, 0
    with pytest.raises(DriverError, match="reported CUDA_ERROR_INVALID_VALUE"):
        run((), STREAM)
    assert (len(cuda.launched), cuda.bindings.cuMemsetD8Async.call_count) == (5, 1)
    run((), STREAM)
    assert (len(cuda.launched), cuda.bindings.cuMemsetD8Async.call_count) == (8, 2)


def test_threads_on_one_stream_do_not_interleave_their_launches(cuda):
    run = borrowing(cuda, launches=3)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: run((), STREAM), range(200)))
    owners = [each.thread for each in cuda.launched]
    assert len(owners) == 600
    assert owners[::3] == owners[1::3] == owners[2::3]


def test_without_pools_memory_is_freed_once_its_stream_is_done(cuda):
    bare = driver.CudaDriver(PRIMARY, 0, has_pools=False)
    cuda.bindings.reset_mock()
    bare.free(bare.allocate(64, 7), 7)
    assert [name for name, *_ in cuda.bindings.method_calls] == ["cuMemAlloc", "cuStreamSynchronize", "cuMemFree"]


def add(k):
    out = k.pointer("out", f64, writable=True)
    out.store(k.pointer("x", f64).load() + k.argument("more", f64))


ADD = Launch(
    KernelSpec(add, ()),
    1,
    {"x": Address("x", 0, (0, 8)), "out": Address("out", 0, (0, 8)), "more": Slot("more")},
    seconds=0,
)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_a_call_that_meets_a_hazard_takes_the_detour_instead(target):
    memory, detours = np.zeros(5), []
    hazards = [Hazard("x", "out", -16, 16, 0)]
    run = running_target(target).prepare(Schedule((ADD,)), ["x", "out", "more"], hazards, lambda *_: detours.append(x))
    for x in range(5):
        run((memory[x:], memory[2:], 1.0), 0)
    assert (detours, memory[2]) == ([1, 3], 1)


def test_c_can_call_the_launcher_with_addresses_and_doubles():
    x, out, target = np.array([2.0]), np.zeros(1), running_target("cpu")
    table = target.contents(Schedule((ADD,)), ["x", "out", "more"], ()).packed()
    values = [(x.ctypes.data, 0, 0), (out.ctypes.data, 0, 0), (0, 0.5, 0), (0, 0, 0), (0, 0, 0)]
    launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, P)(builtins().addresses["launch"])
    assert launch(table, b"".join(struct.pack("qdd", *each) for each in values), 0) == 0
    assert out == 2.5


def test_a_value_that_is_no_number_is_an_error():
    with pytest.raises(TypeError):
        running_target("cpu").launcher(ADD, ["x", "out", "more"])((np.zeros(1), np.zeros(1), "one"), 0)


def test_signatures_differ_exactly_where_numpy_says_that_arrays_do():
    def describe(x):
        return x.shape, x.strides, x.dtype, x.flags.writeable, x.ctypes.data % 16

    base = np.zeros(4096, np.uint8)
    arrays = [
        np.ndarray(shape, dtype, base, offset)[..., ::step]
        for shape, dtype, offset, step in itertools.product(
            [(4,), (4, 1), (1, 4), (0, 4), (2, 2, 2)], ["f4", ">f4", "i4", "f2", "u1"], [0, 4, 16], [1, -1]
        )
    ]
    arrays += [np.broadcast_to(each, each.shape) for each in arrays] + [np.zeros(())]
    signature = builtins().signature
    pairs = {(describe(each), signature((each,))) for each in arrays}
    assert len(pairs) == len({ours for _, ours in pairs}) == len({theirs for theirs, _ in pairs})
    for others in (base.view(np.recarray), None, 1.0, True, np.float64(1), np.zeros((1,) * 9), "a"):
        assert signature((base, others)) is None
    assert signature((base,) * 65) is None
