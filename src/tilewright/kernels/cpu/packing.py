"""Copying blocks of the factors into scratch, as the words that a microkernel takes and in the order that it does."""

from abc import ABC, abstractmethod
from functools import partial, reduce
from operator import or_

from tilewright.arrays.dtypes import u8, u16
from tilewright.builder import Builder, Pointer, Value
from tilewright.kernels.cpu.arithmetic import Words
from tilewright.kernels.cpu.runs import CACHE_LINE, prefetch_run, sweep
from tilewright.kernels.cpu.underflow import LeastExponent
from tilewright.kernels.tensor import Index, Tensor

_LINES_AT_ONCE = 8  # that a packer reads side by side: few enough for the hardware prefetcher to follow
_ROWS_AHEAD = 2


class Packer(ABC):
    """Scratch for up to `capacity` rows of kc, in micro-panels of `height` rows."""

    least: LeastExponent  # of what was packed last

    def __init__(self, k: Builder, name: str, words: Words, height: int, capacity: int, kc: int) -> None:
        self._k, self._words, self._height = k, words, height
        self._spacing = kc // words.depth + CACHE_LINE // words.dtype.size  # a line more spreads rows over the sets
        self._memory = k.shared(name, words.dtype, (capacity + height) * self._spacing, align=CACHE_LINE)

    def panel(self, row: Index) -> Pointer:
        return self._memory + row * self._spacing

    @abstractmethod
    def column(self, panel: Pointer, step: Value) -> list[Pointer]:
        """Each row's word for one step along k."""

    @abstractmethod
    def pack(self, source: Tensor, rows: Value, depth: Value, *, fetch_ahead: bool = False) -> None:
        """Where the copy is a large part of the work, `fetch_ahead` keeps more misses in flight."""


class RowPacker(Packer):
    """Each row is contiguous."""

    def column(self, panel: Pointer, step: Value) -> list[Pointer]:
        return [panel + step + row * self._spacing for row in range(self._height)]

    def pack(self, source: Tensor, rows: Value, depth: Value, *, fetch_ahead: bool = False) -> None:
        """The last row is repeated to fill its micro-panel, and each row's last vector is filled with zeros."""
        k, words = self._k, self._words
        width, self.least = words.lanes * words.depth, LeastExponent(k, words, words.lanes)

        def copy(row: Value, first: Value, left: Value | None) -> None:
            run = source.read(k.minimum(row, rows - 1), first, width, words.value, left)
            (self.panel(row) + first // words.depth).store(self.least.watch(words.of(run)))
            if fetch_ahead:
                source.at(k.minimum(row + _ROWS_AHEAD, rows - 1), first).prefetch(level=2)

        for row in k.range(0, k.ceil_div(rows, self._height) * self._height):
            sweep(k, depth, width, partial(copy, row))


class ColumnPacker(Packer):
    """A micro-panel holds one column of words after another."""

    def column(self, panel: Pointer, step: Value) -> list[Pointer]:
        return [panel + step * self._height + row for row in range(self._height)]

    def pack(self, source: Tensor, rows: Value, depth: Value, *, fetch_ahead: bool = False) -> None:
        if source.access.row_major:
            self._pack_by_transposing(source, rows, depth)
        else:
            self._pack_by_copying(source, rows, depth, fetch_ahead)

    def _pack_by_copying(self, source: Tensor, rows: Value, depth: Value, fetch_ahead: bool) -> None:
        k, words, columns = self._k, self._words, source.transposed
        width = words.lanes if self._height % words.lanes == 0 else self._height
        steps, at_once = k.ceil_div(depth, words.depth), _LINES_AT_ONCE // words.depth
        self.least = LeastExponent(k, words, width)

        def run_of_words(step: Value, row: Value, left: Value | None) -> Value:
            if words.depth == 1:
                return columns.read(step, row, width, words.value, left)
            fields = []
            for place in range(words.depth):
                column = step * words.depth + place
                values = columns.read(k.minimum(column, depth - 1), row, width, words.value, left)
                bits = values.bitcast(u8 if words.value.size == 1 else u16).to(words.dtype)
                fields.append(k.select(column < depth, bits << place * words.value.bits, 0) if place else bits)
            return words.of(reduce(or_, fields))

        def copy(start: Value, row: Value, left: Value | None) -> None:
            for step in k.range(start, k.minimum(start + at_once, steps)):
                for more in range(0, self._height, width):
                    run = run_of_words(step, row + more, None if left is None else left - more)
                    (self.panel(row) + step * self._height + more).store(self.least.watch(run))
                for place in range(words.depth) if fetch_ahead else ():
                    later = k.minimum(step * words.depth + place + _LINES_AT_ONCE, depth - 1)
                    prefetch_run(columns.at(later, row), self._height, level=2)

        for start in k.range(0, steps, at_once):
            sweep(k, rows, self._height, partial(copy, start))

    def _pack_by_transposing(self, source: Tensor, rows: Value, depth: Value) -> None:
        """Vectors are put together from 16-byte pieces of rows, so that no shuffle has to cross pieces."""
        k, lanes, side = self._k, self._words.lanes, 16 // self._words.dtype.size
        self.least = LeastExponent(k, self._words, lanes)
        for row in k.range(0, k.ceil_div(rows, self._height) * self._height, lanes):
            lines = [source.starting_at(k.minimum(row + more, rows - 1), 0) for more in range(lanes)]
            target = self.panel(row - row % self._height) + row % self._height
            sweep(k, depth, side * self._words.depth, partial(self._transpose, lines, target, side))

    def _transpose(self, lines: list[Tensor], target: Pointer, side: int, first: Value, left: Value | None) -> None:
        k, words = self._k, self._words
        stored = words.value if lines[0].access.is_encoded else lines[0].access.dtype
        pieces = [line.read(0, first, side * words.depth, stored, left) for line in lines]
        vectors = [words.of(k.vector(pieces[index::side]).to(words.value)) for index in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [_interleave(a, b, side, start) for a, b in pairs for start in (0, side // 2)]
        for step, vector in enumerate(vectors):
            (target + (first // words.depth + step) * self._height).store(self.least.watch(vector))


def _interleave(a: Value, b: Value, side: int, start: int) -> Value:
    """In each piece of `side` elements, alternate a's and b's from `start` on."""
    picks = [piece + start + step for piece in range(0, a.width, side) for step in range(side // 2)]
    return a.shuffle([index for pick in picks for index in (pick, pick + a.width)], b)


def packer_for(source: Tensor) -> type[Packer]:
    """For an operand that is only broadcast from, and so can keep the orientation that it has."""
    return RowPacker if source.access.row_major else ColumnPacker
