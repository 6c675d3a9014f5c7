"""A grouped product whose columns pair up in a gate, as one dual GEMM: the first product of a layer of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from tilewright.arrays.view import View
from tilewright.graph.activations import ACTIVATIONS
from tilewright.graph.expression import Expression, Input, Product, apply
from tilewright.matrix import Matrix
from tilewright.problem import Gemm
from tilewright.products.grouped import GroupedMatmul
from tilewright.runtime.plan import Plan
from tilewright.symbolic import gcd
from tilewright.targets.launch import Schedule

GPT_OSS, GPT_OSS_SLOPE, GPT_OSS_LIMIT = "gpt_oss", 1.702, 7.0
_UP = "up:"  # before the name of a slot, for the second half of what that holds


class Gate(NamedTuple):
    """activation(gate) * up, of a gate that is at most `limit` and an up that is within ±`limit`."""

    activation: str  # or GPT_OSS, for gate * sigmoid(1.702 * gate) * (up + 1)
    limit: float = inf
    is_interleaved: bool = False  # gates are the even columns, and not the first half

    def of(self, gates: Any, ups: Any, operation: Callable[..., Any]) -> Any:
        """Of values of any kind, given a function that applies "clip" or an activation to those."""
        if self.limit != inf:
            gates, ups = operation("clip", gates, -inf, self.limit), operation("clip", ups, -self.limit, self.limit)
        if self.activation == GPT_OSS:
            return gates * operation("sigmoid", gates * GPT_OSS_SLOPE) * (ups + 1.0)
        return operation(self.activation, gates) * ups


def _on_expression(name: str, x: Expression, *bounds: float) -> Expression:
    if name != "clip":
        return ACTIVATIONS[name](x)
    return apply("minimum", x if bounds[0] == -inf else apply("maximum", x, bounds[0]), bounds[1])


class GatedMatmul(GroupedMatmul):
    """[T, K] by [G, K, 2N] gives [T, N]. Its first setting is the `Gate`, and the others are those of `Matmul`.

    Where the gate had better be a step of its own, it has no results, and launches nothing.
    """

    def __init__(self, views: Any, formats: Any, gate: Gate, *settings: Any) -> None:
        super().__init__(views, formats, *settings)
        whole, wide, self._gate = self.plan, self.results.pop("out"), gate
        self._width = wide.shape[-1] // 2
        b, form = whole.asked.b, whole.asked.form
        takes_dual = form.decodes_to[1] or not whole.asked.is_encoded  # only a decoded one may have scales along K
        if (
            whole.seconds < inf
            and whole.choice
            and whole.asked.k
            and takes_dual
            and all(map(self._has_halves, (b, *b.qparams)))
        ):
            out = View.contiguous(wide.dtype, (wide.shape[0], self._width), wide.device)
            self.plan = Plan(self._dual(whole.asked, out), whole.options, self.target)
            if self.plan.seconds < whole.seconds + whole.seconds_to_pass(
                wide.shape[0] * wide.shape[1] * wide.dtype.size
            ):
                self.results["out"] = out

    def _has_halves(self, matrix: Matrix) -> bool:
        """Whether no block or byte is shared by a gate and an up."""
        side = matrix.block[1]
        return side == 1 or (not self._gate.is_interleaved and self._width % side == 0)

    def _half(self, matrix: Matrix) -> tuple[Matrix, int]:
        """The gates' half, with the alignment that both have; and how many bytes further on the other starts."""
        (*steps, step), is_interleaved = matrix.strides, self._gate.is_interleaved
        shift = (1 if is_interleaved else self._width // matrix.block[1]) * step * matrix.dtype.size
        shape, strides = (*matrix.shape[:-1], self._width), (*steps, step * (1 + is_interleaved))
        return replace(matrix, shape=shape, strides=strides, alignment=gcd(matrix.alignment, shift)), shift

    def _dual(self, whole: Gemm, out: View) -> Gemm:
        self._ups = {_UP + x.slot: (x.slot, self._half(x)[1]) for x in (whole.b, *whole.b.qparams, *whole.inputs)}

        def paired(matrix: Matrix) -> Matrix:
            return replace(self._half(matrix)[0], dual=_UP + matrix.slot).with_qparams(paired)

        def sums(number: int, prefix: str) -> Expression:
            product = Product(number, None, tuple(Input(prefix + each.slot) for each in self.request.factors[2]))
            return product + Input(prefix + "bias") if "bias" in self.views else product

        inputs = [replace(self._half(x)[0], slot=prefix + x.slot) for x in whole.inputs for prefix in ("", _UP)]
        result = Matrix.of("out", out).broadcast((*whole.batch_shape, *out.shape))
        epilogue = self._gate.of(sums(0, ""), sums(1, _UP), _on_expression)
        return replace(whole, b=paired(whole.b), out=result, epilogue=epilogue, inputs=(*inputs,))

    @cached_property
    def schedule(self) -> Schedule:
        """A call passes whole arrays, since slicing a quantised one would take longer than a launch."""
        return self.plan.schedule.moved(self._ups) if self.results else Schedule(())

    hazards = ()  # the result is always new
