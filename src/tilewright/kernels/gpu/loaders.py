"""How work-items bring an operand's tiles into shared memory, whatever its layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilewright.arrays.dtypes import DType
from tilewright.builder import LaneLayout, MatrixInstruction, Value
from tilewright.builder.fragments import VECTOR_BYTES, across, down
from tilewright.builder.shared_matrix import SharedMatrix, SwizzledMatrix, best_pitch
from tilewright.integers import ceil_div
from tilewright.kernels.gpu.chunks import ChunkReader, chunk_length, comes_in_chunks
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access
from tilewright.problem import Form


@dataclass(frozen=True)
class OperandTile:
    """One step's `outer` x `depth` part of a, or of b transposed. It keeps its type, and the way its lines run."""

    access: Access
    layout: LaneLayout  # of the fragments that are read from it
    outer: int
    depth: int
    block_loads: bool  # whether the chip has them
    codes: Access | None = None  # what lies in memory, if it is decoded on the way
    is_turned: bool = False  # whether its lines run the other way in memory
    is_shifted: bool = False  # whether its lines start anywhere, and come in aligned pieces all the same

    @property
    def dtype(self) -> DType:
        return self.access.dtype

    @property
    def lines(self) -> int:
        return self._shape[not self.access.row_major]

    @property
    def length(self) -> int:
        return self._shape[self.access.row_major]

    @property
    def _shape(self) -> tuple[int, int]:
        return self.outer // self.access.block[0], self.depth // self.access.block[1]

    @property
    def is_swizzled(self) -> bool:
        """Block loads take 16-byte pieces of eight lines, which is what a swizzle spreads over the banks.

        So do the lanes of CDNA, where each reads a piece and a wave four pieces of 16 lines. No padding suits those.
        """
        size, is_block_wide = self.dtype.size, self.layout.shape[1] * self.dtype.size == 2 * VECTOR_BYTES
        by_blocks = self.block_loads and is_block_wide and (size == 2 or (size == 1 and self.access.row_major))
        piece, lanes = VECTOR_BYTES // size, self.layout.in_blocks(*self.access.block).lane_steps
        by_pieces = self.access.row_major and lanes == down(1, 2, 4, 8) + across(piece, 2 * piece)
        return (by_blocks or by_pieces) and self.length * size >= 4 * VECTOR_BYTES

    @property
    def pitch(self) -> int:
        if self.is_swizzled:
            return self.length
        layout = self.layout.in_blocks(*self.access.block)
        return best_pitch(layout if self.access.row_major else layout.transposed, self.dtype, self.length)

    @property
    def elements(self) -> int:
        return self.lines * self.pitch

    @property
    def vector(self) -> int:
        if self.codes:
            return chunk_length(self.chunks) if self.chunks else min(4, self.length)
        return VECTOR_BYTES // self.dtype.size if self.is_shifted else min(self.access.vector, self.length)

    @property
    def chunks(self) -> Access | None:
        """The lines of its codes as rows, if they can be decoded a chunk at a time."""
        lines = self.codes and (self.codes if self.codes.row_major else self.codes.transposed)
        fits = lines and self.dtype.bits == 16 and comes_in_chunks(lines) and self.length % chunk_length(lines) == 0
        return lines if fits else None

    def copies_each(self, threads: int) -> int:
        return ceil_div(self.lines * self.length, self.vector * threads)

    def goes_direct(self, has_async_copy: bool) -> bool:
        """Whether it can go to shared memory without passing through registers."""
        return has_async_copy and not (self.codes or self.is_shifted) and self.vector * self.dtype.size >= 4


def operand_tiles(
    form: Form, mma: MatrixInstruction, tile: tuple[int, int, int], block_loads: bool
) -> tuple[OperandTile, OperandTile]:
    (m, n, k), decoded = tile, form.decoded
    a, b = (None if codes == values else codes for codes, values in ((form.a, decoded.a), (form.b, decoded.b)))
    return (
        OperandTile(decoded.a, mma.a, m, k, block_loads, a),
        OperandTile(decoded.b.transposed, mma.b.transposed, n, k, block_loads, b and b.transposed),
    )


def sources_of(tile: Tile) -> list[tuple[str, list[Tensor], Value]]:
    """For a and for b, the first arguments of a `Loader`."""
    operands, (row, column) = tile.operands, tile.corner
    of_a, of_b = [operands.a.starting_at(row, 0)], [x.transposed.starting_at(column, 0) for x in operands.bs]
    return [("a tiles", of_a, operands.m - row), ("b tiles", of_b, operands.n - column)]


class Loader:
    """Brings one operand's tiles in. Each source fills its part of them, and has `outer_left` rows that exist."""

    def __init__(self, name: str, sources: Sequence[Tensor], outer_left: Value, tile: OperandTile, stages: int) -> None:
        self._k = k = outer_left.k
        self._sources, self._outer_left, self._whole = sources, outer_left, tile
        self._tile = replace(tile, outer=tile.outer // len(sources))
        self._memory = k.shared(name, tile.dtype, stages * tile.elements, align=128 if tile.is_swizzled else 16)

    def stage(self, index: Value | int) -> SharedMatrix:
        tile = self._whole
        kind = SwizzledMatrix if tile.is_swizzled else SharedMatrix
        return kind(self._memory + index * tile.elements, tile.pitch, tile.access.row_major)


class CopyLoader(Loader):
    @property
    def is_direct(self) -> bool:
        return self._tile.goes_direct(self._k.machine.has_async_copy)

    def fetch(self, stage: Value | int, depth: Value, depth_left: Value) -> list[Callable[[], None]]:
        """Start reading the tile at `depth`, with zeros past the edges. The results finish the job."""
        targets = (self.stage(stage).at(first, 0) for first in range(0, self._whole.outer, self._tile.outer))
        return [self._fetch(*each, depth, depth_left) for each in zip(self._sources, targets, strict=True)]

    def _fetch(self, whole: Tensor, target: SharedMatrix, depth: Value, depth_left: Value) -> Callable[[], None]:
        k, tile, source = self._k, self._tile, whole.starting_at(0, depth).elements
        lines_left, length_left = self._outer_left >> tile.access.block[0] - 1, depth_left >> tile.access.block[1] - 1
        if not tile.access.row_major:
            source, target, lines_left, length_left = (source.transposed, target.transposed, length_left, lines_left)
        extent = lines_left, length_left
        if not (tile.access.indirect and self.is_direct):
            return self._fetch_runs(source, target, extent)
        is_aligned = whole.origin.address() & (tile.vector * tile.dtype.size - 1) == 0
        k.branch(is_aligned, *(partial(each, source, target, extent) for each in (self._fetch_runs, self._copy_singly)))
        return lambda: None

    def _fetch_runs(self, source: Tensor, target: SharedMatrix, extent: tuple[Value, Value]) -> Callable[[], None]:
        k, tile, size = self._k, self._tile, self._tile.vector * self._tile.dtype.size
        # Tiles and workgroups are powers of two, so each round moves every work-item by the same amount.
        line, position = divmod(k.thread * tile.vector, tile.length)
        source, target = source.starting_at(line, position), target.at(line, position)
        has_work = line < tile.lines
        held = []
        for first in range(0, tile.lines * tile.length, k.threads * tile.vector):
            lower, further = divmod(first, tile.length)
            inside = has_work & (extent[0] - line > lower) & (extent[1] - position > further)
            origin, place = source.at(lower, further), target.pointer(lower * target.pitch + further)
            if self.is_direct:
                with k.when(has_work):
                    k.machine.copy_async(place, origin, size, inside)
            else:
                held.append((place, origin.load(tile.vector, align=size, where=inside)))

        def deposit() -> None:
            with k.when(has_work):
                for place, value in held:
                    place.store(value, align=size)

        return deposit

    def _copy_singly(self, source: Tensor, target: SharedMatrix, extent: tuple[Value, Value]) -> None:
        """For a matrix whose address, from a table, is less aligned than was hoped."""
        k, tile = self._k, self._tile
        for first in k.range(k.thread * tile.vector, tile.lines * tile.length, k.threads * tile.vector):
            line, position = divmod(first, tile.length)
            run = source.at(line, position).load(tile.vector, where=(line < extent[0]) & (position < extent[1]))
            target.at(line, position).pointer().store(run, align=tile.vector * tile.dtype.size)


class DecodingLoader(CopyLoader):
    """Codes are decoded in registers on their way to shared memory, so each only once for the whole workgroup."""

    def _fetch(self, whole: Tensor, target: SharedMatrix, depth: Value, depth_left: Value) -> Callable[[], None]:
        k, tile, source, extent = self._k, self._tile, whole.starting_at(0, depth), (self._outer_left, depth_left)
        if not tile.access.row_major:
            source, target, extent = source.transposed, target.transposed, extent[::-1]
        reader, run = tile.chunks and ChunkReader(k, tile.chunks, tile.dtype), VECTOR_BYTES // tile.dtype.size
        held = []
        for first in range(0, tile.lines * tile.length, k.threads * tile.vector):
            line, position = divmod(k.thread * tile.vector + first, tile.length)
            left = k.select((line < tile.lines) & (line < extent[0]), extent[1] - position, 0)
            if reader:
                held.append((line, position, reader.load(source, line, position, left)))
            else:
                held.append((line, position, [source.read(line, position, tile.vector, tile.dtype, left)]))

        def deposit() -> None:
            for line, position, loaded in held:
                values = k.vector(reader.values(loaded) if reader else loaded)
                with k.when(line < tile.lines):
                    for more in range(0, tile.vector, run):
                        part = values[more : more + run]
                        target.at(line, position).pointer(more).store(part, align=part.width * tile.dtype.size)

        return deposit
