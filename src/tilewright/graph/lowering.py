"""Turning an expression into instructions."""

import operator
from collections.abc import Callable
from typing import Protocol, TypeGuard

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Value, conversions, functions, wrapping
from tilewright.builder.power import power
from tilewright.builder.values import add, multiply
from tilewright.graph.expression import Also, Apply, Constant, Expression, Gated, Input, Position, Product, Scalar

Leaf = Input | Position | Scalar

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": add,
    "subtract": lambda a, b: add(a, wrapping.negate(b)) if a.dtype.is_integer else a - b,
    "multiply": multiply,
    "negate": lambda x: wrapping.negate(x) if x.dtype.is_integer else -x,
    "abs": lambda x: wrapping.magnitude(x) if x.dtype.is_integer else abs(x),
    "divide": operator.truediv,
    "floor_divide": wrapping.floor_divide,
    "power": power,
    "fma": lambda a, b, c: a.k.fma(a, b, c),
    "maximum": lambda a, b: a.k.maximum(a, b),
    "minimum": lambda a, b: a.k.minimum(a, b),
    "select": lambda condition, a, b: a.k.select(condition, a, b),
    "shift_left": wrapping.shift_left,
    "shift_right": wrapping.shift_right,
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "and_", "or_", "xor", "invert")},
    **{name: getattr(functions, name) for name in ("sqrt", "floor", "exp", "log", "tanh", "erf", "erfc")},
    "fast_reciprocal": functions.fast_reciprocal,
    "fast_exp2": functions.fast_exp2,
    "fast_exp_minus_half": lambda x: functions.fast_exp(x, -0.5),
}
CONVERSIONS: dict[str, Callable[..., Value]] = {
    "convert": conversions.saturated,
    "round_at_random": conversions.rounded_at_random,
}


class Surroundings(Protocol):
    """Where an expression is evaluated: for one run of elements."""

    def read(self, leaf: Leaf) -> Value:
        """In whatever type it has. A scalar stands for the whole run."""

    def product(self, leaf: Product, dtype: DType, scales: list[Value]) -> Value:
        """Its sums, times the scales."""

    def write(self, name: str, value: Value) -> None: ...


def _is_bare(node: Expression) -> TypeGuard[Constant]:
    return isinstance(node, Constant) and node.dtype is None


def lower(k: Builder, expression: Expression, dtype: DType, width: int, around: Surroundings) -> Value:
    """Evaluate `expression` for `width` elements. Leaves that name no type get `dtype`."""

    def evaluate(root: Expression, known: dict[Expression, Value]) -> Value:
        for node in root.walk(past_gates=False):
            if node not in known and (node is root or not _is_bare(node)):
                known[node] = emit(node, known)
        return known[root]

    def constant(number: complex, dtype: DType) -> Value:
        return k.constant(number if dtype.is_float or dtype.is_complex else int(number.real), dtype)

    def emit(node: Expression, known: dict[Expression, Value]) -> Value:
        match node:
            case Product():
                return around.product(node, node.dtype or dtype, [known[each] for each in node.scales])
            case Input() | Scalar():
                return around.read(node).to(node.dtype or dtype)
            case Position():
                return around.read(node)
            case Constant(number, own):
                return constant(number, own or dtype)
            case Apply(operation, operands, DType() as target):
                return CONVERSIONS[operation](*(known[each] for each in operands), target)
            case Apply(operation, operands):
                beside = next((known[each].dtype for each in reversed(operands) if not _is_bare(each)), dtype)
                values = (constant(x.number, beside) if _is_bare(x) else known[x] for x in operands)
                return OPERATIONS[operation](*values)
            case Gated(scale, term):
                return k.choose(
                    known[scale] != 0,
                    lambda: multiply(known[scale], evaluate(term, dict(known))).splat(width),
                    lambda: k.constant(0, dtype, width),
                )
            case Also(name, stored, then):
                around.write(name, known[stored].splat(width))
                return known[then]
        raise AssertionError(f"no lowering for {node}")

    return evaluate(expression, {}).splat(width)
