"""Hopper's family for products with few tiles: decode, matrix-vector products and deep K.

A workgroup sums one slice of K for one tile. wgmma's left operand comes 64 rows at a time and its right one
8 columns, so when M is the short side the operands trade places.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from operator import itemgetter
from typing import TypeVar

from tilewright.arrays.dtypes import f32
from tilewright.builder import Builder
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.hopper import WARP, WARPGROUP, WGMMA_M, hopper_of
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.grid import Assignment, Grid, size_refusal
from tilewright.kernels.gpu.hopper import consumer
from tilewright.kernels.gpu.hopper.consumer import Consumer, Scales
from tilewright.kernels.gpu.hopper.family import Factors, HopperInstance
from tilewright.kernels.gpu.hopper.method import Method, method_of
from tilewright.kernels.gpu.hopper.rendezvous import SharedOutSums
from tilewright.kernels.gpu.hopper.ring import (
    BARRIER_BYTES,
    Side,
    TensorRing,
    bytes_moved,
    ring_arguments,
    sides_of,
    stages_in,
)
from tilewright.kernels.operands import Operands
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Kernel, Schedule
from tilewright.targets.nvidia.chips import ACCUMULATOR_16X8

T = TypeVar("T")

_QUEUE_SECONDS = 2.2e-6  # of memory's work, which the rings together ask for ahead
_FEWEST_STAGES = 5  # that keep wgmma fed


@dataclass(frozen=True)
class Sliced(HopperInstance):
    m: int
    n: int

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
    def consumer_warps(self) -> int:
        return max(self.m, self.n) // WGMMA_M * (WARPGROUP // WARP)

    @property
    def threads(self) -> int:
        return (self.consumer_warps + 1) * WARP

    def as_operands(self, of_a: T, of_b: T) -> tuple[T, T]:
        """In the order of wgmma's operands."""
        return (of_b, of_a) if self.is_swapped else (of_a, of_b)

    def sides(self, form: Form) -> tuple[Side, Side]:
        return sides_of(form, (self.m, self.n), left=int(self.is_swapped))

    def room(self, shared_bytes: int) -> int:
        """For the ring. The driver keeps as much as the barriers take for each workgroup."""
        return shared_bytes // self.resident - 2 * BARRIER_BYTES

    def stages(self, form: Form, shared_bytes: int) -> int:
        return stages_in(self.room(shared_bytes), self.sides(form))

    def tile_refusal(self, problem: Gemm, method: Method) -> str | None:
        if method.parts > 1:
            return "it sums real numbers"
        if problem.form.twins > 1 and not (self.is_swapped and self.n >= 128):
            return "its columns cannot be shared out between two products"
        if self.threads * VECTOR_BYTES % (self.n * problem.form.accumulator.size):
            return "its threads cannot share out rows of so many f64 sums"
        if self.m > 128 and (method.promotes or not method.on_wgmma):
            return "so many warpgroups have registers for plain sums alone"
        if method.splits_late and min(self.m, self.n) > 96:
            return "it has no registers to split its rows in"
        _, right = self.as_operands(problem.form.a, problem.form.b.transposed)
        return consumer.refusal(method, WGMMA_M, min(self.m, self.n), right) or size_refusal(problem, self.m, self.n)

    def _grid(self, problem: Gemm, chip: Gpu, splits: int = 1) -> Grid:
        return Grid.of(problem, chip, (self.m, self.n, method_of(problem.form).depth), splits)

    def split_choices(self, problem: Gemm, chip: Gpu) -> list[int]:
        return self._grid(problem, chip).split_choices(self.resident)

    def _best_grid(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> tuple[float, Grid]:
        step, stages, moved = _whatever_the_split(self, problem, factors, chip.shared_bytes)
        threads, resident, loads = self.threads, self.resident, self.loads

        def seconds(grid: Grid) -> float:
            work = cost.grid_work(grid, step, stages - 1, threads, resident, loads)
            return cost.sustained(cost.seconds(work._replace(memory_bytes=moved), cost.SLICED, chip), work, chip)

        return min(
            ((seconds(grid), grid) for grid in self._grid(problem, chip, splits).regroupings()), key=itemgetter(0)
        )

    def mapped_seconds(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> float:
        return self._best_grid(problem, factors, chip, splits)[0]

    def mapped_schedule(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> Schedule:
        form = problem.form.unaligned
        kernel = Kernel(sliced_gemm, (form, self), self.threads)
        grains = (self.m, self.n) if form.is_scaled else (8, 8)
        _, grid = self._best_grid(problem, factors, chip, splits)
        stages = self._stages_used(grid)
        return grid.schedule(kernel, ring_arguments(self.sides(form), factors, grains, stages, readers=2))

    def _stages_used(self, grid: Grid) -> int:
        """Reads beyond what keeps memory busy only queue up, and then some units starve and finish late."""
        problem, chip = grid.problem, grid.chip
        stages = self.stages(problem.form, chip.shared_bytes)
        if self.resident > 1 or grid.groups > chip.units:
            return stages
        step_seconds = (problem.a.distinct_bytes + problem.b.distinct_bytes) / grid.steps / chip.bandwidth
        return min(stages, max(ceil(_QUEUE_SECONDS / step_seconds), _FEWEST_STAGES))


@lru_cache(1)
def _whatever_the_split(tile: Sliced, problem: Gemm, factors: Factors, shared_bytes: int) -> tuple[cost.Step, int, int]:
    """A step's cost, the stages, and the bytes that move. A dozen splits are weighed in a row."""
    sides, consumers = tile.as_operands(*tile.sides(problem.form)), max(tile.m, tile.n) // WGMMA_M
    step = consumer.step_cost(sides, tile.as_operands(*factors), WGMMA_M, consumers)
    return step, tile.stages(problem.form, shared_bytes), bytes_moved(problem, factors)


def sliced_gemm(k: Builder, form: Form, tile: Sliced) -> None:
    """One thread loads the slice; warpgroups multiply it; then all add up the slices and store."""
    k.resident_groups = tile.resident
    hopper, method, (a, b) = hopper_of(k), method_of(form), tile.sides(form)
    room, stages = tile.room(k.machine.shared_bytes), tile.stages(form, k.machine.shared_bytes)
    ring = TensorRing(k, tile.as_operands(a, b), room, stages, tile.consumer_warps)
    staged = SharedOutSums(k, form, tile.m, tile.n)  # lies over the ring
    with k.when(k.thread == 0):
        ring.initialise()
    work, warp = Assignment(k, tile.m, b.width), hopper.uniform(k.wave)
    k.barrier()
    operands = Operands(k, form).product(work.product)
    first, steps = work.steps(operands.k, method.depth)
    row, column = a.start(work.row), b.start(work.column)

    def produce() -> None:
        sources = tile.as_operands((operands.a, row), (operands.b, column))
        with k.when(hopper.elect_one(k)):
            ring.produce(sources, operands.batch, first, steps)
        hopper.sync_warp(k)
        hopper.named_barrier(k, 0, k.threads)

    def consume() -> None:
        if form.is_scaled:
            k.machine.await_earlier_kernels(k)
        down, across = tile.as_operands(warp * 16, k.index(0))
        scales = tile.as_operands(
            Scales(operands.a, operands.m, row + down, first * method.depth),
            Scales(operands.b.transposed, operands.n, column + across, first * method.depth),
        )
        (fragments,) = Consumer(ring, warp // 4 * WGMMA_M, WGMMA_M).multiply(steps, scales)
        hopper.named_barrier(k, 0, k.threads)  # with the producer's: all have finished with the ring
        layout = ACCUMULATOR_16X8.transposed if tile.is_swapped else ACCUMULATOR_16X8
        staged.deposit(layout, {tile.as_operands(0, 8 * i): each for i, each in enumerate(fragments)}, down, across)

    k.branch(warp == tile.consumer_warps, produce, consume)
    k.machine.await_earlier_kernels(k)
    staged.skip(work.row - row, work.column - column)
    staged.finish(operands, work, work.row, work.tile, tile.loads)


INSTANCES = (
    *(Sliced(m, 64) for m in (16, 32, 64)),
    *(Sliced(64, n) for n in (16, 32, 128)),
    Sliced(128, 128),
    Sliced(96, 128),
    Sliced(128, 64),
    Sliced(32, 128),
    Sliced(192, 128),
)
