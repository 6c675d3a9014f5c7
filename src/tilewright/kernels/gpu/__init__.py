"""Kernel families for GPUs."""

from tilewright.arrays.dtypes import e4m3, e5m2
from tilewright.builder.hopper import WGMMA_RATE
from tilewright.kernels.gpu import direct, tiled, tiny
from tilewright.kernels.gpu.atom import MmaAtom, atom_for, scaled_atom, split_atom
from tilewright.kernels.gpu.hopper import persistent, sliced, weights
from tilewright.kernels.instance import Instance
from tilewright.problem import Gemm
from tilewright.targets.amd.chips import AmdGpu
from tilewright.targets.chips import Gpu


def instances_for(chip: Gpu) -> tuple[Instance[Gpu], ...]:
    if isinstance(chip, AmdGpu):
        wide_enough = (each for each in direct.INSTANCES if each.m >= 16)  # for AMD's instructions
        return (*tiled.amd_instances(chip), *tiny.INSTANCES, *wide_enough)
    portable = (*tiled.INSTANCES, *tiny.INSTANCES, *direct.INSTANCES)
    return (*persistent.INSTANCES, *sliced.INSTANCES, *weights.INSTANCES, *portable) if chip.hopper else portable


def roofline(problem: Gemm, chip: Gpu) -> tuple[float, float]:
    form = problem.form.decoded
    atoms = (atom_for(form, chip), split_atom(form, chip), scaled_atom(form, chip))
    atom = min((each for each in atoms if isinstance(each, MmaAtom)), key=lambda each: each.cycles)
    cycles, dtype = atom.cycles, atom.instruction.operands[0]
    if chip.hopper and (dtype.is_narrow or dtype.is_integer):
        size = 1 if {form.a.dtype, form.b.dtype} <= {e4m3, e5m2} else dtype.size
        cycles *= atom.instruction.rate * size / (2 * WGMMA_RATE)
    products = problem.batch * problem.m * problem.n * problem.k
    return products * cycles / (chip.sms * chip.clock), problem.bytes_moved / chip.bandwidth
