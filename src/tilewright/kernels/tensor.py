"""A batch of matrices in global memory, from both sides: as a launch passes it, and as a kernel reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from tilewright.arrays.dtypes import DType, e2m1x2, i32, i64
from tilewright.arrays.view import ALIGNMENT, span
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.conversions import unpack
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
    }


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows and columns count values, and strides count elements. They are 64-bit, so no offset wraps."""

    origin: Pointer  # if the access is indirect, the table of addresses until one `matrix` is taken
    access: Access
    row_stride: Index
    column_stride: Index
    batch_strides: tuple[Value, ...] = ()
    scale: Tensor | None = None
    corner: tuple[Index, Index] = (0, 0)  # how far it starts past `origin`, along axes that come in blocks

    @classmethod
    def argument(cls, k: Builder, name: str, access: Access, batch_rank: int, *, writable: bool = False) -> Tensor:
        return cls(
            k.pointer(name, access.dtype, writable=writable),
            access,
            k.argument(f"{name}.row", i64) if access.row_stride is None else access.row_stride,
            k.argument(f"{name}.column", i64) if access.column_stride is None else access.column_stride,
            tuple(k.argument(f"{name}.batch{axis}", i64) for axis in range(batch_rank)),
            cls.argument(k, f"{name}.scale", access.scale, batch_rank) if access.scale else None,
        )

    @property
    def transposed(self) -> Tensor:
        strides, scale = (self.column_stride, self.row_stride), self.scale and self.scale.transposed
        return Tensor(self.origin, self.access.transposed, *strides, self.batch_strides, scale, self.corner[::-1])

    @property
    def elements(self) -> Tensor:
        """What is in memory from its first element on, neither unpacked nor scaled."""
        return Tensor(
            self.at(0, 0), replace(self.access, block=(1, 1), scale=None), self.row_stride, self.column_stride
        )

    def matrix(self, batch: Sequence[Value]) -> Tensor:
        origin = self.origin.cast(i64) if self.access.indirect else self.origin
        for coordinate, stride in zip(batch, self.batch_strides, strict=True):
            origin += coordinate * stride
        if self.access.indirect:
            address = origin.load() + origin.k.argument(f"{origin.name}.shift", i64)
            origin = origin.k.pointer_at(address, origin.name, self.access.dtype, writable=origin.writable)
        return replace(self, origin=origin, scale=self.scale and self.scale.matrix(batch))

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
        return replace(self, origin=origin, corner=corner, scale=self.scale and self.scale.starting_at(row, column))

    def read(self, row: Index, column: Index, width: int, dtype: DType, left: Value | None = None) -> Value:
        """The values of `width` neighbours in a row, as `dtype`. If only `left` of them exist, the others are zero.

        If the tensor is encoded, the run must start on a multiple of its width.
        """
        k, codes = self.origin.k, self.starting_at(row, column)._elements(width, left)
        if codes.dtype is e2m1x2:
            rows_pair_up = self.access.block[0] == 2
            first = k.index(row + self.corner[0] if rows_pair_up else column + self.corner[1] if width % 2 else 0)
            codes = unpack(codes, (first.to(i32) + k.constant([0] if rows_pair_up else range(width), i32)) & 1)
        return (
            codes.to(dtype)
            if self.scale is None
            else codes.to(dtype) * self.scale.read(row, column, width, dtype, left)
        )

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
        if shared == width or (shared == block and self.access.column_stride == 1):
            return self.at(0, 0).load(len(firsts), where=exists).repeat(shared)
        wanted = [None] * len(firsts) if exists is None else list(exists)
        elements = [self.at(0, first).load(where=each) for first, each in zip(firsts, wanted, strict=True)]
        return k.vector(elements).repeat(shared)
