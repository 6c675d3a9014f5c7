"""The operations on traced values: what types each takes and gives, and the expression that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import ELEMENT_TYPES, DType, as_dtype, bool8, f32, i64, u8, u64
from tilewright.arrays.view import View
from tilewright.fusion.promotion import (
    BOOL,
    COMPLEX,
    REAL,
    WHOLE,
    Typed,
    check_fits,
    common,
    kind_of,
    of_number,
    working,
)
from tilewright.fusion.trace import NO_BUFFER, Stored, Trace, TraceError
from tilewright.fusion.traced import OPERATIONS, Traced, TracedQuantized, multiplied
from tilewright.graph.activations import ACTIVATIONS
from tilewright.graph.expression import Apply, Constant, Expression, Position, Scalar, apply, convert
from tilewright.planning.request import broadcast_shape

_LARGEST_UNROLLED_POWER = 64


def _traced(name: str, operands: tuple[object, ...]) -> list[Traced]:
    """With numbers as constants."""
    traces = [each.trace for each in operands if isinstance(each, Traced)]
    for each in operands:
        if isinstance(each, TracedQuantized):
            raise TraceError("a quantised array can only be a factor of '@': dequantize it outside the function")
        if not isinstance(each, Traced | int | float | complex | np.number | np.bool):
            mend = "pass arrays to the fused function as arguments" if traces else "call it inside a fused function"
            raise TraceError(f"{name} takes traced values and numbers, not a {type(each).__name__}: {mend}")
    if not traces:
        raise TraceError(f"{name} needs a traced value among its operands: for plain numbers, use Python's own")
    traces[0].count_operation(*traces[1:])
    return [each if isinstance(each, Traced) else _constant(traces[0], each) for each in operands]


def _constant(trace: Trace, number: Any) -> Traced:
    number = number.item() if isinstance(number, np.generic) else number
    typed = of_number(number)
    return Traced(trace, Constant(number, working(typed.dtype)), (), typed)


def _as(value: Traced, dtype: DType) -> Expression:
    expression, is_whole = value.expression, kind_of(dtype) == WHOLE
    if isinstance(expression, Scalar) and is_whole and dtype is not i64:
        value.trace.narrowed.add((value.trace.scalars[expression.name], dtype))
    if not (isinstance(expression, Constant) and value.typed.is_weak):
        return value.computed_as(dtype)
    if is_whole:
        check_fits(expression.number.real, dtype)
    return Constant(expression.number, working(dtype))


def _shape(values: list[Traced]) -> tuple[int, ...]:
    def joined(shape: tuple[int, ...], value: Traced) -> tuple[int, ...]:
        if (both := broadcast_shape(shape, value.shape)) is None:
            raise ValueError(f"the shapes {shape} and {value.shape} do not broadcast together")
        return both

    return reduce(joined, values, ())


def _define(
    names: str,
    count: int,
    build: str | Callable[..., Expression],
    kinds: tuple[int, int],
    *,
    as_floats: bool = False,
    compares: bool = False,
) -> None:
    """An operation on `count` operands of one type, from the first of `kinds` to the last."""
    name = names.split()[0]

    def traced(*operands: object, **options: object) -> Traced:
        if len(operands) != count or any(each is not None and each is not False for each in options.values()):
            raise TraceError(f"{name} takes {count} operand{'s' * (count > 1)} here, and no options")
        values = _traced(name, operands)
        typed = common([each.typed for each in values], REAL if as_floats else BOOL)
        if not kinds[0] <= kind_of(typed.dtype) <= kinds[1]:
            raise TraceError(f"{name} is not defined on {typed.dtype.long_name}: convert with astype")
        expressions = [_as(each, typed.dtype) for each in values]
        expression = apply(build, *expressions) if isinstance(build, str) else build(*expressions)
        return Traced(values[0].trace, expression, _shape(values), typed._replace(dtype=bool8) if compares else typed)

    OPERATIONS.update(dict.fromkeys(names.split(), traced))


def _extreme(operation: str, a: Expression, b: Expression) -> Expression:
    """NaN in either operand comes out."""
    return apply("select", apply("ne", b, b), b, apply(operation, a, b))


def _general_power(x: Expression, y: Expression) -> Expression:
    """Through exp and log, with the signs and the special cases of C's pow."""
    size = apply("abs", x)
    is_one = apply("or_", apply("eq", y, 0), apply("eq", size, 1))
    magnitude = apply("select", is_one, 1.0, apply("exp", y * apply("log", size)))
    is_whole, is_even = (apply("eq", apply("floor", each), each) for each in (y, y * 0.5))
    negative = apply("select", is_whole, apply("select", is_even, magnitude, -magnitude), math.nan)
    is_negative = apply("and_", apply("lt", x, 0), apply("or_", is_whole, apply("lt", size, math.inf)))
    return apply("select", is_negative, negative, magnitude)


_ARITHMETIC, _ORDERED, _BITS, _INTEGERS = (WHOLE, COMPLEX), (WHOLE, REAL), (BOOL, WHOLE), (WHOLE, WHOLE)

_define("add", 2, "add", _ARITHMETIC)
_define("subtract sub", 2, "subtract", _ARITHMETIC)
_define("multiply mul", 2, "multiply", _ARITHMETIC)
_define("negative neg", 1, "negate", _ARITHMETIC)
_define("positive", 1, lambda x: x, _ARITHMETIC)
_define("square", 1, lambda x: x * x, _ARITHMETIC)
_define("abs absolute", 1, "abs", _ORDERED)
_define("minimum", 2, partial(_extreme, "minimum"), _ORDERED)
_define("maximum", 2, partial(_extreme, "maximum"), _ORDERED)
_define("relu", 1, ACTIVATIONS["relu"], _ORDERED)
_define("floor_divide", 2, "floor_divide", _INTEGERS)
_define(
    "remainder mod",
    2,
    lambda a, b: apply("select", apply("eq", b, 0), b, a + -(apply("floor_divide", a, b) * b)),
    _INTEGERS,
)
_define("left_shift", 2, "shift_left", _INTEGERS)
_define("right_shift", 2, "shift_right", _INTEGERS)
_define("bitwise_and", 2, "and_", _BITS)
_define("bitwise_or", 2, "or_", _BITS)
_define("bitwise_xor", 2, "xor", _BITS)
_define("invert", 1, "invert", _BITS)
_define("equal", 2, "eq", (BOOL, COMPLEX), compares=True)
_define("not_equal", 2, "ne", (BOOL, COMPLEX), compares=True)
_define("isnan", 1, lambda x: apply("ne", x, x), (BOOL, COMPLEX), compares=True)
for _name, _test in {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}.items():
    _define(_name, 2, _test, (BOOL, REAL), compares=True)

_on_floats = partial(_define, kinds=(REAL, REAL), as_floats=True)
_on_floats("divide true_divide div", 2, "divide")
_on_floats("float_power", 2, _general_power)
for _name in ("sqrt", "floor", "exp", "log", "tanh", "erf"):
    _on_floats(_name, 1, _name)
for _name in ("gelu", "gelu_tanh", "silu", "sigmoid"):
    _on_floats(_name, 1, ACTIVATIONS[_name])


def power(x: Any, y: Any) -> Traced:
    """x to the power y. Small whole powers that are written out are plain products, and keep an integer's type."""
    if isinstance(x, Traced) and type(y) in (int, float) and y in (0.5, -0.5):
        return OPERATIONS["sqrt"](x) if y > 0 else 1 / OPERATIONS["sqrt"](x)
    if not (isinstance(x, Traced) and type(y) is int and 0 < abs(y) <= _LARGEST_UNROLLED_POWER):
        return OPERATIONS["float_power"](x, y)
    if y < 0:
        return 1 / power(x * 1.0, -y)
    return x if y == 1 else OPERATIONS["square"](power(x, y // 2)) if y % 2 == 0 else x * power(x, y - 1)


def _truth(value: Traced) -> Expression:
    return value.expression if value.typed.dtype is bool8 else apply("ne", value.expression, 0)


def where(condition: Any, a: Any, b: Any) -> Traced:
    """`a` where the condition holds, and `b` elsewhere. Both are computed."""
    test, *choices = values = _traced("where", (condition, a, b))
    typed = common([each.typed for each in choices])
    expression = apply("select", _truth(test), *(_as(each, typed.dtype) for each in choices))
    return Traced(test.trace, expression, _shape(values), typed)


def clip(x: Any, min: Any = None, max: Any = None) -> Traced:
    """x held between two bounds, of which either may be left out."""
    x = x if min is None else OPERATIONS["maximum"](x, min)
    return OPERATIONS["positive"](x) if max is None else OPERATIONS["minimum"](x, max)


def astype(x: Any, dtype: Any, *, seed: Any = None) -> Traced:
    """x rounded to another type: with a `seed`, to a narrow float at random."""
    (value,), target = _traced("astype", (x,)), as_dtype(dtype, "dtype", ELEMENT_TYPES)
    if value.typed.dtype.is_complex and not target.is_complex:
        raise TraceError(f"astype would drop the imaginary parts: {target.long_name} cannot hold them")
    if seed is not None:
        rounded = _rounded_at_random(value, target, seed)
    elif target is bool8:
        rounded = _truth(value)
    else:
        rounded = convert(value.expression, target)
    return Traced(value.trace, convert(rounded, working(target)), value.shape, Typed(target))


def _rounded_at_random(value: Traced, target: DType, seed: Any) -> Expression:
    """The noise is a hash of the seed and the element's place in the value, so no kernel's shape changes it."""
    _, key = _traced("astype", (value, seed % 2**63 if type(seed) is int else seed))
    if not (target.is_narrow and kind_of(value.typed.dtype) == REAL):
        raise TraceError("a seed is for rounding floats to a float type of 16 bits or fewer")
    if kind_of(key.typed.dtype) != WHOLE or math.prod(key.shape) != 1 or key.ndim > value.ndim:
        raise TraceError(f"seed must be an integer, or an array that holds one, not {key!r}")
    places = Stored(NO_BUFFER, View.contiguous(u8, value.shape, value.trace.device))
    position = convert(Position(value.trace.name_of(places)), u64)
    noise = _mixed(_mixed(convert(_as(key, i64), u64)) + position * Constant(0x9E3779B97F4A7C15, u64))
    return Apply("round_at_random", (value.expression, noise), target)


def _mixed(word: Expression) -> Expression:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = apply("xor", word, apply("shift_right", word, shift)) * Constant(factor, u64)
    return apply("xor", word, apply("shift_right", word, 31))


def _matmul(a: Any, b: Any) -> Traced:
    for factor in (a, b):
        if not isinstance(factor, Traced | TracedQuantized):
            raise TraceError(f"'@' takes traced arrays, not a {type(factor).__name__}: pass it as an argument")
    return multiplied(a, b)


OPERATIONS.update(power=power, pow=power, where=where, clip=clip, clamp=clip, matmul=_matmul)
OPERATIONS.update(astype=astype, to=astype, float=partial(astype, dtype=f32))
