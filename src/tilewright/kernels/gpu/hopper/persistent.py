"""Hopper's family for products with many tiles: persistent and warp-specialised."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from tilewright.builder import Builder
from tilewright.builder.hopper import WARP, WARPGROUP, WGMMA_M
from tilewright.integers import ceil_div
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.hopper import epilogue as store
from tilewright.kernels.gpu.hopper.epilogue import warp_epilogue
from tilewright.kernels.gpu.hopper.family import HopperInstance, bytes_moved, for_each_form
from tilewright.kernels.gpu.hopper.gathering import GatheringPipeline, GatherLoader, gathering_refusal
from tilewright.kernels.gpu.hopper.loaders import TmaLoader
from tilewright.kernels.gpu.hopper.mainloops import Mainloop
from tilewright.kernels.gpu.hopper.parts import loaders_for, mainloop_for
from tilewright.kernels.gpu.hopper.pipeline import BARRIER_BYTES, Pipeline, Stages, pipeline_arguments, stages_in
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy, policy_of
from tilewright.kernels.gpu.hopper.repacking import Factors
from tilewright.kernels.gpu.hopper.roles import Roles
from tilewright.kernels.gpu.hopper.scheduler import GroupedScheduler, PersistentGrid, PersistentScheduler
from tilewright.kernels.gpu.scheduler import size_refusal
from tilewright.kernels.gpu.tile import edge_arguments
from tilewright.kernels.groups import most_tiles
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.problem import Form, Gemm, M, N
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import KernelSpec, Schedule

_NARROWING = 64  # the span of a kernel's widths, each of which adds to its compile time
_ENOUGH_STAGES = 8  # to cover the latency of memory
_DRIFTING = 0.25  # the share of a cluster's reads that no longer come together, after the first wave
_TILE_OVERHEAD = 32  # in columns: what a tile costs however narrow it is
_STARVED = 1.1  # times as long, for tiles that wait for L2
_BETWEEN_GROUPS = 1.08  # times as long, for consumers that have nothing to hide their seek of a group behind
_IN_STEP = 3  # so many neighbours of one pace read a line at nearly the same time


def persistent_gemm(
    k: Builder,
    form: Form,
    scheduler: PersistentScheduler,
    a: TmaLoader,
    b: TmaLoader,
    mainloop: Mainloop,
    roles: Roles,
    stages: Stages,
) -> None:
    """A producer fills the pipeline, tile after tile, while consumer warpgroups multiply and store."""
    warps = roles.assign(k)
    pipeline = (GatheringPipeline if isinstance(a, GatherLoader) else Pipeline)(k, (a, b), stages, warps.reading)
    pipeline.publish()
    operands = Operands(k, form)
    with warps.producer():
        for tile in scheduler.tiles(operands, lanes=min(roles.producers, WARP)):
            pipeline.fill(tile, roles.producers)
        pipeline.drain()
    with warps.consumers(), warp_epilogue(form, pipeline.end, warps.warp, roles.consumers, mainloop.shape) as epilogue:
        for tile in warps.share(scheduler.tiles(operands, lanes=WARP), pipeline):
            epilogue.prefetch(warps.part(tile))
            epilogue.store(warps.part(tile), warps.multiply(mainloop, pipeline, tile))


@dataclass(frozen=True)
class Persistent(HopperInstance):
    m: int
    n: int  # at most
    pair: Literal["m", "n", ""] = ""  # the direction in which two workgroups lie that share tiles
    pingpong: bool = False  # the consumers take whole tiles in turn, so one's epilogue hides behind the other
    swapped: bool = False  # it computes the transpose, since wgmma is free in width but not in height

    can_split, gathers = False, True

    @property
    def name(self) -> str:
        flags = "_pingpong" * self.pingpong + f"_pair{self.pair}" * bool(self.pair) + "_swapped" * self.swapped
        return f"hopper_{self.m}x{self.n}{flags}"

    def has_compile_penalty(self, problem: Gemm) -> bool:
        if self.m != 128 or self.pair or self.pingpong:
            return True
        if problem.form.operand.bits >= 32:  # whose tiles do not narrow
            return self.n > (96 if self.swapped else 128)
        return self.n % _NARROWING != 0 or (self.swapped and self.n != 128)

    @property
    def is_swapped(self) -> bool:
        return self.swapped

    def oriented(self, problem: Gemm) -> Gemm:
        return problem.transposed if self.swapped else problem

    @property
    def parts(self) -> tuple[int, int]:
        """The workgroups down and across that share tiles."""
        return 1 + (self.pair == "m"), 1 + (self.pair == "n")

    @property
    def consumers(self) -> int:
        return 3 if self.m == 3 * WGMMA_M else 2

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.consumers, self.pingpong, self.m * self.n // (1 if self.pingpong else self.consumers))

    @property
    def consumer_rows(self) -> int:
        return self.m // self.roles.cooperating

    @for_each_form
    def widths(self, form: Form) -> range:
        """Those that a launch can choose from. Only plain sums narrow, and only where b has a line for each column.

        Narrowing takes instructions in every step, which would queue behind another consumer's epilogue.
        """
        is_slow_to_compile = self.consumer_rows * self.n > WARPGROUP * 128
        policy, step = policy_of(form), 16 if form.accumulator.is_integer or is_slow_to_compile else 8
        is_plain = policy.on_wgmma and not (policy.promotes or policy.decodes) and policy.parts == form.products == 1
        is_crowded = self.pingpong and form.has_epilogue
        narrows = is_plain and not is_crowded and policy.is_k_major(form.b.transposed) and self.n % _NARROWING == 0
        return range(self.n, max(self.n - _NARROWING, 8) if narrows else self.n - 1, -step)

    @for_each_form
    def loaders(self, form: Form, width: int) -> tuple[TmaLoader, TmaLoader]:
        return loaders_for(form, self.policy(form), (self.m, width), self.parts[::-1])

    @for_each_form
    def mainloop(self, form: Form) -> Mainloop:
        return mainloop_for(self.policy(form), self.consumer_rows, self.n, self.widths(form))

    def stages(self, grid: PersistentGrid, form: Form, chip: Gpu) -> tuple[int, bool]:
        """And whether they reach into the epilogue's buffers, as they may if no tile follows. That costs a barrier."""
        loaders, room = self.loaders(form, grid.width), chip.shared_bytes - BARRIER_BYTES
        beside = stages_in(room - store.buffer_bytes(self.roles.consumers), loaders)
        stages = (
            stages_in(room, loaders)
            if grid.waves == 1 and beside < _ENOUGH_STAGES and not isinstance(loaders[0], GatherLoader)
            else beside
        )
        return stages, stages > beside

    def grid(self, problem: Gemm, chip: Gpu) -> PersistentGrid:
        """At the width that best fills the waves, with few columns over, and that L2 can keep up with."""

        def effort(grid: PersistentGrid) -> float:
            waiting = _STARVED if grid.starves(chip) else 1
            return (grid.waves + grid.tiles / grid.slots) * (grid.width + _TILE_OVERHEAD) * waiting

        like = problem.evened
        widths = [self.n] if like.uneven == N else self.widths(problem.form)
        grids = (PersistentGrid.of(like, chip, (self.m, width), self.parts) for width in widths)
        best = min(grids, key=effort)
        if problem.groups:  # whose tiles only the device can count
            tiles = most_tiles(problem, (best.rows, best.columns // problem.form.products))
            return best._replace(tiles=tiles, down=1, across=1)
        return best

    def is_lopsided(self, problem: Gemm) -> bool:
        """Whether a consumer sits out the lowest tiles, which then run ahead of the other readers of b."""
        rows = problem.m * policy_of(problem.form).parts
        return problem.m < problem.n and -rows % self.m >= self.consumer_rows

    def tile_refusal(self, problem: Gemm, policy: MainloopPolicy) -> str | None:
        if problem.slots and self != Persistent(128, 256):
            return "gathered rows come at half of TMA's pace, which only the widest tile hides"
        if problem.slots and (reason := gathering_refusal(problem, policy)):
            return reason
        problem = self.oriented(problem)
        if not policy.on_wgmma and (self.pair or self.pingpong):
            return "f64 is too slow to gain from shared loads or from taking turns"
        if problem.form.products > 1 and (self.swapped or self.n % 128):
            return "its columns cannot be shared out between two products"
        if policy.splits_late and self.pair == "m":
            return "workgroups that split their own rows would keep each other waiting"
        registers = self.roles.registers[1]
        return (
            self.mainloop(problem.form).refusal(problem.form.b.transposed, registers)
            or store.refusal(problem, self.consumer_rows, self.n, registers)
            or size_refusal(problem, self.m // policy.parts, self.widths(problem.form)[-1] // policy.parts)
        )

    def mapped_seconds(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> float:
        problem, factors = self.oriented(problem), factors[::-1] if self.swapped else factors
        form, policy, grid = problem.form, self.policy(problem.form), self.grid(problem, chip)
        raster, steps, parts = grid.raster(chip), ceil_div(problem.k, policy.depth), grid.tiles * grid.size
        step = self.mainloop(form).step_cost(self.loaders(form, grid.width), factors, self.roles.cooperating)
        rows, columns = self.m // policy.parts, grid.width // (policy.parts * form.products)
        in_step, adrift = (
            cost.reread(problem, rows * down * self.parts[0], columns * across * self.parts[1])
            for down, across in (raster.block, (1, 1))
        )
        down = problem.tiles_along(M, rows // self.roles.cooperating) / self.roles.cooperating
        wanted = problem.batch * down * problem.tiles_along(N, columns)
        l2_lines = parts * steps * step.requested_lines / chip.sms
        work = cost.Work(
            step,
            steps,
            tiles=grid.waves,
            waves=grid.waves,
            steps_in_flight=self.stages(grid, form, chip)[0] - 1,
            l2_lines=l2_lines,
            merged_lines=l2_lines * raster.merging,
            memory_bytes=bytes_moved(problem, factors),
            reread=in_step + (adrift - in_step) * _DRIFTING * (grid.waves > 1),
            sms_used=parts / (grid.waves * chip.sms),
            working=1 if problem.triangle else wanted / parts,
            store_lines=store.effort(problem, rows, columns) * (cost.ALONE if self.pingpong else 1),
            stores_hidden=(grid.waves - 1) * self.pingpong,
            cluster=grid.size > 1,
        )
        rates = cost.ONE_WAVE if grid.waves == 1 else cost.PERSISTENT
        is_exposed = problem.uneven is not None and not (self.pingpong or self.decodes)
        return cost.sustained(cost.seconds(work, rates, chip), work, chip) * (_BETWEEN_GROUPS if is_exposed else 1)

    def mapped_schedule(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> Schedule:
        problem, factors = self.oriented(problem), factors[::-1] if self.swapped else factors
        form, grid, (rows, columns) = problem.form.unaligned, self.grid(problem, chip), store.grain(problem)
        (a, b), (stages, in_buffers) = self.loaders(form, grid.width), self.stages(grid, form, chip)
        grain = max(rows, a.grain), self.mainloop(form).grain(form.b) or columns
        arguments = {
            **gemm_arguments(problem),
            **edge_arguments(problem, (a.results, b.results), grain),
            **pipeline_arguments((a, b), factors, stages, readers=1 if self.is_lopsided(problem) else _IN_STEP),
            **store.store_arguments(problem, b.results),
            "stages_in_buffers": int(in_buffers),
        }
        return grid.schedule(_kernel(self, form, chip.shared_bytes), arguments, chip)


@lru_cache(256)
def _kernel(instance: Persistent, form: Form, shared_bytes: int) -> KernelSpec:
    (a, b), widths, room = instance.loaders(form, instance.n), instance.widths(form), shared_bytes - BARRIER_BYTES
    kind = GroupedScheduler if form.groups else PersistentScheduler
    scheduler = kind((a.results, b.results), instance.parts, a.policy.depth, narrows=len(widths) > 1)
    stages, roles = Stages(room, stages_in(room, instance.loaders(form, widths[-1]))), instance.roles
    if form.groups:
        roles = replace(roles, producers=WARPGROUP if form.groups.gathered else WARP)
    facts = form, scheduler, a, b, instance.mainloop(form), roles, stages
    return KernelSpec(persistent_gemm, facts, (roles.consumers + 1) * WARPGROUP)


# Pairs are few, since neighbours' reads merge without them. They pay at the power limit, and on rows off cache lines.
INSTANCES = (
    *(Persistent(128, n, swapped=swapped) for swapped in (False, True) for n in (256, 192, 128, 96)),
    *(Persistent(128, 64, swapped=swapped) for swapped in (False, True)),
    *(Persistent(192, n) for n in (192, 96, 64)),
    Persistent(192, 192, swapped=True),
    *(Persistent(256, 192, swapped=swapped) for swapped in (False, True)),
    *(Persistent(m, n, pingpong=True) for m, n in ((128, 192), (128, 128), (64, 128))),
    *(Persistent(m, 192, pingpong=True, swapped=True) for m in (128, 64)),
    Persistent(128, 256, "m"),
    Persistent(128, 192, "n", swapped=True),
    Persistent(128, 192, "m", pingpong=True),
    *(Persistent(m, 128, "n", pingpong=True) for m in (128, 64)),
    *(Persistent(64, n, "n", pingpong=True, swapped=True) for n in (192, 128)),
)
