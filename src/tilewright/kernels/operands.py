"""A product's arguments, from both sides: as a launch passes them, and as a kernel sees them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from tilewright.arrays.dtypes import DType, f32, i64
from tilewright.builder import Builder, Value
from tilewright.builder.conversions import rounded
from tilewright.graph.expression import Input, Product, Scalar
from tilewright.graph.lowering import lower
from tilewright.kernels.leaves import Run, named_tensors, scalar, scalar_arguments
from tilewright.kernels.scaling import scaled, summed_again
from tilewright.kernels.tensor import Tensor, Window, address_of, matrix_arguments
from tilewright.kernels.triangle import Diagonals, real_on_diagonal, triangle_arguments
from tilewright.matrix import Access
from tilewright.problem import LISTED_SLOT, Form, Gemm, K, M, N
from tilewright.targets.launch import Address, Argument


def batch_arguments(shape: Sequence[int]) -> dict[str, Argument]:
    """What `batch_coordinates` reads."""
    return {f"batch{axis}": size for axis, size in enumerate(shape)}


def gemm_arguments(problem: Gemm) -> dict[str, Argument]:
    """What `Operands` reads."""
    arguments = {"m": problem.m, "n": problem.n, "k": problem.k, **batch_arguments(problem.batch_shape)}
    names = ["a", "b", "out", *(f"input.{each.slot}" for each in problem.inputs)]
    for name, matrix in zip(names, problem.matrices, strict=True):
        arguments |= matrix_arguments(name, matrix)
    if problem.groups and problem.table:
        arguments |= {"groups": address_of(problem.table), "groups.step": problem.table.strides[-1]}
        if problem.slots:
            arguments["groups.slots"] = address_of(problem.slots)
        if problem.groups.holds == "ids" or problem.slots:
            arguments["groups.last"] = (problem.a.shape[-2], problem.b.shape[-1])[problem.groups.axis] - 1
    if problem.is_listed:
        arguments["listed"] = Address(LISTED_SLOT, 0, (0, i64.size * problem.batch * len(listed_words(problem))))
    if problem.triangle:
        arguments |= triangle_arguments(problem)
    return arguments | scalar_arguments(problem.epilogue)


def listed_words(problem: Gemm) -> tuple[int, ...]:
    """What a list says of one product. Its table has a row for each of these."""
    return problem.m, problem.n, problem.k, *(stride for each in problem.matrices for stride in each.strides[-2:])


def batch_coordinates(number: Value, rank: int) -> list[Value]:
    """Where the matrix of this number stands along each batch dimension."""
    coordinates = []
    for axis in range(rank - 1, 0, -1):
        number, coordinate = divmod(number, number.k.argument(f"batch{axis}"))
        coordinates.append(coordinate)
    return [number, *reversed(coordinates)]


class Operands:
    """The sizes, matrices and epilogue of a product. Making one waits for device scalars and tables of addresses."""

    def __init__(self, k: Builder, form: Form, *, may_overflow: bool = False) -> None:
        """`may_overflow` is for a kernel whose own way with block scales can leave the range of f32 too soon."""
        self.form, self.batch = form, list[Value]()
        self.mends_overflow = may_overflow or form.decoded.may_overflow_unscaled
        self.m, self.n, self.k = k.argument("m"), k.argument("n"), k.argument("k")
        self.a = Tensor.argument(k, "a", form.a, form.batch_rank)
        self.b = Tensor.argument(k, "b", form.b, form.batch_rank)
        self.bs = [self.b, self.b.dual] if form.b.is_dual else [self.b]
        self.out = Tensor.argument(k, "out", form.out, form.batch_rank, writable=True)
        self._inputs = named_tensors(k, form.inputs, form.epilogue, form.batch_rank)
        scalars = [node for node in form.epilogue.walk() if isinstance(node, Scalar)]
        tensors = (self.a, self.b, self.out, *self._inputs.values())
        self.is_blank: Value | None = None  # whether its results are zeros, whatever the epilogue says
        self.diagonals = Diagonals.argument(k) if form.triangle else None
        self._must_stop = self.diagonals if form.triangle and not form.triangle.may_overshoot else None
        if form.groups or any(node.in_memory for node in scalars) or any(each.access.indirect for each in tensors):
            k.machine.await_earlier_kernels(k)
        self._scalars = {node: self._scalar(k, node, node.dtype or form.epilogue_type) for node in scalars}
        if form.gate is not None:
            self.k = k.select(self._scalars[form.gate] == 0, 0, self.k)

    def _scalar(self, k: Builder, node: Scalar, dtype: DType) -> Value:
        return self._inputs[node.name].origin.load().to(dtype) if node.in_memory else scalar(k, node.name, dtype)

    def product(self, number: Value) -> Operands:
        """One product of the batch."""
        one = copy.copy(self)
        one.batch = batch_coordinates(number, self.form.batch_rank)
        one.a, one.out, *one.bs = (tensor.matrix(one.batch) for tensor in (self.a, self.out, *self.bs))
        one.b, one._inputs = one.bs[0], {name: tensor.matrix(one.batch) for name, tensor in self._inputs.items()}
        if self.form.is_listed:
            one._read_listed(number)
        return one

    def _read_listed(self, number: Value) -> None:
        k = number.k
        words = ((k.pointer("listed", i64) + (row * k.argument("batch0") + number)).load() for row in count())

        def own(tensor: Tensor) -> Tensor:
            known = tensor.access.row_stride, tensor.access.column_stride
            row, column = (word if fixed is None else fixed for fixed, word in zip(known, words, strict=False))
            return replace(tensor, row_stride=row, column_stride=column)

        self.m, self.n, depth = (k.index(next(words)) for _ in range(3))
        self.k = k.minimum(self.k, depth)  # which a scalar may have made zero
        self.a, self.b, self.out = map(own, (self.a, self.b, self.out))
        self.bs, self._inputs = [self.b], {name: own(each) for name, each in self._inputs.items()}

    def group(self, number: Value, start: Value, size: Value, is_blank: Value) -> Operands:
        """One group's product, as if its stretch were all that there is."""
        k, groups, one = number.k, self.form.groups, self.product(number)
        assert groups is not None
        sizes = [self.m, self.n, self.k]

        def cut(tensor: Tensor, axes: tuple[int, int], start: Value = start) -> Tensor:
            if (axis := groups.axis_in(axes)) is None:
                return tensor
            part = tensor.starting_at(0, start) if axis else tensor.starting_at(start, 0)
            return replace(part, window=Window(start, size))

        sizes[groups.axis] = size
        line = k.minimum(start, k.argument("groups.last")) if groups.holds == "ids" else start
        one.a, one.bs, one.out = cut(one.a, (M, K), line), [cut(b, (K, N), line) for b in one.bs], cut(one.out, (M, N))
        one.b, one._inputs = one.bs[0], {name: cut(each, (M, N)) for name, each in one._inputs.items()}
        one.m, one.n, one.k = sizes
        if groups.axis != K:
            one.k, one.is_blank = k.select(is_blank, 0, one.k), is_blank
        return one

    @property
    def decoded(self) -> Operands:
        """For a mainloop whose loaders have done what `Form.decoded` says."""

        def seen(tensor: Tensor, access: Access) -> Tensor:
            return tensor if access.is_encoded else replace(tensor, access=access, scale=None, zero=None)

        plain, form = copy.copy(self), self.form.decoded
        plain.a, plain.b = seen(self.a, form.a), seen(self.b, form.b)
        return plain

    def ending_at(self, column: Value) -> Operands:
        """Without the columns from this one on, so that no result of the epilogue is written there."""
        part = copy.copy(self)
        part.n = column.k.minimum(self.n, column)
        return part

    @property
    def epilogue_inputs(self) -> dict[str, Tensor]:
        """Those whose elements it reads, by name."""
        names = {node.name for node in self.form.epilogue.walk() if isinstance(node, Input)}
        return {name: tensor for name, tensor in self._inputs.items() if name in names}

    @property
    def matrix_inputs(self) -> dict[str, Tensor]:
        """Those of them that have an element for each result, as `c` has and a bias has not."""
        inputs = self.epilogue_inputs.items()
        return {name: x for name, x in inputs if 0 not in (x.access.row_stride, x.access.column_stride)}

    def may_write(self, also: Value, row: Value, column: Value, rows: int = 1, columns: int = 1) -> Value:
        """Whether the domain lets a kernel write all of a block of results, and something else holds too."""
        return also & self._must_stop.cover(row, column, rows, columns) if self._must_stop else also

    def write(self, row: Value, column: Value, results: Value) -> None:
        """Store those of a run that exist and lie in the domain."""
        if not (wanted := self._must_stop):
            return self.out.write(row, column, results, self.n - column)

        def one_by_one() -> None:
            for step, result in enumerate(results):
                is_wanted = wanted.cover(row, column + step) & (column + step < self.n)
                self.out.at(row, column + step).store(result, where=is_wanted)

        is_whole = wanted.cover(row, column, 1, results.width)
        return row.k.branch(is_whole, lambda: self.out.write(row, column, results, self.n - column), one_by_one)

    def epilogue(
        self,
        sums: Value | Sequence[Value],
        row: Value,
        column: Value,
        *,
        inside: bool = False,
        mask: Value | None = None,
        loaded: Mapping[str, Value] | None = None,
    ) -> Value:
        """The results for a run of a row's sums, or of both in a dual product.

        Unless it lies `inside`, it may overhang. On a CPU, it is enough that the part under a `mask` does.
        """
        sums = [sums] if isinstance(sums, Value) else sums
        k, form, width = row.k, self.form, sums[0].width
        extent = None if inside else (self.m, self.n)
        run = _SummedRun(
            self._inputs, row, column, width, extent, self._scalars, loaded or {}, mask, operands=self, sums=sums
        )
        results = lower(k, form.epilogue, form.epilogue_type, width, run)
        results = real_on_diagonal(results, row, column) if form.triangle else results
        return rounded(results if self.is_blank is None else k.select(self.is_blank, 0, results), form.out.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SummedRun(Run):
    operands: Operands
    sums: Sequence[Value]

    def load(self, tensor: Tensor, align: int = 0) -> Value:
        run = super().load(tensor, align)
        return real_on_diagonal(run.splat(self.width), self.row, self.column) if self.operands.form.triangle else run

    def product(self, leaf: Product, dtype: DType, scales: list[Value]) -> Value:
        of, results = self.operands, scaled(self.sums[leaf.number].to(dtype), scales)
        if not (of.mends_overflow and dtype is f32):
            return results
        return summed_again(results, of.a, of.bs[leaf.number], (self.row, self.column), (of.m, of.n, of.k), scales)
