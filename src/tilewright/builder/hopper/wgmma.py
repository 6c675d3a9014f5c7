"""Hopper's matrix instruction, for which four warps sum in registers what lies in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, u32
from tilewright.builder import Builder, KernelTypeError, Pointer, Value
from tilewright.builder.hopper.instructions import WGMMA_K_BYTES, WGMMA_M, SharedOperand, Wgmma, hopper_of


@dataclass(frozen=True)
class SwizzledTile:
    """`outer` x `depth` elements in shared memory, as TMA writes them and wgmma reads them.

    Memory is lines of up to 128 bytes. With k contiguous there is a line for each row; otherwise the tile is
    cut into panels one line wide, each with a line for every k.
    """

    outer: int
    depth: int
    k_major: bool
    dtype: DType

    @property
    def line(self) -> int:
        """Elements in a line."""
        return self.depth if self.k_major else min(128 // self.dtype.size, self.outer & -self.outer)

    @property
    def elements(self) -> int:
        return self.outer * self.depth

    def offset(self, outer: int, depth: int) -> int:
        """Elements from the tile's start to a place where the swizzle pattern begins anew."""
        return outer * self.depth + (depth if self.k_major else depth * self.line)

    def place(self, outer: Value, depth: Value, more_outer: int, more_depth: int) -> Value:
        """Where an element lies, in a tile of 128-byte lines: a line's 16-byte pieces are permuted by its number.

        Whole patterns of the constant parts are kept out of that, so that they become offsets of one address.
        """
        down, across = (8, self.line) if self.k_major else (self.line, 8)
        outer, depth = outer + more_outer % down, depth + more_depth % across
        line, position = (outer, depth) if self.k_major else (outer // down * self.depth + depth, outer % down)
        within = line * self.line + (position ^ line % 8 * (16 // self.dtype.size))
        return within + self.offset(more_outer // down * down, more_depth // across * across)

    def describe(self, start: Pointer) -> Descriptor:
        line_bytes = self.line * self.dtype.size
        between_panels = 16 if self.k_major else line_bytes * self.depth
        between_eight_lines = 8 * line_bytes
        swizzle = {128: 1, 64: 2, 32: 3}[line_bytes]
        low = start.k.machine.uniform((start.address(u32) & 0x3FFFF) >> 4 | (between_panels >> 4) << 16)
        return Descriptor(self, hopper_of(start.k).descriptor(low, (between_eight_lines >> 4) | swizzle << 30))


@dataclass(frozen=True)
class Descriptor:
    """How wgmma is told where a tile lies. Offsets count pieces of 16 bytes."""

    tile: SwizzledTile
    word: Value

    def nth(self, number: Value, pitch: Value) -> Descriptor:
        """Of tiles so far apart."""
        return Descriptor(self.tile, hopper_of(number.k).advanced(self.word, number, pitch))

    def _pieces(self, outer: int, depth: int) -> int:
        """How far on a place lies where the swizzle pattern begins anew."""
        return self.tile.offset(outer, depth) * self.tile.dtype.size // 16

    def at(self, outer: int, depth: int = 0) -> Descriptor:
        return Descriptor(self.tile, self.word + self._pieces(outer, depth))

    def operand(self, outer: int, depth: int) -> SharedOperand:
        advance = self._pieces(0, WGMMA_K_BYTES // self.tile.dtype.size)
        return SharedOperand(self.at(outer, depth).word, not self.tile.k_major, advance)


Left = Descriptor | Sequence[Value]  # a tile, or this warp's fragments of its 64 rows along k


class Narrowing(NamedTuple):
    """A width that is settled only at run time. wgmma's is part of the instruction, so each has its own branch."""

    widths: Sequence[int]
    choice: Value  # an index into them, on which the warp agrees

    @classmethod
    def to(cls, widths: Sequence[int], width: Value) -> Narrowing:
        """Of evenly falling widths."""
        return cls(widths, (widths[0] - width) // (widths[0] - widths[1]))

    def branch(self, emit: Callable[[int], None]) -> None:
        """Run what the function emits for the chosen width."""

        def among(first: int, end: int) -> None:
            if (middle := (first + end) // 2) == first:
                emit(self.widths[first])
            else:
                self.choice.k.branch(self.choice < middle, lambda: among(first, middle), lambda: among(middle, end))

        among(0, len(self.widths))


class Accumulator:
    """A warpgroup's sums: `blocks` stacked tiles of 64 x `width`, of products of two `types`.

    While wgmma is in flight they belong to the tensor cores, and cannot be read until they `settle`.
    """

    def __init__(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> None:
        if width % 8 or not 8 <= width <= 256:
            raise KernelTypeError(f"wgmma is 8 to 256 columns wide, in steps of 8, not {width}")
        self._blocks, self._width, self._depth = range(blocks), width, WGMMA_K_BYTES // types[1].size
        self._registers = hopper_of(k).accumulator(k, types, blocks, width)
        self._groups = 0  # of each batch that is in flight

    def multiply(self, pairs: Sequence[tuple[Left, Descriptor]], *, add: Value | None, width: int = 0) -> None:
        """Start the products of pairs of tiles as one batch. Unless `add` holds, their sum replaces what was there.

        With a `width`, only so many columns are summed.
        """
        steps = product(pairs, range(0, pairs[0][1].tile.depth, self._depth))
        batch = [
            Wgmma(block, self._operand(left, block * WGMMA_M, depth), right.operand(0, depth), is_first=turn == 0)
            for turn, ((left, right), depth) in enumerate(steps)
            for block in self._blocks
        ]
        self._registers.issue(batch, width or self._width, add)
        self._groups = 1

    def multiply_held(self, lefts: Sequence[Sequence[Value]], rights: Sequence[Descriptor], *, add: Value) -> None:
        """Like `multiply`, given for each step along K this warp's fragment of each block, and the right tile."""
        batch = [
            Wgmma(block, fragment, right.operand(0, 0), is_first=turn == 0)
            for turn, (fragments, right) in enumerate(zip(lefts, rights, strict=True))
            for block, fragment in enumerate(fragments)
        ]
        self._registers.issue(batch, self._width, add)
        self._groups = 1

    def multiply_narrowed(self, left: Descriptor, right: Descriptor, narrowing: Narrowing, *, add: Value) -> None:
        """Like `multiply`, for a width that it jumps to.

        Each width loops along K. Written out, large tiles run hardly faster, and take ptxas twice as long.
        """
        self._groups, b = right.tile.depth // self._depth, right.operand(0, 0)
        batch = [Wgmma(block, left.operand(block * WGMMA_M, 0), b, is_first=True) for block in self._blocks]
        self._registers.issue_looped(batch, narrowing.widths, narrowing.choice, self._groups, add)

    def _operand(self, left: Left, row: int, depth: int) -> SharedOperand | Value:
        return left.operand(row, depth) if isinstance(left, Descriptor) else left[depth // self._depth]

    def await_batches(self, in_flight: int) -> None:
        """After this, the tiles of all but the last `in_flight` batches may be overwritten."""
        self._registers.await_groups(in_flight * self._groups)

    def settle(self) -> None:
        """Wait for the sums."""
        self.await_batches(0)
        self._registers.reclaim()
        self._groups = 0

    def fragments(self) -> list[list[Value]]:
        """For each block, this warp's 16 rows as 16x8 accumulator fragments, from left to right."""
        if self._groups:
            raise KernelTypeError("the sums are still with the tensor cores: settle them before reading")
        return [[self._registers.fragment(block, left) for left in range(0, self._width, 8)] for block in self._blocks]
