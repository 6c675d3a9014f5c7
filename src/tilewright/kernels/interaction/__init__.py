"""DLRM's dot interaction: the products of each sample's features with one another, and their gradient."""

from tilewright.kernels.interaction import cpu, gpu
from tilewright.kernels.interaction.problem import InteractionInstance
from tilewright.targets.chips import Chip, Cpu


def instances_for(chip: Chip) -> tuple[InteractionInstance[Chip], ...]:
    return cpu.INSTANCES if isinstance(chip, Cpu) else gpu.INSTANCES  # type: ignore[return-value]
