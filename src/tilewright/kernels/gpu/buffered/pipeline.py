"""Two stages, and steps that are one block of code each, in which copies can stand between the matrix instructions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tilewright.builder import Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.machine import BUFFER_BYTES, StepWork
from tilewright.kernels.gpu.buffered.loaders import (
    BufferLoader,
    DirectLoader,
    PanelLoader,
    StagedLoader,
    TurningLoader,
)
from tilewright.kernels.gpu.buffered.panels import PANEL
from tilewright.kernels.gpu.loaders import OperandTile, sources_of
from tilewright.kernels.gpu.pipeline import Stage
from tilewright.kernels.gpu.tile import Tile
from tilewright.matrix import Matrix


class Buffering(NamedTuple):
    tiles: tuple[OperandTile, OperandTile]  # as this pipeline keeps them
    is_direct: bool


def is_in_reach(matrix: Matrix, lines: int) -> bool:
    """Whether a buffer reaches over so many of its lines, and can end after any of them."""
    stored = matrix.by_lines
    return stored.elements[-1] <= stored.strides[-2] < BUFFER_BYTES // (lines * matrix.dtype.size)


def buffering_for(tiles: Sequence[OperandTile], threads: int, products: int, *, is_direct: bool) -> Buffering | None:
    """None unless each work-item has the same number of whole 16-byte pieces to bring from every source."""

    def kept(tile: OperandTile, sources: int) -> OperandTile | None:
        pieces, rest = divmod(tile.lines * tile.length, threads * tile.vector * sources)
        if tile.codes or tile.vector * tile.dtype.size != VECTOR_BYTES or rest:
            return None
        turned = replace(tile, access=replace(tile.access, row_major=True), is_turned=True)
        fits = tile.outer % (PANEL * sources) == 0 if is_direct else pieces % TurningLoader.stores == 0
        return turned if not tile.access.row_major and tile.dtype.bits == 16 and turned.is_swizzled and fits else tile

    a, b = kept(tiles[0], 1), kept(tiles[1], products)
    if a is None or b is None:
        return None
    if is_direct and not (a.is_swizzled and b.is_swizzled):  # one has padding, and both then go through registers
        return buffering_for(tiles, threads, products, is_direct=False)
    return Buffering((a, b), is_direct)


class BufferedPipeline:
    """Every load has about a whole step to arrive in."""

    def __init__(self, tile: Tile, buffering: Buffering, work: StepWork) -> None:
        """`work` is that of the mainloop, without any copies."""
        self._k = k = tile.first.k
        tiles, self._is_direct = buffering
        self._tile, self._step = tile, tiles[0].depth
        kinds = (DirectLoader, PanelLoader) if self._is_direct else (StagedLoader, TurningLoader)
        self._loaders: Sequence[BufferLoader] = [
            kinds[each.is_turned](*source, each) for source, each in zip(sources_of(tile), tiles, strict=True)
        ]
        self._staged = [each for each in self._loaders if isinstance(each, StagedLoader)]
        self._work = work._replace(
            direct_copies=sum(each.copies_each(k.threads) for each in tiles) * self._is_direct,
            staged_copies=[(each.stores, each.loads) for each in self._staged for _ in range(each.rounds)],
        )

    def steps(self) -> Iterator[Stage]:
        """While one stage is multiplied the other is filled, and any registers are loaded for the step after that."""
        k, first = self._k, self._tile.first
        end = k.minimum((first + self._tile.steps) * self._step, self._tile.operands.k)

        def request(step: Value | int, loaders: Sequence[BufferLoader]) -> None:
            for loader in loaders:
                loader.request(step & 1, depth := (first + step) * self._step, end - depth)

        def pass_on(step: Value | int) -> None:
            for loader in self._staged:
                loader.deposit(step & 1)
                request(step + 1, [loader])

        def meet() -> None:
            if self._is_direct:
                k.machine.await_direct_loads(k)
            k.barrier()

        request(0, self._loaders)
        pass_on(0)
        for step in k.range(0, self._tile.steps):
            meet()  # this step's tiles are whole, and all have finished with the last step's
            refill = cache(partial(request, step + 1, self._loaders if self._is_direct else ()))
            a, b = (loader.stage(step & 1) for loader in self._loaders)
            yield Stage(a, b.transposed, (first + step) * self._step, refill, reads_first=True)
            refill()
            pass_on(step + 1)
            k.machine.interleave(k, self._work)
        meet()
