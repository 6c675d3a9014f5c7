"""Block scales, as they multiply the sums of one step."""

from collections.abc import Sequence

from tilewright.arrays.dtypes import f32
from tilewright.builder import Value
from tilewright.kernels.gpu.tile import Tile
from tilewright.matrix import Access

_MOST_OWN_SCALES = 16  # of columns, for each thread
_QUAD = 4


def _is_shared(scale: Access, width: int) -> bool:
    """Whether one scale serves a whole chunk, provided that it starts on a multiple of its width."""
    return scale.row_stride == 0 or scale.block[0] % width == 0


def fit_registers(right: Access, width: int) -> bool:
    """Whether a thread can hold those of the right operand, for a chunk of so many columns."""
    return right.scale is None or _is_shared(right.scale, width) or width // 4 <= _MOST_OWN_SCALES


class BlockScales:
    """Those of a (factor 0) or of b transposed, from row `first` of a tile on. A plain factor's are None.

    Memory takes longer to answer than a step lasts. So for each of these `rows`, on which the lanes of a quad agree,
    they load the scales of four steps at once, and do so four steps ahead.
    """

    def __init__(self, tile: Tile, factor: int, depth: int, first: Value | int, rows: Sequence[int]) -> None:
        k, of = tile.first.k, tile.operands
        self._scale, self._last = (of.b.transposed.scale, of.n - 1) if factor else (of.a.scale, of.m - 1)
        self._k, self._tile, self._depth, self._first = k, tile, depth, tile.corner[factor] + first
        self._queues = {
            row: (k.variable(self._fetch(row, tile.first).to(f32)), k.variable(self._fetch(row, tile.first + _QUAD)))
            for row in (rows if self._scale else ())
        }

    @classmethod
    def of_rows(cls, tile: Tile, factor: int, depth: int, first: Value, tops: range) -> "BlockScales":
        return cls(tile, factor, depth, first + first.k.lane // _QUAD, [top + more for top in tops for more in (0, 8)])

    @classmethod
    def of_columns(cls, tile: Tile, factor: int, depth: int, starts: range) -> "BlockScales":
        scale = (tile.operands.b.transposed if factor else tile.operands.a).access.scale
        return cls(tile, factor, depth, 0, starts if scale and _is_shared(scale, starts.step) else ())

    def _load(self, row: Value | int, step: Value) -> Value:
        assert self._scale is not None
        k, end = self._k, self._k.maximum(self._tile.operands.k, 1)
        place = k.minimum(self._first + row, self._last), k.minimum(step * self._depth, end - 1)
        return self._scale.starting_at(*place).stored(1)

    def _fetch(self, row: int, step: Value) -> Value:
        return self._load(row, step + self._k.lane % _QUAD)

    def _take(self, row: int, step: Value) -> Value:
        lane = self._k.lane & -_QUAD | (step - self._tile.first) % _QUAD
        return self._k.machine.read_lane(self._queues[row][0].value, lane)

    def for_rows(self, step: Value, top: int) -> Value | None:
        """For a fragment of sums."""
        return self._k.vector([self._take(top + more, step) for more in (0, 8)]).repeat(2) if self._scale else None

    def for_columns(self, step: Value, left: int, width: int) -> list[Value] | None:
        """For each fragment of a chunk."""
        k = self._k
        if self._scale is None:
            return None
        if self._queues:
            return [self._take(left, step)] * (width // 8)
        pairs = ([self._load(k.lane % 4 * 2 + left + i + j, step).to(f32) for j in (0, 1)] for i in range(0, width, 8))
        return [k.vector(pair * 2) for pair in pairs]

    def advance(self, step: Value) -> None:
        """Once that step's have been taken."""
        if self._queues:
            with self._k.when((step - self._tile.first) % _QUAD == _QUAD - 1):
                for row, (now, later) in self._queues.items():
                    now.value = self._k.machine.pin(later.value.to(f32))
                    later.value = self._fetch(row, step + 1 + _QUAD)
