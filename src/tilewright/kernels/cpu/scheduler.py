"""The CPU's tile scheduler: a workgroup takes one mc x nc macro-tile of the result, and one slice of K, at a time.

No sum's order depends on mc or nc, so they can follow the number of threads without changing a bit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.groups import GroupCursor
from tilewright.kernels.operands import Operands
from tilewright.kernels.splitting import share_of
from tilewright.kernels.tensor import Index
from tilewright.problem import Form
from tilewright.symbolic import opaque
from tilewright.targets.host.machine import return_if, return_if_cancelled

SLICE_GRAIN = 32  # slices start on multiples of this many elements of K


@dataclass(frozen=True)
class MacroTile:
    """In a kernel: all that the other parts learn of a workgroup's work."""

    operands: Operands  # of its own product
    number: Value
    split: Value
    splits: Value
    row: Value
    column: Value
    rows: Value
    columns: Value
    first_k: Value
    depth: Value

    @classmethod
    def each(cls, k: Builder, form: Form) -> Iterator["MacroTile"]:
        """A workgroup's tiles. With groups there may be several, so that one walk of the table finds them all."""
        splits, operands, mc, nc = k.argument("splits"), Operands(k, form), k.argument("mc"), k.argument("nc")
        cursor = GroupCursor(operands, (mc, nc)) if form.groups else None
        for turn in k.range(k.group, k.argument("turns"), k.groups) if cursor else (k.group,):
            number, split = divmod(turn, splits)
            if cursor:
                return_if(~cursor.seek(number))
                yield cls._at(*cursor.tile(number), number, split)
            else:
                product, row, column = dense_tile(operands, number, mc, nc)
                yield cls._at(operands.product(product), row, column, number, split)

    @classmethod
    def _at(cls, operands: Operands, row: Value, column: Value, number: Value, split: Value) -> "MacroTile":
        k = number.k
        splits, mc, nc = k.argument("splits"), k.argument("mc"), k.argument("nc")
        row, column = row * mc, column * nc
        rows, columns = k.minimum(mc, operands.m - row), k.minimum(nc, operands.n - column)
        if wanted := operands.diagonals:
            top, bottom = wanted.transposed.clip(column, columns, row, rows)
            left, right = wanted.clip(row, rows, column, columns)
            return_if((top >= bottom) | (left >= right))
            row, column, rows, columns = row + top, column + left, bottom - top, right - left
        first, count = share_of(divmod(k.ceil_div(operands.k, SLICE_GRAIN), splits), split)
        depth = k.maximum(k.minimum(count * SLICE_GRAIN, operands.k - first * SLICE_GRAIN), 0)
        return cls(operands, number, split, splits, row, column, rows, columns, first * SLICE_GRAIN, depth)

    def wanted_columns(self, row: Value, rows: int, column: Index, columns: Value) -> tuple[Index, Value]:
        """Where those of a part of it start and stop that have results in the domain, counted from the part's first."""
        wanted = self.operands.diagonals
        return wanted.clip(self.row + row, rows, self.column + column, columns) if wanted else (0, columns)

    def wanted_rows(self, column: Value, columns: Value) -> tuple[Index, Value]:
        wanted = self.operands.diagonals
        return wanted.transposed.clip(self.column + column, columns, self.row, self.rows) if wanted else (0, self.rows)

    def k_blocks(self, kc: Value | int, grain: int = 16) -> Iterator[tuple[Value, Value]]:
        """A loop over the start and depth of even parts of the slice, of at most kc. An empty slice still has one."""
        k = self.depth.k
        count = k.maximum(k.ceil_div(self.depth, kc), 1)
        length = k.minimum(k.ceil_div(self.depth, count * grain) * grain, kc)
        for block in k.range(0, count):
            return_if_cancelled(k)
            yield block * length, k.maximum(k.minimum(length, self.depth - block * length), 0)


def dense_tile(operands: Operands, number: Value, mc: Value, nc: Value) -> tuple[Value, Value, Value]:
    """Its product, row and column. Products follow each other, and their tiles go row by row."""
    down, across = number.k.ceil_div(operands.m, mc), number.k.ceil_div(operands.n, nc)
    product, place = divmod(number, down * across)
    return product, place // across, place % across


class Blocking(NamedTuple):
    """On the host: the macro-tiles that a family can work on."""

    mr: int  # they are whole register tiles of mr x nr
    nr: int
    max_mc: int
    max_nc: int
    edge_cost: tuple[float, float]  # of reading a row of a, and a column of b, in multiply-adds

    @opaque
    def best(self, m: int, n: int, copies: int, threads: int, widest: Callable[[int], int]) -> tuple[int, int]:
        """The mc and nc, of at most `widest(mc)`, with which the busiest thread has least to do of so many results."""
        (mr, nr, max_mc, max_nc, (row_cost, column_cost)), best = self, (inf, 0, 0)
        fewest = ceil_div(m, max_mc // mr * mr)
        for down in range(fewest, fewest + min(threads, 32) + 1):
            mc = round_up(ceil_div(m, down), mr)
            stacked = copies * ceil_div(m, mc)
            if copies * m * (n + row_cost) + stacked * n * column_cost > best[0] * threads:
                break  # lower tiles only read b more often, however evenly the threads share them
            least = ceil_div(n, min(max_nc, widest(mc)) // nr * nr)
            for across in {least, least + 1, max(round_up(least * stacked, threads) // stacked, least)}:
                nc = round_up(ceil_div(n, across), nr)
                waves = ceil_div(stacked * ceil_div(n, nc), threads)
                best = min(best, (waves * (mc * nc + row_cost * mc + column_cost * nc), mc, nc))
        return best[1:]
