"""The dot-product family: vectors run along k, for a few rows of a times a b whose columns are contiguous."""

from dataclasses import dataclass

from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.values import add
from tilewright.integers import ceil_div
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.blocks import CLOCK, Block, Blocking
from tilewright.kernels.cpu.microkernel import RegisterTile
from tilewright.kernels.cpu.packing import PackedRows
from tilewright.kernels.cpu.runs import sweep
from tilewright.kernels.cpu.skinny import BYTES_A_CYCLE, MAX_ROWS, Skinny
from tilewright.kernels.cpu.underflow import LeastExponent, would_flush
from tilewright.kernels.tensor import Tensor
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import Kernel, Schedule

_PANEL_BYTES = 16 << 10  # of a's rows in a turn, where there are few enough to stay in the first-level cache
_LEAST_ROW_BYTES = 2048
_PAGE_BYTES = 4096  # the hardware's prefetcher does well on longer runs, and only needs help into each new page
_AHEAD_BYTES = 512


@dataclass(frozen=True)
class Dots(Skinny):
    @property
    def name(self) -> str:
        return f"dots_{self.rows}x{self.vectors}"

    def arithmetic(self, form: Form, chip: Cpu) -> Arithmetic:
        """Making up for unsigned factors would cost as much as another row."""
        return Arithmetic.fastest(form, chip, signed=True)

    def layout_refusal(self, problem: Gemm) -> str | None:
        return None if problem.form.b.row_stride == 1 else "the larger operand must be contiguous along K"

    def _turn(self, problem: Gemm, chip: Cpu) -> int:
        row_bytes = max(_PANEL_BYTES >> (problem.m - 1).bit_length(), _LEAST_ROW_BYTES)
        return row_bytes // self.arithmetic(problem.form, chip).left.value.size

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        problem, arithmetic = self.oriented(problem), self.arithmetic(problem.form, chip)
        run, rows = arithmetic.lanes * arithmetic.depth, self.rows * arithmetic.parts
        tiles = ceil_div(problem.m, self.rows) * ceil_div(problem.n, self.vectors)
        reducing = (4 * self.rows * self.vectors + 20) * max(ceil_div(problem.k, self._turn(problem, chip)), 1)
        loads = rows + 2 * self.vectors  # prefetches count
        step = max(rows * self.vectors * arithmetic.slots, loads, 8) / 2 + 0.1 * loads
        if arithmetic.may_flush and (self.rows + 1) * self.vectors + 3 > chip.registers:
            step *= 1.5  # watching b for tiny values takes two more registers, so sums are spilled
        cycles = tiles * (step * ceil_div(problem.k, run) + reducing)
        cycles += problem.m * problem.k * (2 / run if problem.form.a.column_stride == 1 else 2) + 300
        exposed = 1 if self.rows == 1 < problem.m else 0.5  # a one-row tile does not fetch b behind its work
        return (problem.batch * cycles + exposed * problem.bytes_moved / BYTES_A_CYCLE) / CLOCK

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        seconds, problem = self.seconds(problem, chip, splits), self.oriented(problem)
        blocking = Blocking((self.rows, self.vectors), (MAX_ROWS, 256), edge_cost=(4, 8))
        kernel = Kernel(dots_gemm, (problem.form.unaligned, self, chip))
        return blocking.schedule(kernel, problem, splits, seconds, turn=self._turn(problem, chip))


def dots_gemm(k: Builder, form: Form, tile: Dots, chip: Cpu) -> None:
    """Each sum builds up in a vector of its own, whose elements are added at the end of a turn."""
    arithmetic = tile.arithmetic(form, chip)
    words, run = arithmetic.right, arithmetic.lanes * arithmetic.depth
    block = Block(k, form, words.lanes)
    a = PackedRows(k, "a rows", arithmetic.left, tile.rows, MAX_ROWS, _PANEL_BYTES // words.value.size)

    def multiply(way: Arithmetic, panel: Pointer, lines: list[Tensor], ahead: Value, depth: Value) -> list[Value]:
        """A tile's sums over a turn. No packer sees b, so a tile that proves to have tiny values is done again."""
        sums, least = RegisterTile(k, way, tile.rows, tile.vectors), LeastExponent(k, words, words.lanes)

        def step(first: Value, left: Value | None) -> None:
            lefts = [panel + more * a.row_step + first // words.depth for more in range(tile.rows)]
            rights = [least.watch(words.of(line.read(0, first, run, words.value, left))) for line in lines]
            sums.multiply_add(lefts, rights, words.lanes)
            for line in lines:
                (line.at(0, first) + ahead).prefetch()

        sweep(depth, run, step)
        rows = [k.variable(k.vector([_add_up(each) for each in vectors])) for vectors in sums.totals()]
        if way.may_flush and not way.is_emulated:
            with k.when(would_flush(a.least.biased(), least.biased())):
                for held, again in zip(rows, multiply(way.emulated, panel, lines, ahead, depth), strict=True):
                    held.value = again
        return [held.value for held in rows]

    for _ in block.passes():
        b = block.b.transposed
        for start, depth in block.turns(k.argument("turn")):
            a.fill(block.a.starting_at(0, start), block.rows, depth, fetch_ahead=True)
            for column in k.range(0, block.columns, tile.vectors):
                lines = [
                    b.starting_at(k.minimum(column + more, block.columns - 1), start) for more in range(tile.vectors)
                ]
                # What is read next: the following columns, or after the last of them the next turn of the first.
                ahead = k.select(
                    column + tile.vectors < block.columns,
                    k.index(tile.vectors * b.row_stride),
                    depth - column * b.row_stride,
                )
                ahead = k.select(depth > _PAGE_BYTES // form.b.dtype.size, _AHEAD_BYTES // form.b.dtype.size, ahead)
                for row in k.range(0, block.rows, tile.rows):
                    for down, totals in enumerate(multiply(arithmetic, a.panel(row), lines, ahead, depth)):
                        place = block.sums + (row + down) * block.pitch + column
                        place.store(k.select(start == 0, totals, add(totals, place.load(tile.vectors))))


def _add_up(vector: Value) -> Value:
    while vector.width > 1:
        vector = add(vector[: vector.width // 2], vector[vector.width // 2 :])
    return vector


INSTANCES = (
    Dots(1, 4),
    Dots(1, 8),
    Dots(2, 2),
    Dots(2, 4),
    Dots(3, 3),
    Dots(3, 6),
    Dots(4, 2),
    Dots(4, 3),
    Dots(4, 4),
    Dots(4, 6),
)
