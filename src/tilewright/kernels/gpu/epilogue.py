"""Finishing a tile through shared memory, where its layout no longer depends on the matrix instruction.

Slices of K meet here, nearest first: a workgroup's own waves, then a cluster's workgroups through its shared
memory, and then the rest through global memory, in the split-K fix-up. At each level the
order of the additions is fixed.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce

from tilewright.arrays.dtypes import DType, i32, i64
from tilewright.builder import Builder, LaneLayout, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.builder.values import add
from tilewright.kernels.gpu.scheduler import SplitKScheduler
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.operands import Operands
from tilewright.kernels.splitting import is_last_to_arrive
from tilewright.kernels.tensor import Index
from tilewright.problem import Form

COOPERATIVE_LOADS = 16  # slices of one run, where many workgroups each add up a few runs
_ROWS_AT_ONCE = 4

Slices = Callable[[Value, Value], Pointer]  # where a work-item finds a slice's run in a row


def staged_bytes(dtype: DType, rows: int, columns: int, layers: int = 1) -> int:
    return layers * rows * (columns * dtype.size + VECTOR_BYTES) + VECTOR_BYTES


def loads_at_once(dtype: DType, rows: int, columns: int, threads: int, most: int = 16) -> tuple[int, int]:
    """Adding slices is bound by latency, so a work-item asks for this many runs, of this many slices, at once."""
    return (4, most // 4) if rows * columns * dtype.size >= 4 * threads * VECTOR_BYTES else (1, 8)


class StagedEpilogue:
    """`layers` tiles of sums that are to be added. The sums of a dual product lie in alternate columns."""

    def __init__(self, k: Builder, form: Form, rows: int, columns: int, layers: int = 1) -> None:
        dtype, self._products = form.accumulator, form.products
        self._k, self._dtype, self._rows, self._columns, self._layers = k, dtype, rows, columns, layers
        self._run = VECTOR_BYTES // dtype.size
        assert k.threads * self._run % columns == 0, "a work-item's runs must lie below one another"
        self._pitch = columns + self._run  # the padding spreads a fragment's rows over the banks
        self._memory = k.shared("sums", dtype, layers * rows * self._pitch)
        self._is_last = k.shared("arrival", i32, 1)

    def deposit(
        self, layout: LaneLayout, fragments: Mapping[Place, Value], row: Index, column: Index, layer: Index = 0
    ) -> None:
        """A wave's fragments, by their corners from `row` and `column` on. A dual product has two halves."""
        products, width = self._products, self._columns // self._products
        steps = (layout.lane_steps, layout.register_steps)
        spread = LaneLayout(*(tuple((down, across * products) for down, across in each) for each in steps))
        start = column % width * products + column // width if products > 1 else column
        placed = {(i, j % width * products + j // width): each.to(self._dtype) for (i, j), each in fragments.items()}
        self._layer(layer).at(row, start).store(spread, placed)

    def _layer(self, index: Value | int = 0) -> SharedMatrix:
        return SharedMatrix(self._memory + index * (self._rows * self._pitch), self._pitch)

    def skip_to_owned(self, tile: Tile) -> None:
        """For a tile that was moved back: its first rows and columns are another tile's."""
        self._memory += (tile.owned[0] - tile.corner[0]) * self._pitch + (
            tile.owned[1] - tile.corner[1]
        ) * self._products

    def finish(self, operands: Operands, work: SplitKScheduler, row: Value, number: Value, loads: int = 16) -> None:
        """Add up all slices, and store the results from `row` on. `number` tells these rows from all others.

        A work-item has registers for `loads` runs from global memory.
        """
        k, extent = (
            self._k,
            (self._k.minimum(operands.m - row, self._rows), (operands.n - work.corner[1]) * self._products),
        )
        if self._layers > 1:
            k.barrier()
            everything = Share(self._layer(), self._columns, extent, k.thread, k.index(k.threads))
            for down in everything.rows():
                runs = [_load(everything.at(down + index * self._rows)) for index in range(self._layers)]
                everything.at(down).store(reduce(add, runs), align=VECTOR_BYTES)
        self._meet(work, publish=True)
        mine, at_once = self._share(extent, work.rank, work.cluster_splits), self._at_once()
        if k.machine.max_cluster > 1:
            leader = k.machine.coordinate(k, "cluster_rank") - work.rank
            with k.when(work.cluster_splits > 1):
                self._gather(
                    mine,
                    work.cluster_splits,
                    lambda rank, down: k.machine.in_peer(mine.at(down), leader + rank),
                    at_once,
                )
        for share in self._totals(mine, work, number, loads):
            self._store(operands, share, row, work.corner[1] + share.across // self._products)
        self._meet(work, publish=False)  # no workgroup may leave while its cluster reads its memory

    def _store(self, operands: Operands, share: "Share", row: Value, column: Value) -> None:
        """An input may be `out` itself, so its loads would each wait behind a store. Several rows' go first."""
        k, products, at_once = self._k, self._products, _ROWS_AT_ONCE if operands.matrix_inputs else 1
        for top in share.rows(every=at_once):
            rows = [top, *(top + more * share.step for more in range(1, at_once))]
            inside = [top, *(k.select(down < share.end, down, top) for down in rows[1:])]
            sums = [[run[first::products] for first in range(products)] for run in map(_load, map(share.at, inside))]
            results = [operands.epilogue(each, row + down, column) for each, down in zip(sums, inside, strict=True)]
            operands.write(row + top, column, results[0])
            for down, run in zip(rows[1:], results[1:], strict=True):
                with k.when(down < share.end):
                    operands.write(row + down, column, run)

    def _share(self, extent: tuple[Value, Value], index: Value, count: Value) -> "Share":
        """So many workgroups take the runs in turn, a wave's worth at a time."""
        k = self._k
        first = (k.wave * count + index) * k.machine.wave_size + k.lane
        return Share(self._layer(), self._columns, extent, first, count * k.threads)

    def _at_once(self, loads: int = 16) -> tuple[int, int]:
        return loads_at_once(self._dtype, self._rows, self._columns, self._k.threads, loads)

    def _meet(self, work: SplitKScheduler, *, publish: bool) -> None:
        k, alone = self._k, self._k.barrier if publish else lambda: None
        if k.machine.max_cluster > 1:
            k.branch(work.cluster_splits > 1, lambda: k.machine.cluster_barrier(k, publish=publish), alone)
        else:
            alone()

    def _totals(self, mine: "Share", work: SplitKScheduler, number: Value, loads: int) -> Iterator["Share"]:
        """Given its cluster's sums, the shares of the whole that this workgroup comes to hold: its own, or none."""
        k, finishes = self._k, self._k.variable(work.global_splits == 1)
        with k.when(work.global_splits > 1):
            self._leave(mine, work, number)
            finishes.value = self._gather_if_last(mine, work, number, loads)
        with k.when(finishes.value):
            yield mine

    def _partials(self, share: "Share", work: SplitKScheduler, number: Value) -> Slices:
        """Where the clusters leave their sums, in global memory."""
        size = self._rows * self._columns
        partials = (
            self._k.pointer("partials", self._dtype, writable=True) + (number * work.global_splits).to(i64) * size
        )
        return lambda part, down: partials + part.to(i64) * size + down * self._columns + share.across

    def _leave(self, mine: "Share", work: SplitKScheduler, number: Value) -> None:
        place = self._partials(mine, work, number)
        for down in mine.rows():
            place(work.part, down).store(_load(mine.at(down)), align=VECTOR_BYTES)
        self._k.barrier()

    def _gather_if_last(self, mine: "Share", work: SplitKScheduler, number: Value, loads: int) -> Value:
        k = self._k
        with k.when(k.thread == 0):
            self._is_last.store(
                is_last_to_arrive(k, number * work.cluster_splits + work.rank, work.global_splits).to(i32)
            )
        k.barrier()
        is_last = self._is_last.load() != 0
        with k.when(is_last):
            self._gather(mine, work.global_splits, self._partials(mine, work, number), self._at_once(loads))
        return is_last

    def _gather(self, mine: "Share", count: Value, place: Slices, at_once: tuple[int, int]) -> None:
        """Replace each run of a share by the sum of its `count` slices, in their order."""
        k, (runs, slices) = self._k, at_once
        for top in mine.rows(every=runs):
            rows = [top + more * mine.step for more in range(runs)]
            totals = [k.variable(k.constant(0, self._dtype, self._run)) for _ in rows]
            for first in k.range(0, count, slices):
                loaded = [
                    [
                        _load(
                            place(k.minimum(first + more, count - 1), down), (first + more < count) & (down < mine.end)
                        )
                        for more in range(slices)
                    ]
                    for down in rows
                ]
                for total, terms in zip(totals, loaded, strict=True):
                    total.value = reduce(add, terms, total.value)
            for down, total in zip(rows, totals, strict=True):
                mine.at(down).store(k.machine.pin(total.value), align=VECTOR_BYTES, where=down < mine.end)


class Share:
    """A work-item's runs of 16 bytes: every `stride`-th from `first` on, which all lie below one another."""

    def __init__(
        self, layer: SharedMatrix, columns: int, extent: tuple[Value, Value], first: Value, stride: Value
    ) -> None:
        run = VECTOR_BYTES // layer.origin.dtype.size
        self._top, self.across = divmod(first * run, columns)
        self.extent, self._layer, self.step = extent, layer, stride * run // columns
        self.end = first.k.select(self.across < extent[1], extent[0], 0)

    def rows(self, every: int = 1) -> Iterator[Value]:
        return self._top.k.range(self._top, self.end, self.step * every)

    def at(self, down: Value) -> Pointer:
        return self._layer.at(down, self.across).origin


def _load(place: Pointer, where: Value | None = None) -> Value:
    return place.load(VECTOR_BYTES // place.dtype.size, align=VECTOR_BYTES, where=where)
