"""Loading and launching on a GPU that is present."""

from dataclasses import replace
from typing import Any

from tilewright.arrays.view import Device
from tilewright.targets.cache import Binary
from tilewright.targets.device import GpuDevice
from tilewright.targets.driver import DriverError
from tilewright.targets.launch import KernelSpec
from tilewright.targets.launcher.table import Api, Station
from tilewright.targets.nvidia.chips import chip_for
from tilewright.targets.nvidia.driver import OLDEST_DRIVER, CudaDriver, api, check, outside_capture
from tilewright.targets.nvidia.target import NvidiaTarget

_BANDWIDTH_REACHED = 0.91  # of the memory bus's peak
_CALLED_NATIVELY = {
    "start": b"cuLaunchKernelEx",
    "current": b"cuCtxGetCurrent",
    "encode": b"cuTensorMapEncodeTiled",
    "is_capturing": b"cuStreamIsCapturing",
    "stream_id": b"cuStreamGetId",
}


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
        ptx_version = 86 if check(cu.cuDriverGetVersion()) >= 12070 else 80
        chip = chip_for(capability, ptx_version)
        peak = 2 * 1000 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        super().__init__(
            replace(
                chip,
                sms=attribute("MULTIPROCESSOR_COUNT"),
                shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
                bandwidth=peak * _BANDWIDTH_REACHED or chip.bandwidth,
            ),
            ptx_version,
        )
        self.name, self.title, self.device = f"cuda:{index}", title, Device("cuda", index)
        self.context = check(cu.cuDevicePrimaryCtxRetain(handle))  # the one that torch, CuPy and JAX use
        found = {use: check(cu.cuGetProcAddress(name, OLDEST_DRIVER, 0))[0] for use, name in _CALLED_NATIVELY.items()}
        driver = CudaDriver(self.context, index, has_pools=bool(attribute("MEMORY_POOLS_SUPPORTED")))
        self.attach(driver, Station(Api.CUDA, ours=int(self.context), **found))

    def load(self, kernel: KernelSpec, binary: Binary) -> Any:
        cu = api()
        with outside_capture(self.context):  # which outlives any green context, and shares its modules with them
            module = check(cu.cuModuleLoadData(binary.code + b"\0"))
            function = check(cu.cuModuleGetFunction(module, kernel.name.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, limit, binary.shared_bytes))
        return function

    def most_groups(self, threads: int) -> int:
        return 2**31 - 1

    def fail(self, status: int) -> None:
        check((api().CUresult(status),))
