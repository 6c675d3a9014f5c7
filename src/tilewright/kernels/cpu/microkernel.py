"""The innermost loop: a tile of sums that stays in vector registers."""

from collections.abc import Iterator, Sequence

from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.values import add
from tilewright.kernels.cpu.arithmetic import Arithmetic


class RegisterTile:
    """mr rows of so many `vectors` of sums. Each row starts as `initial`, or else at zero."""

    def __init__(
        self,
        k: Builder,
        arithmetic: Arithmetic,
        mr: int,
        vectors: int,
        initial: Sequence[Value] = (),
        *,
        conjugates_left: bool = False,
    ) -> None:
        self._k, self._arithmetic, self._sign = k, arithmetic, -1 if conjugates_left else 1
        initial = initial or [k.constant(0, arithmetic.sums, arithmetic.lanes).parts] * vectors
        self._sums = [[k.variable(each) for each in initial] for _ in range(mr * arithmetic.parts)]

    def multiply_add(self, lefts: Sequence[Pointer], rights: Sequence[Value], width: int = 1) -> None:
        """Each left factor, of `width` words, is fetched just before its use, so that one register serves them all."""
        factors = (part for left in lefts for part in _parts_at(left, width))
        for factor, row in zip(factors, self._sums, strict=True):
            for right, held in zip(rights, row, strict=True):
                held.value = self._arithmetic.multiply_add(factor, right.parts, held.value)

    def totals(self) -> list[list[Value]]:
        sums = [[held.value for held in row] for row in self._sums]
        if not self._arithmetic.sums.is_complex:
            return sums
        return [
            [
                _plus_i_times(*pair, self._sign).bitcast(self._arithmetic.sums)
                for pair in zip(real, imaginary, strict=True)
            ]
            for real, imaginary in zip(sums[::2], sums[1::2], strict=True)
        ]

    def add_into(self, target: Pointer, pitch: Value, *, is_first: Value) -> None:
        """Summing each block of K from zero keeps the rounding error near that of a pairwise sum."""
        k, lanes = self._k, self._arithmetic.lanes
        places = [
            (target + row * pitch + index * lanes, k.variable(total))
            for row, totals in enumerate(self.totals())
            for index, total in enumerate(totals)
        ]
        with k.when(~is_first):
            for place, held in places:
                held.value = add(held.value, place.load(lanes))
        for place, held in places:
            place.store(held.value)


def _parts_at(left: Pointer, width: int) -> Iterator[Value]:
    """Real factors as they are. Of complex ones, the real and then the imaginary parts, each in both places."""
    if not left.dtype.is_complex:
        yield left.load(width)
        return
    for part in (0, 1):
        yield (left.cast(left.dtype.part) + part).load() if width == 1 else left.load(width).parts[part::2].repeat(2)


def _plus_i_times(a: Value, b: Value, sign: int) -> Value:
    """a ± i·b, on the parts of complex vectors."""
    swapped = b.shuffle([index ^ 1 for index in range(b.width)])
    return a.k.fma(swapped, a.k.constant([-sign, sign] * (b.width // 2), b.dtype), a)
