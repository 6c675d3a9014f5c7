"""A multistage pipeline in shared memory that every work-item helps to fill, for operands of any layout."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from tilewright.builder import Value
from tilewright.builder.shared_matrix import SharedMatrix
from tilewright.kernels.gpu.loaders import CopyLoader, DecodingLoader, OperandTile, sources_of
from tilewright.kernels.gpu.shifting import ShiftingLoader
from tilewright.kernels.gpu.tile import Tile


class Stage(NamedTuple):
    a: SharedMatrix
    b: SharedMatrix
    start: Value  # along K
    refill: Callable[[], object]  # asks for later tiles; its first call alone counts
    reads_first: bool = False  # whether the step's first fragments should be asked for ahead of those


class MultistagePipeline:
    def __init__(self, tile: Tile, tiles: tuple[OperandTile, OperandTile], stages: int) -> None:
        self._k, self._tile, self._step, self._stages = tile.first.k, tile, tiles[0].depth, stages
        self._loaders = [
            (DecodingLoader if each.codes else ShiftingLoader if each.is_shifted else CopyLoader)(*source, each, stages)
            for source, each in zip(sources_of(tile), tiles, strict=True)
        ]
        self._is_asynchronous = any(loader.is_direct for loader in self._loaders)

    def steps(self) -> Iterator[Stage]:
        """A loop over tiles of a and b. While its body works, later ones are on their way."""
        k, ahead, first, count = self._k, self._stages - 1, self._tile.first, self._tile.steps
        end = k.minimum((first + count) * self._step, self._tile.operands.k)

        def fetch(step: Value, stage: Value) -> list[Callable[[], None]]:
            depth = (first + step) * self._step
            deposits = [each for loader in self._loaders for each in loader.fetch(stage, depth, end - depth)]
            if self._is_asynchronous:
                k.machine.commit_copies(k)
            return deposits

        for step in k.range(0, ahead):
            for deposit in fetch(step, step):
                deposit()
        for step in k.range(0, count):
            if self._is_asynchronous:
                k.machine.await_copies(k, in_flight=ahead - 1)
            k.barrier()  # this step's tiles are whole, and all have finished with the last step's
            refill = cache(partial(fetch, step + ahead, (step + ahead) % self._stages))
            a, b = (loader.stage(step % self._stages) for loader in self._loaders)
            yield Stage(a, b.transposed, (first + step) * self._step, refill)
            for deposit in refill():
                deposit()
        if self._is_asynchronous:
            k.machine.await_copies(k, in_flight=0)
        k.barrier()
