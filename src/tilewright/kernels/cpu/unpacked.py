"""The unpacked family, for small and shallow products: a is read where it lies, and b is too if that is quicker.

Its sizes are a launch's, and its edges are masks. Register tiles come in a few heights and widths, so little is wasted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.arrays.dtypes import boolean, i32
from tilewright.builder import Builder, Pointer, Value
from tilewright.graph.expression import Also
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.family import BYTES_A_CYCLE, CLOCK
from tilewright.kernels.cpu.microkernel import RegisterTile
from tilewright.kernels.cpu.packed import KC_BYTES
from tilewright.kernels.cpu.packing import ColumnPacker
from tilewright.kernels.cpu.runs import CACHE_LINE, prefetch_run
from tilewright.kernels.cpu.scheduler import dense_tile
from tilewright.kernels.instance import Instance
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.kernels.tensor import Tensor
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.host.machine import rereading_arguments
from tilewright.targets.host.pool import threads_for
from tilewright.targets.launch import KernelSpec, Launch, Schedule

_MAX_MC, _MAX_NC = 192, 512
_FAR_BYTES, _MISS_CYCLES = 128 << 10, 4  # walking across the rows of a larger factor waits for every cache line
_WORKGROUP_CYCLES = 500  # to claim one from the other threads, and to find its matrices
_TALLEST = 8  # each row of a takes a general register
_COPYING_ROWS, _NEAR_BYTES = 24, 24 << 10  # so many rows of a pay for a copy of a strip that is spread more widely


def _widest(arithmetic: Arithmetic) -> int:
    return 4 if arithmetic.chip.registers >= 32 else 2


def _heights(arithmetic: Arithmetic, vectors: int) -> list[int]:
    """The tallest register tile of this width, and lower ones for the rows that are left."""
    tallest = max(mr for mr in range(1, _TALLEST + 1) if not arithmetic.register_refusal(mr, vectors))
    return [tallest, *(mr for mr in (4, 2, 1) if mr < tallest)][:3]


def unpacked_gemm(k: Builder, form: Form, chip: Cpu) -> None:
    operands, mc, nc = Operands(k, form), k.argument("mc"), k.argument("nc")
    number, down, across = dense_tile(operands, k.group, mc, nc)
    rows, columns = (
        (down * mc, k.minimum((down + 1) * mc, operands.m)),
        (across * nc, k.minimum((across + 1) * nc, operands.n)),
    )
    _multiply(form, chip, number, rows, columns, is_far=True)


def single_gemm(k: Builder, form: Form, chip: Cpu) -> None:
    """One product in one workgroup, for callers in C: finding a tile would take as long as all the work of a 4x4."""
    zero = k.index(0)
    _multiply(form, chip, zero, (zero, k.argument("m")), (zero, k.argument("n")), is_far=False)


def _multiply(
    form: Form, chip: Cpu, number: Value, rows: tuple[Value, Value], across: tuple[Value, Value], *, is_far: bool
) -> None:
    """A strip of b stays in the first-level cache while the rows of a pass over it."""
    k, (top, bottom), (left, right) = number.k, rows, across
    arithmetic, operands = Arithmetic.widening(form, chip), Operands(k, form).product(number)
    lanes, widest = arithmetic.lanes, _widest(arithmetic)
    loader = _StripLoader(k, arithmetic, widest * lanes)
    sums = k.shared("sums", arithmetic.sums, _TALLEST * widest * lanes, align=CACHE_LINE)
    for column in k.range(left, right, widest * lanes):
        columns, first, last = k.minimum(right - column, widest * lanes), top, bottom
        if operands.diagonals:
            first, last = (top + x for x in operands.diagonals.transposed.clip(column, columns, top, bottom - top))
        b, pitch = loader.load(operands.b.starting_at(0, column), columns, operands.k, last - first)
        strip = _Strip(form, number, arithmetic, b, pitch, sums, column, columns, is_far)
        sweeps = [partial(strip.sweep, first, last, vectors) for vectors in range(1, widest + 1)]
        _first_that([columns <= vectors * lanes for vectors in range(1, widest)], sweeps)


def _first_that(conditions: Sequence[Value], arms: Sequence[Callable[[], None]]) -> None:
    """Run the arm of the first condition that holds, or else the last."""
    if not conditions:
        return arms[0]()
    return conditions[0].k.branch(conditions[0], arms[0], partial(_first_that, conditions[1:], arms[1:]))


def _mask(count: Value, lanes: int) -> Value:
    return count.k.constant(range(lanes), i32) < count.to(i32)


class _StripLoader:
    def __init__(self, k: Builder, arithmetic: Arithmetic, nr: int) -> None:
        self._k, self._arithmetic, self._nr = k, arithmetic, nr
        self._packer = ColumnPacker(k, "b strip", arithmetic.right, nr, 0, KC_BYTES // arithmetic.sums.size)

    def load(self, b: Tensor, columns: Value, depth: Value, rows: Value) -> tuple[Pointer, Value]:
        """Where the strip's rows are, and how far apart."""
        k, sums, lanes, copy = self._k, self._arithmetic.sums, self._arithmetic.lanes, self._packer.panel(0)

        def by_rows() -> None:
            for start in k.range(0, columns, lanes):
                for step in k.range(0, depth):
                    (copy + step * self._nr + start).store(b.read(step, start, lanes, sums, columns - start))

        if b.access.column_stride != 1:
            self._packer.pack_by_transposing(b.transposed, columns, depth, grain=lanes)
        elif b.access.dtype is not sums or not _has_masks(self._arithmetic):
            by_rows()
        else:
            address, pitch = k.variable(b.origin.address()), k.variable(k.index(b.row_stride))
            with k.when((rows >= _COPYING_ROWS) & (abs(pitch.value) * depth > _NEAR_BYTES // sums.size)):
                by_rows()
                address.value, pitch.value = copy.address(), self._nr
            return k.pointer_at(address.value, "b", sums), pitch.value
        return copy, k.index(self._nr)


def _has_masks(arithmetic: Arithmetic) -> bool:
    return arithmetic.sums.part.size in arithmetic.chip.masked_sizes


@dataclass(frozen=True, eq=False)
class _Strip:
    """Some columns of b, and of the result."""

    form: Form
    number: Value  # of its product
    arithmetic: Arithmetic
    b: Pointer
    pitch: Value
    sums: Pointer  # through which they pass, so that all heights share one epilogue
    column: Value
    columns: Value
    is_far: bool  # whether the results may lie beyond the caches

    @property
    def operands(self) -> Operands:
        with rereading_arguments(k := self.number.k):
            return Operands(k, self.form).product(self.number)

    def sweep(self, first: Value, last: Value, vectors: int) -> None:
        k, heights = first.k, _heights(self.arithmetic, vectors)
        mask, row = (
            _mask(self.columns - (vectors - 1) * self.arithmetic.lanes, self.arithmetic.lanes),
            k.variable(first),
        )
        with k.loop_while(lambda: row.value < last):
            rows = k.minimum(last - row.value, heights[0])
            if self.is_far:
                out, width = self.operands.out, vectors * self.arithmetic.lanes
                for down in k.range(0, rows):  # a run that is not aligned reaches into one more line
                    prefetch_run(out.at(row.value + down, self.column), width + 1, level=2)
            arms = [partial(self._multiply, row.value, rows, mr, vectors, mask) for mr in heights]
            _first_that([rows > mr for mr in heights[1:]], arms)
            operands = self.operands
            store = partial(self._store, operands, row.value, rows, vectors, mask)
            if wanted := operands.diagonals:
                cross = partial(self._store_across_diagonal, operands, row.value, rows, vectors)
                k.branch(wanted.cover(row.value, self.column, rows, self.columns), store, cross)
            else:
                store()
            row.value += rows

    def _multiply(self, row: Value, rows: Value, mr: int, vectors: int, mask: Value) -> None:
        """Rows past the last repeat it."""
        k, operands, lanes = row.k, self.operands, self.arithmetic.lanes
        a = operands.a
        tile = RegisterTile(k, self.arithmetic, mr, vectors, conjugates_left=a.access.dtype.conjugated)
        lines = [a.starting_at(row + k.minimum(more, rows - 1), 0) for more in range(mr)]
        masks = [*[None] * (vectors - 1), mask if _has_masks(self.arithmetic) else None]
        for step in k.range(0, operands.k):
            start = self.b + step * self.pitch
            rights = [(start + index * lanes).load(lanes, where=each) for index, each in enumerate(masks)]
            tile.multiply_add([line.at(0, step) for line in lines], rights)
        for index, total in enumerate(total for totals in tile.totals() for total in totals):
            (self.sums + index * lanes).store(total)

    def _store(self, operands: Operands, row: Value, rows: Value, vectors: int, mask: Value) -> None:
        """In runs as long as can be, since the epilogue branches for each. LLVM masks only powers of two well."""
        k, lanes, last = row.k, self.arithmetic.lanes, vectors & -vectors
        masks, head = k.vector([*[k.constant(True, boolean, lanes)] * (last - 1), mask]), (vectors - last) * lanes
        for down in k.range(0, rows):
            sums = self.sums + down * vectors * lanes
            if head:
                _finish(operands, sums.load(head), row + down, self.column, None)
            _finish(operands, (sums + head).load(masks.width), row + down, self.column + head, masks)

    def _store_across_diagonal(self, operands: Operands, row: Value, rows: Value, vectors: int) -> None:
        k, wanted, lanes = row.k, operands.diagonals, self.arithmetic.lanes
        assert wanted is not None
        for down in k.range(0, rows):
            start, stop = wanted.clip(row + down, 1, self.column, self.columns)
            for first in k.range(start // lanes * lanes, stop, lanes):
                mask = _mask(stop - first, lanes) & ~_mask(start - first, lanes)
                sums = (self.sums + down * vectors * lanes + first).load(lanes)
                _finish(operands, sums, row + down, self.column + first, mask)


def _finish(operands: Operands, sums: Value, row: Value, column: Value, mask: Value | None) -> None:
    operands.out.at(row, column).store(operands.epilogue(sums, row, column, inside=True, mask=mask), where=mask)


@dataclass(frozen=True)
class Unpacked(Instance[Cpu]):
    can_split = False
    takes_domains = True

    @property
    def name(self) -> str:
        return "unpacked"

    def refusal(self, problem: Gemm, chip: Cpu) -> str | None:
        form, sums = problem.form, problem.form.accumulator
        if problem.groups or form.products > 1 or problem.is_encoded:
            return "it takes no groups, no scales along K, and not two products at once"
        if sums.is_integer or any(each.dtype.plain is not sums for each in (form.a, form.b, form.out)):
            return "it takes factors and results of one type, of 32 bits or more"
        if Arithmetic.fastest(form, chip).dot:
            return "this math mode has a faster instruction"
        is_gathered = form.out.column_stride != 1 or any(each.column_stride is None for _, each in form.inputs)
        if is_gathered or any(isinstance(node, Also) for node in form.epilogue.walk()):
            return "it needs one result, and the epilogue's inputs, with contiguous rows"
        return None if problem.k * sums.size <= KC_BYTES else f"it takes K up to {KC_BYTES // sums.size}"

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        """It sums as the packed family does one block of K."""
        return True

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        arithmetic, (m, n, depth) = Arithmetic.widening(problem.form, chip), (problem.m, problem.n, problem.k)
        widest, vectors = _widest(arithmetic), ceil_div(n, arithmetic.lanes)
        of_a, of_b = (_MISS_CYCLES * (side * depth * arithmetic.sums.size > _FAR_BYTES) for side in (m, n))
        waiting = of_a * (problem.form.a.column_stride != 1)

        def strip(count: int) -> float:
            mr = _heights(arithmetic, count)[0]
            steps = round_up(m, 2) / mr * (arithmetic.step_cycles(mr, count) + 0.5 + waiting) * depth
            return max(steps, 4 * depth) + m * (3 * count * problem.epilogue_weight + 4) + 40

        cycles = vectors // widest * strip(widest) + (strip(vectors % widest) if vectors % widest else 0)
        cycles *= min(0.5 + widest * arithmetic.lanes / n, 1) if problem.triangle else 1
        copying = 6 if problem.form.b.column_stride != 1 else 2 * (m >= _COPYING_ROWS or not _has_masks(arithmetic))
        cycles += (copying + of_b) * vectors * depth * ceil_div(m, _MAX_MC)
        # It fetches nothing ahead, and its strips cut across the rows of b and of the result.
        size = problem.bytes_moved / problem.batch
        cycles += 2 * max(size - chip.cache_bytes, 0) / BYTES_A_CYCLE
        following = _WORKGROUP_CYCLES + min(size, chip.cache_bytes) / BYTES_A_CYCLE  # only the first is likely cached
        return (problem.batch * cycles + (problem.batch - 1) * following) / CLOCK

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        seconds, arithmetic = self.seconds(problem, chip, splits), Arithmetic.widening(problem.form, chip)
        mr, nr = _heights(arithmetic, _widest(arithmetic))[0], _widest(arithmetic) * arithmetic.lanes
        mc, threads = round_up(ceil_div(problem.m, ceil_div(problem.m, _MAX_MC)), mr), threads_for(seconds)
        nc = _MAX_NC if threads == 1 else min(round_up(ceil_div(problem.n, 2 * threads), nr), _MAX_NC)
        tiles = problem.batch * ceil_div(problem.m, mc) * ceil_div(problem.n, nc)
        arguments = {**gemm_arguments(problem), "mc": mc, "nc": nc, "mr": mr, "nr": nr}
        kernel = KernelSpec(unpacked_gemm, (problem.form.unaligned, chip))
        return Schedule((Launch(kernel, tiles, arguments, seconds=seconds),))


INSTANCES = (Unpacked(),)
