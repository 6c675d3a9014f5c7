"""The kernel families. Each has a config record, what it supports, its cost, and its body."""

from functools import cache
from importlib import import_module
from typing import Any

from tilewright.kernels.instance import Instance
from tilewright.problem import Gemm
from tilewright.process import delaying_forks
from tilewright.targets.chips import Chip, Cpu


@delaying_forks()
def _families(chip: Chip) -> Any:
    """Most processes use one kind of device, and load only its families."""
    return import_module(f"{__name__}.{'cpu' if isinstance(chip, Cpu) else 'gpu'}")


@cache
def instances_for(chip: Chip) -> tuple[Instance[Chip], ...]:
    return tuple(_families(chip).instances_for(chip))


def roofline(problem: Gemm, chip: Chip) -> tuple[float, float]:
    """The seconds that the arithmetic alone would take, and the memory traffic alone."""
    arithmetic, traffic = _families(chip).roofline(problem, chip)
    return arithmetic, traffic
