"""The tiled family: fragments, a multistage pipeline and any alignment, on every GPU."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod

from tilewright.arrays.dtypes import e2m1x2, e4m3, f64
from tilewright.arrays.view import ALIGNMENT
from tilewright.builder import Builder
from tilewright.builder.fragments import RepeatedInstruction, ScaledInstruction
from tilewright.builder.machine import StepWork
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.atom import MmaAtom, atom_for, scaled_atom, split_atom, widened_atom
from tilewright.kernels.gpu.buffered.pipeline import BufferedPipeline, Buffering, buffering_for, is_in_reach
from tilewright.kernels.gpu.epilogue import StagedEpilogue, staged_bytes
from tilewright.kernels.gpu.inputs import prefetch_inputs
from tilewright.kernels.gpu.loaders import operand_tiles
from tilewright.kernels.gpu.mainloop import LaggingMainloop, WaveMainloop
from tilewright.kernels.gpu.pieces import PIECES
from tilewright.kernels.gpu.pipeline import MultistagePipeline
from tilewright.kernels.gpu.scaled import ScaledMainloop
from tilewright.kernels.gpu.scheduler import Grid, SplitKScheduler, size_refusal
from tilewright.kernels.gpu.shifting import shifted, span_arguments
from tilewright.kernels.instance import Instance
from tilewright.kernels.operands import Operands
from tilewright.problem import Form, Gemm
from tilewright.targets.amd.chips import AmdGpu
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import KernelSpec, Schedule

_MAX_REGISTERS, _SPARE_REGISTERS = 255, 64  # a lane's; the spare ones hold addresses and the epilogue
_SPLITTING, _WIDENING, _DECODING = 5, 1.5, 3  # instructions for each element, beyond what the matrix unit hides


@dataclass(frozen=True)
class TiledConfig:
    """All that follows from an instance, a form and a chip."""

    tile: tuple[int, int, int]
    waves: tuple[int, int, int]  # how many share the tile along m, n and k
    atom: MmaAtom
    stages: int
    bands: int  # the sums leave in this many turns, where shared memory cannot hold them all
    chiplets: int
    lags: bool  # whether the waves multiply one instruction behind their reading
    buffered: Buffering | None  # if the tiles come through a `BufferedPipeline`
    shifts: bool

    @property
    def wave_tile(self) -> tuple[int, int, int]:
        m, n, k = (size // count for size, count in zip(self.tile, self.waves, strict=True))
        return m, n, k

    @property
    def work(self) -> StepWork:
        mma, (rows, columns, _) = self.atom.instruction, self.wave_tile
        mma = mma.part if isinstance(mma, RepeatedInstruction) else mma
        products = prod(self.wave_tile) // (mma.m * mma.n * mma.k) * (4 if self.atom.operand.is_complex else 1)
        return StepWork(products, rows // mma.m + columns // mma.n)


def tiled_gemm(k: Builder, form: Form, config: TiledConfig) -> None:
    """One workgroup sums one slice of one tile, streaming a and b through shared memory."""
    tile_m, tile_n, tile_k = config.tile
    scheduler = SplitKScheduler(k, form, (tile_m, tile_n // form.products), config.chiplets)
    is_scaled_in_turn = bool(form.decoded.a.scale and form.decoded.b.scale)  # by those of a first, however large
    tile = scheduler.tile(Operands(k, form, may_overflow=is_scaled_in_turn), tile_k)
    k.machine.await_earlier_kernels(k)
    prefetch_inputs(tile.operands, tile.corner, (tile_m, tile_n // form.products), k.thread, k.threads)
    is_scaled = isinstance(config.atom.instruction, ScaledInstruction)
    kind = ScaledMainloop if is_scaled else LaggingMainloop if config.lags else WaveMainloop
    mainloop = kind(tile, config.wave_tile, config.waves[:2], config.atom)
    with k.shared_scope():
        tiles = operand_tiles(form, config.atom.instruction, config.tile, k.machine.has_block_loads)
        if config.shifts:  # only other workgroups hide the latency of loads that pass through registers
            tiles = shifted(tiles)
            k.resident_groups = 6 - (tile_n + sum(each.outer for each in tiles if each.is_shifted)) // 64
        pipeline = config.buffered and BufferedPipeline(tile, config.buffered, config.work)
        for step in (pipeline or MultistagePipeline(tile, tiles, config.stages)).steps():
            mainloop.multiply_add(step)

    fragments, rows = mainloop.finish(), tile_m // config.bands
    epilogue = StagedEpilogue(k, form, rows, tile_n, layers=config.waves[2])
    for band in k.range(0, config.bands):
        for top in range(0, config.wave_tile[0], rows):
            part = {(i - top, j): each for (i, j), each in fragments.items() if top <= i < top + rows}
            with k.when((mainloop.row + top) // rows == band):
                epilogue.deposit(config.atom.instruction.c, part, mainloop.row % rows, mainloop.column, mainloop.layer)
        epilogue.finish(tile.operands, scheduler, tile.corner[0] + band * rows, scheduler.number * config.bands + band)
        if config.bands > 1:
            k.barrier()


@dataclass(frozen=True)
class Tiled(Instance[Gpu]):
    m: int
    n: int
    line_bytes: int  # of k in a step, so that wider types take shorter steps; complex ones, twice this
    waves: tuple[int, int, int]
    split: bool = False  # it multiplies f32 as bf16 pieces
    widened: bool = False  # or as f64
    scaled: bool = False  # it multiplies floats of a byte or less with the instruction that applies MX scales
    shifts: bool = False  # it reads 16-bit lines of an odd pitch in aligned pieces

    takes_domains = True

    decoding_site = "on the way to shared memory"

    @property
    def name(self) -> str:
        suffix = "_split" * self.split + "_mx" * self.scaled + "_shifting" * self.shifts
        return f"tiled_{self.m}x{self.n}x{self.line_bytes}B_w{'x'.join(map(str, self.waves))}{suffix}"

    def has_compile_penalty(self, problem: Gemm) -> bool:
        """Short of 16 bytes, each alignment is a kernel of its own, and single bytes have the most."""
        is_aligned = min(problem.a.line_alignment, problem.b.line_alignment) == ALIGNMENT
        gathers_bytes = problem.form.operand.bits == 8 and not problem.a.row_major
        return self.line_bytes > 64 or (self.m == self.n == 64 and not is_aligned) or (self.m > 64 and gathers_bytes)

    def refusal(self, problem: Gemm, chip: Gpu) -> str | None:
        if self.shifts and min(problem.a.by_lines.strides[-2], problem.b.by_lines.strides[-2]) < 0:
            return "it takes lines in rising order"
        fitted = self._fit(problem, chip)
        return fitted if isinstance(fitted, str) else size_refusal(problem, self.m, self.n)

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        ends_alike = splits == 1 or self.line_bytes == 64  # slices end on whole steps
        return self.waves[2] == 1 and ends_alike and not (self.split or self.scaled)

    def split_choices(self, problem: Gemm, chip: Gpu) -> list[int]:
        fitted = self._fitted(problem, chip)
        return Grid.of(problem, chip, fitted.config.tile).split_choices(fitted.resident)

    def seconds(self, problem: Gemm, chip: Gpu, splits: int) -> float:
        fitted = self._fitted(problem, chip)
        grid = Grid.of(problem, chip, fitted.config.tile, splits)
        lines = fitted.lines(problem)
        step = fitted.step._replace(loaded_lines=lines, requested_lines=lines)
        work = cost.grid_work(grid, step, fitted.steps_in_flight, self._threads(chip), fitted.resident)
        return cost.seconds(work, cost.TILED, chip)

    def schedule(self, problem: Gemm, chip: Gpu, splits: int) -> Schedule:
        config = self._fitted(problem, chip).config
        kernel = KernelSpec(tiled_gemm, (_form(problem, chip), config), self._threads(chip))
        return Grid.of(problem, chip, config.tile, splits).schedule(
            kernel, span_arguments(problem) if self.shifts else {}, config.bands
        )

    def _threads(self, chip: Gpu) -> int:
        return self.waves[0] * self.waves[1] * self.waves[2] * chip.wave_size

    def _fit(self, problem: Gemm, chip: Gpu) -> "_Fitted | str":
        lines = max(self.m, self.n, self.line_bytes)
        has_buffers = chip.buffer_loads and is_in_reach(problem.a, lines) and is_in_reach(problem.b, lines)
        return _fit(self, _form(problem, chip), chip, has_buffers and not problem.is_listed)

    def _fitted(self, problem: Gemm, chip: Gpu) -> "_Fitted":
        fitted = self._fit(problem, chip)
        assert not isinstance(fitted, str), fitted
        return fitted


def _form(problem: Gemm, chip: Gpu) -> Form:
    """Addresses in a table are mostly aligned. A pipeline that copies asynchronously tests each, so it may hope so."""
    if problem.is_listed or not (problem.is_indirect and chip.async_copy):
        return problem.form
    a, b = (replace(x, alignment=gcd(ALIGNMENT, x.offset)) if x.indirect else x for x in (problem.a, problem.b))
    return replace(problem.form, a=a.access, b=b.access)


@dataclass(frozen=True)
class _Fitted:
    config: TiledConfig
    step: cost.Step  # but for the lines, which depend on the sizes
    steps_in_flight: int
    resident: int

    def lines(self, problem: Gemm) -> float:
        """The cache lines that a step loads."""
        m, n, k = self.config.tile
        sides = ((problem.a, min(m, problem.m)), (problem.b, min(n, problem.columns)))
        return (
            sum(outer * k * x.dtype.size / prod(x.block) * (1 + x.straddling / 2) for x, outer in sides)
            / cost.LINE_BYTES
        )


@lru_cache(4096)
def _fit(instance: Tiled, stored: Form, chip: Gpu, has_buffers: bool) -> _Fitted | str:
    """Derive the rest of the kernel's shape, or say why there is none."""
    form = stored.decoded
    special = split_atom if instance.split else widened_atom if instance.widened else scaled_atom
    atom = (special if instance.split or instance.widened or instance.scaled else atom_for)(form, chip)
    if isinstance(atom, str):
        return atom
    if instance.waves[1] % form.products:
        return "its waves cannot be shared out between two products"
    mma, accumulator, threads = atom.instruction, form.accumulator, instance._threads(chip)
    operand = form.operand if atom.operand.is_narrow and not instance.scaled else atom.operand
    tile = (instance.m, instance.n, instance.line_bytes // operand.part.size)
    rows, columns, depth = (size // count for size, count in zip(tile, instance.waves, strict=True))
    if rows % mma.m or columns % mma.n or depth % atom.depth:
        return f"a wave's {rows}x{columns}x{depth} part is not made of {mma.m}x{mma.n}x{atom.depth} products"

    tiles = operand_tiles(stored, mma, tile, chip.block_loads)
    tiles = shifted(tiles) if instance.shifts else tiles
    if instance.shifts and not (stored.a.dtype is stored.b.dtype and any(each.is_shifted for each in tiles)):
        return "it is for factors of one 16-bit type whose lines have an odd pitch"
    buffered = buffering_for(tiles, threads, form.products, is_direct=chip.direct_loads) if has_buffers else None
    tiles = buffered.tiles if buffered else tiles
    direct = [each.goes_direct(chip.async_copy) for each in tiles]
    copies = [each.copies_each(threads) for each in tiles]
    # Each copy keeps an address, and those that pass through registers keep their data as well.
    feeding = sum(count * (1 if is_direct else 2 + each.vector * each.access.dtype.size // 8)
                  for each, is_direct, count in zip(tiles, direct, copies, strict=True))  # fmt: skip
    held = rows // mma.m * len(mma.a.registers) + columns // mma.n * len(mma.b.registers)  # for one instruction
    parts = 2 if operand.is_complex else 1
    # A value that is split is held as its pieces, and as the two words' worth that it came in.
    fragments = held * parts * (PIECES + 2 if atom.splits else atom.depth // mma.k) * mma.operands[0].size // 4
    scales = form.is_scaled * 3 * (rows // 8 + columns // 4 if atom.run else held)  # each with its address
    if instance.scaled:  # this step's and the next one's, and an address for each fragment
        scales = form.is_scaled * (rows // mma.m + columns // mma.n) * (2 + 2 * depth // mma.k)
    elif form.is_scaled and atom.run and isinstance(chip, AmdGpu):  # LLVM loads those of all a step's runs at once
        each_run = 3 if e2m1x2 in (form.a.dtype, form.b.dtype) else 2  # and unpacks ahead, too
        scales = (rows // mma.m * len(mma.c.registers) + columns // mma.n) * (2 + each_run * depth // atom.run)
    sums = rows * columns * atom.sums(form).size // (4 * chip.wave_size)
    registers = sums + fragments + scales + feeding + _SPARE_REGISTERS
    if buffered and all(each.is_swizzled for each in tiles):  # which has few addresses, and nothing to gather
        registers -= _SPARE_REGISTERS // 2
    elif buffered and operand.size < 4:  # a narrow element takes a whole register until it is packed
        registers += fragments
    if registers > min(_MAX_REGISTERS, chip.registers // threads):
        return f"with these types and this alignment it would need about {registers} registers a lane"

    stage_bytes = sum(each.elements * each.dtype.size for each in tiles)
    room = chip.shared_bytes // min(chip.registers // (threads * registers), 2)
    stages = max(min(4, room // stage_bytes), 2) if any(direct) and not instance.shifts else 2
    if stages * stage_bytes > chip.shared_bytes:
        return f"its two stages need {2 * stage_bytes} bytes of shared memory, and {chip.name} has {chip.shared_bytes}"
    whole = staged_bytes(accumulator, instance.m, instance.n, instance.waves[2])
    bands = 1 if whole <= max(stages * stage_bytes, chip.shared_bytes // 2) else instance.waves[0]
    if buffered and staged_bytes(accumulator, instance.m // bands, instance.n) > chip.shared_bytes:
        bands *= 2
    shared = max(stages * stage_bytes, staged_bytes(accumulator, instance.m // bands, instance.n, instance.waves[2]))
    if shared > chip.shared_bytes:
        return f"its sums need {shared} bytes of shared memory, and {chip.name} has {chip.shared_bytes}"

    waves = threads // chip.wave_size
    fragment_bytes = waves * (rows + columns) * depth * operand.size * (1 if mma.on_matrix_unit else 3)
    widens = any(each.dtype.plain.part is not wanted for each, wanted in zip(tiles, mma.operands, strict=True))
    converting = waves * held * parts * depth // mma.k * (_SPLITTING if atom.splits else _WIDENING * widens)
    converting += sum(each.outer * each.depth for each in tiles if each.codes) / chip.wave_size * _DECODING
    is_plain = not (atom.run or form.is_scaled or widens or operand.is_complex)
    lags = is_plain and all(direct) and sums >= _MAX_REGISTERS // 2
    return _Fitted(
        TiledConfig(tile, instance.waves, atom, stages, bands, chip.chiplets, lags, buffered, instance.shifts),
        cost.Step(
            math_cycles=prod(tile) * atom.cycles,
            shared_lines=(fragment_bytes + stage_bytes) / cost.LINE_BYTES,
            loaded_lines=0,
            requested_lines=0,
            copy_instructions=waves * sum(copies),
            conversions=converting,
        ),
        steps_in_flight=stages - 1 if all(direct) else 1,
        resident=max(min(chip.shared_bytes // shared, chip.registers // (threads * registers)), 1),
    )


INSTANCES = (
    Tiled(128, 256, 128, (2, 4, 1)),
    Tiled(128, 128, 128, (2, 2, 1)),
    Tiled(128, 128, 64, (4, 2, 1)),
    Tiled(128, 64, 64, (4, 2, 1)),
    Tiled(64, 64, 128, (2, 2, 1)),
    Tiled(64, 64, 64, (2, 2, 1)),
    Tiled(32, 32, 64, (2, 2, 1)),
    Tiled(16, 64, 256, (1, 4, 1)),
    Tiled(16, 8, 1024, (1, 1, 8)),
    Tiled(4, 32, 512, (1, 1, 8)),
    Tiled(128, 128, 64, (2, 4, 1), split=True),
    Tiled(64, 64, 64, (2, 2, 1), split=True),
    Tiled(64, 32, 64, (2, 2, 1), split=True),
    Tiled(32, 64, 256, (1, 2, 4), split=True),
    Tiled(16, 64, 256, (1, 2, 4), split=True),
    *(Tiled(64, n, 128, (2, 2, 1), shifts=True) for n in (64, 128)),
)


def amd_instances(chip: Gpu) -> tuple[Tiled, ...]:
    """AMD's instructions are 16 columns wide. Most chips have 64 KiB of LDS but many registers, so steps are short."""
    is_roomy = chip.shared_bytes > 64 << 10
    scaled = (
        Tiled(256, 128, 128, (4, 2, 1), scaled=True),
        Tiled(128, 128, 128, (4, 2, 1), scaled=True),
        Tiled(64, 64, 128, (2, 2, 1), scaled=True),
        Tiled(16, 64, 512, (1, 4, 1), scaled=True),
    )
    for_plain_fmas = (Tiled(4, 32, 512, (1, 1, 8)),)
    return (
        *(Tiled(256, 256, 128, (4, 2, 1)),) * is_roomy,
        *(Tiled(256, 256, 64, (4, 2, 1)),) * chip.buffer_loads,
        *(Tiled(128, 128, 128, (2, 2, 1)),) * chip.buffer_loads,
        Tiled(256, 128, 64, (4, 2, 1)),
        Tiled(128, 128, 64, (2, 2, 1)),
        Tiled(128, 128, 64, (4, 2, 1)),
        Tiled(128, 64, 64, (4, 2, 1)),
        Tiled(64, 64, 128, (2, 2, 1)),
        Tiled(64, 64, 64, (2, 2, 1)),
        Tiled(32, 32, 64, (2, 2, 1)),
        Tiled(32, 64, 256, (2, 2, 1)),
        Tiled(16, 64, 256, (1, 4, 1)),
        Tiled(16, 16, 512, (1, 1, 4)),
        *for_plain_fmas * (chip.instruction_for(f64) is None),
        *scaled * bool(chip.scaled_instruction_for(e4m3, e4m3)),
    )
