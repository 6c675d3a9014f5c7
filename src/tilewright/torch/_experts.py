"""The layer of a mixture of experts: route, the first product with its gate, the second product, and combine."""

from contextlib import suppress
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewright.fusion.experts import Experts
from tilewright.planning.grouped import MAX_GROUPS
from tilewright.products.gated import GPT_OSS, GPT_OSS_LIMIT, Gate
from tilewright.runtime.dispatch import UNREADABLE, run, run_if_ready
from tilewright.torch import _autocast
from tilewright.torch._activations import ACTIVATIONS
from tilewright.torch._choice import TYPES, math_for
from tilewright.torch._gate import GATE, GATE_ARGUMENTS
from tilewright.torch._grouped import GROUPED
from tilewright.torch._operator import Formula, Operator, check_tensor, is_watched, needs_gradient
from tilewright.torch._routing import combine, gather, route
from tilewright.torch._weights import flattened, restored

_NAMES = "x", "gate_up", "gate_up_bias", "down", "down_bias", "weights", "ids"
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
    if activation not in _GATES:
        raise ValueError(f"unknown activation {activation!r}: use one of {', '.join(_GATES)}")
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be positive, or None, not {limit!r}")
    gate = activation, float(limit or (GPT_OSS_LIMIT if activation == GPT_OSS else inf)), bool(interleaved)
    if not (is_compiling() or is_watched() or torch._C._is_any_autocast_enabled()):
        with suppress(*UNREADABLE):  # the checks below say what is wrong
            arrays = _arrays(x, _transposed(gate_up), gate_up_bias, _transposed(down), down_bias, weights, ids)
            if (result := run_if_ready(Experts, arrays, (Gate(*gate), None, math_for(x), batch_invariant))) is not None:
                return result
    (first, *of_first), (second, *of_second) = flattened(gate_up, "gate_up"), flattened(down, "down")
    _check_types(x, ids, weights, gate_up=first, down=second, gate_up_bias=gate_up_bias, down_bias=down_bias)
    _check_shapes(x, gate_up, down, ids, weights, gate_up_bias, down_bias)
    tensors = x, first, gate_up_bias, second, down_bias, weights, ids
    return _EXPERTS(tensors, *of_first, *of_second, *gate, bool(batch_invariant))


def _transposed(matrices: Any) -> Any:
    return matrices.mT if isinstance(matrices, Tensor) else matrices.T


def _arrays(*given: Any) -> dict[str, Any]:
    return {name: each for name, each in zip(_NAMES, given, strict=True) if each is not None}


class _Layer(NamedTuple):
    """The operator's arguments. A quantised stack of matrices is None, and has parts and a format."""

    x: Tensor
    gate_up: Tensor | None
    gate_up_bias: Tensor | None
    down: Tensor | None
    down_bias: Tensor | None
    weights: Tensor
    ids: Tensor
    gate_up_parts: list[Tensor]
    gate_up_format: str
    down_parts: list[Tensor]
    down_format: str
    activation: str
    limit: float
    interleaved: bool
    batch_invariant: bool

    @property
    def gate(self) -> Gate:
        return Gate(self.activation, self.limit, self.interleaved)

    @property
    def second(self) -> Any:
        """[E, I, H]."""
        return restored(self.down, self.down_parts, self.down_format, True)

    def at_once(self) -> Tensor:
        x, weights, ids = (each.contiguous() for each in (self.x, self.weights, self.ids))
        first = restored(self.gate_up, self.gate_up_parts, self.gate_up_format, True)
        arrays = _arrays(x, first, self.gate_up_bias, self.second, self.down_bias, weights, ids)
        return run(Experts, arrays, (), (self.gate, None, math_for(x), self.batch_invariant))

    def by_steps(self) -> Tensor:
        """Each is an operator with a gradient."""
        routing, options = route(self.ids, self.second.shape[0]), (True, "ends", self.batch_invariant)
        first = gather(self.x, routing), self.gate_up, self.gate_up_bias, routing.ends
        hidden = GATE((GROUPED(first, self.gate_up_parts, self.gate_up_format, *options),), *self.gate)
        rows = GROUPED((hidden, self.down, self.down_bias, routing.ends), self.down_parts, self.down_format, *options)
        return combine(rows, self.weights, routing)

    def flops(self) -> int:
        return int(6 * self.ids.numel() * prod(self.second.shape[1:]))


def _differentiate(compute: Formula, *arguments: Any) -> Tensor:
    return _Layer(*arguments).by_steps() if needs_gradient(*arguments[:6]) else compute(*arguments)


_EXPERTS = Operator(
    "experts(Tensor x, Tensor? gate_up, Tensor? gate_up_bias, Tensor? down, Tensor? down_bias, Tensor weights, "
    "Tensor ids, Tensor[] gate_up_parts, str gate_up_format, Tensor[] down_parts, str down_format, "
    f"{GATE_ARGUMENTS}, bool batch_invariant) -> Tensor",
    kernel=lambda *arguments: _Layer(*arguments).at_once(),
    shape=lambda x, *_: x.shape,
    flops=lambda *arguments: _Layer(*arguments).flops(),
    composite=lambda *arguments: _Layer(*arguments).by_steps(),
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
