"""TMA and its mbarriers. A copy lands as late as it may: when it is waited for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np

from tilewright.arrays.dtypes import tf32
from tilewright.builder.hopper import WARP
from tilewright.integers import ceil_div
from tilewright.targets.launch import TensorMap
from tilewright.targets.simulator.hopper.layouts import box_in_shared, box_in_tensor
from tilewright.targets.simulator.hopper.mbarrier import BoxInFlight, Mbarrier
from tilewright.targets.simulator.hopper.ordering import GRANULE
from tilewright.targets.simulator.hopper.warps import OrderedWarps, Pending
from tilewright.targets.simulator.interpreter import Array
from tilewright.targets.simulator.memory import Region


class Tma(OrderedWarps):
    maps: Sequence[tuple[TensorMap, Region]]  # the record of a tensor map holds an index into these

    def admit(self, groups: range, regions: Sequence[Region]) -> int:
        self._held_up: dict[int, str] = {}  # by work-item: what it waits for
        self._stores: dict[int, list[Pending]] = defaultdict(list)  # by work-item
        return super().admit(groups, regions)

    def retire(self) -> None:
        super().retire()
        for item in (item for item, stores in self._stores.items() if stores):
            self._fail(item, "ends while a TMA store still reads its shared memory")
        for position, barrier in self._mbarriers.items():
            if barrier.boxes or barrier.last_phase_with_peers > barrier.last_phase_seen:
                what = "a copy" if barrier.boxes else "a peer's arrival"
                self._fail(position // self._shared_bytes * self._threads, f"ends with {what} due at {barrier.name}")

    def deadlock(self) -> NoReturn:
        if not self._held_up:
            super().deadlock()
        by_place = {why.rpartition(" at ")[2]: (item, why) for item, why in sorted(self._held_up.items(), reverse=True)}
        (item, why), *others = sorted(by_place.values())
        more = "".join(f"; work-item {item % self._threads} {why}" for item, why in others)
        self._fail(item, f"is in a deadlock: it {why}{more}")

    # mbarriers

    def _positions(self, items: Array, address: Array, size: int, align: int, verb: str) -> tuple[Region, list[int]]:
        """In shared memory. Naming a place in a peer's is not reading it."""
        was_read = self._is_read_by_peers.copy()
        region, positions = self._locate(items, address, size, align, verb)
        self._is_read_by_peers = was_read
        return region, positions.tolist()

    def _mbarrier(self, item: int, position: int) -> Mbarrier:
        barrier = self._mbarriers.get(position)
        if barrier is None or self._order.clocks[item // WARP, barrier.made[0]] <= barrier.made[1]:
            self._fail(item, "uses an mbarrier that it cannot know to be initialised")
        return barrier

    def _each_mbarrier(self, address: Array, operand: Array, *, by_warp: bool) -> Iterator[tuple[int, int, int]]:
        """The work-items, or one for each warp, with the position of its mbarrier and its operand."""
        items = self._items[self.active]
        items = items[np.unique(items // WARP, return_index=True)[1]] if by_warp else items
        positions = self._positions(items, address, 8, 8, "uses")[1]
        return zip(items.tolist(), positions, self._of(items, operand).tolist(), strict=True)

    def initialise(self, arrivals: int, address: Array) -> None:
        items = self._items[self.active]
        region, positions = self._positions(items, address, 8, 8, "initialises")
        for warp, position in zip((items // WARP).tolist(), positions, strict=True):
            name = f"'{region.name}'[{(position % self._shared_bytes - region.origin) // 8}]"
            made = warp, int(self._order.now(warp))
            self._mbarriers[position] = Mbarrier(name, arrivals, made, np.zeros_like(self._order.clocks[0]))

    def arrive(self, address: Array, size: Array) -> None:
        for item, position, announced in self._each_mbarrier(address, size, by_warp=False):
            barrier = self._mbarrier(item, position)
            if barrier.arrived == barrier.arrivals:
                self._fail(item, f"arrives at {barrier.name} again before anyone has waited for its copies")
            barrier.arrived, barrier.expected_bytes = barrier.arrived + 1, barrier.expected_bytes + announced
            np.maximum(barrier.released, self._order.clocks[item // WARP], out=barrier.released)
            if position // self._shared_bytes != item // self._threads:
                barrier.last_phase_with_peers = barrier.phase
            if barrier.arrived == barrier.arrivals and not (barrier.expected_bytes or barrier.boxes):
                barrier.end_phase(self._shared)

    def until_phase_ends(self, address: Array, parity: Array) -> Array:
        passing = np.ones(ceil_div(len(self._items), WARP), bool)
        for item, position, wanted in self._each_mbarrier(address, parity, by_warp=True):
            barrier = self._mbarrier(item, position)
            arrivals, size = barrier.arrivals - barrier.arrived, barrier.missing_bytes
            if not arrivals and size < 0:
                self._fail(item, f"waits for {barrier.name}, which gets {-size} bytes more than were announced")
            self._held_up.pop(item, None)
            if not barrier.lets_pass(wanted):
                passing[item // WARP] = False
                lacking = f"which lacks {arrivals} arrivals and {size} bytes"
                self._held_up[item] = f"waits for phase {barrier.phase} of {barrier.name}, {lacking}{self._place}"
        return np.asarray(passing[self._items // WARP])

    def acquire(self, address: Array, parity: Array) -> None:
        for item, position, wanted in self._each_mbarrier(address, parity, by_warp=True):
            barrier, clock = self._mbarriers[position], self._order.clocks[item // WARP]
            if barrier.phase % 2 == wanted:
                barrier.end_phase(self._shared)
            barrier.last_phase_seen = barrier.phase - 1
            if barrier.ended:
                np.maximum(clock, barrier.ended[0], out=clock)
                for granules in barrier.ended[1]:
                    self._order.see_filled(item // WARP, granules)

    # TMA

    def _boxes(
        self, shared: Array, record: Array, corner: Sequence[Array], verb: str
    ) -> Iterator[tuple[int, TensorMap, Array, Array, Array, Array]]:
        """For each work-item: its map and array, its box's places there and which exist, and those in shared memory."""
        items = self._items[self.active]
        indices = self._read(items, record, 8, 8)[items].view(np.int64)[:, 0]
        corners = np.stack([self._of(items, each).view(np.int32) for each in corner], axis=1).tolist()
        region, starts = self._positions(items, shared, 0, GRANULE, verb)
        for item, index, start, first in zip(items.tolist(), indices, starts, corners, strict=True):
            (tensor, array), base = self.maps[index], start - start % self._shared_bytes
            self._require_earlier_kernels(np.array([item]), verb, array)
            if len(first) != len(tensor.box) or first[0] * tensor.dtype.size % 16:
                self._fail(item, f"{verb} a box of '{array.name}' at {first}, which TMA cannot start on")
            offsets, inside = box_in_tensor(tensor, first)
            if inside.any() and not 0 <= offsets[inside].min() <= offsets[inside].max() < array.span[1]:
                self._fail(item, f"{verb} a box at {first} that reaches outside '{array.name}'")
            places = box_in_shared(start - base, *offsets.shape, tensor.dtype.size, tensor.line_bytes)
            if places.max() >= region.origin + region.span[1]:
                self._fail(item, f"{verb} a box that reaches past the end of '{region.name}'")
            elements = array.memory[array.origin :][: array.span[1] // tensor.dtype.size * tensor.dtype.size]
            yield item, tensor, elements.view(f"u{tensor.dtype.size}"), offsets // tensor.dtype.size, inside, places

    def load_box(self, target: Array, record: Array, address: Array, to: Array, *corner: Array) -> None:
        barriers = self._each_mbarrier(address, to, by_warp=False)
        for (item, tensor, elements, offsets, inside, places), (_, position, ranks) in zip(
            self._boxes(target, record, corner, "loads"), barriers, strict=True
        ):
            content, group = np.zeros(offsets.shape, elements.dtype), item // self._threads
            content[inside] = elements[offsets[inside]]
            if tensor.dtype is tf32:  # which it rounds to nearest, keeping NaN
                content = np.where(np.isnan(content.view(np.float32)), content | 0x400000, content + 0x1000) >> 13 << 13
            if ranks >> self._launch.cluster:
                self._fail(item, f"multicasts outside its cluster of {self._launch.cluster}")
            peers = [group - group % self._launch.cluster + rank for rank in range(8) if ranks >> rank & 1]
            for base in (each * self._shared_bytes for each in peers or [group]):
                barrier = self._mbarrier(item, base + position % self._shared_bytes)
                granules = np.unique((base + places[:, 0]) // GRANULE)
                self._refuse(item, "has TMA fill", granules, self._order.start_filling(item // WARP, granules))
                barrier.boxes.append(BoxInFlight(base + places, content, granules))

    def store_box(self, source: Array, record: Array, *corner: Array) -> None:
        for item, _, elements, offsets, inside, places in self._boxes(source, record, corner, "stores"):
            places = places + item // self._threads * self._shared_bytes

            def finish(to: Array = elements, at: Array = offsets[inside], of: Array = places[inside]) -> None:
                to[at] = self._shared.view(to.dtype)[of // to.itemsize]

            granules = np.unique(places[:, 0] // GRANULE)
            self._refuse(item, "has TMA read", granules, self._order.start_reading(item // WARP, granules))
            self._stores[item].append(Pending(granules, finish))

    def await_stores(self, in_flight: int) -> None:
        for item, stores in self._stores.items():
            if self.active[item] and len(stores) > in_flight:
                due, stores[:] = stores[: len(stores) - in_flight], stores[len(stores) - in_flight :]
                self._finish([item // WARP], due, stores)
