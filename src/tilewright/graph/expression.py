"""Element-wise expressions of products, of tensors and of scalars.

A leaf is evaluated in its `dtype`, or if it has none in the type of the epilogue that it stands in.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import TYPE_CHECKING

from tilewright.arrays.dtypes import DType


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """Parts may be shared many times over, so an expression is known by a digest and never unfolded into a tree."""

    if TYPE_CHECKING:
        _key = ""
        parts = tuple["Expression", ...]()  # the expressions among its fields

    def __post_init__(self) -> None:
        values = [getattr(self, each.name) for each in fields(self)]
        flat = (each for value in values for each in (value if isinstance(value, tuple) else (value,)))
        parts, text = tuple(each for each in flat if isinstance(each, Expression)), f"{type(self).__name__}{values}"
        vars(self).update(parts=parts, _key=blake2b(text.encode(), digest_size=16).hexdigest() if parts else text)

    def __repr__(self) -> str:
        return self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._key == other._key

    def __add__(self, other: Expression | float) -> Expression:
        return apply("add", self, other)

    def __mul__(self, other: Expression | float) -> Expression:
        return apply("multiply", self, other)

    def __neg__(self) -> Expression:
        return apply("negate", self)

    def walk(self, *, past_gates: bool = True) -> list[Expression]:
        """All that it is made of, each once and after its own parts; and then itself."""
        ordered: dict[Expression, None] = {}
        pending = [self]
        while pending:
            node = pending[-1]
            parts = (node.scale,) if isinstance(node, Gated) and not past_gates else node.parts
            if missing := [part for part in parts if part not in ordered]:
                pending += reversed(missing)
            else:
                ordered[pending.pop()] = None
        return list(ordered)


@dataclass(frozen=True, eq=False, repr=False)
class Product(Expression):
    """An element of a @ b. Number 1 is the second of a dual product."""

    number: int = 0
    dtype: DType | None = None
    scales: tuple[Input, ...] = ()  # those of its factors that are the same all along K, and so multiply the sum


@dataclass(frozen=True, eq=False, repr=False)
class Input(Expression):
    """The matching element of a tensor that has been broadcast to the result."""

    name: str
    dtype: DType | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Position(Expression):
    """How many bytes from the start of a tensor its matching element lies, as an i64. The tensor is not read."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Expression):
    """A number that comes with each launch, so that a new value needs no new kernel."""

    name: str
    in_memory: bool = False  # the kernel reads it from the tensor of this name
    dtype: DType | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expression):
    """Without a `dtype`, it takes that of the operands beside it."""

    number: complex
    dtype: DType | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expression):
    operation: str  # a key of lowering.OPERATIONS
    operands: tuple[Expression, ...]
    dtype: DType | None = None  # for the operations that convert


@dataclass(frozen=True, eq=False, repr=False)
class Gated(Expression):
    """scale * term, by the rule of BLAS: where the scale is zero the term is not read, and NaN in it is lost."""

    scale: Scalar
    term: Expression


@dataclass(frozen=True, eq=False, repr=False)
class Also(Expression):
    """A further result: `stored` goes to the matching element of a tensor, and the value is `then`."""

    name: str
    stored: Expression
    then: Expression


def apply(operation: str, *operands: Expression | float) -> Expression:
    return Apply(operation, tuple(each if isinstance(each, Expression) else Constant(each) for each in operands))


def convert(operand: Expression, dtype: DType) -> Expression:
    return Apply("convert", (operand,), dtype)


def substitute(expression: Expression, leaves: dict[Expression, Expression]) -> Expression:
    """Of an expression that is made of leaves and `Apply` alone."""
    new = dict(leaves)
    for node in expression.walk():
        if isinstance(node, Apply):
            new[node] = Apply(node.operation, tuple(new.get(part, part) for part in node.operands), node.dtype)
    return new.get(expression, expression)
