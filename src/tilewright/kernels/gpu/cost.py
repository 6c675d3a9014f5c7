"""The analytical model for GPUs. Families count their `Work`, and the rates in rates.csv turn the counts into time.

A step along K takes as long as the slowest of the tensor cores, shared memory, the loads and their latency. A kernel
takes as long as the slowest of its mainloop, L2, memory and its stores, plus its launch and its split-K fix-up.
Limits that lie close together also slow each other, so "slowest" is a p-norm.

The rates are fitted to Hopper (tools/fit.py). Other chips use them with their own clocks, SMs and bandwidths.
"""

import csv
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import NamedTuple

from tilewright.integers import ceil_div
from tilewright.kernels.gpu.epilogue import COOPERATIVE_LOADS, loads_at_once
from tilewright.kernels.gpu.scheduler import Grid
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu

LINE_BYTES = 128
RATES_FILE = Path(__file__).with_name("rates.csv")
# How much harder it is to store a line: without TMA, off a cache line, transposed, and by one warpgroup of two
BY_LANES, STRADDLED, TRANSPOSED, ALONE = 3.13, 0.576, 0.583, 1.15


class Step(NamedTuple):
    """What a workgroup asks of its SM for each step along K."""

    math_cycles: float
    shared_lines: float  # that the tensor cores read
    loaded_lines: float  # that arrive from L2; one that straddles a cache line counts twice
    requested_lines: float  # of those, the ones that no other workgroup multicasts
    copy_instructions: float = 0  # for each warp, where threads do the loading
    conversions: float = 0  # in instructions for each warp
    promotions: float = 0
    is_scaled: bool = False  # whether block scales multiply its sums
    decoding: float = 0  # in instructions, of all its warps
    # The tensor cores idle during a lone warpgroup's other work, unless a second workgroup feeds them.
    lone_promotions: float = 0
    lone_fragments: float = 0  # in lines
    lone_decoding: float = 0


class Work(NamedTuple):
    """A launch, as its busiest SM sees it."""

    step: Step
    steps: int  # for each tile
    tiles: int  # that pass through the SM
    waves: int  # in which they do, where several workgroups are resident
    steps_in_flight: float
    l2_lines: float  # for the average SM
    merged_lines: float  # what is left of those once each GPC has merged its SMs' reads
    memory_bytes: float
    reread: float  # the share of those that other workgroups or clusters ask for as well
    sms_used: float  # as a share of all
    store_lines: float  # for each tile, weighted by how hard they are to store
    stores_hidden: float  # the tiles whose stores overlap another's mainloop
    cluster: bool
    working: float = 1  # the share of the consumers that have sums to compute
    starts_early: bool = False  # whether it leaves room for the next kernel's prologue
    staged_lines: float = 0  # of sums that pass through shared memory
    # Split-K reads partial sums, in so many round trips: from its cluster's shared memory, and then from L2. There
    # the last workgroup to arrive reads them all, unless the fix-up is cooperative and each reads a share.
    dsmem_lines: float = 0
    dsmem_trips: int = 0
    fix_up_lines: float = 0
    fix_up_trips: int = 0
    cooperative_trips: int = 0


@dataclass(frozen=True)
class Rates:
    """A column of rates.csv: cycles for each of a count of the same name, unless a comment says otherwise."""

    # A step
    step: float = 0
    math: float = 0
    copy_instruction: float = 0
    conversion: float = 0
    promotion: float = 0
    scaled_step: float = 0
    decoding: float = 0
    lone_decoding: float = 0
    lone_promotion: float = 0
    lone_fragment: float = 0
    shared_line: float = 0
    loaded_line: float = 0
    requested_line: float = 0
    latency: float = 0
    step_norm: float = 0
    # The shares by which steps slow down
    contention: float = 0  # when all SMs are busy
    multicast: float = 0  # in a cluster, unless under ping-pong
    # Memory's time over that at the chip's bandwidth, and what is added to that ratio
    memory: float = 0
    reread: float = 0  # as lines go to both partitions of L2
    cluster_reread: float = 0
    # The rest of a kernel
    l2_line: float = 0
    merged_line: float = 0
    store_line: float = 0
    norm: float = 0
    launch: float = 0
    wave: float = 0
    early_start: float = 0
    staged_line: float = 0
    dsmem_line: float = 0
    dsmem_trip: float = 0
    fix_up: float = 0
    fix_up_line: float = 0
    fix_up_trip: float = 0
    cooperative: float = 0
    cooperative_trip: float = 0


def _column(name: str) -> Rates:
    rows = csv.DictReader(RATES_FILE.read_text().splitlines(), skipinitialspace=True)
    return Rates(**{row["term"]: float(row[name]) for row in rows})


# A persistent kernel with one wave has rates of its own, since neighbours then stay in step and their reads merge.
PERSISTENT, ONE_WAVE, SLICED, TILED = map(_column, ("persistent", "one_wave", "sliced", "tiled"))
DECODING, DIRECT = map(_column, ("decoding", "direct"))  # the sliced and the direct family, on quantised weights
ENERGY = _column("energy")  # what each count takes of Hopper's power, in cycles at its limit


def _slowest(norm: float, first: float, second: float, third: float = 0, fourth: float = 0) -> float:
    total = first + second + third + fourth  # shares of it do not overflow, however high the norm
    powers = (first / total) ** norm + (second / total) ** norm + (third / total) ** norm + (fourth / total) ** norm
    slowest: float = total * powers ** (1 / norm)
    return slowest


def _load_cycles(step: Step, rates: Rates) -> float:
    return step.loaded_lines * rates.loaded_line + step.requested_lines * rates.requested_line


def _step_cycles(work: Work, rates: Rates) -> float:
    step, alone = work.step, work.waves / work.tiles  # the share of the time without a second workgroup
    idling = step.lone_promotions * rates.lone_promotion + step.lone_fragments * rates.lone_fragment
    issuing = (
        step.copy_instructions * rates.copy_instruction
        + step.conversions * rates.conversion
        + step.promotions * rates.promotion
        + step.is_scaled * rates.scaled_step
    )
    decoding = step.decoding * rates.decoding + step.lone_decoding * rates.lone_decoding * alone
    math = rates.step + ((step.math_cycles * rates.math + issuing + idling * alone) ** 2 + decoding**2) ** 0.5
    latency = rates.latency / work.steps_in_flight * alone
    return _slowest(rates.step_norm, math, step.shared_lines * rates.shared_line, _load_cycles(step, rates), latency)


def _memory_cycles(work: Work, rates: Rates, chip: Gpu) -> float:
    waste = work.reread * (rates.reread + work.cluster * rates.cluster_reread)
    return work.memory_bytes / chip.bandwidth * chip.clock * (rates.memory + waste)


def _split_k_cycles(work: Work, rates: Rates) -> float:
    return (
        work.staged_lines * rates.staged_line
        + work.dsmem_lines * rates.dsmem_line
        + work.dsmem_trips * rates.dsmem_trip
        + (work.fix_up_trips > 0) * rates.fix_up
        + work.fix_up_lines * rates.fix_up_line
        + work.fix_up_trips * rates.fix_up_trip
        + (work.cooperative_trips > 0) * rates.cooperative
        + work.cooperative_trips * rates.cooperative_trip
    )


def seconds(work: Work, rates: Rates, chip: Gpu) -> float:
    """Of a launch in a short burst. It has no branches, so that a fit can pass arrays for the counts."""
    store = work.store_lines * rates.store_line
    slowing = rates.contention * work.sms_used + rates.multicast * work.cluster * (work.stores_hidden == 0)
    step = _step_cycles(work, rates) * (1 + slowing)
    mainloop = work.tiles * work.steps * step + (work.tiles - work.stores_hidden - 1) * store
    l2 = work.l2_lines * rates.l2_line + work.merged_lines * rates.merged_line
    body = _slowest(rates.norm, mainloop, l2, _memory_cycles(work, rates, chip), work.stores_hidden * store)
    start = rates.launch + work.starts_early * rates.early_start + (work.waves - 1) * rates.wave
    return (start + body + store + _split_k_cycles(work, rates)) / chip.clock


def sustained(burst: float, work: Work, chip: Gpu, energy: Rates = ENERGY) -> float:
    """The time of a launch that takes `burst` alone, when such launches keep Hopper at its power limit.

    There the clock falls until time follows energy, so sums that are computed twice cost, and idle SMs hardly do.
    """
    step, steps = work.step, work.tiles * work.sms_used * work.steps
    math = (step.math_cycles * energy.math + step.shared_lines * energy.shared_line) * work.working
    memory = work.memory_bytes / chip.bandwidth * energy.memory
    dynamic = steps * (math + _load_cycles(step, energy)) / chip.clock + memory
    return _slowest(energy.norm, burst, dynamic)


def reread(problem: Gemm, rows: float, columns: float) -> float:
    """`Work.reread`, where a workgroup or cluster asks once for what so many rows and columns of `out` need."""
    readers = (problem.a, ceil(problem.n / columns)), (problem.b, ceil(problem.m / rows))
    return sum(factor.distinct_bytes * (1 - 1 / count) for factor, count in readers) / problem.bytes_moved


def grid_work(grid: Grid, step: Step, steps_in_flight: float, threads: int, resident: int, loads: int = 16) -> Work:
    """For a family that gives each slice of each tile its own workgroup."""
    chip, problem, raster, dtype = grid.chip, grid.problem, grid.raster, grid.problem.form.accumulator
    cluster, (down, across) = raster.together * grid.cluster_splits, raster.block
    tiles = ceil_div(grid.groups, chip.sms_for(cluster))
    waves = ceil_div(tiles, resident)
    rows, columns = min(grid.tile[0], problem.m), min(grid.tile[1], problem.n * problem.form.products)
    my_lines = rows * columns * dtype.size / LINE_BYTES / grid.cluster_splits
    runs, slices = loads_at_once(dtype, grid.tile[0], grid.tile[1], threads)
    _, splits_at_once = loads_at_once(dtype, grid.tile[0], grid.tile[1], threads, loads)
    turns = ceil_div(rows * grid.tile[1] * dtype.size, 16 * threads * grid.cluster_splits * runs)
    cooperative_turns = ceil_div(rows * grid.tile[1] * dtype.size, 16 * threads * grid.splits)
    l2_lines = grid.groups * grid.steps * step.requested_lines / chip.sms
    last_adds = grid.global_splits > 1 and not grid.is_cooperative
    return Work(
        step,
        grid.steps,
        tiles,
        waves,
        steps_in_flight,
        l2_lines=l2_lines,
        merged_lines=l2_lines * raster.merging,
        memory_bytes=problem.bytes_moved,
        reread=reread(problem, grid.tile[0] * down, grid.tile[1] * across / problem.form.products),
        sms_used=min(grid.groups / chip.sms, 1),
        store_lines=my_lines * 128 / threads * problem.epilogue_weight * (1 + (grid.global_splits > 1)),
        stores_hidden=tiles - waves,
        staged_lines=grid.tile[0] * grid.tile[1] * dtype.size / LINE_BYTES,
        cluster=cluster > 1,
        starts_early=2 * tiles <= resident,
        dsmem_lines=tiles * my_lines * (grid.cluster_splits - 1),
        dsmem_trips=waves * turns * ceil_div(grid.cluster_splits, slices) * (grid.cluster_splits > 1),
        fix_up_lines=my_lines * grid.global_splits * last_adds,
        fix_up_trips=turns * ceil_div(grid.global_splits, splits_at_once) * last_adds,
        cooperative_trips=cooperative_turns * ceil_div(grid.global_splits, COOPERATIVE_LOADS) * grid.is_cooperative,
    )
