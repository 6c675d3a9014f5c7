"""The streamed family: a few rows of a times a b whose rows are contiguous."""

from functools import partial

from tilewright.builder import Builder, Pointer, Value
from tilewright.integers import ceil_div
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.epilogue import BufferedEpilogue
from tilewright.kernels.cpu.family import BYTES_A_CYCLE, CLOCK, SKINNY_ROWS, Skinny, schedule_tiles
from tilewright.kernels.cpu.microkernel import RegisterTile
from tilewright.kernels.cpu.packing import packer_for
from tilewright.kernels.cpu.runs import prefetch_run, short_run_cycles, sweep
from tilewright.kernels.cpu.scheduler import Blocking, MacroTile
from tilewright.kernels.tensor import Tensor
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import KernelSpec, Schedule

_KC = 16  # rows of b that are read side by side
_AHEAD_BYTES = 256
_SUMS_BYTES = 96 << 10


class Streamed(Skinny):
    @property
    def name(self) -> str:
        return f"streamed_{self.mr}x{self.vectors}v"

    def arithmetic(self, form: Form, chip: Cpu) -> Arithmetic:
        return Arithmetic.widening(form, chip)

    def layout_refusal(self, problem: Gemm) -> str | None:
        return None if problem.form.b.column_stride == 1 else "the larger operand must be contiguous along M or N"

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        problem, arithmetic = self.oriented(problem), self.arithmetic(problem.form, chip)
        stored, nr = problem.form.b.dtype, self.vectors * arithmetic.lanes
        fetching = self.vectors * (0.5 + 0.5 * stored.is_narrow)  # each panel of a reads and widens b anew
        step = arithmetic.step_cycles(self.mr, self.vectors) + fetching
        adding = self.mr * arithmetic.parts * self.vectors + 10
        strip = step * problem.k + adding * (ceil_div(problem.k, _KC) + 1)
        edge = short_run_cycles(stored, nr, chip) * problem.k * (problem.n % nr > 0)
        cycles = ceil_div(problem.m, self.mr) * (ceil_div(problem.n, nr) * strip + edge)
        cycles += problem.m * (problem.k + problem.n * (problem.form.out.column_stride != 1)) + 300
        return (problem.batch * cycles + 0.5 * problem.bytes_moved / BYTES_A_CYCLE) / CLOCK

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        seconds, problem = self.seconds(problem.evened, chip, splits), self.oriented(problem)
        dtype = problem.form.accumulator
        nr = self.vectors * chip.lanes(dtype)
        widest = max(_SUMS_BYTES // dtype.size // max(problem.evened.m, 4), nr)
        blocking = Blocking(self.mr, nr, SKINNY_ROWS, widest, edge_cost=(16, 8))
        kernel = KernelSpec(streamed_gemm, (problem.form.unaligned, self, chip))
        return schedule_tiles(kernel, problem, blocking, splits, seconds)


def streamed_gemm(k: Builder, form: Form, instance: Streamed, chip: Cpu) -> None:
    """A few rows of b at a time are swept from left to right. Each strip of them serves every micro-panel of a."""
    for tile in MacroTile.each(k, form):
        _multiply(tile, instance, chip)


def _multiply(tile: MacroTile, instance: Streamed, chip: Cpu) -> None:
    k, form = tile.row.k, tile.operands.form
    arithmetic = instance.arithmetic(form, chip)
    mr, nr, lanes = instance.mr, instance.vectors * arithmetic.lanes, arithmetic.lanes
    epilogue = BufferedEpilogue(tile, lanes)
    packer = packer_for(tile.operands.a)(k, "a panels", arithmetic.left, mr, SKINNY_ROWS, _KC)

    def load_row(b: Tensor, step: Value, left: Value | None) -> list[Value]:
        prefetch_run(b.at(step, _AHEAD_BYTES // form.b.dtype.size), nr)
        runs = range(0, nr, lanes)
        return [b.read(step, more, lanes, arithmetic.sums, None if left is None else left - more) for more in runs]

    def strip(b: Tensor, buffer: Pointer, start: Value, depth: Value, column: Value, left: Value | None) -> None:
        b = b.starting_at(start, column)
        for row in k.range(0, tile.rows, mr):
            sums = RegisterTile(k, arithmetic, mr, instance.vectors)
            for step in k.range(0, depth):
                sums.multiply_add(packer.column(packer.panel(row), step), load_row(b, step, left))
            sums.add_into(buffer + row * epilogue.pitch + column, epilogue.pitch, is_first=start == 0)

    for a, b, buffer in epilogue.passes():
        for start, depth in tile.k_blocks(_KC):
            packer.pack(a.starting_at(0, start), tile.rows, depth)
            sweep(k, tile.columns, nr, partial(strip, b, buffer, start, depth))
    epilogue.finish()


_REGISTER_TILES = (1, 8), (2, 4), (3, 2), (4, 3), (6, 2), (4, 4), (8, 3), (8, 1)
INSTANCES = tuple(Streamed(mr, vectors) for mr, vectors in _REGISTER_TILES)
