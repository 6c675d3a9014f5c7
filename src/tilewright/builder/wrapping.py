"""Integers as data. They wrap, and have an answer for every operand, which is NumPy's."""

from tilewright.arrays.dtypes import u8, u16, u32, u64
from tilewright.builder.values import Value, add, unify

_UNSIGNED = {each.bits: each for each in (u8, u16, u32, u64)}


def unsigned(value: Value) -> Value:
    return value.bitcast(_UNSIGNED[value.dtype.bits])


def negate(value: Value) -> Value:
    return (0 - unsigned(value)).bitcast(value.dtype)


def magnitude(value: Value) -> Value:
    return value.k.select(value < 0, negate(value), value)


def floor_divide(a: Value, b: Value) -> Value:
    """Division by zero gives zero."""
    a, b = unify("floor_divide", a, b)
    k, divisor = a.k, a.k.select(b == 0, 1, b)
    sizes = divmod(unsigned(magnitude(a)), unsigned(magnitude(divisor)))
    quotient, remainder = (each.bitcast(a.dtype) for each in sizes)
    below_zero = negate(add(quotient, (remainder != 0).to(a.dtype)))
    return k.select(b == 0, 0, k.select((a < 0) ^ (b < 0), below_zero, quotient))


def shift_left(value: Value, count: Value) -> Value:
    value, count = unify("shift_left", value, count)
    bits = value.dtype.bits
    return value.k.select(unsigned(count) < bits, value << (count & bits - 1), 0)


def shift_right(value: Value, count: Value) -> Value:
    value, count = unify("shift_right", value, count)
    k, bits = value.k, value.dtype.bits
    rest = value >> bits - 1 if value.dtype.kind == "int" else 0
    return k.select(unsigned(count) < bits, value >> (count & bits - 1), rest)
