"""The CPU as a rig: NumPy arrays and the wall clock."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import DType, accumulator_for
from tilewright.bench import peers
from tilewright.bench.case import Case
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.rig import Rig
from tilewright.bench.timing import Timer
from tilewright.products.matmul import get_num_threads
from tilewright.targets import running_target

_PAUSE_SECONDS = 0.1  # a BLAS library's threads spin for about this long after its last call
_LOOK_SECONDS, _MOST_LOOKS = 0.01, 30
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # these can hold NumPy to kernels for an older CPU
OPENBLAS_KERNELS = {"cpu:avx2": "Haswell", "cpu:avx2_vnni": "Haswell"}  # the OPENBLAS_CORETYPE that is a target's equal


class CpuRig(Rig):
    alignment = 64  # as torch's allocations are; NumPy's vary from run to run

    def __init__(self, name: str = "cpu") -> None:
        self.target = running_target(name)
        self.target_option = None if name == "cpu" else name
        self._held_to = _openblas_held_to(name)
        self.has_torch = find_spec("torch") is not None and not self._held_to  # whose MKL cannot be held everywhere
        self._generator = np.random.default_rng(0)

    def describe(self) -> dict[str, str]:
        facts = {"device": self.target.title, "threads": str(get_num_threads()), "NumPy": np.__version__}
        if self._held_to:
            facts["OpenBLAS"] = self._held_to
        if self.has_torch:
            import torch

            facts["torch"] = str(torch.__version__)
        return facts

    def caveat(self) -> str | None:
        if self._held_to:
            return f"The only peer is NumPy, with OpenBLAS held to its {self._held_to} kernels."
        held = f"Only Tilewright is held to {self.target.chip.name}: the peers use all that the CPU has."
        return held if self.target_option else None

    def free_bytes(self) -> int:
        return free_host_bytes()

    def random(self, count: int, dtype: DType) -> Any:
        drawn, generator = count + self.alignment // dtype.size, self._generator
        if dtype.is_integer:
            memory = generator.integers(-128, 128, drawn, dtype.numpy)
        else:
            memory = generator.standard_normal(drawn << dtype.is_complex, accumulator_for(dtype, dtype).part.numpy)
            memory = memory.view(dtype.numpy) if dtype.is_complex else memory.astype(dtype.numpy, copy=False)
        return memory[-memory.ctypes.data % self.alignment // dtype.size :][:count]

    def peers(self, case: Case, math: str = "default") -> dict[str, Contender]:
        # NumPy's own loops for narrow types are a hundred times slower than a cast.
        found: dict[str, Contender] = (
            {"NumPy f32": peers.numpy_through_f32} if case.element.size < 4 else {"NumPy": peers.numpy_matmul}
        )
        if not self.has_torch:
            return found
        from tilewright.bench import torch_peers

        return found | torch_peers.on_cpu(case, math)

    def timers(self, contenders: Sequence[Contender], sets: Sequence[OperandSet]) -> list[Timer]:
        calls = [contender(sets[0]) for contender in contenders]
        for call in calls:
            call()
        return [Timer(partial(repeat, call), settle=settle) for call in calls]


def settle() -> None:
    """Pause, and then wait for any thread that still spins: OpenBLAS counts cycles, which takes 0.13 s at 2 GHz."""
    time.sleep(_PAUSE_SECONDS)
    for _ in range(_MOST_LOOKS):
        before = time.process_time()
        time.sleep(_LOOK_SECONDS)
        if time.process_time() - before < _LOOK_SECONDS / 5:
            return


def _openblas_held_to(target: str) -> str | None:
    """The kernels of NumPy's OpenBLAS, if the environment holds it to the target's instruction set."""
    kernels = os.environ.get("OPENBLAS_CORETYPE")
    if kernels is None or kernels != OPENBLAS_KERNELS.get(target):
        return None
    return kernels if "openblas" in np.show_config("dicts")["Build Dependencies"]["blas"]["name"] else None


def free_host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        limits.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10)
    with suppress(OSError, ValueError):  # a container's share, which is "max" if there is no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def repeat(call: Call, count: int) -> float:
    """The seconds that so many calls take."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - start
