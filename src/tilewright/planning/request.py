"""From the views of a call's arrays, and its options, to the problem that kernels solve."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from tilewright.arrays.dtypes import FACTOR_TYPES, RESULT_TYPES, DType, as_dtype, i8, i32, i64, result_type
from tilewright.arrays.view import View
from tilewright.formats.format import Format
from tilewright.graph.activations import ACTIVATIONS
from tilewright.graph.expression import Constant, Expression, Gated, Input, Product, Scalar, apply
from tilewright.matrix import Matrix
from tilewright.problem import Gemm


class Number(IntEnum):
    """All that a kernel needs to know of a scalar which the host passes."""

    ZERO = 0
    ONE = 1
    WHOLE = 2  # and within the range of an i32
    REAL = 3
    COMPLEX = 4


def kind_of(number: complex) -> Number:
    real = number.real
    if number.imag:
        return Number.COMPLEX
    if real % 1 or not -(2**31) <= real < 2**31:
        return Number.REAL
    return Number.WHOLE if real not in (0, 1) else Number.ONE if real else Number.ZERO


class Scaling(NamedTuple):
    """What makes a factor a quantised one."""

    scale: View
    format: Format
    zero: View | None = None
    tensor_scale: View | None = None
    order: View | None = None

    def applied(self, codes: Matrix) -> Matrix:
        """For the matrix of the codes, which has the shape of the values."""
        format = self.format

        def qparam(name: str, view: View, dtype: DType) -> Matrix:
            matrix, fields = Matrix.of(f"{codes.slot}.{name}", view).broadcast(codes.shape), format.fields(dtype)
            block = format.scale_block[0] * fields[0], format.scale_block[1] * fields[1]
            return replace(matrix, block=block, **{"dtype" if fields == (1, 1) else "field": dtype})  # type: ignore[arg-type]

        scale = qparam("scale", self.scale, format.scale_dtype)
        zero = qparam("zero", self.zero, format.zero_dtype) if self.zero and format.zero_dtype else None
        order = Matrix.of(f"{codes.slot}.order", self.order).with_axis(0) if self.order else None
        return replace(
            codes, block=format.packing, scale=scale, zero=zero, is_prepacked=format.is_prepacked, order=order
        )


def scaled_sum(terms: Iterable[tuple[str, View | Number, Expression]]) -> Expression:
    """Each term comes after the slot of its scale, and what that holds. A zero scale drops its term unread."""
    total: Expression | None = None
    for slot, scale, term in terms:
        if isinstance(scale, View):
            term = Gated(Scalar(slot, in_memory=True), term)
        elif scale > Number.ONE:
            term = Scalar(slot) * term
        if scale is not Number.ZERO:
            total = term if total is None else apply("add", total, term)
    return total or Constant(0.0)


@dataclass(frozen=True)
class Request:
    """activation(alpha * a @ b + beta * c + bias). Making one checks that the arguments fit together.

    The view of a packed factor has the shape of its values.
    """

    a: View
    b: View
    given_out: View | None
    c: View | Number | None
    bias: View | Number | None
    alpha: View | Number
    beta: View | Number | None
    out_dtype: DType | None
    activation: str | None
    scalings: tuple[Scaling | None, Scaling | None] = (None, None)

    def __post_init__(self) -> None:
        for name, view in self.terms.items():
            self.check_term(name, view)
        if self.c is None and self.beta not in (None, Number.ZERO):
            raise ValueError("beta scales c, which is missing: pass c (it may be out), or leave beta out")
        if not isinstance(self.activation, str | None) or self.activation not in (None, *ACTIVATIONS):
            raise ValueError(f"unknown activation {self.activation!r}: use one of {', '.join(ACTIVATIONS)}")
        self._check_types()
        if self.out.shape != self.shape:
            raise ValueError(f"out has shape {self.out.shape}, but the result's is {self.shape}")
        if self.out_dtype not in (None, self.out.dtype.plain):
            raise TypeError(f"out holds {self.out.dtype} but out_dtype is {self.out_dtype}: change one of them")
        self.out.check_as_result("out")

    def check_term(self, name: str, view: View) -> None:
        if name in ("alpha", "beta") and any(size != 1 for size in view.shape):
            raise ValueError(f"{name} must be a single number, not an array of shape {view.shape}")
        if name in ("c", "bias") and broadcast_shape(view.shape, self.shape) != self.shape:
            raise ValueError(f"{name} has shape {view.shape}, which does not broadcast to the result's {self.shape}")

    def _check_types(self) -> None:
        for name, view, scaling in zip("ab", (self.a, self.b), self.scalings, strict=True):
            if scaling is None:
                as_dtype(view.dtype, name, FACTOR_TYPES)
            elif scaling.order:
                scaling.format.check_order(name)
        out = as_dtype(self.out.dtype, "out", RESULT_TYPES)
        if out is i32 and (self.a.dtype, self.b.dtype, *self.scalings) != (i8, i8, None, None):
            raise TypeError("only a product of two plain int8 arrays gives int32: choose a float type for the result")
        if self.activation and (out.is_complex or (out is i32 and self.activation != "relu")):
            raise TypeError(f"activation '{self.activation}' is not defined on {out}: choose a real float out_dtype")
        for name in ("a", "b", "c", "bias", "alpha", "beta"):
            given = getattr(self, name)
            if isinstance(given, View) and name not in ("a", "b"):
                as_dtype(given.dtype, name, (*RESULT_TYPES, i64))
            kind = _widest_in(given.dtype) if isinstance(given, View) else given or Number.ZERO
            if kind is Number.COMPLEX and not out.is_complex:
                raise TypeError(f"{name} is complex but the result is {out}: choose a complex out_dtype")
            if kind is Number.REAL and out is i32:
                raise TypeError(
                    f"{name} is no int32 but the result is: pass whole numbers, or choose a float out_dtype"
                )

    @cached_property
    def terms(self) -> Mapping[str, View]:
        """The arrays that the epilogue reads, by slot."""
        given = {"c": self.c, "bias": self.bias, "alpha": self.alpha, "beta": self.beta}
        return {name: each for name, each in given.items() if isinstance(each, View)}

    @cached_property
    def _batch(self) -> tuple[int, ...]:
        a, b = self.a.shape, self.b.shape
        for name, shape in (("a", a), ("b", b)):
            if not shape:
                raise ValueError(f"{name} is a scalar, and matmul needs at least a vector: scale with alpha instead")
        if a[-1] != b[-2:][0]:
            raise ValueError(
                f"a has shape {a} and b has shape {b}, so a's {a[-1]} columns do not match b's {b[-2:][0]} rows: "
                "transpose or reshape one of them"
            )
        batch = broadcast_shape(a[:-2], b[:-2])
        if batch is None:
            raise ValueError(f"the batch dimensions of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast together")
        return batch

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The result's, which lacks the dimension of a factor that is a vector."""
        return (*self._batch, *self.a.shape[-2:-1], *self.b.shape[1:][-1:])

    @cached_property
    def out(self) -> View:
        dtype = self.out_dtype or result_type(self.a.dtype, self.b.dtype, scaled=any(self.scalings))
        return self.given_out or View.contiguous(dtype, self.shape, self.a.device)

    @cached_property
    def factors(self) -> tuple[Matrix, Matrix, tuple[Matrix, ...]]:
        """a and b, and those of their scales that can wait for the epilogue."""
        shape, factors, scales = self.like_result("out", self.out).shape, [], []
        for slot, view, scaling, depth_axis in (
            ("a", self.a, self.scalings[0], -1),
            ("b", self.b, self.scalings[1], -2),
        ):
            factor = self._factor(slot, view, scaling)
            if factor.scale and _can_wait(factor.scale, depth_axis):
                scales.append(replace(factor.scale, shape=shape, block=(1, 1)))
                factor = replace(factor, scale=None)
            if scaling and scaling.tensor_scale:
                scales.append(Matrix.of(f"{slot}.tensor_scale", scaling.tensor_scale).broadcast(shape))
            factors.append(factor)
        for weight, other in (factors, factors[::-1]):
            if weight.order and (other.order or other.qparams or other.dtype.is_packed):
                raise ValueError(
                    f"{weight.slot} has an order, so {other.slot} is gathered along K, which its order, blocks, "
                    "zero points or packing do not allow: dequantize it"
                )
        return factors[0], factors[1], tuple(scales)

    @cached_property
    def problem(self) -> Gemm:
        """As asked: not yet normalised."""
        a, b, scales = self.factors
        product = Product(scales=tuple(Input(each.slot) for each in scales))
        addends = [self.like_result(name, view) for name, view in self.terms.items()]
        return Gemm.reading(a, b, self.like_result("out", self.out), self._epilogue(product), (*addends, *scales))

    def _factor(self, slot: str, view: View, scaling: Scaling | None) -> Matrix:
        factor = Matrix.of(slot, view) if len(view.shape) > 1 else Matrix.of(slot, view).with_axis(0)
        factor = factor.broadcast((*self._batch, *factor.shape[-2:]))
        factor = scaling.applied(factor) if scaling else factor
        return factor.transposed if slot == "b" and len(view.shape) == 1 else factor

    def like_result(self, slot: str, view: View) -> Matrix:
        """Broadcast to the result, which has an axis for a factor that is a vector too."""
        is_scalar = slot in ("alpha", "beta")
        matrix = Matrix(slot, view.dtype, (), ()) if is_scalar else Matrix.of(slot, view)
        matrix = matrix.broadcast(self.shape)
        if len(self.b.shape) == 1:
            matrix = matrix.with_axis(len(matrix.shape))
        return matrix.with_axis(len(matrix.shape) - 1) if len(self.a.shape) == 1 else matrix

    def _epilogue(self, product: Expression) -> Expression:
        terms = [("alpha", self.alpha, product)] if self.a.shape[-1] else []
        for name, given, scale in (("c", self.c, self.beta), ("bias", self.bias, Number.ONE)):
            if given is not None:
                term = Input(name) if isinstance(given, View) else Scalar(name)
                terms.append(("beta", Number.ONE if scale is None else scale, term))
        return ACTIVATIONS[self.activation](scaled_sum(terms)) if self.activation else scaled_sum(terms)


def _widest_in(dtype: DType) -> Number:
    return Number.COMPLEX if dtype.is_complex else Number.WHOLE if dtype.is_integer else Number.REAL


def _can_wait(scale: Matrix, depth_axis: int) -> bool:
    """Whether a scale is the same all along K and has no blocks across it, so that the epilogue can apply it."""
    return scale.strides[depth_axis] == 0 and scale.block[-3 - depth_axis] == 1 and scale.field is None


def broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (first, second)), strict=True))
    if any(one != other and 1 not in (one, other) for one, other in pairs):
        return None
    return tuple(other if one == 1 else one for one, other in pairs)
