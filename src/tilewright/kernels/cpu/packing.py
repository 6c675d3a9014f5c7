"""Copying blocks of the factors into scratch, as the words that a microkernel takes and in the order that it does."""

from abc import ABC, abstractmethod
from functools import partial, reduce
from operator import or_

from tilewright.arrays.dtypes import u8, u16, u32
from tilewright.builder import Builder, Pointer, Value
from tilewright.kernels.cpu.arithmetic import Words
from tilewright.kernels.cpu.decoding import VectorDecoder
from tilewright.kernels.cpu.qparams import SideBySide
from tilewright.kernels.cpu.runs import CACHE_LINE, interleave, prefetch_run, sweep
from tilewright.kernels.cpu.underflow import LeastExponent
from tilewright.kernels.tensor import Index, Tensor

_LINES_AT_ONCE = 8  # that a packer reads side by side: few enough for the hardware prefetcher to follow
_ROWS_AHEAD = 2


class Packer(ABC):
    """Scratch for up to `capacity` rows of kc, in micro-panels of `height` rows."""

    least: LeastExponent  # of what was packed last

    def __init__(self, k: Builder, name: str, words: Words, height: int, capacity: int, kc: int) -> None:
        self._k, self._words, self._height = k, words, height
        self.spacing = kc // words.depth + CACHE_LINE // words.dtype.size  # a line more spreads rows over the sets
        self._memory = k.shared(name, words.dtype, (capacity + height) * self.spacing, align=CACHE_LINE)

    def panel(self, row: Index) -> Pointer:
        return self._memory + row * self.spacing

    @abstractmethod
    def column(self, panel: Pointer, step: Value) -> list[Pointer]:
        """Each row's word for one step along k."""

    @abstractmethod
    def pack(self, source: Tensor, rows: Value, depth: Value, *, fetch_ahead: bool = False) -> None:
        """Where the copy is a large part of the work, `fetch_ahead` keeps more misses in flight."""


class RowPacker(Packer):
    """Each row is contiguous."""

    def column(self, panel: Pointer, step: Value) -> list[Pointer]:
        return [panel + step + row * self.spacing for row in range(self._height)]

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
            self.pack_by_transposing(source, rows, depth, self._height)
        else:
            self._pack_by_copying(source, rows, depth, fetch_ahead)

    def clear(self, rows: Value, first: Value, last: Value) -> None:
        """Put zeros in these steps."""
        for row in self._k.range(0, rows, self._height):
            for step in self._k.range(first, last):
                (self.panel(row) + step * self._height).store(self._k.constant(0, self._words.dtype, self._height))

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

    def pack_by_transposing(self, source: Tensor, rows: Value, depth: Value, grain: int) -> None:
        """It fills whole grains of rows. Vectors are made of 16-byte pieces, so that no shuffle crosses those."""
        k, lanes = self._k, self._words.lanes
        self.least = LeastExponent(k, self._words, lanes)
        for row in k.range(0, k.ceil_div(rows, grain) * grain, lanes):
            lines = [source.starting_at(k.minimum(row + more, rows - 1), 0) for more in range(lanes)]
            self._pack_lines(lines, self.panel(row - row % self._height) + row % self._height, depth)

    def _pack_lines(self, lines: list[Tensor], target: Pointer, depth: Value) -> None:
        side = 16 // self._words.dtype.size
        sweep(self._k, depth, side * self._words.depth, partial(self._transpose, lines, target, side))

    def _transpose(self, lines: list[Tensor], target: Pointer, side: int, first: Value, left: Value | None) -> None:
        k, words = self._k, self._words
        stored = words.value if lines[0].access.is_encoded else lines[0].access.dtype
        pieces = [line.read(0, first, side * words.depth, stored, left) for line in lines]
        vectors = [words.of(k.vector(pieces[index::side]).to(words.value)) for index in range(side)]
        for step, vector in enumerate(_transposed(vectors)):
            (target + (first // words.depth + step) * self._height).store(self.least.watch(vector))


class TurningPacker(RowPacker):
    """For a source whose columns are contiguous. Each micro-panel's words are put together, and then transposed."""

    def __init__(self, k: Builder, name: str, words: Words, height: int, capacity: int, kc: int) -> None:
        super().__init__(k, name, words, height, capacity, kc)
        self._columns = ColumnPacker(k, f"{name} by columns", words, height, 0, kc)

    def pack(self, source: Tensor, rows: Value, depth: Value, *, fetch_ahead: bool = False) -> None:
        k, words, height, held = self._k, self._words, self._height, self._columns.panel(0)
        side, steps, self.least = (
            16 // words.dtype.size,
            k.ceil_div(depth, words.depth),
            LeastExponent(k, words, words.lanes),
        )
        for top in k.range(0, rows, height):
            self._columns.pack(
                source.starting_at(top, 0), k.minimum(rows - top, height), depth, fetch_ahead=fetch_ahead
            )
            self._columns.clear(k.index(1), steps, k.ceil_div(steps, words.lanes) * words.lanes)
            for first in k.range(0, steps, words.lanes):
                for row in k.range(0, height, side):
                    pieces = [(held + (first + step) * height + row).load(side) for step in range(words.lanes)]
                    for more, line in enumerate(_transposed([k.vector(pieces[index::side]) for index in range(side)])):
                        (self.panel(top + row + more) + first).store(self.least.watch(line))


class DecodingPacker(ColumnPacker):
    """It transposes the codes while they are narrow. Each lane then decodes a row of its own."""

    def __init__(
        self, k: Builder, name: str, words: Words, height: int, capacity: int, kc: int, decoder: VectorDecoder
    ) -> None:
        super().__init__(k, name, words, height, capacity, kc)
        self._decoder, self._qparams = decoder, SideBySide(k, words.lanes, words.lanes, kc)

    def _pack_lines(self, lines: list[Tensor], target: Pointer, depth: Value) -> None:
        k, words, decoder, in_word = self._k, self._words, self._decoder, 4 * self._decoder.in_byte
        starts, whole = [line.at(0, 0) for line in lines], depth // (4 * in_word) * (4 * in_word)
        self._qparams.load(lines, depth)
        for first in k.range(0, whole, 4 * in_word):
            offset = first // decoder.in_byte
            pieces = [(start + offset).cast(u32).load(4, align=1) for start in starts]
            for number, codes in enumerate(_transposed([k.vector(pieces[index::4]) for index in range(4)])):
                qparams = self._qparams.at(first + number * in_word // decoder.group * decoder.group)
                values = [qparams.applied(levels).to(words.value) for levels in decoder.across(codes)]
                for place in range(0, in_word, words.depth):
                    step = first // words.depth + (number * in_word + place) // words.depth
                    run = words.joined(values[place : place + words.depth])
                    (target + step * self._height).store(self.least.watch(run))
            # Four turns use up a cache line of each row, so each turn fetches one for a quarter of the next rows.
            for row in range(0, len(lines), 4):
                later = lines[0].elements.at(len(lines) + row + offset // 16 % 4, offset | CACHE_LINE - 1)
                later.prefetch(level=2)
        for first in k.range(whole, depth, 4 * words.depth):
            self._transpose(lines, target, 4, first, depth - first)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Each square of elements that they hold in their 16-byte pieces."""
    side = len(vectors)
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
        vectors = [interleave(a, b, side, start) for a, b in pairs for start in (0, side // 2)]
    return vectors


def packer_for(source: Tensor) -> type[Packer]:
    """For an operand that is only broadcast from, and so can keep the orientation that it has."""
    return RowPacker if source.access.row_major else ColumnPacker
