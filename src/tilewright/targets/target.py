"""A place where kernels compile and run."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.arrays.view import Device
from tilewright.builder import Machine, Program
from tilewright.targets import cache
from tilewright.targets.chips import Chip
from tilewright.targets.launch import Hazard, KernelSpec, Launch, Launcher, Schedule, Values

if TYPE_CHECKING:  # LLVM takes a while to load
    from tilewright.targets.llvm import Backend


class Target(ABC):
    name: str  # as `target=` spells it
    title: str  # the hardware, for people
    chip: Chip
    device: Device  # where its arrays live
    runs_tables = False  # whether it is a `NativeTarget`

    @property
    def tuned_as(self) -> str:
        """The title that names its tuning file."""
        return self.title

    @abstractmethod
    def assembly(self, kernel: KernelSpec) -> str: ...

    def prepare(
        self, schedule: Schedule, slots: Sequence[str], hazards: Sequence[Hazard] = (), detour: Launcher | None = None
    ) -> Launcher:
        """Compile and load the kernels, and settle all that does not change from call to call.

        Where a call meets one of the hazards, `detour` runs in its place. A target that can run kernels overrides this.
        """
        name = self.name
        raise ValueError(f"'{name}' is a chip to generate code for: run it on '{self.device.kind}' or 'sim:{name}'")

    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        return self.prepare(Schedule((launch,)), slots)

    def uploaded(self, table: np.ndarray[Any, Any], stream: int) -> AbstractContextManager[int]:
        """The address at which the launches inside the block find a host array, which must stay alive until its end."""
        return nullcontext(table.ctypes.data)

    def read_back(self, address: int, size: int, stream: int) -> bytes | None:
        """What memory holds once the stream's work is done; None if the stream is being captured, and so runs none."""
        return ctypes.string_at(address, size)

    def synchronize(self, stream: int) -> None:  # noqa: B027
        """Wait for all that has been launched on a stream."""


class CompiledTarget(Target):
    """A target whose kernels go through LLVM and the disk cache."""

    machine: Machine
    backend: "Backend"

    @abstractmethod
    def code(self, program: Program) -> bytes:
        """What the loader takes."""

    def assembly(self, kernel: KernelSpec) -> str:
        return self.backend.assembly(kernel.generate(self.machine).module)

    def binary(self, kernel: KernelSpec) -> cache.Binary:
        def build() -> cache.Binary:
            program = kernel.generate(self.machine)
            return cache.Binary(self.code(program), program.parameters, program.shared_bytes, program.starts_early)

        return cache.cached(f"{self.chip} {self.backend} {kernel!r}", build)


def host_workspace(size: int, counter_bytes: int) -> Values:
    """Memory and counters that nothing else uses."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :], np.zeros(counter_bytes, np.uint8)
