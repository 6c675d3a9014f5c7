"""Hopper's family for products with many tiles: persistent and warp-specialised."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilewright.arrays.dtypes import u8
from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.grid import locate_tile, size_refusal
from tilewright.kernels.gpu.hopper import consumer, store
from tilewright.kernels.gpu.hopper.consumer import Consumer, Scales
from tilewright.kernels.gpu.hopper.family import Factors, HopperInstance
from tilewright.kernels.gpu.hopper.method import Method, method_of
from tilewright.kernels.gpu.hopper.ring import (
    BARRIER_BYTES,
    Blocks,
    Side,
    TensorRing,
    bytes_moved,
    ring_arguments,
    sides_of,
)
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Kernel, Launch, Schedule
from tilewright.targets.nvidia import hopper
from tilewright.targets.nvidia.hopper import WARP, WARPGROUP, Barriers

CONSUMERS, CONSUMER_WARPS = 2, 8
_MAX_STAGES = 12


@dataclass(frozen=True)
class Persistent(HopperInstance):
    m: int
    n: int
    pair: Literal["m", "n", ""] = ""  # the direction in which two workgroups lie that share tiles
    pingpong: bool = False  # the consumers take whole tiles in turn, so one's epilogue hides behind the other
    swapped: bool = False  # it computes the transpose, since wgmma is free in width but not in height

    can_split = False

    @property
    def name(self) -> str:
        flags = "_pingpong" * self.pingpong + f"_pair{self.pair}" * bool(self.pair) + "_swapped" * self.swapped
        return f"hopper_{self.m}x{self.n}{flags}"

    def is_niche(self, problem: Gemm) -> bool:
        is_plain = self.m == 128 and self.n <= 128 and not (self.pair or self.pingpong)
        if problem.form.operand.bits >= 32:  # whose steps are long enough to need no tricks
            return not is_plain
        is_odd = self.n % 64 != 0 or self.m > 128 or self.pair == "n"
        return is_odd or (self.pingpong and bool(self.pair)) or (is_plain and self.n > 64)

    @property
    def is_swapped(self) -> bool:
        return self.swapped

    def oriented(self, problem: Gemm) -> Gemm:
        return problem.transposed if self.swapped else problem

    @property
    def cluster(self) -> tuple[int, int]:
        return 1 + (self.pair == "m"), 1 + (self.pair == "n")

    @property
    def consumer_rows(self) -> int:
        return self.m if self.pingpong else self.m // CONSUMERS

    def sides(self, form: Form) -> tuple[Side, Side]:
        return sides_of(form, (self.m, self.n), self.cluster[::-1])

    def stages(self, form: Form, shared_bytes: int) -> int:
        room = shared_bytes - CONSUMER_WARPS * store.WARP_BYTES - 2 * BARRIER_BYTES
        return min(room // sum(map(Side.bytes, self.sides(form))), _MAX_STAGES)

    def cluster_results(self, form: Form) -> tuple[int, int]:
        """The rows and columns of `out` that a cluster computes at a time."""
        (down, across), parts = self.cluster, method_of(form).parts
        return self.m * down // parts, self.n * across // (parts * form.twins)

    def cluster_tiles(self, problem: Gemm) -> int:
        rows, columns = self.cluster_results(problem.form)
        return problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)

    def tile_refusal(self, problem: Gemm, method: Method) -> str | None:
        problem = self.oriented(problem)
        if not method.on_wgmma and (self.pair or self.pingpong):
            return "f64 is too slow to gain from shared loads or from taking turns"
        if problem.form.twins > 1 and (self.swapped or self.n % 128):
            return "its columns cannot be shared out between two products"
        if method.splits_late and self.pair == "m":
            return "workgroups that split their own rows would keep each other waiting"
        return (
            consumer.refusal(method, self.consumer_rows, self.n, problem.form.b.transposed)
            or store.refusal(problem, self.consumer_rows, self.n)
            or size_refusal(problem, self.m // method.parts, self.n // method.parts)
        )

    def mapped_seconds(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> float:
        problem, size, method = self.oriented(problem), 1 + bool(self.pair), method_of(problem.form)
        tiles, steps = self.cluster_tiles(problem) * size, ceil_div(problem.k, method.depth)
        turns, factors = ceil_div(tiles, chip.units_for(size)), factors[::-1] if self.swapped else factors
        step = consumer.step_cost(
            self.sides(problem.form), factors, self.consumer_rows, 1 if self.pingpong else CONSUMERS
        )
        store_lines = store.effort(problem, self.m // method.parts, self.n // (method.parts * problem.form.twins))
        work = cost.Work(
            step,
            steps,
            tiles=turns,
            rounds=turns,
            steps_in_flight=self.stages(problem.form, chip.shared_bytes) - 1,
            l2_lines=tiles * steps * step.requested_lines / chip.units,
            memory_bytes=bytes_moved(problem, factors),
            reread=cost.reread(problem, *self.cluster_results(problem.form)),
            units_used=tiles / (turns * chip.units),
            store_lines=store_lines * (cost.ALONE if self.pingpong else 1),
            stores_hidden=(turns - 1) * self.pingpong,
            cluster=size > 1,
        )
        return cost.sustained(cost.seconds(work, cost.PERSISTENT, chip), work, chip)

    def mapped_schedule(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> Schedule:
        problem, factors = self.oriented(problem), factors[::-1] if self.swapped else factors
        form, size, tiles = problem.form.unaligned, 1 + bool(self.pair), self.cluster_tiles(problem)
        rows, columns = store.grain(problem)
        maps = ring_arguments(self.sides(form), factors, (rows, self.n if form.b.scale else columns))
        launch = Launch(
            Kernel(persistent_gemm, (form, self), (CONSUMERS + 1) * WARPGROUP),
            min(tiles, chip.units // size) * size,
            {**gemm_arguments(problem), **maps, **store.store_arguments(problem.out), "tiles": tiles},
            cluster=size,
        )
        return Schedule((launch,))


def persistent_gemm(k: Builder, form: Form, tile: Persistent) -> None:
    """One thread loads tile after tile into the ring; two warpgroups multiply them and store the results."""
    buffers = k.shared("results", u8, CONSUMER_WARPS * store.WARP_BYTES, align=1024)
    turns = Barriers.allocate(k, "turns", CONSUMERS, arrivals=WARPGROUP // WARP)
    readers = CONSUMER_WARPS // (CONSUMERS if tile.pingpong else 1)
    method, (a, b) = method_of(form), tile.sides(form)
    ring = TensorRing(k, (a, b), tile.stages(form, k.machine.shared_bytes), readers)
    with k.when(k.thread == 0):
        ring.initialise()
        turns.initialise()
    hopper.sync_cluster_after_setup(k) if tile.pair else k.barrier()
    warp = hopper.uniform(k.wave)
    operands = Operands(k, form)
    steps = k.ceil_div(operands.k, method.depth)

    def produce() -> None:
        hopper.keep_registers(k, 40, more=False)
        with k.when(warp == CONSUMER_WARPS), k.when(hopper.elect_one(k)):
            for product, row, column in _my_tiles(operands, tile):
                sources = [(product.a, a.start(row)), (product.b, b.start(column))]
                ring.produce(sources, product.batch, k.index(0), steps)
            ring.await_readers()

    def consume() -> None:
        hopper.keep_registers(k, 232, more=True)
        k.machine.await_earlier_kernels(k)
        me, first_row = warp // 4, 0 if tile.pingpong else warp // 4 * tile.consumer_rows
        sums = Consumer(ring, first_row, tile.consumer_rows)
        results = store.warp_store(k, form, buffers + warp * store.WARP_BYTES)
        parity = k.variable(me ^ 1)  # the first consumer's first turn needs no call

        def in_turn(scales: tuple[Scales, Scales]) -> Blocks:
            with k.when(steps > 0):
                turns.wait(me, parity.value)
            parity.value ^= 1
            blocks = sums.multiply(steps, scales, issued=lambda: turns.arrive(me ^ 1, where=k.lane == 0))
            ring.position.skip(steps)
            return blocks

        if tile.pingpong:
            ring.position.skip(me * steps)
        for product, row, column in _my_tiles(operands, tile, *((me, CONSUMERS) if tile.pingpong else ())):
            corner = a.start(row) + first_row + warp % 4 * store.ROWS, b.start(column)
            scales = Scales(product.a, product.m, corner[0]), Scales(product.b.transposed, product.n, corner[1])
            store.prefetch_inputs(product, corner, tile.consumer_rows, b.width)
            blocks = in_turn(scales) if tile.pingpong else sums.multiply(steps, scales)
            results.store(product, blocks, corner, owned=(row, column))
        results.close()

    k.branch(warp >= CONSUMER_WARPS, produce, consume)


def _my_tiles(
    operands: Operands, tile: Persistent, first: Value | int = 0, every: int = 1
) -> Iterator[tuple[Operands, Value, Value]]:
    """A loop over this workgroup's tiles of real sums, or over every so many. Clusters deal them out in turn."""
    k, (down, across), method = operands.m.k, tile.cluster, method_of(operands.form)
    cluster, rank = divmod(k.group, down * across)
    clusters = k.groups // (down * across)
    for number in k.range(cluster + clusters * first, k.argument("tiles"), clusters * every):
        product, row, column = locate_tile(number, *tile.cluster_results(operands.form))
        further = rank % down * tile.m, rank % across * (tile.n // operands.form.twins)
        yield operands.product(product), row * method.parts + further[0], column * method.parts + further[1]


# Widths come in fine steps so that one of them fills the last wave. Pairs come both ways, since it pays most to share
# the operand that arrives from memory.
INSTANCES = (
    *(Persistent(128, n, "m") for n in (256, 224, 208, 192, 144, 128, 112)),
    *(Persistent(128, n, "n") for n in (192, 112)),
    *(Persistent(128, n) for n in (160, 128, 96, 64)),
    Persistent(128, 96, swapped=True),
    Persistent(256, 64),
    Persistent(256, 112, "m", swapped=True),
    *(Persistent(128, n, "m", swapped=True) for n in (224, 176)),
    *(Persistent(128, n, "n", swapped=True) for n in (192, 160, 144, 112, 96, 80)),
    *(Persistent(128, n, "m", pingpong=True) for n in (192, 160)),
    Persistent(128, 128, "n", pingpong=True),
    Persistent(128, 128, pingpong=True),
    Persistent(64, 128, pingpong=True),
    Persistent(64, 112, "n", pingpong=True),
    Persistent(64, 96, "m", pingpong=True),
    *(Persistent(64, n, "n", pingpong=True, swapped=True) for n in (144, 96)),
)
