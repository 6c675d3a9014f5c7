"""The family for large batches of tiny matrices, which are bound by memory alone.

It is compiled for the exact sizes. A workgroup moves a run of whole matrices through shared memory as flat
16-byte pieces, whatever their shape, and each work-item multiplies a small patch with plain FMAs.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from tilewright.builder import Builder, Pointer, Value
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.scheduler import size_refusal
from tilewright.kernels.gpu.stacks import Stack, Staged, bring, locate, send
from tilewright.kernels.instance import Instance
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.kernels.small import as_tiny_batch
from tilewright.kernels.tensor import Index
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import KernelSpec, Launch, Schedule

_THREADS, _UNROLLED_FMAS = 128, 96


@dataclass(frozen=True)
class TinyConfig:
    sizes: tuple[int, int, int]
    stacks: tuple[Stack, Stack, Stack]  # a, b and out
    patch: tuple[int, int]  # of the result, for each work-item
    count: int  # matrices for each workgroup

    @property
    def patches(self) -> tuple[int, int]:
        return ceil_div(self.sizes[0], self.patch[0]), ceil_div(self.sizes[1], self.patch[1])

    @property
    def shared_bytes(self) -> int:
        return sum(
            each.shared_bytes * (1 if each.repeats else self.count) + 16 * (2 - each.flat) for each in self.stacks
        )


def tiny_gemm(k: Builder, form: Form, config: TinyConfig) -> None:
    k.resident_groups = max(min(k.machine.shared_bytes // config.shared_bytes, 5), 1)
    first = k.group * config.count
    present = k.minimum(k.argument("matrices") - first, config.count)
    operands = Operands(k, form)
    k.machine.await_earlier_kernels(k)
    tensors = {"a": operands.a, "b": operands.b, "out": operands.out}
    a, b, out = (
        Staged(f"{name} matrices", tensor, stack, first, present, config.count)
        for (name, tensor), stack in zip(tensors.items(), config.stacks, strict=True)
    )
    locate((a, b, out), present)
    with k.when(operands.k > 0):
        a.transfer(bring)
        b.transfer(bring)
    if k.machine.has_async_copy:
        k.machine.commit_copies(k)
        k.machine.await_copies(k, in_flight=0)
    k.barrier()
    down, across = config.patches
    for number in k.range(k.thread, present * (down * across), k.threads):
        matrix, patch = divmod(number, down * across)
        _multiply_patch(operands.product(first + matrix), (a, b, out), matrix, *divmod(patch, across), config)
    k.barrier()
    out.transfer(send)


def _multiply_patch(
    operands: Operands,
    staged: tuple[Staged, Staged, Staged],
    matrix: Value,
    row: Value,
    column: Value,
    config: TinyConfig,
) -> None:
    """A patch takes every so-many-th row, and run of columns, so that neighbouring lanes use neighbouring banks."""
    k, (a, b, out), (m, n, depth), (down, across) = matrix.k, staged, config.sizes, config.patches
    dtype = operands.form.accumulator
    width = gcd(b.stack.run_along(rows=True), out.stack.run_along(rows=True), config.patch[1])
    rows = [row + step * down for step in range(config.patch[0])]
    columns = [(column + step * across) * width for step in range(config.patch[1] // width)]
    sums = [[k.variable(k.constant(0, dtype, width)) for _ in columns] for _ in rows]

    def read(place: Pointer, count: int) -> Value:
        return place.load(count, align=count * place.dtype.size).to(dtype)

    a_run, b_run = a.stack.run_along(rows=True), b.stack.run_along(rows=False)
    stride = max(a_run, b_run)

    def multiply_add(start: Index) -> None:
        """Patches that overhang the edge repeat its last row or columns."""
        lefts = [
            k.vector([read(a.at(matrix, k.minimum(r, m - 1), start) + more * a.step(rows=True), a_run)
                      for more in range(0, stride, a_run)])
            for r in rows
        ]  # fmt: skip
        for index, c in enumerate(columns):
            place, apart = b.at(matrix, start, k.minimum(c, n - width)), b.step(rows=False)
            pieces = [read(place + more * apart, b_run * width) for more in range(0, stride, b_run)]
            rights = pieces if b_run == 1 else [element for piece in pieces for element in piece]
            for left, held in zip(lefts, sums, strict=True):
                for factor, right in zip(left, rights, strict=True):
                    held[index].value = k.fma(factor, right, held[index].value)

    turn = max(_UNROLLED_FMAS // (config.patch[0] * config.patch[1] * stride), 1) * stride
    for start in k.range(0, depth // turn * turn, turn) if depth >= turn else ():
        for more in range(0, turn, stride):
            multiply_add(start + more)
    for rest in range(depth // turn * turn, depth, stride):
        multiply_add(rest)

    totals = [[k.machine.pin(total.value) for total in held] for held in sums]
    for r, held in zip(rows, totals, strict=True):
        for c, total in zip(columns, held, strict=True):
            results, place = operands.epilogue(total, r, c), out.at(matrix, r, c)
            place.store(results, align=width * place.dtype.size, where=(r < m) & (c < n))


@dataclass(frozen=True)
class Tiny(Instance[Gpu]):
    kibibytes: int  # of shared memory for a workgroup's matrices

    can_split = False

    @property
    def name(self) -> str:
        return f"tiny_{self.kibibytes}KiB"

    def refusal(self, problem: Gemm, chip: Gpu) -> str | None:
        batch = as_tiny_batch(problem)
        if isinstance(batch, str):
            return batch
        if (needed := self._config(batch).shared_bytes) > min(chip.shared_bytes, 3 * 1024 * self.kibibytes):
            return f"the fewest matrices that it can take at once need {needed} bytes of shared memory"
        return size_refusal(batch, batch.m, batch.n)

    def seconds(self, problem: Gemm, chip: Gpu, splits: int) -> float:
        batch = as_tiny_batch(problem)
        assert isinstance(batch, Gemm)
        config = self._config(batch)
        down, across = config.patches
        fmas = config.patch[0] * config.patch[1] * (4 if batch.form.accumulator.is_complex else 1)
        words = batch.form.accumulator.part.size // 4  # f64 takes twice as long, both to load and to multiply
        cycles = down * across * batch.k * (fmas + 2 * sum(config.patch)) * words / chip.fma_rate
        multiplying = ceil_div(batch.batch, chip.sms) * cycles / chip.clock
        return max(batch.bytes_moved / chip.bandwidth * 1.1, multiplying) + 2e-6

    def schedule(self, problem: Gemm, chip: Gpu, splits: int) -> Schedule:
        batch = as_tiny_batch(problem)
        assert isinstance(batch, Gemm)
        config = self._config(batch)
        kernel = KernelSpec(tiny_gemm, (batch.form.unaligned, config), _THREADS)
        arguments = {**gemm_arguments(batch), "matrices": batch.batch}
        return Schedule((Launch(kernel, ceil_div(batch.batch, config.count), arguments),))

    def _config(self, problem: Gemm) -> TinyConfig:
        stacks = (Stack.of(problem.a), Stack.of(problem.b), Stack.of(problem.out))
        return _configure((problem.m, problem.n, problem.k), stacks, self.kibibytes * 1024)


@lru_cache(1024)
def _configure(sizes: tuple[int, int, int], stacks: tuple[Stack, Stack, Stack], budget: int) -> TinyConfig:
    """As many matrices as fit the budget, and the patch that gets through them in the fewest instructions."""
    moving = [stack for stack in stacks if not stack.repeats]
    multiple = max(stack.piece // gcd(stack.piece, stack.lines * stack.length) if stack.flat else 1 for stack in stacks)
    fitting = budget // sum(stack.shared_bytes for stack in moving or stacks)
    count = max(min(fitting, 1024) // multiple, 1) * multiple
    a, b, out = stacks

    def instructions(patch: tuple[int, int]) -> float:
        rows, columns = patch
        width = gcd(b.run_along(rows=True), out.run_along(rows=True), columns)
        loads = rows / a.run_along(rows=True) + columns / (width * b.run_along(rows=False))
        each = sizes[2] * (rows * columns + 4 * loads) + 4 * rows * columns / width + 30
        return round_up(count * ceil_div(sizes[0], rows) * ceil_div(sizes[1], columns), _THREADS) * each

    most = {8: 24, 16: 8}.get(max(stack.dtype.size for stack in stacks), 32)
    patches = [(r, c) for r in range(1, min(sizes[0], 8) + 1) for c in range(1, min(sizes[1], 8) + 1) if r * c <= most]
    return TinyConfig(sizes, stacks, min(patches, key=instructions), count)


INSTANCES = (Tiny(14), Tiny(28), Tiny(56))
