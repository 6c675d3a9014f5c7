"""Targets describe a device, and lower, compile, cache and launch kernels for it."""

import functools
from importlib import import_module

from tilewright.arrays.view import GPU_KINDS, Device
from tilewright.process import delaying_forks
from tilewright.targets.amd.chips import AMD_CHIPS, AMD_RELATIVES, chip_named
from tilewright.targets.host.chips import CPUS
from tilewright.targets.nvidia.chips import NVIDIA_CHIPS
from tilewright.targets.target import Target

GPUS = NVIDIA_CHIPS | AMD_CHIPS | AMD_RELATIVES


def find_target(name: str | None, device: Device) -> Target:
    """The target that runs arrays on `device`: the one named, or else the device's own."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"target must be a name such as 'cpu' or 'sim:gfx942', not {type(name).__name__}")
    name = name and name.lower()
    if name and device.kind == "hip":
        name = name.replace("cuda", "hip")  # as ROCm's builds of torch and CuPy call their GPUs
    name = str(device) if name is None or name == device.kind else name
    kind = name.partition(":")[0]
    home = name if kind in GPU_KINDS else "cpu"
    if kind in ("cpu", "sim", *GPU_KINDS) and home != str(device):
        raise ValueError(f"target '{name}' runs arrays that are on {home}, but these are on {device}: move them")
    return running_target(name)


@functools.cache
@delaying_forks()
def running_target(name: str) -> Target:
    """'cpu', 'cpu:avx2', 'cuda', 'cuda:1', 'hip', 'hip:1' or 'sim:gfx942'."""
    kind, _, detail = name.partition(":")
    if kind == "cpu" and (not detail or detail in CPUS):
        from tilewright.targets.host.target import HostTarget

        return HostTarget.native(detail or None)
    if name in GPU_KINDS:
        return running_target(f"{name}:0")
    if kind == "cuda" and detail.isdecimal():
        from tilewright.targets.nvidia.device import NvidiaDevice

        return NvidiaDevice(int(detail))
    if kind == "hip" and detail.isdecimal():
        from tilewright.targets.amd.device import AmdDevice

        return AmdDevice(int(detail))
    if kind == "sim" and detail in GPUS:
        from tilewright.targets.simulator.target import Simulator

        return Simulator(GPUS[detail])
    raise ValueError(
        f"unknown target '{name}': use 'cpu', 'cuda:N', 'hip:N', 'cpu:' with one of {', '.join(CPUS)}, "
        f"or 'sim:' with one of {', '.join(GPUS)}"
    )


@delaying_forks()
def current_device(kind: str) -> int:
    """The number of the GPU that this thread's own calls of CUDA or HIP would use."""
    number: int = import_module(f"{__name__}.{'nvidia' if kind == 'cuda' else 'amd'}.driver").current_device()
    return number


@delaying_forks()
def assembling_target(name: str) -> Target:
    """A target that need not be present: also a bare chip, such as 'sm_90', 'gfx942' or 'neon'."""
    if name in CPUS:
        from tilewright.targets.host.target import HostTarget

        return HostTarget(CPUS[name])
    if name in NVIDIA_CHIPS:
        from tilewright.targets.nvidia.target import NvidiaTarget

        return NvidiaTarget(NVIDIA_CHIPS[name])
    if name.startswith("gfx"):
        from tilewright.targets.amd.target import AmdTarget

        return AmdTarget(chip_named(name))
    return running_target(name)
