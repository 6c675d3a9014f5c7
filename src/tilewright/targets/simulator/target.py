"""Launching in the simulator."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.arrays.view import CPU
from tilewright.builder import Parameter
from tilewright.float_mode import in_ieee_mode
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import (
    COUNTERS,
    WORKSPACE,
    Address,
    Hazard,
    KernelSpec,
    Launch,
    Launcher,
    Schedule,
    Slot,
    TensorMap,
    Values,
    plain,
)
from tilewright.targets.simulator.gpu import SimulatedGpu, address_of
from tilewright.targets.simulator.hopper import SimulatedHopper
from tilewright.targets.simulator.hopper.layouts import map_refusal
from tilewright.targets.simulator.hopper.machine import SimulatedHopperMachine
from tilewright.targets.simulator.interpreter import Array, Interpreter
from tilewright.targets.simulator.machine import SimulatedMachine
from tilewright.targets.simulator.memory import Region, SimulationError
from tilewright.targets.target import Target, host_workspace

_RESIDENT_WORK_ITEMS = 4096  # enough that NumPy's cost for each call no longer matters
_RESIDENT_SHARED_BYTES = 16 << 20  # so that small workgroups with much shared memory do not fill the host's


def _map(array: Address, address: int, regions: list[Region]) -> int:
    """Add the regions of an argument, which are numbered from 1, and return what the kernel sees of its address."""
    if array.table is None:
        regions.append(Region.of_host(array.slot, address + array.offset, array.span))
        return address_of(len(regions)) + regions[-1].skew
    entries, shift, (low, high) = array.table
    table = Region.of_host(array.slot, address, (0, 8 * entries)).memory.view(np.int64)
    first = int(table.min()) + shift
    starts = table + shift - first
    matrices = Region.of_host(array.slot, first, (low, int(starts.max()) + high))
    regions.append(replace(matrices, pieces=(np.sort(starts) + low, high - low)))
    translated = starts + (address_of(len(regions)) + matrices.skew - shift)
    regions.append(Region(f"the addresses of {array.slot}", translated.view(np.uint8), 0, array.span))
    return address_of(len(regions))


def _encoded(name: str, tensor: TensorMap, address: int) -> tuple[TensorMap, Region]:
    array = tensor.address
    if why := map_refusal(tensor, address + array.offset):
        raise SimulationError(f"the tensor map '{name}' {why}")
    return tensor, Region.of_host(array.slot, address + array.offset, array.span)


def _packed(parameters: Sequence[Parameter], arguments: Mapping[str, Any], at: Mapping[str, Any]) -> Array:
    """The block of arguments, with what the call has put in its slots."""
    block = b""
    for name, code, offset in parameters:
        if isinstance(given := arguments[name], Slot):
            given = getattr(at[given.name], given.part or "real")
        block = block.ljust(offset, b"\0") + struct.pack(code, given)
    return np.frombuffer(block, np.uint8).copy()


class Simulator(Target):
    chip: Gpu
    device = CPU

    def __init__(self, chip: Gpu) -> None:
        self.name, self.title = f"sim:{chip.name}", f"simulated {chip.name}"
        self.chip = chip
        self.machine = machine = (SimulatedHopperMachine if chip.hopper else SimulatedMachine)(chip)
        self._program = lru_cache(64)(lambda kernel: kernel.generate(machine))

    def assembly(self, kernel: KernelSpec) -> str:
        return str(self._program(kernel).module)

    def prepare(
        self, schedule: Schedule, slots: Sequence[str], hazards: Sequence[Hazard] = (), detour: Launcher | None = None
    ) -> Launcher:
        launchers = [self.launcher(launch, (*slots, WORKSPACE, COUNTERS)) for launch in schedule.launches]

        def run(values: Values, stream: int) -> None:
            at = dict(zip(slots, plain(values), strict=True))
            if detour and any(
                x.low < (gap := at[x.read] - at[x.written]) < x.high and gap != x.harmless for x in hazards
            ):
                return detour(values, stream)
            borrowed = host_workspace(schedule.workspace_bytes, schedule.counter_bytes)
            for launcher in launchers:
                launcher((*at.values(), *plain(borrowed)), stream)
            return None

        return run

    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        program = self._program(launch.kernel)
        arrays = {name: each for name, each in launch.arguments.items() if isinstance(each, Address)}
        maps = {name: each for name, each in launch.arguments.items() if isinstance(each, TensorMap)}
        records = {name: index.to_bytes(8, "little") for index, name in enumerate(maps)}
        fitting = _RESIDENT_WORK_ITEMS // launch.kernel.threads, _RESIDENT_SHARED_BYTES // (program.shared_bytes + 1)
        resident = max(min(fitting) // launch.cluster, 1) * launch.cluster

        @in_ieee_mode
        def run(values: Values, stream: int) -> None:
            regions: list[Region] = []
            at = {slot: values[slots.index(slot)] for slot in slots}  # a user's own "workspace" comes before ours
            addresses = {name: _map(array, at[array.slot], regions) for name, array in arrays.items()}
            block = _packed(program.parameters, {**launch.arguments, **addresses, **records}, at)
            regions.insert(0, Region("arguments", block, 0, (0, len(block))))
            gpu = SimulatedGpu(self.chip, launch, program.shared_bytes)
            if self.chip.hopper:
                gpu = SimulatedHopper(self.chip, launch, program)
                gpu.maps = [_encoded(name, each, at[each.address.slot]) for name, each in maps.items()]
            interpreter = Interpreter(program.function, gpu)
            with np.errstate(all="ignore"):
                for first in range(0, launch.groups, resident):
                    work_items = gpu.admit(range(first, min(first + resident, launch.groups)), regions)
                    interpreter.run(np.array([address_of(0)], np.uint64), work_items)
                    gpu.retire()

        return run
