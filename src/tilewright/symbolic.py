"""Sizes that record what is done with them, so that a computation can be replayed for other sizes.

A `Size` acts as its number, and its arithmetic is written down as a line of Python. Wherever the computation learns
something of it, a guard is written down: the outcome of a comparison, or the very number if it is hashed, printed or
used in a `range`. A replay gives up at a guard that fails. So any pure code is replayed correctly, and code that asks
little of its sizes is replayed for many. torch.compile treats dynamic shapes in the same way.
Mark a helper `@opaque` if it must do one of those three, or it ties each recording to one size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod, wraps
from typing import Any, TypeAlias, TypeVar, cast

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# From other sizes to a list of the outputs; or to a tuple of the guard that failed, and what it found.
Replay: TypeAlias = Callable[..., list[Any] | tuple[int, Any]]

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ARITHMETIC |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Recording:
    """Compute on its `inputs`, and `finish` with the outputs. A formula has a `{}` for each of its operands."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self._sizes: dict[str, Size] = {}  # by their formulas, so that each is computed once
        self._unwritten: dict[str, tuple[str, Sequence[Any]]] = {}  # until a guard or an output needs them
        self._lines: dict[str, None] = {}  # each once, and with a `{}` for its own number
        self._constants: dict[str, Any] = {}
        self.inputs = [self.size(f"sizes[{place}]", (), value) for place, value in enumerate(inputs)]

    def size(self, formula: str, operands: Sequence[Any], value: Any) -> Any:
        if (formula := formula.format(*map(self._spelt, operands))) not in self._sizes:
            self._unwritten[name := f"v{len(self._sizes)}"] = formula, operands
            self._sizes[formula] = Size(self, name, value)
        return self._sizes[formula]

    def guard(self, failure: str, operands: Sequence[Any], found: str = "None") -> None:
        self._write(operands)
        self._lines[f"if {failure.format(*map(self._spelt, operands))}: return {{}}, {found}"] = None

    def finish(self, outputs: Sequence[Any]) -> Replay:
        self._write(outputs)
        lines = [line.format(number) for number, line in enumerate(self._lines)]
        source = "\n ".join(("def replay(*sizes):", *lines, f"return [{', '.join(map(self._spelt, outputs))}]"))
        for size in self._sizes.values():  # a cache may have kept some
            size.recording = None
        exec(source, self._constants)
        return cast(Replay, self._constants.pop("replay"))

    def _write(self, needed: Sequence[Any]) -> None:
        for size in _sizes_in(needed):
            if size.recording is self and (unwritten := self._unwritten.pop(size.name, None)):
                self._write(unwritten[1])
                self._lines[f"{size.name} = {unwritten[0]}"] = None

    def _spelt(self, given: Any) -> str:
        if type(given) is Size and given.recording is self:
            return given.name
        if isinstance(given, tuple) and _sizes_in(given):
            items = f"{', '.join(map(self._spelt, given))},"
            return f"({items})" if type(given) is tuple else f"{self._spelt(type(given))}({items})"
        if type(given := concrete(given)) is int:
            return f"({given})"
        self._constants[name := f"c{id(given)}"] = given
        return name


class Size:
    """No subclass of int, whose value C would read without a guard. Once its `recording` is None it is a constant."""

    __slots__ = ("name", "recording", "value")

    def __init__(self, recording: Recording | None, name: str, value: Any) -> None:
        self.recording, self.name, self.value = recording, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(concrete(self), name)

    def __iter__(self) -> Iterator[Any]:
        """Over what an opaque function has returned, which must always have as many items."""
        return (opaque(operator.getitem)(self, place) for place in range(len(self.value)))

    def __bool__(self) -> bool:
        return _tested("{}", (self,), bool(self.value))

    def __neg__(self) -> Any:
        return _computed("-{}", (self,), -self.value)

    def _binary(self, name: str, order: int, other: Any) -> Any:
        operands, function = (self, other)[::order], getattr(operator, f"__{name}__")
        if not isinstance(other, int | float):
            return function(*map(concrete, operands))
        if type(other) is int and other == _NEUTRAL.get(name) and (order == 1 or name in ("add", "mul")):
            return self
        note, symbol = (_tested, _COMPARISONS[name]) if name in _COMPARISONS else (_computed, _ARITHMETIC[name])
        return note(f"{{}} {symbol} {{}}", operands, function(*_values(operands)))

    def _on_value(self, function: Callable[..., Any], *others: Any) -> Any:
        return function(concrete(self), *others)


def _sizes_in(given: Sequence[Any]) -> list[Size]:
    sizes = []
    for each in given:
        if type(each) is Size:
            sizes.append(each)
        elif isinstance(each, tuple):
            sizes += _sizes_in(each)
    return sizes


def _values(given: Any) -> Any:
    if type(given) is Size:
        return given.value
    return tuple.__new__(type(given), map(_values, given)) if isinstance(given, tuple) else given


def _recording_of(operands: Sequence[Any]) -> Recording | None:
    return next((size.recording for size in _sizes_in(operands) if size.recording), None)


def _computed(formula: str, operands: Sequence[Any], value: Any) -> Any:
    return recording.size(formula, operands, value) if (recording := _recording_of(operands)) else value


def _tested(formula: str, operands: Sequence[Any], outcome: bool) -> bool:
    if recording := _recording_of(operands):
        recording.guard(f"not {formula}" if outcome else formula, operands)
    return outcome


def concrete(given: _Value) -> _Value:
    """The plain value of a size. A replay is then held to it."""
    size: Any = given
    if type(size) is not Size:
        return given
    if size.recording:
        size.recording.guard("{} != {}", (size, size.value), size.name)
        size.recording = None
    return cast(_Value, size.value)


def opaque(function: _Function) -> _Function:
    """A replay calls it again, so what it asks of sizes costs no guards. They must be its arguments, or in tuples."""

    @wraps(function)
    def recorded(*arguments: Any) -> Any:
        if not _sizes_in(arguments):
            return function(*arguments)
        return _computed("{}(" + "{}, " * len(arguments) + ")", (function, *arguments), function(*_values(arguments)))

    return cast(_Function, recorded)


def _give_operators() -> None:
    methods: dict[str, Any] = {name: partialmethod(Size._binary, name, 1) for name in (*_ARITHMETIC, *_COMPARISONS)}
    methods |= {f"r{name}": partialmethod(Size._binary, name, -1) for name in _ARITHMETIC}
    methods |= {each.__name__: opaque(each) for each in (abs, round, math.ceil, math.floor)}
    methods |= {x.__name__: partialmethod(Size._on_value, x) for x in (operator.index, int, float, hash, repr, format)}
    methods |= {"divmod": lambda x, y: (x // y, x % y), "rdivmod": lambda y, x: (x // y, x % y)}
    for name, method in methods.items():
        setattr(Size, f"__{name}__", method)
    Size.bit_length = opaque(int.bit_length)  # type: ignore[attr-defined]


_give_operators()
gcd = opaque(math.gcd)
