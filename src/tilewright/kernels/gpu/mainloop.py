"""One wave's part of a tile: its accumulator fragments, and the arithmetic that an MMA atom asks for."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_

from tilewright.arrays.dtypes import DType, e2m1x2, e8m0, u8, u32
from tilewright.builder import LaneLayout, Value, complex_numbers
from tilewright.builder.conversions import unpack
from tilewright.builder.fragments import Place
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.kernels.gpu import pieces
from tilewright.kernels.gpu.atom import MmaAtom
from tilewright.kernels.gpu.pipeline import Stage
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.tensor import Tensor

Pieces = list[Value]  # of one real fragment; a single one unless it is split
Parts = list[Pieces]  # of one fragment: real, and perhaps imaginary
Steps = Sequence[tuple[list[Parts], list[Parts]]]  # the wave's fragments of a and b, for each instruction along K


class _Side:
    """The wave's rows of a, or of b transposed. They start at `first` in the tensor, and at `place` in a tile."""

    def __init__(self, tensor: Tensor, extent: tuple[Value, Value], first: Value, place: Value, rows: range) -> None:
        self._tensor, self._extent, self._first, self._place, self.rows = tensor, extent, first, place, rows

    def within(self, tile: SharedMatrix, depth: Value) -> SharedMatrix:
        down, across = self._tensor.access.block
        return tile.at(self._place // down, depth // across)

    def fragments(self, tile: SharedMatrix, layout: LaneLayout, depth: int) -> list[Value]:
        """As they are stored, but unpacked."""
        k, (down, across) = tile.origin.k, self._tensor.access.block
        codes = tile.load(layout.in_blocks(down, across), [(row // down, depth // across) for row in self.rows])
        if tile.origin.dtype is not e2m1x2:
            return codes
        mine, axis = layout.lane_place(k), across - 1
        places = mine[axis] + k.constant([place[axis] for place in layout.registers], mine[axis].dtype)
        return [unpack(each, places & 1) for each in codes]

    def stored(self, tile: SharedMatrix, layout: LaneLayout, depth: int) -> list[Value]:
        """Still packed, if they are. Only K may be the axis of the packing."""
        across, halved = self._tensor.access.block[1], layout.in_blocks(*self._tensor.access.block)
        layout = LaneLayout(halved.lane_steps, halved.register_steps[across - 1 :])
        return tile.load(layout, [(row, depth // across) for row in self.rows])

    def scale_codes(self, layout: LaneLayout, depth: Value) -> list[Value]:
        """For each fragment, the byte of this lane's e8m0 scale."""
        k, scale = depth.k, self._tensor.scale
        if scale is None:
            return [k.constant(e8m0.exponent_bias, u8)] * len(self.rows)
        (lane_row, lane_depth), (rows, length) = layout.lane_place(k), self._extent
        column, lines = k.minimum(depth + lane_depth, length - 1), (self._first + lane_row + top for top in self.rows)
        return [scale.starting_at(k.minimum(x, rows - 1), column).stored(1, length).bitcast(u8) for x in lines]

    def scales(self, layout: LaneLayout, depth: Value, dtype: DType) -> list[Value] | None:
        """For each fragment, the scale of each element."""
        k, scale = depth.k, self._tensor.scale
        if scale is None:
            return None
        (lane_row, lane_depth), (rows, length) = layout.lane_place(k), self._extent
        is_shared = scale.access.block[0] % self.rows.stop == 0

        @cache
        def read(row: int, more: int) -> Value:
            mine = self._first if is_shared else self._first + lane_row + row
            return scale.read(k.minimum(mine, rows - 1), k.minimum(depth + lane_depth + more, length - 1), 1, dtype)

        return [
            k.vector([read(0 if is_shared else top + row, more) for row, more in layout.registers]) for top in self.rows
        ]


class WaveMainloop:
    _refills_first = True

    def __init__(self, tile: Tile, shape: tuple[int, int, int], waves: Place, atom: MmaAtom) -> None:
        """`shape` is the wave's, and `waves` of them lie along m and n in the tile."""
        operands, corner = tile.operands.decoded, tile.corner
        self._k = k = operands.m.k
        self._atom, self._mma, self._dtype = atom, atom.instruction, atom.sums(operands.form)
        (rows, columns, self._depth), mma = shape, atom.instruction
        self.layer, place = divmod(k.wave, waves[0] * waves[1])
        self.row, self.column = place // waves[1] * rows, place % waves[1] * columns
        self._a = _Side(operands.a, (operands.m, operands.k), corner[0] + self.row, self.row, range(0, rows, mma.m))
        self._b = _Side(
            operands.b.transposed,
            (operands.n, operands.k),
            corner[1] + self.column,
            self.column,
            range(0, columns, mma.n),
        )
        zero = k.constant(0, self._dtype, len(mma.c.registers))
        self._sums = {(row, column): k.variable(zero) for row in self._a.rows for column in self._b.rows}

    def multiply_add(self, step: Stage) -> None:
        """Add this wave's share of the product of two tiles."""
        if self._refills_first and not step.reads_first:
            step.refill()
        first = self.layer * self._depth
        a, b = self._a.within(step.a, first), self._b.within(step.b.transposed, first)
        for depth in range(0, self._depth, self._atom.depth):
            if self._atom.splits:
                self._split_run(a, b, depth)
            else:
                fragments = self._read(a, b, depth, step.start + first)
                step.refill()
                self._take(fragments, step, first + depth)

    def _read(self, a: SharedMatrix, b: SharedMatrix, depth: int, start: Value) -> Steps:
        mma, atom = self._mma, self._atom

        def read(side: _Side, tile: SharedMatrix, layout: LaneLayout, dtype: DType, depth: int) -> list[Parts]:
            fragments = side.fragments(tile, layout, depth)
            if not atom.operand.is_narrow:
                fragments = [each.to(atom.operand) for each in fragments]
            if not atom.run and (scales := side.scales(layout, start + depth, atom.operand)):
                fragments = [each * scale for each, scale in zip(fragments, scales, strict=True)]
            return [[[part.to(dtype)] for part in _parts(each)] for each in fragments]

        return [
            (read(self._a, a, mma.a, mma.operands[0], each), read(self._b, b, mma.b.transposed, mma.operands[1], each))
            for each in range(depth, depth + atom.depth, mma.k)
        ]

    def _take(self, steps: Steps, step: Stage, depth: Value) -> None:
        self._add(steps, [(0, 0)], step.start + depth)

    def _split_run(self, a: SharedMatrix, b: SharedMatrix, depth: int) -> None:
        k, mma, dtype, missed = self._k, self._mma, self._dtype, list[Value]()

        def in_pieces(part: Value) -> Pieces:
            found, misses = pieces.split(part)
            missed.append(misses)
            return found

        lefts, rights = (
            [[in_pieces(part) for part in _parts(each.to(dtype))] for each in side.fragments(tile, layout, depth)]
            for side, tile, layout in ((self._a, a, mma.a), (self._b, b, mma.b.transposed))
        )

        def plainly() -> None:
            """On plain FMAs, for values that do not split."""
            row, column = mma.c.lane_place(k)
            for top in self._a.rows:  # a row of fragments at a time, so that there are registers to sum it apart
                runs = {left: k.variable(k.constant(0, dtype, len(mma.c.registers))) for left in self._b.rows}
                for step in k.range(depth, depth + mma.k):
                    of_a, of_b = _reader(a.at(row + top, step), dtype), _reader(b.at(column, step), dtype)
                    for left, run in runs.items():
                        lefts = k.vector([of_a(down) for down, _ in mma.c.registers])
                        rights = k.vector([of_b(left + across) for _, across in mma.c.registers])
                        run.value = k.fma(lefts, rights, run.value)
                for left, run in runs.items():
                    self._sums[top, left].value += run.value

        k.branch(
            k.machine.any_lane(reduce(or_, missed)),
            plainly,
            lambda: self._add([(lefts, rights)], pieces.PRODUCTS, None),
        )

    def _add(self, steps: Steps, products: Sequence[Place], depth: Value | None) -> None:
        k, mma, apart = self._k, self._mma, self._atom.run > 0
        # In the layout of the sums, the scales of a repeat along each row, and those of b down each column.
        row_scales, column_scales = (
            side.scales(layout.in_blocks(1, layout.shape[1]), depth, self._dtype)
            if apart and depth is not None
            else None
            for side, layout in ((self._a, mma.c), (self._b, mma.c.transposed))
        )
        for i, j in self._order():
            held = self._sums[self._a.rows[i], self._b.rows[j]]
            sums = [k.constant(0, mma.accumulator, part.width) if apart else part for part in _parts(held.value)]
            for lefts, rights in steps:
                for left, right in products:
                    sums = self._product([p[left] for p in lefts[i]], [p[right] for p in rights[j]], sums)
            total = (complex_numbers.join(*sums) if len(sums) == 2 else sums[0]).to(self._dtype)
            if row_scales and column_scales:
                total *= row_scales[i]
            scale = column_scales[j] if column_scales else row_scales[i] if row_scales else None
            held.value = (
                k.fma(total, scale, held.value) if scale is not None else held.value + total if apart else total
            )

    def _order(self) -> list[Place]:
        """In which the fragments of sums take their turns."""
        return [(i, j) for i in range(len(self._a.rows)) for j in range(len(self._b.rows))]

    def _product(self, a: list[Value], b: list[Value], sums: list[Value]) -> list[Value]:
        mma = self._mma
        if len(sums) == 1:
            return [mma(a[0], b[0], sums[0])]
        return [mma(a[1], -b[1], mma(a[0], b[0], sums[0])), mma(a[1], b[0], mma(a[0], b[1], sums[1]))]

    def finish(self) -> dict[Place, Value]:
        """The fragments of sums, by their corners."""
        return {corner: held.value for corner, held in self._sums.items()}


class LaggingMainloop(WaveMainloop):
    """It multiplies the fragments that it read before, so that the matrix unit has work just after a barrier.

    For plain real products, where waves are too few to cover each other's wait for a step's first fragments.
    """

    _refills_first = False  # but behind the step's first reads, which then have all the copies to hide behind

    def __init__(self, tile: Tile, shape: tuple[int, int, int], waves: Place, atom: MmaAtom) -> None:
        super().__init__(tile, shape, waves, atom)
        k, mma = self._k, self._mma
        self._behind = [
            [k.variable(k.constant(0, u32, len(layout.registers) * dtype.size // 4)) for _ in side.rows]
            for side, layout, dtype in zip((self._a, self._b), (mma.a, mma.b), mma.operands, strict=True)
        ]

    def _take(self, steps: Steps, step: Stage, depth: Value) -> None:
        self._catch_up()
        for side, fragments in zip(self._behind, *steps, strict=True):
            for held, ((fragment,),) in zip(side, fragments, strict=True):
                held.value = fragment.bitcast(u32)

    def _order(self) -> list[Place]:
        """Down one column and up the next, so that each product shares an operand with the one before."""
        down = range(len(self._a.rows))
        return [(i, j) for j in range(len(self._b.rows)) for i in (down[::-1] if j % 2 else down)]

    def _catch_up(self) -> None:
        lefts, rights = (
            [[[held.value.bitcast(dtype)]] for held in side]
            for side, dtype in zip(self._behind, self._mma.operands, strict=True)
        )
        self._add([(lefts, rights)], [(0, 0)], None)

    def finish(self) -> dict[Place, Value]:
        self._catch_up()
        return super().finish()


def _parts(value: Value) -> list[Value]:
    return [complex_numbers.real(value), complex_numbers.imaginary(value)] if value.dtype.is_complex else [value]


def _reader(column: SharedMatrix, dtype: DType) -> Callable[[int], Value]:
    return cache(lambda row: column.at(row, 0).pointer().load().to(dtype))
