"""The tiles of a grouped product, whose groups only the device knows. Every family's scheduler finds them here.

Tiles are numbered group after group. The results past the last group are one more, which is blank.
"""

from math import prod
from operator import add, mul
from typing import NamedTuple

from tilewright.arrays.dtypes import i64
from tilewright.builder import Value
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div
from tilewright.kernels.operands import Operands
from tilewright.kernels.waves import wave_scan
from tilewright.problem import Gemm, K, M

_BAND = 8  # tiles go down so many rows before they move right, so that those which run together share operands


def most_tiles(problem: Gemm, shape: Place) -> int:
    """However the groups fall. Each may end in a tile that is not full, but has no more tiles than rows."""
    assert problem.groups is not None
    sizes, axis = (problem.m, problem.n), problem.groups.axis
    counts = [*map(ceil_div, sizes, shape)]
    if axis == K:
        return problem.batch * prod(counts)
    most = sizes[axis] if problem.groups.holds == "ids" else problem.batch + 1
    counts[axis] = min((sizes[axis] + most * (shape[axis] - 1)) // shape[axis], sizes[axis])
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

    def __init__(self, operands: Operands, shape: tuple[Value | int, Value | int], lanes: int = 1) -> None:
        """Where all the `lanes` of a wave seek the same tile, they look at a group each."""
        k, groups = operands.m.k, operands.form.groups
        assert groups is not None
        self._k, self._operands, self._shape, self._groups, self._lanes = k, operands, shape, groups, lanes
        self._sizes, self._count = (operands.m, operands.n, operands.k), k.argument("batch0")
        self._number = k.variable(k.index(-1))  # `_count` for a blank group
        self._start, self._end, self._before, self._after = (k.variable(operands.m * 0) for _ in range(4))

    def _down_and_across(self, size: Value) -> tuple[Value, Value]:
        sizes = list(self._sizes)
        sizes[self._groups.axis] = size
        return self._k.ceil_div(sizes[0], self._shape[0]), self._k.ceil_div(sizes[1], self._shape[1])

    def _entry(self, place: Value) -> Value:
        k = self._k
        return (k.pointer("groups", self._groups.dtype) + place.to(i64) * k.argument("groups.step", i64)).load().to(i64)

    def seek(self, tile: Value) -> Value:
        """Move to the group of a tile. Returns whether there is one."""
        self._by_id(tile) if self._groups.holds == "ids" else self._by_walking(tile)
        return tile < self._after.value

    def _by_id(self, tile: Value) -> None:
        k, whole, each = self._k, self._sizes[self._groups.axis], mul(*self._down_and_across(self._k.index(1)))
        line = k.minimum(tile // each, whole - 1)
        chosen = self._entry(line)
        is_known = (chosen >= 0) & (chosen < self._count.to(i64))
        self._move(k.select(is_known, k.index(chosen), self._count), line, line + 1, line * each, (line + 1) * each)

    def _by_walking(self, tile: Value) -> None:
        k, lanes, whole = self._k, self._lanes, self._sizes[self._groups.axis]
        last = self._count - (self._groups.axis == K)
        join = k.maximum if self._groups.holds == "ends" else lambda end, size: end + k.minimum(size, whole - end)
        with k.loop_while(lambda: (self._after.value <= tile) & (self._number.value < last)):
            number = self._number.value + 1 + (k.lane if lanes > 1 else 0)
            entry = k.minimum(k.maximum(self._entry(k.minimum(number, self._count - 1)), 0), whole.to(i64))
            entry = k.select(number < self._count, k.index(entry), whole)
            start = join(self._end.value, wave_scan(entry, join, lanes)[0])
            end = join(start, entry)
            tiles = mul(*self._down_and_across(end - start))
            before = self._after.value + wave_scan(tiles, add, lanes)[0]
            state = [number, start, end, before, before + tiles]
            if lanes > 1:
                _, passed = wave_scan(((before + tiles <= tile) & (number < last)).to(number.dtype))
                state = [k.machine.uniform(k.machine.read_lane(x, k.minimum(passed, lanes - 1))) for x in state]
            self._move(*state)

    def _move(self, *state: Value) -> None:
        self._number.value, self._start.value, self._end.value, self._before.value, self._after.value = state

    def tile(self, tile: Value) -> GroupTile:
        """The one that was sought last."""
        k, exists, size = self._k, tile < self._after.value, self._end.value - self._start.value
        (down, across), size, number = self._down_and_across(size), k.select(exists, size, 0), self._number.value
        is_blank = ~exists | (number == self._count)
        operands = self._operands.group(k.minimum(number, self._count - 1), self._start.value, size, is_blank)
        # Bands go along the cut axis, so that the other operand, which is the group's own, is read once for each.
        along, other = (down, across) if self._groups.axis == M else (across, down)
        band, place = divmod(k.select(exists, tile - self._before.value, 0), k.maximum(other * _BAND, 1))
        far, near = divmod(place, k.maximum(k.minimum(along - band * _BAND, _BAND), 1))
        row, column = (band * _BAND + near, far) if self._groups.axis == M else (far, band * _BAND + near)
        return GroupTile(operands, row, column)
