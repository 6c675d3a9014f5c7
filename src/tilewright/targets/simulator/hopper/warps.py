"""Warps on a simulated Hopper: what orders their accesses, and what they leave in flight."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.builder import Program
from tilewright.builder.hopper import WARP
from tilewright.integers import ceil_div
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Launch
from tilewright.targets.simulator.gpu import SimulatedGpu
from tilewright.targets.simulator.hopper.mbarrier import Mbarrier
from tilewright.targets.simulator.hopper.ordering import GRANULE, Ordering
from tilewright.targets.simulator.interpreter import Array
from tilewright.targets.simulator.memory import ITEM_BITS, Region


class Pending(NamedTuple):
    """A TMA store or a wgmma."""

    granules: Array  # that it reads
    finish: Callable[[], None]


class OrderedWarps(SimulatedGpu):
    def __init__(self, chip: Gpu, launch: Launch, program: Program) -> None:
        super().__init__(chip, launch, program.shared_bytes)
        self._starts_early = program.starts_early

    def admit(self, groups: range, regions: Sequence[Region]) -> int:
        count = super().admit(groups, regions)
        self._order = Ordering(len(groups), ceil_div(self._threads, WARP), self._shared_bytes)
        self._has_awaited = self._order.clocks[:, -1]
        self._has_awaited[:] = not self._starts_early
        self._mbarriers: dict[int, Mbarrier] = {}  # by their positions in shared memory
        return count

    def _firsts(self, size: int, what: str) -> Iterator[int]:
        """The first work-item of each warp or warpgroup, all of whose others must be here too."""
        is_first = self._items % self._threads % size == 0
        leaders = self._items - self._items % self._threads % size
        if (absent := np.isin(leaders, leaders[self.active]) & ~self.active).any():
            self._fail(absent.argmax(), f"does not reach {what} that its neighbours wait at")
        return map(int, self._items[self.active & is_first])

    def _refuse(self, items: Array | int, verb: str, granules: Array, faults: dict[str, Array]) -> None:
        for why, is_unsafe in faults.items():
            if is_unsafe.any():
                first = is_unsafe.argmax()
                where = f"byte {granules[first] * GRANULE % self._shared_bytes} of shared memory"
                self._fail(np.broadcast_to(items, granules.shape)[first], f"{verb} {where} {why}")

    def _locate(self, items: Array, address: Array, size: int, align: int, verb: str) -> tuple[Region, Array]:
        region, positions = super()._locate(items, address, size, align, verb)
        if not region.is_shared and region is not self._regions[0]:
            self._require_earlier_kernels(items, verb, region)
        return region, positions

    def _require_earlier_kernels(self, items: Array, verb: str, region: Region) -> None:
        if not (awaited := self._has_awaited[items // WARP]).all():
            self._fail(items[awaited.argmin()], f"{verb} '{region.name}' before it has waited for earlier kernels")

    def _note_shared(self, items: Array, positions: Array, size: int, verb: str, region: Region) -> None:
        super()._note_shared(items, positions, size, verb, region)
        if self._mbarriers:
            is_local = positions // self._shared_bytes == items // self._threads
            items, granules = items[is_local], positions[is_local] // GRANULE
            faults = self._order.by_lanes(items // WARP, granules, writes=verb == "writes")
            self._refuse(items, f"{verb}, in '{region.name}',", granules, faults)

    def _release(self, leaving: Array, publish: bool) -> None:
        super()._release(leaving, publish)
        for items in self._items.reshape(leaving.shape)[leaving.any(axis=1)]:
            self._order.meet(np.unique(items[leaving.ravel()[items]] // WARP))

    def await_earlier_kernels(self) -> None:
        self._has_awaited[self._items[self.active] // WARP] = True

    def sync_warp(self) -> None:
        self._order.tick(np.fromiter(self._firsts(WARP, "a warp's barrier"), int) // WARP)
        self._stamps[self.active] += 1 << ITEM_BITS

    def fence_async_proxy(self) -> None:
        for item in self._firsts(WARP, "a proxy fence"):
            self._order.fence(item // WARP)

    def store_blocks(self, transpose: int, row: Array, pairs: Array) -> None:
        self._together(WARP, "a block store")
        blocks = self._of(self._items, pairs).reshape(-1, WARP, 4, 2).swapaxes(1, 2).reshape(-1, 4, 8, 8)
        rows = np.ascontiguousarray(blocks.swapaxes(2, 3) if transpose else blocks)
        self.store(row, rows.reshape(-1, 8).view(np.uint8), 16)

    def _finish(self, warps: Sequence[int], due: Sequence[Pending], rest: Sequence[Pending]) -> None:
        for each in due:
            each.finish()
        for pending, note in ((due, self._order.stop_reading), (rest, self._order.keep_reading)):
            for warp in warps if pending else ():
                note(warp, np.concatenate([each.granules for each in pending]))
