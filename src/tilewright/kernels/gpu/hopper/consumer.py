"""A warpgroup's part of a tile: it takes the stages of the ring in turn, and multiplies them."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from operator import or_

from tilewright.arrays.dtypes import f32, i32, u32
from tilewright.builder import Value
from tilewright.builder.hopper import (
    WARPGROUP,
    WGMMA_M,
    WGMMA_RATE,
    Accumulator,
    Descriptor,
    Left,
    Mbarriers,
    Narrowing,
)
from tilewright.kernels.gpu import cost, pieces
from tilewright.kernels.gpu.hopper import doubles
from tilewright.kernels.gpu.hopper.method import Method
from tilewright.kernels.gpu.hopper.ring import Blocks, Side, TensorRing, feeding
from tilewright.kernels.gpu.hopper.supply import Planes
from tilewright.kernels.scaling import promote
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access
from tilewright.targets.nvidia.chips import HOPPER_F64

USUAL_REGISTERS = 232  # of a thread
_SPARE = 40  # of those, what is left beside its totals and the sums that are on their way to them
_SPLITTING = 40  # what the left operand takes when it is split here
_MOST_OWN_SCALES = 16  # of columns, for each thread
# A tile of so few sums has steps that a jump would hold up, so each width gets a whole loop. It compiles slower.
_BRIEF_STEP = 64 * 128


def _needed(method: Method, rows: int, columns: int, width: int) -> int:
    """Registers, to promote chunks of `width`."""
    return (rows * columns + WGMMA_M * width) // WARPGROUP + _SPLITTING * method.splits_late + _SPARE


def _chunk_width(method: Method, rows: int, columns: int) -> int:
    """The columns that are summed at once. A tile too wide to hold twice is promoted in halves."""
    return columns // 2 if method.promotes and _needed(method, rows, columns, columns) > USUAL_REGISTERS else columns


def refusal(method: Method, rows: int, columns: int, right: Access, registers: int = USUAL_REGISTERS) -> str | None:
    """Why a warpgroup cannot sum a tile of this size. `right` is b transposed."""
    if not method.on_wgmma:
        return doubles.refusal(rows, columns, registers)
    width = _chunk_width(method, rows, columns)
    fits = _needed(method, rows, columns, width) <= min(registers, USUAL_REGISTERS)
    if method.promotes and (not fits or (width < columns and width % 64)):
        return "it has no registers to promote its sums in"
    if right.scale and not _shares_scales(right.scale, width) and width // 4 > _MOST_OWN_SCALES:
        return "it has no registers for the scales of its columns"
    return None


def step_cost(sides: Sequence[Side], factors: Sequence[Planes], rows: int, consumers: int) -> cost.Step:
    """For warpgroups of so many `rows`, of which so many multiply at a time."""
    (left, right), method = sides, sides[0].method
    products, blocks = left.outer * right.outer * method.depth * len(method.products), left.outer // WGMMA_M
    if not method.on_wgmma:
        read = (left.bytes() + left.outer // rows * 4 * right.bytes()) / cost.LINE_BYTES
        return cost.Step(
            products / HOPPER_F64.rate,
            read,
            *feeding(sides, factors),
            lone_fragments=read * (consumers == 1),
            is_long=True,
        )
    width, lines = _chunk_width(method, rows, right.outer), len(method.products) * method.depth * method.size / 128
    chunks = blocks * right.outer // width
    read = chunks * lines * width + (2 * left.outer if method.splits_late else chunks * lines * WGMMA_M)
    idle = method.promotes * chunks * (1 + width / 256 + 2 * method.splits_late)
    cycles, is_lone = products * method.size / 2 / WGMMA_RATE, consumers == 1
    step = cost.Step(cycles, read, *feeding(sides, factors), is_lone=is_lone, is_long=method.splits)
    return step._replace(lone_promotions=idle) if is_lone else step._replace(promotions=idle)


def _shares_scales(scale: Access, width: int) -> bool:
    """Whether one scale serves a whole chunk, provided that it starts on a multiple of its width."""
    return scale.row_stride == 0 or scale.block[0] % width == 0


class Scales:
    """Those of a, or of b transposed, which has `extent` rows, from the row `first` and the depth `start` on."""

    def __init__(self, factor: Tensor, extent: Value, first: Value, start: Value | int = 0) -> None:
        self._scale, self._last, self._first, self._start = factor.scale, extent - 1, first, start

    def of_rows(self, depth: Value, top: int) -> Value | None:
        """For a fragment of sums."""
        k = depth.k
        if self._scale is None:
            return None
        return k.vector([self._read(k.lane // 4 + top + more, depth) for more in (0, 8)]).repeat(2)

    def of_columns(self, depth: Value, left: int, width: int) -> list[Value] | None:
        """For each fragment of a chunk."""
        k = depth.k
        if self._scale is None:
            return None
        if _shares_scales(self._scale.access, width):
            return [self._read(left, depth)] * (width // 8)
        pairs = ([self._read(k.lane % 4 * 2 + left + i + j, depth) for j in (0, 1)] for i in range(0, width, 8))
        return [k.vector(pair * 2) for pair in pairs]

    def _read(self, row: Value | int, depth: Value) -> Value:
        assert self._scale is not None
        return self._scale.read(depth.k.minimum(self._first + row, self._last), depth + self._start, 1, f32)


class Consumer:
    """It sums `rows` of the left tiles, from `row` on, times all the columns of the right ones."""

    def __init__(self, ring: TensorRing, row: Value | int, rows: int, narrowing: Narrowing | None = None) -> None:
        k, (left, right), method = ring.k, ring.sides, ring.sides[0].method
        self._k, self._ring, self._method, self._row, self._rows = k, ring, method, row, rows
        self._warp_row, self._narrowing = row + k.wave % 4 * 16, narrowing
        self._tops, self._columns = range(0, rows, WGMMA_M), right.outer
        self._width = _chunk_width(method, rows, self._columns)
        if method.on_wgmma:
            types = method.types if method.splits else (left.staging.dtype, right.staging.dtype)
            self._sums = Accumulator(k, types, 1 if method.promotes else len(self._tops), self._width)

    def multiply(
        self,
        steps: Value,
        scales: tuple[Scales, Scales],
        issued: Callable[[], None] = lambda: None,
        wanted: Value | None = None,
    ) -> Blocks:
        """The sums over so many steps. `issued` runs once the tensor cores are free for others.

        Unless they are `wanted`, it only lets the stages pass, and the sums hold anything.
        """
        if wanted is not None:
            with self._k.when(~wanted & (steps > 0)):
                for _ in self._k.range(0, steps):
                    self._ring.release(self._ring.await_stage())
                issued()
            steps = self._k.select(wanted, steps, 0)
        if not self._method.on_wgmma:
            return doubles.DoubleConsumer(self._ring, self._warp_row, self._rows).multiply(steps)
        return self._promoting(steps, scales, issued) if self._method.promotes else self._straight(steps, issued)

    def _straight(self, steps: Value, issued: Callable[[], None]) -> Blocks:
        k, ring, sums, narrowing = self._k, self._ring, self._sums, self._narrowing
        lefts, rights = ring.describing(0, self._row), ring.describing(1)

        def loop(width: int = 0) -> None:
            previous = k.variable(k.index(0))
            for step in k.range(0, steps):
                stage = ring.await_stage()
                (left,), (right,) = lefts(stage), rights(stage)
                if narrowing and not width:
                    sums.multiply_narrowed(left, right, narrowing, add=step > 0)
                else:
                    sums.multiply([(left, right)], add=step > 0, width=width)
                sums.await_batches(in_flight=1)  # one batch stays in flight while the next stage is awaited
                ring.release(previous.value, where=step > 0)
                previous.value = stage
            issued()
            sums.settle()
            ring.release(previous.value)

        # With a way round the loop that still led to the wait, ptxas would run one wgmma at a time.
        with k.when(steps > 0):
            if narrowing and prod(side.outer for side in ring.sides) <= _BRIEF_STEP:
                narrowing.branch(loop)
            else:
                loop()
        return sums.fragments()

    def _promoting(self, steps: Value, scales: tuple[Scales, Scales], issued: Callable[[], None]) -> Blocks:
        """While this warpgroup adds a chunk to its totals, the tensor cores work for the other."""
        k, ring, sums, starts = self._k, self._ring, self._sums, range(0, self._columns, self._width)
        totals = {top: [k.variable(k.constant(0, f32, 4)) for _ in range(self._columns // 8)] for top in self._tops}
        lefts_of, rights_of = (
            self._split_rows if self._method.splits_late else self._described_rows(),
            ring.describing(1),
        )
        for step in k.range(0, steps):
            # They are asked for early, as they come from afar.
            of_rows = {top: scales[0].of_rows(step * self._method.depth, top) for top in self._tops}
            of_columns = {left: scales[1].of_columns(step * self._method.depth, left, self._width) for left in starts}
            stage = ring.await_stage()
            for top in self._tops:
                lefts = lefts_of(stage, top)
                for left in starts:
                    sums.multiply(self._pairs(lefts, [each.at(left) for each in rights_of(stage)]), add=None)
                    sums.settle()
                    if (top, left) == (self._tops[-1], starts[-1]):
                        ring.release(stage)
                    terms = [fragment.to(f32) for fragment in sums.fragments()[0]]
                    promote(totals[top][left // 8 :], terms, of_rows[top], of_columns[left])
        with k.when(steps > 0):
            issued()
        return [[total.value for total in block] for block in totals.values()]

    def _described_rows(self) -> Callable[[Value, int], Sequence[Left]]:
        planes = self._ring.describing(0, self._row)
        return lambda stage, top: [each.at(top) for each in planes(stage)]

    def _split_rows(self, stage: Value, top: int) -> Sequence[Left]:
        """The pieces of this warp's rows of f32, as fragments."""
        k, tile, memory = self._k, self._ring.sides[0].tile, self._ring.tile(0, stage)
        row, depth = self._warp_row + k.lane // 4, k.lane % 4 * 2

        def pair(down: int, across: int) -> Value:
            if tile.k_major:
                return (memory + tile.place(row, depth, down, across)).load(2, align=8)
            return k.vector([(memory + tile.place(row, depth, down, across + more)).load() for more in (0, 1)])

        starts = range(0, tile.depth, 16)
        fragments = [k.vector([pair(top + i, start + j) for j in (0, 8) for i in (0, 8)]) for start in starts]
        found, misses = zip(*map(pieces.split, fragments), strict=True)
        k.pointer("missed", i32, writable=True).store(1, where=reduce(or_, misses))
        # Pinned, so that they are ready ahead of wgmma's fence.
        return [[k.machine.pin(each.bitcast(u32)) for each in piece] for piece in zip(*found, strict=True)]

    def _pairs(self, lefts: Sequence[Left], rights: Sequence[Descriptor]) -> list[tuple[Left, Descriptor]]:
        return [(lefts[left], rights[right]) for left, right in self._method.products]


class Pingpong:
    """Consumer `me` of two that take whole tiles of so many steps in turn. Each calls the other when it is done."""

    def __init__(self, consumer: Consumer, ring: TensorRing, calls: Mbarriers, me: Value, steps: Value) -> None:
        self._consumer, self._ring, self._calls, self._me, self._steps = consumer, ring, calls, me, steps
        self._parity = ring.k.variable(me ^ 1)  # the first one's first turn needs no call
        ring.position.skip(me * steps)

    def multiply(self, scales: tuple[Scales, Scales], wanted: Value) -> Blocks:
        k, calls = self._ring.k, self._calls
        with k.when(self._steps > 0):
            calls.wait(self._me, self._parity.value)
        self._parity.value ^= 1
        blocks = self._consumer.multiply(
            self._steps, scales, lambda: calls.arrive(self._me ^ 1, where=k.lane == 0), wanted
        )
        self._ring.position.skip(self._steps)
        return blocks
