"""The CPU's epilogue: the buffer in which a macro-tile's sums build up, the split-K fix-up, and the store.

It alone knows of dual GEMMs. It has the mainloop run once for each b, and lays their sums side by side in each row.
"""

from collections.abc import Iterator

from tilewright.builder import Pointer, Value
from tilewright.builder.values import add
from tilewright.integers import ceil_div
from tilewright.kernels.cpu.runs import CACHE_LINE
from tilewright.kernels.cpu.scheduler import MacroTile
from tilewright.kernels.splitting import is_last_to_arrive
from tilewright.kernels.tensor import Index, Tensor
from tilewright.problem import Form

_BUFFER_BYTES = 9 << 18  # of a thread's scratch


def buffer_pitch(form: Form, nc: int) -> int:
    """An odd number of cache lines for each b, so that a register tile's rows fall into different sets."""
    size = form.accumulator.size
    return (ceil_div(nc * size, CACHE_LINE) | 1) * CACHE_LINE // size * form.products


def widest_buffer(form: Form, mc: int) -> int:
    return (_BUFFER_BYTES // form.products // mc - 2 * CACHE_LINE) // form.accumulator.size


class BufferedEpilogue:
    def __init__(self, tile: MacroTile, lanes: int) -> None:
        k, operands, dtype = tile.row.k, tile.operands, tile.operands.form.accumulator
        self._k, self._tile, self._lanes = k, tile, lanes
        self._a = operands.a.starting_at(tile.row, tile.first_k)
        self._bs = [each.starting_at(tile.first_k, tile.column) for each in operands.bs]
        self.out = operands.out.starting_at(tile.row, tile.column)
        self.pitch, self._is_split = k.argument("pitch"), tile.splits > 1
        self.needs_one_pass = ~self._is_split & (len(self._bs) == 1)  # then a mainloop may `store` its sums itself
        self._size = k.argument("mc") * self.pitch
        self._partials = k.pointer("partials", dtype, writable=True) + tile.number * tile.splits * self._size
        sums = k.variable(k.shared("sums", dtype, _BUFFER_BYTES // dtype.size, align=CACHE_LINE))
        with k.when(self._is_split):
            sums.value = self._partials + tile.split * self._size
        self._sums = sums.value

    def passes(self) -> Iterator[tuple[Tensor, Tensor, Pointer]]:
        """A loop over the products that it needs: a, b, and where their row-major sums go."""
        k, (first, *others) = self._k, self._bs
        if not others:
            yield self._a, first, self._sums
            return
        for number in k.range(0, 2):
            yield self._a, Tensor.chosen(self._bs, number), self._sums + number * (self.pitch // 2)

    def store(self, sums: Pointer, row: Index, column: Index, rows: Value, columns: Value) -> None:
        """Put finished sums, which start at `sums`, through the graph and into a part of the macro-tile."""
        k, tile, operands = self._k, self._tile, self._tile.operands
        is_contiguous = operands.out.access.column_stride == 1
        for down in k.range(0, rows):
            first, last = tile.wanted_columns(row + down, 1, column, columns)
            count = k.maximum(last - first, 0) if operands.diagonals else last
            whole = k.index(first + (count // self._lanes * self._lanes if is_contiguous else 0))
            for width, start, stop in ((self._lanes, first, whole), (1, whole, last)):
                for across in k.range(start, stop, width):
                    place = tile.row + row + down, tile.column + column + across
                    run = sums + down * self.pitch + across
                    runs = [(run + self.pitch // 2 * number).load(width) for number in range(len(self._bs))]
                    operands.out.at(*place).store(operands.epilogue(runs, *place, inside=True))

    def finish(self, *, stored_early: bool = False) -> None:
        """Store what the mainloop has not. Under split-K the last slice to arrive adds them all up, in order."""
        k, tile, total = self._k, self._tile, self._k.variable(self._sums)
        finishes = k.variable(~self._is_split & ~(self.needs_one_pass & stored_early))
        with k.when(self._is_split), k.when(is_last_to_arrive(k, tile.number, tile.splits)):
            for split in k.range(1, tile.splits):
                for offset in k.range(0, tile.rows * self.pitch, self._lanes):
                    first, later = self._partials + offset, self._partials + split * self._size + offset
                    first.store(add(first.load(self._lanes), later.load(self._lanes)))
            total.value, finishes.value = self._partials, True
        with k.when(finishes.value):
            self.store(total.value, 0, 0, tile.rows, tile.columns)
