"""wgmma. A product is summed as late as it may be, when it is waited for, from what its descriptors then point to."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, accumulator_for
from tilewright.builder.hopper import WARP, WARPGROUP, WARPS, WGMMA_M
from tilewright.targets.nvidia.chips import ACCUMULATOR_16X8, OPERAND_LAYOUTS
from tilewright.targets.simulator.gpu import lane_indices, numbers_in
from tilewright.targets.simulator.hopper.layouts import described
from tilewright.targets.simulator.hopper.ordering import GRANULE
from tilewright.targets.simulator.hopper.warps import OrderedWarps, Pending
from tilewright.targets.simulator.interpreter import Array
from tilewright.targets.simulator.memory import Region


class TensorCores(OrderedWarps):
    def admit(self, groups: range, regions: Sequence[Region]) -> int:
        # By a warpgroup's first work-item: its groups, of which the last is still open.
        self._products: dict[int, list[list[Pending]]] = defaultdict(lambda: [[]])
        # By accumulator: the sums of each warp, block, row and column, and the factors' types.
        self._sums: dict[int, tuple[Array, tuple[DType, DType]]] = {}
        return super().admit(groups, regions)

    def new_accumulator(self, number: int, a: str, b: str, blocks: int, width: int) -> None:
        types = getattr(dtypes, a), getattr(dtypes, b)
        shape = len(self._items) // WARP, blocks, 16, width
        sums, _ = self._sums.setdefault(number, (np.empty(shape, accumulator_for(*types).numpy), types))
        sums.view(np.uint8)[self.active[::WARP]] = 0xFF

    def wgmma(
        self, number: int, block: int, a_way: str, b_way: str, a: Array, b: Array, width: Array, adds: Array
    ) -> None:
        sums, (a_type, b_type) = self._sums[number]
        for item in self._firsts(WARPGROUP, "a wgmma"):
            mine = self._items[item : item + WARPGROUP]
            columns, keeps = (self._agreed(mine, each) for each in (width, adds))
            left, right = self._operand(mine, a, a_way, WGMMA_M, a_type), self._operand(mine, b, b_way, columns, b_type)

            def finish(
                to: Array = sums[item // WARP :][:WARPS, block, :, :columns],
                factors: tuple[Callable[[], Array], ...] = (left[1], right[1]),
                keeps: int = keeps,
            ) -> None:
                total = (factors[0]() @ factors[1]().T).reshape(to.shape) + (to if keeps else 0)
                to[...] = total.astype(np.int64) if to.dtype.kind == "i" else total

            granules = np.concatenate([left[0], right[0]])
            for warp in range(item // WARP, item // WARP + WARPS):
                self._refuse(warp * WARP, "has wgmma read", granules, self._order.start_reading(warp, granules))
            self._products[item][-1].append(Pending(granules, finish))

    def _agreed(self, items: Array, value: Array) -> int:
        values = self._of(items, value)
        if (values != values[0]).any():
            self._fail(items[(values != values[0]).argmax()], "disagrees with its warpgroup on an operand of wgmma")
        return int(values[0])

    def _operand(
        self, items: Array, value: Array, way: str, rows: int, dtype: DType
    ) -> tuple[Array, Callable[[], Array]]:
        """The granules that it lies in, and what reads its values by row and k."""
        if way == "held":
            down, across = lane_indices(OPERAND_LAYOUTS[dtype.size][0])
            whole = np.empty((WARPS, 16, 32 // dtype.size))
            whole[:, down, across] = numbers_in(self._of(items, value), dtype).reshape(WARPS, WARP, -1)
            return np.zeros(0, int), lambda: whole.reshape(rows, -1)
        places = described(self._agreed(items, value), rows, dtype.size, way == "turned")
        if places.max() >= self._shared_bytes:
            self._fail(items[0], "describes a tile that reaches past the end of shared memory")
        places = places + items[0] // self._threads * self._shared_bytes
        elements = self._shared.view(f"u{dtype.size}")
        granules = np.unique((places[::8] if way == "turned" else places[:, 0]) // GRANULE)
        return granules, lambda: numbers_in(elements[places // dtype.size], dtype).astype(np.float64)

    def commit_group(self) -> None:
        for item in self._firsts(WARPGROUP, "a wgmma"):
            self._products[item].append([])

    def await_groups(self, in_flight: int) -> None:
        for item in self._firsts(WARPGROUP, "a wait for wgmma"):
            groups, warps = self._products[item], range(item // WARP, item // WARP + WARPS)
            count = max(len(groups) - 1 - in_flight, 0)
            due, groups[:] = groups[:count], groups[count:]
            self._finish(warps, *([each for group in part for each in group] for part in (due, groups)))
            self._order.tick(np.array(warps))

    def read_sums(self, number: int, block: int, column: int) -> Array:
        for item, groups in self._products.items():
            if self.active[item] and any(groups):
                self._fail(item, "reads sums that wgmma still has in flight")
        down, across = lane_indices(ACCUMULATOR_16X8)
        fragments = self._sums[number][0][:, block, down, column + across].reshape(-1, 4)
        return np.asarray(fragments.view(np.uint32) if fragments.dtype.kind == "i" else fragments)
