"""Typed pointers into global and shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING

from llvmlite import ir

from tilewright.arrays.dtypes import DType, boolean, i32, i64
from tilewright.builder.values import KernelTypeError, Operand, Value, llvm_index, llvm_type

if TYPE_CHECKING:
    from tilewright.builder.core import Builder


class Space(Enum):
    """Where a pointer points."""

    GLOBAL = "global"
    SHARED = "shared"  # a workgroup's own memory; on a CPU, the thread's scratch
    CLUSTER = "cluster"  # the shared memory of any workgroup in the cluster


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. Offsets count elements; `align` promises bytes."""

    k: Builder
    ir: ir.Value
    dtype: DType
    space: Space
    name: str
    writable: bool = True

    def __add__(self, offset: Value | int) -> Pointer:
        if isinstance(offset, int):
            if offset == 0:
                return self
            offset = self.k.constant(offset, i64)
        if not isinstance(offset, Value) or offset.dtype.kind != "int" or offset.width != 1:
            raise KernelTypeError(f"'{self.name}' is offset by an i32 or i64 scalar, not by {offset!r}")
        return replace(self, ir=self.k.ir.gep(self.ir, [offset.ir], source_etype=llvm_type(self.dtype)))

    def cast(self, dtype: DType) -> Pointer:
        """The same address, holding elements of another type."""
        return replace(self, dtype=dtype)

    def address(self, dtype: DType = i64) -> Value:
        return Value(self.k, self.k.ir.ptrtoint(self.ir, llvm_type(dtype)), dtype)

    @property
    def _natural_alignment(self) -> int:
        """C and Fortran align a complex number only as they do its parts."""
        return self.dtype.part.size if self.k.machine.wave_size == 1 else self.dtype.size

    def load(self, width: int = 1, *, align: int = 0, where: Value | None = None) -> Value:
        """Read `width` elements. Those that `where` rules out are not read, and come back as zero."""
        k, align = self.k, align or self._natural_alignment
        if where is None:
            loaded = k.ir.load(self.ir, align=align, typ=llvm_type(self.dtype, width))
            return Value(k, loaded, self.dtype, width)
        if self.dtype.is_complex:
            mask = where if where.width == 1 else where.repeat(2)
            return self.cast(self.dtype.part).load(2 * width, align=align, where=mask).bitcast(self.dtype)
        zero = k.constant(0, self.dtype, width)
        if where.width > 1:
            arguments = [self.ir, llvm_index(align), self._mask(where, width), zero.ir]
            return zero.like(k.call(self._masked("load", zero), zero.ir.type, arguments))
        return k.choose(where, lambda: self.load(width, align=align), lambda: zero)

    def store(self, value: Operand, *, align: int = 0, where: Value | None = None) -> None:
        """Write a scalar or a vector, leaving alone the elements that `where` rules out."""
        k, align, value = self.k, align or self._natural_alignment, self._storable(value)
        if where is None:
            k.ir.store(value.ir, self.ir, align=align)
        elif where.width > 1 and self.dtype.is_complex:
            self.cast(self.dtype.part).store(value.parts, align=align, where=where.repeat(2))
        elif where.width > 1:
            arguments = [value.ir, self.ir, llvm_index(align), self._mask(where, value.width)]
            k.call(self._masked("store", value), ir.VoidType(), arguments)
        else:
            with k.when(where):
                self.store(value, align=align)

    def store_first(self, value: Value, count: Value, *, align: int = 0) -> None:
        """Write only the first `count` elements of a vector."""
        k, mask = self.k, self.k.constant(range(value.width), i32) < count.to(i32)
        if self.dtype.bits >= 32:
            return self.store(value, align=align, where=mask)
        # Where LLVM can see that a mask has one lane, it forgets to narrow that lane, and writes a whole word.
        return k.branch(count == 1, lambda: self.store(value[0]), lambda: self.store(value, align=align, where=mask))

    def atomic_add(self, value: Operand) -> Value:
        """Add to an integer and return what it held. Orders this work-item's other accesses both ways."""
        if not self.dtype.is_integer:
            raise KernelTypeError(f"atomic_add is for integers, and '{self.name}' holds {self.dtype}")
        return self.k.machine.atomic_add(self, self._storable(value))

    def prefetch(self, *, level: int = 1) -> None:
        """Start bringing this address into the cache at `level`. Never faults."""
        hints = [llvm_index(0), llvm_index(4 - level), llvm_index(1)]
        self.k.call(f"llvm.prefetch.{self.ir.type.intrinsic_name}", ir.VoidType(), [self.ir, *hints])

    def _storable(self, value: Operand) -> Value:
        if not self.writable:
            raise KernelTypeError(f"'{self.name}' is read-only: declare it with writable=True to store to it")
        if not isinstance(value, Value):
            return self.k.constant(value, self.dtype)
        if value.dtype is not self.dtype:
            raise KernelTypeError(
                f"'{self.name}' holds {self.dtype}, not {value.dtype}: convert with .to({self.dtype})"
            )
        return value

    def _mask(self, where: Value, width: int) -> ir.Value:
        if where.dtype is not boolean or where.width != width:
            raise KernelTypeError(f"{width} elements of '{self.name}' cannot be masked by a {where.type_name}")
        return where.ir

    def _masked(self, access: str, value: Value) -> str:
        vector = f"v{value.width}{llvm_type(value.dtype).intrinsic_name}"
        return f"llvm.masked.{access}.{vector}.{self.ir.type.intrinsic_name}"
