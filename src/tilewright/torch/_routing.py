"""Tokens on their way to their experts and back. No step waits for the device, and no sum uses atomics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.fusion.fused import fuse
from tilewright.torch._operator import Formula, Operator

_TERMS = 16  # of a sum, that one fused kernel has arguments for


class Routing(NamedTuple):
    """A slot is one of a token's choices. Rows are the slots sorted by expert, with those that have none last."""

    slots: Tensor  # [rows]: the slot of each row, as an index into the flattened ids
    places: Tensor  # [tokens, top]: the row of each slot
    ends: Tensor  # [experts]: where each one's rows end
    is_used: Tensor  # [tokens, top]: whether the slot has an expert


def route(ids: Tensor, experts: int) -> Routing:
    is_used = (ids >= 0) & (ids < experts)
    keys = ids.where(is_used, experts).flatten().to(torch.int16)  # a radix sort's passes go by the bits
    keys, slots = keys.sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=ids.device), right=True)
    places = slots.scatter(0, slots, torch.arange(slots.shape[0], device=ids.device))
    return Routing(slots, places.view(ids.shape), ends, is_used)


def gather(x: Tensor, routing: Routing) -> Tensor:
    """Each row's token."""
    return _GATHER((x, routing.slots, routing.places))


def combine(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Each token's weighted rows, added in the order of its slots. Rows without an expert must be zeros."""
    return _COMBINE((rows, weights.where(routing.is_used, 0), routing.slots, routing.places))


def _gathered(x: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, slots // places.shape[1])


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Formula, x: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(slots, places)
        return compute(x, slots, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _COMBINE((grad, None, *ctx.saved_tensors)), None, None


_GATHER = Operator(
    "gather_rows(Tensor x, Tensor slots, Tensor places) -> Tensor",
    kernel=_gathered,
    shape=lambda x, slots, _: (slots.shape[0], x.shape[1]),
    flops=lambda *_: 0,
    composite=_gathered,
    differentiate=_Gather.apply,
)


def _by_slot(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape)


@fuse
def _added(total: Any, terms: Any, weights: Any, slots: range, dtype: Any) -> Any:
    """The terms of these slots, after those in `total`."""
    for slot in slots:
        term = terms[:, slot] if weights is None else terms[:, slot] * weights[:, slot, None]
        total = term if total is None else total + term
    return total.astype(dtype)


def _combine_kernel(rows: Tensor, weights: Tensor | None, slots: Tensor, places: Tensor) -> Tensor:
    """torch's own sum picks its order by the shape, which would tie a token's bits to the batch."""
    if not rows.numel():
        return rows.new_zeros(places.shape[0], rows.shape[1])
    terms, top, total = _by_slot(rows, places), places.shape[1], None
    for start in range(0, top, _TERMS):
        dtype = rows.dtype if start + _TERMS >= top else torch.promote_types(rows.dtype, torch.float32)
        total = _added(total, terms, weights, range(start, min(start + _TERMS, top)), dtype)
    return total


def _combine_composite(rows: Tensor, weights: Tensor | None, slots: Tensor, places: Tensor) -> Tensor:
    terms = _by_slot(rows, places)
    return (terms if weights is None else terms * weights[..., None]).sum(1).to(rows.dtype)


class _Combine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Formula, rows: Tensor, weights: Tensor | None, *routing: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weights, *routing)
        return compute(rows, weights, *routing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, slots, places), (_, for_rows, for_weights, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad, grad_weights = _GATHER((grad, slots, places)), None
        if for_weights:
            grad_weights = (grad * rows).sum(1, dtype=torch.promote_types(weights.dtype, rows.dtype))[places]
        if for_rows and weights is not None:
            grad = (grad * weights.flatten()[slots, None]).to(grad.dtype)
        return None, grad if for_rows else None, grad_weights, None, None


_COMBINE = Operator(
    "combine_rows(Tensor rows, Tensor? weights, Tensor slots, Tensor places) -> Tensor",
    kernel=_combine_kernel,
    shape=lambda rows, weights, slots, places: (places.shape[0], rows.shape[1]),
    flops=lambda *_: 0,
    composite=_combine_composite,
    differentiate=_Combine.apply,
    casts=1,  # a router's weights keep their precision
)
