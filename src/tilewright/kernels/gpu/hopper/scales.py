"""Block scales, as they multiply the sums of one step."""

from tilewright.arrays.dtypes import f32
from tilewright.builder import Value
from tilewright.kernels.gpu.tile import Tile
from tilewright.matrix import Access

_MOST_OWN_SCALES = 16  # of columns, for each thread


def _is_shared(scale: Access, width: int) -> bool:
    """Whether one scale serves a whole chunk, provided that it starts on a multiple of its width."""
    return scale.row_stride == 0 or scale.block[0] % width == 0


def fit_registers(right: Access, width: int) -> bool:
    """Whether a thread can hold those of the right operand, for a chunk of so many columns."""
    return right.scale is None or _is_shared(right.scale, width) or width // 4 <= _MOST_OWN_SCALES


class BlockScales:
    """Those of a (factor 0) or of b transposed, from row `first` of a tile on. A plain factor's are None."""

    def __init__(self, tile: Tile, factor: int, first: Value | int = 0) -> None:
        of = tile.operands
        self._scale, self._last = (of.b.transposed.scale, of.n - 1) if factor else (of.a.scale, of.m - 1)
        self._first = tile.corner[factor] + first

    def of_rows(self, depth: Value, top: int) -> Value | None:
        """For a fragment of sums."""
        k = depth.k
        if self._scale is None:
            return None
        return k.vector([self._read(k.lane // 4 + top + more, depth) for more in (0, 8)]).repeat(2)

    def of_columns(self, depth: Value, left: int, width: int) -> list[Value] | None:
        """For each fragment of a chunk."""
        k = depth.k
        if self._scale is None:
            return None
        if _is_shared(self._scale.access, width):
            return [self._read(left, depth)] * (width // 8)
        pairs = ([self._read(k.lane % 4 * 2 + left + i + j, depth) for j in (0, 1)] for i in range(0, width, 8))
        return [k.vector(pair * 2) for pair in pairs]

    def _read(self, row: Value | int, depth: Value) -> Value:
        assert self._scale is not None
        return self._scale.read(depth.k.minimum(self._first + row, self._last), depth, 1, f32)
