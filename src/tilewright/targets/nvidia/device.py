"""Loading and launching on a GPU that is present."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilewright.arrays.dtypes import tf32
from tilewright.arrays.view import Device
from tilewright.targets.arguments import Values, packer
from tilewright.targets.cache import Binary
from tilewright.targets.device import REMEMBERED, GpuDevice
from tilewright.targets.driver import DriverError
from tilewright.targets.launch import Kernel, Launch, TensorMap
from tilewright.targets.nvidia.chips import chip_for
from tilewright.targets.nvidia.driver import CudaDriver, api, check, outside_capture
from tilewright.targets.nvidia.graphs import Graphs, Node
from tilewright.targets.nvidia.target import NvidiaTarget
from tilewright.targets.target import Chain, Launcher

_BANDWIDTH_REACHED = 0.91  # of the memory bus's peak


class NvidiaDevice(GpuDevice, NvidiaTarget):
    def __init__(self, index: int) -> None:
        cu = api()
        if index >= (count := check(cu.cuDeviceGetCount())):
            raise ValueError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPUs")
        handle = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(which, handle)))

        title = check(cu.cuDeviceGetName(128, handle)).partition(b"\0")[0].decode()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < 80:
            raise DriverError(f"{title} is sm_{capability}, and Tilewright needs sm_80 or later")
        is_recent = check(cu.cuDriverGetVersion()) >= 12070
        ptx_version = 86 if is_recent else 80
        chip = chip_for(capability, ptx_version)
        peak = 2 * 1000 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        super().__init__(
            replace(
                chip,
                units=attribute("MULTIPROCESSOR_COUNT"),
                shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
                bandwidth=peak * _BANDWIDTH_REACHED or chip.bandwidth,
            ),
            ptx_version,
        )
        self.name, self.title, self.device = f"cuda:{index}", title, Device("cuda", index)
        self.context = check(cu.cuDevicePrimaryCtxRetain(handle))  # the one that torch, CuPy and JAX use
        self._graphs = Graphs(self.context) if is_recent else None
        self.attach(CudaDriver(self.context, index, has_pools=bool(attribute("MEMORY_POOLS_SUPPORTED"))))

    def load(self, kernel: Kernel, binary: Binary) -> Any:
        cu = api()
        with outside_capture(self.context):  # which outlives any green context, and shares its modules with them
            module = check(cu.cuModuleLoadData(binary.code + b"\0"))
            function = check(cu.cuModuleGetFunction(module, kernel.name.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, limit, binary.shared_bytes))
        return function

    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        cu, driver = api(), self.driver
        _, function, binary, pack = self._node(launch, slots)
        start, current, ours = cu.cuLaunchKernelEx, cu.cuCtxGetCurrent, int(self.context)

        # Neither of these is changed once made, so threads can share them.
        @lru_cache(REMEMBERED)
        def configure(stream: int) -> Any:
            return _configuration(launch, binary, stream)

        @lru_cache(REMEMBERED)
        def fill(values: Values) -> tuple[int, object]:
            block = (ctypes.c_char_p * 1)(pack(values))
            return ctypes.addressof(block), block

        def run(values: Values, stream: int) -> None:
            parameters = fill(values)
            if int(current()[1] or 0) == ours:
                outcome = start(configure(stream), function, parameters[0], 0)
            else:
                with driver.outside_capture():
                    outcome = start(configure(stream), function, parameters[0], 0)
            if outcome[0]:
                check(outcome)

        return run

    def chain(self, launches: Sequence[Launch], slots: Sequence[str]) -> Chain:
        chain, graphs, start = super().chain(launches, slots), self._graphs, api().cuGraphLaunch
        if len(launches) == 1 or graphs is None:
            return chain
        nodes, run = [self._node(launch, slots) for launch in launches], chain.run

        def rerun(values: Values, stream: int) -> None:
            if (graph := graphs.made.get(key := (run, values))) is None:
                run(values, stream)
                graphs.count(key, nodes, values)
            elif (outcome := start(graph, stream))[0]:
                check(outcome)

        return Chain(run, rerun)

    def _node(self, launch: Launch, slots: Sequence[str]) -> Node:
        function, binary = self.loaded(launch.kernel)
        return Node(launch, function, binary, packer(binary.parameters, launch.arguments, slots, self._encoder))

    def _encoder(self, tensor: TensorMap) -> Callable[[int], bytes]:
        cu = api()
        swizzle = getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor.line_bytes}B")
        element = "TFLOAT32" if tensor.dtype is tf32 else f"UINT{tensor.dtype.bits}"
        kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")
        geometry = (
            [cu.cuuint64_t(size) for size in tensor.sizes],
            [cu.cuuint64_t(stride) for stride in tensor.strides],
            [cu.cuuint32_t(size) for size in tensor.box],
            [cu.cuuint32_t(1) for _ in tensor.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

        @lru_cache(REMEMBERED)
        def encode(address: int) -> bytes:
            with outside_capture(self.context):
                encoded = check(cu.cuTensorMapEncodeTiled(kind, len(tensor.sizes), address, *geometry))
            return ctypes.string_at(encoded.getPtr(), 128)

        return encode


def _configuration(launch: Launch, binary: Binary, stream: int) -> Any:
    cu, attributes = api(), []
    if launch.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if binary.starts_early:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.groups, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = binary.shared_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
