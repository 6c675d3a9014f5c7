"""The gate of an expert as an operator: as a step of its own, and as the epilogue of a grouped product."""

from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.fusion.fused import fuse
from tilewright.fusion.gradient import Gradient
from tilewright.fusion.recording import Recorder, replayed
from tilewright.products.gated import GPT_OSS, GPT_OSS_SLOPE, Gate, GatedMatmul
from tilewright.products.grouped import GroupedMatmul
from tilewright.torch import _grouped
from tilewright.torch._activations import activate
from tilewright.torch._operator import Formula, Operator, are_plain, check_alike, is_watched, needs_gradient

GATE_ARGUMENTS = "str activation, float limit, bool interleaved"


def _halves(both: Any, gate: Gate) -> tuple[Any, Any]:
    half = both.shape[1] // 2
    return (both[:, 0::2], both[:, 1::2]) if gate.is_interleaved else (both[:, :half], both[:, half:])


def _gated(gates: Any, ups: Any, gate: Gate) -> Any:
    if gate.limit != inf:
        gates, ups = ops.clip(gates, -inf, gate.limit), ops.clip(ups, -gate.limit, gate.limit)
    if gate.activation == GPT_OSS:
        return gates * ops.sigmoid(gates * GPT_OSS_SLOPE) * (ups + 1)
    return getattr(ops, gate.activation)(gates) * ups


@fuse
def _fused(both: Any, gate: Gate) -> Any:
    """torch's own activations can round an element by where it lies, which batch invariance forbids."""
    return _gated(*_halves(both, gate), gate)


@fuse
def _fused_gradients(both: Any, grad: Any, gate: Gate) -> list[Any]:
    """Of the gates and of the ups, in one pass."""
    halves = _halves(both, gate)
    graph = Gradient(recorder := Recorder(partial(_gated, gate=gate), halves), (0, 1))
    return replayed(graph.results, zip((*recorder.leaves, *graph.seeds), (*halves, grad), strict=True))


def _kernel(both: Tensor, *gate: Any) -> Tensor:
    return _fused(both, Gate(*gate))


def _composite(both: Tensor, activation: str, limit: float, interleaved: bool) -> Tensor:
    half = both.shape[1] // 2
    gates, ups = both.unflatten(1, (half, 2)).unbind(2) if interleaved else both.unflatten(1, (2, half)).unbind(1)
    if limit != inf:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    if activation == GPT_OSS:
        return gates * torch.sigmoid(gates * GPT_OSS_SLOPE) * (ups + 1)
    return activate(gates, activation) * ups


class _Gate(torch.autograd.Function):  # type: ignore[misc]
    """It keeps only its input, and works the activation out again."""

    @staticmethod
    def forward(ctx: Any, compute: Formula, both: Tensor, *gate: Any) -> Tensor:
        ctx.save_for_backward(both)
        ctx.gate = gate
        return compute(both, *gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (both,), is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        if not (is_recorded or is_watched()) and are_plain((both, grad)):
            halves = _fused_gradients(both, grad, gate := Gate(*ctx.gate))
            return None, torch.stack(halves, 1 + gate.is_interleaved).flatten(1), None, None, None
        with torch.enable_grad():
            both = both if is_recorded else both.detach().requires_grad_()
            (grad,) = torch.autograd.grad(_composite(both, *ctx.gate), both, grad, create_graph=is_recorded)
        return None, grad, None, None, None


GATE = Operator(
    f"gate(Tensor both, {GATE_ARGUMENTS}) -> Tensor",
    kernel=_kernel,
    shape=lambda both, *_: (both.shape[0], both.shape[1] // 2),
    flops=lambda *_: 0,
    composite=_composite,
    differentiate=_Gate.apply,
)


def gated_product(given: _grouped.Arguments, gate: Gate) -> Tensor:
    """The kernels alone."""
    check_alike(given.a, "a", b=given.b, bias=given.bias)
    # Whether one launch pays depends on the number of rows, and its sums are not rounded ahead of the gate.
    result = None if given.batch_invariant else given.run(GatedMatmul, gate)
    return _fused(given.run(GroupedMatmul), gate) if result is None else result


def _product_shape(*arguments: Any) -> tuple[int, ...]:
    rows, columns = _grouped.shape_of(*arguments[:-3])
    return rows, columns // 2


def _differentiate_product(compute: Formula, *arguments: Any) -> Tensor:
    """The gradient needs the gate's input, so training takes two steps."""
    if not needs_gradient(*arguments[:3]):
        return compute(*arguments)
    return GATE((_grouped.GROUPED(arguments[:4], *arguments[4:-3]),), *arguments[-3:])


GATED_PRODUCT = Operator(
    f"gated_grouped_matmul({_grouped.ARGUMENTS}, {GATE_ARGUMENTS}) -> Tensor",
    kernel=lambda *arguments: gated_product(_grouped.Arguments(*arguments[:-3]), Gate(*arguments[-3:])),
    shape=_product_shape,
    flops=lambda *arguments: _grouped.flops_of(*arguments[:-3]),
    composite=lambda *arguments: _composite(_grouped.composite(*arguments[:-3]), *arguments[-3:]),
    differentiate=_differentiate_product,
)
