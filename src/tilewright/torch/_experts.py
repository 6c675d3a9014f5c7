"""The layer of a mixture of experts: route, the first product with its gate, the second product, and combine."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from tilewright.planning.grouped import MAX_GROUPS
from tilewright.products.gated import GPT_OSS, GPT_OSS_LIMIT
from tilewright.torch import _autocast
from tilewright.torch._activations import ACTIVATIONS
from tilewright.torch._choice import TYPES
from tilewright.torch._gate import GATED_PRODUCT
from tilewright.torch._grouped import GROUPED
from tilewright.torch._operator import check_tensor
from tilewright.torch._routing import combine, gather, route
from tilewright.torch._weights import flattened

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
    options = True, True, bool(batch_invariant)  # weights are transposed, and the table holds ends

    routing = route(ids, gate_up.shape[0])
    hidden = GATED_PRODUCT((gather(x, routing), first, gate_up_bias, routing.ends), *of_first, *options, *gate)
    rows = GROUPED((hidden, second, down_bias, routing.ends), *of_second, *options)
    return combine(rows, weights, routing)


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
