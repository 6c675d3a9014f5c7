"""How an operand's tiles get from global memory into a stage of the pipeline, and how wgmma is told of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import ClassVar

from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.builder.hopper import Descriptor, MappedTensor, SwizzledTile
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.hopper.maps import box_corner, ragged, tensor_map
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy, Staging
from tilewright.kernels.gpu.hopper.repacking import Pieces
from tilewright.kernels.gpu.tile import Tile
from tilewright.targets.launch import Argument

_MOST_PANELS = 4  # whose corners the producer has registers for


@dataclass(frozen=True)
class TmaLoader:
    """Of a, or of b transposed. When `sharers` workgroups need the same tile, each loads a part of it for all."""

    name: str
    factor: int  # 0 for a and 1 for b
    outer: int  # its rows of real sums
    k_major: bool
    policy: MainloopPolicy
    staging: Staging
    sharers: int = 1
    grain: ClassVar[int] = 8  # that its tiles start on a multiple of

    @property
    def results(self) -> int:
        """The rows or columns of `out` that a tile serves."""
        return self.outer // self.policy.parts

    @property
    def fold(self) -> int:
        """The rows of sums that share a line: complex128 is read where it lies, with its parts side by side."""
        return self.policy.parts if self.k_major and self.staging.by_lanes else 1

    @cached_property
    def tile(self) -> SwizzledTile:
        """Of each piece."""
        return SwizzledTile(self.outer // self.fold, self.policy.slab * self.fold, self.k_major, self.staging.dtype)

    @property
    def _tiles(self) -> int:
        """In a stage."""
        return self.staging.pieces * self.policy.slabs

    @property
    def bytes(self) -> int:
        """Of a stage."""
        return self.tile.elements * self.staging.dtype.size * self._tiles

    # On the host

    @property
    def _box_lines(self) -> int:
        return (self.tile.outer if self.k_major else self.tile.depth) // self.sharers

    @property
    def _boxes(self) -> int:
        """That fill a stage."""
        return self._tiles * self.sharers * (1 if self.k_major else self.outer // self.tile.line)

    def _box(self, pieces: Pieces) -> Place:
        """The length and the number of its lines.

        An operand smaller than a tile is only partly loaded: what the rest holds goes into sums that are never stored.
        """
        length, lines, extent = self.tile.line, self._box_lines, pieces[0].shape[-2]
        if self.staging.by_lanes:
            return length, lines
        if self.k_major:
            return length, min(extent, lines) if self.sharers == 1 else lines
        return min(round_up(extent, VECTOR_BYTES // self.staging.dtype.size), length), lines

    def loaded_bytes(self, pieces: Pieces) -> int:
        return self._boxes * prod(self._box(pieces)) * self.staging.dtype.size

    def arguments(self, pieces: Pieces) -> dict[str, Argument]:
        maps = [tensor_map(each, *self._box(pieces), pitch=self.tile.line) for each in pieces]
        maps = [*map(ragged, maps)] if self.policy.is_ragged else maps
        return {f"{self.name}.lines": self._box_lines, **{f"{self.name}.map{i}": each for i, each in enumerate(maps)}}

    def feeding(self, pieces: Pieces) -> tuple[float, float]:
        """The lines that a step loads, and those of them that this workgroup requests."""
        tile = self.tile
        inside, share = min(pieces[0].shape[-2], tile.outer), tile.line * tile.dtype.size / cost.LINE_BYTES
        lines = self._tiles * (inside if self.k_major else ceil_div(inside, tile.line) * tile.depth)
        touched = lines * (share if self.k_major else 1) * (1 + pieces[0].straddling * share)
        return touched, touched / self.sharers

    # For the producer

    def maps(self, k: Builder) -> list[MappedTensor]:
        return [MappedTensor.argument(k, f"{self.name}.map{i}") for i in range(self.staging.pieces)]

    def pieces(self, stage: Pointer) -> list[Pointer]:
        return [stage.cast(self.tile.dtype) + i * self.tile.elements for i in range(self._tiles)]

    def load(self, targets: Sequence[Pointer], tile: Tile, step: Value, barrier: Pointer, *, once: bool) -> None:
        """Start copying this workgroup's part of each piece. Lines that are read only `once` leave L2 first."""
        k, operands = step.k, tile.operands
        in_map = partial(box_corner, operands.b if self.factor else operands.a, operands.batch)
        line, everyone = k.index(0), None
        if self.sharers > 1:
            rank = k.machine.coordinate(k, "cluster_rank")
            line = rank % self.sharers * k.argument(f"{self.name}.lines")
            everyone = k.index((1 << self.sharers) - 1) << (rank & -self.sharers)
        outer = tile.corner[self.factor] * (self.policy.parts // self.fold)
        for slab in range(self.policy.slabs):
            for offset, corner in self._places(outer, (step * self.policy.slabs + slab) * self.tile.depth, line):
                for tensor, target in zip(self.maps(k), targets[slab :: self.policy.slabs], strict=True):
                    start = in_map(*corner, is_ragged=self.policy.is_ragged)
                    tensor.load(target + offset, start, barrier, to=everyone, once=once)

    def _places(self, outer: Value, depth: Value, line: Value) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        """For each box from this line on: where it goes in its stage, and its corner in the tensor."""
        tile = self.tile
        if self.k_major:
            yield line * tile.line, (depth, outer + line)
            return
        is_looped = self.outer > _MOST_PANELS * tile.line
        for panel in line.k.range(0, self.outer, tile.line) if is_looped else range(0, self.outer, tile.line):
            yield line * tile.line + panel * tile.depth, (outer + panel, depth + line)

    # For a consumer

    def prefetch(self, tile: Tile) -> None:
        """Ask L2 for a slice, while the kernel before this one still runs."""

    def describing(self, first_stage: Pointer, pitch: Value, row: Value | int) -> Callable[[Value], list[Descriptor]]:
        """A function that tells wgmma of a stage's pieces, from `row` on."""
        tile = self.tile
        first, step = tile.describe(first_stage.cast(tile.dtype) + row * tile.depth), pitch // 16
        return lambda stage: [first.nth(stage, step).at(i * tile.outer) for i in range(self._tiles)]


@dataclass(frozen=True)
class DualLoader(TmaLoader):
    """For a dual GEMM: two matrices each fill a half of the tile, which a consumer takes for one."""

    @cached_property
    def _halves(self) -> list[TmaLoader]:
        shared = self.factor, self.outer // 2, self.k_major, self.policy, self.staging, self.sharers
        return [TmaLoader(name, *shared) for name in (self.name, f"{self.name}.dual")]

    @property
    def results(self) -> int:
        return self._halves[0].results

    def loaded_bytes(self, pieces: Pieces) -> int:
        return 2 * self._halves[0].loaded_bytes(pieces)

    def arguments(self, pieces: Pieces) -> dict[str, Argument]:
        (first, second), each = self._halves, self.staging.pieces
        return first.arguments(pieces[:each]) | second.arguments(pieces[each:])

    def feeding(self, pieces: Pieces) -> tuple[float, float]:
        loaded, requested = self._halves[0].feeding(pieces)
        return 2 * loaded, 2 * requested

    def maps(self, k: Builder) -> list[MappedTensor]:
        return [each for half in self._halves for each in half.maps(k)]

    def load(self, targets: Sequence[Pointer], tile: Tile, step: Value, barrier: Pointer, *, once: bool) -> None:
        for index, half in enumerate(self._halves):
            half.load([each + index * half.tile.elements for each in targets], tile, step, barrier, once=once)
