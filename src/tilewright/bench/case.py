"""A problem to measure, described without its arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import comb, prod
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype, bf16, e4m3, f16, f32, i16, i32, result_type, u8
from tilewright.arrays.view import ALIGNMENT, CPU, Device, View
from tilewright.bench import memory
from tilewright.bench.operands import Terms
from tilewright.bench.routing import group_sizes, routed
from tilewright.formats.format import CHUNK, Format, scale_shape
from tilewright.formats.schemes import SCHEMES
from tilewright.graph.activations import silu
from tilewright.graph.expression import Product
from tilewright.integers import ceil_div, round_up
from tilewright.planning.grouped import MAX_GROUPS, GroupedRequest
from tilewright.planning.request import Request, Scaling, kind_of
from tilewright.problem import Gemm

LAYOUTS = ("NN", "NT", "TN", "TT")
BLOCK_FP8 = "block_fp8"  # activations in the format below, by a weight of the fp8 scheme
FP8_ACTIVATIONS = Format(e4m3, f32, (1, 128), (1, 1))
WEIGHT_OPS = (*SCHEMES, BLOCK_FP8)
GROUPED, GROUPED_GRADIENT = GROUPED_OPS = "grouped", "grouped_gradient"
TRAINING = "experts_training"
EXPERT_SCHEMES = {f"experts_{name}": SCHEMES[name] for name in ("int4", "mxfp4")}
EXPERT_OPS = ("experts", TRAINING, *EXPERT_SCHEMES)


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
    """`batch` products of [m, k] by [k, n]. Layouts are row-major: NT is `a @ w.T`.

    Where `op` is one of `WEIGHT_OPS`, b is a prepacked weight of that scheme, and `dtype` is the type of a.
    In `GROUPED_OPS`, m rows are routed to `batch` groups. The gradient is that of the groups' weights of [n, k].
    In `EXPERT_OPS`, m tokens of size k each go to the `top` of `batch` experts, whose intermediate size is n.
    """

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
    top: int = 1
    hot: bool = False  # whether one group has half of all rows, or one expert half of all tokens

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"unknown layout '{self.layout}': use one of {', '.join(LAYOUTS)}")
        if self.weight_format:
            self._check_weight(self.weight_format)
        if self.is_routed and (self.lda or self.ldb or self.ldc or self.batch > MAX_GROUPS):
            raise ValueError(f"{self.op} takes at most {MAX_GROUPS} groups, and no leading dimension")
        for name, operand in (("lda", "a"), ("ldb", "b"), ("ldc", "out")):
            if (stored := self.storage[operand]).leading < stored.length:
                raise ValueError(
                    f"{name} is {stored.leading}, but in layout {self.layout} "
                    f"each stored row of {operand} has {stored.length} elements"
                )

    def _check_weight(self, format: Format) -> None:
        as_dtype(self.dtype, f"the activations of {self.op}", (e4m3,) if self.op == BLOCK_FP8 else (f16, bf16, f32))
        if (self.layout, self.batch, self.lda, self.ldb, self.ldc) != ("NT", 1, None, None, None):
            raise ValueError(f"{self.op} is one product in layout NT, and takes no batch or leading dimension")
        if self.k % (depth := format.scale_block[1]):
            raise ValueError(f"{self.op} has blocks of {depth} along K, so k must be a multiple of that, not {self.k}")

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype} {self.layout}"

    @property
    def weight_format(self) -> Format | None:
        """Of a quantised b as [N, K], before it is prepacked."""
        scheme = SCHEMES.get("fp8" if self.op == BLOCK_FP8 else self.op)
        return scheme and scheme.format(self.element)

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (f"*{self.batch}" if self.batch > 1 else "")

    @property
    def is_interaction(self) -> bool:
        """Then it is `batch` samples of m features of dim k. Its flops are the whole square's, as rocWMMA counts."""
        return self.op in ("forward", "backward")

    @property
    def is_routed(self) -> bool:
        return self.op in GROUPED_OPS or self.op in EXPERT_OPS

    @cached_property
    def sizes(self) -> list[int]:
        """The rows of each group, or the tokens of each expert."""
        if self.op in GROUPED_OPS:
            return group_sizes(self.m, self.batch, self.top, self.hot)
        ids, _ = routed(self.m, self.batch, self.top, self.hot)
        return [int((ids == expert).sum()) for expert in range(self.batch)]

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
        if self.weight_format:
            return self._weight_storage(self.weight_format)

        if self.is_routed:
            return self._grouped_storage()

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

    def _grouped_storage(self) -> dict[str, Storage]:
        """A dense product's, with a batch of the matrix that is not cut. A layer of experts has one such product's."""
        sizes, own = (
            ((self.n, self.k, self.m), "out") if self.op == GROUPED_GRADIENT else ((self.m, self.n, self.k), "b")
        )
        dense = Case(*sizes, dtype=self.dtype, layout=self.layout).storage
        return dense | {own: replace(dense[own], lines=(self.batch, *dense[own].lines))}

    def _weight_storage(self, format: Format) -> dict[str, Storage]:
        """By slot, with b as [N, K]. The activations' scales run along M, as cuBLAS wants them."""

        def matrix(dtype: DType, rows: int, columns: int) -> Storage:
            return Storage(dtype, (rows,), columns, columns)

        blocks = scale_shape((self.n, self.k), format.block)
        found = {
            "a": matrix(self.element, self.m, self.k),
            "b": matrix(u8 if format.dtype.is_packed else format.dtype, self.n, self.k // format.packing[1]),
            "out": matrix(self.result, self.m, self.n),
            "b.scale": matrix(format.scale_dtype, *blocks),
        }
        if format.zero_dtype:
            found["b.zero"] = matrix(format.zero_dtype, *blocks)
        if self.op == BLOCK_FP8:
            found["a.scale"] = replace(matrix(f32, blocks[1], self.m), transposed=True)
        elif SCHEMES[self.op].has_tensor_scale:
            found["b.tensor_scale"] = matrix(f32, 1, 1)
        return found

    @property
    def flops(self) -> int:
        products = 2 if self.op == "swiglu" else 1
        if self.op in EXPERT_OPS:
            products = self.top * (9 if self.op == TRAINING else 3)
        products *= 1 if self.is_routed else self.batch
        return (8 if self.element.is_complex else 2) * products * self.m * self.n * self.k

    @property
    def traffic(self) -> int:
        """The bytes that any kernel must move: each operand once, but for the weights of groups without rows."""
        size, unused = self.element.size, self.sizes.count(0) if self.is_routed else 0
        if self.op not in EXPERT_OPS:
            held = sum(min(each.values, each.elements) * each.dtype.size for each in self.storage.values())
            return held - unused * self.n * self.k * size * (self.op == GROUPED)
        expert, tokens = 3 * self.n * self.k * size, 2 * self.m * self.k * size
        if scheme := EXPERT_SCHEMES.get(self.op):
            format = scheme.format(self.element)
            expert = 3 * self.n * self.k // 2 + 3 * self.n * self.k // format.scale_block[1] * format.scale_dtype.size
        forward = (self.batch - unused) * expert + tokens
        return 2 * forward + self.batch * expert if self.op == TRAINING else forward

    def request(self, device: Device) -> Request:
        """What the planner would see of freshly allocated operands."""
        views, terms = {name: each.view(device) for name, each in self.storage.items()}, self.terms
        if self.weight_format:
            b, of_b = _prepacked_transpose(views, self.weight_format)
            of_a = Scaling(views["a.scale"], FP8_ACTIVATIONS) if self.op == BLOCK_FP8 else None
            return Request(views["a"], b, views["out"], None, None, kind_of(1), None, None, None, (of_a, of_b))
        if self.is_routed:
            fields = views["a"], views["b"], views["out"], None, None, kind_of(1), None, None, None, (None, None)
            return GroupedRequest(*fields, table=View.contiguous(i32, (self.batch,), device), table_name="ends")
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


def _prepacked_transpose(views: dict[str, View], format: Format) -> tuple[View, Scaling]:
    """Given the views of a weight's parts, by slot. It is what the planner sees of `prepack(weight).T`."""
    data, scale, zero = views["b"], views["b.scale"], views.get("b.zero")
    (n, _), k = data.shape, views["a"].shape[1]
    if data.device != CPU:
        format = format._replace(is_prepacked=True, padding=-k % (CHUNK // 2 * format.packing[1]))

    def turned(qparam: View) -> View:
        if not format.is_prepacked or format.scale_block[0] > 1:
            return replace(qparam, shape=qparam.shape[::-1], strides=qparam.strides[::-1])
        fields = format.fields(qparam.dtype)[1]
        dtype = qparam.dtype if fields == 1 else {2: i16, 4: i32}[fields * qparam.dtype.size]
        return View(
            dtype, (ceil_div(qparam.shape[1], fields), n), (round_up(n, ALIGNMENT // dtype.size), 1), data.device
        )

    values = View(format.dtype, (k, n), (1, (k + format.padding) // format.packing[1]), data.device)
    tensor_scale = View(f32, (), (), data.device) if "b.tensor_scale" in views else None
    return values, Scaling(turned(scale), format.transposed, zero and turned(zero), tensor_scale)
