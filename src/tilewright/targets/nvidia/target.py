"""Generating PTX, which needs neither a GPU nor a driver."""

from tilewright.arrays.view import Device
from tilewright.builder import Program
from tilewright.targets.chips import Gpu
from tilewright.targets.llvm import Backend
from tilewright.targets.nvidia.hopper import HopperMachine
from tilewright.targets.nvidia.machine import NvidiaMachine
from tilewright.targets.target import CompiledTarget


class NvidiaTarget(CompiledTarget):
    chip: Gpu

    def __init__(self, chip: Gpu, ptx_version: int = 86) -> None:
        self.name = self.title = chip.name
        self.chip, self.device = chip, Device("cuda", 0)
        self.machine = (HopperMachine if chip.hopper else NvidiaMachine)(chip, ptx_version)
        self.backend = Backend("nvptx64-nvidia-cuda", chip.name + "a" * chip.hopper, f"+ptx{ptx_version}")

    def code(self, program: Program) -> bytes:
        return self.backend.assembly(program.module).encode()
