"""The dot-product family's loaders, which read a few lines of b side by side, where they lie."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.builder import Builder, Value
from tilewright.formats.format import CHUNK
from tilewright.kernels.cpu.arithmetic import Words
from tilewright.kernels.cpu.decoding import VectorDecoder
from tilewright.kernels.cpu.qparams import LineByLine
from tilewright.kernels.cpu.runs import sweep
from tilewright.kernels.cpu.underflow import LeastExponent
from tilewright.kernels.tensor import Tensor

Visit = Callable[[Value, list[Value]], None]  # takes a place along K, and each line's vector of words from there on

_PAGE_BYTES = 4096  # the hardware's prefetcher does well on longer runs, and only needs help into each new page
_AHEAD_BYTES = 512


class LineLoader:
    grain = 16  # blocks of K start on multiples of this

    def __init__(self, k: Builder, words: Words) -> None:
        self._k, self.words, self._run = k, words, words.lanes * words.depth

    def load(self, lines: list[Tensor], depth: Value, following: Value) -> None:
        """Start on a block of K. What is read after it lies so many elements further on."""
        self._lines, self._depth, size = lines, depth, lines[0].access.dtype.size
        self._ahead = self._k.select(depth > _PAGE_BYTES // size, _AHEAD_BYTES // size, following)

    def sweep(self, visit: Visit, least: LeastExponent) -> None:
        def step(first: Value, left: Value | None) -> None:
            visit(first, [least.watch(self._read(line, first, left)) for line in self._lines])
            for line in self._lines:
                (line.at(0, first) + self._ahead).prefetch()

        sweep(self._k, self._depth, self._run, step)

    def _read(self, line: Tensor, first: Value, left: Value | None) -> Value:
        return self.words.of(line.read(0, first, self._run, self.words.value, left))


class DecodingLineLoader(LineLoader):
    """It takes a chunk of codes at a time from each line."""

    grain = CHUNK

    def __init__(self, k: Builder, words: Words, decoder: VectorDecoder, count: int, kc: int) -> None:
        super().__init__(k, replace(words, order=decoder.order))
        self._decoder, self._qparams = decoder, LineByLine(k, words.lanes, count, kc)

    def load(self, lines: list[Tensor], depth: Value, following: Value) -> None:
        self._lines, self._depth, self._ahead = lines, depth, following
        self._qparams.load(lines, depth)

    def sweep(self, visit: Visit, least: LeastExponent) -> None:
        k, decoder, whole = self._k, self._decoder, self._depth // CHUNK * CHUNK
        starts = [line.at(0, 0) for line in self._lines]
        for first in k.range(0, whole, CHUNK):
            offset, groups = first // decoder.in_byte, range(0, CHUNK, decoder.group)
            chunks = [
                decoder.along(start + offset, [self._qparams.at(first + more, line) for more in groups])
                for line, start in enumerate(starts)
            ]
            for more in range(0, CHUNK, self._run):
                visit(first + more, [next(chunk) for chunk in chunks])
            for start in starts:
                (start + self._ahead + offset).prefetch()
        for first in k.range(whole, self._depth, self._run):
            visit(first, [self._read(line, first, self._depth - first) for line in self._lines])
