"""One wave's block of sums, on the fragments of any matrix instruction."""

from collections.abc import Iterator
from functools import cache, reduce
from math import gcd
from operator import or_

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import Place
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.kernels.gpu import pieces
from tilewright.kernels.gpu.atom import MmaAtom
from tilewright.kernels.interaction.gpu.wave_group import steps

_UNROLLED = 4  # steps of 16-bit fragments, whose loads would otherwise not run ahead of their products

_Fragments = dict[int, Value]  # by their first row


class WaveTile:
    def __init__(self, k: Builder, atom: MmaAtom, shape: Place) -> None:
        self._k, self._atom, self._mma = k, atom, atom.instruction
        self._rows, self._columns = range(0, shape[0], self._mma.m), range(0, shape[1], self._mma.n)
        self._zero = k.constant(0, self._mma.accumulator, len(self._mma.c.registers))
        self._sums = {(row, column): k.variable(self._zero) for row in self._rows for column in self._columns}

    def _corners(self, *, lower: bool) -> list[Place]:
        return [(row, column) for row, column in self._sums if not lower or column < row + self._mma.m]

    def multiply_add(self, a: SharedMatrix, b: SharedMatrix | None, depth: int) -> None:
        """Add the products of a's rows with b's. Without b: with one another, on and under the diagonal."""
        mma = self._mma
        turn = gcd(depth, mma.k * (_UNROLLED if self._atom.operand.is_narrow else 1))
        for start in steps(self._k, 0, depth, turn):
            for more in range(0, turn, mma.k):
                step = self._split_step if self._atom.splits else self._step
                step(a.at(0, start + more), b and b.at(0, start + more))

    def _load(self, a: SharedMatrix, b: SharedMatrix | None) -> tuple[_Fragments, _Fragments | None]:
        """Where the lanes hold the same elements of both factors, a's fragments serve as b's too."""
        left, right = self._mma.a, self._mma.b.transposed
        lefts = dict(zip(self._rows, a.load(left, [(row, 0) for row in self._rows]), strict=True))
        if b is None and left.lane_steps == right.lane_steps:
            return lefts, None
        return lefts, dict(zip(self._columns, (b or a).load(right, [(row, 0) for row in self._columns]), strict=True))

    def _as_rights(self, lefts: _Fragments) -> _Fragments:
        mma, wanted = self._mma, self._mma.b.transposed.registers
        return {
            first: lefts[first - first % mma.m].shuffle(
                [mma.a.registers.index((first % mma.m + row, depth)) for row, depth in wanted]
            )
            for first in self._columns
        }

    def _step(self, a: SharedMatrix, b: SharedMatrix | None) -> None:
        dtype = self._mma.operands[0]
        lefts, rights = (side and {first: each.to(dtype) for first, each in side.items()} for side in self._load(a, b))
        assert lefts
        rights = rights or self._as_rights(lefts)
        for row, column in self._corners(lower=b is None):
            self._sums[row, column].value = self._mma(lefts[row], rights[column], self._sums[row, column].value)

    def _split_step(self, a: SharedMatrix, b: SharedMatrix | None) -> None:
        k, corners, misses = self._k, self._corners(lower=b is None), list[Value]()

        def in_pieces(fragments: _Fragments) -> list[_Fragments]:
            found, missed = zip(*map(pieces.split, fragments.values()), strict=True)
            misses.extend(missed)
            return [dict(zip(fragments, piece, strict=True)) for piece in zip(*found, strict=True)]

        of_a, of_b = self._load(a, b)
        lefts = in_pieces(of_a)
        rights = in_pieces(of_b) if of_b else [self._as_rights(piece) for piece in lefts]

        def on_pieces() -> None:
            runs = dict.fromkeys(corners, self._zero)
            for left, right in pieces.PRODUCTS:
                runs = {(r, c): self._mma(lefts[left][r], rights[right][c], run) for (r, c), run in runs.items()}
            for corner, run in runs.items():
                self._sums[corner].value += run

        k.branch(k.machine.any_lane(reduce(or_, misses)), lambda: self._plain_step(a, b or a, corners), on_pieces)

    def _plain_step(self, a: SharedMatrix, b: SharedMatrix, corners: list[Place]) -> None:
        """On FMAs, for values that do not split."""
        k, layout = self._k, self._mma.c
        row, column = layout.lane_place(k)
        for depth in k.range(0, self._mma.k):
            read = cache(lambda line, more: line.at(more, 0).origin.load())
            of_a, of_b = a.at(row, depth), b.at(column, depth)
            for top, left in corners:
                lefts = k.vector([read(of_a, top + down) for down, _ in layout.registers])
                rights = k.vector([read(of_b, left + across) for _, across in layout.registers])
                self._sums[top, left].value = k.fma(lefts, rights, self._sums[top, left].value)

    def add_diagonal(self, a: SharedMatrix, b: SharedMatrix, shift: Value, depth: int) -> None:
        """Add the product with b of one diagonal of a, that which starts `shift` columns in."""
        k, layout, dtype = self._k, self._mma.c, self._mma.accumulator
        row, column = layout.lane_place(k)

        def factors(down: Value, across: Value) -> tuple[Value, Value]:
            inside = (down + shift >= 0) & (down + shift < depth)
            left, right = a.at(down, down + shift).origin, b.at(down + shift, across).origin
            return left.load(where=inside).to(dtype), right.load(where=inside).to(dtype)

        for (top, left), held in self._sums.items():
            pairs = [factors(row + top + down, column + left + across) for down, across in layout.registers]
            lefts, rights = (k.vector(side) for side in zip(*pairs, strict=True))
            held.value = k.fma(lefts, rights, held.value)

    def elements(self, dtype: DType, *, lower: bool) -> Iterator[tuple[Value, Value, Value]]:
        """The row, the column and the rounded value of each sum that this lane holds."""
        layout = self._mma.c
        row, column = layout.lane_place(self._k)
        for top, left in self._corners(lower=lower):
            for (down, across), value in zip(layout.registers, self._sums[top, left].value.to(dtype), strict=True):
                yield row + (top + down), column + (left + across), value

    def store(self, target: SharedMatrix) -> None:
        target.store(self._mma.c, {corner: held.value.to(target.origin.dtype) for corner, held in self._sums.items()})
