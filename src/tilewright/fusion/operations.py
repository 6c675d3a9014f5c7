"""The operations on traced values: what types each takes and gives, and the expression that it stands for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import ELEMENT_TYPES, DType, as_dtype, bool8, f32, f64, i64, u8, u64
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
    numpys_common,
    of_number,
    working,
)
from tilewright.fusion.proxy import OPERATIONS
from tilewright.fusion.trace import NO_BUFFER, Stored, Trace, TraceError
from tilewright.fusion.traced import Traced, TracedQuantized, check_current, multiplied
from tilewright.graph.activations import ACTIVATIONS
from tilewright.graph.expression import Apply, Constant, Expression, Position, Scalar, apply, convert
from tilewright.planning.request import broadcast_shape

_LARGEST_UNROLLED_POWER = {REAL: 8, COMPLEX: 64}  # a real one stays within 4 ulps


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
    check_current(*operands)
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


def _is_unchecked(value: Traced) -> bool:
    """Whether it is an int that was computed from Python's, so that nobody has seen whether it fits a narrower type."""
    return value.typed == Typed(i64, is_weak=True) and not isinstance(value.expression, Constant | Scalar)


def _shape(values: list[Traced]) -> tuple[int, ...]:
    shape: tuple[int, ...] = ()
    for value in values:
        if (both := broadcast_shape(shape, value.shape)) is None:
            raise ValueError(f"the shapes {shape} and {value.shape} do not broadcast together")
        shape = both
    return shape


def _operands(name: str, count: int, operands: tuple[object, ...], options: dict[str, object]) -> list[Traced]:
    if len(operands) != count or any(each is not None and each is not False for each in options.values()):
        raise TraceError(f"{name} takes {count} operand{'s' * (count > 1)} here, and no options")
    return _traced(name, operands)


def _check_kind(name: str, dtype: DType, kinds: tuple[int, int]) -> None:
    if not kinds[0] <= kind_of(dtype) <= kinds[1]:
        raise TraceError(f"{name} is not defined on {dtype.long_name}: convert with astype")


def _define(
    names: str, count: int, build: str | Callable[..., Expression], kinds: tuple[int, int], *, as_floats: bool = False
) -> None:
    """An operation on `count` operands of one type, from the first of `kinds` to the last."""
    name = names.split()[0]

    def traced(*operands: object, **options: object) -> Traced:
        values = _operands(name, count, operands, options)
        typed = common([each.typed for each in values], REAL if as_floats else BOOL)
        _check_kind(name, typed.dtype, kinds)
        widens = typed.dtype.is_integer and typed.dtype.bits < 64 and any(map(_is_unchecked, values))
        expressions = [_as(each, i64 if widens else typed.dtype) for each in values]
        expression = apply(build, *expressions) if isinstance(build, str) else build(*expressions)
        expression = convert(expression, typed.dtype) if widens else expression
        return Traced(values[0].trace, expression, _shape(values), typed)

    OPERATIONS.update(dict.fromkeys(names.split(), traced))


def _compare(name: str, test: str, *operands: object, **options: object) -> Traced:
    """In NumPy's type, since a comparison turns the least rounding into another answer."""
    values = _operands(name, 2, operands, options)
    types = [each.typed for each in values]
    if all(each.dtype.is_integer for each in types):
        types = [Typed(i64) if _is_unchecked(each) else each.typed for each in values]
    dtype = common(types).dtype
    _check_kind(name, dtype, (BOOL, COMPLEX if test in ("eq", "ne") else REAL))
    if any(kind_of(each.dtype) < REAL and not each.is_weak for each in types) and kind_of(dtype) >= REAL:
        dtype = numpys_common(types)
    expression = apply(test, *(_as_stored(each, dtype) for each in values))
    if dtype is f64 and all(each.dtype.is_integer for each in types):  # u64 and a signed type, which f64 would round
        is_negative = apply("or_", *(apply("lt", each.expression, 0) for each in values))
        expression = apply("select", is_negative, expression, apply(test, *(x.computed_as(u64) for x in values)))
    return Traced(values[0].trace, expression, _shape(values), Typed(bool8, all(x.typed.is_weak for x in values)))


def _as_stored(value: Traced, dtype: DType) -> Expression:
    """In the working type of `dtype`, after rounding to its own type of 16 bits. Narrower ones would saturate."""
    own = dtype if value.typed.is_weak else value.typed.dtype
    if own.is_narrow and own.bits == 16:
        exact = _as(value, f64) if value.typed.is_weak else value.expression
        return convert(convert(exact, own), working(dtype))
    return _as(value, dtype)


def _extreme(operation: str, a: Expression, b: Expression) -> Expression:
    """NaN in either operand comes out."""
    return apply("select", apply("ne", b, b), b, apply(operation, a, b))


def _remainder(a: Expression, b: Expression) -> Expression:
    return apply("select", apply("eq", b, 0), b, a + -(apply("floor_divide", a, b) * b))


def _reciprocal_root(x: Expression) -> Expression:
    """Unlike sqrt, a power takes -0 and -inf without their signs."""
    return apply("divide", 1.0, apply("sqrt", apply("select", apply("eq", x, -math.inf), math.inf, x + 0.0)))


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
_define("remainder mod", 2, _remainder, _INTEGERS)
_define("left_shift", 2, "shift_left", _INTEGERS)
_define("right_shift", 2, "shift_right", _INTEGERS)
_define("bitwise_and", 2, "and_", _BITS)
_define("bitwise_or", 2, "or_", _BITS)
_define("bitwise_xor", 2, "xor", _BITS)
_define("invert", 1, "invert", _BITS)
_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
OPERATIONS.update({name: partial(_compare, name, test) for name, test in _COMPARISONS.items()})

_on_floats = partial(_define, kinds=(REAL, REAL), as_floats=True)
_on_floats("divide true_divide div", 2, "divide")
for _name in ("sqrt", "exp", "log", "tanh", "erf"):
    _on_floats(_name, 1, _name)
for _name in ("gelu", "gelu_tanh", "silu", "sigmoid"):
    _on_floats(_name, 1, ACTIVATIONS[_name])


def isnan(x: Any) -> Traced:
    (value,) = _traced("isnan", (x,))
    expression = apply("ne", value.expression, value.expression)
    return Traced(value.trace, expression, value.shape, value.typed._replace(dtype=bool8))


def floor(x: Any) -> Traced:
    (value,) = _traced("floor", (x,))
    _check_kind("floor", value.typed.dtype, (BOOL, REAL))
    expression = apply("floor", value.expression) if value.typed.dtype.is_float else value.expression
    return Traced(value.trace, expression, value.shape, value.typed)


def power(x: Any, y: Any) -> Traced:
    base, exponent = values = _traced("power", (x, y))
    written = exponent.expression.number if isinstance(exponent.expression, Constant) else None
    typed = common([each.typed for each in values])
    if typed.dtype.is_integer and (typed.is_weak if written is None else written.real < 0):  # as Python's 2 ** -n
        typed = common([each.typed for each in values], REAL)
    a, b = (_as(each, typed.dtype) for each in values)
    if written and written in range(1, _LARGEST_UNROLLED_POWER.get(kind_of(typed.dtype), 0) + 1):
        return Traced(base.trace, _unrolled_power(a, int(written.real)), base.shape, typed)
    _check_kind("power", typed.dtype, _ORDERED)
    if typed.dtype.is_integer and isinstance(exponent.expression, Scalar):
        base.trace.exponents.add(base.trace.scalars[exponent.expression.name])
    shortcuts: dict[object, Expression] = {0.5: apply("sqrt", a), -0.5: _reciprocal_root(a), -1: apply("divide", 1, a)}
    return Traced(base.trace, shortcuts.get(written, apply("power", a, b)), _shape(values), typed)


def _float_power(x: Any, y: Any) -> Traced:
    return power(*(astype(each, f64) for each in _traced("float_power", (x, y))))


def _unrolled_power(x: Expression, count: int) -> Expression:
    if count == 1:
        return x
    root = _unrolled_power(x, count // 2)
    return root * root * x if count % 2 else root * root


def _truth(value: Traced) -> Expression:
    return value.expression if value.typed.dtype is bool8 else apply("ne", value.expression, 0)


def where(condition: Any, a: Any, b: Any) -> Traced:
    test, *choices = values = _traced("where", (condition, a, b))
    typed = common([each.typed for each in choices])
    if typed.is_weak and not test.typed.is_weak and kind_of(typed.dtype) < REAL:
        typed = Typed(typed.dtype)  # an array now, which must not wrap to the type of the next one
    expression = apply("select", _truth(test), *(_as(each, typed.dtype) for each in choices))
    return Traced(test.trace, expression, _shape(values), typed)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else OPERATIONS["maximum"](x, min)
    return OPERATIONS["positive"](x) if max is None else OPERATIONS["minimum"](x, max)


def astype(x: Any, dtype: Any, *, seed: Any = None) -> Traced:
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
    position = convert(_places(value, value.shape).expression, u64)
    noise = _mixed(_mixed(convert(_as(key, i64), u64)) + position * Constant(0x9E3779B97F4A7C15, u64))
    return Apply("round_at_random", (value.expression, noise), target)


def _places(like: Traced, shape: tuple[int, ...]) -> Traced:
    """0, 1, 2 and so on, in that shape."""
    unread = Stored(NO_BUFFER, View.contiguous(u8, shape, like.trace.device))
    return Traced(like.trace, Position(like.trace.name_of(unread)), shape, Typed(i64))


def _stored(x: Traced, dtype: DType) -> Traced:
    """In memory as that type, where views of it cost nothing."""
    return Traced.of(x.trace, x.in_memory(dtype))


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
OPERATIONS.update(floor=floor, isnan=isnan, float_power=_float_power)
OPERATIONS.update(_places=_places, _stored=_stored)  # for gradients
OPERATIONS.update(astype=astype, to=astype, float=partial(astype, dtype=f32))
