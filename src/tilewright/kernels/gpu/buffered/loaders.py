"""Loaders without a branch. A buffer ends with the last line that exists, and lanes past a line's end get zeros."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tilewright.arrays.dtypes import i32, u32
from tilewright.builder import Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.machine import BufferRange
from tilewright.builder.shared_matrix import SharedMatrix, swizzled
from tilewright.kernels.gpu.buffered.panels import PANEL, Panels, line_of
from tilewright.kernels.gpu.loaders import Loader, OperandTile
from tilewright.kernels.tensor import Tensor

TURNED = 8  # lines from which a work-item takes a pair each, to make two pieces along K


class BufferLoader(Loader, ABC):
    """In each round, every work-item copies alike from one of the sources."""

    def __init__(self, name: str, sources: Sequence[Tensor], outer_left: Value, tile: OperandTile) -> None:
        super().__init__(name, sources, outer_left, tile, stages=2)
        self._is_along_k = tile.access.row_major and not tile.is_turned  # in global memory

    @abstractmethod
    def request(self, stage: Value | int, depth: Value, depth_left: Value) -> None:
        """Start loading the tile at `depth`, which is meant for that stage."""

    def _rounds(self, stage: Value | int, each: int) -> list[tuple[Tensor, Pointer, int]]:
        """The source, where its part of the stage begins, and this round's first element, at `each` a work-item."""
        tile, origin = self._tile, self.stage(stage).origin
        part = tile.elements if tile.access.row_major else tile.length
        firsts = range(0, tile.lines * tile.length, self._k.threads * each)
        return [(source, origin + n * part, first) for n, source in enumerate(self._sources) for first in firsts]

    def _address(
        self, whole: Tensor, depth: Value, depth_left: Value, line: Value, position: Value
    ) -> tuple[BufferRange, Value, Value]:
        """The arguments of a load."""
        k, tile, source = self._k, self._tile, whole.starting_at(0, depth).elements
        left = self._outer_left >> tile.access.block[0] - 1, depth_left >> tile.access.block[1] - 1
        source, left = (source, left) if self._is_along_k else (source.transposed, left[::-1])
        stride = source.row_stride.to(i32) if isinstance(source.row_stride, Value) else source.row_stride
        size = k.select(left[0] > 0, k.minimum(left[0], tile.outer if self._is_along_k else tile.depth) * stride, 0)
        return BufferRange(source.origin, size), line * stride + position, position < left[1]

    def _piece(self, first: int) -> tuple[Value, Value]:
        """A stage is written in the order of its addresses, free of bank conflicts, so the reading swizzles."""
        tile, place = self._tile, self._k.thread * self._tile.vector
        return divmod((swizzled(place, tile.pitch, tile.dtype) if tile.is_swizzled else place) + first, tile.length)


class DirectLoader(BufferLoader):
    """Straight into shared memory. A wave's pieces land side by side, so the tile must have no padding."""

    def request(self, stage: Value | int, depth: Value, depth_left: Value) -> None:
        k, vector = self._k, self._tile.vector
        for source, target, first in self._rounds(stage, vector):
            waves = target + k.wave * (k.machine.wave_size * vector) + first
            k.machine.load_to_shared(waves, *self._address(source, depth, depth_left, *self._piece(first)))


class PanelLoader(DirectLoader):
    """For a tile that is turned as the mainloop reads it."""

    def stage(self, index: Value | int) -> SharedMatrix:
        return Panels(super().stage(index).origin, PANEL, depth=self._tile.depth)

    def _piece(self, first: int) -> tuple[Value, Value]:
        tile = self._tile
        line, position = divmod(swizzled(self._k.thread * tile.vector, PANEL, tile.dtype) + first, PANEL)
        return line_of(line % tile.depth), line // tile.depth * PANEL + position


class StagedLoader(BufferLoader):
    """Through registers, which hold a tile from one step to the next."""

    stores, loads = 1, 1  # in a round

    def __init__(self, name: str, sources: Sequence[Tensor], outer_left: Value, tile: OperandTile) -> None:
        super().__init__(name, sources, outer_left, tile)
        self.rounds = tile.copies_each(self._k.threads) // self.stores
        self._words = 4 * self.stores // self.loads
        self._held = [self._k.variable(self._k.constant(0, u32, self._words)) for _ in range(self.rounds * self.loads)]

    def request(self, stage: Value | int, depth: Value, depth_left: Value) -> None:
        rounds = self._rounds(stage, self._tile.vector * self.stores)
        pieces = ((source, piece) for source, _, first in rounds for piece in self._pieces(first))
        for held, (source, piece) in zip(self._held, pieces, strict=True):
            held.value = self._k.machine.load_from_buffer(
                *self._address(source, depth, depth_left, *piece), self._words
            )

    def _pieces(self, first: int) -> Iterator[tuple[Value, Value]]:
        yield self._piece(first)

    def deposit(self, stage: Value | int) -> None:
        """What the registers hold."""
        tile = self._tile
        for held, (_, target, first) in zip(self._held, self._rounds(stage, tile.vector), strict=True):
            line, position = divmod(self._k.thread * tile.vector + first, tile.length)
            (target + line * self._whole.pitch + position).cast(u32).store(held.value, align=VECTOR_BYTES)


class TurningLoader(StagedLoader):
    """It turns 16-bit values that lie across K, once for the workgroup. Else each wave would gather its own."""

    stores, loads = 2, TURNED

    def _corner(self, first: int) -> tuple[Value, Value]:
        """This work-item's first row, and its first k."""
        piece, pair = divmod(self._k.thread + first // (2 * TURNED), self._tile.outer // 2)
        return 2 * pair, TURNED * piece

    def _pieces(self, first: int) -> Iterator[tuple[Value, Value]]:
        row, depth = self._corner(first)
        return ((depth + more, row) for more in range(TURNED))

    def deposit(self, stage: Value | int) -> None:
        k, tile = self._k, self._tile
        for number, (_, target, first) in enumerate(self._rounds(stage, 2 * TURNED)):
            # Pinned, or the first use of these loads, and so the wait for them, would move to the top of the step.
            words = [k.machine.pin(each.value) for each in self._held[number * TURNED :][:TURNED]]
            row, depth = self._corner(first)
            for turn in range(2):
                odd = row >> 3 & 1 ^ turn  # rows that are eight apart share their banks, so they take turns
                piece = [k.machine.join_halves(words[at], words[at + 1], odd == 1) for at in range(0, TURNED, 2)]
                place = target + swizzled((row + odd) * tile.pitch + depth, tile.pitch, tile.dtype)
                place.cast(u32).store(k.vector(piece), align=VECTOR_BYTES)
