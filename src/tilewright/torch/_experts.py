"""The layer of a mixture of experts: route, the first product with its gate, the second product, and combine.

One token needs no routing: its ids name the matrices of both products.
"""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.planning.grouped import MAX_GROUPS
from tilewright.products.gated import GPT_OSS, GPT_OSS_LIMIT, Gate
from tilewright.torch import _autocast
from tilewright.torch._activations import ACTIVATIONS
from tilewright.torch._choice import TYPES
from tilewright.torch._gate import GATE_ARGUMENTS, GATED_PRODUCT, gated_product
from tilewright.torch._grouped import GROUPED, Arguments
from tilewright.torch._operator import Formula, Operator, check_tensor, needs_gradient
from tilewright.torch._routing import combine, combine_unsorted, gather, route
from tilewright.torch._weights import flattened, restored

_GATES = (*filter(None, ACTIVATIONS), GPT_OSS)


def experts(
    x: Tensor,
    gate_up: Any,
    down: Any,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """For each token, the weighted sum of `down @ (activation(gate) * up)` over its experts, with gradients.

    Args:
        x: [tokens, H], like the result.
        gate_up, down: [E, 2I, H] and [E, H, I]: tensors with any strides, or frozen `tw.Quantized` ones.
        ids, weights: [tokens, top]: int32 or int64, and any float type. An id outside 0 to E - 1 adds nothing.
        activation: One of `matmul`'s, or "gpt_oss" for `gate * sigmoid(1.702 * gate) * (up + 1)`.
        gate_up_bias, down_bias: [E, 2I] and [E, H].
        interleaved: Whether the gates are the even rows of `gate_up`, and not its first half.
        limit: Clamps the gate from above, and up from both sides. By default there is none, or 7 for "gpt_oss".
        batch_invariant: Make a token's bits independent of the other tokens, and of how they are routed.
    """
    (first, *of_first), (second, *of_second) = flattened(gate_up, "gate_up"), flattened(down, "down")
    _check_types(x, ids, weights, gate_up=first, down=second, gate_up_bias=gate_up_bias, down_bias=down_bias)
    _check_shapes(x, gate_up, down, ids, weights, gate_up_bias, down_bias)
    if activation not in _GATES:
        raise ValueError(f"unknown activation {activation!r}: use one of {', '.join(_GATES)}")
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be positive, or None, not {limit!r}")
    gate = activation, float(limit or (GPT_OSS_LIMIT if activation == GPT_OSS else inf)), bool(interleaved)
    tensors = x, first, gate_up_bias, second, down_bias, weights, ids
    others: tuple[Any, ...] = *of_first, *of_second, down.shape[0], *gate
    if batch_invariant or x.shape[0] != 1:
        return _Layer(*tensors, *others).routed(bool(batch_invariant))
    return _ONE_TOKEN(tensors, *others)


class _Layer(NamedTuple):
    """A quantised stack of matrices is None, and has parts and a format."""

    x: Tensor
    first: Tensor | None
    first_bias: Tensor | None
    second: Tensor | None
    second_bias: Tensor | None
    weights: Tensor
    ids: Tensor
    first_parts: list[Tensor]
    first_format: str
    second_parts: list[Tensor]
    second_format: str
    experts: int
    activation: str
    limit: float
    interleaved: bool

    def products(self, table: Tensor, holds: str, batch_invariant: bool) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The `Arguments` of each, but for its rows."""
        return (
            (self.first, self.first_bias, table, self.first_parts, self.first_format, True, holds, batch_invariant),
            (self.second, self.second_bias, table, self.second_parts, self.second_format, True, holds, batch_invariant),
        )

    def routed(self, batch_invariant: bool = False) -> Tensor:
        routing = route(self.ids, self.experts)
        first, second = self.products(routing.ends, "ends", batch_invariant)
        gate = self.activation, self.limit, self.interleaved
        hidden = GATED_PRODUCT((gather(self.x, routing), *first[:3]), *first[3:], *gate)
        return combine(GROUPED((hidden, *second[:3]), *second[3:]), self.weights, routing)

    def by_ids(self) -> Tensor:
        first, second = self.products(self.ids[0], "ids", False)
        hidden = gated_product(Arguments(self.x, *first), Gate(*self[-3:]))
        return combine_unsorted(Arguments(hidden, *second).product(), self.weights, self.ids, self.experts)

    def flops(self) -> int:
        width = restored(self.second, self.second_parts, self.second_format, False).shape[2]
        return int(6 * self.ids.numel() * self.x.shape[1] * width)


def _differentiate(compute: Formula, *arguments: Any) -> Tensor:
    return _Layer(*arguments).routed() if needs_gradient(*arguments[:6]) else compute(*arguments)


_ONE_TOKEN = Operator(
    "experts_of_token(Tensor x, Tensor? first, Tensor? first_bias, Tensor? second, Tensor? second_bias, "
    "Tensor weights, Tensor ids, Tensor[] first_parts, str first_format, Tensor[] second_parts, str second_format, "
    f"int experts, {GATE_ARGUMENTS}) -> Tensor",
    kernel=lambda *arguments: _Layer(*arguments).by_ids(),
    shape=lambda x, *_: x.shape,
    flops=lambda *arguments: _Layer(*arguments).flops(),
    composite=lambda *arguments: _Layer(*arguments).routed(),
    differentiate=_differentiate,
    casts=5,  # a router's weights keep their precision
)


def _check_types(x: Tensor, ids: Tensor, weights: Tensor, **parameters: Tensor | None) -> None:
    given = {"x": x, "ids": ids, "weights": weights} | {name: p for name, p in parameters.items() if p is not None}
    for name, each in given.items():
        check_tensor(each, name)
        if each.dtype not in (types := (torch.int32, torch.int64) if name == "ids" else TYPES):
            raise TypeError(f"{name} is {each.dtype}: use one of {', '.join([str(dtype) for dtype in types])}")
        if each.device != x.device:
            raise ValueError(f"{name} is on {each.device} but x is on {x.device}: move one of them")
        if name in parameters and each.dtype != x.dtype and not _autocast.region(x):
            raise TypeError(f"{name} is {each.dtype} but x is {x.dtype}: convert one, or use torch.autocast")


def _check_shapes(x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor, *biases: Tensor | None) -> None:
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, and needs [tokens, H]: flatten its leading axes")
    (tokens, hidden), shape = x.shape, tuple(gate_up.shape)
    if len(shape) != 3 or shape[1] % 2 or shape[2] != hidden:
        raise ValueError(f"gate_up has shape {shape}, and needs [E, 2I, H] with H = {hidden}: pass [E, H, 2I] as .mT")
    if not 0 < (count := shape[0]) <= MAX_GROUPS:
        raise ValueError(f"there are {count} experts, and a layer takes 1 to {MAX_GROUPS}")
    if ids.ndim != 2 or ids.shape[0] != tokens:
        raise ValueError(f"ids has shape {tuple(ids.shape)}, and needs [tokens, top] with {tokens} tokens")
    for name, each, axes, wanted in (
        ("down", down, "[E, H, I]", (count, hidden, shape[1] // 2)),
        ("weights", weights, "[tokens, top]", tuple(ids.shape)),
        ("gate_up_bias", biases[0], "[E, 2I]", shape[:2]),
        ("down_bias", biases[1], "[E, H]", (count, hidden)),
    ):
        if each is not None and tuple(each.shape) != wanted:
            raise ValueError(f"{name} has shape {tuple(each.shape)}, and needs {axes}, which is {wanted}")
