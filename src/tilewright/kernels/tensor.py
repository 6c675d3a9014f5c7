"""A batch of matrices in global memory, from both sides: as a launch passes it, and as a kernel reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, f32, i32, i64, promote
from tilewright.arrays.view import ALIGNMENT, span
from tilewright.builder import Builder, Pointer, Value
from tilewright.formats.decoding import code_values, field_of
from tilewright.formats.format import interleaved_place
from tilewright.matrix import Access, Matrix
from tilewright.targets.launch import Address, Argument, Table

Index = Value | int


def vector_alignment(k: Builder, dtype: DType, width: int) -> int:
    """What a run's address must be a multiple of, to be moved at once. A CPU does not mind."""
    size = width * dtype.size
    return dtype.part.size if k.machine.wave_size == 1 else min(size & -size, ALIGNMENT)


def address_of(matrix: Matrix) -> Address:
    if not matrix.indirect:
        return Address(matrix.slot, matrix.offset, matrix.span)
    table = span(matrix.shape[:-2], matrix.strides[:-2], i64.size)
    return Address(matrix.slot, 0, table, Table(table[1] // i64.size, matrix.offset, matrix.span))


def matrix_arguments(name: str, matrix: Matrix) -> dict[str, Argument]:
    """What `Tensor.argument` reads."""
    *batch, row_stride, column_stride = matrix.strides
    return {
        name: address_of(matrix),
        f"{name}.row": row_stride,
        f"{name}.column": column_stride,
        f"{name}.shift": matrix.offset,
        **{f"{name}.batch{axis}": stride for axis, stride in enumerate(batch)},
        **({f"{name}.dual": address_of(matrix.both[1])} if matrix.dual else {}),
        **(matrix_arguments(f"{name}.scale", matrix.scale) if matrix.scale else {}),
        **(matrix_arguments(f"{name}.zero", matrix.zero) if matrix.zero else {}),
    }


class Window(NamedTuple):
    """A stretch of an axis."""

    start: Value
    size: Value


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows and columns count values, and strides count elements. They are 64-bit, so no offset wraps."""

    origin: Pointer  # if the access is indirect, the table of addresses until one `matrix` is taken
    access: Access
    row_stride: Index
    column_stride: Index
    batch_strides: tuple[Value, ...] = ()
    scale: Tensor | None = None
    zero: Tensor | None = None
    corner: tuple[Index, Index] = (0, 0)  # how far it starts past `origin`, along axes that come in blocks
    window: Window | None = None  # if it is one group's part of a larger matrix

    @classmethod
    def argument(cls, k: Builder, name: str, access: Access, batch_rank: int, *, writable: bool = False) -> Tensor:
        return cls(
            k.pointer(name, access.dtype, writable=writable),
            access,
            k.argument(f"{name}.row", i64) if access.row_stride is None else access.row_stride,
            k.argument(f"{name}.column", i64) if access.column_stride is None else access.column_stride,
            tuple(k.argument(f"{name}.batch{axis}", i64) for axis in range(batch_rank)),
            cls.argument(k, f"{name}.scale", access.scale, batch_rank) if access.scale else None,
            cls.argument(k, f"{name}.zero", access.zero, batch_rank) if access.zero else None,
        )

    @property
    def qparams(self) -> tuple[Tensor, ...]:
        return tuple(each for each in (self.scale, self.zero) if each)

    def _with_qparams(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        return replace(self, scale=self.scale and change(self.scale), zero=self.zero and change(self.zero))

    @property
    def dual(self) -> Tensor:
        """The second matrix of a dual factor."""
        origin = self.origin.k.pointer(f"{self.origin.name}.dual", self.access.dtype)
        return replace(self, origin=origin)._with_qparams(lambda each: each.dual)

    def held(self) -> Tensor:
        """With its addresses as `Machine.held` has them."""
        return replace(self, origin=self.origin.k.machine.held(self.origin))._with_qparams(Tensor.held)

    @staticmethod
    def chosen(among: Sequence[Tensor], number: Value) -> Tensor:
        """One of one or two that differ only in where they lie."""
        first, second = among[0], among[-1]
        if first is second:
            return first
        qparams = [Tensor.chosen(pair, number) for pair in zip(first.qparams, second.qparams, strict=True)]
        origin = replace(first.origin, ir=number.k.ir.select((number == 0).ir, first.origin.ir, second.origin.ir))
        return replace(first, origin=origin, scale=first.scale and qparams[0], zero=first.zero and qparams[-1])

    @property
    def transposed(self) -> Tensor:
        turned = replace(self, row_stride=self.column_stride, column_stride=self.row_stride, corner=self.corner[::-1])
        return replace(turned, access=self.access.transposed)._with_qparams(lambda each: each.transposed)

    @property
    def elements(self) -> Tensor:
        """What is in memory from its first element on, neither unpacked nor scaled."""
        access = replace(self.access, block=(1, 1), scale=None, zero=None)
        return Tensor(self.at(0, 0), access, self.row_stride, self.column_stride)

    def matrix(self, batch: Sequence[Value]) -> Tensor:
        origin = self.origin.cast(i64) if self.access.indirect else self.origin
        for coordinate, stride in zip(batch, self.batch_strides, strict=True):
            origin += coordinate * stride
        if self.access.indirect:
            address = origin.load() + origin.k.argument(f"{origin.name}.shift", i64)
            origin = origin.k.pointer_at(address, origin.name, self.access.dtype, writable=origin.writable)
        return replace(self, origin=origin)._with_qparams(lambda each: each.matrix(batch))

    def at(self, row: Index, column: Index) -> Pointer:
        """The element that holds a value."""
        (top, left), (rows, columns) = self.corner, self.access.block
        return self.origin + (row + top) // rows * self.row_stride + (column + left) // columns * self.column_stride

    def starting_at(self, row: Index, column: Index) -> Tensor:
        (top, left), (rows, columns) = self.corner, self.access.block
        origin = (
            self.origin
            + (row if rows == 1 else 0) * self.row_stride
            + (column if columns == 1 else 0) * self.column_stride
        )
        corner = (0 if rows == 1 else row + top, 0 if columns == 1 else column + left)
        return replace(self, origin=origin, corner=corner)._with_qparams(lambda each: each.starting_at(row, column))

    def read(self, row: Index, column: Index, width: int, dtype: DType, left: Value | None = None) -> Value:
        """The values of `width` neighbours in a row, as `dtype`. If only `left` of them exist, the others are zero.

        If the tensor is encoded, the run must start on a multiple of its width.
        """
        values = self.starting_at(row, column).stored(width, left)
        if not self.access.is_encoded:
            return values.to(dtype)
        wide = promote(dtype, f32) if self.scale or self.zero else dtype
        values = code_values(values, wide)
        if self.zero:
            values -= self.zero.read(row, column, width, wide, left)
        if self.scale:
            values *= self.scale.read(row, column, width, wide, left)
        if left is not None and self.access.needs_decoder:  # whose code 0 may stand for something else
            k = values.k
            values = k.select(k.constant(range(width), i32) < k.minimum(left, width).to(i32), values, 0)
        return values.to(dtype)

    def stored(self, width: int, left: Value | None = None) -> Value:
        """The first `width` codes, scales or zero points of the first row, each taken out of the element that holds it.

        A packed code comes in the low bits of its byte.
        """
        k, access = self.origin.k, self.access
        if not (access.dtype.is_packed or access.field):
            return self._elements(width, left)
        along = int(access.block[1] > 1)
        if access.is_interleaved and along and width > 1:
            steps = range(width)
            return k.vector([self.starting_at(0, i).stored(1, None if left is None else left - i) for i in steps])
        first, whole = k.index(self.corner[along]), self
        if access.is_interleaved:
            first = interleaved_place(first)
            whole = replace(self, corner=(self.corner[0], first) if along else (first, self.corner[1]))
        side, share = access.block[along], access.field_block[along] if access.field else 1
        within = k.constant(0, i32) if along and width % side == 0 else (first & side - 1).to(i32)
        places = (within + k.constant(range(width) if along else [0], i32)) // share & side // share - 1
        return field_of(whole._elements(width, left), places, access.field)

    def write(self, row: Index, column: Index, run: Value, left: Value | None = None) -> None:
        """Store neighbours in a row, of which only `left` may exist: at once where that is allowed."""
        k, start = run.k, self.starting_at(row, column)
        align = vector_alignment(run.k, run.dtype, run.width)

        def one_by_one() -> None:
            for step, element in enumerate(run):
                start.at(0, step).store(element, where=None if left is None else left > step)

        if run.width > 1 and self.access.column_stride != 1:
            return one_by_one()
        tests = [start.origin.address() & (align - 1) == 0] if align > run.dtype.part.size else []
        tests += [] if left is None else [left >= run.width]
        if not tests:
            return start.origin.store(run)
        return k.branch(reduce(and_, tests), lambda: start.origin.store(run, align=align), one_by_one)

    def _elements(self, width: int, left: Value | None) -> Value:
        """The element behind each of the first `width` values of the first row."""
        k, block = self.origin.k, width if self.access.column_stride == 0 else self.access.block[1]
        shared = width if block % width == 0 else block if width % block == 0 else 1  # values to an element
        firsts = range(0, width, shared)
        exists = None if left is None else k.constant(firsts, i32) < k.minimum(left, width).to(i32)
        can_mask = exists is None or k.machine.wave_size == 1  # a GPU has no masked loads
        if shared == width or (shared == block and self.access.column_stride == 1 and can_mask):
            return self.at(0, 0).load(len(firsts), where=exists).repeat(shared)
        wanted = [None] * len(firsts) if exists is None else list(exists)
        elements = [self.at(0, first).load(where=each) for first, each in zip(firsts, wanted, strict=True)]
        return k.vector(elements).repeat(shared)
