"""The tiles of a grouped product, whose groups only the device knows. Every family's scheduler finds them here.

Tiles are numbered group after group. The results past the last group are one more, which is blank.
"""

from math import prod
from typing import NamedTuple

from tilewright.arrays.dtypes import i64
from tilewright.builder import Value
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div
from tilewright.kernels.operands import Operands
from tilewright.problem import Gemm, K, M

_BAND = 8  # tiles go down so many rows before they move right, so that those which run together share operands


def most_tiles(problem: Gemm, shape: Place) -> int:
    """However the groups fall. Each may end in a tile that is not full, but has no more tiles than rows."""
    assert problem.groups is not None
    sizes, axis = (problem.m, problem.n), problem.groups.axis
    counts = [*map(ceil_div, sizes, shape)]
    if axis == K:
        return problem.batch * prod(counts)
    counts[axis] = min((sizes[axis] + (problem.batch + 1) * (shape[axis] - 1)) // shape[axis], sizes[axis])
    return prod(counts)


class GroupTile(NamedTuple):
    """One that is past the last tile has operands without rows or columns."""

    operands: Operands
    row: Value  # among its group's tiles
    column: Value


class GroupCursor:
    """It walks the table once, so the tiles must be asked for in rising order.

    Whatever the table holds, each group starts where the last one ended, and ends within the axis.
    """

    def __init__(self, operands: Operands, shape: tuple[Value | int, Value | int]) -> None:
        k, groups = operands.m.k, operands.form.groups
        assert groups is not None
        self._k, self._operands, self._shape, self._groups = k, operands, shape, groups
        self._sizes, self._count = (operands.m, operands.n, operands.k), k.argument("batch0")
        self._number = k.variable(k.index(-1))
        self._start, self._end, self._before, self._after = (k.variable(operands.m * 0) for _ in range(4))

    def _down_and_across(self) -> tuple[Value, Value]:
        sizes = list(self._sizes)
        sizes[self._groups.axis] = self._end.value - self._start.value
        return self._k.ceil_div(sizes[0], self._shape[0]), self._k.ceil_div(sizes[1], self._shape[1])

    def seek(self, tile: Value) -> Value:
        """Move to the group of a tile. Returns whether there is one."""
        k, groups, whole = self._k, self._groups, self._sizes[self._groups.axis]
        last = self._count - (groups.axis == K)
        with k.loop_while(lambda: (self._after.value <= tile) & (self._number.value < last)):
            number, start = self._number.value + 1, self._end.value
            place = k.pointer("groups", groups.dtype) + k.minimum(number, self._count - 1) * k.argument(
                "groups.step", i64
            )
            entry, left = k.maximum(place.load().to(i64), 0), (whole - start).to(i64)
            size = k.minimum(k.maximum(entry - start.to(i64), 0) if groups.are_ends else entry, left)
            self._number.value, self._start.value = number, start
            self._end.value = k.select(number < self._count, start + size.to(start.dtype), whole)
            down, across = self._down_and_across()
            self._before.value, self._after.value = self._after.value, self._after.value + down * across
        return tile < self._after.value

    def tile(self, tile: Value) -> GroupTile:
        """The one that was sought last."""
        k, exists, (down, across) = self._k, tile < self._after.value, self._down_and_across()
        size, number = k.select(exists, self._end.value - self._start.value, 0), self._number.value
        is_blank = ~exists | (number == self._count)
        operands = self._operands.group(k.minimum(number, self._count - 1), self._start.value, size, is_blank)
        # Bands go along the cut axis, so that the other operand, which is the group's own, is read once for each.
        along, other = (down, across) if self._groups.axis == M else (across, down)
        band, place = divmod(k.select(exists, tile - self._before.value, 0), k.maximum(other * _BAND, 1))
        far, near = divmod(place, k.maximum(k.minimum(along - band * _BAND, _BAND), 1))
        row, column = (band * _BAND + near, far) if self._groups.axis == M else (far, band * _BAND + near)
        return GroupTile(operands, row, column)
