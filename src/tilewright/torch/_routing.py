"""Tokens on their way to their experts and back, as operators. `kernels/routing.py` says what their words mean.

Gathering, combining and the slots' dot products are the three derivatives of one sum, of each slot's weight times the
dot product of its token and its row. So each has the other two for its gradients.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.products.routing import MoveRows, Route
from tilewright.runtime.dispatch import run
from tilewright.torch._operator import Formula, Operator


class Routing(NamedTuple):
    slots: Tensor  # [tokens, top], though it goes by rows
    places: Tensor  # [tokens, top]
    ends: Tensor  # [experts]


def route(ids: Tensor, experts: int) -> Routing:
    table, count = _ROUTE((ids,), experts), 2 * ids.numel()
    slots, places = table[:count].view(2, *ids.shape).unbind()
    return Routing(slots, places, table[count:])


def gather(x: Tensor, routing: Routing) -> Tensor:
    """Each row's token."""
    return _GATHER((x, None, routing.slots, routing.places))


def combine(rows: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Each token's weighted rows, added in the order of its slots."""
    return _COMBINE((rows, weights, routing.slots, routing.places))


def _routed(ids: Tensor, experts: int) -> Tensor:
    keys, slots = ids.where((ids >= 0) & (ids < experts), experts).flatten().sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=ids.device), right=True)
    rows = torch.arange(slots.shape[0], device=ids.device).where(keys < experts, -1)
    return torch.cat([slots.where(keys < experts, -1), slots.scatter(0, slots, rows), ends]).to(ids.dtype)


_ROUTE = Operator(
    "route(Tensor ids, int experts) -> Tensor",
    kernel=lambda ids, experts: run(Route, {"ids": ids.contiguous()}, (), (None, experts)),
    shape=lambda ids, experts: (2 * ids.numel() + experts,),
    flops=lambda *_: 0,
    composite=_routed,
    differentiate=lambda compute, *arguments: compute(*arguments),
)


def _launched(kind: str, table: Tensor, **given: Tensor | None) -> Tensor:
    arrays = {name: each.contiguous() for name, each in {**given, "table": table}.items() if each is not None}
    return run(MoveRows, arrays, (), (None, kind))


def _picked(lines: Tensor, table: Tensor, step: int = 1) -> Tensor:
    """[tokens, top, ...], with zeros for an entry of -1."""
    picked = lines[table.clamp(min=0) // step]
    return picked.where((table >= 0).view(*table.shape, *[1] * (lines.ndim - 1)), 0)


def _gathered(x: Tensor, weights: Tensor | None, slots: Tensor, places: Tensor) -> Tensor:
    rows = _picked(x, slots, max(slots.shape[1], 1))
    return (rows if weights is None else rows * _picked(weights.flatten(), slots)[..., None]).flatten(0, 1).to(x.dtype)


def _combined(rows: Tensor, weights: Tensor | None, slots: Tensor, places: Tensor) -> Tensor:
    terms = _picked(rows, places)
    return (terms if weights is None else terms * weights.where(places >= 0, 0)[..., None]).sum(1).to(rows.dtype)


def _dotted(like: Tensor, x: Tensor, rows: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    return (_picked(rows, places) * x[:, None]).sum(2).where(places >= 0, 0).to(like.dtype)


class _Move(torch.autograd.Function):  # type: ignore[misc]
    """Gathering or combining."""

    @staticmethod
    def forward(
        ctx: Any, gathers: bool, compute: Formula, source: Tensor, weights: Tensor | None, *tables: Tensor
    ) -> Tensor:
        ctx.save_for_backward(source if ctx.needs_input_grad[3] else None, weights, *tables)
        ctx.gathers = gathers
        return compute(source, weights, *tables)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (source, weights, *tables), (_, _, for_source, for_weights, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        back, both = (_COMBINE, (source, grad)) if ctx.gathers else (_GATHER, (grad, source))
        grad_source = back((grad, weights, *tables)) if for_source else None
        return None, None, grad_source, _DOT((weights.detach(), *both, *tables)) if for_weights else None, None, None


class _Dot(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Formula, like: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(*others)
        return compute(like, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rows, *tables = ctx.saved_tensors
        return None, None, _COMBINE((rows, grad, *tables)), _GATHER((x, grad, *tables)), None, None


_GATHER = Operator(
    "gather_rows(Tensor x, Tensor? weights, Tensor slots, Tensor places) -> Tensor",
    kernel=lambda x, weights, slots, _: _launched("gather", slots, source=x, weights=weights),
    shape=lambda x, weights, slots, _: (slots.numel(), x.shape[1]),
    flops=lambda *_: 0,
    composite=_gathered,
    differentiate=partial(_Move.apply, True),
    casts=1,  # a router's weights keep their precision
)
_COMBINE = Operator(
    "combine_rows(Tensor rows, Tensor? weights, Tensor slots, Tensor places) -> Tensor",
    kernel=lambda rows, weights, _, places: _launched("combine", places, source=rows, weights=weights),
    shape=lambda rows, weights, _, places: (places.shape[0], rows.shape[1]),
    flops=lambda *_: 0,
    composite=_combined,
    differentiate=partial(_Move.apply, False),
    casts=1,
)
_DOT = Operator(
    "dot_rows(Tensor like, Tensor x, Tensor rows, Tensor slots, Tensor places) -> Tensor",
    kernel=lambda like, x, rows, _, places: _launched("dot", places, source=rows, tokens=x, weights=like),
    shape=lambda like, *_: like.shape,
    flops=lambda *_: 0,
    composite=_dotted,
    differentiate=_Dot.apply,
    casts=0,
)
