"""Compiling and launching on the CPU."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache

from llvmlite import binding

from tilewright.arrays.view import CPU
from tilewright.builder import Program
from tilewright.process import immortal
from tilewright.targets import llvm
from tilewright.targets.chips import Cpu
from tilewright.targets.host import jobs, loader, pool
from tilewright.targets.host.chips import CPUS, HOST_TRIPLE
from tilewright.targets.host.machine import HostMachine
from tilewright.targets.launch import KernelSpec, Launch, Launcher, Schedule
from tilewright.targets.launcher.table import Api, Contents, Loaded, Station
from tilewright.targets.launcher.target import NativeTarget
from tilewright.targets.target import host_workspace

MAX_LOADED = 256  # kernels that stay loaded though no launcher holds them


@cache
def _features() -> Mapping[str, bool]:
    if HOST_TRIPLE.startswith("x86"):
        with llvm.in_use():
            return dict(binding.get_host_cpu_features())
    if sys.platform != "linux":
        return {}
    first, second = (ctypes.CDLL(None).getauxval(ctypes.c_ulong(kind)) for kind in (16, 26))  # AT_HWCAP and AT_HWCAP2
    return {"dotprod": bool(first >> 20 & 1), "i8mm": bool(second >> 13 & 1), "bf16": bool(second >> 14 & 1)}


def _may_use(chip: Cpu) -> bool:
    """Linux makes room for AMX's registers only in a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, 18)."""
    if "amx-tile" not in chip.needs:
        return True
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18)))


def can_run(chip: Cpu) -> bool:
    return chip.triple == HOST_TRIPLE and all(map(_features().get, chip.needs))


def runnable_chips() -> list[Cpu]:
    """This processor's best instruction set for each width of vector, widest first."""
    best: dict[int, Cpu] = {}
    for chip in CPUS.values():
        if can_run(chip) and _may_use(chip) and not (chip.slow_with and _features().get(chip.slow_with)):
            best.setdefault(chip.vector_bytes, chip)
    return list(best.values())


class HostTarget(NativeTarget):
    chip: Cpu
    device = CPU

    def __init__(self, chip: Cpu) -> None:
        self.name, self.chip = f"cpu:{chip.name}", chip
        with llvm.in_use():
            processor = f"{platform.machine()} {binding.get_host_cpu_name()}"
        self.title, self._tuned_as = f"{processor} ({chip.name})", f"{processor} ({chip.extends or chip.name})"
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
        if not _may_use(CPUS[name]):
            raise ValueError("this processor has AMX, but the system does not let this process use it")
        return cls(CPUS[name])

    @property
    def tuned_as(self) -> str:
        return self._tuned_as

    def code(self, program: Program) -> bytes:
        return self.backend.object_code(program.module)

    @cached_property
    def station(self) -> Station:  # type: ignore[override]
        return immortal(Station(Api.CPU, start=jobs.runtime().run, host_stream=pool.spare_stream()))

    def _load(self, kernel: KernelSpec) -> Loaded:
        binary = self.binary(kernel)
        library = loader.LoadedObject(binary.code, kernel.name)
        return Loaded(library.addresses[0], replace(binary, code=b""), library)

    def loaded(self, launch: Launch) -> Loaded:
        return self._loaded(launch.kernel)

    def is_brief(self, schedule: Schedule) -> bool:
        borrows = schedule.workspace_bytes or schedule.counter_bytes
        return not borrows and pool.is_brief(sum(launch.seconds for launch in schedule.launches))

    def provider(self, contents: Contents, enqueue: Launcher) -> Launcher:
        run, header = pool.runner(contents.seconds, contents.groups), contents.header
        if not (header.workspace_bytes or header.counter_bytes):
            return lambda values, _: run(enqueue, values)
        return lambda values, _: run(enqueue, values + host_workspace(header.workspace_bytes, header.counter_bytes))

    def fail(self, status: int) -> None:
        """Nothing fails on a CPU. Only a deputy is refused, if Ctrl-C has withdrawn its stream before it started."""
