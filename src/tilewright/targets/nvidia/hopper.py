"""Hopper's own instructions: transaction barriers, the tensor copy engine (TMA) and wgmma."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from tilewright.arrays.dtypes import DType, accumulator_for, boolean, u16, u32, u64
from tilewright.builder import Builder, KernelTypeError, Pointer, Value
from tilewright.targets.nvidia.chips import ptx_type
from tilewright.targets.nvidia.ptx import operand_list, ptx

WARP, WARPGROUP = 32, 128
WGMMA_M, WGMMA_K_BYTES = 64, 32
WGMMA_RATE = 2048  # multiply-adds of 16-bit operands that a multiprocessor finishes in a cycle


def uniform(value: Value) -> Value:
    """Lane 0's value. This tells ptxas that the warp agrees, so that it can use the uniform registers."""
    return ptx(value.k, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", value, results=[value.dtype])[0]


def elect_one(k: Builder) -> Value:
    """True in one lane of the warp. Unlike a test of the lane's number, ptxas knows that it is just one."""
    return ptx(k, "elect.sync _|$0, -1;", results=[boolean])[0]


def sync_warp(k: Builder) -> None:
    ptx(k, "bar.warp.sync -1;")


def sync_cluster_after_setup(k: Builder) -> None:
    """A cluster barrier that publishes only newly made transaction barriers, which spares a full fence."""
    ptx(k, "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def keep_registers(k: Builder, count: int, *, more: bool) -> None:
    """Have each thread of the warpgroup give registers back to the multiprocessor, or take more."""
    ptx(k, f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")


def publish_to_copy_engine(k: Builder) -> None:
    """Order this thread's writes to shared memory before TMA's accesses."""
    ptx(k, "fence.proxy.async.shared::cta;")


def prefetch(place: Pointer) -> None:
    """Start bringing what lies around an address into L2."""
    ptx(place.k, "prefetch.global.L2 [$0];", place)


def load_acquiring(word: Pointer) -> Value:
    """What a word of global memory holds now. Later reads see all that its writers had written before it."""
    return ptx(word.k, f"ld.acquire.gpu.global.u{word.dtype.bits} $0, [$1];", word, results=[word.dtype])[0]


def store_blocks(row: Pointer, pairs: Sequence[Value], *, transpose: bool) -> None:
    """Store four 8x8 blocks of 16-bit elements, a pair of each from every lane. Lane i points to row i."""
    words, form = [pair.bitcast(u32) for pair in pairs], "x4.trans" if transpose else "x4"
    ptx(row.k, f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$0], {operand_list(1, 4)};", row, *words)


@dataclass(frozen=True)
class Barriers:
    """Transaction barriers. A phase ends when all arrivals, and all the bytes that they announced, are in."""

    first: Pointer
    count: int
    arrivals: int

    @classmethod
    def allocate(cls, k: Builder, name: str, count: int, arrivals: int) -> Barriers:
        return cls(k.shared(name, u64, count, align=8), count, arrivals)

    def initialise(self) -> None:
        """For one thread to call."""
        for index in range(self.count):
            ptx(self.first.k, f"mbarrier.init.shared::cta.b64 [$0], {self.arrivals};", self.first + index)

    def wait(self, index: Value, parity: Value) -> None:
        """Wait for the phase of this parity to end. On a new barrier, parity 1 has just ended."""
        text = """{ .reg .pred ended;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; @!ended bra WAIT; }"""
        ptx(index.k, text, self.first + index, parity)

    def arrive(self, index: Value, *, where: Value, rank: Value | None = None) -> None:
        """Arrive here, or at the same barrier of the cluster's workgroup `rank`."""
        if rank is None:
            ptx(index.k, "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.first + index, where)
        else:
            text = """{ .reg .b32 there; @$1 mapa.shared::cluster.u32 there, $0, $2;
                @$1 mbarrier.arrive.shared::cluster.b64 _, [there]; }"""
            ptx(index.k, text, self.first + index, where, rank)

    def arrive_expecting(self, index: Value, size: Value) -> None:
        ptx(index.k, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.first + index, size)


@dataclass(frozen=True)
class MappedTensor:
    """A tensor that TMA moves boxes of. Reads past its edges give zeros, and writes there are dropped."""

    record: Pointer

    @classmethod
    def argument(cls, k: Builder, name: str) -> MappedTensor:
        return cls(k.record(name, size=128, align=64))

    def prefetch_map(self) -> None:
        ptx(self.record.k, "prefetch.tensormap [$0];", self.record)

    def load(
        self, target: Pointer, corner: Sequence[Value], landed: Pointer, *, copies: int = 1, once: bool = False
    ) -> None:
        """Start copying the box at `corner` into the shared memory of the cluster's first `copies` groups.

        Lines that are read only `once` are the first to leave L2.
        """
        k, rank, extras = target.k, len(corner), list[Value]()
        text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        if copies > 1:
            text += ".multicast::cluster"
            extras.append(k.constant((1 << copies) - 1, u16))
        if once:
            text += ".L2::cache_hint"
            extras += ptx(k, "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", results=[u64], pure=True)
        rest = "".join(f", ${3 + rank + index}" for index in range(len(extras)))
        text += f" [$0], [$1, {operand_list(3, rank)}], [$2]{rest};"
        ptx(k, text, target, self.record, landed, *corner, *extras)

    def store(self, source: Pointer, corner: Sequence[Value]) -> None:
        text = f"""cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group
            [$0, {operand_list(2, len(corner))}], [$1]; cp.async.bulk.commit_group;"""
        ptx(source.k, text, self.record, source, *corner)


def await_stores(k: Builder, in_flight: int) -> None:
    """Wait until at most `in_flight` of this thread's TMA stores still have shared memory to read."""
    ptx(k, f"cp.async.bulk.wait_group.read {in_flight};")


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
    """How wgmma is told where a tile lies. Offsets count elements."""

    tile: SwizzledTile
    word: Value

    def __add__(self, offset: Value | int) -> Descriptor:
        units = offset // (16 // self.tile.dtype.size)
        return Descriptor(self.tile, self.word + (units if isinstance(units, int) else units.to(u64)))

    def at(self, outer: int, depth: int = 0) -> Descriptor:
        return self + self.tile.offset(outer, depth)


Left = Descriptor | Sequence[Value]  # a tile, or this warp's fragments of its 64 rows along k


class WarpgroupSums:
    """A warpgroup's accumulators: `blocks` stacked tiles of 64 x `width` sums of products of two `types`.

    While wgmma is in flight they belong to the tensor cores, and cannot be read until they `settle`.
    """

    def __init__(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> None:
        if width % 8 or not 8 <= width <= 256:
            raise KernelTypeError(f"wgmma is 8 to 256 columns wide, in steps of 8, not {width}")
        self.k, self.width, self._types, self._dtype, self._in_flight = k, width, types, accumulator_for(*types), False
        self._blocks = [[k.variable(k.constant(0, self._dtype)) for _ in range(width // 2)] for _ in range(blocks)]

    def multiply(self, pairs: Sequence[tuple[Left, Descriptor]], *, add: Value | None) -> None:
        """Start the products of pairs of tiles as one batch. Unless `add` holds, their sum replaces what was there."""
        k, count, (a, b) = self.k, self.width // 2, pairs[0]
        depth, words = WGMMA_K_BYTES // b.tile.dtype.size, 1 if isinstance(a, Descriptor) else 4
        types = ".".join(map(ptx_type, (self._dtype, *self._types)))
        signs = ", 1, 1" * self._dtype.is_float
        tiles = [each.tile for each in (a, b) if isinstance(each, Descriptor) and each.tile.dtype.bits == 16]
        turns = "".join(f", {int(not tile.k_major)}" for tile in tiles)
        text = f"""wgmma.mma_async.sync.aligned.m64n{self.width}k{depth}.{types} {operand_list(0, count)},
            {operand_list(count, words) if words > 1 else f"${count}"}, ${count + words}, ${count + words + 1}
            {signs}{turns};"""

        def operand(side: Left, row: int, start: int) -> list[Value]:
            return [side.at(row, start).word] if isinstance(side, Descriptor) else [*side[start // depth].bitcast(u32)]

        blocks = [[register.value for register in block] for block in self._blocks]
        ptx(k, "wgmma.fence.sync.aligned;")
        for turn, ((left, right), start) in enumerate(product(pairs, range(0, b.tile.depth, depth))):
            for index, sums in enumerate(blocks):
                factors = *operand(left, index * WGMMA_M, start), *operand(right, 0, start)
                if turn == 0 and add is None:  # with no old sums as operands, their registers were free until now
                    blocks[index] = ptx(k, text, *factors, k.constant(0, boolean), results=[self._dtype] * count)
                else:
                    adds = add if turn == 0 and add is not None else k.constant(1, boolean)
                    blocks[index] = ptx(k, text, *factors, adds, updates=sums)
        ptx(k, "wgmma.commit_group.sync.aligned;")
        self._in_flight = True
        for block, sums in zip(self._blocks, blocks, strict=True):
            for register, value in zip(block, sums, strict=True):
                register.value = value

    def await_batches(self, in_flight: int) -> None:
        """After this, the tiles of all but the last `in_flight` batches may be overwritten."""
        ptx(self.k, f"wgmma.wait_group.sync.aligned {in_flight};")

    def settle(self) -> None:
        """Wait for the sums."""
        self.await_batches(0)
        for block in self._blocks:
            # Passing the registers through empty text stops LLVM from reading them ahead of the wait.
            sums = ptx(self.k, "", updates=[register.value for register in block])
            for register, value in zip(block, sums, strict=True):
                register.value = value
        self._in_flight = False

    def fragments(self) -> list[list[Value]]:
        """For each block, this warp's 16 rows as 16x8 accumulator fragments, from left to right."""
        if self._in_flight:
            raise KernelTypeError("the sums are still with the tensor cores: settle them before reading")
        return [
            [self.k.vector([register.value for register in block[i : i + 4]]) for i in range(0, len(block), 4)]
            for block in self._blocks
        ]
