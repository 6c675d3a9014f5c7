"""A GPU that is present, whoever made it."""

import ctypes
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.targets.arguments import Values
from tilewright.targets.cache import Binary
from tilewright.targets.driver import Driver, reclaiming
from tilewright.targets.launch import Kernel, Schedule
from tilewright.targets.target import Chain, CompiledTarget
from tilewright.targets.workspace import Workspaces

REMEMBERED = 256  # sets of pointers for each launch; allocators hand the same few out again and again


class GpuDevice(CompiledTarget):
    def attach(self, driver: Driver) -> None:
        self.driver, self._workspaces = driver, Workspaces(driver)
        self._loaded: dict[Kernel, tuple[Any, Binary]] = {}

    @abstractmethod
    def load(self, kernel: Kernel, binary: Binary) -> Any:
        """The driver's handle for a kernel."""

    def loaded(self, kernel: Kernel) -> tuple[Any, Binary]:
        """Kernels stay loaded, since a captured graph may launch one at any time."""
        if kernel not in self._loaded:
            # Compiling sets off Python's collector, and what that frees may call the driver too.
            with self.driver.outside_capture():
                binary = self.binary(kernel)
                self._loaded[kernel] = reclaiming(lambda: self.load(kernel, binary)), replace(binary, code=b"")
        return self._loaded[kernel]

    def run_with_workspace(self, schedule: Schedule, chain: Chain, values: Values, stream: int) -> None:
        self._workspaces.run(schedule, chain, values, stream)

    def uploaded(self, table: np.ndarray[Any, Any], stream: int) -> AbstractContextManager[int]:
        return self._workspaces.uploaded(table.ctypes.data, table.nbytes, stream)

    def read_back(self, address: int, size: int, stream: int) -> bytes | None:
        content = ctypes.create_string_buffer(size)
        with self.driver.outside_capture():
            if self.driver.capture_on(stream):
                return None
            self.driver.copy_out(ctypes.addressof(content), address, size, stream)
            self.driver.wait_for(stream)
        return content.raw

    def synchronize(self, stream: int) -> None:
        with self.driver.outside_capture():
            self.driver.wait_for(stream)
