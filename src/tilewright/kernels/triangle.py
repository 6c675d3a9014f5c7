"""The triangular domain: which results of a square product are wanted, and the tiles that hold them."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.builder import Builder, Value, complex_numbers
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div
from tilewright.problem import Gemm
from tilewright.symbolic import opaque
from tilewright.targets.launch import Argument

_BAND = 8  # tiles go down so many rows before they move right, so that those which run together share operands


def triangle_arguments(problem: Gemm) -> dict[str, Argument]:
    """What `Diagonals.argument` reads."""
    assert problem.triangle is not None
    lowest, highest = (0, problem.n) if problem.triangle.is_upper else (-problem.m, 0)
    return {"lowest": lowest, "highest": highest, "real_diagonal": 0 if problem.triangle.is_hermitian else problem.n}


class Diagonals(NamedTuple):
    """The wanted results: those whose column, less their row, is from `lowest` to `highest`."""

    lowest: Value
    highest: Value

    @classmethod
    def argument(cls, k: Builder) -> Diagonals:
        return cls(k.argument("lowest"), k.argument("highest"))

    @property
    def transposed(self) -> Diagonals:
        return Diagonals(-self.highest, -self.lowest)

    def cover(self, row: Value, column: Value, rows: Value | int = 1, columns: Value | int = 1) -> Value:
        """Whether all of a block is wanted."""
        return (column - row - (rows - 1) >= self.lowest) & (column - row + (columns - 1) <= self.highest)

    def clip(self, row: Value, rows: Value | int, column: Value, columns: Value | int) -> tuple[Value, Value]:
        """Where the columns of a block that have wanted results start and stop, counted from its first."""
        k = row.k
        start, stop = row + self.lowest - column, row + rows + self.highest - column
        return k.maximum(start, 0), k.minimum(stop, columns)


def real_on_diagonal(run: Value, row: Value, column: Value) -> Value:
    """A Hermitian result has no imaginary parts there: they are neither read nor left to rounding."""
    k = row.k
    if not run.dtype.is_complex:
        return run
    is_on = column - row + k.constant(range(run.width), row.dtype) == k.argument("real_diagonal")
    return k.select(is_on, complex_numbers.real(run).to(run.dtype), run)


@opaque
def count_tiles(size: int, shape: Place, is_upper: bool) -> int:
    """Those that hold some of one triangle."""
    height, width = shape[::-1] if is_upper else shape
    return sum(ceil_div(min(top + height, size), width) for top in range(0, size, height))


class TriangleCursor:
    """Finds a lower triangle's tiles, or by transposing an upper one's. Their numbers must come in rising order.

    A band of rows has a rectangle that all its rows share, which is taken column by column. What each later row has
    beyond that follows. So every row of tiles adds one rectangle, and the cursor walks over those.
    """

    def __init__(self, size: Value, shape: tuple[Value | int, Value | int], is_upper: bool) -> None:
        k = size.k
        self._size, self._is_upper, (self._height, self._width) = size, is_upper, shape[::-1] if is_upper else shape
        self._product, self._row = k.variable(k.index(0)), k.variable(k.index(-1))
        self._rows, self._shared, self._before, self._after = (k.variable(k.index(0)) for _ in range(4))

    def locate(self, tile: Value) -> tuple[Value, Value, Value]:
        """The product of a tile, and its row and column among the tiles of that."""
        k, down = tile.k, tile.k.ceil_div(self._size, self._height)
        with k.loop_while(lambda: self._after.value <= tile):
            wraps = self._row.value + 1 == down
            self._product.value += wraps.to(tile.dtype)
            row = self._row.value = k.select(wraps, 0, self._row.value + 1)
            across, opens = k.ceil_div(k.minimum((row + 1) * self._height, self._size), self._width), row % _BAND == 0
            self._rows.value = k.select(opens, k.minimum(down - row, _BAND), 1)
            count = k.select(opens, across * self._rows.value, across - self._shared.value)
            self._shared.value = k.select(opens, across, self._shared.value)
            self._before.value, self._after.value = self._after.value, self._after.value + count
        column, row = divmod(tile - self._before.value, self._rows.value)
        place = self._row.value + row, column + k.select(self._row.value % _BAND == 0, 0, self._shared.value)
        return self._product.value, place[self._is_upper], place[not self._is_upper]
