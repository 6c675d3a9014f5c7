"""Kernel families for CPUs, in the words of BLIS.

A kernel is made of a tile scheduler, loaders, a microkernel and an epilogue, each in the module of that name.
"""

from tilewright.kernels.cpu import dots, matrix, packed, streamed, tiny, unpacked
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.family import BYTES_A_CYCLE, CLOCK
from tilewright.kernels.instance import Instance
from tilewright.problem import Gemm
from tilewright.targets.chips import Cpu


def instances_for(chip: Cpu) -> tuple[Instance[Cpu], ...]:
    everywhere = *packed.INSTANCES, *streamed.INSTANCES, *dots.INSTANCES, *tiny.INSTANCES, *unpacked.INSTANCES
    return *everywhere, *matrix.instances_for(chip)


def roofline(problem: Gemm, chip: Cpu) -> tuple[float, float]:
    """For one nominal core."""
    arithmetic = Arithmetic.fastest(problem.form, chip)
    flops_a_cycle = 4 * arithmetic.lanes * arithmetic.parts * arithmetic.depth / arithmetic.slots
    return problem.flops / (flops_a_cycle * CLOCK), problem.bytes_moved / (BYTES_A_CYCLE * CLOCK)
