"""Scales that multiply sums. Applying them late is quick, but leaves values on the way that f32 may not hold."""

from collections.abc import Sequence
from functools import reduce
from itertools import repeat
from operator import mul, or_

from tilewright.arrays.dtypes import f64
from tilewright.builder import Value, Variable
from tilewright.kernels.tensor import Tensor


def smaller_first(one: Value, other: Value) -> tuple[Value, Value]:
    """The order in which two scales multiply a sum, so that it overflows only if the result does."""
    k, is_in_order = one.k, abs(one) <= abs(other)
    return k.select(is_in_order, one, other), k.select(is_in_order, other, one)


def scaled(sums: Value, scales: Sequence[Value]) -> Value:
    return reduce(mul, smaller_first(*scales) if len(scales) == 2 else scales, sums)


def promote(
    totals: Sequence[Variable[Value]], terms: Sequence[Value], of_rows: Value | None, of_columns: Sequence[Value] | None
) -> None:
    """Add fragments of sums to their totals, times the scales that their rows share and those of each one's columns."""
    k = terms[0].k
    if of_rows is None or of_columns is None:
        for total, term, scale in zip(totals, terms, of_columns or repeat(of_rows), strict=False):
            total.value = total.value + term if scale is None else k.fma(term, scale, total.value)
        return

    def at_once() -> None:
        for total, term, scale in zip(totals, terms, of_columns, strict=False):
            total.value = k.fma(term, of_rows * scale, total.value)

    def in_turn() -> None:
        for total, term, scale in zip(totals, terms, of_columns, strict=False):
            first, second = smaller_first(of_rows, scale)
            total.value = k.fma(term * first, second, total.value)

    # The product of two scales is a normal number if both lie between 2^-63 and 2^63.
    distinct = {id(each): each for each in (of_rows, *of_columns)}.values()
    is_extreme = ((abs(scale) < 2.0**-63) | (abs(scale) > 2.0**63) for each in distinct for scale in each)
    k.branch(reduce(or_, is_extreme), in_turn, at_once)


def summed_again(
    sums: Value, a: Tensor, b: Tensor, place: tuple[Value, Value], sizes: Sequence[Value], scales: Sequence[Value]
) -> Value:
    """A run of `sums`, of which each that is not finite is redone in f64, where none overflows ahead of its scales."""
    k, (m, n, depth), mended = sums.k, sizes, sums.k.variable(sums)
    is_finite = [(each - each) == 0 for each in sums]
    with k.when(reduce(or_, (~each for each in is_finite))):
        row, columns = k.minimum(place[0], m - 1), [k.minimum(place[1] + more, n - 1) for more in range(sums.width)]
        wide = k.variable(k.constant(0, f64, sums.width))
        for step in k.range(0, depth):
            rights = k.vector([b.read(step, column, 1, f64) for column in columns])
            wide.value = k.fma(a.read(row, step, 1, f64), rights, wide.value)
        again = reduce(mul, (each.to(f64) for each in scales), wide.value).to(sums.dtype)
        mended.value = k.select(k.vector(is_finite), sums, again)
    return mended.value
