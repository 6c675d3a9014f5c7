"""Hopper's matrix instruction, for which four warps sum in registers what lies in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, accumulator_for, boolean, u32, u64
from tilewright.builder import Builder, KernelTypeError, Pointer, Value
from tilewright.targets.nvidia.chips import ptx_type
from tilewright.targets.nvidia.hopper import uniform
from tilewright.targets.nvidia.ptx import operand_list, ptx, switch

WGMMA_M, WGMMA_K_BYTES = 64, 32
WGMMA_RATE = 2048  # multiply-adds of 16-bit operands that a multiprocessor finishes in a cycle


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
        low = uniform((start.address(u32) & 0x3FFFF) >> 4 | (between_panels >> 4) << 16)
        high = (between_eight_lines >> 4) | swizzle << 30
        # Joined in PTX, so that LLVM cannot take the word apart again and rebuild it in every step.
        word = ptx(start.k, f"mov.b64 $0, {{$1, {high}}};", low, results=[u64], pure=True)[0]
        return Descriptor(self, word)


@dataclass(frozen=True)
class Descriptor:
    """How wgmma is told where a tile lies. Offsets count pieces of 16 bytes."""

    tile: SwizzledTile
    word: Value

    def nth(self, number: Value, pitch: Value) -> Descriptor:
        """Of tiles so far apart. In PTX, or LLVM would keep the first tile's every offset in registers."""
        (word,) = ptx(number.k, "mad.wide.u32 $0, $1, $2, $3;", number, pitch, self.word, results=[u64], pure=True)
        return Descriptor(self.tile, word)

    def pieces(self, outer: int, depth: int) -> int:
        """How far on a place lies where the swizzle pattern begins anew."""
        return self.tile.offset(outer, depth) * self.tile.dtype.size // 16

    def at(self, outer: int, depth: int = 0) -> Descriptor:
        return Descriptor(self.tile, self.word + self.pieces(outer, depth))


Left = Descriptor | Sequence[Value]  # a tile, or this warp's fragments of its 64 rows along k


class Narrowing(NamedTuple):
    """A width that is settled only at run time. wgmma's is part of the instruction, so each has its own branch."""

    widths: Sequence[int]
    choice: Value  # an index into them, on which the warp agrees

    def branch(self, emit: Callable[[int], None]) -> None:
        """Run what the function emits for the chosen width."""

        def among(first: int, end: int) -> None:
            if (middle := (first + end) // 2) == first:
                emit(self.widths[first])
            else:
                self.choice.k.branch(self.choice < middle, lambda: among(first, middle), lambda: among(middle, end))

        among(0, len(self.widths))


def _batch(instructions: Sequence[str]) -> str:
    return f"wgmma.fence.sync.aligned; {' '.join(instructions)} wgmma.commit_group.sync.aligned;"


class WarpgroupSums:
    """A warpgroup's accumulators: `blocks` stacked tiles of 64 x `width` sums of products of two `types`.

    While wgmma is in flight they belong to the tensor cores, and cannot be read until they `settle`.
    """

    def __init__(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> None:
        if width % 8 or not 8 <= width <= 256:
            raise KernelTypeError(f"wgmma is 8 to 256 columns wide, in steps of 8, not {width}")
        self.k, self.width, self._types, self._dtype = k, width, types, accumulator_for(*types)
        self._depth, self._count = WGMMA_K_BYTES // types[1].size, blocks * width // 2
        self._commits = 0  # of each batch that is in flight
        self._blocks = [[k.variable(k.constant(0, self._dtype)) for _ in range(width // 2)] for _ in range(blocks)]

    def multiply(self, pairs: Sequence[tuple[Left, Descriptor]], *, add: Value | None, width: int = 0) -> None:
        """Start the products of pairs of tiles as one batch. Unless `add` holds, their sum replaces what was there.

        With a `width`, only so many columns are summed.
        """
        operands, lines = [self.k.constant(0, boolean) if add is None else add], []

        def factor(side: Left, row: int, start: int) -> str:
            first = self._count + len(operands)
            if isinstance(side, Descriptor):
                operands.append(side.at(row, start).word)
                return f"${first}"
            operands.extend(side[start // self._depth].bitcast(u32))
            return operand_list(first, 4)

        for turn, ((left, right), start) in enumerate(product(pairs, range(0, pairs[0][1].tile.depth, self._depth))):
            adds = "1" if turn else f"${self._count}"
            for block in range(len(self._blocks)):
                factors = f"{factor(left, block * WGMMA_M, start)}, {factor(right, 0, start)}"
                lines.append(self._wgmma(block, width or self.width, factors, adds, pairs[0]))
        self._start(_batch(lines), operands, commits=1, keeps_sums=add is not None)

    def multiply_narrowed(self, left: Descriptor, right: Descriptor, narrowing: Narrowing, *, add: Value) -> None:
        """Like `multiply`, for a width that it jumps to.

        Each width loops along k. Written out, large tiles run hardly faster, and take ptxas twice as long.
        """
        blocks, turns = range(len(self._blocks)), right.tile.depth // self._depth
        sides = {"b": right, **{f"a{block}": left.at(block * WGMMA_M) for block in blocks}}
        declared = f".reg .b64 {', '.join(sides)}; .reg .b32 turn; .reg .pred adds, again;"
        setup = "".join(f"mov.b64 {name}, ${self._count + 2 + i};" for i, name in enumerate(sides))
        setup += f"mov.pred adds, ${self._count}; mov.b32 turn, 1;"
        onward = "".join(f"add.s64 {name}, {name}, {side.pieces(0, self._depth)};" for name, side in sides.items())
        onward += f"mov.pred adds, -1; setp.lt.s32 again, turn, {turns}; add.s32 turn, turn, 1;"

        def loop(width: int) -> str:
            batch = _batch([self._wgmma(block, width, f"a{block}, b", "adds", (left, right)) for block in blocks])
            return f'{{ TURN: .pragma "nounroll"; {batch} {onward} @again bra.uni TURN; }}'

        text = f"{{ {declared} {setup} {switch(f'${self._count + 1}', [*map(loop, narrowing.widths)])} }}"
        self._start(text, [add, narrowing.choice, *(side.word for side in sides.values())], turns, keeps_sums=True)

    def _wgmma(self, block: int, width: int, factors: str, adds: str, sides: tuple[Left, Descriptor]) -> str:
        types = ".".join(map(ptx_type, (self._dtype, *self._types)))
        tiles = [each.tile for each in sides if isinstance(each, Descriptor) and each.tile.dtype.bits == 16]
        options = ", 1, 1" * self._dtype.is_float + "".join(f", {int(not tile.k_major)}" for tile in tiles)
        sums = operand_list(block * self.width // 2, width // 2)
        return f"wgmma.mma_async.sync.aligned.m64n{width}k{self._depth}.{types} {sums}, {factors}, {adds}{options};"

    def _start(self, text: str, operands: Sequence[Value], commits: int, *, keeps_sums: bool) -> None:
        registers = [register for block in self._blocks for register in block]
        if keeps_sums:
            sums = ptx(self.k, text, *operands, updates=[register.value for register in registers])
        else:  # with no old sums as operands, their registers were free until now
            sums = ptx(self.k, text, *operands, results=[self._dtype] * self._count)
        for register, value in zip(registers, sums, strict=True):
            register.value = value
        self._commits = commits

    def await_batches(self, in_flight: int) -> None:
        """After this, the tiles of all but the last `in_flight` batches may be overwritten."""
        ptx(self.k, f"wgmma.wait_group.sync.aligned {in_flight * self._commits};")

    def settle(self) -> None:
        """Wait for the sums."""
        self.await_batches(0)
        for block in self._blocks:
            # Passing the registers through empty text stops LLVM from reading them ahead of the wait.
            sums = ptx(self.k, "", updates=[register.value for register in block])
            for register, value in zip(block, sums, strict=True):
                register.value = value
        self._commits = 0

    def fragments(self) -> list[list[Value]]:
        """For each block, this warp's 16 rows as 16x8 accumulator fragments, from left to right."""
        if self._commits:
            raise KernelTypeError("the sums are still with the tensor cores: settle them before reading")
        return [
            [self.k.vector([register.value for register in block[i : i + 4]]) for i in range(0, len(block), 4)]
            for block in self._blocks
        ]
