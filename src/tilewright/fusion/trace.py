"""The record that tracing leaves: arrays in memory, the products of them, and the values that must be stored."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import Device, View
from tilewright.formats.format import Format
from tilewright.graph.expression import Expression, Input
from tilewright.planning.request import Number, Request, Scaling

MAX_OPERATIONS = 2000
NO_BUFFER = -1  # of an array that only counts positions


class TraceError(TypeError):
    """A fused function did something that tracing cannot follow."""


@dataclass(frozen=True)
class Stored:
    """An array that starts `offset` bytes into a buffer. A call's arguments are the first buffers."""

    buffer: int
    view: View
    offset: int = 0


class Factor(NamedTuple):
    data: Stored  # if it is packed, with the shape of its values
    parts: tuple[tuple[str, Stored], ...] = ()  # a quantised one's other arrays, by the names that `Scaling` has
    format: Format | None = None

    @property
    def scaling(self) -> Scaling | None:
        return Scaling(format=self.format, **{name: x.view for name, x in self.parts}) if self.format else None

    def by_slot(self, slot: str) -> dict[str, Stored]:
        return {slot: self.data} | {f"{slot}.{name}": part for name, part in self.parts}

    @property
    def transposed(self) -> Factor:
        """For a quantised matrix."""

        def turned(array: Stored) -> Stored:
            return replace(array, view=array.view.transposed)

        parts = tuple((name, turned(part)) for name, part in self.parts)
        return Factor(turned(self.data), parts, self.format and self.format.transposed)


@dataclass(frozen=True)
class Contraction:
    a: Factor
    b: Factor

    @cached_property
    def request(self) -> Request:
        a, b = self.a, self.b
        return Request(a.data.view, b.data.view, None, None, None, Number.ONE, None, None, None, (a.scaling, b.scaling))

    @property
    def arrays(self) -> dict[str, Stored]:
        """By their slots in the request."""
        return self.a.by_slot("a") | self.b.by_slot("b")


@dataclass(frozen=True)
class Goal:
    """A value that some kernel must store: a result, a factor of a product, or the source of a view."""

    expression: Expression
    target: Stored

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the arrays and the products that it reads."""
        return tuple(dict.fromkeys(node.name for node in self.expression.walk() if isinstance(node, Input)))


class Trace:
    """Expressions name its arrays and its products as `Input`s, and its numbers as `Scalar`s."""

    def __init__(self, device: Device, names: list[str]) -> None:
        self.device, self.names, self.arguments = device, names, len(names)  # a name for each buffer
        self.arrays: dict[str, Stored] = {}
        self.products: dict[str, Contraction] = {}
        self.scales: dict[str, tuple[Input, ...]] = {}  # that multiply each product's sums
        self.scalars: dict[str, int] = {}  # their buffers
        self.narrowed: set[tuple[int, DType]] = set()  # the buffers of ints, and the types that they must fit
        self.exponents: set[int] = set()  # the buffers of ints that integers are raised to
        self.goals: list[Goal] = []  # each after those that it needs
        self.is_open, self._operations = True, 0

    def count_operation(self, *others: Trace) -> None:
        """`others` are the traces of its other operands, whose names would mean other arrays in this one."""
        self._operations += 1
        if not all(each.is_open for each in (self, *others)):
            raise TraceError("a traced value has outlived the call that made it: return it, do not keep it")
        if any(each is not self for each in others):
            raise TraceError("a traced value belongs to another fused function: pass it to this one as an argument")
        if self._operations > MAX_OPERATIONS:
            raise TraceError(f"a fused function has at most {MAX_OPERATIONS} operations: cut it into several")

    def name_of(self, array: Stored) -> str:
        name = next((name for name, each in self.arrays.items() if each == array), f"x{len(self.arrays)}")
        self.arrays[name] = array
        return name

    def name_scalar(self, buffer: int) -> str:
        self.scalars[name := f"s{buffer}"] = buffer
        return name

    def name_product(self, product: Contraction) -> str:
        name = next((name for name, each in self.products.items() if each == product), f"p{len(self.products)}")
        self.products[name] = product
        return name

    def new_buffer(self, dtype: DType, shape: tuple[int, ...]) -> Stored:
        self.names.append(f"temporary {len(self.names) - self.arguments + 1}")
        return Stored(len(self.names) - 1, View.contiguous(dtype, shape, self.device))

    def store(
        self, expression: Expression, dtype: DType, shape: tuple[int, ...], besides: Container[int] = ()
    ) -> Stored:
        """Where a value will be, unless that is one of the buffers `besides`."""
        wanted = View.contiguous(dtype, shape, self.device)
        for goal in self.goals:
            if (goal.expression, goal.target.view) == (expression, wanted) and goal.target.buffer not in besides:
                return goal.target
        self.goals.append(Goal(expression, self.new_buffer(dtype, shape)))
        return self.goals[-1].target


def moved(array: Stored, shape: tuple[int, ...], strides: tuple[int, ...], elements: int) -> Stored:
    """Another view of the same buffer, which starts so many elements further on."""
    shift = elements * array.view.dtype.size
    alignment = min(array.view.alignment, shift & -shift or array.view.alignment)
    view = replace(array.view, shape=shape, strides=strides, alignment=alignment)
    return Stored(array.buffer, view, array.offset + shift)
