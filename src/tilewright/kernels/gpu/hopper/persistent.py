"""Hopper's family for products with many tiles: persistent and warp-specialised."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from tilewright.builder import Builder
from tilewright.builder.hopper import WARP, WARPGROUP, WGMMA_M, Mbarriers, Narrowing, hopper_of
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.grid import size_refusal
from tilewright.kernels.gpu.hopper import consumer, store
from tilewright.kernels.gpu.hopper.consumer import Consumer, Pingpong, Scales
from tilewright.kernels.gpu.hopper.deal import Deal, my_parts
from tilewright.kernels.gpu.hopper.family import Factors, HopperInstance
from tilewright.kernels.gpu.hopper.method import Method, method_of
from tilewright.kernels.gpu.hopper.ring import (
    BARRIER_BYTES,
    Side,
    TensorRing,
    bytes_moved,
    ring_arguments,
    sides_of,
    stages_in,
)
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Kernel, Schedule

_WARPS = WARPGROUP // WARP
_NARROWING = 64  # the span of a kernel's widths, each of which adds to its compile time
_ENOUGH_STAGES = 8  # to cover the latency of memory
_DRIFTING = 0.25  # the share of a cluster's reads that no longer come together, after the first wave
_TILE_OVERHEAD = 32  # in columns: what a tile costs however narrow it is
_STARVED = 1.1  # times as long, for tiles that wait for L2
_IN_STEP = 3  # so many neighbours of one pace read a line at nearly the same time


@dataclass(frozen=True)
class Persistent(HopperInstance):
    m: int
    n: int  # at most
    pair: Literal["m", "n", ""] = ""  # the direction in which two workgroups lie that share tiles
    pingpong: bool = False  # the consumers take whole tiles in turn, so one's epilogue hides behind the other
    swapped: bool = False  # it computes the transpose, since wgmma is free in width but not in height

    can_split = False

    @property
    def name(self) -> str:
        flags = "_pingpong" * self.pingpong + f"_pair{self.pair}" * bool(self.pair) + "_swapped" * self.swapped
        return f"hopper_{self.m}x{self.n}{flags}"

    def has_compile_penalty(self, problem: Gemm) -> bool:
        if self.m != 128 or self.pair or self.pingpong:
            return True
        if problem.form.operand.bits >= 32:  # whose tiles do not narrow
            return self.n > (96 if self.swapped else 128)
        return self.n % _NARROWING != 0 or (self.swapped and self.n > 128)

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

    @property
    def abreast(self) -> int:
        """The consumers that share a tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.m // self.abreast

    @property
    def registers(self) -> tuple[int, int]:
        """For a thread of the producer, and of a consumer."""
        if self.consumers == 3:
            return 32, 160
        return (24, 240) if self.consumer_rows * self.n >= WARPGROUP * 128 else (40, consumer.USUAL_REGISTERS)

    def widths(self, form: Form) -> range:
        """Those that a launch can choose from. Only plain sums narrow, and only where b has a line for each column.

        Narrowing takes instructions in every step, which would queue behind another consumer's epilogue.
        """
        is_slow_to_compile = self.consumer_rows * self.n > WARPGROUP * 128
        method, step = method_of(form), 16 if form.accumulator.is_integer or is_slow_to_compile else 8
        is_plain = method.on_wgmma and not method.promotes and method.parts == form.twins == 1
        is_crowded = self.pingpong and form.has_epilogue
        narrows = is_plain and not is_crowded and method.is_k_major(form.b.transposed) and self.n % _NARROWING == 0
        return range(self.n, max(self.n - _NARROWING, 8) if narrows else self.n - 1, -step)

    def sides(self, form: Form, width: int) -> tuple[Side, Side]:
        return sides_of(form, (self.m, width), self.parts[::-1])

    def room(self, shared_bytes: int) -> int:
        """For the ring."""
        return shared_bytes - BARRIER_BYTES

    @property
    def buffer_bytes(self) -> int:
        """Through which results leave. They are the end of the ring's room."""
        return self.consumers * _WARPS * store.WARP_BYTES

    def stages(self, deal: Deal, form: Form, chip: Gpu) -> tuple[int, bool]:
        """And whether they reach into the buffers, as they may if no tile follows. That costs a barrier."""
        sides, room = self.sides(form, deal.width), self.room(chip.shared_bytes)
        beside = stages_in(room - self.buffer_bytes, sides)
        stages = stages_in(room, sides) if deal.waves == 1 and beside < _ENOUGH_STAGES else beside
        return stages, stages > beside

    def deal(self, problem: Gemm, chip: Gpu) -> Deal:
        """At the width that best fills the waves, with few columns over, and that L2 can keep up with."""

        def effort(deal: Deal) -> float:
            waiting = _STARVED if deal.starves(chip) else 1
            return (deal.waves + deal.tiles / deal.slots) * (deal.width + _TILE_OVERHEAD) * waiting

        deals = (Deal.of(problem, chip, (self.m, width), self.parts) for width in self.widths(problem.form))
        return min(deals, key=effort)

    def is_lopsided(self, problem: Gemm) -> bool:
        """Whether a consumer sits out the lowest tiles, which then run ahead of the other readers of b."""
        rows = problem.m * method_of(problem.form).parts
        return problem.m < problem.n and -rows % self.m >= self.consumer_rows

    def tile_refusal(self, problem: Gemm, method: Method) -> str | None:
        problem = self.oriented(problem)
        if not method.on_wgmma and (self.pair or self.pingpong):
            return "f64 is too slow to gain from shared loads or from taking turns"
        if problem.form.twins > 1 and (self.swapped or self.n % 128):
            return "its columns cannot be shared out between two products"
        if method.splits_late and self.pair == "m":
            return "workgroups that split their own rows would keep each other waiting"
        registers = self.registers[1]
        return (
            consumer.refusal(method, self.consumer_rows, self.n, problem.form.b.transposed, registers)
            or store.refusal(problem, self.consumer_rows, self.n, registers)
            or size_refusal(problem, self.m // method.parts, self.widths(problem.form)[-1] // method.parts)
        )

    def mapped_seconds(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> float:
        problem, factors = self.oriented(problem), factors[::-1] if self.swapped else factors
        form, method, deal = problem.form, method_of(problem.form), self.deal(problem, chip)
        seating, steps, parts = deal.seating(chip), ceil_div(problem.k, method.depth), deal.tiles * deal.size
        step = consumer.step_cost(self.sides(form, deal.width), factors, self.consumer_rows, self.abreast)
        rows, columns = self.m // method.parts, deal.width // (method.parts * form.twins)
        in_step, adrift = (
            cost.reread(problem, rows * down * self.parts[0], columns * across * self.parts[1])
            for down, across in (seating.block, (1, 1))
        )
        wanted = problem.batch * round_up(problem.m, rows // self.abreast) / rows * ceil_div(problem.n, columns)
        l2_lines = parts * steps * step.requested_lines / chip.units
        work = cost.Work(
            step,
            steps,
            tiles=deal.waves,
            rounds=deal.waves,
            steps_in_flight=self.stages(deal, form, chip)[0] - 1,
            l2_lines=l2_lines,
            merged_lines=l2_lines * seating.merging,
            memory_bytes=bytes_moved(problem, factors),
            reread=in_step + (adrift - in_step) * _DRIFTING * (deal.waves > 1),
            units_used=parts / (deal.waves * chip.units),
            working=wanted / parts,
            store_lines=store.effort(problem, rows, columns) * (cost.ALONE if self.pingpong else 1),
            stores_hidden=(deal.waves - 1) * self.pingpong,
            cluster=deal.size > 1,
            starved=deal.size * deal.starves(chip),
        )
        rates = cost.ONE_WAVE if deal.waves == 1 else cost.PERSISTENT
        return cost.sustained(cost.seconds(work, rates, chip), work, chip)

    def mapped_schedule(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> Schedule:
        problem, factors = self.oriented(problem), factors[::-1] if self.swapped else factors
        form, deal, (rows, columns) = problem.form.unaligned, self.deal(problem, chip), store.grain(problem)
        stages, in_buffers = self.stages(deal, form, chip)
        grains, readers = (rows, self.n if form.b.scale else columns), 1 if self.is_lopsided(problem) else _IN_STEP
        arguments = {
            **gemm_arguments(problem),
            **ring_arguments(self.sides(form, deal.width), factors, grains, stages, readers),
            **store.store_arguments(problem.out, deal.width // form.twins),
            "ring_in_buffers": int(in_buffers),
        }
        kernel = Kernel(persistent_gemm, (form, self), (self.consumers + 1) * WARPGROUP)
        return deal.schedule(kernel, arguments, chip)


def persistent_gemm(k: Builder, form: Form, tile: Persistent) -> None:
    """One thread loads tile after tile into the ring; warpgroups multiply them and store the results."""
    hopper, method, widths, (a, b) = hopper_of(k), method_of(form), tile.widths(form), tile.sides(form, tile.n)
    calls, room = Mbarriers.allocate(k, "turns", 2 * tile.pingpong, _WARPS), tile.room(k.machine.shared_bytes)
    ring = TensorRing(k, (a, b), room, stages_in(room, tile.sides(form, widths[-1])), tile.abreast * _WARPS)
    with k.when(k.thread == 0):
        ring.initialise()
        calls.initialise()
    hopper.publish_mbarriers(k) if tile.pair else k.barrier()
    warp, consumer_warps, operands = hopper.uniform(k.wave), tile.consumers * _WARPS, Operands(k, form)
    steps = k.ceil_div(operands.k, method.depth)
    narrowing = Narrowing(widths, (tile.n - k.argument("width")) // -widths.step) if len(widths) > 1 else None
    width = k.argument("width") if narrowing else b.width

    def produce() -> None:
        hopper.keep_registers(k, tile.registers[0], more=False)
        with k.when(warp == consumer_warps), k.when(hopper.elect_one(k)):
            for product, row, column in my_parts(operands, (tile.m, width), tile.parts):
                sources = [(product.a, a.start(row)), (product.b, b.start(column))]
                ring.produce(sources, product.batch, k.index(0), steps)
            ring.await_readers()

    def consume() -> None:
        hopper.keep_registers(k, tile.registers[1], more=True)
        me = warp // _WARPS
        first_row, first, every = (0, me, 2) if tile.pingpong else (me * tile.consumer_rows, 0, 1)
        sums = Consumer(ring, first_row, tile.consumer_rows, narrowing)
        buffers = ring.memory + (room - tile.buffer_bytes) + warp * store.WARP_BYTES
        results = store.warp_store(k, form.out, buffers, tile.consumer_rows * tile.n)
        multiply = Pingpong(sums, ring, calls, me, steps).multiply if tile.pingpong else partial(sums.multiply, steps)
        k.machine.await_earlier_kernels(k)
        for product, row, column in my_parts(operands, (tile.m, width), tile.parts, first, every):
            top, left = a.start(row) + first_row, b.start(column)
            corner, bottom = (top + warp % _WARPS * store.ROWS, left), top + tile.consumer_rows
            scales = Scales(product.a, product.m, corner[0]), Scales(product.b.transposed, product.n, left)
            store.prefetch_inputs(product, corner, tile.consumer_rows, b.width)
            # Past an edge it sits the tile out: at the power limit, sums that nobody wants cost time.
            has_rows = k.maximum(top, row) < k.minimum(bottom, product.m * method.parts)
            is_wanted = has_rows & (column < product.n * method.parts)
            blocks = multiply(scales, wanted=is_wanted)
            with k.when(k.argument("ring_in_buffers") != 0):
                hopper.named_barrier(k, 1, tile.abreast * WARPGROUP)
            with k.when(is_wanted):
                results.store(product, blocks, corner, (row, column), width)
        results.close()

    k.branch(warp >= consumer_warps, produce, consume)


# Pairs are few, since neighbours' reads merge without them. They pay at the power limit, and on rows off cache lines.
INSTANCES = (
    *(Persistent(128, n, swapped=swapped) for swapped in (False, True) for n in (256, 192, 128, 96)),
    Persistent(128, 64),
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
