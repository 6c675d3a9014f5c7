"""How work-items go over a batch of matrices, from both sides: as a launch describes it, and as a kernel walks it.

The matrices are cut into cells. A partition of a workgroup, as in CUDA's cooperative groups, sweeps a cell in steps.
In each step every member takes a patch: a few runs of neighbouring values. Only the patch is known while generating.
On a CPU a partition is one thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

from tilewright.arrays.dtypes import i32, i64
from tilewright.builder import Builder, Value
from tilewright.formats.format import Block
from tilewright.integers import ceil_div, next_power_of_two
from tilewright.kernels.operands import batch_arguments, batch_coordinates
from tilewright.kernels.tensor import Tensor
from tilewright.targets.launch import Argument, KernelSpec, Launch

_AXES = ("row", "column")
_LANES_IN_A_ROW = 16  # at least, so that their codes fill a 128-byte line
_GROUP_VALUES, _SECONDS_A_VALUE = 1 << 15, 0.25e-9  # on a CPU


@dataclass(frozen=True)
class ThreadTile:
    """The patch that one work-item takes in a step."""

    rows: int
    runs: int  # in each row; the rest of the partition takes what lies between them
    width: int  # values in a run
    ragged: bool  # whether a row may end in the middle of a run


class AxisCut(NamedTuple):
    """An axis as a number of stretches, each of which is cut again into `parts` cells."""

    size: int
    stretches: int
    side: int  # of a stretch
    blocks: int = 1  # in a stretch; more than one only if a patch covers it
    parts: int = 1
    part: int = 0  # the side of a cell, if there are several parts

    @property
    def cells(self) -> int:
        return self.stretches * self.parts

    @property
    def extent(self) -> int:
        return self.part if self.parts > 1 else min(self.side, self.size)

    @property
    def results(self) -> int:
        """One for each block, or for each part of one."""
        return self.cells if self.blocks == 1 else ceil_div(self.size, self.side // self.blocks)

    def parted(self, part: int) -> AxisCut:
        return self._replace(parts=ceil_div(self.extent, part), part=part)


@dataclass(frozen=True)
class CellGrid:
    batch: tuple[int, ...]
    rows: AxisCut
    columns: AxisCut
    patch: ThreadTile
    threads: int

    @property
    def cuts(self) -> tuple[AxisCut, AxisCut]:
        return self.rows, self.columns

    @property
    def count(self) -> int:
        return prod(self.batch) * self.rows.cells * self.columns.cells

    @property
    def partition(self) -> Block:
        """Its members down and across. Partitions stand side by side, so that neighbours read neighbours."""
        patch = self.patch
        across = min(next_power_of_two(ceil_div(self.columns.extent, patch.runs * patch.width)), self.threads)
        tallest = max(self.threads // max(across, _LANES_IN_A_ROW), 1)
        return min(next_power_of_two(ceil_div(self.rows.extent, patch.rows)), tallest), across

    @property
    def step(self) -> Block:
        """The rows and columns that a partition covers at once."""
        return self.partition[0] * self.patch.rows, self.partition[1] * self.patch.runs * self.patch.width

    def launch(self, kernel: KernelSpec, arguments: dict[str, Argument]) -> Launch:
        (down, across), cells = self.partition, self.count
        values = max(self.rows.extent * self.columns.extent, self.patch.width)
        share = ceil_div(_GROUP_VALUES, values) if self.threads == 1 else self.threads // (down * across)
        axes = zip(_AXES, self.cuts, strict=True)
        walk = {
            **batch_arguments(self.batch),
            **{f"{axis}.{name}": getattr(cut, name) for axis, cut in axes for name in (*AxisCut._fields, "cells")},
            "cells": cells,
            "share": share,
            "partition.down": down,
            "partition.across": across,
            "partition.column_bits": across.bit_length() - 1,
            "partition.row_shift": (self.threads // down).bit_length() - 1,
            "partition.bits": (across - 1) | (self.threads - self.threads // down),
        }
        return Launch(kernel, ceil_div(cells, share), arguments | walk, seconds=cells * values * _SECONDS_A_VALUE)


class PatchRun(NamedTuple):
    """One that would lie outside its cell repeats one inside, so that loads need no branch and overlap."""

    row: Value
    column: Value
    exists: Value
    left: Value | None  # the values that it has, if it is cut short
    place: int  # its row in the patch


class Cell:
    """The cell of a work-item's partition. Its corner is 64-bit, and places in it are indices."""

    def __init__(self, k: Builder, number: Value, patch: ThreadTile, batch_rank: int, parted: bool) -> None:
        self.k, self._patch = k, patch
        number, column = divmod(number, k.argument("column.cells", i64))
        number, row = divmod(number, k.argument("row.cells", i64)) if batch_rank else (number, number)
        self.batch = batch_coordinates(number, batch_rank) if batch_rank else []
        self.position = row, column  # among the cells
        (top, self.height), (left, self.length) = map(partial(_extent, k, parted), _AXES, self.position)
        self._corner = top, left
        self._shape = [k.argument(f"partition.{way}") if k.threads > 1 else k.index(1) for way in ("down", "across")]
        self._rank = k.thread >> k.argument("partition.row_shift"), k.thread & (self._shape[1] - 1)

    @classmethod
    def each(cls, k: Builder, patch: ThreadTile, batch_rank: int, *, parted: bool = False) -> Iterator[Cell]:
        """A CPU's thread takes several in turn. Partitions past the last cell repeat it, and so reach every barrier."""
        share, cells = k.argument("share", i64), k.argument("cells", i64)
        first = k.group * share
        if k.threads == 1:
            numbers = k.range(first, k.minimum(first + share, cells))
        else:
            partition = (k.thread >> k.argument("partition.column_bits")) & (share - 1)
            numbers = iter([k.minimum(first + partition, cells - 1)])
        return (cls(k, number, patch, batch_rank, parted) for number in numbers)

    @property
    def leads(self) -> Value:
        """True for one member of the partition."""
        return (self._rank[0] | self._rank[1]) == 0

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.matrix(self.batch).starting_at(*self._corner)

    def sweep(self, visit: Callable[[Sequence[PatchRun]], None]) -> None:
        """Call `visit` in a loop over this work-item's patches."""
        k, patch, (down, across) = self.k, self._patch, self._shape

        def step(top: Value, first: Value, left: Value | None) -> None:
            runs = []
            for place in range(patch.rows):
                for turn in range(patch.runs):
                    row, column = top + place, first + across * (turn * patch.width)
                    has_row, has_column = row < self.height, column < self.length
                    row, column = k.select(has_row, row, top), k.select(has_column, column, first)
                    runs.append(PatchRun(row, column, has_row & has_column, left, place))
            visit(runs)

        for top in k.range(self._rank[0] * patch.rows, self.height, down * patch.rows):
            for first in k.range(self._rank[1] * patch.width, self.length, across * (patch.runs * patch.width)):
                if patch.ragged:
                    left = self.length - first
                    k.branch(left >= patch.width, partial(step, top, first, None), partial(step, top, first, left))
                else:
                    step(top, first, None)

    def partition_maximum(self, own: Value) -> Value:
        """Element by element. Members of a partition have numbers that differ only in the bits of 'partition.bits'."""
        k, wave = self.k, self.k.machine.wave_size
        if k.threads == 1:
            return own
        bits, best = k.argument("partition.bits"), k.variable(own)
        for flip in (1 << bit for bit in range(wave.bit_length() - 1)):
            with k.when(bits & flip != 0):
                words = [k.machine.exchange(word, flip) for word in best.value.bitcast(i32)]
                best.value = k.maximum(best.value, k.vector(words).bitcast(own.dtype))
        with k.when(bits >= wave):
            table, align = k.shared("maxima", own.dtype, k.threads * own.width), min(own.width * own.dtype.size, 16)
            (table + k.thread * own.width).store(best.value, align=align)
            k.barrier()
            for flip in range(wave, k.threads, wave):
                with k.when(bits & flip == flip):
                    theirs = (table + (k.thread ^ flip) * own.width).load(own.width, align=align)
                    best.value = k.maximum(best.value, theirs)
        return best.value


def _extent(k: Builder, parted: bool, axis: str, position: Value) -> tuple[Value, Value]:
    """Where a cell starts along an axis, and its length. The last parts of a short stretch have none."""
    size, side, parts, part = (k.argument(f"{axis}.{name}", i64) for name in ("size", "side", "parts", "part"))
    if not parted:
        return position * side, k.index(k.minimum(side, size - position * side))
    stretch, number = divmod(position, parts)
    start, stop = stretch * side + number * part, k.minimum((stretch + 1) * side, size)
    return start, k.index(k.select(parts > 1, k.minimum(part, stop - start), stop - start))
