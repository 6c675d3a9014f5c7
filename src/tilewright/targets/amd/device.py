"""Loading and launching on a GPU that is present."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tilewright.arrays.view import Device
from tilewright.targets.amd.chips import chip_named
from tilewright.targets.amd.driver import HipDriver, api, check, require_one_runtime
from tilewright.targets.amd.target import AmdTarget
from tilewright.targets.arguments import Values, packer
from tilewright.targets.cache import Binary
from tilewright.targets.device import REMEMBERED, GpuDevice
from tilewright.targets.driver import DriverError
from tilewright.targets.launch import Kernel, Launch
from tilewright.targets.target import Launcher

_MAX_WORK_ITEMS = 2**32 - 1  # a dispatch counts work-items, not workgroups, in 32 bits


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
        self.attach(HipDriver(index))

    def load(self, kernel: Kernel, binary: Binary) -> Any:
        require_one_runtime()
        module = check(api().hipModuleLoadData(binary.code))
        return check(api().hipModuleGetFunction(module, kernel.name))

    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        if launch.groups * launch.kernel.threads > _MAX_WORK_ITEMS:
            raise ValueError(
                f"this takes {launch.groups} workgroups of {launch.kernel.threads} work-items, and a launch on an "
                f"AMD GPU has at most {_MAX_WORK_ITEMS} work-items: cut the batch into parts"
            )
        function, binary = self.loaded(launch.kernel)
        pack = packer(binary.parameters, launch.arguments, slots)
        start, driver = api().hipModuleLaunchKernel, self.driver
        shape = (launch.groups, 1, 1, launch.kernel.threads, 1, 1, 0)  # the code object says how much LDS it takes

        @lru_cache(REMEMBERED)
        def fill(values: Values) -> _Arguments:
            return _Arguments(pack(values))

        def run(values: Values, stream: int) -> None:
            arguments = fill(values)
            if driver.is_current():
                outcome = start(function, *shape, stream, None, arguments.address)
            else:
                with driver.outside_capture():
                    outcome = start(function, *shape, stream, None, arguments.address)
            if outcome[0]:
                check(outcome)

        return run


class _Arguments:
    """A packed block, in the list that a launch takes as `extra`. It never changes, so threads can share it."""

    def __init__(self, block: bytes) -> None:
        hip = api()
        self._block, self._size = ctypes.create_string_buffer(block), ctypes.c_size_t(len(block))
        self._list = (ctypes.c_void_p * 5)(
            hip.HIP_LAUNCH_PARAM_BUFFER_POINTER,
            ctypes.addressof(self._block),
            hip.HIP_LAUNCH_PARAM_BUFFER_SIZE,
            ctypes.addressof(self._size),
            hip.HIP_LAUNCH_PARAM_END,
        )
        self.address = ctypes.addressof(self._list)
