"""How the factors reach the packed family's microkernel, one block of kc at a time.

Loaders widen codes and apply block scales, through a `VectorDecoder` or `Tensor.read`. No other part sees those.
"""

from tilewright.builder import Builder, Pointer, Value
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.decoding import decoder_for
from tilewright.kernels.cpu.packing import ColumnPacker, DecodingPacker, packer_for
from tilewright.kernels.cpu.runs import CACHE_LINE, prefetch_run
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access

_AHEAD_BYTES = 1536  # the first-level cache's own prefetcher does not keep up with a stream of b


class BlockLoaderA:
    """It packs an mc x kc block of a once, for all the blocks of b."""

    max_mc = 528
    copy_cost = 2  # of a word, in multiply-adds of a vector

    def __init__(self, k: Builder, source: Tensor, arithmetic: Arithmetic, mr: int, kc: int) -> None:
        self.packer = packer_for(source)(k, "a panels", arithmetic.left, mr, self.max_mc, kc)

    def load(self, source: Tensor, rows: Value, depth: Value) -> None:
        self.packer.pack(source, rows, depth, fetch_ahead=True)

    def panel(self, row: Value) -> Pointer:
        return self.packer.panel(row)

    def prefetch(self, row: Value, step: Value) -> None:
        """Over the rows and steps of a panel, this covers all that `panel` will read."""
        (self.packer.panel(row) + step).prefetch(level=2)


class PanelLoaderA:
    """It packs a micro-panel again for each block of b, which costs less than writing a block out past the caches."""

    max_mc = 1056
    copy_cost = 1

    def __init__(self, k: Builder, source: Tensor, arithmetic: Arithmetic, mr: int, kc: int) -> None:
        self.packer = packer_for(source)(k, "a panel", arithmetic.left, mr, mr, kc)
        self._k, self._mr, self._step = k, mr, arithmetic.depth

    def load(self, source: Tensor, rows: Value, depth: Value) -> None:
        self._source, self._rows, self._depth = source, rows, depth

    def panel(self, row: Value) -> Pointer:
        rows = self._k.minimum(self._mr, self._rows - row)
        self.packer.pack(self._source.starting_at(row, 0), rows, self._depth)
        return self.packer.panel(0)

    def prefetch(self, row: Value, step: Value) -> None:
        self._source.at(row, step * self._step).prefetch(level=2)


def loader_for_a(a: Access, arithmetic: Arithmetic, is_deep: bool) -> type[BlockLoaderA | PanelLoaderA]:
    """Packing again pays only for a block too large to stay near, and where it is little more than a copy."""
    value = arithmetic.left.value
    is_copy = a.dtype.plain is value or (not value.is_narrow and (a.dtype.size > 1 or a.dtype.is_integer))
    return PanelLoaderA if is_deep and a.column_stride == 1 and is_copy and not a.is_encoded else BlockLoaderA


class BlockLoaderB:
    """It packs a block of b. Where a is shifted to be unsigned, each column's sums start from minus what that adds."""

    def __init__(
        self, k: Builder, b: Access, arithmetic: Arithmetic, nr: int, capacity: int, kc: int, is_deep: bool
    ) -> None:
        self._k, self._arithmetic, self._nr, self._is_deep = k, arithmetic, nr, is_deep
        decoder = decoder_for(b, arithmetic.sums, arithmetic.chip)
        panels = k, "b panels", arithmetic.right, nr, capacity, kc
        self.packer = DecodingPacker(*panels, decoder) if decoder else ColumnPacker(*panels)
        self._initial = k.shared("initial sums", arithmetic.sums, capacity, align=CACHE_LINE)

    def load(self, source: Tensor, columns: Value, depth: Value) -> None:
        k, arithmetic = self._k, self._arithmetic
        self.packer.pack(source.transposed, columns, depth, fetch_ahead=self._is_deep)
        if not arithmetic.left.flipped:
            return
        shift, zero = k.constant(arithmetic.left.flipped, arithmetic.left.dtype), k.constant(0, arithmetic.sums)
        for column in k.range(0, columns, self._nr):
            added = [k.variable(zero.splat(arithmetic.lanes)) for _ in range(self._nr // arithmetic.lanes)]
            for step in k.range(0, k.ceil_div(depth, arithmetic.depth)):
                for held, right in zip(added, self.row(column, step), strict=True):
                    held.value = arithmetic.multiply_add(shift, right, held.value)
            (self._initial + column).store(-k.vector([held.value for held in added]))

    def initial_sums(self, column: Value) -> list[Value]:
        """VNNI wants one factor unsigned, so 128 is added to a. Each column starts from minus what that adds."""
        return self._vectors(self._initial + column) if self._arithmetic.left.flipped else []

    def row(self, column: Value, step: Value) -> list[Value]:
        start = self.packer.panel(column) + step * self._nr
        if self._is_deep and self._nr * start.dtype.size >= 2 * CACHE_LINE:
            prefetch_run(start + _AHEAD_BYTES // start.dtype.size, self._nr)
        return self._vectors(start)

    def _vectors(self, start: Pointer) -> list[Value]:
        lanes = self._arithmetic.lanes
        return [(start + more).load(lanes) for more in range(0, self._nr, lanes)]
