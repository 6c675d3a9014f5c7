"""The packed family: both factors are copied into cache-sized panels, which a microkernel sweeps."""

from dataclasses import dataclass
from functools import partial

from tilewright.builder import Builder, Pointer, Value
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.blocks import CLOCK, Block, Blocking, automatic_splits
from tilewright.kernels.cpu.microkernel import RegisterTile
from tilewright.kernels.cpu.panels import PassingPanels, RightPanels, left_panels_for
from tilewright.kernels.cpu.runs import prefetch_run, short_run_cycles, unrolled
from tilewright.kernels.cpu.underflow import would_flush
from tilewright.kernels.instance import Instance
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import Kernel, Schedule

_DEPTH_BYTES = 2048  # of k in a turn: a panel of a then fills under half of the first-level cache
_BLOCK_COLUMNS = 4096
_DEEP_BYTES = 256  # of k; with less, the panels stay near the core, and fetching them ahead only costs time
_L2_VECTOR_CYCLES = 2.4  # between vectors that stream from the second-level cache


@dataclass(frozen=True)
class Packed(Instance[Cpu]):
    rows: int
    vectors: int

    @property
    def name(self) -> str:
        return f"packed_{self.rows}x{self.vectors}v"

    def refusal(self, problem: Gemm, chip: Cpu) -> str | None:
        return Arithmetic.fastest(problem.form, chip).register_refusal(self.rows, self.vectors)

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        return True

    def split_choices(self, problem: Gemm, chip: Cpu) -> tuple[int]:
        return (automatic_splits(problem),)

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        arithmetic = Arithmetic.fastest(problem.form, chip)
        lanes, steps = arithmetic.lanes, ceil_div(problem.k, arithmetic.depth)
        down, across = ceil_div(problem.m, self.rows), ceil_div(problem.n, self.vectors * lanes)
        step = max(arithmetic.step_cycles(self.rows, self.vectors), self.vectors * _L2_VECTOR_CYCLES)
        multiplying = down * across * (step * steps + 3 * self.rows * self.vectors + 20)
        rows, columns = down * self.rows, across * self.vectors * lanes
        most_rows = left_panels_for(problem.form.a, arithmetic, _is_deep(problem, arithmetic)).most_rows
        copied = steps * (rows * ceil_div(problem.n, 1024) + columns * ceil_div(problem.m, most_rows))
        edge = short_run_cycles(problem.b.dtype, self.vectors * lanes, chip) * problem.k * (columns > problem.n)
        packing = copied * problem.form.accumulator.size / 5.5 + edge * problem.b.row_major
        return problem.batch * (multiplying + packing + 300) / CLOCK

    def span(self, arithmetic: Arithmetic) -> int:
        """The columns of b that are packed at once. They fill half of the second-level cache."""
        width = self.vectors * arithmetic.lanes
        return round_up(arithmetic.chip.cache_bytes // 2 // _DEPTH_BYTES - width // 2, width)

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        arithmetic = Arithmetic.fastest(problem.form, chip)
        lanes, is_deep = arithmetic.lanes, _is_deep(problem, arithmetic)
        left = left_panels_for(problem.form.a, arithmetic, is_deep)
        # Where spans share no packing, a tall one is work enough for a block, and more blocks even out the threads.
        spans = max(left.most_rows // problem.m, 1) if left is PassingPanels else _BLOCK_COLUMNS
        most = left.most_rows, min(spans * self.span(arithmetic), _BLOCK_COLUMNS)
        blocking = Blocking((self.rows, self.vectors * lanes), most, edge_cost=(left.copy_cost * lanes, 1.5 * lanes))
        kernel = Kernel(packed_gemm, (problem.form.unaligned, self, chip, is_deep))
        return blocking.schedule(kernel, problem, splits, self.seconds(problem, chip, splits))


def _is_deep(problem: Gemm, arithmetic: Arithmetic) -> bool:
    return problem.k * arithmetic.left.value.size > _DEEP_BYTES


def packed_gemm(k: Builder, form: Form, tile: Packed, chip: Cpu, is_deep: bool) -> None:
    """A panel of a stays in the first-level cache while a span of b streams past it from the second."""
    arithmetic = Arithmetic.fastest(form, chip)
    most, width = _DEPTH_BYTES // arithmetic.left.value.size, tile.vectors * arithmetic.lanes
    block, span = Block(k, form, arithmetic.lanes), tile.span(arithmetic)
    a = left_panels_for(form.a, arithmetic, is_deep)(k, block.a, arithmetic, tile.rows, most)
    b = RightPanels(k, arithmetic, width, span, most, is_deep)

    def fetch_next_panel(row: Value, column: Value, step: Value) -> None:
        """The tiles of a span share out its rows."""
        share = ceil_div(tile.rows, span // width)
        last = k.minimum(row + 2 * tile.rows, block.rows) - 1
        for more in range(share) if is_deep else ():
            a.prefetch(k.minimum(row + tile.rows + column // width * share + more, last), step)

    def turn(start: Value, depth: Value) -> None:
        stores = (start + depth >= block.depth) & block.is_whole
        only_turn, steps = stores & (start == 0), k.ceil_div(depth, arithmetic.depth)

        def sweep_span(
            panel: Pointer, strip: Pointer, row: Value, first: Value, columns: Value, way: Arithmetic
        ) -> None:
            for column in k.range(0, columns, width):
                for down in range(tile.rows):
                    prefetch_run(strip + down * block.pitch + column, width)
                    with k.when(stores):
                        prefetch_run(block.out.at(row + down, first + column), width)
                sums = RegisterTile(k, way, tile.rows, tile.vectors, b.initial_sums(column))
                step = partial(sums.add_outer_product, a.packer, panel, partial(b.row, column))
                unrolled(steps, way.unroll, step, partial(fetch_next_panel, row, column))
                sums.add_into(strip + column, block.pitch, is_first=start == 0)

        a.start_turn(block.a.starting_at(0, start), block.rows, depth)
        for first in k.range(0, block.columns, span):
            columns = k.minimum(span, block.columns - first)
            b.fill(block.b.starting_at(start, first), columns, depth)
            for row in k.range(0, block.rows, tile.rows):
                # Sums that need no second turn all pass through the same few cache lines.
                panel, strip = a.panel(row), block.sums + k.select(only_turn, 0, row * block.pitch + first)
                sweep = partial(sweep_span, panel, strip, row, first, columns)
                if arithmetic.may_flush:
                    is_tiny = would_flush(a.packer.least.biased(), b.packer.least.biased())
                    k.branch(is_tiny, partial(sweep, arithmetic.emulated), partial(sweep, arithmetic))
                else:
                    sweep(arithmetic)
                with k.when(stores):
                    block.store(strip, row, first, k.minimum(tile.rows, block.rows - row), columns)

    for _ in block.passes(stores_whole=True):
        for start, depth in block.turns(most):
            turn(start, depth)


INSTANCES = (
    Packed(6, 4),
    Packed(8, 3),
    Packed(12, 2),
    Packed(6, 2),
    Packed(4, 3),
    Packed(8, 1),
    Packed(3, 4),
    Packed(3, 2),
)
