"""The gate of an expert as an operator of its own. Training needs that, since the gradient reads its input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.fusion.experts import gate_step, halves
from tilewright.fusion.fused import fuse
from tilewright.fusion.gradient import Gradient
from tilewright.fusion.proxy import operation
from tilewright.fusion.recording import Recorder, replayed
from tilewright.products.gated import Gate
from tilewright.torch._activations import activate
from tilewright.torch._operator import Formula, Operator, are_plain, is_watched

GATE_ARGUMENTS = "str activation, float limit, bool interleaved"
_fused = fuse(gate_step)


@fuse
def _fused_gradients(both: Any, grad: Any, gate: Gate) -> list[Any]:
    """Of the gates and of the ups, in one pass."""
    graph = Gradient(recorder := Recorder(partial(gate.of, operation=operation), pair := halves(both, gate)), (0, 1))
    return replayed(graph.results, zip((*recorder.leaves, *graph.seeds), (*pair, grad), strict=True))


def _kernel(both: Tensor, *gate: Any) -> Tensor:
    return _fused(both, Gate(*gate))


def _composite(both: Tensor, activation: str, limit: float, interleaved: bool) -> Tensor:
    half = both.shape[1] // 2
    gates, ups = both.unflatten(1, (half, 2)).unbind(2) if interleaved else both.unflatten(1, (2, half)).unbind(1)
    return Gate(activation, limit).of(
        gates, ups, lambda name, x, *bounds: x.clamp(*bounds) if bounds else activate(x, name)
    )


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
            pair = _fused_gradients(both, grad, gate := Gate(*ctx.gate))
            return None, torch.stack(pair, 1 + gate.is_interleaved).flatten(1), None, None, None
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
