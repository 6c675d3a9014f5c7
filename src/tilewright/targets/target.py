"""A place where kernels compile and run."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.arrays.view import Device
from tilewright.builder import Machine, Program
from tilewright.integers import round_up
from tilewright.targets import cache
from tilewright.targets.arguments import Values
from tilewright.targets.chips import Chip
from tilewright.targets.launch import COUNTERS, WORKSPACE, Kernel, Launch, Schedule

if TYPE_CHECKING:  # LLVM takes a while to load
    from tilewright.targets.llvm import Backend

Launcher: TypeAlias = Callable[[Values, int], None]  # takes a call's values and its stream


class Chain(NamedTuple):
    """A schedule's launches, one after another."""

    run: Launcher
    rerun: Launcher  # for calls that may well recur: outside a capture, with the device current, and one at a time


class Target(ABC):
    name: str  # as `target=` spells it
    title: str  # the hardware, for people
    chip: Chip
    device: Device  # where its arrays live

    @abstractmethod
    def assembly(self, kernel: Kernel) -> str: ...

    @abstractmethod
    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        """Compile and load the launch's kernel, and settle all that does not change from call to call."""

    def prepare(self, schedule: Schedule, slots: Sequence[str]) -> Launcher:
        if len(schedule.launches) == 1 and not schedule.workspace_bytes:
            return self.launcher(schedule.launches[0], slots)
        return partial(self.run_with_workspace, schedule, self.chain(schedule.launches, (*slots, WORKSPACE, COUNTERS)))

    def chain(self, launches: Sequence[Launch], slots: Sequence[str]) -> Chain:
        launchers = [self.launcher(launch, slots) for launch in launches]

        def run(values: Values, stream: int) -> None:
            for launch in launchers:
                launch(values, stream)

        return Chain(run, run)

    def run_with_workspace(self, schedule: Schedule, chain: Chain, values: Values, stream: int) -> None:
        """Lend the launches memory that nothing else uses while they run."""
        workspace = np.empty(schedule.workspace_bytes + 64, np.uint8)
        counters = np.zeros(schedule.counter_bytes, np.uint8)
        chain.run((*values, round_up(workspace.ctypes.data, 64), counters.ctypes.data), stream)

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

    def assembly(self, kernel: Kernel) -> str:
        return self.backend.assembly(kernel.generate(self.machine).module)

    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        """A target that is present overrides this."""
        name = self.name
        raise ValueError(f"'{name}' is a chip to generate code for: run it on '{self.device.kind}' or 'sim:{name}'")

    def binary(self, kernel: Kernel) -> cache.Binary:
        def build() -> cache.Binary:
            program = kernel.generate(self.machine)
            return cache.Binary(self.code(program), program.parameters, program.shared_bytes, program.starts_early)

        return cache.cached(f"{self.chip} {self.backend} {kernel.description}", build)
