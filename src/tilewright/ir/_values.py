"""The values and variables of a user's kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from math import gcd
from typing import NoReturn, TypeAlias

import numpy as np

from tilewright import builder
from tilewright.arrays.dtypes import DType, boolean, f32, i32
from tilewright.builder import KernelTypeError
from tilewright.builder.values import type_name, unify
from tilewright.ir import _arithmetic
from tilewright.ir._static import as_count, as_type
from tilewright.ir._trace import KernelTrace

Operand: TypeAlias = "Value | int | float"

_LARGEST_MULTIPLE = 128  # a power of two, so that it survives wrapping, and one that every integer type keeps


def _operator(symbol: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        trace, pair = self._scope.trace, (other, self) if reflected else (self, other)
        a, b = operands(trace, f"'{symbol}'", *pair)
        right = pair[1]
        if symbol in ("//", "%") and a.dtype.is_integer and isinstance(right, int) and 0 < right == right & -right:
            result = _arithmetic.divide_by_power_of_two(symbol, a, right)
        else:
            result = _arithmetic.apply(symbol, a, b)
        return Value(trace, result, _multiple_after(symbol, *pair) if result.dtype.is_integer else 1)

    return apply


def _multiple_after(symbol: str, left: Operand, right: Operand) -> int:
    a, b = multiple_of(left), multiple_of(right)
    if symbol == "<<":
        return a << right if isinstance(right, int) and 0 <= right < 64 else a
    return {"*": a * b, "&": max(a, b), **dict.fromkeys("+-|^%", gcd(a, b))}.get(symbol, 1)


class Value:
    """A scalar, or a vector of `width` elements, in each work-item's registers.

    Python numbers take the type of the value they meet, a scalar spreads over a vector, and a narrower integer
    widens to a wider one. Every other change of type is asked for with `to`.
    """

    __slots__ = ("_held", "_multiple", "_scope")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to ours

    def __init__(self, trace: KernelTrace, held: builder.Value, multiple: int = 1) -> None:
        self._scope, self._held = trace.scope, held
        self._multiple = gcd(multiple, _LARGEST_MULTIPLE)  # what an index is known to divide by sets an access's width

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", reflected=True)
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__: Callable[[Value, Operand], Value] = _operator("==")  # type: ignore[assignment]
    __ne__: Callable[[Value, Operand], Value] = _operator("!=")  # type: ignore[assignment]

    @property
    def dtype(self) -> DType:
        return self._held.dtype

    @property
    def width(self) -> int:
        return self._held.width

    def to(self, dtype: object) -> Value:
        """The nearest value of another type. Floats round to even; to an integer they truncate and saturate."""
        wanted = as_type(dtype)
        multiple = self._multiple if wanted.is_integer else 1
        return self._derive(lambda held: _arithmetic.convert(held, wanted), multiple)

    def bitcast(self, dtype: object) -> Value:
        """The same bits, read as elements of another type. Element 0 has the lowest."""
        wanted = as_type(dtype)
        if boolean in (self.dtype, wanted):
            raise KernelTypeError("a bool has no bits to cast: convert with .to(...)")
        return self._derive(lambda held: _arithmetic.reinterpret(held, wanted, on_cpu=not self._scope.trace.is_gpu))

    def __divmod__(self, divisor: Operand) -> tuple[Value, Value]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Operand) -> tuple[Value, Value]:
        return dividend // self, dividend % self

    def __neg__(self) -> Value:
        return self._derive(_arithmetic.negative, self._multiple)

    def __abs__(self) -> Value:
        return self._derive(_arithmetic.absolute, self._multiple)

    def __invert__(self) -> Value:
        if self.dtype.is_float:
            raise KernelTypeError(f"'~' is not defined on {self._held.type_name}")
        return self._derive(operator.invert)

    def __getitem__(self, index: int | slice) -> Value:
        if not isinstance(index, slice):
            position = as_count(index, f"an element's number in {self!r}", -self.width, self.width - 1) % self.width
            return self._derive(lambda held: held[position])
        return self._derive(lambda held: held[index])

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(self.width))

    def __bool__(self) -> bool:
        return bool(self._held)

    def __index__(self) -> int:
        return operator.index(self._held)

    def __float__(self) -> NoReturn:
        raise KernelTypeError(f"{self!r} is only known when the kernel runs, so Python's functions cannot take it")

    def __repr__(self) -> str:
        return repr(self._held)

    def _derive(self, function: Callable[[builder.Value], builder.Value], multiple: int = 1) -> Value:
        trace = self._scope.trace
        return Value(trace, function(operand(trace, self)), multiple)


class Variable:
    """A value that a branch or a loop changes. Read and set its `value`."""

    __slots__ = ("_initial", "_scope", "_slot")

    def __init__(self, trace: KernelTrace, initial: builder.Value) -> None:
        self._scope, self._initial, self._slot = trace.scope, initial, trace.k.variable(initial)

    @property
    def value(self) -> Value:
        self._scope.trace.admit(self._scope, self)
        return Value(self._scope.trace, self._slot.value)

    @value.setter
    def value(self, new: Operand) -> None:
        self._scope.trace.admit(self._scope, self)
        self._slot.value = operand(self._scope.trace, new, self._initial.dtype, self._initial.width)

    def __repr__(self) -> str:
        return f"<{self._initial.type_name} variable>"


def multiple_of(given: object) -> int:
    """A power of two that an integer is known to divide by."""
    if isinstance(given, Value):
        return given._multiple
    return gcd(int(given), _LARGEST_MULTIPLE) if isinstance(given, int | np.integer) else 1


def operand(trace: KernelTrace, given: object, dtype: DType | None = None, width: int = 1) -> builder.Value:
    """A value as it is. A number becomes a constant of the type given, or else a bool, an i32 or an f32."""
    if isinstance(given, Value):
        trace.admit(given._scope, given)
        return given._held
    number = given.item() if isinstance(given, np.generic) else given
    if not isinstance(number, int | float):
        mend = ": read its .value" if hasattr(type(given), "value") else ""
        raise KernelTypeError(f"{_described(given)} is neither a kernel's value nor a real number{mend}")
    default = boolean if isinstance(number, bool) else i32 if isinstance(number, int) else f32
    return _arithmetic.constant(trace.k, number, dtype or default, width)


def _described(given: object) -> str:
    return repr(given) if type(given).__module__.startswith("tilewright") else f"a {type(given).__name__}"


def operands(trace: KernelTrace, operation: str, *given: object) -> list[builder.Value]:
    """The operands of an operation, at one type and width."""
    values = [operand(trace, each) for each in given if isinstance(each, Value)]
    if values:
        dtype: DType | None = max((each.dtype for each in values), key=lambda each: each.bits)
    else:
        dtype = f32 if any(isinstance(each, float | np.floating) for each in given) else None
    return unify(operation, *(operand(trace, each, dtype) for each in given))


def scalar(trace: KernelTrace, given: object, what: str, *kinds: str) -> builder.Value:
    """An operand that must be a single bool or integer."""
    held = operand(trace, given)
    if held.width != 1 or held.dtype.kind not in kinds:
        wanted = "a bool, such as a comparison gives" if "bool" in kinds else "an integer"
        raise KernelTypeError(f"{what} must be {wanted}, not {type_name(held.dtype, held.width)}")
    return held
