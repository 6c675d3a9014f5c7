"""The order in which a warpgroup multiplies the stages of the pipeline, and when it promotes its sums."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_

from tilewright.arrays.dtypes import f32, f64, i32, u32
from tilewright.builder import Pointer, Value
from tilewright.builder.hopper import WARPGROUP, WARPS, WGMMA_M, WGMMA_RATE, Accumulator, Left, Narrowing
from tilewright.kernels.gpu import cost, pieces
from tilewright.kernels.gpu.hopper import scales
from tilewright.kernels.gpu.hopper.loaders import TmaLoader
from tilewright.kernels.gpu.hopper.pipeline import Pipeline
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy
from tilewright.kernels.gpu.hopper.repacking import Pieces
from tilewright.kernels.gpu.hopper.scales import BlockScales
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.scaling import Promotion
from tilewright.matrix import Access
from tilewright.targets.nvidia.chips import HOPPER_F64

USUAL_REGISTERS = 232  # of a thread
_BRIEF_STEP = 64 * 128  # a jump would hold up the steps of a tile with so few sums

Blocks = list[list[Value]]  # for every 64 rows, a warp's 16 of them as 16x8 fragments of sums, from left to right
Issued = Callable[[], None]


@dataclass(frozen=True)
class Mainloop(ABC):
    """A warpgroup sums `rows` of the left operand's tiles, times the `columns` of the right one's."""

    policy: MainloopPolicy
    rows: int
    columns: int

    @abstractmethod
    def run(self, pipeline: Pipeline, tile: Tile, row: Value | int, issued: Issued = lambda: None) -> Blocks:
        """From `row` of the left tiles on. `issued` runs once the tensor cores are free for others, if it has steps."""

    def refusal(self, right: Access, registers: int = USUAL_REGISTERS) -> str | None:
        """Why a thread's registers do not suffice."""
        return None

    def grain(self, right: Access) -> int:
        """What the right operand's tiles must start on a multiple of; 0 if anything will do."""
        return self.columns if right.scale else 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def _tops(self) -> range:
        return range(0, self.rows, WGMMA_M)

    def step_cost(self, loaders: Sequence[TmaLoader], factors: Sequence[Pieces], cooperating: int) -> cost.Step:
        """When so many warpgroups multiply at a time."""
        loaded, requested = map(add, *(each.feeding(factors[each.factor]) for each in loaders))
        is_scaled = self.policy.promotes and any(pieces[0].scale for pieces in factors)
        return self._cost(
            loaders[0], loaders[1], cost.Step(0, 0, loaded, requested, is_scaled=is_scaled), is_lone=cooperating == 1
        )

    def _cost(self, left: TmaLoader, right: TmaLoader, step: cost.Step, *, is_lone: bool) -> cost.Step:
        policy, width = self.policy, self._chunk(right.outer)
        products = left.outer * right.outer * policy.depth * len(policy.products)
        chunks, lines = (
            left.outer // WGMMA_M * right.outer // width,
            len(policy.products) * policy.depth * policy.size / 128,
        )
        read = chunks * lines * width + (2 * left.outer if policy.splits_late else chunks * lines * WGMMA_M)
        idle = policy.promotes * chunks * (1 + width / 256 + 2 * policy.splits_late)
        cycles = products * policy.size / 2 / WGMMA_RATE
        step = step._replace(math_cycles=cycles, shared_lines=read)
        return step._replace(lone_promotions=idle) if is_lone else step._replace(promotions=idle)

    def _chunk(self, columns: int) -> int:
        """Those of so many columns that are summed at once."""
        return columns


@dataclass(frozen=True)
class PlainMainloop(Mainloop):
    """The tensor cores keep the sums to the end. One batch stays in flight while the next stage is awaited."""

    widths: Sequence[int] = ()  # among which a launch chooses, if it may sum fewer columns

    def run(self, pipeline: Pipeline, tile: Tile, row: Value | int, issued: Issued = lambda: None) -> Blocks:
        k, (a, b) = pipeline.k, pipeline.loaders
        sums = Accumulator(k, (a.tile.dtype, b.tile.dtype), len(self._tops), self.columns)
        lefts, rights = pipeline.describing(0, row), pipeline.describing(1)
        narrowing = Narrowing.to(self.widths, k.argument("width")) if len(self.widths) > 1 else None

        def loop(width: int = 0) -> None:
            previous = k.variable(k.index(0))
            for step in k.range(0, tile.steps):
                stage = pipeline.await_stage()
                (left,), (right,) = lefts(stage), rights(stage)
                if narrowing and not width:
                    sums.multiply_narrowed(left, right, narrowing, add=step > 0)
                else:
                    sums.multiply([(left, right)], add=step > 0, width=width)
                sums.await_batches(in_flight=1)
                pipeline.release(previous.value, where=step > 0)
                previous.value = stage
            issued()
            sums.settle()
            pipeline.release(previous.value)

        # With a way round the loop that still led to the wait, ptxas would run one wgmma at a time.
        with k.when(tile.steps > 0):
            if narrowing and a.outer * b.outer <= _BRIEF_STEP:
                narrowing.branch(loop)  # a whole loop for each width, which compiles slower
            else:
                loop()
        return sums.fragments()


@dataclass(frozen=True)
class PromotedMainloop(Mainloop):
    """Each step is summed from zero, and added to the totals in real f32, times any block scales.

    While this warpgroup adds a chunk to its totals, the tensor cores work for the other.
    """

    _SPARE = 40  # registers, beside the totals and the sums that are on their way to them

    def _needed(self, columns: int, width: int) -> int:
        return (self.rows * columns + WGMMA_M * width) // WARPGROUP + self._SPARE

    def _chunk(self, columns: int) -> int:
        """A tile too wide to hold twice is promoted in halves."""
        return columns // 2 if self._needed(columns, columns) > USUAL_REGISTERS else columns

    def refusal(self, right: Access, registers: int = USUAL_REGISTERS) -> str | None:
        width = self._chunk(self.columns)
        if self._needed(self.columns, width) > min(registers, USUAL_REGISTERS) or (width < self.columns and width % 64):
            return "it has no registers to promote its sums in"
        return None if scales.fit_registers(right, width) else "it has no registers for the scales of its columns"

    def run(self, pipeline: Pipeline, tile: Tile, row: Value | int, issued: Issued = lambda: None) -> Blocks:
        k, (a, b), width = pipeline.k, pipeline.loaders, self._chunk(self.columns)
        types = self.policy.types[a.factor], self.policy.types[b.factor]
        sums, starts = Accumulator(k, types, 1, width), range(0, self.columns, width)
        totals = {top: [k.variable(k.constant(0, f32, 4)) for _ in range(self.columns // 8)] for top in self._tops}
        lefts_of, rights_of = self._left_pieces(pipeline, row), pipeline.describing(1)
        if tile.operands.form.is_scaled:
            k.machine.await_earlier_kernels(k)
        with k.when(tile.steps > 0):
            row_scales = BlockScales.of_rows(tile, a.factor, self.policy.depth, row + k.wave % WARPS * 16, self._tops)
            column_scales = BlockScales.of_columns(tile, b.factor, self.policy.depth, starts)
            for step in k.range(tile.first, tile.first + tile.steps):
                of_columns = {left: column_scales.for_columns(step, left, width) for left in starts}
                stage = pipeline.await_stage()
                for top in self._tops:
                    lefts, of_rows = lefts_of(stage, top), row_scales.for_rows(step, top)
                    for left in starts:
                        rights = [each.at(left) for each in rights_of(stage)]
                        sums.multiply([(lefts[i], rights[j]) for i, j in self.policy.products], add=None)
                        promotion = Promotion(of_rows, of_columns[left])  # while the tensor cores work
                        if is_last := (top, left) == (self._tops[-1], starts[-1]):
                            row_scales.advance(step)
                            column_scales.advance(step)
                        sums.settle()
                        if is_last:
                            pipeline.release(stage)
                        promotion.add(totals[top][left // 8 :], [each.to(f32) for each in sums.fragments()[0]])
            issued()
        return [[total.value for total in block] for block in totals.values()]

    def _left_pieces(self, pipeline: Pipeline, row: Value | int) -> Callable[[Value, int], Sequence[Left]]:
        """A function of a stage, and of a block's first row."""
        described = pipeline.describing(0, row)
        return lambda stage, top: [each.at(top) for each in described(stage)]


@dataclass(frozen=True)
class SplitF32Mainloop(PromotedMainloop):
    """Each warp splits its rows of f32 into bf16 pieces, which wgmma takes from its registers."""

    _SPARE = 80

    def _left_pieces(self, pipeline: Pipeline, row: Value | int) -> Callable[[Value, int], Sequence[Left]]:
        k, tile = pipeline.k, pipeline.loaders[0].tile
        mine, depth = row + k.wave % WARPS * 16 + k.lane // 4, k.lane % 4 * 2

        def pair(memory: Pointer, down: int, across: int) -> Value:
            if tile.k_major:
                return (memory + tile.place(mine, depth, down, across)).load(2, align=8)
            return k.vector([(memory + tile.place(mine, depth, down, across + more)).load() for more in (0, 1)])

        def split(stage: Value, top: int) -> Sequence[Left]:
            memory, starts = pipeline.tile(0, stage), range(0, tile.depth, 16)
            fragments = [k.vector([pair(memory, top + i, at + j) for j in (0, 8) for i in (0, 8)]) for at in starts]
            found, misses = zip(*map(pieces.split, fragments), strict=True)
            k.pointer("missed", i32, writable=True).store(1, where=reduce(or_, misses))
            # Pinned, so that they are ready ahead of wgmma's fence.
            return [[k.machine.pin(each.bitcast(u32)) for each in piece] for piece in zip(*found, strict=True)]

        return split


@dataclass(frozen=True)
class F64Mainloop(Mainloop):
    """wgmma has no f64, so each warp reads fragments of its 16 rows of every 64, and multiplies them with mma.sync."""

    _SPARE = 64  # registers for fragments and addresses

    def refusal(self, right: Access, registers: int = USUAL_REGISTERS) -> str | None:
        fits = 2 * self.rows * self.columns // WARPGROUP + self._SPARE <= registers
        return None if fits else "it has no registers for sums of f64"

    def _cost(self, left: TmaLoader, right: TmaLoader, step: cost.Step, *, is_lone: bool) -> cost.Step:
        read = (left.bytes + left.outer // self.rows * WARPS * right.bytes) / cost.LINE_BYTES
        cycles = left.outer * right.outer * self.policy.depth / HOPPER_F64.rate
        return step._replace(math_cycles=cycles, shared_lines=read, lone_fragments=read * is_lone)

    def run(self, pipeline: Pipeline, tile: Tile, row: Value | int, issued: Issued = lambda: None) -> Blocks:
        k, (left, right), columns = pipeline.k, pipeline.loaders, range(0, self.columns, HOPPER_F64.n)
        sums = [[k.variable(k.constant(0, f64, 4)) for _ in columns] for _ in self._tops]
        mine = row + k.wave % WARPS * 16
        for _ in k.range(0, tile.steps):
            stage = pipeline.await_stage()
            a, b = pipeline.tile(0, stage), pipeline.tile(1, stage)
            for turn in range(self.policy.depth // HOPPER_F64.k):
                halves = [[self._pair(left, a, mine, top + more, turn) for more in (0, 8)] for top in self._tops]
                lefts = [upper.shuffle([0, 2, 1, 3], lower) for upper, lower in halves]
                for index, column in enumerate(columns):
                    fragment = self._pair(right, b, k.index(0), column, turn)
                    for block, each in zip(sums, lefts, strict=True):
                        block[index].value = HOPPER_F64(each, fragment, block[index].value)
            pipeline.release(stage)
        return [[each.value for each in block] for block in sums]

    def _pair(self, loader: TmaLoader, tile: Pointer, first: Value, more: int, turn: int) -> Value:
        """This lane's two values of k, in its one of the eight rows from `first + more` on.

        k may be renumbered as long as both operands agree. These orders meet no bank twice, however a tile lies.
        The two are not neighbours: ptxas would copy what one 16-byte load brought before every product.
        """
        k, quarter = tile.k, tile.k.lane % 4
        row, place = first + k.lane // 4, loader.tile.place
        if self.policy.parts == 1:
            depths = [quarter % 2 + 2 * (quarter ^ (2 * turn + step)) + quarter // 2 * 8 for step in (0, 1)]
            return k.vector([(tile + place(row, depth, more, 0)).load() for depth in depths])
        depth = 2 * quarter
        if loader.fold > 1:  # the two rows of a complex number take turns along one line
            row, depth, more = row // 2, 2 * depth + row % 2, more // 2
        return k.vector([(tile + place(row, depth, more, loader.fold * step)).load() for step in (0, 1)])
