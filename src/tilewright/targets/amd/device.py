"""Loading and launching on a GPU that is present."""

from typing import Any

from tilewright.arrays.view import Device
from tilewright.targets.amd.chips import chip_named
from tilewright.targets.amd.driver import HipDriver, api, check, function_named, require_one_runtime
from tilewright.targets.amd.target import AmdTarget
from tilewright.targets.cache import Binary
from tilewright.targets.device import GpuDevice
from tilewright.targets.driver import DriverError
from tilewright.targets.launch import KernelSpec
from tilewright.targets.launcher.table import Api, Station

_MAX_WORK_ITEMS = 2**32 - 1  # a dispatch counts work-items, not workgroups, in 32 bits
_CALLED_NATIVELY = {
    "start": "hipModuleLaunchKernel",
    "current": "hipGetDevice",
    "is_capturing": "hipStreamIsCapturing",
    "stream_id": "hipStreamGetId",
}


class AmdDevice(GpuDevice, AmdTarget):
    def __init__(self, index: int) -> None:
        hip = api()
        if index >= (count := check(hip.hipGetDeviceCount())):
            raise ValueError(f"there is no hip:{index}: this machine has {count} AMD GPUs")
        properties = check(hip.hipGetDeviceProperties(index))
        try:
            chip = chip_named(properties.gcnArchName)
        except ValueError as error:
            raise DriverError(f"hip:{index} is {properties.name or 'an AMD GPU'}, and {error}") from None
        super().__init__(chip.with_units(properties.multiProcessorCount))
        self.name, self.title, self.device = f"hip:{index}", properties.name or chip.name, Device("hip", index)
        found = {use: function_named(name) for use, name in _CALLED_NATIVELY.items()}
        self.attach(HipDriver(index), Station(Api.HIP, ours=index, **found))

    def load(self, kernel: KernelSpec, binary: Binary) -> Any:
        require_one_runtime()
        module = check(api().hipModuleLoadData(binary.code))
        return check(api().hipModuleGetFunction(module, kernel.name))

    def most_groups(self, threads: int) -> int:
        return _MAX_WORK_ITEMS // threads

    def fail(self, status: int) -> None:
        check((api().hipError_t(status),))
