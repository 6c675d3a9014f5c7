"""The family for a CPU's matrix unit: the packed family's loops, around the unit's own microkernel."""

from dataclasses import dataclass
from functools import partial

from tilewright.arrays.dtypes import bf16, f32, i32
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.values import add
from tilewright.formats.format import CHUNK
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.arithmetic import Words
from tilewright.kernels.cpu.epilogue import BufferedEpilogue
from tilewright.kernels.cpu.family import CLOCK, Blocked, schedule_tiles
from tilewright.kernels.cpu.packing import ColumnPacker, Packer, RowPacker, TurningPacker
from tilewright.kernels.cpu.runs import CACHE_LINE, prefetch_run
from tilewright.kernels.cpu.scheduler import Blocking, MacroTile
from tilewright.kernels.cpu.underflow import would_flush
from tilewright.kernels.numerics import Numerics, numerics_for
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.host.matrix_units import MatrixUnit
from tilewright.targets.launch import KernelSpec, Schedule

_KC_BYTES = 1024  # a micro-panel of a then stays in the first-level cache
_MAX_MC, _MAX_NC = 512, 4096


def _unit_for(form: Form, chip: Cpu) -> MatrixUnit | None:
    plain = form.decoded  # quantised weights may be rounded to the other factor's bf16, as on a GPU
    if plain.a.is_encoded or plain.b.is_encoded:
        return None
    takes_bf16 = Numerics((bf16, bf16)) in numerics_for(*plain.types) and plain.accumulator is f32
    sums = i32 if plain.accumulator is i32 else f32 if takes_bf16 else None
    return next((unit for unit in chip.matrix_units if unit.sums is sums), None)


def matrix_gemm(k: Builder, form: Form, unit: MatrixUnit, chip: Cpu) -> None:
    for tile in MacroTile.each(k, form):
        _multiply(tile, unit, chip)


def _multiply(tile: MacroTile, unit: MatrixUnit, chip: Cpu) -> None:
    k, form, mr, nr, lanes = tile.row.k, tile.operands.form, unit.mr, unit.nr, chip.lanes(unit.sums)
    may_flush = unit.operand is bf16 and max(form.decoded.a.dtype.size, form.decoded.b.dtype.size) > 1
    words, kc = (
        Words(unit.operand, unit.word, chip.lanes(unit.word), may_flush=may_flush),
        _KC_BYTES // unit.operand.size,
    )
    for_a = ColumnPacker if not unit.a_by_rows else RowPacker if form.a.row_major else TurningPacker
    epilogue, block_columns = BufferedEpilogue(tile, lanes), round_up(unit.cache_bytes // 2 // _KC_BYTES, nr)
    a, b = for_a(k, "a panels", words, mr, _MAX_MC, kc), ColumnPacker(k, "b panels", words, nr, block_columns, kc)
    sums = k.shared("register tile", unit.sums, mr * nr, align=CACHE_LINE)

    def register_tile(row: Value, column: Value, steps: Value, target: Pointer, is_first: Value) -> None:
        by_unit = partial(unit.multiply, a.panel(row), a.spacing, b.panel(column), steps, sums)
        for down in k.range(0, mr):  # they arrive while the unit works
            prefetch_run(target + down * epilogue.pitch, nr, level=1)
        if may_flush:
            k.branch(is_tiny, partial(_by_fmas, unit, words, a, row, b.panel(column), steps, sums), by_unit)
        else:
            by_unit()
        for down in k.range(0, mr):
            for across in range(0, nr, lanes):
                place, run = target + down * epilogue.pitch + across, (sums + down * nr + across).load(lanes)
                place.store(k.select(is_first, run, add(run, place.load(lanes))))

    for a_source, b_source, buffer in epilogue.passes():
        for start, depth in tile.k_blocks(kc, max(CHUNK, unit.grain * words.depth)):
            filled = k.ceil_div(depth, words.depth)
            steps = k.ceil_div(filled, unit.grain) * unit.grain  # whose padding a's packer fills with zeros itself
            stores = (start + depth >= tile.depth) & epilogue.needs_one_pass
            a.pack(a_source.starting_at(0, start), tile.rows, depth, fetch_ahead=True)
            for first in k.range(0, tile.columns, block_columns):
                columns = k.minimum(block_columns, tile.columns - first)
                b.pack(b_source.starting_at(start, first).transposed, columns, depth, fetch_ahead=True)
                b.clear(columns, filled, steps)
                is_tiny = would_flush(a.least.biased(), b.least.biased()) if may_flush else depth < 0
                with unit.in_use(k):
                    for row in k.range(0, tile.rows, mr):
                        left, right = tile.wanted_columns(row, mr, first, columns)
                        # Sums that are stored at once all pass through the same rows, which stay in the cache.
                        held = buffer + k.select(stores & (start == 0), 0, row * epilogue.pitch + first)
                        for column in k.range(left // nr * nr, right, nr):
                            register_tile(row, column, steps, held + column, start == 0)
                        with k.when(stores):
                            epilogue.store(held, row, first, k.minimum(tile.rows - row, mr), columns)
    epilogue.finish(stored_early=True)


def _by_fmas(unit: MatrixUnit, words: Words, a: Packer, row: Value, b: Pointer, steps: Value, out: Pointer) -> None:
    """What the unit's microkernel does, for panels with values that it would flush."""
    k, (down_step, along_step) = row.k, (a.spacing, 1) if unit.a_by_rows else (1, unit.mr)
    for down in k.range(0, unit.mr):
        total = k.variable(k.constant(0, f32, unit.nr))
        for step in k.range(0, steps):
            left = (a.panel(row) + down * down_step + step * along_step).load().bitcast(bf16).to(f32)
            right = (b + step * unit.nr).load(unit.nr).bitcast(bf16).to(f32)
            for place in range(words.depth):
                total.value = k.fma(left[place], right[place :: words.depth], total.value)
        (out + down * unit.nr).store(total.value)


@dataclass(frozen=True)
class OnMatrixUnit(Blocked):
    family: str

    decoding_site = "as its panels are packed"

    @property
    def name(self) -> str:
        return f"{self.family}_{self.mr}x{self.vectors}"

    def refusal(self, problem: Gemm, chip: Cpu) -> str | None:
        return None if _unit_for(problem.form, chip) else "the matrix unit takes int8, and what bf16 holds"

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        return problem.form.accumulator is i32

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        """From the instructions' published rates, by which AMX's picks were the fastest on an Emerald Rapids."""
        unit = _unit_for(problem.form, chip)
        assert unit is not None
        rows, columns = round_up(problem.m, unit.mr), round_up(problem.n, unit.nr)
        steps = round_up(ceil_div(problem.k * unit.operand.size, unit.word.size), unit.grain)
        adding = 2 * unit.mr * unit.nr / chip.lanes(unit.sums) * ceil_div(steps * unit.word.size, _KC_BYTES)
        multiplying = rows * columns / (unit.mr * unit.nr) * (steps * unit.step_cycles + adding + 50)
        copied = steps * unit.word.size * (rows * ceil_div(problem.n, 1024) + columns * ceil_div(problem.m, _MAX_MC))
        decoding = 8 if problem.is_encoded else 1  # it has no vector decoder
        return problem.batch * (multiplying * (0.5 if problem.triangle else 1) + decoding * copied / 5.5 + 1000) / CLOCK

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        unit = _unit_for(problem.form, chip)
        assert unit is not None
        kernel = KernelSpec(matrix_gemm, (problem.form.unaligned, unit, chip))
        blocking = Blocking(unit.mr, unit.nr, _MAX_MC, _MAX_NC, edge_cost=(unit.nr, unit.mr))
        return schedule_tiles(kernel, problem, blocking, splits, self.seconds(problem.evened, chip, splits))


def instances_for(chip: Cpu) -> tuple[OnMatrixUnit, ...]:
    return tuple(dict.fromkeys(OnMatrixUnit(unit.mr, unit.nr, unit.family) for unit in chip.matrix_units))
