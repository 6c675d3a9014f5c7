"""The activations, as torch computes and differentiates them."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

_FUNCTIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
# The operator takes an index into this. DTensor's cache of shardings tells calls apart by integers, not by strings.
ACTIVATIONS = (None, *_FUNCTIONS)
# Those whose slope follows from their result, so that they can stay fused in training.
TOLD_BY_RESULT = ("relu", "sigmoid")


def code_of(activation: str | None) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}: use one of {', '.join(_FUNCTIONS)}")
    return ACTIVATIONS.index(activation)


def activate(x: Tensor, activation: str | None) -> Tensor:
    return x if activation is None else _FUNCTIONS[activation](x)


def gradient_before(activation: str, grad: Tensor, result: Tensor) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward.default(grad, result, 0)
    return torch.ops.aten.sigmoid_backward.default(grad, result)
