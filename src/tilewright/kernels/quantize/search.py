"""The kernel that searches each block's scale and zero point for the least squared error.

One work-item has a whole block. It sums in a fixed order and fuses no multiplication with an addition, so every device
finds the same errors and makes the same choice.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.arrays.dtypes import DType, e2m1, e2m1x2, e4m3, e8m0, f16, f32, i4, i32, i64, nf4, u4, u8, u32
from tilewright.builder import Builder, Value
from tilewright.kernels.operands import batch_coordinates
from tilewright.kernels.quantize.bodies import load_run, smallest_scale
from tilewright.kernels.quantize.cells import PatchRun, ThreadTile
from tilewright.kernels.quantize.levels import nearest_level
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access

RUN = 16  # values that are taken at once; a block is a multiple of it

# A candidate scale is a block's extreme value, or half its range if it has a zero point, over one of these. The first
# is the usual rule, which wins a tie. Larger ones clip the extreme, to give the other values a finer grid.
_DIVISORS: dict[DType, tuple[float, ...]] = {
    i4: (-8, -7, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75, -9, -9.33, -9.67, -10),
    u4: (7.5, 7.125, 7.25, 7.375, 7.625, 7.75, 7.875, 8, 8.25, 8.5, 8.75, 9),
    u8: (127.5, 125.5, 126, 126.5, 127, 128, 128.5),
    nf4: (1, 0.85, 0.9, 0.95, 1.05, 1.1, 1.16, 1.24),
    e2m1x2: (6, 3.56, 3.78, 4, 4.24, 4.49, 4.76, 5.04, 5.34, 5.66, 6.36, 6.73, 7.13),
}
_E8M0_DIVISORS = (4, 2, 8)  # rounded down to a power of two, the first gives OCP's scale


def top_level(codes: DType) -> float:
    """The level to which the usual rule takes a block's largest magnitude."""
    return abs(_DIVISORS[e2m1x2 if codes is e2m1 else codes][0])


def reach(codes: DType, scale: DType) -> float:
    """The largest magnitude that a format takes."""
    return top_level(codes) * f16.largest if scale is f16 else f32.largest


@dataclass(frozen=True)
class Search:
    """What `search_scales` is specialised on. Blocks lie along rows."""

    x: Access
    scale: Access
    zero: Access | None
    codes: DType  # e2m1x2 also for fp4 that is not packed
    is_ragged: bool  # whether a row may end in the middle of a run
    tries_all: bool  # or else only the usual rule
    batch_rank: int


def search_scales(k: Builder, config: Search) -> None:
    rank = config.batch_rank
    x, scales = Tensor.argument(k, "x", config.x, rank), Tensor.argument(k, "scale", config.scale, rank, writable=True)
    zeros = config.zero and Tensor.argument(k, "zero", config.zero, rank, writable=True)
    side, columns = k.argument("side", i64), k.argument("columns", i64)
    k.machine.await_earlier_kernels(k)
    tensor_scale = k.pointer("tensor_scale", f32).load() if config.scale.dtype is e4m3 else None

    share = k.argument("share", i64)
    first = k.group * share
    for number in k.range(first + k.thread, k.minimum(first + share, k.argument("blocks", i64)), k.threads):
        line, across = divmod(number, k.argument("across", i64))
        matrix, row = divmod(line, k.argument("rows", i64))
        batch = batch_coordinates(matrix, rank) if rank else []
        source = x.matrix(batch).starting_at(row, across * side)
        block = _SearchedBlock(config, source, k.minimum(side, columns - across * side), tensor_scale)
        scale, zero = block.search()
        scales.matrix(batch).at(row, across).store(scale)
        if zeros:
            zeros.matrix(batch).at(row, across).store(zero.to(i32).to(u8))


class _SearchedBlock:
    """One block, and the best that has been tried on it."""

    def __init__(self, config: Search, source: Tensor, length: Value, tensor_scale: Value | None) -> None:
        self.k, self.config, self.source, self.length, self.tensor_scale = (
            length.k,
            config,
            source,
            length,
            tensor_scale,
        )
        k, is_float = self.k, config.codes is e2m1x2
        divisors = _E8M0_DIVISORS if config.scale.dtype is e8m0 else _DIVISORS[config.codes]
        self.divisors = divisors if config.tries_all else divisors[:1]
        # Each scale also goes with the next zero point, or with the other sign where the levels are not symmetric.
        self.variants = 1 if is_float or not config.tries_all else 2

        lowest, highest = (k.variable(k.constant(0, f32, RUN)) for _ in range(2))
        magnitude = k.variable(k.constant(0, i32, RUN))  # as an integer, which puts NaN above all
        for values in self._runs():
            lowest.value, highest.value = k.minimum(lowest.value, values), k.maximum(highest.value, values)
            magnitude.value = k.maximum(magnitude.value, abs(values).bitcast(i32))
        low, high = _folded(k.minimum, lowest.value), _folded(k.maximum, highest.value)
        largest = _folded(k.maximum, magnitude.value).bitcast(f32)
        self.is_in_reach = largest <= reach(config.codes, config.scale.dtype)
        self.middle = high * 0.5 + low * 0.5
        self.extreme = (
            high * 0.5 - low * 0.5 if config.zero else largest if is_float else k.select(high > -low, high, low)
        )

        self.usual = self._applied(self._rounded(self.extreme / divisors[0]))
        self.error, self.scale, self.zero = (k.variable(k.constant(x, f32)) for x in (math.inf, math.nan, 0))

    def search(self) -> tuple[Value, Value]:
        """The scale as it is stored, and the zero point."""
        k, config, count = self.k, self.config, len(self.divisors)
        divisors = k.variable(k.constant([*self.divisors, *[1] * (RUN - count)], f32))
        for _ in k.range(0, count):
            scale = self._rounded(self.extreme / divisors.value[0])
            divisors.value = divisors.value.shuffle([*range(1, RUN), 0])
            for variant in k.range(0, self.variants):
                if config.zero:
                    self._try(scale, self._zero_point(scale, variant.to(f32)))
                else:
                    self._try(k.select(variant == 0, scale, -scale), self.zero.value)
        if config.tries_all and config.scale.dtype not in (e8m0, e4m3):  # of which every value nearby has been tried
            self._try(self._rounded(self._least_squares()), self.zero.value)

        found = k.select(self.is_in_reach, self.scale.value, math.nan)
        if config.scale.dtype is e8m0:
            return (found.bitcast(u32) >> f32.fraction_bits).to(u8).bitcast(e8m0), self.zero.value
        return found.to(config.scale.dtype), self.zero.value

    def _runs(self) -> Iterator[Value]:
        """A loop in the kernel. Values past the end of the row are zero, which is a level, and so adds no error."""
        k, patch = self.k, ThreadTile(1, 1, RUN, self.config.is_ragged)
        for column in k.range(0 * self.length, self.length, RUN):
            left = k.minimum(self.length - column, RUN) if patch.ragged else None
            yield load_run(self.source, PatchRun(k.index(0), column, column < self.length, left, 0), patch).to(f32)

    def _rounded(self, scale: Value) -> Value:
        """To what its type holds, but still as f32."""
        k, dtype = self.k, self.config.scale.dtype
        size = k.maximum(abs(scale), smallest_scale(dtype))
        if dtype is e8m0:  # under a larger one, the largest level would overflow f32
            power = (size.bitcast(u32) >> f32.fraction_bits << f32.fraction_bits).bitcast(f32)
            return k.minimum(k.maximum(power, smallest_scale(e8m0)), 2.0**125)
        if self.tensor_scale is not None:
            size = k.maximum(size / self.tensor_scale, 2.0 ** (1 - dtype.exponent_bias - dtype.fraction_bits))
        size = k.minimum(size, dtype.largest).to(dtype).to(f32)
        return k.select(scale < 0, -size, size)

    def _applied(self, scale: Value) -> Value:
        return scale if self.tensor_scale is None else scale * self.tensor_scale

    def _zero_point(self, scale: Value, step: Value) -> Value:
        """The one that puts the middle of the codes nearest to the middle of the values, or the next nearest."""
        ideal = top_level(self.config.codes) - self.middle / self._applied(scale)
        nearest = nearest_level(ideal, self.config.codes)
        return nearest_level(nearest + self.k.select(ideal > nearest, step, -step), self.config.codes)

    def _sums(self, scale: Value, zero: Value, *terms: Callable[[Value, Value], Value]) -> list[Value]:
        """Over the block, of functions of a value in units of the scale, and of its level."""
        reciprocal, sums = 1 / self._applied(scale), [self.k.variable(self.k.constant(0, f32, RUN)) for _ in terms]
        for values in self._runs():
            quotient = values * reciprocal
            level = nearest_level(quotient, self.config.codes, zero if self.config.zero else 0)
            for total, term in zip(sums, terms, strict=True):
                total.value += term(quotient, level)
        return list(map(partial(_folded, operator.add), (total.value for total in sums)))

    def _try(self, scale: Value, zero: Value) -> None:
        """Errors are in units of the usual scale, so that their squares neither overflow nor vanish."""
        (squares,) = self._sums(scale, zero, lambda quotient, level: (quotient - level) * (quotient - level))
        ratio = self._applied(scale) / self.usual
        error = squares * (ratio * ratio)
        is_better = error < self.error.value
        for best, tried in ((self.error, error), (self.scale, scale), (self.zero, zero)):
            best.value = self.k.select(is_better, tried, best.value)

    def _least_squares(self) -> Value:
        """The scale that fits the best codes so far most closely."""
        scale = self.scale.value
        products, squares = self._sums(scale, self.zero.value, operator.mul, lambda _, level: level * level)
        return self.k.select(squares > 0, scale * (products / squares), scale)


def _folded(combine: Callable[[Value, Value], Value], values: Value) -> Value:
    while values.width > 1:
        values = combine(values[: values.width // 2], values[values.width // 2 :])
    return values
