"""The family for large batches of tiny matrices, compiled for their exact sizes and strides."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilewright.arrays.dtypes import boolean
from tilewright.builder import Builder, Pointer, Value
from tilewright.integers import ceil_div
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.family import CLOCK
from tilewright.kernels.cpu.runs import prefetch_run
from tilewright.kernels.instance import Instance
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.kernels.small import as_tiny_batch
from tilewright.kernels.tensor import Index, Tensor
from tilewright.matrix import Access, Matrix
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Cpu
from tilewright.targets.host.pool import groups_for
from tilewright.targets.launch import KernelSpec, Launch, Schedule

_UNROLLED_FMAS = 64
_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class CpuTinyConfig:
    sizes: tuple[int, int, int]
    lanes: int
    patch: tuple[int, int]  # rows, and vectors, of sums in registers
    spans: tuple[int, int, int]  # elements in one matrix of a, b and out; 0 where prefetching would not pay


def tiny_gemm(k: Builder, form: Form, config: CpuTinyConfig) -> None:
    """A workgroup takes a run of matrices, and fetches later ones while it multiplies."""
    (m, n, depth), dtype, patch_rows = config.sizes, form.accumulator, config.patch[0]
    operands, share = Operands(k, form), k.argument("share")
    copy = None if form.b.column_stride == 1 or n == 1 else k.shared("b rows", dtype, depth * n)
    for number in k.range(k.group * share, k.minimum((k.group + 1) * share, k.argument("matrices"))):
        one = operands.product(number)
        b = one.b
        if copy is not None:
            b = Tensor(copy, Access(dtype, n, 1, row_major=True), n, 1)
            with k.when((operands.k > 0) & ((number == k.group * share) | (k.argument("b_repeats") == 0))):
                for row in k.range(0, depth):
                    b.at(row, 0).store(one.b.read(row, 0, n, dtype))

        for row in k.range(0, m - m % patch_rows, patch_rows):
            _multiply_band(one, b, row, patch_rows, config)
        if m % patch_rows:
            _multiply_band(one, b, m - m % patch_rows, m % patch_rows, config)


def _multiply_band(operands: Operands, b: Tensor, row: Index, count: int, config: CpuTinyConfig) -> None:
    """So many rows of one product, a patch at a time."""
    k, (m, n, depth), width = operands.m.k, config.sizes, config.patch[1] * config.lanes
    ahead = ceil_div(_AHEAD_BYTES // operands.form.accumulator.size, max(*config.spans, 1))

    def fetch(first: Index, steps: int) -> None:
        """Each step of each band fetches its share of a later product. A burst would stall the core."""
        for tensor, span in zip((operands.a, operands.b, operands.out), config.spans, strict=True):
            share = ceil_div(count * ceil_div(span, m), depth)
            later = tensor.origin + tensor.batch_strides[-1] * ahead + row * ceil_div(span, m)
            prefetch_run(later + first * share, steps * share)

    rows = [k.index(row + more) for more in range(count)]
    for left in range(0, n, width):
        columns = range(left, min(left + width, n), config.lanes)
        _multiply_patch(operands, b, rows, columns, depth, fetch if left == 0 else lambda first, steps: None)


def _multiply_patch(
    operands: Operands,
    b: Tensor,
    rows: list[Value],
    columns: range,
    depth: int,
    meanwhile: Callable[[Index, int], None],
) -> None:
    """`columns` steps by a vector. `meanwhile` is told of each few steps along K, by the first and their number."""
    k, dtype, width = rows[0].k, operands.form.accumulator, min(columns.step, columns.stop)
    # A short last run is summed in a whole vector that ends with it: LLVM pieces odd widths together, and spills.
    starts = [min(column, columns.stop - width) for column in columns]
    sums = [[k.variable(k.constant(0, dtype, width)) for _ in starts] for _ in rows]

    def step(index: Index) -> None:
        rights = [b.read(index, start, width, dtype) for start in starts]
        for row, held in zip(rows, sums, strict=True):
            left = _part_by_part(operands.a.at(row, index)).to(dtype)
            for right, total in zip(rights, held, strict=True):
                total.value = k.fma(left, right, total.value)

    unroll = max(_UNROLLED_FMAS // (len(rows) * len(columns)), 1)
    with k.when(operands.k > 0 if operands.form.gate else k.constant(True, boolean)):
        for first in k.range(0, depth - depth % unroll, unroll) if depth >= unroll else ():
            meanwhile(first, unroll)
            for more in range(unroll):
                step(first + more)
        meanwhile(depth - depth % unroll, depth % unroll)
        for index in range(depth - depth % unroll, depth):
            step(index)
    for row, held in zip(rows, sums, strict=True):
        for column, start, total in zip(columns, starts, held, strict=True):
            results = operands.epilogue(total.value[column - start :], row, k.index(column), inside=True)
            for more, part in enumerate([results] if operands.out.access.column_stride == 1 else results):
                operands.out.at(row, column + more).store(part)


def _part_by_part(place: Pointer) -> Value:
    """An element. A part that is loaded alone is broadcast by the load unit, and takes no shuffle from the FMAs."""
    parts = place.cast(place.dtype.part)
    return place.k.vector([(parts + part).load() for part in range(1 + place.dtype.is_complex)]).bitcast(place.dtype)


def _exact(matrix: Matrix) -> Access:
    return Access(matrix.dtype, matrix.strides[-2], matrix.strides[-1], matrix.row_major, indirect=matrix.indirect)


@dataclass(frozen=True)
class Tiny(Instance[Cpu]):
    can_split = False

    @property
    def name(self) -> str:
        return "tiny"

    def refusal(self, problem: Gemm, chip: Cpu) -> str | None:
        batch = as_tiny_batch(problem)
        return batch if isinstance(batch, str) else None

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        batch = as_tiny_batch(problem)
        assert isinstance(batch, Gemm)
        cycles = _patch_cycles(batch, chip, _best_patch(batch, chip))
        cycles += batch.k * batch.n * (batch.b.strides[-1] != 1 and batch.n > 1 and any(batch.b.strides[:-2]))
        return (batch.batch * cycles + batch.bytes_moved / 14) / CLOCK

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        batch, seconds = as_tiny_batch(problem), self.seconds(problem, chip, splits)
        assert isinstance(batch, Gemm)
        form = replace(batch.form, a=_exact(batch.a), b=_exact(batch.b), out=_exact(batch.out))
        a, b, out = (
            each.shape[-2] * each.shape[-1] * (0 < each.strides[-3] <= 2 * each.shape[-2] * each.shape[-1])
            for each in (batch.a, batch.b, batch.out)
        )
        sizes, lanes = (batch.m, batch.n, batch.k), chip.lanes(form.accumulator)
        config = CpuTinyConfig(sizes, lanes, _best_patch(batch, chip), (a, b, out))
        share = ceil_div(batch.batch, groups_for(seconds))
        arguments = {"share": share, "matrices": batch.batch, "b_repeats": int(not any(batch.b.strides[:-2]))}
        kernel = KernelSpec(tiny_gemm, (form, config))
        launch = Launch(kernel, ceil_div(batch.batch, share), {**gemm_arguments(batch), **arguments}, seconds=seconds)
        return Schedule((launch,))


def _patch_cycles(problem: Gemm, chip: Cpu, patch: tuple[int, int]) -> float:
    def parts(size: int, each: int) -> list[int]:
        return [each] * (size // each) + [size % each] * (size % each > 0)

    arithmetic = Arithmetic.widening(problem.form, chip)
    vectors = ceil_div(problem.n, arithmetic.lanes)
    return sum(
        arithmetic.step_cycles(rows, count) * problem.k + rows * count
        for rows in parts(problem.m, patch[0])
        for count in parts(vectors, patch[1])
    )


def _best_patch(problem: Gemm, chip: Cpu) -> tuple[int, int]:
    """Complex factors take two registers each: b and i·b, and a's two parts."""
    arithmetic = Arithmetic.widening(problem.form, chip)
    vectors, each = ceil_div(problem.n, arithmetic.lanes), arithmetic.parts
    patches = [
        (min((chip.registers - 2 * each) // count - each, problem.m, 12), count)
        for count in range(1, min(vectors, 6) + 1)
    ]
    return min((patch for patch in patches if patch[0] > 0), key=partial(_patch_cycles, problem, chip))


INSTANCES = (Tiny(),)
