"""A batch of matrices, as frozen records. A `Matrix` has the sizes; its `Access` is what a kernel may assume."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilewright.arrays.dtypes import DType, i4, i8, nf4, u4, u8
from tilewright.arrays.view import ALIGNMENT, View, contiguous_strides, span
from tilewright.formats.format import CHUNK, Block
from tilewright.integers import ceil_div, round_up
from tilewright.symbolic import gcd


@dataclass(frozen=True)
class Access:
    dtype: DType
    row_stride: int | None  # None when only the launch knows it
    column_stride: int | None
    row_major: bool  # whether neighbours in a row lie closer than neighbours in a column
    vector: int = 1  # lines are made of aligned runs of this many elements
    block: Block = (1, 1)
    scale: Access | None = None
    indirect: bool = False
    is_dual: bool = False
    zero: Access | None = None
    field: DType | None = None
    is_prepacked: bool = False

    @cached_property
    def transposed(self) -> Access:
        turned = replace(self, row_stride=self.column_stride, column_stride=self.row_stride, block=self.block[::-1])
        scale, zero = (each and each.transposed for each in (self.scale, self.zero))
        return replace(turned, row_major=not self.row_major, scale=scale, zero=zero)

    @property
    def unaligned(self) -> Access:
        return replace(self, vector=1)

    @property
    def is_encoded(self) -> bool:
        """Whether a value takes more than one element's conversion to read."""
        return self.scale is not None or self.block != (1, 1) or self.needs_decoder

    @property
    def is_interleaved(self) -> bool:
        """Whether its codes lie in the order of `formats.format.interleaved_place`."""
        return self.is_prepacked and self.dtype.is_packed

    @property
    def needs_decoder(self) -> bool:
        """Whether its codes mean nothing to a matrix unit, even once they are widened."""
        return self.dtype in (i4, u4, nf4, u8) or self.zero is not None or self.is_interleaved

    @property
    def qparams(self) -> tuple[Access, ...]:
        return tuple(each for each in (self.scale, self.zero) if each)

    @property
    def qparam_types(self) -> tuple[DType | None, DType | None]:
        """Of one scale, and of one zero point."""
        scale, zero = (each.field or each.dtype if each else None for each in (self.scale, self.zero))
        return scale, zero

    @property
    def field_block(self) -> Block:
        """The values that one scale or zero point serves, of which an element may hold several."""
        count = self.dtype.size // (self.field or self.dtype).size
        return max(self.block[0] // count, 1), max(self.block[1] // count, 1)


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices that starts `offset` bytes past the address in a call's `slot`.

    If it is `indirect`, the slot points to a table with an address for each matrix, and the batch strides step
    through that. The offset and the alignment are then those of every matrix.
    """

    slot: str
    dtype: DType
    shape: tuple[int, ...]  # the batch dimensions, then rows and columns
    strides: tuple[int, ...]  # in elements
    alignment: int = ALIGNMENT
    offset: int = 0
    block: Block = (1, 1)  # the values that one element serves: a packed pair, or all that share a scale
    scale: Matrix | None = None  # of the same shape; the values are the elements, less `zero`, times it
    indirect: bool = False
    dual: str | None = None  # in a dual product, the slot of a second matrix that lies just like it
    zero: Matrix | None = None
    field: DType | None = None  # if each element holds several scales or zero points of this type, the first lowest
    is_prepacked: bool = False  # for a GPU, which then may round its values to the other factor's type
    order: Matrix | None = None  # which k of the other factor each of its own meets; no family ever sees one

    @classmethod
    def of(cls, slot: str, view: View) -> Matrix:
        return cls(slot, view.dtype, view.shape, view.strides, view.alignment)

    @classmethod
    def padded(cls, slot: str, dtype: DType, shape: tuple[int, ...], line_bytes: int, offset: int = 0) -> Matrix:
        """A new row-major matrix whose rows start on multiples of `line_bytes`."""
        pitch = round_up(shape[-1], max(line_bytes // dtype.size, 1))
        return cls(slot, dtype, shape, contiguous_strides((*shape[:-1], pitch)), offset=offset)

    @property
    def qparams(self) -> tuple[Matrix, ...]:
        """Its quantisation parameters: scales and zero points."""
        return tuple(each for each in (self.scale, self.zero) if each)

    def with_qparams(self, change: Callable[[Matrix], Matrix]) -> Matrix:
        if not (self.scale or self.zero):
            return self
        return replace(self, scale=self.scale and change(self.scale), zero=self.zero and change(self.zero))

    @property
    def transposed(self) -> Matrix:
        (*batch, rows, columns), (*steps, row_stride, column_stride) = self.shape, self.strides
        shape, strides = (*batch, columns, rows), (*steps, column_stride, row_stride)
        return replace(self, shape=shape, strides=strides, block=self.block[::-1]).with_qparams(lambda x: x.transposed)

    def with_axis(self, axis: int) -> Matrix:
        """With a new dimension of size one."""
        shape, strides = ((*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:]))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: tuple[int, ...]) -> Matrix:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def part(self, axis: int, start: int, stop: int) -> Matrix:
        """The slice from `start` to `stop` along one axis: of the batch, unless each value has an element."""
        shape, shift = list(self.shape), start * self.strides[axis] * self.dtype.size
        shape[axis] = stop - start
        part = replace(self, shape=tuple(shape), alignment=gcd(self.alignment, shift), offset=self.offset + shift)
        return part.with_qparams(lambda each: each.part(axis, start, stop))

    def emptied(self, axis: int) -> Matrix:
        """With no length along one axis, so that nothing of it is read: neither scales nor addresses."""
        dtype = i8 if self.dtype.plain is u8 else self.dtype.plain
        return Matrix(self.slot, dtype, self.shape, self.strides).part(axis, 0, 0)

    @property
    def both(self) -> tuple[Matrix, ...]:
        """Those of a dual factor, each as a matrix of its own; or just this."""
        if self.dual is None:
            return (self,)
        first, second = replace(self, dual=None), replace(self, slot=self.dual, dual=None)
        return first.with_qparams(lambda x: x.both[0]), second.with_qparams(lambda x: x.both[1])

    @property
    def row_major(self) -> bool:
        row_stride, column_stride = self.strides[-2:]
        return column_stride == 1 or (row_stride != 1 and abs(column_stride) <= abs(row_stride))

    @property
    def by_lines(self) -> Matrix:
        """This or its transpose, whichever is row-major."""
        return self if self.row_major else self.transposed

    @property
    def elements(self) -> tuple[int, ...]:
        """The shape of what is in memory."""
        sizes = self.shape[-2:]
        if self.is_prepacked:  # whose lines are padded to whole chunks
            sizes = tuple(map(round_up, sizes, (CHUNK if side > 1 else 1 for side in self.block)))
        return (*self.shape[:-2], *map(ceil_div, sizes, self.block))

    @cached_property
    def line_alignment(self) -> int:
        """Every line is contiguous and starts on a multiple of this many bytes; 0 if lines have gaps."""
        *others, along = self.by_lines.strides[-2 if self.indirect else 0 :]
        return gcd(self.alignment, *(stride * self.dtype.size for stride in others)) if along == 1 else 0

    @cached_property
    def straddling(self) -> float:
        """The share of its lines that do not start on a 128-byte cache line, if the first does."""
        lines = self.by_lines
        return 1 - gcd(128, lines.strides[-2] * self.dtype.size) / 128 if lines.shape[-2] > 1 else 0

    @property
    def splits_sectors(self) -> bool:
        """Whether lines start inside the 32 bytes that a GPU's L2 hands out at a time."""
        return self.straddling > 1 - 32 / 128

    @cached_property
    def span(self) -> tuple[int, int]:
        """The bytes around its start that hold it; if it is indirect, those that hold one matrix."""
        first = -2 if self.indirect else 0
        return span(self.elements[first:], self.strides[first:], self.dtype.size)

    @cached_property
    def distinct_bytes(self) -> int:
        """The size of its elements, counting those that a zero stride repeats once."""
        count = prod(size for size, stride in zip(self.elements, self.strides, strict=True) if stride)
        return count * self.dtype.size * len(self.both) + sum(each.distinct_bytes for each in self.qparams)

    @cached_property
    def access(self) -> Access:
        """As an operand or a result. There are three classes of alignment, so that few kernels are needed."""
        size, lines = self.dtype.size, self.by_lines
        run_bytes = gcd(self.line_alignment, lines.elements[-1] * size) if self.line_alignment else size
        vector = 1 if run_bytes < max(size, 4) else max((ALIGNMENT if run_bytes == ALIGNMENT else 4) // size, 1)
        scale, zero = (each.qparam_access if each else None for each in (lines.scale, lines.zero))
        step, is_dual = 1 if self.line_alignment else None, self.dual is not None
        encoding = zero, None, self.is_prepacked
        access = Access(self.dtype, None, step, True, vector, lines.block, scale, self.indirect, is_dual, *encoding)
        return access if self.row_major else access.transposed

    @property
    def broadcast_access(self) -> Access:
        """As a scale or an input of the epilogue, where repeated rows or columns are worth knowing."""
        row_stride, column_stride = self.strides[-2:]
        known = (0 if row_stride == 0 else None, column_stride if column_stride in (0, 1) else None)
        return Access(self.dtype, *known, row_major=True, block=self.block, indirect=self.indirect)

    @property
    def qparam_access(self) -> Access:
        """Its `vector` says whether its columns are contiguous and aligned, as those of prepacked weights are."""
        access, batch = replace(self.broadcast_access, field=self.field), self.strides[:-2]
        steps = (self.alignment, *(stride * self.dtype.size for stride in (*batch, self.strides[-1])))
        if self.strides[-2] == 1 and gcd(*steps) == ALIGNMENT and min(self.strides) >= 0 and self.strides[-1]:
            return replace(access, row_stride=1, row_major=False, vector=ALIGNMENT // self.dtype.size)
        return access

    def settled(self) -> Matrix:
        """Give dimensions of size one, whose strides are arbitrary, the strides that kernels like best."""
        (rows, columns), (*batch, row_stride, column_stride) = self.shape[-2:], self.strides
        if rows == 1:
            dense = columns == 1 or column_stride == 1
            row_stride, column_stride = (round_up(columns + 1, ALIGNMENT), 1) if dense else (1, column_stride)
        elif columns == 1:
            return self.transposed.settled().transposed
        return replace(self, strides=(*batch, row_stride, column_stride))
