"""Compiling and launching on the CPU."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from llvmlite import binding

from tilewright.arrays.view import CPU
from tilewright.builder import Parameter, Program
from tilewright.targets import llvm
from tilewright.targets.arguments import packer
from tilewright.targets.chips import Cpu
from tilewright.targets.host import loader, pool
from tilewright.targets.host.chips import CPUS, HOST_TRIPLE
from tilewright.targets.host.machine import HostMachine
from tilewright.targets.launch import Kernel, Launch
from tilewright.targets.target import CompiledTarget, Launcher

MAX_LOADED = 256  # kernels that stay loaded though no launcher holds them


@cache
def _features() -> Mapping[str, bool]:
    with llvm.in_use():
        return binding.get_host_cpu_features() if HOST_TRIPLE.startswith("x86") else {}


def can_run(chip: Cpu) -> bool:
    return chip.triple == HOST_TRIPLE and all(map(_features().get, chip.needs))


def runnable_chips() -> list[Cpu]:
    """This processor's best instruction set for each width of vector, widest first."""
    best: dict[int, Cpu] = {}
    for chip in CPUS.values():
        if can_run(chip) and not (chip.slow_with and _features().get(chip.slow_with)):
            best.setdefault(chip.vector_bytes, chip)
    return list(best.values())


class HostTarget(CompiledTarget):
    chip: Cpu
    device = CPU

    def __init__(self, chip: Cpu) -> None:
        self.name, self.chip = f"cpu:{chip.name}", chip
        with llvm.in_use():
            self.title = f"{platform.machine()} {binding.get_host_cpu_name()} ({chip.name})"
        features = ",".join(f"+{feature}" for feature in chip.needs)
        self.machine, self.backend = HostMachine(chip), llvm.Backend(chip.triple, chip.model, features)
        self._loaded = lru_cache(MAX_LOADED)(self._load)

    @classmethod
    def native(cls, name: str | None = None) -> HostTarget:
        """This processor, with its best instruction set or the one named."""
        if name is None:
            return cls(runnable_chips()[0])
        if not can_run(CPUS[name]):
            others = ", ".join(chip.name for chip in CPUS.values() if can_run(chip))
            raise ValueError(f"this processor lacks {name}: it has {others}")
        return cls(CPUS[name])

    def code(self, program: Program) -> bytes:
        return self.backend.object_code(program.module)

    def _load(self, kernel: Kernel) -> tuple[loader.Library, tuple[Parameter, ...]]:
        binary = self.binary(kernel)
        return loader.Library(binary.code, kernel.name), binary.parameters

    def launcher(self, launch: Launch, slots: Sequence[str]) -> Launcher:
        (library, parameters), groups = self._loaded(launch.kernel), launch.groups
        pack = packer(parameters, launch.arguments, slots)
        run = pool.runner(launch.seconds, groups)
        return lambda values, stream: run(library.addresses[0], pack(values), groups)  # and keeps it loaded
