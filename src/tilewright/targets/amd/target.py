"""Generating AMD's code objects, which needs neither a GPU nor ROCm."""

import re

from tilewright.arrays.view import Device
from tilewright.builder import Program
from tilewright.targets.amd.chips import AmdGpu
from tilewright.targets.amd.entry import with_kernel
from tilewright.targets.amd.linker import link
from tilewright.targets.amd.machine import AmdMachine
from tilewright.targets.amd.main_loop import MainLoop
from tilewright.targets.launch import KernelSpec
from tilewright.targets.llvm import Backend
from tilewright.targets.target import CompiledTarget

_USAGE = {
    "vgpr_count": "vector registers",
    "sgpr_count": "scalar registers",
    "group_segment_fixed_size": "bytes of LDS",
    "private_segment_fixed_size": "bytes of scratch",
}


class AmdTarget(CompiledTarget):
    chip: AmdGpu

    def __init__(self, chip: AmdGpu) -> None:
        self.name = self.title = chip.name
        self.chip, self.machine, self.device = chip, AmdMachine(chip), Device("hip", 0)
        self.backend = Backend("amdgcn-amd-amdhsa", chip.name, f"+wavefrontsize{chip.wave_size}")

    def code(self, program: Program) -> bytes:
        return link(self.backend.object_code(with_kernel(program)))

    def assembly(self, kernel: KernelSpec) -> str:
        """It ends with what the main loop is made of, and with what the kernel takes up."""
        text = self.backend.assembly(with_kernel(kernel.generate(self.machine)), commented=True)
        counts = dict(re.findall(r"\.(\w+):\s+(\d+)$", text, re.MULTILINE))
        usage = ", ".join(f"{counts[key]} {what}" for key, what in _USAGE.items())
        lines = loop.report() if (loop := MainLoop.of(text)) else []
        lines += [f"occupancy: {waves} waves on a SIMD" for waves in re.findall(r"; Occupancy: (\d+)", text)]
        lines.append(f"{kernel.name} on {self.chip.name}, {kernel.threads} work-items: {usage}")
        return text + "".join(f"; {line}\n" for line in lines)
