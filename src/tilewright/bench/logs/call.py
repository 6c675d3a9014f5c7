"""One product in the vendors' terms, and the case that repeats it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan, trunc
from typing import Any, NamedTuple

import numpy as np

from tilewright.arrays.dtypes import DType, as_dtype, f32
from tilewright.arrays.view import Device
from tilewright.bench.case import Case, Storage
from tilewright.bench.logs.flags import DTYPES, Flags, UnreadableError
from tilewright.bench.operands import Terms
from tilewright.formats.format import SCALE_TYPES, WHOLE, Block, scale_shape
from tilewright.problem import Gemm, Triangle

SUITE_OPS = ("swiglu", "forward", "backward")  # the suites' rows that are more than one product


class LoggedCall(NamedTuple):
    """D = activation(alpha * op(A) @ op(B) + beta * C + bias). A tuple, since a log may hold 100,000 of them."""

    m: int
    n: int
    k: int
    batch: int
    trans_a: str
    trans_b: str
    lda: int
    ldb: int
    ldc: int
    ldd: int
    stride_a: int
    stride_b: int
    stride_c: int
    stride_d: int
    a_type: str
    b_type: str
    c_type: str
    d_type: str
    compute_type: str
    alpha: complex
    beta: complex
    function: str
    math: str = "default"
    bias: str = ""  # its length: "m" or "n"
    bias_type: str = ""
    activation: str = ""
    scale_a: str = ""  # "scalar", "vector", or a block across by along K with its type, as in "1x32:e8m0"
    scale_b: str = ""
    order: str = "column"  # or "row", from a table of shapes
    notes: str = ""  # what was logged but is not repeated
    groups: tuple["LoggedCall", ...] = ()  # all those of a grouped call, whose other fields are then the first one's
    uplo: str = ""  # the triangle of a syrk, herk or gemmt: "U" or "L"

    def __str__(self) -> str:
        return f"{self.shape} {self.types} {self.trans_a}{self.trans_b}"

    @property
    def shape(self) -> str:
        """With the range of each size that differs among groups."""
        sizes = zip(*(each[:3] for each in self.products), strict=True)
        ranges = ("..".join(map(str, dict.fromkeys((min(each), max(each))))) for each in sizes)
        return "x".join(ranges) + (f"*{self.batch}" if self.batch != 1 else "")

    @property
    def products(self) -> tuple["LoggedCall", ...]:
        return self.groups or (self,)

    @property
    def types(self) -> str:
        a, b, d = (DTYPES[name].name for name in (self.a_type, self.b_type, self.d_type))
        return a + f"*{b}" * (b != a) + f">{d}" * (d != a)

    @property
    def work(self) -> int:
        return sum(x.batch * x.m * x.n * x.k for x in self.products)

    @property
    def extras(self) -> str:
        """What tells it from a plain product of the same shape."""
        layout = [
            (f"{name}={given}", given != least and (self.has_strides or name.startswith("ld")))
            for name, given, least in zip(self._fields[6:14], self[6:14], self._packed, strict=True)
            if name[-1] != "d" or given != getattr(self, name[:-1] + "c")
        ]
        words = [
            (f"groups={len(self.groups)}", self.groups),
            (f"alpha={self.alpha:g}", self.alpha != 1),
            (f"beta={self.beta:g}", self.beta != 0),
            ("bias", self.bias),
            (self.activation, self.activation),
            ("scaled", self.scale_a or self.scale_b),
            (self.math, self.math != "default"),
            (self.function, self.function in SUITE_OPS),
            (f"{self.function} {self.uplo}", self.uplo),
            ("pointers", self.has_pointer_arrays),
            *layout,
        ]
        return " ".join(word for word, applies in words if applies)

    @property
    def _packed(self) -> tuple[int, ...]:
        shapes = stored_shapes(self.m, self.n, self.k, self.trans_a, self.trans_b, self.order)
        strides = (leading * lines for leading, (_, lines) in zip(self[6:10], shapes, strict=True))
        return *(max(length, 1) for length, _ in shapes), *strides

    @property
    def has_pointer_arrays(self) -> bool:
        return self.function.startswith("gemm_batched")

    @property
    def has_strides(self) -> bool:
        """Whether they mean anything."""
        return self.batch > 1 and not self.has_pointer_arrays

    @property
    def c_lies_as_d(self) -> bool:
        strides = not self.has_strides or self.stride_c == self.stride_d
        return strides and (self.c_type, self.ldc) == (self.d_type, self.ldd)

    def record(self) -> dict[str, Any]:
        """For JSON, which has no complex numbers."""
        parts = {"alpha": self.alpha.real, "alphai": self.alpha.imag, "beta": self.beta.real, "betai": self.beta.imag}
        record = self._asdict() | parts | {"groups": [each.record() for each in self.groups]}
        # A table of shapes has no place for groups or a triangle, and refuses these ops rather than run another.
        return record | ({"op": "grouped_gemm"} if self.groups else {"op": self.function} if self.uplo else {})

    def by_rows(self) -> "LoggedCall":
        """The same memory read row by row holds Dᵀ = op(B)ᵀ @ op(A)ᵀ."""
        if self.order == "row":
            return self
        pairs = (("m", "n"), ("a_type", "b_type"), *((f"{x}a", f"{x}b") for x in ("trans_", "ld", "stride_", "scale_")))
        traded = {one: getattr(self, other) for pair in pairs for one, other in (pair, pair[::-1])}
        bias, uplo = {"m": "n", "n": "m", "": ""}[self.bias], {"U": "L", "L": "U", "": ""}[self.uplo]
        return self._replace(**traded, bias=bias, uplo=uplo, order="row")

    def case(self, *, in_place: bool = True) -> "LoggedCase":
        """No log says whether C is D. Where it may be, `in_place` spares the peers a copy."""
        if groups := tuple(each.case(in_place=in_place) for each in self.groups if each.m * each.n):
            return replace(max(groups, key=lambda each: each.flops), groups=groups)
        x = self.by_rows()
        layout = (x.trans_a + x.trans_b).replace("C", "T")
        is_plain = (x.alpha, x.beta, x.batch, x.scale_a, x.scale_b) == (1, 0, 1, "", "")
        is_uniform = x.a_type == x.b_type == x.d_type == x.bias_type and DTYPES[x.a_type].size > 1
        has_fused_peer = is_plain and is_uniform and (x.bias, x.activation) == ("n", "gelu_tanh")
        op = x.function if x.function in SUITE_OPS else "bias_gelu" if has_fused_peer else "matmul"
        sizes, dtype = (x.m, x.n, x.k, x.batch), DTYPES[x.a_type].name
        return LoggedCase(*sizes, dtype, layout, x.lda, x.ldb, x.ldd, op, call=x, in_place=in_place and x.c_lies_as_d)


@dataclass(frozen=True, kw_only=True)
class LoggedCase(Case):
    """A case with all that only a log can say."""

    call: LoggedCall  # by rows
    in_place: bool
    groups: tuple["LoggedCase", ...] = ()  # those with a result. The other fields are then the largest one's.

    @property
    def flops(self) -> int:
        whole = sum(each.flops for each in self.groups) if self.groups else super().flops
        return whole * (self.n + 1) // (2 * self.n) if self.call.uplo and self.n else whole

    def problem(self, device: Device) -> Gemm:
        problem = super().problem(device)
        return replace(problem, triangle=Triangle(self.call.uplo == "U")) if self.call.uplo else problem

    @property
    def traffic(self) -> int:
        return sum(each.traffic for each in self.groups) if self.groups else super().traffic

    @property
    def result(self) -> DType:
        return DTYPES[self.call.d_type]

    @cached_property
    def terms(self) -> Terms:
        x = self.call
        alpha, beta = map(self._as_computed, (x.alpha, x.beta))
        blocks = _scaling(x.scale_a)[0], (block := _scaling(x.scale_b)[0]) and (block[1], block[0])
        a, b = (each == "C" and self.element.is_complex and x.function != "matmul" for each in (x.trans_a, x.trans_b))
        in_place = self.in_place and beta != 0
        return Terms(alpha, beta, x.activation or None, blocks, (a, b), in_place, x.has_pointer_arrays)

    def _as_computed(self, scalar: complex) -> complex:
        """The tools cast alpha and beta to the compute type: an int8 product takes 1.1 as 1."""
        if self.call.d_type == "i32_r":
            return trunc(scalar.real)
        return float(np.float16(scalar.real)) if self.call.compute_type == "f16_r" else scalar

    @cached_property
    def storage(self) -> dict[str, Storage]:
        x = self.call
        batch = (x.batch,) * (x.batch != 1 or x.has_pointer_arrays)
        shapes = stored_shapes(x.m, x.n, x.k, x.trans_a, x.trans_b, x.order)
        found = {}
        for name, letter, order, (length, lines) in zip(_OPERANDS, "abcd", self.layout + "NN", shapes, strict=True):
            dtype, leading = DTYPES[getattr(x, f"{letter}_type")], getattr(x, f"ld{letter}")
            stride = getattr(x, f"stride_{letter}") if x.has_strides else None
            found[name] = Storage(dtype, (*batch, lines), length, leading, order == "T", stride)
        if not self.terms.beta:
            del found["c"]
        if self.op == "swiglu":
            found["up"] = found["b"]
        if x.bias:
            rows, length = ((), x.n) if x.bias == "n" else ((x.m,), 1)
            found["bias"] = Storage(DTYPES[x.bias_type], rows, length, length)
        for name, scale, across in (("a_scale", x.scale_a, x.m), ("b_scale", x.scale_b, x.n)):
            if scale:
                block, dtype = _scaling(scale)
                count, depth = scale_shape((across, x.k), block)
                found[name] = Storage(dtype, (count,), depth, depth, transposed=name == "b_scale")
        return found


_OPERANDS = ("a", "b", "c", "out")


def _scaling(scale: str) -> tuple[Block | None, DType]:
    """The block, as across K by along K, and the type of its scale."""
    if scale in ("", "scalar", "vector"):
        return {"": None, "scalar": (WHOLE, WHOLE), "vector": (1, WHOLE)}[scale], f32
    block, _, dtype = scale.partition(":")
    across, along = map(int, block.split("x"))
    return (across, along), as_dtype(dtype, "a scale", SCALE_TYPES)


def stored_shapes(m: int, n: int, k: int, trans_a: str, trans_b: str, order: str) -> list[tuple[int, int]]:
    """For A, B, C and D: the length of a stored column or row, and how many there are."""
    shapes = [(m, k) if trans_a == "N" else (k, m), (k, n) if trans_b == "N" else (n, k), (m, n), (m, n)]
    return shapes if order == "column" else [(columns, rows) for rows, columns in shapes]


def scalar(flags: Flags, name: str, default: float, d_type: str, compute_type: str) -> complex:
    """NaN means zero: the tools use it to test that the term's matrices are not read."""
    real, imaginary = flags.real(name, default), flags.real(name + "i", 0) if DTYPES[d_type].is_complex else 0
    if isnan(real) or isnan(imaginary):
        return 0.0
    limit = _LIMITS.get("i32_r" if d_type == "i32_r" else compute_type, _LIMITS["f32_r"])
    for option, part in ((name, real), (name + "i", imaginary)):
        if abs(part) > limit:
            raise UnreadableError(f"{option} is {part:g}, which the compute type {compute_type} cannot hold")
    return complex(real, imaginary) if imaginary else real


_LIMITS = {name: DTYPES[name].largest for name in ("f16_r", "f32_r", "f64_r", "f64_c", "i32_r")}


def settled(call: LoggedCall) -> LoggedCall:
    """Without the strides that mean nothing, so that two ways of logging a call give the same one."""
    return call if call.has_strides else call._replace(stride_a=0, stride_b=0, stride_c=0, stride_d=0)


def results_overlap(length: int, lines: int, leading: int, stride: int, batch: int) -> bool:
    """They may follow each other, or lie side by side as the heads of attention do."""
    follow = stride >= (lines - 1) * leading + length
    side_by_side = stride >= length and (batch - 1) * stride + length <= leading
    return batch > 1 and 0 not in (length, lines) and not follow and not side_by_side
