"""The arrays of a user's kernel: its arguments, and what its workgroups share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, TypeAlias

from tilewright import builder
from tilewright.arrays.dtypes import DType, bool8, boolean, i32, i64
from tilewright.builder import KernelTypeError
from tilewright.builder.strided import Index, Strided
from tilewright.ir._source import location
from tilewright.ir._static import MAX_WIDTH, as_count, as_type, in_memory
from tilewright.ir._trace import KernelTrace
from tilewright.ir._values import Operand, Value, multiple_of, operand, scalar

Indices: TypeAlias = "Value | int | tuple[Value | int, ...]"


class Array:
    """Memory that a kernel indexes, with an integer for each axis."""

    _readable: ClassVar[bool] = True
    _writable: ClassVar[bool] = True

    def __init__(self, trace: KernelTrace, memory: Strided) -> None:
        self._scope, self._memory = trace.scope, memory

    @property
    def dtype(self) -> DType:
        stored = self._memory.origin.dtype
        return boolean if stored is bool8 else stored

    @property
    def ndim(self) -> int:
        return len(self._memory.shape)

    @property
    def shape(self) -> tuple[Value | int, ...]:
        """i32 values, or Python's ints for the fixed sizes of a shared array."""
        return tuple(size if isinstance(size, int) else self._size(size) for size in self._memory.shape)

    @property
    def checked(self) -> Self:
        """The same array, where an element outside the shape reads as zero, and a store to one does nothing."""
        return self._viewed(replace(self._memory, is_checked=True))

    @property
    def mT(self) -> Self:  # noqa: N802
        """The same array with its last two axes swapped."""
        if self.ndim < 2:
            raise KernelTypeError(f"{self!r} has no two axes to swap")
        return self._viewed(self._memory.transposed)

    def load(self, index: Indices, width: int = 1) -> Value:
        """A vector of `width` neighbours along the last axis."""
        width = as_count(width, "width", 1, MAX_WIDTH)
        loaded = self._memory.load(self._reach("reads", index, [width]), width)
        return Value(self._scope.trace, loaded.to(self.dtype))

    def __getitem__(self, index: Indices) -> Value:
        return self.load(index)

    def __setitem__(self, index: Indices, value: Operand) -> None:
        """A vector goes to neighbours along the last axis."""
        held = operand(self._scope.trace, value, self.dtype)
        place = self._reach("writes", index, [held.width])
        if held.dtype is not self.dtype:
            raise KernelTypeError(
                f"{self!r} cannot take a value of {held.type_name}: convert it with .to({self.dtype})"
            )
        self._memory.store(place, held.to(in_memory(self.dtype)))

    def __iter__(self) -> NoReturn:
        raise KernelTypeError(f"Python cannot loop over {self!r}: index it in a k.range loop")

    def __repr__(self) -> str:
        return f"<{self.ndim}-d {self.dtype} array '{self._memory.origin.name}'>"

    def _size(self, size: builder.Value) -> Value:
        self._scope.trace.admit(self._scope, self)
        value = Value(self._scope.trace, size)
        value._scope = self._scope  # it lives as long as the array does, wherever it is asked for
        return value

    def _viewed(self, memory: Strided) -> Self:
        view = object.__new__(type(self))
        view._scope, view._memory = self._scope, memory
        return view

    def _reach(self, verb: Literal["reads", "writes"], index: Indices, extent: Sequence[int]) -> list[Index]:
        """Vet an access to a block whose sides along the last axes are `extent`, and find where it starts."""
        trace, name = self._scope.trace, self._memory.origin.name
        trace.admit(self._scope, self)
        if not (self._readable if verb == "reads" else self._writable):
            role = "write-only" if verb == "reads" else "read-only"
            raise KernelTypeError(f"'{name}' is {role}, but the kernel {verb} it: declare it as ir.InOut")
        given = index if isinstance(index, tuple) else (index,)
        if len(given) != self.ndim:
            raise KernelTypeError(f"{self!r} takes an index for each axis, and was given {len(given)}")
        place = [self._index(each) for each in given]
        if trace.k.machine.has_checks and not self._memory.is_checked:
            amount = "" if set(extent) == {1} else f"{' x '.join(map(str, extent))} elements of "
            start, shape = _listed([each.value for each in place]), _listed(self._memory.shape)
            complaint = [f"{verb} {amount}'{name}' at ", *start, ", outside its shape ", *shape, f" ({location()})"]
            trace.k.machine.expect(self._memory.contains(place, extent), complaint)
        return place

    def _index(self, given: object) -> Index:
        name = self._memory.origin.name
        if isinstance(given, slice):
            raise KernelTypeError(f"'{name}' cannot be sliced: {name}.load(index, width) reads neighbours")
        if isinstance(given, int) and given < 0 and not self._memory.is_checked:
            raise KernelTypeError(f"an index does not count from the end of '{name}': add {given} to its shape")
        held = scalar(self._scope.trace, given, f"an index of '{name}'", "int", "uint")
        return Index(held.to(i32 if held.dtype is i32 or held.dtype.bits < 32 else i64), multiple_of(given))


def _listed(numbers: Sequence[builder.Value | int]) -> list[str | builder.Value]:
    parts = [part for each in numbers for part in (", ", str(each) if isinstance(each, int) else each)]
    return ["[", *parts[1:], "]"]


class ArrayArgument(Array):
    """An array that the launch supplies. `In[f16]` takes only that type, and plain `In` any."""

    def __class_getitem__(cls, dtype: object) -> Any:
        return Annotated[cls, as_type(dtype)]


class In(ArrayArgument):
    """A read-only array argument."""

    _writable = False


class Out(ArrayArgument):
    """A write-only array argument."""

    _readable = False


class InOut(ArrayArgument):
    """An array argument that is both read and written."""
