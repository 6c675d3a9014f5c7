"""Quantised weights as wgmma's left operand, the only one that may come from registers.

TMA brings the codes into the pipeline as they are. Each warp decodes its 16 rows while the batch before multiplies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tilewright.arrays.dtypes import boolean, u8, u16, u32
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.hopper import WARP, WARPS, Accumulator, MappedTensor, SwizzledTile
from tilewright.formats.decoding import Qparams
from tilewright.formats.format import CHUNK, SLAB
from tilewright.integers import round_up
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.chunks import block_length, decoder_for, instructions_each, named_qparams, stored_qparams
from tilewright.kernels.gpu.hopper.loaders import TmaLoader
from tilewright.kernels.gpu.hopper.mainloops import Blocks, Issued, Mainloop
from tilewright.kernels.gpu.hopper.maps import box_corner, tensor_map
from tilewright.kernels.gpu.hopper.pipeline import Pipeline
from tilewright.kernels.gpu.hopper.repacking import Pieces
from tilewright.kernels.gpu.prefetching import prefetch_weights, prefetching_arguments
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access
from tilewright.targets.launch import Argument

_K = 16  # of one wgmma


class _Box(NamedTuple):
    """A step's scales or zero points in its stage: a line for each of their columns, with an element for each row."""

    offset: int
    lines: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class CodesLoader(TmaLoader):
    """For each of its matrices, a stage holds a swizzled tile of codes, and their qparams if TMA can reach those."""

    codes: Access
    matrices: int = 1
    grain = 16  # a box starts on 16 bytes, and zero points are one each

    @property
    def results(self) -> int:
        return self.outer // self.matrices

    @cached_property
    def tile(self) -> SwizzledTile:
        return SwizzledTile(self.results, self.policy.depth // self.codes.block[1], True, u8)

    @cached_property
    def boxes(self) -> list[_Box]:
        """None, where the consumers read them from global memory."""
        boxes, offset = list[_Box](), self.tile.elements
        for each in self.codes.qparams if _can_stage_qparams(self.codes) else ():
            lines = max(self.policy.depth // each.block[1], 1)
            boxes.append(_Box(offset, lines, lines * self.results * each.dtype.size))
            offset += round_up(boxes[-1].bytes, 128)
        return boxes

    @property
    def bytes(self) -> int:
        return self.matrices * round_up(self.tile.elements + sum(round_up(x.bytes, 128) for x in self.boxes), 1024)

    def loaded_bytes(self, pieces: Pieces) -> int:
        return self.matrices * (self.tile.elements + sum(box.bytes for box in self.boxes))

    def arguments(self, pieces: Pieces) -> dict[str, Argument]:
        maps = []
        for codes in pieces:
            maps.append(tensor_map(codes, self.tile.line, self.results))
            for qparam, box in zip(codes.qparams, self.boxes, strict=False):
                maps.append(replace(tensor_map(qparam, self.results, box.lines), line_bytes=0))
        return {f"{self.name}.map{i}": each for i, each in enumerate(maps)} | prefetching_arguments(pieces[0])

    def feeding(self, pieces: Pieces) -> tuple[float, float]:
        lines = self.loaded_bytes(pieces) / cost.LINE_BYTES
        return lines, lines

    def maps(self, k: Builder) -> list[MappedTensor]:
        return [MappedTensor.argument(k, f"{self.name}.map{i}") for i in range(self.matrices * (1 + len(self.boxes)))]

    def pieces(self, stage: Pointer) -> list[Pointer]:
        starts = range(0, self.bytes, self.bytes // self.matrices)
        return [stage + (start + offset) for start in starts for offset in (0, *(box.offset for box in self.boxes))]

    def tensors(self, tile: Tile) -> list[Tensor]:
        return [each.transposed for each in tile.operands.bs] if self.factor else [tile.operands.a]

    def prefetch(self, tile: Tile) -> None:
        prefetch_weights(tile, self.policy.depth)

    def load(self, targets: Sequence[Pointer], tile: Tile, step: Value, barrier: Pointer, *, once: bool) -> None:
        row, start = tile.corner[self.factor], step * self.policy.depth
        places = iter(zip(self.maps(step.k), targets, strict=True))
        for codes in self.tensors(tile):
            for tensor in (codes, *codes.qparams[: len(self.boxes)]):
                (mapped, target), column = next(places), start // tensor.access.block[1]
                corner = (column, row) if tensor is codes else (row, column)
                mapped.load(
                    target, box_corner(tensor, tile.operands.batch, *corner, is_ragged=False), barrier, once=once
                )


def _can_stage_qparams(codes: Access) -> bool:
    return all(
        each.row_stride == each.block[0] == 1 and each.vector > 1 and each.block[1].bit_count() == 1
        for each in codes.qparams
    )


class _WarpReader:
    """Gives a warp the fragments of its 16 rows of each block of 64."""

    def __init__(self, loader: CodesLoader, tile: Tile, first: Value, tops: range) -> None:
        k = self._k = first.k
        self._loader, self._codes, self._tile = loader, loader.codes, tile
        self._matrix, self._first = divmod(first, loader.results) if loader.matrices > 1 else (k.index(0), first)
        self._decoder = decoder_for(k, loader.codes, loader.policy.types[0])
        self._columns = range(0, loader.policy.depth, block_length(loader.codes, loader.policy.depth))
        self._downs = [top + more for top in tops for more in (0, 8)]  # from this lane's first row to each
        self._ahead = None
        if loader.codes.qparams and not loader.boxes:
            k.machine.await_earlier_kernels(k)
            self._ahead = [k.variable(each) for each in self._from_global(tile.first)]

    def _from_global(self, step: Value) -> list[Value]:
        k, loader, operands = self._k, self._loader, self._tile.operands
        first, last = self._tile.corner[loader.factor] + self._first, (operands.m, operands.n)[loader.factor] - 1
        start = step * loader.policy.depth
        mine = Tensor.chosen(loader.tensors(self._tile), self._matrix)
        rows = (mine.starting_at(k.minimum(first + k.lane // 4 + down, last), start) for down in self._downs)
        return [*map(k.vector, zip(*(stored_qparams(x, self._columns, operands.k - start) for x in rows), strict=True))]

    def _from_stage(self, qparam: Access, box: _Box) -> Value:
        k, found = self._k, []
        mine = (self._stage + box.offset).cast(qparam.dtype) + (self._first + k.lane // 4)
        for down in self._downs:
            elements = [(mine + line * self._loader.results + down).load() for line in range(box.lines)]
            fields = k.vector(elements).bitcast(qparam.field or qparam.dtype)
            found += [fields[column // qparam.field_block[1]] for column in self._columns]
        return k.vector(found)

    def begin(self, stage: Pointer, step: Value) -> None:
        """Read what a step needs, early enough to hide the time that takes."""
        self._stage = stage + self._matrix * (self._loader.bytes // self._loader.matrices)
        count = len(self._columns)
        if self._ahead is None:
            stored = [*map(self._from_stage, self._codes.qparams, self._loader.boxes)]
        else:
            stored = [each.value for each in self._ahead]
            for each, later in zip(self._ahead, self._from_global(step + 1), strict=True):
                each.value = later
        if self._codes.is_interleaved:
            slabs = range(0, self._columns.stop, SLAB)
            self._words = {(top, start): self._slab(top, start) for start in slabs for top in self._downs[::2]}
        blocks = self._decoder.prepare(*named_qparams(self._codes, stored), len(self._downs) * count)
        self._qparams: dict[int, Sequence[Qparams]] = {down: blocks[i * count :] for i, down in enumerate(self._downs)}

    def _place(self, row: Value, byte: Value | int, down: int) -> Pointer:
        """TMA's swizzle permutes a line's 16-byte pieces anew every 128 bytes."""
        line = self._loader.tile.line
        turn = row * line // 128 % (line // VECTOR_BYTES)
        return self._stage + (row * line + (turn * VECTOR_BYTES ^ byte)) + down * line

    def _slab(self, top: int, start: int) -> Value:
        """One ldmatrix gives each lane its word of two chunks of two rows."""
        lane = self._k.lane
        row = self._place(self._first + lane % 16, lane // 16 * VECTOR_BYTES ^ start // 2, top)
        return self._k.machine.load_blocks(row.cast(u16), 4, False).bitcast(u32)

    def _pair(self, down: int, start: int) -> Value:
        """This lane's two values among the eight from `start` on."""
        k, qparams = self._k, self._qparams[down][start // self._columns.step]
        if self._codes.is_interleaved:
            word = self._words[down - down % 16, start - start % SLAB][start % SLAB // CHUNK * 2 + down % 16 // 8]
            return self._decoder.nibbles(word, start % CHUNK // 2, qparams)
        byte = start // self._codes.block[1]
        piece = self._place(self._first + k.lane // 4, byte & -VECTOR_BYTES, down) + byte % VECTOR_BYTES
        if self._codes.dtype.is_packed:
            return self._decoder.byte((piece + k.lane % 4).load().to(u32), qparams)
        return self._decoder.bytes((piece + k.lane % 4 * 2).cast(u16).load().to(u32), 0, qparams)

    def fragment(self, top: int, start: int) -> Value:
        """Pinned, so that it is ready ahead of wgmma's fence."""
        pairs = [self._pair(top + down, start + more).bitcast(u32) for more in (0, 8) for down in (0, 8)]
        return self._k.machine.pin(self._k.vector(pairs))


@dataclass(frozen=True)
class DecodingMainloop(Mainloop):
    """A batch's fragments stay in their registers while it is in flight, so a step has two or more in turn."""

    def _cost(self, left: TmaLoader, right: TmaLoader, step: cost.Step, *, is_lone: bool) -> cost.Step:
        assert isinstance(left, CodesLoader)
        step = super()._cost(left, right, step, is_lone=is_lone)
        decoding = left.outer * self.policy.depth / WARP * instructions_each(left.codes, self.policy.types[0])
        read = step.shared_lines - left.outer * self.policy.slabs + left.bytes / cost.LINE_BYTES
        return step._replace(shared_lines=read, decoding=decoding, lone_decoding=decoding * is_lone)

    def run(self, pipeline: Pipeline, tile: Tile, row: Value | int, issued: Issued = lambda: None) -> Blocks:
        k, loader, depth = pipeline.k, pipeline.loaders[0], self.policy.depth
        assert isinstance(loader, CodesLoader)
        sums, rights = Accumulator(k, self.policy.types, len(self._tops), self.columns), pipeline.describing(1)
        batch = min(_K * (4 if loader.outer < 256 else 2), depth // 2)  # the tallest tiles have few registers to spare
        with k.when(tile.steps > 0):
            reader, previous = _WarpReader(loader, tile, row + k.wave % WARPS * 16, self._tops), k.variable(k.index(0))
            for step in k.range(tile.first, tile.first + tile.steps):
                stage = pipeline.await_stage()
                reader.begin(pipeline.tile(0, stage), step)
                slabs = rights(stage)
                for first in range(0, depth, batch):
                    starts = range(first, first + batch, _K)
                    sums.multiply_held(
                        [[reader.fragment(top, at) for top in self._tops] for at in starts],
                        [slabs[at // SLAB].at(0, at % SLAB) for at in starts],
                        add=k.constant(1, boolean) if first else step > tile.first,
                    )
                    sums.await_batches(in_flight=1)
                    if first == 0:
                        pipeline.release(previous.value, where=step > tile.first)
                previous.value = stage
            issued()
            sums.settle()
            pipeline.release(previous.value)
        return sums.fragments()
