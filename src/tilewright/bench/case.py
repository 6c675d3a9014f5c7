"""A problem to measure, described without its arrays."""

from dataclasses import dataclass, replace
from math import comb, prod
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype, result_type
from tilewright.arrays.view import CPU, Device, View
from tilewright.bench import memory
from tilewright.bench.operands import Terms
from tilewright.formats.format import Format
from tilewright.graph.activations import silu
from tilewright.graph.expression import Product
from tilewright.planning.request import Request, Scaling, kind_of
from tilewright.problem import Gemm

LAYOUTS = ("NN", "NT", "TN", "TT")


@dataclass(frozen=True)
class Storage:
    """How an operand lies in memory: as lines of `length` elements that start `leading` apart."""

    dtype: DType
    lines: tuple[int, ...]  # the batch, if there is one, and the lines in a matrix
    length: int
    leading: int
    transposed: bool = False
    stride: int | None = None  # from one matrix to the next, if they do not just follow each other

    @property
    def step(self) -> int:
        return prod(self.lines[-1:]) * self.leading if self.stride is None else self.stride

    @property
    def elements(self) -> int:
        """That it spans."""
        return max(prod(self.lines[:-1]) - 1, 0) * self.step + prod(self.lines[-1:]) * self.leading

    @property
    def values(self) -> int:
        """That it holds, also where matrices overlap."""
        return prod(self.lines) * self.length

    def view(self, device: Device) -> View:
        shape = (*self.lines, self.length)
        strides = (self.step, self.leading, 1)[-len(shape) :]
        if self.transposed:
            shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (shape, strides))
        return View(self.dtype, shape, strides, device)

    def carve(self, flat: Any) -> Any:
        """The operand at the start of a flat NumPy or torch array."""
        view = self.view(CPU)
        return memory.strided(flat, view.shape, view.strides)


@dataclass(frozen=True)
class Case:
    """`batch` products of [m, k] by [k, n]. Layouts are row-major: NT is `a @ w.T`."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "f32"  # of the factors
    layout: str = "NN"
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    op: str = "matmul"
    group: str = ""
    origin: str = ""

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"unknown layout '{self.layout}': use one of {', '.join(LAYOUTS)}")
        for name, operand in (("lda", "a"), ("ldb", "b"), ("ldc", "out")):
            if (stored := self.storage[operand]).leading < stored.length:
                raise ValueError(
                    f"{name} is {stored.leading}, but in layout {self.layout} "
                    f"each stored row of {operand} has {stored.length} elements"
                )

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype} {self.layout}"

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (f"*{self.batch}" if self.batch > 1 else "")

    @property
    def is_interaction(self) -> bool:
        """Then it is `batch` samples of m features of dim k. Its flops are the whole square's, as rocWMMA counts."""
        return self.op in ("forward", "backward")

    @property
    def element(self) -> DType:
        return as_dtype(self.dtype, "the problem")

    @property
    def result(self) -> DType:
        """The type of `out`, and of the bias."""
        return result_type(self.element, self.element)

    @property
    def terms(self) -> Terms:
        return Terms(activation="gelu_tanh" if self.op == "bias_gelu" else None)

    @property
    def storage(self) -> dict[str, Storage]:
        """By the names in `OperandSet`. An interaction's x is a; backward, grad is b, grad_x out and grad_dense c."""
        if self.is_interaction:
            x, width = Storage(self.element, (self.batch, self.m), self.k, self.k), self.k + comb(self.m, 2)
            flat, dense = (Storage(self.element, (self.batch,), length, length) for length in (width, self.k))
            if self.op == "backward":
                return {"a": x, "b": flat, "out": x, "c": dense}
            return {"a": x, "b": Storage(self.element, (), 0, 0), "out": flat}

        def matrix(dtype: DType, rows: int, columns: int, leading: int | None, order: str) -> Storage:
            lines, length = (rows, columns) if order == "N" else (columns, rows)
            batch = (self.batch,) if self.batch > 1 else ()
            return Storage(dtype, (*batch, lines), length, leading or length, order == "T")

        return {
            "a": matrix(self.element, self.m, self.k, self.lda, self.layout[0]),
            "b": matrix(self.element, self.k, self.n, self.ldb, self.layout[1]),
            "out": matrix(self.result, self.m, self.n, self.ldc, "N"),
            **({"up": matrix(self.element, self.k, self.n, self.ldb, self.layout[1])} if self.op == "swiglu" else {}),
            **({"bias": Storage(self.result, (), self.n, self.n)} if self.op == "bias_gelu" else {}),
        }

    @property
    def flops(self) -> int:
        products = 2 if self.op == "swiglu" else 1
        return (8 if self.element.is_complex else 2) * products * self.batch * self.m * self.n * self.k

    @property
    def traffic(self) -> int:
        """The bytes that any kernel must move: each operand once."""
        return sum(min(each.values, each.elements) * each.dtype.size for each in self.storage.values())

    def request(self, device: Device) -> Request:
        """What the planner would see of freshly allocated operands."""
        views, terms = {name: each.view(device) for name, each in self.storage.items()}, self.terms
        factors, scalings = [], []
        for name, block, conjugated in zip("ab", terms.blocks, terms.conjugated, strict=True):
            view, scale = views[name], views.get(f"{name}_scale")
            factors.append(replace(view, dtype=view.dtype.conjugate) if conjugated else view)
            scalings.append(Scaling(scale, Format(view.dtype, scale.dtype, block, (1, 1))) if scale else None)
        addends = views.get("c"), views.get("bias")
        scalars = kind_of(terms.alpha), kind_of(terms.beta) or None
        return Request(
            factors[0], factors[1], views["out"], *addends, *scalars, None, terms.activation, (scalings[0], scalings[1])
        )

    def problem(self, device: Device) -> Gemm:
        asked = self.request(device).problem
        if self.op == "swiglu":
            return replace(asked, b=replace(asked.b, dual="c"), epilogue=silu(Product(0)) * Product(1))
        if not self.terms.pointer_arrays:
            return asked
        a, b, out, *inputs = (
            replace(each, strides=(1, *each.strides[1:]), alignment=each.dtype.size, indirect=True)
            for each in asked.matrices
        )
        return replace(asked, a=a, b=b, out=out, inputs=tuple(inputs))
