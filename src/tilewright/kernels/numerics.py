"""The one table of how a product's types may be multiplied in each math mode. A family takes the first row it can."""

from functools import cache
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, bf16, f16, f32, i8, promote, tf32


class Numerics(NamedTuple):
    operands: tuple[DType, DType]  # as the instruction takes them, or their real and imaginary parts
    promotes: bool = False  # short runs are summed from zero, and added to the total in real f32
    splits: bool = False  # each value is taken as three bf16 pieces


@cache
def numerics_for(a: DType, b: DType, math: str) -> tuple[Numerics, ...]:
    """Fastest first. Only a math mode allows operands that do not hold every value of the factors."""
    a, b, common = a.plain, b.plain, promote(a, b).part
    are_bytes, are_small_floats = a.bits == b.bits == 8, common.is_float and a.bits == b.bits == 8
    rows = (
        (a is b is i8, Numerics((i8, i8))),
        (
            are_small_floats and math != "ieee",
            Numerics((a, b), promotes=math != "fast"),
        ),  # which keep few bits of a sum
        (are_bytes or common is f16, Numerics((f16, f16))),
        (are_bytes or common is bf16, Numerics((bf16, bf16))),
        (common is f32 and math == "tf32", Numerics((tf32, tf32))),
        (common is f32 and math == "bf16", Numerics((bf16, bf16))),
        (common is f32 and math != "ieee", Numerics((bf16, bf16), promotes=True, splits=True)),
        (True, Numerics((promote(common, f32),) * 2)),
    )
    return tuple(row for applies, row in rows if applies)
