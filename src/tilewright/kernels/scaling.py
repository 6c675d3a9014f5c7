"""Scales that multiply sums. Applying them late is quick, but leaves values on the way that f32 may not hold."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import repeat
from operator import mul, or_

from tilewright.arrays.dtypes import f32, f64, u32
from tilewright.builder import Value, Variable
from tilewright.kernels.tensor import Tensor


def smaller_first(one: Value, other: Value) -> tuple[Value, Value]:
    """The order in which two scales multiply a sum, so that it overflows only if the result does."""
    k, is_in_order = one.k, abs(one) <= abs(other)
    return k.select(is_in_order, one, other), k.select(is_in_order, other, one)


def scaled(sums: Value, scales: Sequence[Value]) -> Value:
    if len(scales) > 2 and sums.dtype is f32:  # as where a tensor's scale joins those of rows and columns
        return reduce(mul, (each.to(f64) for each in scales), sums.to(f64)).to(f32)
    return reduce(mul, smaller_first(*scales) if len(scales) == 2 else scales, sums)


class Promotion:
    """It adds fragments of sums to their totals, times the scales of their rows and those of each one's columns."""

    def __init__(self, of_rows: Value | None, of_columns: Sequence[Value] | None) -> None:
        self._of_rows, self._of_columns = of_rows, of_columns
        if of_rows is not None and of_columns is not None:
            self._products = [of_rows * each for each in of_columns]
            # The product of two scales is a normal number if both lie between 2^-63 and 2^63.
            distinct = {id(each): each for each in (of_rows, *of_columns)}.values()
            exponents = (scale.bitcast(u32) << 1 for each in distinct for scale in each)
            self._is_extreme = reduce(or_, (each - (64 << 24) >= 126 << 24 for each in exponents))

    def add(self, totals: Sequence[Variable[Value]], terms: Sequence[Value]) -> None:
        k, of_rows, of_columns = terms[0].k, self._of_rows, self._of_columns

        def add(terms: Iterable[Value], factors: Iterable[Value | None]) -> None:
            for total, term, factor in zip(totals, terms, factors, strict=False):
                total.value = total.value + term if factor is None else k.fma(term, factor, total.value)

        if of_rows is None or of_columns is None:
            add(terms, of_columns or repeat(of_rows))
            return
        rarely, usually = k.fork(self._is_extreme)
        with rarely:  # the scales take turns
            firsts, seconds = zip(*(smaller_first(of_rows, each) for each in of_columns), strict=True)
            add(map(mul, terms, firsts), seconds)
        with usually:
            add(terms, self._products)


def summed_again(
    sums: Value, a: Tensor, b: Tensor, place: tuple[Value, Value], sizes: Sequence[Value], scales: Sequence[Value]
) -> Value:
    """A run of `sums`, of which each that is not finite is redone in f64, where none overflows ahead of its scales.

    That is slow, so it leaves out the sums past an edge, which may hold anything, and stops at NaN, which is final.
    """
    k, (m, n, depth), mended = sums.k, sizes, sums.k.variable(sums)
    is_wanted = [~((each - each) == 0) & (place[0] < m) & (place[1] < n - more) for more, each in enumerate(sums)]
    with k.when(reduce(or_, is_wanted)):
        columns = [k.minimum(place[1] + more, n - 1) for more in range(sums.width)]
        wide, step = k.variable(k.constant(0, f64, sums.width)), k.variable(depth * 0)

        def is_open() -> Value:
            return reduce(or_, (wanted & (x == x) for wanted, x in zip(is_wanted, wide.value, strict=True)))

        with k.loop_while(lambda: (step.value < depth) & is_open()):
            rights = k.vector([b.read(step.value, column, 1, f64) for column in columns])
            wide.value = k.fma(a.read(place[0], step.value, 1, f64), rights, wide.value)
            step.value += 1
        again = reduce(mul, (each.to(f64) for each in scales), wide.value).to(sums.dtype)
        mended.value = k.select(k.vector(is_wanted), again, sums)
    return mended.value
