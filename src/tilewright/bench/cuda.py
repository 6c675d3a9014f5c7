"""An NVIDIA GPU as a rig: torch tensors, and CUDA graphs so that the host's time is left out."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from math import ceil
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import Device
from tilewright.bench.case import Case
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.rig import Rig
from tilewright.bench.sensors import Conditions, Sensor, nvidia_sensor
from tilewright.bench.timing import Timer
from tilewright.integers import ceil_div
from tilewright.targets import running_target

ROTATION_BYTES = 200_000_000  # several times any L2, so that operands come from memory
MAX_SETS = 1024  # which is enough for that unless a set is under 200 kB
_REPLAY_SECONDS = 1e-3  # against which the cost of launching a graph is lost
READING_SECONDS = 0.01  # between looks at the sensors
_EAGER = "Times include the host's cost of a call. With torch tensors, graphs=True leaves it out."


def torch_name(device: Device) -> str:
    return str(device).replace("hip", "cuda")


class CudaRig(Rig):
    alignment = 512
    build, torch_index = "CUDA", "https://download.pytorch.org/whl/cu130"

    def __init__(self, name: str = "cuda", *, forbid_tf32: bool = True, graphs: bool = True) -> None:
        with suppress(ImportError):  # first, since it may bring a HIP runtime of its own
            import_module("torch")
        self.target, self.graphs = running_target(name), graphs
        self._torch = torch = self._torch_for_the_gpu()
        self._device = torch_name(self.target.device)
        torch.cuda.set_device(self._device)
        if forbid_tf32:
            torch.set_float32_matmul_precision("highest")
        self._generator = torch.Generator(self._device).manual_seed(0)
        self._capturing = torch.cuda.Stream()  # the default stream cannot be captured
        self._sensor = self.open_sensor()

    @staticmethod
    def version_in(torch: Any) -> str | None:
        """Of the toolkit for this kind of GPU, if torch was built with it."""
        return torch.version.cuda or None

    def _torch_for_the_gpu(self) -> Any:
        try:
            import torch
        except ImportError:
            found = "torch is not installed"
        else:
            if self.version_in(torch) and torch.cuda.is_available():
                return torch
            found = f"torch {torch.__version__} cannot use the GPU"
        raise ValueError(
            f"timing on a GPU needs a {self.build} build of torch, and {found}: install one (pip install "
            f"--force-reinstall torch --index-url {self.torch_index}), or pass --target cpu"
        )

    def open_sensor(self) -> Sensor | None:
        return nvidia_sensor(lambda: self._torch.cuda.get_device_properties(self._device).uuid)

    def describe(self) -> dict[str, str]:
        torch = self._torch
        return {"device": self.target.title, "torch": str(torch.__version__), self.build: str(self.version_in(torch))}

    def caveat(self) -> str | None:
        return None if self.graphs else _EAGER

    def free_bytes(self) -> int:
        self._torch.cuda.empty_cache()
        return int(self._torch.cuda.mem_get_info()[0])

    def random(self, count: int, dtype: DType) -> Any:
        torch, source = self._torch, {"device": self._device, "generator": self._generator}
        kind = getattr(torch, dtype.long_name)
        if dtype.is_integer:
            return torch.randint(-128, 128, (count,), dtype=kind, **source)
        return torch.randn(count, dtype=torch.float16 if dtype.size == 1 else kind, **source).to(kind)

    def lacks(self, dtype: DType) -> str | None:
        is_known = hasattr(self._torch, dtype.long_name)
        return None if is_known else f"torch has no arrays of {dtype}: time it with --target cpu"

    def set_count(self, set_bytes: int) -> int:
        return min(ceil_div(self.rotation_bytes(), set_bytes), MAX_SETS)

    def rotation_bytes(self) -> int:
        return ROTATION_BYTES

    def vendor_peers(self, peer: Contender, suffix: str = "") -> dict[str, Contender]:
        return {f"cuBLAS{suffix}": peer}

    def peers(self, case: Case, math: str = "default") -> dict[str, Contender]:
        from tilewright.bench import torch_peers

        return torch_peers.on_gpu(case, math, self.vendor_peers)

    def timers(self, contenders: Sequence[Contender], sets: Sequence[OperandSet]) -> list[Timer]:
        """Every graph holds the same number of laps through the sets: enough for the fastest contender."""
        laps = [[contender(operands) for operands in sets] for contender in contenders]
        timers = [self._timer(lap) for lap in laps]
        count = ceil(_REPLAY_SECONDS / min(timer.run(1) for timer in timers))
        return timers if count == 1 or not self.graphs else [self._timer(lap * count) for lap in laps]

    def wait(self) -> None:
        self._torch.cuda.synchronize()

    def _repeat(self, calls: Sequence[Call], readings: list[Conditions], count: int) -> float:
        """For calls that a graph may not hold. The host's time counts wherever the GPU has to wait for it."""
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            for call in calls:
                call()
        self.wait()
        seconds = time.perf_counter() - start
        self._read(readings)  # only now, or the host's time would include it; the sensors lag by more than that
        return seconds

    def _read(self, readings: list[Conditions]) -> None:
        if self._sensor and (reading := self._sensor()):
            readings.append(reading)

    def _timer(self, calls: Sequence[Call]) -> Timer:
        cuda, readings = self._torch.cuda, list[Conditions]()
        if not self.graphs:
            return Timer(partial(self._repeat, calls, readings), len(calls), readings=readings)
        cuda.synchronize()
        with cuda.stream(self._capturing):
            calls[0]()  # libraries load kernels and allocate a stream's workspace on first use
        graph = cuda.CUDAGraph()
        with cuda.graph(graph, stream=self._capturing):
            for call in calls:
                call()
        return Timer(partial(self._replay, graph, calls, readings), len(calls), readings=readings)

    def _replay(self, graph: Any, calls: Sequence[Call], readings: list[Conditions], count: int) -> float:
        """The calls own arrays that the graph knows only by their addresses, so they must last as long."""
        start, end = (self._torch.cuda.Event(enable_timing=True) for _ in range(2))
        due = time.perf_counter() + READING_SECONDS
        graph.replay()  # keeps the GPU busy while the host queues the first replay that counts
        start.record()
        for _ in range(count):
            graph.replay()
        end.record()
        while self._sensor and not end.query():  # no sleep, after which the GPU would have been idle, and cooler
            if time.perf_counter() >= due:
                self._read(readings)
                due = time.perf_counter() + READING_SECONDS
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
