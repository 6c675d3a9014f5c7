"""The family for a few rows of activations times quantised weights, which is bound by memory, on every GPU.

Weights go straight from memory into the registers of the matrix instruction's A operand, and activations are its B.
A lane loads 16 bytes of one row. That renumbers K, which does no harm as long as the activations follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tilewright.arrays.dtypes import bf16, f32, nf4, u32
from tilewright.builder import Builder, LaneLayout, MatrixInstruction, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.integers import round_up
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.atom import atom_for
from tilewright.kernels.gpu.chunks import (
    ChunkReader,
    block_length,
    chunk_length,
    comes_in_chunks,
    instructions_each,
    weights_as_b,
)
from tilewright.kernels.gpu.epilogue import StagedEpilogue, staged_bytes
from tilewright.kernels.gpu.prefetching import prefetch_activations, prefetch_weights, prefetching_arguments
from tilewright.kernels.gpu.scheduler import Grid, SplitKScheduler, size_refusal
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.instance import Instance
from tilewright.kernels.operands import Operands
from tilewright.kernels.tensor import Tensor
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import KernelSpec, Schedule

_RUN = VECTOR_BYTES // 2  # the activations in one load
_FEW_WAVES = 8  # on an SM, which then cannot hide each other's waits

_Item = TypeVar("_Item")


class DirectConfig(NamedTuple):
    mma: MatrixInstruction
    tile: tuple[int, int, int]  # rows of activations, rows of weights, and the depth of one wave's step
    resident: int
    scales_sums: bool  # a step has one scale for each row, which then multiplies a few sums instead of every value


def direct_gemm(k: Builder, form: Form, config: DirectConfig) -> None:
    """The waves of a workgroup take the steps of one slice of one tile in turn, and then add up their sums."""
    (rows, columns, depth), waves = config.tile, k.threads // k.machine.wave_size
    k.resident_groups = config.resident
    scheduler = SplitKScheduler(k, form, (rows, columns // form.products))
    tile = scheduler.tile(Operands(k, form, may_overflow=config.scales_sums and form.a.dtype is bf16), depth)
    prefetch_activations(tile.operands)
    prefetch_weights(tile, depth)
    fragments = _DirectMainloop(tile, config).run(k.wave, waves)
    epilogue = StagedEpilogue(k, form, rows, columns, layers=waves)
    epilogue.deposit(config.mma.c.transposed, fragments, 0, 0, k.wave)
    epilogue.finish(tile.operands, scheduler, tile.corner[0], scheduler.number)


def _sharing_lanes(layout: LaneLayout) -> list[int]:
    """The bits of a lane's number that move it along K."""
    return [bit for bit, (_, across) in enumerate(layout.lane_steps) if across]


class _DirectMainloop:
    def __init__(self, tile: Tile, config: DirectConfig) -> None:
        k, operands, mma = tile.first.k, tile.operands, config.mma
        self._k, self._tile, self._config, self._mma = k, tile, config, mma
        codes = operands.b.transposed.access
        self._reader = ChunkReader(k, replace(codes, scale=None) if config.scales_sums else codes, mma.operands[0])
        self._runs = range(0, chunk_length(codes), _RUN)
        chunk = sum(((k.lane >> bit & 1) << i for i, bit in enumerate(_sharing_lanes(mma.a))), k.index(0))
        self._column, self._downs = chunk * chunk_length(codes), sorted({down for down, _ in mma.a.registers})
        row, token = mma.a.lane_place(k)[0] + tile.corner[1], mma.b.lane_place(k)[1] + tile.corner[0]
        self._weights = [
            each.transposed.starting_at(k.minimum(row + top + down, operands.n - 1), 0).held()
            for each in operands.bs
            for top in range(0, config.tile[1] // len(operands.bs), mma.m)
            for down in self._downs
        ]
        tokens = (k.minimum(token + more, operands.m - 1) for more in range(0, config.tile[0], mma.n))
        self._activations = [operands.a.starting_at(each, 0).held() for each in tokens]
        self._end = k.minimum((tile.first + tile.steps) * config.tile[2], operands.k)

    def run(self, wave: Value, waves: int) -> dict[Place, Value]:
        """The fragments of sums, by their corners in the tile.

        Other waves hide the wait for memory. Loading a step ahead is slower, as it leaves registers for fewer of them.
        """
        k, mma, (rows, columns, depth) = self._k, self._mma, self._config.tile
        zero, first = k.constant(0, f32, len(mma.c.registers)), (self._tile.first + wave) * depth
        totals = {(i, j): k.variable(zero) for i in range(0, rows, mma.n) for j in range(0, columns, mma.m)}
        self._prefetch([each for row in self._weights for each in row.qparams], first)
        k.machine.await_earlier_kernels(k)
        for start in k.range(first, self._end, waves * depth):
            chunks = self._load_weights(start)
            activations = [self._load_activations(start + run) for run in self._runs]
            # Its branch also keeps ptxas from moving the loads down among the products.
            self._prefetch(self._weights[0].qparams or self._weights[:1], start + waves * depth)
            scales = [chunk.pop().to(f32) for chunk in chunks] if self._config.scales_sums else None
            sums = {corner: zero if scales else total.value for corner, total in totals.items()}
            pairs = [*map(self._reader.values, chunks)]
            for run, words in zip(self._runs, activations, strict=True):
                self._multiply([each[run // 2 :] for each in pairs], words, sums)
            for (row, column), total in totals.items():
                if scales:
                    scale = k.vector([self._of_block(scales, column)[down] for down, _ in mma.c.registers])
                total.value = k.fma(sums[row, column], scale, total.value) if scales else sums[row, column]
        return {corner: total.value for corner, total in totals.items()}

    def _of_block(self, by_row: Sequence[_Item], column: int) -> dict[int, _Item]:
        """For the weights' rows from this one on, by how far down from this lane's first each is."""
        return dict(zip(self._downs, by_row[column // self._mma.m * len(self._downs) :], strict=False))

    def _prefetch(self, rows: Sequence[Tensor], start: Value) -> None:
        with self._k.when(start + self._column < self._end):
            for each in rows:
                self._k.machine.prefetch_to_l2(each.at(0, start + self._column))

    def _load_weights(self, start: Value) -> list[list[Value]]:
        """For each of this lane's rows, its chunk, and then the step's scale if that is for the sums."""
        column, loaded = start + self._column, []
        for row in self._weights:
            late = row.scale if self._config.scales_sums else None
            chunk = self._reader.load(replace(row, scale=None) if late else row, 0, column, self._end - column)
            loaded.append([*chunk, late.starting_at(0, start).stored(1, self._end - start)] if late else chunk)
        return loaded

    def _load_activations(self, start: Value) -> Value:
        """For each of this lane's rows, the words that meet a part of its chunk."""
        k, column = self._k, start + self._column
        places = (row.at(0, column).cast(u32) for row in self._activations)
        return k.vector([k.machine.load_vector(each, column < self._end) for each in places])

    def _multiply(self, pairs: Sequence[Sequence[Value]], words: Value, sums: dict[Place, Value]) -> None:
        k, mma = self._k, self._mma
        depths = sorted({across for _, across in mma.a.registers})[::2]  # of the pairs in a lane's registers
        for first in range(0, _RUN // 2, len(depths)):
            for row, column in sums:
                mine, start = self._of_block(pairs, column), row // mma.n * _RUN // 2 + first
                a = k.vector([mine[down][first + depths.index(across)] for down, across in mma.a.registers[::2]])
                sums[row, column] = mma(a, words[start : start + len(depths)].bitcast(a.dtype), sums[row, column])


@dataclass(frozen=True)
class Direct(Instance[Gpu]):
    m: int
    n: int
    waves: int

    takes_domains = True

    @property
    def name(self) -> str:
        return f"direct_{self.m}x{self.n}_w{self.waves}"

    def refusal(self, problem: Gemm, chip: Gpu) -> str | None:
        problem = weights_as_b(problem)
        config = _config(self, problem.form, chip)
        return config if isinstance(config, str) else size_refusal(problem, self.m, self.n)

    def _grid(self, problem: Gemm, chip: Gpu, splits: int) -> tuple[Grid, DirectConfig]:
        problem = weights_as_b(problem)
        config = _config(self, problem.form, chip)
        assert not isinstance(config, str), config
        return Grid.of(problem, chip, config.tile, splits), config

    def split_choices(self, problem: Gemm, chip: Gpu) -> list[int]:
        grid, config = self._grid(problem, chip, 1)
        return grid.split_choices(config.resident)

    def seconds(self, problem: Gemm, chip: Gpu, splits: int) -> float:
        """For the model, a step is one of each wave."""
        grid, (mma, (m, n, depth), resident, scales_sums) = self._grid(problem, chip, splits)
        depth, codes = depth * self.waves, grid.problem.form.b.transposed
        decoding = n * depth / chip.wave_size * (instructions_each(codes, mma.operands[0]) - scales_sums / 2)
        of_a, of_b = (x * depth / cost.LINE_BYTES for x in (2 * min(m, grid.problem.m), n / codes.block[1]))
        step = cost.Step(m * n * depth / mma.rate, of_a * codes.block[1], of_a + of_b, of_a + of_b, decoding=decoding)
        step = step._replace(lone_decoding=decoding * (self.waves <= _FEW_WAVES))
        whole = replace(grid, tile=(m, n, depth))
        return cost.seconds(cost.grid_work(whole, step, 1, self.waves * chip.wave_size, resident), cost.DIRECT, chip)

    def schedule(self, problem: Gemm, chip: Gpu, splits: int) -> Schedule:
        grid, config = self._grid(problem, chip, splits)
        kernel = KernelSpec(direct_gemm, (grid.problem.form, config), self.waves * chip.wave_size)
        return grid.schedule(kernel, prefetching_arguments(grid.problem.b))


@lru_cache(1024)
def _config(instance: Direct, form: Form, chip: Gpu) -> DirectConfig | str:
    dtype, codes, m, n = form.decodes_to[1], form.b.transposed, instance.m, instance.n
    if dtype is None or dtype.bits != 16:
        return "it is for quantised weights by f16 or bf16"
    if not (comes_in_chunks(codes) and form.a.row_major and form.a.vector == _RUN) or form.a.indirect:
        return "it takes rows that run along K in aligned pieces of 16 bytes, and blocks of a multiple of 16"
    mma = atom_for(form.decoded, chip).instruction
    if mma.operands[0] is not dtype or m % mma.n or n % (mma.m * form.products) or len(mma.a.registers) > _RUN:
        return "its tile is not made of this chip's matrix instructions"
    if staged_bytes(f32, m, n, instance.waves) > chip.shared_bytes:
        return "its waves' sums do not fit in shared memory"
    depth = chunk_length(codes) << len(_sharing_lanes(mma.a))
    sums_own_rows = mma.a.in_blocks(1, mma.k).lane_steps == mma.c.in_blocks(1, mma.n).lane_steps
    is_whole = (zero := codes.qparam_types[1]) is None or zero.is_integer
    scales_sums = bool(codes.scale) and is_whole and sums_own_rows and block_length(codes, depth) == depth
    registers = (
        20 + 3.5 * m + n * (0.9 + 0.75 * bool(codes.zero) + 0.25 * (not scales_sums)) + 40 * (codes.dtype is nf4)
    )
    registers += 1.7 * n * (codes.dtype.is_float and codes.dtype.bits == 8 and not chip.converts_fp8)
    each_quarter = chip.registers // 4 // (round_up(int(registers), 8) * chip.wave_size)  # of an SM has so many waves
    resident = 4 * each_quarter // instance.waves
    return DirectConfig(mma, (m, n, depth), resident, scales_sums) if resident else "it has too few registers"


INSTANCES = (
    *(Direct(8, n, waves) for n, waves in ((32, 4), (32, 8), (32, 12), (48, 6), (48, 12))),
    *(Direct(16, 32, waves) for waves in (4, 8)),
)
