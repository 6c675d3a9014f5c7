"""How a product is dealt out to a CPU's threads: blocks of the result, and slices of K.

No sum's order depends on the size of a block, so blocks can follow the number of threads without changing a bit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.values import add
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.runs import CACHE_LINE
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.kernels.splitting import is_last_to_arrive, share_of, with_partials
from tilewright.problem import Form, Gemm
from tilewright.targets.host.machine import return_if_cancelled
from tilewright.targets.host.pool import threads_for
from tilewright.targets.launch import Kernel, Launch, Schedule

SUMS_BYTES = 9 << 18  # of a thread's scratch
CLOCK = 3e9  # the model counts cycles; only their ratios matter
_GRAIN = 32  # slices start on multiples of this many elements of K


def automatic_splits(problem: Gemm) -> int:
    """Slices for results too small to share out. It may not depend on the threads, since the bits depend on it."""
    blocks = problem.batch * ceil_div(problem.m, 96) * ceil_div(problem.n, 128)
    worth = min(problem.k // 2048, problem.bytes_moved >> 19, 64 // blocks)
    return 1 << max(worth.bit_length() - 1, 0) if blocks < 8 else 1


class Block:
    """In a kernel: this workgroup's block and slice, and the row-major buffer in which its sums build up.

    The sums of twins lie side by side in each row.
    """

    def __init__(self, k: Builder, form: Form, lanes: int) -> None:
        self._k, self._lanes, self._splits = k, lanes, k.argument("splits")
        operands, block_m, block_n = Operands(k, form), k.argument("block_m"), k.argument("block_n")
        self._number, part = divmod(k.group, self._splits)
        down, across = k.ceil_div(operands.m, block_m), k.ceil_div(operands.n, block_n)
        product, place = divmod(self._number, down * across)
        self._operands = operands.product(product)
        self._row, self._column = place // across * block_m, place % across * block_n
        self.rows = k.minimum(block_m, operands.m - self._row)
        self.columns = k.minimum(block_n, operands.n - self._column)

        first, count = share_of(divmod(k.ceil_div(operands.k, _GRAIN), self._splits), part)
        self.depth = k.maximum(k.minimum(count * _GRAIN, operands.k - first * _GRAIN), 0)
        self.a = self._operands.a.starting_at(self._row, first * _GRAIN)
        self._twins = [each.starting_at(first * _GRAIN, self._column) for each in self._operands.twins]
        self.b = self._twins[0]
        self.out = self._operands.out.starting_at(self._row, self._column)

        dtype, self.pitch, self._is_split = form.accumulator, k.argument("pitch"), self._splits > 1
        self.is_whole = ~self._is_split & (form.twins == 1)  # whether one pass gives all that the epilogue needs
        self._partials = (
            k.pointer("partials", dtype, writable=True) + self._number * self._splits * block_m * self.pitch
        )
        self._size = block_m * self.pitch
        sums = k.variable(k.shared("sums", dtype, SUMS_BYTES // dtype.size, align=CACHE_LINE))
        with k.when(self._is_split):
            sums.value = self._partials + part * self._size
        self.sums = sums.value

    def passes(self, *, stores_whole: bool = False) -> Iterator[None]:
        """A loop over the twins, each as `b` with its own `sums`. Then it stores what the kernel has not."""
        k, sums, (first, *others) = self._k, self.sums, self._twins
        for twin in k.range(0, 2) if others else [None]:
            if twin is not None:
                origin = k.variable(first.origin)
                with k.when(twin == 1):
                    origin.value = others[0].origin
                self.b, self.sums = replace(first, origin=origin.value), sums + twin * (self.pitch // 2)
            yield
        self.sums = sums
        self._close(stored=self.is_whole & stores_whole)

    def turns(self, most: Value | int) -> Iterator[tuple[Value, Value]]:
        """A loop over the start and length of even parts of the slice. An empty slice still has one."""
        k = self._k
        count = k.maximum(k.ceil_div(self.depth, most), 1)
        length = k.minimum(k.ceil_div(self.depth, count * 16) * 16, most)
        for turn in k.range(0, count):
            return_if_cancelled(k)
            yield turn * length, k.maximum(k.minimum(length, self.depth - turn * length), 0)

    def store(self, sums: Pointer, row: Value | int, column: Value | int, rows: Value, columns: Value) -> None:
        """Put finished sums, which start at `sums`, through the epilogue and into a part of the block."""
        k, operands = self._k, self._operands
        whole = columns // self._lanes * self._lanes if operands.out.access.column_stride == 1 else k.index(0)
        for down in k.range(0, rows):
            for width, start, stop in ((self._lanes, 0, whole), (1, whole, columns)):
                for across in k.range(start, stop, width):
                    place = self._row + row + down, self._column + column + across
                    run = sums + down * self.pitch + across
                    runs = [(run + self.pitch // 2 * twin).load(width) for twin in range(len(self._twins))]
                    operands.out.at(*place).store(operands.epilogue(runs, *place, inside=True))

    def _close(self, stored: Value) -> None:
        k, total = self._k, self._k.variable(self.sums)
        finishes = k.variable(~self._is_split & ~stored)
        with k.when(self._is_split), k.when(is_last_to_arrive(k, self._number, self._splits)):
            for part in k.range(1, self._splits):
                for offset in k.range(0, self.rows * self.pitch, self._lanes):
                    first, later = self._partials + offset, self._partials + part * self._size + offset
                    first.store(add(first.load(self._lanes), later.load(self._lanes)))
            total.value, finishes.value = self._partials, True
        with k.when(finishes.value):
            self.store(total.value, 0, 0, self.rows, self.columns)


@dataclass(frozen=True)
class Blocking:
    """On the host: how a family's blocks may be shaped."""

    tile: tuple[int, int]  # a block is whole tiles
    most: tuple[int, int]
    edge_cost: tuple[float, float]  # of reading a row of a, and a column of b, in multiply-adds

    def schedule(self, kernel: Kernel, problem: Gemm, splits: int, seconds: float, **arguments: int) -> Schedule:
        splits = max(min(splits, ceil_div(problem.k, _GRAIN)), 1)
        threads, dtype = threads_for(seconds), problem.form.accumulator
        rows, columns = self._block(problem, problem.batch * splits, threads)
        pitch = self._pitch(columns, dtype.size) * problem.form.twins
        blocks = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        shape = {"block_m": rows, "block_n": columns, "pitch": pitch, "splits": splits}
        launch = Launch(kernel, blocks * splits, {**gemm_arguments(problem), **shape, **arguments}, seconds=seconds)
        return with_partials(launch, dtype, blocks * splits * rows * pitch * (splits > 1), blocks)

    @staticmethod
    def _pitch(columns: int, size: int) -> int:
        """An odd number of cache lines, so that a tile's rows fall into different sets."""
        return (ceil_div(columns * size, CACHE_LINE) | 1) * CACHE_LINE // size

    def _block(self, problem: Gemm, copies: int, threads: int) -> tuple[int, int]:
        """The shape with which the busiest thread has least to do."""
        (tile_m, tile_n), size, shapes = self.tile, problem.form.accumulator.size, []
        fewest = ceil_div(problem.m, self.most[0] // tile_m * tile_m)
        for down in range(fewest, fewest + min(threads, 32) + 1):
            rows = round_up(ceil_div(problem.m, down), tile_m)
            widest = (
                min(self.most[1], (SUMS_BYTES // problem.form.twins // rows - 2 * CACHE_LINE) // size)
                // tile_n
                * tile_n
            )
            stacked, least = copies * ceil_div(problem.m, rows), ceil_div(problem.n, widest)
            for across in {least, least + 1, max(round_up(least * stacked, threads) // stacked, least)}:
                shapes.append((rows, round_up(ceil_div(problem.n, across), tile_n)))

        def busiest(shape: tuple[int, int]) -> float:
            rows, columns = shape
            turns = ceil_div(copies * ceil_div(problem.m, rows) * ceil_div(problem.n, columns), threads)
            return turns * (rows * columns + self.edge_cost[0] * rows + self.edge_cost[1] * columns)

        return min(sorted(shapes), key=busiest)
