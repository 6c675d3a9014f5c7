"""What is asked, as frozen records. A `Gemm` has the sizes; its `Form` is what a kernel is specialised on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, accumulator_for, bf16, f16, f32, f64, i32, promote
from tilewright.formats.format import is_exact
from tilewright.graph.expression import Also, Expression, Gated, Input, Position, Product, Scalar
from tilewright.integers import ceil_div, round_up
from tilewright.matrix import Access, Matrix

IN_PLACE_SLOT, LISTED_SLOT = "c", "listed"
M, N, K = range(3)


class Groups(NamedTuple):
    """The domain of a grouped product: one of M, N and K is cut into a stretch for each matrix of the batch.

    The matrices that have that axis repeat along the batch. Results past the last stretch are zeros.
    With "ids", each line is a stretch that names its matrix, or has zeros; and all may share one line of their factor.
    Where rows are `gathered`, a second table says which row of a each of them is.
    """

    axis: int  # M, N or K
    holds: str  # the table, on the device: "sizes", "ends" or "ids"
    dtype: DType  # of the tables
    gathered: int = 0  # row i is row `slots[i] // gathered` of a

    @property
    def transposed(self) -> Groups:
        return self._replace(axis=(N, M, K)[self.axis])

    def axis_in(self, axes: tuple[int, int]) -> int | None:
        """Whether it cuts the rows (0) or the columns (1) of a matrix with these axes."""
        return axes.index(self.axis) if self.axis in axes else None


class Triangle(NamedTuple):
    """The domain of a square product of which one triangle is wanted, with the diagonal."""

    is_upper: bool
    is_hermitian: bool = False  # then its diagonal is real
    may_overshoot: bool = False  # whether kernels may write the other triangle, which is overwritten afterwards

    @property
    def transposed(self) -> Triangle:
        return self._replace(is_upper=not self.is_upper)


@dataclass(frozen=True)
class Form:
    """A product without its sizes."""

    a: Access
    b: Access
    out: Access
    epilogue: Expression
    inputs: tuple[tuple[str, Access], ...]
    batch_rank: int
    math: str = "default"
    groups: Groups | None = None
    triangle: Triangle | None = None
    is_listed: bool = False

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every instance looks a form up in caches of its own."""
        return hash((self.a, self.b, self.out, self.epilogue, self.inputs))

    @cached_property
    def operand(self) -> DType:
        """The type that holds the values of both factors, before their scales."""
        return promote(self.a.dtype, self.b.dtype)

    @cached_property
    def accumulator(self) -> DType:
        dtype = accumulator_for(self.a.dtype, self.b.dtype)
        return f32 if dtype is i32 and (self.a.is_encoded or self.b.is_encoded) else dtype

    @cached_property
    def decodes_to(self) -> tuple[DType | None, DType | None]:
        """For a and for b: the type of its whole values, where a GPU works those out before it multiplies."""
        return self._decodes_to(self.a, self.b), self._decodes_to(self.b, self.a)

    def _decodes_to(self, codes: Access, other: Access) -> DType | None:
        """The other factor's 16 bits serve where they hold the values, or where the format allows one rounding."""
        if codes.dtype.size == 1 and other.dtype in (f16, bf16):
            may_round = (codes.needs_decoder or codes.is_prepacked) and self.math != "ieee"
            # Ahead of a tensor's scale, values could leave the range of f16.
            stays_in_range = other.dtype is bf16 or not (self._scales_late and codes.scale)
            if is_exact(codes.dtype, *codes.qparam_types, other.dtype) or (may_round and stays_in_range):
                return other.dtype
        return self.accumulator.part if codes.needs_decoder else None

    @cached_property
    def decoded(self) -> Form:
        """As a GPU's matrix unit gets the factors."""

        def plain(codes: Access, dtype: DType | None) -> Access:
            if dtype is None or not codes.is_encoded:
                return codes
            return Access(dtype, codes.row_stride, codes.column_stride, codes.row_major, is_dual=codes.is_dual)

        a, b = map(plain, (self.a, self.b), self.decodes_to)
        return replace(self, a=a, b=b)

    @cached_property
    def types(self) -> tuple[DType, DType, str]:
        """What the numerics table goes by."""
        return self.a.dtype, self.b.dtype, self.math

    @cached_property
    def epilogue_type(self) -> DType:
        """Sums of integers stay integers only on their way to i32. Else it is a float that holds them and `out`."""
        if self.out.dtype is i32:
            return i32
        sums = f32 if self.accumulator is i32 else self.accumulator
        return promote(sums, self.out.dtype) if self.out.dtype.is_complex or self.accumulator is i32 else sums

    @cached_property
    def is_scaled(self) -> bool:
        """Whether a factor has scales that cannot wait for the epilogue."""
        return self.a.scale is not None or self.b.scale is not None

    @cached_property
    def may_overflow_unscaled(self) -> bool:
        """Whether sums that have yet to be scaled can leave the range of f32, as the other factor has all of it."""
        is_wide = any(each.dtype in (bf16, f32) for each in (self.a, self.b))
        return (self._scales_late and self.is_scaled) or (is_wide and (self._scales_late or self.is_scaled))

    @cached_property
    def _scales_late(self) -> bool:
        return any(isinstance(node, Product) and node.scales for node in self.epilogue.walk())

    @cached_property
    def products(self) -> int:
        """Two in a dual product, whose sums meet in the epilogue."""
        return 1 + (self.a.is_dual or self.b.is_dual)

    @cached_property
    def has_epilogue(self) -> bool:
        return bool(self.epilogue.parts) or not isinstance(self.epilogue, Product)

    @cached_property
    def gate(self) -> Scalar | None:
        """The scalar which, if it turns out to be zero, forbids reading the factors."""
        gates = (node for node in self.epilogue.walk() if isinstance(node, Gated))
        return next((node.scale for node in gates if isinstance(node.term, Product)), None)

    @cached_property
    def unaligned(self) -> Form:
        """For kernels that make no use of the factors' alignment, so that one serves all."""
        return replace(self, a=self.a.unaligned, b=self.b.unaligned)


_shared_form = lru_cache(1024)(Form)  # so that caches find it by its identity


@dataclass(frozen=True, eq=False)
class Gemm:
    """out = epilogue(a @ b, inputs). All the matrices have the same batch dimensions.

    It compares by identity, so that looking it up in a cache does not tie a recording to its sizes (`symbolic.py`).
    """

    a: Matrix
    b: Matrix
    out: Matrix
    epilogue: Expression
    inputs: tuple[Matrix, ...] = ()  # shaped like `out`, and named in the epilogue by their slots
    math: str = "default"
    groups: Groups | None = None
    table: Matrix | None = None  # one row, with the groups' sizes, ends or ids
    triangle: Triangle | None = None
    slots: Matrix | None = None  # contiguous, if the groups' rows are gathered
    is_listed: bool = False  # these sizes are the largest, and `LISTED_SLOT` has those of each product of the batch
    uneven: int | None = None  # in an `evened` problem: M or N, if its size is only the mean of the groups'

    @classmethod
    def reading(cls, a: Matrix, b: Matrix, out: Matrix, epilogue: Expression, inputs: Iterable[Matrix]) -> Gemm:
        """With only those matrices that the epilogue names. If it does not read the product, K is 0."""
        nodes = epilogue.walk()
        if not any(isinstance(node, Product) for node in nodes):
            a, b = a.emptied(-1), b.emptied(-2)
        read = {node.name for node in nodes if isinstance(node, Input | Position | Scalar | Also)}
        return cls(a, b, out, epilogue, tuple(each for each in inputs if each.slot in read))

    @cached_property
    def m(self) -> int:
        return self.out.shape[-2]

    @cached_property
    def n(self) -> int:
        return self.out.shape[-1]

    @cached_property
    def columns(self) -> int:
        """Of sums, of which a dual product has two for each result."""
        return self.n * self.form.products

    @cached_property
    def k(self) -> int:
        return self.a.shape[-1]

    @cached_property
    def batch_shape(self) -> tuple[int, ...]:
        return self.out.shape[:-2]

    @cached_property
    def batch(self) -> int:
        return prod(self.batch_shape)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.a, self.b, self.out, *self.inputs

    def _on(self, a: Matrix, b: Matrix, out: Matrix, *inputs: Matrix) -> Gemm:
        return replace(self, a=a, b=b, out=out, inputs=inputs)

    @property
    def is_dense(self) -> bool:
        """Whether its domain is the whole of every matrix."""
        return self.groups is None and self.triangle is None and not self.is_listed

    @cached_property
    def is_indirect(self) -> bool:
        return any(each.indirect for each in self.matrices)

    @cached_property
    def is_encoded(self) -> bool:
        """Whether a factor is packed, or has scales that cannot wait for the epilogue."""
        return self.a.access.is_encoded or self.b.access.is_encoded

    @property
    def may_update_in_place(self) -> bool:
        """Whether an input may be `out` itself, so that each element must be read before it is first written."""
        return any(each.slot == IN_PLACE_SLOT for each in self.inputs)

    @cached_property
    def flops(self) -> int:
        results = self.n * (self.n + 1) // 2 if self.triangle else self.m * self.n
        return (8 if self.form.accumulator.is_complex else 2) * self.form.products * self.batch * results * self.k

    @cached_property
    def bytes_moved(self) -> int:
        """The least traffic: each element read or written once."""
        return sum(matrix.distinct_bytes for matrix in self.matrices)

    @cached_property
    def epilogue_weight(self) -> float:
        """Roughly how many times longer finishing a result takes than only storing it."""
        return 1 + (len(self.epilogue.walk()) - 1) / 4 + len(self.inputs) / 2

    @cached_property
    def form(self) -> Form:
        inputs = tuple((each.slot, each.broadcast_access) for each in self.inputs)
        out = self.out.access.unaligned  # kernels test the result's alignment as they run
        a, b = self._access(self.a, (M, K)), self._access(self.b, (K, N))
        domain = self.groups, self.triangle and self.triangle._replace(is_hermitian=False)  # which a launch says
        return _shared_form(a, b, out, self.epilogue, inputs, len(self.batch_shape), self.math, *domain, self.is_listed)

    def _access(self, factor: Matrix, axes: tuple[int, int]) -> Access:
        """A group may start anywhere in a line."""
        is_cut_inside = self.groups is not None and self.groups.axis == axes[factor.row_major]
        return factor.access.unaligned if is_cut_inside else factor.access

    @cached_property
    def evened(self) -> Gemm:
        """A dense product that is as much work as these groups are likely to be, for the model's sake."""
        if self.groups is None:
            return self
        total = (self.m, self.n, self.k)[self.groups.axis]
        count = self.batch if self.groups.axis == K else max(min(self.batch, total), 1)
        size = ceil_div(total, count)
        count, size = (total, 1) if self.groups.holds == "ids" else (count, size)

        def alike(matrix: Matrix, axes: tuple[int, int]) -> Matrix:
            assert self.groups is not None
            sides, strides = list(matrix.shape[-2:]), matrix.strides
            if (cut := self.groups.axis_in(axes)) is not None:
                sides[cut], strides = size, (round_up(size, 16) * strides[1 + cut], *strides[1:])
            return replace(matrix, shape=(count, *sides), strides=strides).with_qparams(lambda x: alike(x, axes))

        out, *inputs = (alike(each, (M, N)) for each in (self.out, *self.inputs))
        uneven = None if self.groups.axis == K or count == 1 else self.groups.axis
        factors = alike(self.a, (M, K)), alike(self.b, (K, N))
        return Gemm(*factors, out, self.epilogue, (*inputs,), self.math, uneven=uneven)

    def tiles_along(self, axis: int, side: int) -> float:
        """Of M or N. Where a group ends is anyone's guess, so its last tile is half empty."""
        size = (self.m, self.n)[axis]
        return max(size / side + 0.5, 1) if axis == self.uneven else ceil_div(size, side)

    @cached_property
    def transposed(self) -> Gemm:
        """The same work, as outᵀ = bᵀ @ aᵀ."""
        inputs = tuple(each.transposed for each in self.inputs)
        turned = self._on(self.b.transposed, self.a.transposed, self.out.transposed, *inputs)
        if self.triangle:
            return replace(turned, triangle=self.triangle.transposed)
        if self.uneven is not None:
            return replace(turned, uneven=M + N - self.uneven)
        return replace(turned, groups=self.groups.transposed) if self.groups else turned

    def part(self, axis: int, start: int, stop: int) -> Gemm:
        """The product that gives a slice of `out`: along a batch axis, its rows (-2) or its columns (-1)."""
        a, b = (
            factor if axis == depth_axis else factor.part(axis, start, stop)
            for factor, depth_axis in ((self.a, -1), (self.b, -2))
        )
        out, *inputs = (each.part(axis, start, stop) for each in (self.out, *self.inputs))
        return self._on(a, b, out, *inputs)

    def rows_as_batch(self, rows: int) -> Gemm:
        """One tall product as a batch of short ones that share b. `rows` must divide m."""

        def unfold(matrix: Matrix) -> Matrix:
            strides = (rows * matrix.strides[-2], *matrix.strides[-2:])
            return replace(matrix, shape=(self.m // rows, rows, matrix.shape[-1]), strides=strides)

        b = replace(self.b, shape=(self.m // rows, self.k, self.n), strides=(0, *self.b.strides[-2:]))
        return self._on(unfold(self.a), b, unfold(self.out), *map(unfold, self.inputs))

    def normalised(self, math: str = "default") -> Gemm:
        """The same work with as few batch dimensions as there can be (but one), and b dual or `out` row-major.

        A math mode that means nothing to its types is left out, so that it costs no compile.
        """
        problem = self
        if self.groups is None:
            problem = self._on(*merge_batch(self.matrices))
        if self.is_dense:
            problem = problem._rows_from_batch().transposed._rows_from_batch().transposed
        operand = promote(self.a.dtype, self.b.dtype)
        modes = ("ieee", "tf32", "bf16") if operand.part is f32 else ("ieee", "fast") * (operand.part is not f64)
        a, b, out = problem.a.settled(), problem.b.settled(), problem.out.settled()
        problem = replace(problem, a=a, b=b, out=out, math=math if math in modes else "default")
        return problem if b.dual or (out.row_major and not a.dual) else problem.transposed

    def _rows_from_batch(self) -> Gemm:
        """Where one b serves matrices of a that follow each other, they are one taller matrix."""
        count, stacked = self.batch_shape[-1], _with_qparams((self.a, self.out, *self.inputs))
        follows = self.m == 1 or all(each.strides[-3] == self.m * each.strides[-2] for each in stacked)
        is_shared = all(each.strides[-3] == 0 for each in _with_qparams((self.b,)))
        if count == 1 or not (follows and is_shared) or self.is_indirect or any(each.block[0] > 1 for each in stacked):
            return self

        def fold(matrix: Matrix, rows: int, axis: int) -> Matrix:
            shape, strides = matrix.shape[:-3] or (1,), matrix.strides[:-3] or (0,)
            shape, strides = (*shape, rows, matrix.shape[-1]), (*strides, matrix.strides[axis], matrix.strides[-1])
            return replace(matrix, shape=shape, strides=strides).with_qparams(lambda each: fold(each, rows, axis))

        a, *rest = (fold(each, count * self.m, -3 if self.m == 1 else -2) for each in (self.a, self.out, *self.inputs))
        return self._on(a, fold(self.b, self.k, -2), *rest)


def _with_qparams(matrices: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
    return (*matrices, *(qparam for each in matrices for qparam in each.qparams))


def merge_batch(matrices: tuple[Matrix, ...]) -> list[Matrix]:
    """Drop batch dimensions of size one, and join neighbours that every matrix steps through evenly."""
    sizes: list[int] = []
    axes: list[int] = []  # the one whose strides each keeps
    for axis, size in enumerate(matrices[0].shape[:-2]):
        if size == 1:
            continue
        if axes and all(each.strides[axes[-1]] == size * each.strides[axis] for each in _with_qparams(matrices)):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            axes.append(axis)

    def merged(matrix: Matrix) -> Matrix:
        shape, strides = sizes or [1], [matrix.strides[axis] for axis in axes] or [0]
        joined = replace(matrix, shape=(*shape, *matrix.shape[-2:]), strides=(*strides, *matrix.strides[-2:]))
        return joined.with_qparams(merged)

    return list(map(merged, matrices))
