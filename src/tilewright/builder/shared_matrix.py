"""Matrices in shared memory, and moving fragments out of them and into them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright.arrays.dtypes import DType, u16
from tilewright.builder.fragments import VECTOR_BYTES, LaneLayout, Place, across, down, flipped, weigh_bits
from tilewright.builder.memory import Pointer
from tilewright.builder.values import Value
from tilewright.integers import ceil_div

_BANKS, _BANK_BYTES = 32, 4


@cache
def best_pitch(layout: LaneLayout, dtype: DType, length: int) -> int:
    """The pitch for rows of `length` at which the lanes that load a fragment collide least in the banks.

    Most often it is an odd number of 16-byte pieces, so that the same piece of eight rows covers all the banks.
    """
    access = max(_run(layout, dtype) * dtype.size, _BANK_BYTES)
    together = layout.lanes[: _BANKS * _BANK_BYTES // access]
    piece = VECTOR_BYTES // dtype.size
    pieces = ceil_div(length, piece)

    def collisions(pitch: int) -> int:
        words = {(row * pitch + column) * dtype.size // _BANK_BYTES for row, column in together}
        return max(Counter(word % _BANKS for word in words).values())

    return min(((pieces | 1) * piece, (pieces + 2) * piece, (pieces + 4) * piece), key=collisions)


def _run(layout: LaneLayout, dtype: DType) -> int:
    return min(layout.run, VECTOR_BYTES // dtype.size)


@dataclass(frozen=True)
class SharedMatrix:
    """A matrix in shared memory whose lines (rows, if `row_major`) are 16-byte aligned and `pitch` apart."""

    origin: Pointer
    pitch: int
    row_major: bool = True

    @property
    def transposed(self) -> SharedMatrix:
        return replace(self, row_major=not self.row_major)

    def at(self, row: Value | int, column: Value | int) -> SharedMatrix:
        """The part that starts at an element."""
        line, position = (row, column) if self.row_major else (column, row)
        return replace(self, origin=self.origin + line * self.pitch + position)

    def pointer(self, offset: int = 0, lane_offset: Value | int = 0) -> Pointer:
        """To the element that is so many from the first, counting `pitch` for a line."""
        return self.origin + lane_offset + offset

    def _in_pairs(self) -> SharedMatrix:
        """Bytes, two to an element."""
        return replace(self, origin=self.origin.cast(u16), pitch=self.pitch // 2)

    def load(self, layout: LaneLayout, corners: Sequence[Place]) -> list[Value]:
        """The fragments whose first elements are at `corners`."""
        if not self.row_major:
            return self.transposed.load(layout.transposed, flipped(corners))
        k, dtype = self.origin.k, self.origin.dtype
        is_in_blocks = dtype.bits == 16 and (layout.lane_steps, layout.register_steps[:1]) in _BLOCK_LAYOUTS
        if k.machine.has_block_loads and is_in_blocks:
            return self._load_blocks(layout, corners)
        if k.machine.has_block_loads and dtype.bits == 8 and layout.register_steps[:2] == across(1, 2):
            halved = layout.in_blocks(1, 2)
            paired = LaneLayout(halved.lane_steps, halved.register_steps[1:])
            return [each.bitcast(dtype) for each in self._in_pairs().load(paired, [(r, c // 2) for r, c in corners])]
        mine, run = layout.lane_offset(k, self.pitch), _run(layout, dtype)

        def fragment(offsets: list[int]) -> Value:
            ordered = sorted(set(offsets))
            runs = [self.pointer(offset, mine).load(run, align=run * dtype.size) for offset in ordered[::run]]
            return k.vector(runs).shuffle([ordered.index(offset) for offset in offsets])

        return [fragment(self._offsets(layout, corner)) for corner in corners]

    def store(self, layout: LaneLayout, fragments: dict[Place, Value]) -> None:
        """Write fragments, given by their corners."""
        if not self.row_major:
            turned = dict(zip(flipped(list(fragments)), fragments.values(), strict=True))
            return self.transposed.store(layout.transposed, turned)
        mine, run = layout.lane_offset(self.origin.k, self.pitch), _run(layout, self.origin.dtype)
        for corner, fragment in fragments.items():
            offsets = self._offsets(layout, corner)
            for first in sorted(offsets)[::run]:
                neighbours = fragment.shuffle([offsets.index(first + more) for more in range(run)])
                self.pointer(first, mine).store(neighbours, align=run * fragment.dtype.size)
        return None

    def _offsets(self, layout: LaneLayout, corner: Place) -> list[int]:
        return [(corner[0] + row) * self.pitch + corner[1] + column for row, column in layout.registers]

    def _load_blocks(self, layout: LaneLayout, corners: Sequence[Place]) -> list[Value]:
        """Each pair of registers is one 8x8 block, and one instruction loads up to four blocks."""
        k, pairs = self.origin.k, []
        blocks = [offset for corner in corners for offset in self._offsets(layout, corner)[::2]]
        while blocks:
            count = 4 if len(blocks) >= 4 and blocks[3] - blocks[2] == blocks[1] - blocks[0] else min(len(blocks), 2)
            steps = [blocks[1 << bit] - blocks[0] for bit in range(count // 2)]
            row = self.pointer(blocks[0], weigh_bits(k.lane, [self.pitch, 2 * self.pitch, 4 * self.pitch, *steps]))
            loaded = k.machine.load_blocks(row, count, layout.lane_steps != _BLOCK_LAYOUTS[0][0])
            pairs += [loaded[2 * block : 2 * block + 2] for block in range(count)]
            blocks = blocks[count:]
        each = len(layout.registers) // 2
        return [k.vector(pairs[first : first + each]) for first in range(0, len(pairs), each)]


@dataclass(frozen=True)
class SwizzledMatrix(SharedMatrix):
    """Its lines are a power of two long. In place of padding, each one's 16-byte pieces are permuted by its number.

    So lines stay on 128 bytes, where an asynchronous copy moves them whole. `origin` stays where the pattern begins.
    """

    start: Value | int = 0

    def at(self, row: Value | int, column: Value | int) -> SharedMatrix:
        line, position = (row, column) if self.row_major else (column, row)
        return replace(self, start=self.start + line * self.pitch + position)

    def pointer(self, offset: int = 0, lane_offset: Value | int = 0) -> Pointer:
        """Whole patterns of `offset` are kept out of the permutation, so that many accesses share one address."""
        piece = VECTOR_BYTES // self.origin.dtype.size
        line, position = divmod(offset, self.pitch)
        near = line % 8 * self.pitch + position % (8 * piece)
        place = self.origin.k.index(self.start) + lane_offset + near
        return self.origin + swizzled(place, self.pitch, self.origin.dtype) + (offset - near)

    def _in_pairs(self) -> SharedMatrix:
        return replace(self, origin=self.origin.cast(u16), pitch=self.pitch // 2, start=self.start // 2)


def swizzled(place: Value, pitch: int, dtype: DType) -> Value:
    """Where a `SwizzledMatrix` keeps an element, and also which one it keeps in that place."""
    piece = VECTOR_BYTES // dtype.size
    return place ^ place // max(pitch, 8 * piece) % min(pitch // piece, 8) * piece


# How a block load distributes an 8x8 block over the lanes and their pairs of registers: as it lies, and transposed.
_BLOCK_LAYOUTS = ((across(2, 4) + down(1, 2, 4), across(1)), (down(2, 4) + across(1, 2, 4), down(1)))
