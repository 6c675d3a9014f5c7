"""Which rig a target's name stands for."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tilewright.bench.cpu import CpuRig
from tilewright.bench.cuda import CudaRig
from tilewright.bench.hip import HipRig
from tilewright.bench.rig import Rig
from tilewright.targets.amd import driver as hip
from tilewright.targets.nvidia.driver import device_count

AMD_DRIVER = Path("/dev/kfd")


def _can_time_amd() -> bool:
    """Many CPUs have a small Radeon in them, so it takes ROCm's torch to show that the GPU is meant."""
    with suppress(ImportError, OSError):
        return bool(AMD_DRIVER.exists() and HipRig.version_in(import_module("torch")) and hip.device_count())
    return False


def default_target() -> str:
    return "cuda" if device_count() else "hip" if _can_time_amd() else "cpu"


def open_rig(target: str | None = None) -> Rig:
    """For 'cpu', 'cpu:avx2', 'cuda', 'cuda:1', 'hip' or 'hip:1'; by default the GPU, where there is one."""
    name = (target or default_target()).lower()
    match name.partition(":")[0]:
        case "cpu":
            return CpuRig(name)
        case "cuda":
            return CudaRig(name)
        case "hip":
            return HipRig(name)
    raise ValueError(f"cannot time on '{target}': use cpu, cpu:avx2 or the like, cuda, cuda:N, hip, or hip:N")
