"""Matrix instructions as data, and the fragments that they multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.arrays.dtypes import DType
from tilewright.builder.values import KernelTypeError, Value, type_name

if TYPE_CHECKING:
    from tilewright.builder.core import Builder

Place = tuple[int, int]  # a row and a column
VECTOR_BYTES = 16  # the widest access that one lane can make
MX_BLOCK = 32  # values that share a scale in the MX formats


def down(*rows: int) -> tuple[Place, ...]:
    return tuple((row, 0) for row in rows)


def across(*columns: int) -> tuple[Place, ...]:
    return tuple((0, column) for column in columns)


@dataclass(frozen=True)
class LaneLayout:
    """Which element of a matrix each register of each lane holds.

    Every set bit of the lane's number, and of the register's, moves the element by that bit's step.
    A step of (0, 0) means that two lanes hold the same element.
    """

    lane_steps: tuple[Place, ...]
    register_steps: tuple[Place, ...]

    @cached_property
    def lanes(self) -> list[Place]:
        return _places(self.lane_steps)

    @cached_property
    def registers(self) -> list[Place]:
        return _places(self.register_steps)

    @cached_property
    def shape(self) -> Place:
        (row, column), (more_rows, more_columns) = self.lanes[-1], self.registers[-1]
        return row + more_rows + 1, column + more_columns + 1

    @property
    def run(self) -> int:
        """How many neighbours in a row a lane holds."""
        length = 1
        while (0, length) in self.register_steps:
            length *= 2
        return length

    @property
    def transposed(self) -> LaneLayout:
        return LaneLayout(flipped(self.lane_steps), flipped(self.register_steps))

    def in_blocks(self, rows: int, columns: int) -> LaneLayout:
        """Which block of `rows` x `columns` elements each register's element lies in."""
        steps = (self.lane_steps, self.register_steps)
        return LaneLayout(*(tuple((row // rows, column // columns) for row, column in each) for each in steps))

    def held(self, lane: int) -> list[Place]:
        """The elements in one lane's registers."""
        row, column = self.lanes[lane]
        return [(row + more_rows, column + more_columns) for more_rows, more_columns in self.registers]

    def lane_place(self, k: Builder) -> tuple[Value, Value]:
        """The row and the column of this lane's first element."""
        rows, columns = zip(*self.lane_steps, strict=True)
        return weigh_bits(k.lane, rows), weigh_bits(k.lane, columns)

    def lane_offset(self, k: Builder, pitch: int) -> Value:
        """Where this lane's first element lies, in a matrix whose rows are `pitch` elements apart."""
        return weigh_bits(k.lane, [row * pitch + column for row, column in self.lane_steps])


def flipped(places: Sequence[Place]) -> tuple[Place, ...]:
    return tuple((column, row) for row, column in places)


def _places(steps: Sequence[Place]) -> list[Place]:
    places = [(0, 0)]
    for rows, columns in steps:
        places += [(row + rows, column + columns) for row, column in places]
    return places


def weigh_bits(number: Value, weights: Sequence[int]) -> Value:
    """The sum of the weights of the bits that are set, taking a field of doubling weights at a time."""
    total, first = number.k.index(0), 0
    for end in range(1, len(weights) + 1):
        if end == len(weights) or weights[end] != 2 * weights[end - 1]:
            total += ((number >> first) & ((1 << (end - first)) - 1)) * weights[first]
            first = end
    return total


@dataclass(frozen=True)
class MatrixInstruction:
    """D = A·B + C over one wave. `a` is laid out as m x k, `b` as k x n, and `c` and D as m x n."""

    name: str
    operands: tuple[DType, DType]
    accumulator: DType
    a: LaneLayout
    b: LaneLayout
    c: LaneLayout
    rate: int  # multiply-adds that one compute unit finishes in a cycle
    on_matrix_unit: bool = True  # else each lane computes its own elements of D with plain FMAs

    def __post_init__(self) -> None:
        if self.a.shape != (self.m, self.k) or self.b.shape != (self.k, self.n):
            raise ValueError(f"{self.name}: {self.a.shape} times {self.b.shape} is not {self.c.shape}")
        for matrix, layout in (("A", self.a), ("B", self.b), ("C", self.c)):
            held = {place for lane in range(len(layout.lanes)) for place in layout.held(lane)}
            if len(held) != layout.shape[0] * layout.shape[1] or len(layout.lanes) != len(self.c.lanes):
                raise ValueError(f"{self.name}: the layout of {matrix} does not cover it with one wave")

    def __repr__(self) -> str:
        return self.name

    @property
    def m(self) -> int:
        return self.c.shape[0]

    @property
    def n(self) -> int:
        return self.c.shape[1]

    @property
    def k(self) -> int:
        return self.a.shape[1]

    def __call__(self, a: Value, b: Value, c: Value) -> Value:
        """Multiply two fragments and add a third."""
        for matrix, given, dtype, layout in (
            ("A", a, self.operands[0], self.a),
            ("B", b, self.operands[1], self.b),
            ("C", c, self.accumulator, self.c),
        ):
            wanted = type_name(dtype, len(layout.registers))
            if given.type_name != wanted:
                raise KernelTypeError(f"{self.name} takes {matrix} as {wanted} a lane, not {given.type_name}")
        if self.on_matrix_unit:
            return c.k.machine.mma(self, a, b, c)
        for depth in range(self.k):
            column = a.shuffle([self.a.registers.index((row, depth)) for row, _ in self.c.registers])
            row = b.shuffle([self.b.registers.index((depth, column)) for _, column in self.c.registers])
            c = c.k.fma(column, row, c)
        return c


@dataclass(frozen=True, kw_only=True)
class RepeatedInstruction(MatrixInstruction):
    """One instruction several times over, so that a lane's share of the operands is one wide load.

    The parts take each lane's registers in turn. That renumbers K, alike for A and B.
    """

    part: MatrixInstruction

    def __repr__(self) -> str:
        return f"{self.name} x{self.k // self.part.k}"

    def __call__(self, a: Value, b: Value, c: Value) -> Value:
        each = len(self.part.a.registers)
        for first in range(0, a.width, each):
            c = self.part(a[first : first + each], b[first : first + each], c)
        return c


@dataclass(frozen=True, kw_only=True)
class ScaledInstruction(MatrixInstruction):
    """It multiplies each 32 values along K by a power of two, as the MX formats do. See `Machine.scaled_mma`."""

    scales: LaneLayout  # the first of the values of A, or of B transposed, whose scale each lane holds

    def __repr__(self) -> str:
        return f"{self.name} on {self.operands[0]} and {self.operands[1]}"


def fma_instruction(dtype: DType, wave_size: int, lane_rows: int, rate: int) -> MatrixInstruction:
    """Plain FMAs dressed as a matrix instruction, for types that no matrix unit takes.

    The lanes stand in `lane_rows` rows and own one element of D each, over one 16-byte load's worth of k.
    """
    lane_columns, depth = wave_size // lane_rows, VECTOR_BYTES // dtype.size
    rows, columns, ks = _doublings(lane_rows), _doublings(lane_columns), _doublings(depth)
    return MatrixInstruction(
        f"fma_{dtype}_{lane_rows}x{lane_columns}x{depth}",
        (dtype, dtype),
        dtype,
        a=LaneLayout(across(*[0] * len(columns)) + down(*rows), across(*ks)),
        b=LaneLayout(across(*columns) + down(*[0] * len(rows)), down(*ks)),
        c=LaneLayout(across(*columns) + down(*rows), ()),
        rate=rate,
        on_matrix_unit=False,
    )


def _doublings(limit: int) -> list[int]:
    return [1 << bit for bit in range(limit.bit_length() - 1)]
