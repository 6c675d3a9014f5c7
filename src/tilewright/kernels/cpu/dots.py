"""The dot-product family: vectors run along k, for a few rows of a times a b whose columns are contiguous."""

from dataclasses import replace

from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.values import add
from tilewright.integers import ceil_div
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.decoding import decoder_for
from tilewright.kernels.cpu.epilogue import BufferedEpilogue
from tilewright.kernels.cpu.family import BYTES_A_CYCLE, CLOCK, SKINNY_ROWS, Skinny, schedule_tiles
from tilewright.kernels.cpu.lines import DecodingLineLoader, LineLoader
from tilewright.kernels.cpu.microkernel import RegisterTile
from tilewright.kernels.cpu.packing import RowPacker
from tilewright.kernels.cpu.scheduler import Blocking, MacroTile
from tilewright.kernels.cpu.underflow import LeastExponent, would_flush
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import KernelSpec, Schedule

_PANEL_BYTES = 16 << 10  # of a's rows in a block of K, where there are few enough to stay in the first-level cache
_LEAST_ROW_BYTES = 2048
_LEAST_CODED_ROW_BYTES = 8192  # a quantised b's lines are short, and decoding leaves time to fetch a from further off


class Dots(Skinny):
    @property
    def name(self) -> str:
        return f"dots_{self.mr}x{self.vectors}"

    def arithmetic(self, form: Form, chip: Cpu) -> Arithmetic:
        """Making up for unsigned factors would cost as much as another row, and rounding decoded values more."""
        if form.a.is_encoded or form.b.is_encoded:
            return Arithmetic.widening(form, chip)
        return Arithmetic.fastest(form, chip, signed=True)

    def layout_refusal(self, problem: Gemm) -> str | None:
        return None if problem.form.b.row_stride == 1 else "the larger operand must be contiguous along K"

    def _kc(self, problem: Gemm, chip: Cpu) -> int:
        least = _LEAST_CODED_ROW_BYTES if problem.form.b.is_encoded else _LEAST_ROW_BYTES
        row_bytes = max(_PANEL_BYTES >> (problem.m - 1).bit_length(), least)
        return row_bytes // self.arithmetic(problem.form, chip).left.value.size

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        problem, arithmetic = self.oriented(problem), self.arithmetic(problem.form, chip)
        run, rows = arithmetic.lanes * arithmetic.depth, self.mr * arithmetic.parts
        tiles = ceil_div(problem.m, self.mr) * ceil_div(problem.n, self.vectors)
        reducing = (4 * self.mr * self.vectors + 20) * max(ceil_div(problem.k, self._kc(problem, chip)), 1)
        loads = rows + 2 * self.vectors  # prefetches count
        step = max(rows * self.vectors * arithmetic.slots, loads, 8) / 2 + 0.1 * loads
        if arithmetic.may_flush and (self.mr + 1) * self.vectors + 3 > chip.registers:
            step *= 1.5  # watching b for tiny values takes two more registers, so sums are spilled
        if decoder := decoder_for(problem.form.b, arithmetic.sums, chip):
            step += self.vectors * decoder.cycles
            if self.vectors > 4 or (self.mr + decoder.registers) * self.vectors + 4 > chip.registers:
                step *= 1.5  # addresses or vectors are spilled
        cycles = tiles * (step * ceil_div(problem.k, run) + reducing)
        cycles += problem.m * problem.k * (2 / run if problem.form.a.column_stride == 1 else 2) + 300
        exposed = 1 if self.mr == 1 < problem.m else 0.5  # a one-row tile does not fetch b behind its work
        return (problem.batch * cycles + exposed * problem.bytes_moved / BYTES_A_CYCLE) / CLOCK

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        seconds, problem = self.seconds(problem.evened, chip, splits), self.oriented(problem)
        blocking = Blocking(self.mr, self.vectors, SKINNY_ROWS, 256, edge_cost=(4, 8))
        kernel = KernelSpec(dots_gemm, (problem.form.unaligned, self, chip))
        return schedule_tiles(kernel, problem, blocking, splits, seconds, kc=self._kc(problem.evened, chip))


def dots_gemm(k: Builder, form: Form, instance: Dots, chip: Cpu) -> None:
    """Each sum builds up in a vector of its own, whose elements are added at the end of a block of K."""
    for tile in MacroTile.each(k, form):
        _multiply(tile, instance, chip)


def _multiply(tile: MacroTile, instance: Dots, chip: Cpu) -> None:
    k, form = tile.row.k, tile.operands.form
    arithmetic = instance.arithmetic(form, chip)
    mr, nr, words = instance.mr, instance.vectors, arithmetic.right
    epilogue = BufferedEpilogue(tile, words.lanes)
    decoder, kc = decoder_for(form.b, arithmetic.sums, chip), _PANEL_BYTES // words.value.size
    loader = DecodingLineLoader(k, words, decoder, nr, kc) if decoder else LineLoader(k, words)
    packer = RowPacker(k, "a rows", replace(arithmetic.left, order=loader.words.order), mr, SKINNY_ROWS, kc)

    def multiply(way: Arithmetic, panel: Pointer) -> list[Value]:
        """A tile's sums over a block of K. No packer sees b, so if it proves to have tiny values they are redone."""
        sums, least = RegisterTile(k, way, mr, nr), LeastExponent(k, words, words.lanes)

        def step(first: Value, rights: list[Value]) -> None:
            sums.multiply_add(packer.column(panel, first // words.depth), rights, words.lanes)

        loader.sweep(step, least)
        rows = [k.variable(k.vector([_add_up(each) for each in vectors])) for vectors in sums.totals()]
        if way.may_flush and not way.is_emulated:
            with k.when(would_flush(packer.least.biased(), least.biased())):
                for held, again in zip(rows, multiply(way.emulated, panel), strict=True):
                    held.value = again
        return [held.value for held in rows]

    for a, b, buffer in epilogue.passes():
        b = b.transposed
        for start, depth in tile.k_blocks(k.argument("kc"), loader.grain):
            packer.pack(a.starting_at(0, start), tile.rows, depth, fetch_ahead=True)
            for column in k.range(0, tile.columns, nr):
                lines = [b.starting_at(k.minimum(column + more, tile.columns - 1), start) for more in range(nr)]
                # What is read next: the following columns, or after the last of them the next block of the first.
                is_last, length = column + nr >= tile.columns, depth // b.access.block[1]
                loader.load(
                    lines, depth, k.select(~is_last, k.index(nr * b.row_stride), length - column * b.row_stride)
                )
                for row in k.range(0, tile.rows, mr):
                    for down, totals in enumerate(multiply(arithmetic, packer.panel(row))):
                        place = buffer + (row + down) * epilogue.pitch + column
                        place.store(k.select(start == 0, totals, add(totals, place.load(nr))))
    epilogue.finish()


def _add_up(vector: Value) -> Value:
    while vector.width > 1:
        vector = add(vector[: vector.width // 2], vector[vector.width // 2 :])
    return vector


_REGISTER_TILES = (1, 2), (1, 4), (1, 8), (2, 2), (2, 4), (3, 3), (3, 6), (4, 2), (4, 3), (4, 4), (4, 6)
INSTANCES = tuple(Dots(mr, vectors) for mr, vectors in _REGISTER_TILES)
