"""Arrays of any rank in a kernel's memory, accessed as widely as their alignment is known to allow."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import NamedTuple

from tilewright.arrays.dtypes import i64
from tilewright.builder.fragments import VECTOR_BYTES, LaneLayout, Place, flipped
from tilewright.builder.memory import Pointer, Space
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.builder.values import Value, add
from tilewright.builder.wrapping import unsigned


class Index(NamedTuple):
    """A position along one axis."""

    value: Value  # an i32 or an i64
    multiple: int  # it is known to be a multiple of this

    def moved(self, by: Value | int, multiple: int = 0) -> Index:
        """`multiple` is what a distance that only the kernel knows is a multiple of."""
        if isinstance(by, int):
            return self if by == 0 else self.moved(self.value.k.constant(by, self.value.dtype), by)
        return Index(add(self.value, by), gcd(self.multiple, multiple))


@dataclass(frozen=True, eq=False)
class Strided:
    """Sizes and strides count elements. Vectors lie along the last axis, and fragments on the last two."""

    origin: Pointer
    shape: tuple[Value | int, ...]
    strides: tuple[Value | int, ...]
    grain: int  # the origin's address, and each stride but that of one contiguous axis, is a multiple of this
    is_checked: bool = False  # whether elements outside the shape read as zero, and are not written

    @property
    def transposed(self) -> Strided:
        *outer, rows, columns = self.shape
        *outer_strides, down, across = self.strides
        return replace(self, shape=(*outer, columns, rows), strides=(*outer_strides, across, down))

    def contains(self, place: Sequence[Index], extent: Sequence[int] = (1,)) -> Value:
        """Whether a block that starts at `place` lies inside. `extent` gives its sides along the last axes."""
        sides = [1] * (len(place) - len(extent)) + list(extent)
        tests = [
            unsigned(index.moved(step).value) < (size if isinstance(size, int) else unsigned(size))
            for index, size, side in zip(place, self.shape, sides, strict=True)
            for step in sorted({0, side - 1})
        ]
        return reduce(operator.and_, tests)

    def load(self, place: Sequence[Index], width: int) -> Value:
        run = self._run(place[-1], width)
        return self.origin.k.vector([self._load_run(_along(place, first), run) for first in range(0, width, run)])

    def store(self, place: Sequence[Index], value: Value) -> None:
        run = self._run(place[-1], value.width)
        for first in range(0, value.width, run):
            self._store_run(_along(place, first), value[first : first + run])

    def load_fragments(self, place: Sequence[Index], layout: LaneLayout, corners: Sequence[Place]) -> list[Value]:
        """The fragments whose first elements are at `corners`, counted from `place`."""
        if self._goes_down:
            return self.transposed.load_fragments(_turned(place), layout.transposed, flipped(corners))
        k, pitch, piece = self.origin.k, self.strides[-2], VECTOR_BYTES // self.origin.dtype.size
        is_plain_tile = self.origin.space is Space.SHARED and not self.is_checked
        if is_plain_tile and isinstance(pitch, int) and self._run(place[-1], piece) == piece:
            return SharedMatrix(self._pointer(place), pitch).load(layout, corners)
        mine, ordered = _for_lane(place, layout), sorted(layout.registers)
        order = [ordered.index(each) for each in layout.registers]

        def fragment(top: int, left: int) -> Value:
            starts = [_along(mine, left + column, top + row) for row, column in ordered[:: layout.run]]
            return k.vector([self.load(start, layout.run) for start in starts]).shuffle(order)

        return [fragment(*corner) for corner in corners]

    def store_fragments(self, place: Sequence[Index], layout: LaneLayout, fragments: dict[Place, Value]) -> None:
        if self._goes_down:
            turned = {(column, row): fragment for (row, column), fragment in fragments.items()}
            return self.transposed.store_fragments(_turned(place), layout.transposed, turned)
        mine = _for_lane(place, layout)
        for (top, left), fragment in fragments.items():
            for row, column in sorted(layout.registers)[:: layout.run]:
                neighbours = [layout.registers.index((row, column + more)) for more in range(layout.run)]
                self.store(_along(mine, left + column, top + row), fragment.shuffle(neighbours))
        return None

    @property
    def _goes_down(self) -> bool:
        return _is_one(self.strides[-2]) and not _is_one(self.strides[-1])

    def _run(self, index: Index, width: int) -> int:
        """How many elements one instruction can move."""
        return gcd(width, index.multiple, self.grain) if _is_one(self.strides[-1]) else 1

    def _pointer(self, place: Sequence[Index]) -> Pointer:
        dtype = i64 if self.origin.space is Space.GLOBAL else self.origin.k.machine.index_type
        steps = [index.value.to(dtype) * stride for index, stride in zip(place, self.strides, strict=True)]
        return self.origin + reduce(operator.add, steps)

    def _load_run(self, place: Sequence[Index], run: int) -> Value:
        k, pointer, align = self.origin.k, self._pointer(place), run * self.origin.dtype.size
        if not self.is_checked or run == 1:
            return pointer.load(run, align=align, where=self.contains(place) if self.is_checked else None)
        return k.choose(
            self.contains(place, [run]),
            lambda: pointer.load(run, align=align),
            lambda: k.vector([self._load_run(_along(place, each), 1) for each in range(run)]),
        )

    def _store_run(self, place: Sequence[Index], value: Value) -> None:
        pointer, align = self._pointer(place), value.width * value.dtype.size
        if not self.is_checked or value.width == 1:
            return pointer.store(value, align=align, where=self.contains(place) if self.is_checked else None)

        def one_by_one() -> None:
            for position, element in enumerate(value):
                self._store_run(_along(place, position), element)

        is_inside = self.contains(place, [value.width])
        return value.k.branch(is_inside, lambda: pointer.store(value, align=align), one_by_one)


def _is_one(stride: Value | int) -> bool:
    return isinstance(stride, int) and stride == 1


def _along(place: Sequence[Index], columns: int, rows: int = 0) -> list[Index]:
    if rows:
        return [*place[:-2], place[-2].moved(rows), place[-1].moved(columns)]
    return [*place[:-1], place[-1].moved(columns)]


def _turned(place: Sequence[Index]) -> list[Index]:
    return [*place[:-2], place[-1], place[-2]]


def _for_lane(place: Sequence[Index], layout: LaneLayout) -> list[Index]:
    """Where this lane's first element of a fragment lies."""
    row, column = layout.lane_place(place[0].value.k)
    return [*place[:-2], place[-2].moved(row, 1), place[-1].moved(column, layout.run)]
