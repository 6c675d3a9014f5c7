"""Hopper's family for products with few tiles: decode, matrix-vector products and deep K.

A workgroup sums one slice of K for one tile. wgmma's left operand comes 64 rows at a time and its right one
8 columns, so when M is the short side the operands trade places.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, lcm
from operator import itemgetter

from tilewright.arrays.dtypes import f32
from tilewright.builder import Builder
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.hopper import WARP, WARPS, WGMMA_M, hopper_of
from tilewright.integers import round_up
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.hopper.family import HopperInstance, bytes_moved, for_each_form, repacking_for
from tilewright.kernels.gpu.hopper.fix_up import CooperativeFixUp
from tilewright.kernels.gpu.hopper.loaders import TmaLoader
from tilewright.kernels.gpu.hopper.mainloops import Mainloop
from tilewright.kernels.gpu.hopper.parts import loaders_for, mainloop_for
from tilewright.kernels.gpu.hopper.pipeline import BARRIER_BYTES, Pipeline, Stages, pipeline_arguments, stages_in
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy
from tilewright.kernels.gpu.hopper.repacking import Factors
from tilewright.kernels.gpu.inputs import prefetch_inputs
from tilewright.kernels.gpu.scheduler import Grid, SplitKScheduler, size_refusal
from tilewright.kernels.gpu.tile import edge_arguments
from tilewright.kernels.operands import Operands
from tilewright.kernels.typical import typical
from tilewright.matrix import Access
from tilewright.problem import Form, Gemm, K
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import KernelSpec, Schedule
from tilewright.targets.nvidia.chips import ACCUMULATOR_16X8

_QUEUE_SECONDS = 2.2e-6  # of memory's work, which the pipelines together ask for ahead
_FEWEST_STAGES = 5  # that keep wgmma fed


def sliced_gemm(
    k: Builder,
    form: Form,
    left: TmaLoader,
    right: TmaLoader,
    mainloop: Mainloop,
    stages: Stages,
    resident: int,
    loads: int,
) -> None:
    """One thread loads the slice; warpgroups multiply it; then all add up the slices and store."""
    hopper, consumer_warps, is_swapped = hopper_of(k), left.outer // WGMMA_M * WARPS, left.factor == 1
    a, b = (right, left) if is_swapped else (left, right)
    k.resident_groups = resident
    pipeline = Pipeline(k, (left, right), stages, consumer_warps)
    epilogue = CooperativeFixUp(k, form, a.outer, b.outer)  # lies over the stages
    scheduler, warp = SplitKScheduler(k, form, (a.results, b.results)), k.machine.uniform(k.wave)
    pipeline.publish()
    tile = scheduler.tile(Operands(k, form), mainloop.policy.depth).moved_back()
    left.prefetch(tile)
    producer, consumers = k.fork(warp >= consumer_warps)
    with producer:
        with k.when(warp == consumer_warps), k.when(hopper.elect_one(k)):
            pipeline.fill(tile)
        hopper.sync_warp(k)
        hopper.named_barrier(k, 0, k.threads)
    with consumers:
        if tile.operands.epilogue_inputs:
            k.machine.await_earlier_kernels(k)
            prefetch_inputs(tile.operands, tile.owned, (a.results, b.results), k.thread, consumer_warps * WARP)
        (sums,) = mainloop.run(pipeline, tile, warp // WARPS * WGMMA_M)
        hopper.named_barrier(k, 0, k.threads)  # all have finished with the stages
        if is_swapped:
            epilogue.deposit(ACCUMULATOR_16X8.transposed, {(8 * i, 0): x for i, x in enumerate(sums)}, 0, warp * 16)
        else:
            epilogue.deposit(ACCUMULATOR_16X8, {(0, 8 * i): x for i, x in enumerate(sums)}, warp * 16, 0)
    k.machine.await_earlier_kernels(k)
    epilogue.skip_to_owned(tile)
    epilogue.finish(tile.operands, scheduler, tile.owned[0], scheduler.number, loads)


@dataclass(frozen=True)
class Sliced(HopperInstance):
    m: int
    n: int

    rates = cost.SLICED

    @property
    def name(self) -> str:
        return f"hopper_sliced_{self.m}x{self.n}"

    def has_compile_penalty(self, problem: Gemm) -> bool:
        """f32 spends longer on each row of the left operand, and so favours other tiles."""
        operand = problem.form.operand
        rare = ((16, 64), (32, 64)) if operand is f32 else ((128, 64), (32, 128))
        return (self.m, self.n) in rare or self.m in (96, 192) or (self.n < 64 and operand.bits in (8, 32))

    @property
    def resident(self) -> int:
        """Small tiles leave room for a second workgroup, which may be the next kernel's. Large ones need it all."""
        return 2 if self.m + self.n < 2 * WGMMA_M else 1

    @property
    def loads(self) -> int:
        """The runs of others' sums that a thread has registers for."""
        return 16 if self.resident > 1 or self.m > 128 else 28

    @property
    def is_swapped(self) -> bool:
        return self.m <= self.n

    @property
    def threads(self) -> int:
        """A producer warp beside the consumers, and any more that it takes to share out whole rows of f32 sums."""
        return round_up((max(self.m, self.n) // WGMMA_M * WARPS + 1) * WARP, lcm(WARP, self.n // 4))

    @for_each_form
    def loaders(self, form: Form) -> tuple[TmaLoader, TmaLoader]:
        return loaders_for(form, self.policy(form), (self.m, self.n), left=int(self.is_swapped))

    @for_each_form
    def mainloop(self, form: Form) -> Mainloop:
        return mainloop_for(self.policy(form), WGMMA_M, min(self.m, self.n))

    @for_each_form
    def stages(self, form: Form, shared_bytes: int) -> Stages:
        """The driver keeps as much as the barriers take for each workgroup."""
        room = shared_bytes // self.resident - 2 * BARRIER_BYTES
        return Stages(room, stages_in(room, self.loaders(form)))

    def _right(self, form: Form) -> Access:
        return form.a if self.is_swapped else form.b.transposed

    def tile_refusal(self, problem: Gemm, policy: MainloopPolicy) -> str | None:
        if problem.groups and problem.groups.axis == K:
            return "its slices of an empty group would have no sums"
        if policy.parts > 1:
            return "it sums real numbers"
        if problem.form.products > 1 and not (self.is_swapped and self.n >= 128):
            return "its columns cannot be shared out between two products"
        if self.threads * VECTOR_BYTES % (self.n * problem.form.accumulator.size):
            return "its threads cannot share out rows of so many f64 sums"
        if self.m > 128 and (policy.promotes or not policy.on_wgmma):
            return "so many warpgroups have registers for plain sums alone"
        if policy.splits_late and min(self.m, self.n) > 96:
            return "it has no registers to split its rows in"
        return self.mainloop(problem.form).refusal(self._right(problem.form)) or size_refusal(problem, self.m, self.n)

    def _grid(self, problem: Gemm, chip: Gpu, splits: int = 1) -> Grid:
        return Grid.of(problem, chip, (self.m, self.n, self.policy(problem.form).depth), splits)

    def split_choices(self, problem: Gemm, chip: Gpu) -> list[int]:
        return self._grid(problem, chip).split_choices(self.resident)

    def _best_grid(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> tuple[float, Grid]:
        step, stages, moved = _whatever_the_split(self, problem, factors, chip.shared_bytes)
        threads, resident, loads = self.threads, self.resident, self.loads

        def seconds(grid: Grid) -> float:
            work = cost.grid_work(grid, step, stages - 1, threads, resident, loads)
            return cost.sustained(cost.seconds(work._replace(memory_bytes=moved), self.rates, chip), work, chip)

        return min(
            ((seconds(grid), grid) for grid in self._grid(problem, chip, splits).regroupings()), key=itemgetter(0)
        )

    def mapped_seconds(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> float:
        return self._best_grid(problem, factors, chip, splits)[0]

    def mapped_schedule(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> Schedule:
        form, alike = problem.form.unaligned, typical(problem, chip)
        _, best = self._best_grid(alike, repacking_for(alike, self.is_swapped).pieces, chip, splits)
        wanted, grids = (best.cluster_splits, best.is_cooperative), self._grid(problem, chip, splits).regroupings()
        grid = next((each for each in grids if (each.cluster_splits, each.is_cooperative) == wanted), grids[0])
        (left, right), mainloop = self.loaders(form), self.mainloop(form)
        facts = form, left, right, mainloop, self.stages(form, chip.shared_bytes), self.resident, self.loads
        fine = mainloop.grain(self._right(form)) or 8
        shape, grain = (left.results, right.results), (left.grain, fine)
        shape, grain = (shape[::-1], grain[::-1]) if self.is_swapped else (shape, grain)
        arguments = pipeline_arguments((left, right), factors, self._stages_used(grid), readers=2)
        return grid.schedule(
            KernelSpec(sliced_gemm, facts, self.threads), arguments | edge_arguments(problem, shape, grain)
        )

    def _stages_used(self, grid: Grid) -> int:
        """Reads beyond what keeps memory busy only queue up, and then some SMs starve and finish late."""
        problem, chip = grid.problem, grid.chip
        stages = self.stages(problem.form, chip.shared_bytes).most
        if self.resident > 1 or grid.groups > chip.sms:
            return stages
        step_seconds = (problem.a.distinct_bytes + problem.b.distinct_bytes) / grid.steps / chip.bandwidth
        return min(stages, max(ceil(_QUEUE_SECONDS / step_seconds), _FEWEST_STAGES))


@lru_cache(1)
def _whatever_the_split(tile: Sliced, problem: Gemm, factors: Factors, shared_bytes: int) -> tuple[cost.Step, int, int]:
    """A step's cost, the stages, and the bytes that move. A dozen splits are weighed in a row."""
    form = problem.form
    step = tile.mainloop(form).step_cost(tile.loaders(form), factors, max(tile.m, tile.n) // WGMMA_M)
    return step, tile.stages(form, shared_bytes).most, bytes_moved(problem, factors)


INSTANCES = (
    *(Sliced(m, 64) for m in (16, 32, 64)),
    *(Sliced(64, n) for n in (16, 32, 128)),
    Sliced(128, 128),
    Sliced(96, 128),
    Sliced(128, 64),
    Sliced(32, 128),
    Sliced(192, 128),
)
