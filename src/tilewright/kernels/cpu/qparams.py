"""The zero points and scales of a few lines over a block of K, widened into scratch ahead of the loop that decodes."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from tilewright.arrays.dtypes import f32
from tilewright.builder import Builder, Pointer, Value
from tilewright.kernels.cpu.runs import CACHE_LINE, sweep
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access

LEAST_BLOCK = 16  # the lanes of the widest vector, which must lie in one block
_ENDLESS = 1 << 61


class WideQparams(NamedTuple):
    """As f32: one for each lane, or one for all."""

    zero: Value | None
    scale: Value | None

    def applied(self, levels: Value) -> Value:
        levels = levels if self.zero is None else levels - self.zero
        return levels if self.scale is None else levels * self.scale


def block_length(qparam: Access) -> int:
    """How many values of a row share one."""
    return _ENDLESS if qparam.column_stride == 0 else qparam.block[1]


class QparamStage(ABC):
    def __init__(self, k: Builder, lanes: int, count: int, kc: int) -> None:
        self._k, self._lanes, self._pitch = k, lanes, kc // LEAST_BLOCK + lanes
        self._memories = [k.shared(name, f32, count * self._pitch, align=CACHE_LINE) for name in ("zeros", "scales")]

    def load(self, lines: list[Tensor], depth: Value) -> None:
        """The lines start at one place along K."""
        self._firsts = lines[0].zero, lines[0].scale
        for memory, qparams in zip(self._memories, ([x.zero for x in lines], [x.scale for x in lines]), strict=True):
            if first := qparams[0]:
                count = self._k.select(depth > 0, _block_number(first, depth - 1) + 1, 0)
                self._widen([each.elements for each in qparams if each], memory, count)

    def at(self, place: Value, line: int = 0) -> WideQparams:
        """For a place along K."""
        pairs = zip(self._memories, self._firsts, strict=True)
        return WideQparams(*(self._read(memory, _block_number(x, place), line) if x else None for memory, x in pairs))

    @abstractmethod
    def _widen(self, sources: list[Tensor], memory: Pointer, count: Value) -> None: ...

    @abstractmethod
    def _read(self, memory: Pointer, block: Value, line: int) -> Value: ...


class LineByLine(QparamStage):
    """For vectors along a line, into which a load alone then broadcasts them."""

    def _widen(self, sources: list[Tensor], memory: Pointer, count: Value) -> None:
        def widen(first: Value, left: Value | None) -> None:
            for line, source in enumerate(sources):
                (memory + line * self._pitch + first).store(source.read(0, first, self._lanes, f32, left))
                source.at(len(sources), first).prefetch()

        sweep(self._k, count, self._lanes, widen)

    def _read(self, memory: Pointer, block: Value, line: int) -> Value:
        return (memory + line * self._pitch + block).load()


class SideBySide(QparamStage):
    """For vectors with a lane for each line."""

    def _widen(self, sources: list[Tensor], memory: Pointer, count: Value) -> None:
        k = self._k
        for block in k.range(0, count):
            (memory + block * self._lanes).store(k.vector([each.at(0, block).load() for each in sources]).to(f32))
        for each in sources:
            each.at(self._lanes, 0).prefetch(level=2)

    def _read(self, memory: Pointer, block: Value, line: int) -> Value:
        return (memory + block * self._lanes).load(self._lanes)


def _block_number(qparam: Tensor, place: Value) -> Value:
    """Counted from the block in which the tensor starts."""
    length = block_length(qparam.access)
    return place.k.index(0) if length == _ENDLESS else (place + qparam.corner[1] % length) // length
