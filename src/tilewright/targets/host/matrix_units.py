"""The matrix units of CPUs, each with its microkernel: Intel's AMX, and Arm's bfmmla and smmla."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from tilewright.arrays.dtypes import DType, bf16, f32, i8, i32, u8, u32, u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.targets.host.dot_products import operand_vector


@dataclass(frozen=True)
class MatrixUnit(ABC):
    """Its factors are packed into words, each of which holds neighbours along K. A step takes one word of each.

    b is a row of nr words for each step. Under bf16, a unit takes subnormals as zero and rounds in its own way.
    """

    operand: DType
    intrinsic: str

    family: ClassVar[str]
    mr: ClassVar[int]
    nr: ClassVar[int]
    word: ClassVar[DType]
    grain: ClassVar[int]  # steps come in multiples of this
    a_by_rows: ClassVar[bool]  # whether a is a line of words for each row, or else a column of mr for each step
    step_cycles: ClassVar[float]
    cache_bytes: ClassVar[int]  # of second-level cache, in the processors that have it

    @property
    def sums(self) -> DType:
        return f32 if self.operand is bf16 else i32

    @contextmanager
    def in_use(self, k: Builder) -> Iterator[None]:
        yield

    @abstractmethod
    def multiply(self, a: Pointer, pitch: int, b: Pointer, steps: Value, out: Pointer) -> None:
        """Store mr rows of nr sums. The lines of a are `pitch` words apart."""


class Amx(MatrixUnit):
    """Of its eight tile registers, each 16 lines of 64 bytes, four hold sums and two each factor."""

    family, mr, nr, word, grain, a_by_rows, step_cycles = "amx", 32, 32, u32, 16, True, 4
    cache_bytes = 2 << 20

    def instruction(self, k: Builder, name: str, *operands: int | Pointer | Value) -> None:
        """Numbers name tile registers."""
        arguments = [(k.constant(each, u8) if isinstance(each, int) else each).ir for each in operands]
        k.call(f"llvm.x86.{name}", ir.VoidType(), arguments)

    @contextmanager
    def in_use(self, k: Builder) -> Iterator[None]:
        """Other libraries on the same thread configure the tiles too. Released ones cost a context switch nothing."""
        palette = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)
        (place := k.shared("tile configuration", u8, len(palette), align=64)).store(k.constant([*palette], u8))
        self.instruction(k, "ldtilecfg", place)
        yield
        self.instruction(k, "tilerelease")

    def multiply(self, a: Pointer, pitch: int, b: Pointer, steps: Value, out: Pointer) -> None:
        k, emit = a.k, self.instruction
        for sums in range(4):
            emit(k, "tilezero", sums)
        for step in k.range(0, steps, self.grain):
            for row in (0, 1):
                emit(k, "tileloadd64", 4 + row, a + step + 16 * row * pitch, k.index(4 * pitch))
                for column in (0, 1):
                    if row == 0:  # b streams past, and is not to drive a out of the first-level cache
                        emit(k, "tileloaddt164", 6 + column, b + step * self.nr + 16 * column, k.index(4 * self.nr))
                    emit(k, self.intrinsic, 2 * row + column, 4 + row, 6 + column)
        for sums in range(4):
            emit(k, "tilestored64", sums, out + 16 * (sums // 2 * self.nr + sums % 2), k.index(4 * self.nr))


class Mmla(MatrixUnit):
    """An instruction multiplies two rows by two columns, and a register holds their four sums."""

    family, mr, nr, word, grain, a_by_rows, step_cycles = "mmla", 8, 12, u64, 1, False, 12
    cache_bytes = 1 << 20

    def multiply(self, a: Pointer, pitch: int, b: Pointer, steps: Value, out: Pointer) -> None:
        k, rows, columns = a.k, range(0, self.mr, 2), range(0, self.nr, 2)
        sums = {(row, column): k.variable(k.constant(0, self.sums, 4)) for row in rows for column in columns}
        for step in k.range(0, steps):
            lefts = [operand_vector((a + step * self.mr + row).load(2), self.operand) for row in rows]
            for column in columns:
                right = operand_vector((b + step * self.nr + column).load(2), self.operand)
                for row, left in zip(rows, lefts, strict=True):
                    held = sums[row, column]
                    held.value = held.value.like(
                        k.call(self.intrinsic, held.value.ir.type, [held.value.ir, left, right])
                    )
        for row in range(self.mr):
            for column in range(0, self.nr, 4):
                first, second = (sums[row & ~1, column + more].value for more in (0, 2))
                picks = [row % 2 * 2 + place for place in (0, 1, 4, 5)]
                (out + row * self.nr + column).store(first.shuffle(picks, second))


AMX = Amx(bf16, "tdpbf16ps"), Amx(i8, "tdpbssd")
MMLA = Mmla(bf16, "llvm.aarch64.neon.bfmmla"), Mmla(i8, "llvm.aarch64.neon.smmla.v4i32.v16i8")
