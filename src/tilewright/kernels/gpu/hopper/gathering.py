"""Rows of a that a table names, as an expert's tokens are. TMA cannot gather, so the producer's threads copy them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.arrays.dtypes import i64, u32
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.hopper import WARPGROUP, WARPS, MappedTensor, hopper_of
from tilewright.kernels.gpu.hopper.loaders import TmaLoader
from tilewright.kernels.gpu.hopper.pipeline import Pipeline
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy
from tilewright.kernels.gpu.hopper.repacking import Pieces
from tilewright.kernels.gpu.tile import Tile
from tilewright.problem import Gemm, M
from tilewright.targets.launch import Argument


def gathering_refusal(problem: Gemm, policy: MainloopPolicy) -> str | None:
    a = problem.a
    if policy.size != 2 or policy.decodes or policy.promotes or a.dtype is not policy.types[0]:
        return "it gathers only 16-bit rows for plain sums"
    if (
        not (problem.groups and problem.groups.axis == M and a.row_major)
        or a.access.vector * a.dtype.size != VECTOR_BYTES
        or a.span[0]
        or a.span[1] >> 32
    ):
        return "it gathers aligned rows from at most 4 GiB"
    return None


@dataclass(frozen=True)
class GatherLoader(TmaLoader):
    """It leaves a stage just as TMA would."""

    def maps(self, k: Builder) -> list[MappedTensor]:
        return []

    def loaded_bytes(self, pieces: Pieces) -> int:
        return 0

    def arguments(self, pieces: Pieces) -> dict[str, Argument]:
        return {}

    def load(self, targets: Sequence[Pointer], tile: Tile, step: Value, barrier: Pointer, *, once: bool) -> None:
        """TMA has no part in it."""

    def copier(self, tile: Tile) -> Callable[[Pointer, Value], None]:
        """For each thread of a warpgroup: what starts copying its pieces of a step. Past its group, a row repeats."""
        k, operands, shape, groups = tile.first.k, tile.operands, self.tile, tile.operands.form.groups
        assert groups is not None
        assert operands.a.window is not None
        slots, (start, size) = k.pointer("groups.slots", groups.dtype), operands.a.window
        line, position = divmod(k.thread % WARPGROUP * (VECTOR_BYTES // shape.dtype.size), shape.line)
        lowers, pitch = (
            range(0, self.outer, WARPGROUP * VECTOR_BYTES // (shape.line * shape.dtype.size)),
            operands.a.row_stride,
        )
        rows = (start + k.minimum(tile.corner[0] + line + lower, size - 1) for lower in lowers)
        tokens = [k.index((slots + row).load()) // groups.gathered for row in rows]
        offsets = [(k.minimum(x.to(u32), k.argument("groups.last").to(u32)).to(i64) * pitch).to(u32) for x in tokens]

        def copy(stage: Pointer, step: Value) -> None:
            depth, target = step * shape.depth + position, stage + shape.place(line, position, 0, 0)
            source = k.pointer("a", shape.dtype) + depth
            for lower, offset in zip(lowers, offsets, strict=True):
                k.machine.copy_async(
                    target + lower * shape.line, source + offset.to(i64), VECTOR_BYTES, depth < operands.k
                )

        return copy


class GatheringPipeline(Pipeline):
    """The whole of the producer's warpgroup fills it, and one of its threads also has TMA load b."""

    _arrivals = 1 + WARPGROUP

    def _fill(self, tile: Tile, streamed: int | None, threads: int) -> None:
        k, a, hopper = self.k, self.loaders[0], hopper_of(self.k)
        assert isinstance(a, GatherLoader)
        copy, leads = a.copier(tile), k.machine.uniform(k.wave) % WARPS == 0
        for step in k.range(tile.first, tile.first + tile.steps):
            stage = self._claim_stage()
            with k.when(leads), k.when(hopper.elect_one(k)):
                self._load(stage, tile, step, streamed)
            copy(self.tile(0, stage), step)
            hopper.arrive_after_copies(self._full.first + stage)
            self._position.advance()

    def await_stage(self) -> Value:
        stage = super().await_stage()
        hopper_of(self.k).fence_async_proxy(self.k)  # wgmma is about to read what threads have written
        return stage
