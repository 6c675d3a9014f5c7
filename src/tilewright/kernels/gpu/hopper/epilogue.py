"""The persistent family's epilogue. Each warp sends off its own 16 rows, and waits for no other."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from tilewright.arrays.dtypes import DType, f32, i64
from tilewright.builder import Pointer, Value, complex_numbers
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.builder.hopper import WARP, WARPGROUP, WARPS, WGMMA_M, MappedTensor, hopper_of
from tilewright.integers import ceil_div
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.hopper.maps import box_corner, can_map, ragged, tensor_map
from tilewright.kernels.gpu.inputs import prefetch_inputs
from tilewright.kernels.gpu.tile import Corner, Tile
from tilewright.kernels.operands import Operands
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Matrix
from tilewright.problem import Form, Gemm, M, N
from tilewright.targets.launch import Argument

ROWS, LINE_BYTES = 16, 128
_WARP_BYTES = 2 * ROWS * LINE_BYTES  # two buffers: TMA reads one while the warp fills the other
_EPILOGUE_REGISTERS = 96

Sums = tuple[list[Value], Value, Value]


def _is_buffered(out: DType) -> bool:
    return out.size in (2, 4)


def _line(out: DType) -> int:
    """The columns of sums that are finished at a time."""
    return LINE_BYTES // out.size if _is_buffered(out) else 16


def refusal(problem: Gemm, rows: int, columns: int, registers: int) -> str | None:
    """Why a warpgroup cannot store a tile of this size, with so many registers for each thread."""
    held = rows * columns * problem.form.accumulator.part.size // 4 // WARPGROUP
    if problem.form.has_epilogue and held > registers - _EPILOGUE_REGISTERS:
        return "its sums leave no registers for an epilogue"
    return None


def grain(problem: Gemm) -> tuple[int, int]:
    """How finely the last tile may be moved back. In place, no piece may be partly another tile's."""
    return (ROWS, _line(problem.out.dtype)) if problem.may_update_in_place else (8, 8)


def is_mapped(out: Matrix) -> bool:
    """Lines must also end on 16 bytes, so that no piece which TMA stores reaches into the padding."""
    return _is_buffered(out.dtype) and can_map(out) and out.by_lines.shape[-1] * out.dtype.size % 16 == 0


def effort(problem: Gemm, rows: int, columns: int) -> float:
    """The lines of a tile's results, weighted by how hard they are to store."""
    out = problem.out
    lines = min(rows, problem.m) * ceil_div(min(columns, problem.n) * max(out.dtype.size, 2), LINE_BYTES)
    if out.dtype.size >= 8:  # a few lanes' results fill a sector of L2, whichever way they lie
        return lines * problem.epilogue_weight
    is_cut = out.row_major and columns < problem.n and columns % _line(out.dtype) != 0
    way = cost.BY_LANES if not is_mapped(out) else 1 + cost.STRADDLED * max(out.straddling, is_cut)
    return lines * (way + cost.TRANSPOSED * (not out.row_major) + problem.epilogue_weight - 1)


def store_arguments(problem: Gemm, width: int) -> dict[str, Argument]:
    """A second map serves the last columns of a tile, if they fill no whole line."""
    out, line = problem.out, _line(problem.out.dtype)
    cut = problem.groups.axis_in((M, N)) if problem.groups else None
    maps = [
        tensor_map(out, columns, ROWS, pitch=line) if out.row_major else tensor_map(out, ROWS, columns)
        for columns in (line, width % line)
        if columns and is_mapped(out) and cut != out.row_major  # a group that starts inside a line goes by lanes
    ]
    first, rest, *_ = *(each if cut is None else ragged(each) for each in maps), b"", b""
    return {"out.maps": len(maps), "out.map0": first, "out.map1": rest}


def buffer_bytes(consumers: int) -> int:
    """Through which results leave. They are the end of the pipeline's room."""
    return consumers * WARPS * _WARP_BYTES


@contextmanager
def warp_epilogue(form: Form, end: Pointer, warp: Value, consumers: int, shape: Place) -> Iterator["WarpEpilogue"]:
    """For warpgroups that each hold sums of this shape. Their buffers come to this `end`."""
    buffers = end + (warp * _WARP_BYTES - buffer_bytes(consumers))
    yield (_BufferedEpilogue if _is_buffered(form.out.dtype) else _DirectEpilogue)(form, warp, shape, buffers)
    hopper_of(warp.k).await_stores(warp.k, in_flight=0)  # shared memory must outlive the stores that read it


class WarpEpilogue(ABC):
    """A tile is its warpgroup's part of one. Inside, rows and columns count real sums."""

    def __init__(self, form: Form, warp: Value, shape: Place, buffers: Pointer) -> None:
        self._k, self._line, self._lane = warp.k, _line(form.out.dtype), warp.k.lane
        self._warp, self._shape, self._parts = warp, shape, 2 if form.accumulator.is_complex else 1

    def _corner(self, tile: Tile) -> Corner:
        return tile.corner[0] * self._parts + self._warp % WARPS * ROWS, tile.corner[1] * self._parts

    def prefetch(self, tile: Tile) -> None:
        rows, columns = (side // self._parts for side in self._shape)
        shape = rows, columns // tile.operands.form.products
        prefetch_inputs(tile.operands, tile.corner, shape, self._k.thread % WARPGROUP, WARPGROUP)

    def store(self, tile: Tile, blocks: Sequence[Sequence[Value]]) -> None:
        with self._k.when(tile.has_results):
            self._store(tile, blocks)

    def _store(self, tile: Tile, blocks: Sequence[Sequence[Value]]) -> None:
        k, form, parts, corner = self._k, tile.operands.form, self._parts, self._corner(tile)
        if form.products > 1:  # a fragment's sums are followed by the second product's
            blocks = [[k.vector(pair) for pair in zip(x, x[len(x) // 2 :], strict=False)] for x in blocks]
        self._lane = k.machine.pin(k.lane)  # or all that follows from it would hold registers during the sums
        operands = tile.operands.ending_at(tile.corner[1] + tile.shape[1])  # the rest of the line is a neighbour's
        above, before = tile.owned[0] * parts - corner[0], tile.owned[1] * parts - corner[1]
        rows, columns = operands.m * parts - corner[0], operands.n * parts - corner[1]
        rolled = (form.has_epilogue or form.operand is f32) and form.products == 1
        for fragments, down, across in self._lines(blocks, rolled=rolled):
            is_new = (above < down + ROWS) & (before < across + self._line)
            with k.when(is_new & (rows > down) & (columns > across)):
                left = k.index(tile.shape[1] * parts - across)
                self._finish(operands, fragments, corner[0] + down, corner[1] + across, left)

    @abstractmethod
    def _finish(self, operands: Operands, fragments: Sequence[Value], row: Value, column: Value, left: Value) -> None:
        """So many columns are `left` of the tile."""

    def _pairs(self, fragments: Sequence[Value], row: Value, column: Value) -> Iterator[Sums]:
        """This lane's sums, two neighbours of each product at a time, and their row and column."""
        my_row, my_column = row + self._lane // 4, column + self._lane % 4 * 2
        for index, fragment in enumerate(fragments):
            for half in (0, 2):
                pairs = [fragment[first : first + 2] for first in range(half, fragment.width, 4)]
                yield pairs, my_row + 4 * half, my_column + 8 * index

    def _lines(
        self, blocks: Sequence[Sequence[Value]], *, rolled: bool
    ) -> Iterator[tuple[Sequence[Value], Value | int, Value | int]]:
        """The fragments of each buffer's worth, and where they start.

        `rolled` makes this a loop in the kernel, which saves compiling an epilogue many times over. It costs a move
        for each sum, which is nothing beside an epilogue or the long steps of f32.
        """
        k, starts = self._k, range(0, 8 * len(blocks[0]), self._line)
        lines = [
            (fragments[start // 8 : (start + self._line) // 8], index * WGMMA_M, start)
            for index, fragments in enumerate(blocks)
            for start in starts
        ]
        if not rolled or len(lines) == 2:  # of which ptxas would take the second move for a write to sums in flight
            yield from lines
            return
        held = [k.variable(fragment) for fragment in lines[0][0]]
        for turn in k.range(0, len(lines)):
            block, place = divmod(turn, len(starts))
            yield [each.value for each in held], block * WGMMA_M, place * self._line
            for number, (fragments, _, _) in enumerate(lines[1:]):
                with k.when(turn == number):
                    for each, fragment in zip(held, fragments, strict=False):
                        each.value = fragment


class _DirectEpilogue(WarpEpilogue):
    """Each lane stores its own results."""

    def _finish(self, operands: Operands, fragments: Sequence[Value], row: Value, column: Value, left: Value) -> None:
        if operands.form.accumulator.is_complex:
            runs = self._complex_sums(operands.form, fragments, row, column)
        else:
            runs = self._pairs(fragments, row, column)
        for results, down, across in [(operands.epilogue(*run), *run[1:]) for run in runs]:
            with self._k.when(down < operands.m):
                operands.write(down, across, results)

    def _complex_sums(self, form: Form, fragments: Sequence[Value], row: Value, column: Value) -> Iterator[Sums]:
        """Even rows hold b times the real part of a, and odd ones b times the imaginary: lanes trade them."""
        k, is_odd = self._k, self._lane & 4 != 0
        my_row, my_column = row // 2 + self._lane // 8 + (self._lane & 4), column // 2 + self._lane % 4
        for index, fragment in enumerate(fragments):
            upper, lower = fragment[:2], fragment[2:]
            theirs = k.machine.exchange(k.select(is_odd, upper, lower), 4)
            by_real, by_imaginary = (
                each.bitcast(form.b.dtype).to(form.accumulator).parts
                for each in (k.select(is_odd, theirs, upper), k.select(is_odd, lower, theirs))
            )
            by_imaginary = -by_imaginary if form.a.dtype.conjugated else by_imaginary
            total = complex_numbers.join(by_real[0] - by_imaginary[1], by_real[1] + by_imaginary[0])
            yield [total], my_row, my_column + 4 * index


class _BufferedEpilogue(WarpEpilogue):
    """Results pass through shared memory, 16 rows of 128 bytes at a time, which lie there as in `out`."""

    def __init__(self, form: Form, warp: Value, shape: Place, buffers: Pointer) -> None:
        super().__init__(form, warp, shape, buffers)
        k, out = warp.k, form.out
        # With the most sums, rows that TMA cannot store go singly, which compiles sooner.
        self._rows_at_once = 4 if shape[0] * shape[1] <= 128 * WARPGROUP else 1
        self._buffers, self._row_major, self._piece = buffers.cast(out.dtype), out.row_major, 16 // out.dtype.size
        self._maps, self._mapped = [MappedTensor.argument(k, f"out.map{i}") for i in (0, 1)], k.argument("out.maps") > 0
        for number, each in enumerate(self._maps):
            with k.when((k.thread == 0) & (k.argument("out.maps") > number)):
                each.prefetch_map()
        self._turn = k.variable(k.index(0))

    def _finish(self, operands: Operands, fragments: Sequence[Value], row: Value, column: Value, left: Value) -> None:
        pairs, staged = [*self._pairs(fragments, row, column)], self._staged_input(operands)
        if staged is None:
            results = [operands.epilogue(*pair) for pair in pairs]
            buffer = self._next_buffer()
        else:
            buffer = self._next_buffer()
            terms = self._read_through(buffer, operands.matrix_inputs[staged], operands, (row, column))
            results = [operands.epilogue(*pair, loaded={staged: x}) for pair, x in zip(pairs, terms, strict=False)]
        self._fill(buffer, results)
        self._send(operands, buffer, row, column, left)

    def _staged_input(self, operands: Operands) -> str | None:
        """One that lies as `out` does. Read in the order of the sums, it would keep L1 busy for eight times as long."""
        size, inputs = self._buffers.dtype.size, operands.matrix_inputs.items()
        alike = (name for name, x in inputs if x.access.column_stride == 1 and x.access.dtype.size == size)
        return next(alike, None) if self._row_major else None

    def _read_through(self, buffer: Pointer, tensor: Tensor, operands: Operands, corner: Corner) -> list[Value]:
        """This lane's pairs of a buffer's worth of an input. Those past an edge are anything."""
        k, buffer, start = self._k, buffer.cast(tensor.access.dtype), tensor.starting_at(*corner)
        last_row, columns = operands.m - corner[0] - 1, operands.n - corner[1]

        def by_pieces() -> None:
            top, across = divmod(self._lane * self._piece, self._line)
            rows = [top + more for more in range(0, ROWS, WARP * self._piece // self._line)]
            pieces = [k.machine.load_vector(start.at(k.minimum(x, last_row), across), across < columns) for x in rows]
            for down, piece in zip(rows, pieces, strict=True):
                self._swizzled(buffer, down, across).store(piece, align=VECTOR_BYTES)

        def by_elements() -> None:
            for top in map(k.machine.pin, k.range(0, ROWS, ROWS // 2)):
                places = [(top + i, self._lane + j) for i in range(ROWS // 2) for j in range(0, self._line, WARP)]
                values = [start.at(k.minimum(i, last_row), k.minimum(j, columns - 1)).load() for i, j in places]
                for place, value in zip(places, values, strict=True):
                    self._swizzled(buffer, *place).store(value)

        lengths = columns.to(i64) | tensor.row_stride
        k.branch((start.origin.address() | lengths * buffer.dtype.size) % VECTOR_BYTES == 0, by_pieces, by_elements)
        hopper_of(k).sync_warp(k)
        places = (self._place_of_pair(index) for index in range(ROWS * self._line // (2 * WARP)))
        pairs = [self._swizzled(buffer, *place).load(2, align=2 * buffer.dtype.size) for place in places]
        hopper_of(k).sync_warp(k)
        return pairs

    def _place_of_pair(self, index: int) -> Corner:
        return self._lane // 4 + index % 2 * 8, self._lane % 4 * 2 + index // 2 * 8

    def _swizzled(self, buffer: Pointer, row: Value, column: Value) -> Pointer:
        """TMA's swizzle: every 128 bytes, the 16-byte pieces of a line are permuted anew."""
        if self._row_major:
            return buffer + (row * self._line + (column ^ (row % 8 * self._piece)))
        turn = column * ROWS // self._line % (ROWS // self._piece)
        return buffer + (column * ROWS + (row ^ (turn * self._piece)))

    def _next_buffer(self) -> Pointer:
        k, buffer = self._k, self._buffers + self._turn.value * (ROWS * self._line)
        self._turn.value ^= 1
        hopper_of(k).await_stores(k, in_flight=1)
        hopper_of(k).sync_warp(k)
        return buffer

    def _fill(self, buffer: Pointer, pairs: Sequence[Value]) -> None:
        k, hopper = self._k, hopper_of(self._k)
        if buffer.dtype.bits == 16:
            row, column = self._lane & 8, self._lane // 16 * 8  # of the block that this lane points into
            row, column = (row + self._lane % 8, column) if self._row_major else (row, column + self._lane % 8)
            for first in range(0, len(pairs), 4):
                place = self._swizzled(buffer, row, column + first * 4)
                hopper.store_blocks(place, pairs[first : first + 4], transpose=not self._row_major)
        else:
            for index, pair in enumerate(pairs):
                row, column = self._place_of_pair(index)
                for step, run in enumerate([pair] if self._row_major else pair):
                    self._swizzled(buffer, row, column + step).store(run, align=4 * run.width)
        hopper.fence_async_proxy(k)
        hopper.sync_warp(k)

    def _send(self, operands: Operands, buffer: Pointer, row: Value, column: Value, left: Value) -> None:
        k, out, columns = self._k, operands.out.starting_at(row, column), operands.n - column

        def by_copy_engine() -> None:
            place, line = (column, row) if self._row_major else (row, column)
            corner = box_corner(operands.out, operands.batch, place, line, is_ragged=True)
            with k.when(self._lane == 0):
                k.branch(left >= self._line, *(partial(each.store, buffer, corner) for each in self._maps))

        def by_lanes(places: Sequence[Corner]) -> None:
            values = [self._swizzled(buffer, *place).load() for place in places]
            for (down, across), value in zip(places, values, strict=True):
                inside = (row + down < operands.m) & (across < columns)
                inside = operands.may_write(inside, row + down, column + across)
                k.machine.store_where(inside, out.at(down, across), value)

        def starts(count: Value, step: int) -> Iterator[Value]:
            """Pinned, or LLVM would spend a quarter of the compile on the addresses of these loops."""
            return map(k.machine.pin, k.range(0, count, step))

        def row_by_row() -> None:
            runs = list(product(range(self._rows_at_once), range(0, self._line, WARP)))
            for first in starts(k.minimum(operands.m - row, ROWS), self._rows_at_once):
                by_lanes([(first + down, self._lane + more) for down, more in runs])

        def column_by_column() -> None:
            for first in starts(k.minimum(columns, self._line), 8):
                by_lanes([(self._lane % ROWS, first + more + self._lane // ROWS) for more in range(0, 8, WARP // ROWS)])

        is_mapped = operands.may_write(self._mapped, row, column, ROWS, self._line)
        k.branch(is_mapped, by_copy_engine, row_by_row if self._row_major else column_by_column)
        if (
            is_mapped is not self._mapped
        ):  # `_next_buffer` counts on one store in flight for each buffer, and here was none
            with k.when(~is_mapped):
                hopper_of(k).await_stores(k, in_flight=0)
