"""A GPU's clock and power, without which its timings cannot be compared with another day's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeAlias

PCI_DEVICES = Path("/sys/bus/pci/devices")


class Conditions(NamedTuple):
    megahertz: float  # of the multiprocessors
    watts: float


Sensor: TypeAlias = Callable[[], Conditions | None]


def typical(readings: Sequence[Conditions]) -> Conditions | None:
    return Conditions(*map(median, zip(*readings, strict=True))) if readings else None


def nvidia_sensor(uuid: Callable[[], object]) -> Sensor | None:
    """None without NVML. It numbers GPUs in its own way, so this one is found by its UUID."""
    try:
        import pynvml as nvml
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        device = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{str(uuid()).removeprefix('GPU-')}")
    except nvml.NVMLError:
        return None

    def read() -> Conditions | None:
        try:
            return Conditions(nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_SM), _milliwatts(nvml, device) / 1e3)
        except nvml.NVMLError:
            return None

    return read


def amd_sensor(address: str) -> Sensor | None:
    """From the files of Linux's driver, for the card at a PCI address. Older cards have only an average power."""
    folder = next(PCI_DEVICES.glob(f"{address}/hwmon/hwmon*"), None)
    if folder is None:
        return None
    power = folder / "power1_input" if (folder / "power1_input").exists() else folder / "power1_average"

    def read() -> Conditions | None:
        try:
            return Conditions(*(int(each.read_text()) / 1e6 for each in (folder / "freq1_input", power)))
        except (OSError, ValueError):
            return None

    return read


def _milliwatts(nvml: Any, device: Any) -> int:
    """The plain reading is an average over the last second, in which the rival ran too."""
    (instant,) = nvml.nvmlDeviceGetFieldValues(device, [nvml.NVML_FI_DEV_POWER_INSTANT])
    return int(instant.value.uiVal if instant.nvmlReturn == nvml.NVML_SUCCESS else nvml.nvmlDeviceGetPowerUsage(device))
