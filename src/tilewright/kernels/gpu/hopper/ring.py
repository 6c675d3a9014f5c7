"""A ring of shared-memory stages between one thread that drives TMA and the warpgroups that multiply."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from operator import itemgetter

from tilewright.arrays.dtypes import u8
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.builder.hopper import Descriptor, MappedTensor, Mbarriers, SwizzledTile, hopper_of
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.hopper.maps import map_coordinates, tensor_map
from tilewright.kernels.gpu.hopper.method import Method, Staging, method_of
from tilewright.kernels.gpu.hopper.supply import Planes
from tilewright.kernels.tensor import Tensor
from tilewright.problem import Form, Gemm
from tilewright.targets.launch import Argument

BARRIER_BYTES = 1024  # set aside ahead of the stages, which start on a whole swizzle pattern
_MOST_STAGES = 16
_MOST_PANELS = 4  # whose corners the producer has registers for
_STREAMING = ("", "a", "b")


Blocks = list[list[Value]]  # for every 64 rows, a warp's 16 of them as 16x8 fragments of sums, from left to right


@dataclass(frozen=True)
class Side:
    """One operand. When `sharers` workgroups need the same tile, each loads a part of it for all."""

    name: str
    outer: int  # its rows or columns of real sums
    k_major: bool
    method: Method
    staging: Staging
    sharers: int = 1
    twins: int = 1  # factors that each fill a part of the tile

    @property
    def width(self) -> int:
        """The rows or columns that come from one factor."""
        return self.outer // self.twins

    @property
    def fold(self) -> int:
        """The rows of sums that share a line: complex128 is read where it lies, with its parts side by side."""
        return self.method.parts if self.k_major and self.staging.by_lanes else 1

    @property
    def tile(self) -> SwizzledTile:
        """Of each plane."""
        return SwizzledTile(self.outer // self.fold, self.method.depth * self.fold, self.k_major, self.staging.dtype)

    @property
    def box_lines(self) -> int:
        return (self.tile.outer // self.twins if self.k_major else self.tile.depth) // self.sharers

    @property
    def boxes(self) -> int:
        """That fill a stage."""
        return self.staging.planes * self.sharers * (self.twins if self.k_major else self.outer // self.tile.line)

    def box(self, extent: int) -> tuple[int, int]:
        """The length and the number of its lines, trimmed to an operand that has only `extent` rows or columns."""
        length, lines = self.tile.line, self.box_lines
        if self.staging.by_lanes:
            return length, lines
        if self.k_major:
            return length, min(extent, lines) if self.sharers == self.twins == 1 else lines
        return min(round_up(extent, VECTOR_BYTES // self.staging.dtype.size), length), lines

    def bytes(self) -> int:
        """Of a stage."""
        return self.outer * self.method.depth * self.staging.dtype.size * self.staging.planes

    def loaded_bytes(self, extent: int) -> int:
        return self.boxes * prod(self.box(extent)) * self.staging.dtype.size

    def start(self, wanted: Value) -> Value:
        """Where the tile is read that is to cover the rows or columns from `wanted` on."""
        return wanted.k.minimum(wanted, wanted.k.argument(f"{self.name}.last"))


def sides_of(form: Form, outers: Place, sharers: Place = (1, 1), left: int = 0) -> tuple[Side, Side]:
    """Those of a and b, of which number `left` is the left operand."""
    method = method_of(form)
    a, b = (
        Side("ab"[i], outers[i], method.is_k_major(x), method, method.staging(i, i == left), sharers[i], 1 + x.twinned)
        for i, x in enumerate((form.a, form.b.transposed))
    )
    return a, b


def stages_in(room: int, sides: Sequence[Side]) -> int:
    return min(room // sum(map(Side.bytes, sides)), _MOST_STAGES)


def ring_arguments(
    sides: Sequence[Side], factors: Sequence[Planes], grains: Sequence[int], stages: int, readers: int
) -> dict[str, Argument]:
    """TMA takes three times as long over a line that is outside the operand, so it is given few of them.

    The last tile is moved back to end at the edge, give or take its side's grain. A tile that is larger than the
    whole operand is only partly loaded: what the rest holds goes into sums that are never stored.
    """
    extents = [planes[0].shape[-2] * side.fold for side, planes in zip(sides, factors, strict=True)]
    arguments: dict[str, Argument] = {
        "stages": stages,
        "stage_pitch": sum(map(Side.bytes, sides)),
        "stage_bytes": sum(map(Side.loaded_bytes, sides, extents)),
        "streaming": _STREAMING.index(_streamed(sides, factors, extents, readers)),
    }
    for side, planes, extent, grain in zip(sides, factors, extents, grains, strict=True):
        for number, plane in enumerate(planes):
            arguments[f"{side.name}.map{number}"] = tensor_map(plane, *side.box(extent), pitch=side.tile.line)
        overhang = round_up(extent, side.width) - extent
        arguments[f"{side.name}.last"] = max(extent + overhang % grain - side.width, 0)
        arguments[f"{side.name}.lines"] = side.box_lines
    return arguments


def _streamed(sides: Sequence[Side], factors: Sequence[Planes], extents: Sequence[int], readers: int) -> str:
    """The side, if any, whose lines L2 should drop first: the larger, if at most so many `readers` want each.

    They must all come at once. Where most boxes end inside a cache line, the next box comes for the rest too late.
    """
    (few, other, _), (_, larger, (plane, *_)) = sorted(zip(extents, sides, factors, strict=True), key=itemgetter(0))
    is_read_once = few <= readers * other.width * larger.sharers and prod(plane.shape[:-2]) == 1
    return larger.name if is_read_once and plane.straddling <= 0.5 else ""


def feeding(sides: Sequence[Side], factors: Sequence[Planes]) -> tuple[float, float, float]:
    """The lines that a step loads, those of them that this workgroup requests, and those outside the operands."""
    loaded = requested = outside = 0.0
    for side, planes in zip(sides, factors, strict=True):
        tile, extent = side.tile, planes[0].shape[-2] * side.twins
        inside, share = min(extent, tile.outer), tile.line * tile.dtype.size / cost.LINE_BYTES
        lines = side.staging.planes * (inside if side.k_major else ceil_div(inside, tile.line) * tile.depth)
        outside += (side.boxes * side.box(planes[0].shape[-2] * side.fold)[1] - lines) / side.sharers
        lines_touched = lines * (share if side.k_major else 1) * (1 + planes[0].straddling * share)
        loaded, requested = loaded + lines_touched, requested + lines_touched / side.sharers
    return loaded, requested, outside


def bytes_moved(problem: Gemm, factors: Sequence[Planes]) -> int:
    return sum(each.distinct_bytes for each in (*factors[0], *factors[1], problem.out, *problem.inputs))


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


class TensorRing:
    """Every thread keeps its own position, which only the producer's and the consumers' calls move.

    A stage holds the left tiles and then the right ones. A launch may load those narrower, and so have more stages.
    """

    def __init__(self, k: Builder, sides: tuple[Side, Side], room: int, most_stages: int, reading_warps: int) -> None:
        self.k, self.sides, self._stages, self._pitch = k, sides, k.argument("stages"), k.argument("stage_pitch")
        self._sharers = sides[0].sharers * sides[1].sharers
        self._rank = k.machine.coordinate(k, "cluster_rank") if self._sharers > 1 else k.index(0)
        self._maps = [
            [MappedTensor.argument(k, f"{s.name}.map{i}") for i in range(s.staging.planes * s.twins)] for s in sides
        ]
        self._full = Mbarriers.allocate(k, "full", most_stages, arrivals=1)
        # A stage is filled by all that share tiles, so it is free once they all have read it.
        self._free = Mbarriers.allocate(k, "free", most_stages, arrivals=reading_warps * self._sharers)
        with k.shared_scope():  # whatever is allocated next may be used once the ring has drained
            self.memory = k.shared("stages", u8, room, align=1024)
        self.position = _Position(k, self._stages)

    def initialise(self) -> None:
        """For one thread, ahead of a barrier."""
        for tensor in (each for maps in self._maps for each in maps):
            tensor.prefetch_map()
        self._full.initialise()
        self._free.initialise()

    def tile(self, side: int, stage: Value | int, plane: int = 0) -> Pointer:
        tile, start = self.sides[side].tile, self.memory + side * self.sides[0].bytes()
        return (start + stage * self._pitch).cast(tile.dtype) + plane * tile.elements

    def produce(
        self, sources: Sequence[tuple[Tensor, Value]], batch: Sequence[Value], first: Value, steps: Value
    ) -> None:
        """For one thread: load the tiles of two tensors, each from its given row or column on.

        Each choice of the side that streams has its own loop, as the other loads must carry no cache hint at all:
        even with evict_normal, lines that many units read arrive at half the pace.
        """
        for number, streaming in enumerate(_STREAMING):
            with self.k.when(self.k.argument("streaming") == number):
                self._produce(sources, batch, first, steps, streaming)

    def _produce(
        self,
        sources: Sequence[tuple[Tensor, Value]],
        batch: Sequence[Value],
        first: Value,
        steps: Value,
        streaming: str,
    ) -> None:
        k, matrices = self.k, [map_coordinates(tensor, batch) for tensor, _ in sources]
        sharers = k.index((1 << self._sharers) - 1) << (self._rank & -self._sharers)
        for step in k.range(first, first + steps):
            with k.when(step == first):  # in the loop, or ptxas would put the arithmetic above behind it
                k.machine.await_earlier_kernels(k)
            stage, parity = self.position.now
            self._free.wait(stage, parity ^ 1)
            self._full.arrive_expecting(stage, k.argument("stage_bytes"))
            for index, (side, (_, outer)) in enumerate(zip(self.sides, sources, strict=True)):
                for offset, corner in self._boxes(side, outer // side.fold, step * side.tile.depth):
                    for number, tensor in enumerate(self._maps[index]):
                        twin, plane = divmod(number, side.staging.planes)
                        tensor.load(
                            self.tile(index, stage, plane) + side.tile.offset(twin * side.width, 0) + offset,
                            [*corner, *matrices[index]],
                            self._full.first + stage,
                            to=sharers if side.sharers > 1 else None,
                            once=side.name == streaming,
                        )
            self.position.advance()

    def _boxes(self, side: Side, outer: Value, depth: Value) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        """This workgroup's parts of a tile: where each goes in its stage, and its corner in the tensor."""
        k, tile = self.k, side.tile
        line = self._rank % self._sharers * k.argument(f"{side.name}.lines") if side.sharers > 1 else k.index(0)
        if side.k_major:
            yield line * tile.line, (depth, outer + line)
            return
        is_looped = side.width > _MOST_PANELS * tile.line
        for panel in k.range(0, side.width, tile.line) if is_looped else range(0, side.width, tile.line):
            yield line * tile.line + panel * tile.depth, (outer + panel, depth + line)

    def await_readers(self) -> None:
        """For the producer, at its end: a workgroup must outlive the arrivals that its peers send it."""
        for _ in self.k.range(0, self._stages if self._sharers > 1 else 0):
            stage, parity = self.position.now
            self._free.wait(stage, parity ^ 1)
            self.position.advance()

    def describing(self, side: int, row: Value | int = 0) -> Callable[[Value], list[Descriptor]]:
        """For a consumer: a function that tells wgmma of a stage's planes of one side, from `row` on."""
        tile, planes = self.sides[side].tile, self.sides[side].staging.planes
        first, pitch = tile.describe(self.tile(side, 0) + row * tile.depth), self._pitch // 16
        return lambda stage: [first.nth(stage, pitch).at(i * tile.outer) for i in range(planes)]

    def await_stage(self) -> Value:
        """For a consumer: the next stage, once it is full."""
        stage, parity = self.position.now
        self._full.wait(stage, parity)
        self.position.advance()
        return stage

    def release(self, stage: Value, where: Value | None = None) -> None:
        lane = self.k.lane
        if self.sides[0].staging.by_lanes:
            hopper_of(self.k).sync_warp(self.k)
        tells = lane < self._sharers if where is None else where & (lane < self._sharers)
        self._free.arrive(stage, where=tells, rank=self._rank ^ lane if self._sharers > 1 else None)
