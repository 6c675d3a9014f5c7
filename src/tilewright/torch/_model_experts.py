"""Our implementation of transformers' modules of experts, for its registry."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tilewright.planning.grouped import MAX_GROUPS
from tilewright.products.gated import GPT_OSS, GPT_OSS_SLOPE
from tilewright.torch._choice import LOCAL_KINDS, TUNED, TYPES, UNTUNED, standing
from tilewright.torch._experts import experts
from tilewright.torch._grouped import GROUPED
from tilewright.torch._operator import PLAIN_KINDS
from tilewright.torch._routing import combine, gather, route
from tilewright.torch._weights import flattened

IMPLEMENTATION = "tilewright"
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def matrix_names(module: nn.Module) -> tuple[str, ...]:
    """Of the two stacks of matrices in a module of experts. Any other module has none."""
    if not (hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")):
        return ()
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def has_plain_experts(module: nn.Module) -> bool:
    """Other libraries' quantised experts go by the same names, with a registry of their own."""
    stacks = [module._parameters.get(name) for name in matrix_names(module)]
    return bool(stacks) and all(
        type(each) in PLAIN_KINDS and each.dtype in TYPES and each.ndim == 3 and len(each) <= MAX_GROUPS
        for each in stacks
    )


def use_our_experts(model: nn.Module, batch_invariant: bool = False) -> None:
    """Select our implementation for each of transformers' modules of experts in a model."""
    for module in filter(has_plain_experts, model.modules()):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
        module.config._experts_implementation = IMPLEMENTATION
        module.batch_invariant = batch_invariant


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The arguments have the names by which some models pass them."""
    stacks = [getattr(module, name) for name in matrix_names(module)]
    found = standing(hidden_states.device)
    is_ours = found == TUNED or (found == UNTUNED and getattr(module, "batch_invariant", False))
    if not is_ours or len(stacks[0]) > MAX_GROUPS or type(stacks[0]) not in LOCAL_KINDS:
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    first, second = (each.mT if module.is_transposed else each for each in stacks)
    return run_experts(module, first, second, hidden_states, top_k_index, top_k_weights)


def run_experts(
    module: Any,
    first: Any,
    second: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    orders: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """On matrices of [E, N, K], plain or quantised. Column j of one with an order meets activation `order[e, j]`."""
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in matrix_names(module)]
    is_invariant = getattr(module, "batch_invariant", False)
    if (gate := _known_gate(module)) and orders[0] is None and orders[1] is None:
        gate |= {"gate_up_bias": biases[0], "down_bias": biases[1], "batch_invariant": is_invariant}
        return experts(x, first, second, ids, weights, **gate)

    routing = route(ids, count := first.shape[0])
    expert_of_row = ids.flatten()[routing.slots.flatten()].clamp(0, count - 1)

    def product(rows: Tensor, matrices: Any, bias: Tensor | None, order: Tensor | None) -> Tensor:
        plain, parts, format = flattened(matrices, "the experts")
        rows = rows if order is None else rows.gather(1, order.long()[expert_of_row])
        return GROUPED((rows, plain, bias, routing.ends), parts, format, True, "ends", is_invariant)

    rows = product(gather(x, routing), first, biases[0], orders[0])
    rows = product(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), second, biases[1], orders[1])
    if getattr(module, "has_post_expert_norm", False):
        is_used = torch.arange(rows.shape[0], device=rows.device) < routing.ends[-1]
        rows = module._apply_post_expert_norm(rows, expert_of_row).where(is_used[:, None], 0)
    return combine(rows, weights, routing).to(x.dtype)


def _known_gate(module: Any) -> dict[str, Any] | None:
    """The options of `experts` that compute the module's gate. Models override it at will, so few are recognised."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False) or "_apply_gate" in module.__dict__:
        return None
    method = type(module)._apply_gate.__qualname__
    if method == "GptOssExperts._apply_gate" and module.alpha == GPT_OSS_SLOPE:
        return {"activation": GPT_OSS, "interleaved": True, "limit": module.limit}
    if method == "_default_apply_gate" and (activation := _ACTIVATIONS.get(type(module.act_fn).__name__)):
        return {"activation": activation}
    return None
