"""A GPU that is present, whoever made it."""

import ctypes
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.process import immortal
from tilewright.targets.cache import Binary
from tilewright.targets.driver import Driver, reclaiming
from tilewright.targets.launch import KernelSpec, Launch, Launcher, Schedule
from tilewright.targets.launcher.table import Contents, Loaded, Station
from tilewright.targets.launcher.target import NativeTarget
from tilewright.targets.workspace import Workspaces


class GpuDevice(NativeTarget):
    def attach(self, driver: Driver, station: Station) -> None:
        self.driver, self.station, self._workspaces = driver, immortal(station), Workspaces(driver, station)
        self._loaded: dict[KernelSpec, Loaded] = {}

    @abstractmethod
    def load(self, kernel: KernelSpec, binary: Binary) -> Any:
        """The driver's handle for a kernel."""

    @abstractmethod
    def most_groups(self, threads: int) -> int:
        """In one launch."""

    def loaded(self, launch: Launch) -> Loaded:
        """Kernels stay loaded, since a captured graph may launch one at any time."""
        kernel = launch.kernel
        if launch.groups > (most := self.most_groups(kernel.threads)):
            raise ValueError(
                f"this takes {launch.groups} workgroups of {kernel.threads} work-items, and a launch on this GPU has "
                f"at most {most}: cut the batch into parts"
            )
        if (loaded := self._loaded.get(kernel)) is None:
            # Compiling sets off Python's collector, and what that frees may call the driver too.
            with self.driver.outside_capture():
                binary = self.binary(kernel)
                function = reclaiming(lambda: self.load(kernel, binary))
                loaded = self._loaded[kernel] = Loaded(int(function), replace(binary, code=b""), function)
        return loaded

    def provider(self, contents: Contents, enqueue: Launcher) -> Launcher:
        header = contents.header
        return partial(self._workspaces.run, Schedule((), header.workspace_bytes, header.counter_bytes), enqueue)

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
