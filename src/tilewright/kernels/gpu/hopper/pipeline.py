"""Stages of shared memory, which one thread has TMA fill and consumer warpgroups read, with an mbarrier each way."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import NamedTuple

from tilewright.arrays.dtypes import u8
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.hopper import Descriptor, Mbarriers, hopper_of
from tilewright.kernels.gpu.hopper.loaders import TmaLoader
from tilewright.kernels.gpu.hopper.repacking import Pieces
from tilewright.kernels.gpu.tile import Tile
from tilewright.targets.launch import Argument

BARRIER_BYTES = 1024  # set aside ahead of the stages, which start on a whole swizzle pattern
_MOST_STAGES = 16
_STREAMED = (None, 0, 1)  # the factor, if any, whose lines L2 drops first


class Stages(NamedTuple):
    """A launch may load narrower tiles than its kernel's widest, and so have more of them."""

    room: int  # in bytes
    most: int


def stages_in(room: int, loaders: Sequence[TmaLoader]) -> int:
    return min(room // sum(each.bytes for each in loaders), _MOST_STAGES)


def pipeline_arguments(
    loaders: Sequence[TmaLoader], factors: Sequence[Pieces], stages: int, readers: int
) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {
        "stages": stages,
        "stage_pitch": sum(each.bytes for each in loaders),
        "stage_bytes": sum(each.loaded_bytes(factors[each.factor]) for each in loaders),
        "streaming": _STREAMED.index(_streamed(loaders, factors, readers)),
    }
    for each in loaders:
        arguments |= each.arguments(factors[each.factor])
    return arguments


def _streamed(loaders: Sequence[TmaLoader], factors: Sequence[Pieces], readers: int) -> int | None:
    """The larger factor, if at most so many `readers` want each of its lines.

    Its lines leave L2 first, which keeps the other factor and the result there, but costs up to a quarter if a reader
    comes late. Where most boxes end inside a cache line, the next box comes for the rest too late.
    """

    def extent(loader: TmaLoader) -> int:
        return factors[loader.factor][0].shape[-2] * loader.fold

    other, larger = sorted(loaders, key=lambda each: (extent(each), each.factor))
    matrix, covered = factors[larger.factor][0], other.results * other.policy.parts
    is_read_once = extent(other) <= readers * covered * larger.sharers and prod(matrix.shape[:-2]) == 1
    return larger.factor if is_read_once and matrix.straddling <= 0.5 else None


class _Position:
    """A stage, and the parity of the lap."""

    def __init__(self, k: Builder, stages: Value) -> None:
        self._k, self._stages = k, stages
        self._stage, self._parity = k.variable(k.index(0)), k.variable(k.index(0))

    @property
    def now(self) -> tuple[Value, Value]:
        return self._stage.value, self._parity.value

    def advance(self) -> None:
        wraps = self._stage.value == self._stages - 1
        self._stage.value = self._k.select(wraps, 0, self._stage.value + 1)
        self._parity.value ^= wraps.to(self._parity.value.dtype)

    def skip(self, steps: Value) -> None:
        laps, self._stage.value = divmod(self._stage.value + steps, self._stages)
        self._parity.value ^= laps & 1


class Pipeline:
    """A stage holds the left operand's tile and then the right one's. Every thread keeps its own position."""

    _arrivals = 1  # that fill a stage

    def __init__(self, k: Builder, loaders: tuple[TmaLoader, TmaLoader], stages: Stages, reading_warps: int) -> None:
        self.k, self.loaders, self._stages, self._pitch = k, loaders, k.argument("stages"), k.argument("stage_pitch")
        self._sharers = loaders[0].sharers * loaders[1].sharers
        self._full = Mbarriers.allocate(k, "full", stages.most, self._arrivals)
        # A stage is filled by all that share tiles, so it is empty once they all have read it.
        self._empty = Mbarriers.allocate(k, "empty", stages.most, arrivals=reading_warps * self._sharers)
        with k.shared_scope():  # whatever is allocated next may be used once the pipeline has drained
            self._memory = k.shared("stages", u8, stages.room, align=1024)
        self.end, self._position = self._memory + stages.room, _Position(k, self._stages)
        with k.when(k.thread == 0):
            for tensor in (each for loader in loaders for each in loader.maps(k)):
                tensor.prefetch_map()
            self._full.initialise()
            self._empty.initialise()

    def publish(self) -> None:
        """For all threads, before they take their roles: the mbarriers are ready."""
        hopper_of(self.k).publish_mbarriers(self.k) if self._sharers > 1 else self.k.barrier()

    def tile(self, operand: int, stage: Value | int) -> Pointer:
        start = self._memory + operand * self.loaders[0].bytes
        return (start + stage * self._pitch).cast(self.loaders[operand].tile.dtype)

    # For the producer

    def fill(self, tile: Tile, threads: int = 1) -> None:
        """Each choice of the factor that streams has its own loop, as the other loads must carry no cache hint at all.

        Even with evict_normal, lines that many SMs read arrive at half the pace.
        """
        for number, streamed in enumerate(_STREAMED):
            with self.k.when(self.k.argument("streaming") == number):
                self._fill(tile, streamed, threads)

    def _fill(self, tile: Tile, streamed: int | None, threads: int) -> None:
        """A whole warp keeps the position, or ptxas would take it out of the uniform registers that TMA reads."""
        k = self.k
        for step in k.range(tile.first, tile.first + tile.steps):
            with k.when(step == tile.first):  # in the loop, or ptxas would put the arithmetic above behind it
                k.machine.await_earlier_kernels(k)
            stage = self._claim_stage()
            with k.when(hopper_of(k).elect_one(k)) if threads > 1 else nullcontext():
                self._load(stage, tile, step, streamed)
            self._position.advance()

    def _load(self, stage: Value, tile: Tile, step: Value, streamed: int | None) -> None:
        self._full.arrive_expecting(stage, self.k.argument("stage_bytes"))
        for operand, loader in enumerate(self.loaders):
            targets = loader.pieces(self.tile(operand, stage))
            loader.load(targets, tile, step, self._full.first + stage, once=loader.factor == streamed)

    def _claim_stage(self) -> Value:
        """The next one, once it is empty."""
        stage, parity = self._position.now
        self._empty.wait(stage, parity ^ 1)
        return stage

    def drain(self) -> None:
        """A workgroup must outlive the arrivals that its cluster sends it."""
        for _ in self.k.range(0, self._stages if self._sharers > 1 else 0):
            self._claim_stage()
            self._position.advance()

    # For a consumer

    def describing(self, operand: int, row: Value | int = 0) -> Callable[[Value], list[Descriptor]]:
        return self.loaders[operand].describing(self.tile(operand, 0), self._pitch, row)

    def await_stage(self) -> Value:
        """The next stage, once it is full."""
        stage, parity = self._position.now
        self._full.wait(stage, parity)
        self._position.advance()
        return stage

    def release(self, stage: Value, where: Value | None = None) -> None:
        k, lane = self.k, self.k.lane
        if self.loaders[0].staging.by_lanes:
            hopper_of(k).sync_warp(k)
        tells = lane < self._sharers if where is None else where & (lane < self._sharers)
        rank = k.machine.coordinate(k, "cluster_rank") ^ lane if self._sharers > 1 else None
        self._empty.arrive(stage, where=tells, rank=rank)

    def skip(self, steps: Value) -> None:
        """Pass over stages that are another consumer's."""
        self._position.skip(steps)
