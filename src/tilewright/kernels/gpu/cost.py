"""The analytical model for GPUs. Families count their work; the rates here turn the counts into time.

A step takes as long as the slowest of the matrix units, shared memory and the feed from L2, and a kernel as
long as the slowest of its steps, L2 and memory. Limits that lie close together also slow each other, so
"slowest" is a p-norm. The rates are a least-squares fit to every instance's time on random shapes, on an
H100 (tools/fit.py); other chips use them with their own clocks, units and bandwidths.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.epilogue import COOPERATIVE_LOADS, loads_at_once
from tilewright.kernels.gpu.scheduler import Grid
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu

LINE_BYTES = 128
# How much harder it is to store a line: without TMA, off a cache line, transposed, and by one warpgroup of two
BY_LANES, STRADDLED, TRANSPOSED, ALONE = 3.13, 0.576, 0.583, 1.15


class Step(NamedTuple):
    """What a workgroup asks of its unit for each step along K."""

    math_cycles: float
    shared_lines: float  # that the matrix units read
    loaded_lines: float  # that arrive from L2; one that straddles a cache line counts twice
    requested_lines: float  # of those, the ones that this workgroup asks for itself
    outside_lines: float = 0  # that TMA fills with zeros
    copy_instructions: float = 0  # for each wave, where work-items do the loading
    # Work beside the tensor cores' own, which idle meanwhile if no second warpgroup or workgroup feeds them
    promotions: float = 0
    is_lone: bool = False
    lone_promotions: float = 0
    lone_fragments: float = 0  # in lines
    conversions: float = 0  # in instructions for each wave
    is_long: bool = False  # as steps of f64 and of split f32 are, beside which the other units' loads matter less


class Work(NamedTuple):
    """A launch, as its busiest unit sees it."""

    step: Step
    steps: int  # for each tile
    tiles: int  # that pass through the unit
    rounds: int  # in which they do, where several workgroups are resident
    steps_in_flight: float
    l2_lines: float  # for the average unit
    memory_bytes: float
    reread: float  # the share of those that other workgroups or clusters ask for as well
    sms_used: float  # as a share of all
    store_lines: float  # for each tile, weighted by how hard they are to store
    stores_hidden: float = 0  # the tiles whose stores run beside another's steps
    staged_lines: float = 0  # of a tile's sums, which pass through shared memory whether wanted or not
    merged_lines: float = 0  # what is left of the l2_lines once complexes have merged their reads
    uneven: float = 0  # the further workgroups, as a share, that would give each pair of units as many
    working: float = 1  # the share of the consumers that have sums to compute
    cluster: bool = False
    starved: int = 0  # the workgroups of a tile that waits for L2, as small ones do outside large clusters
    leaves_room: bool = False  # for the next kernel to set itself up meanwhile
    cluster_lines: float = 0  # read from peers
    cluster_trips: int = 0
    part_lines: float = 0  # read from other teams
    part_trips: int = 0
    meets: bool = False  # whether teams meet in global memory
    share_lines: float = 0  # read from other teams, where all wait and each adds up a share
    share_trips: int = 0
    waits: bool = False


@dataclass(frozen=True)
class Rates:
    """Cycles for each of a thing, in one family."""

    launch: float
    round: float
    tile: float
    step: float
    math: float
    shared_line: float
    loaded_line: float
    requested_line: float
    latency: float
    l2_line: float
    memory: float  # times the time at the chip's bandwidth
    crowding: float  # the share by which steps slow down when all units work
    store_line: float
    cluster: float
    long_math: float
    long_crowding: float
    step_norm: float
    norm: float
    merged_line: float = 0
    pairing: float = 0  # the share by which steps slow down in a pair, unless its consumers take turns
    starving: float = 0  # the share by which a tile slows down for each workgroup that starves
    rereading: float = 0  # the share by which memory slows down when its lines go to both halves of L2
    pair_rereading: float = 0
    cluster_rereading: float = 0  # and more, since peers spread a line's readers over all complexes
    idle_sms: float = 0  # and by which it would with no unit at work, since too few reads are then in flight
    unevenness: float = 0  # and by which it does while workgroups that got less of it finish alone
    outside_line: float = 0
    copy_instruction: float = 0
    promotion: float = 0
    lone_step: float = 0
    lone_promotion: float = 0
    lone_fragment: float = 0
    conversion: float = 0
    head_start: float = 0
    staged_line: float = 0
    cluster_line: float = 0
    cluster_trip: float = 0
    part_line: float = 0
    part_trip: float = 0
    meeting: float = 0
    share_line: float = 0
    share_trip: float = 0
    spinning: float = 0


@dataclass(frozen=True)
class Energies:
    """What each of a thing takes of Hopper's power, as cycles at its limit."""

    math: float
    long_math: float
    shared_line: float
    loaded_line: float
    requested_line: float
    memory: float  # times the time at the chip's bandwidth
    idle: float  # times the time alone
    norm: float


ENERGIES = Energies(
    math=0.737,
    long_math=0.628,
    shared_line=0.0541,
    loaded_line=0.0448,
    requested_line=0.0907,
    memory=0.108,
    idle=0.18,
    norm=3.53,
)
PERSISTENT = Rates(
    launch=2510,
    round=163,
    tile=47.1,
    step=17.1,
    math=0.908,
    shared_line=0.959,
    loaded_line=0.286,
    requested_line=1.16,
    latency=1980,
    l2_line=1.5,
    memory=1.01,
    crowding=0.181,
    store_line=2.74,
    cluster=276,
    long_math=0.858,
    long_crowding=0.099,
    step_norm=24,
    norm=4.05,
    merged_line=0.702,
    pairing=0.0412,
    rereading=0.069,
    pair_rereading=0.658,
    idle_sms=0.0824,
    outside_line=11,
    promotion=36.3,
    lone_step=22,
    lone_promotion=117,
    lone_fragment=0.2,
)
# The persistent family's too, when each unit has one tile: neighbours then stay in step, and their reads merge.
ONE_WAVE = Rates(
    launch=2050,
    round=195,
    tile=258,
    step=21.2,
    math=0.805,
    shared_line=0.991,
    loaded_line=0.398,
    requested_line=0.919,
    latency=1580,
    l2_line=1.37,
    memory=1.02,
    crowding=0.352,
    store_line=4.32,
    cluster=12.7,
    long_math=0.691,
    long_crowding=0.315,
    step_norm=94.9,
    norm=7,
    merged_line=0.845,
    pairing=0.0168,
    starving=0.0949,
    rereading=0.0435,
    pair_rereading=1.09,
    idle_sms=0.0705,
    outside_line=15.4,
    promotion=46.8,
    lone_step=40.1,
    lone_promotion=192,
    lone_fragment=0.2,
)
SLICED = Rates(
    launch=2150,
    round=2160,
    tile=608,
    step=32.3,
    math=0.805,
    shared_line=0.935,
    loaded_line=0.749,
    requested_line=0.621,
    latency=1470,
    l2_line=0.659,
    memory=1.02,
    crowding=0.11,
    store_line=2.01,
    cluster=238,
    long_math=0.79,
    long_crowding=0.0794,
    step_norm=16.2,
    norm=3.52,
    merged_line=2.28,
    rereading=0.118,
    pair_rereading=0.0799,
    cluster_rereading=0.726,
    unevenness=0.0424,
    outside_line=7.41,
    promotion=43.7,
    lone_promotion=120,
    lone_fragment=0.5,
    head_start=393,
    staged_line=4.25,
    cluster_line=9.27,
    cluster_trip=395,
    part_line=5.81,
    part_trip=669,
    meeting=1280,
    share_line=4.59,
    share_trip=446,
    spinning=2100,
)
TILED = Rates(
    launch=4200,
    round=2090,
    tile=10.7,
    step=1.76,
    math=1.38,
    shared_line=1.28,
    loaded_line=1.51,
    requested_line=0.705,
    latency=926,
    l2_line=1.8,
    memory=1.06,
    crowding=0.00614,
    store_line=9.09,
    cluster=93.2,
    step_norm=4.4,
    norm=3.54,
    copy_instruction=3.72,
    conversion=0.54,
    long_math=1.21,
    long_crowding=0.00736,
    head_start=566,
    cluster_line=12.2,
    cluster_trip=598,
    part_line=0.832,
    part_trip=913,
    meeting=642,
)


def _slowest(norm: float, first: float, second: float, third: float, fourth: float = 0) -> float:
    total = first + second + third + fourth  # shares of it do not overflow, however high the norm
    powers = (first / total) ** norm + (second / total) ** norm + (third / total) ** norm + (fourth / total) ** norm
    slowest: float = total * powers ** (1 / norm)
    return slowest


def seconds(work: Work, rates: Rates, chip: Gpu) -> float:
    step, alone = work.step, work.rounds / work.tiles  # the share of the time without a second workgroup
    feeding = (
        step.loaded_lines * rates.loaded_line
        + step.requested_lines * rates.requested_line
        + step.outside_lines * rates.outside_line
    )
    idling = (
        step.is_lone * rates.lone_step
        + step.lone_promotions * rates.lone_promotion
        + step.lone_fragments * rates.lone_fragment
    )
    beside = (
        step.copy_instructions * rates.copy_instruction
        + step.conversions * rates.conversion
        + step.promotions * rates.promotion
        + idling * alone
    )
    math = rates.math + step.is_long * (rates.long_math - rates.math)
    crowding = rates.crowding + step.is_long * (rates.long_crowding - rates.crowding)
    multiplying = step.math_cycles * math + beside + rates.step
    waiting = rates.latency / work.steps_in_flight * alone
    one_step = _slowest(rates.step_norm, multiplying, step.shared_lines * rates.shared_line, feeding, waiting)
    storing = work.store_lines * rates.store_line
    exposed = (work.tiles - work.stores_hidden - 1) * storing
    slowing = 1 + crowding * work.sms_used + rates.pairing * work.cluster * (work.stores_hidden == 0)
    stepping = work.tiles * (work.steps * one_step + rates.tile) * slowing + exposed
    spreading = work.cluster * rates.pair_rereading + (work.cluster_trips > 0) * rates.cluster_rereading
    rereading = work.reread * (rates.rereading + spreading)
    unused = (1 - work.sms_used) * rates.idle_sms + work.uneven * rates.unevenness
    memory = work.memory_bytes / chip.bandwidth * chip.clock * (rates.memory + rereading + unused)
    from_l2 = work.l2_lines * rates.l2_line + work.merged_lines * rates.merged_line
    body = _slowest(rates.norm, stepping, from_l2, memory, work.stores_hidden * storing)
    body *= 1 + work.starved * rates.starving
    adding = (
        work.staged_lines * rates.staged_line
        + work.cluster_lines * rates.cluster_line
        + work.cluster_trips * rates.cluster_trip
        + work.part_lines * rates.part_line
        + work.part_trips * rates.part_trip
        + work.meets * rates.meeting
        + work.share_lines * rates.share_line
        + work.share_trips * rates.share_trip
        + work.waits * rates.spinning
    )
    starting = (
        rates.launch
        + (work.rounds - 1) * rates.round
        + work.cluster * rates.cluster
        - work.leaves_room * rates.head_start
    )
    return (starting + body + storing + adding) / chip.clock


def reread(problem: Gemm, rows: float, columns: float) -> float:
    """`Work.reread`, where a workgroup or cluster asks once for what so many rows and columns of `out` need."""
    readers = (problem.a, ceil(problem.n / columns)), (problem.b, ceil(problem.m / rows))
    return sum(factor.distinct_bytes * (1 - 1 / count) for factor, count in readers) / problem.bytes_moved


def sustained(burst: float, work: Work, chip: Gpu, energies: Energies = ENERGIES) -> float:
    """The time of a launch that takes `burst` alone, when such launches keep Hopper at its power limit.

    There the clock falls until time follows energy, so sums that are computed twice cost, and idle units hardly do.
    """
    step, steps = work.step, work.tiles * work.sms_used * work.steps
    math = energies.math + step.is_long * (energies.long_math - energies.math)
    multiplying = (step.math_cycles * math + step.shared_lines * energies.shared_line) * work.working
    feeding = step.loaded_lines * energies.loaded_line + step.requested_lines * energies.requested_line
    memory = work.memory_bytes / chip.bandwidth * energies.memory
    return _slowest(
        energies.norm, burst, steps * (multiplying + feeding) / chip.clock + memory + burst * energies.idle, 0
    )


def grid_work(grid: Grid, step: Step, steps_in_flight: float, threads: int, resident: int, loads: int = 16) -> Work:
    """For a family that gives each slice of each tile its own workgroup."""
    chip, problem, raster, dtype = grid.chip, grid.problem, grid.raster, grid.problem.form.accumulator
    cluster, (down, across) = raster.together * grid.cluster_splits, raster.block
    tiles = ceil_div(grid.groups, chip.sms_for(cluster))
    rounds = ceil_div(tiles, resident)
    rows, columns = min(grid.tile[0], problem.m), min(grid.tile[1], problem.n * problem.form.products)
    my_lines = rows * columns * dtype.size / LINE_BYTES / grid.cluster_splits
    runs, slices = loads_at_once(dtype, grid.tile[0], grid.tile[1], threads)
    _, parts_at_once = loads_at_once(dtype, grid.tile[0], grid.tile[1], threads, loads)
    turns = ceil_div(rows * grid.tile[1] * dtype.size, 16 * threads * grid.cluster_splits * runs)
    share_turns = ceil_div(rows * grid.tile[1] * dtype.size, 16 * threads * grid.splits)
    l2_lines = grid.groups * grid.steps * step.requested_lines / chip.sms
    meets, pairs = grid.global_splits > 1 and not grid.is_cooperative, ceil_div(chip.sms, 2)
    return Work(
        step,
        grid.steps,
        tiles,
        rounds,
        steps_in_flight,
        l2_lines=l2_lines,
        merged_lines=l2_lines * raster.merging,
        memory_bytes=problem.bytes_moved,
        reread=reread(problem, grid.tile[0] * down, grid.tile[1] * across / problem.form.products),
        sms_used=min(grid.groups / chip.sms, 1),
        store_lines=my_lines * 128 / threads * problem.epilogue_weight * (1 + (grid.global_splits > 1)),
        stores_hidden=tiles - rounds,
        uneven=(round_up(grid.groups, pairs) / grid.groups - 1) * (grid.groups > pairs),
        staged_lines=grid.tile[0] * grid.tile[1] * dtype.size / LINE_BYTES,
        cluster=cluster > 1,
        leaves_room=2 * tiles <= resident,
        cluster_lines=tiles * my_lines * (grid.cluster_splits - 1),
        cluster_trips=rounds * turns * ceil_div(grid.cluster_splits, slices) * (grid.cluster_splits > 1),
        part_lines=my_lines * grid.global_splits * meets,
        part_trips=turns * ceil_div(grid.global_splits, parts_at_once) * meets,
        meets=meets,
        share_lines=my_lines * grid.groups / chip.sms * grid.is_cooperative,
        share_trips=share_turns * ceil_div(grid.global_splits, COOPERATIVE_LOADS) * grid.is_cooperative,
        waits=grid.is_cooperative,
    )
