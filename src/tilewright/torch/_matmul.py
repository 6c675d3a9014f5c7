"""The product as an operator, and its gradient."""

from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from tilewright.arrays.view import View
from tilewright.products import matmul as products
from tilewright.runtime.dispatch import run
from tilewright.torch import _autocast, _sharding
from tilewright.torch._activations import ACTIVATIONS, TOLD_BY_RESULT, activate, code_of, gradient_before
from tilewright.torch._choice import TUNED, TYPES, math_for, standing, takes_product
from tilewright.torch._operator import (
    PLAIN_KINDS,
    Formula,
    Operator,
    apply_saving_first,
    check_alike,
    check_tensor,
    is_watched,
    needs_gradient,
)


def matmul(a: Tensor, b: Tensor, *, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(a @ b + bias)`, with gradients. Shapes follow `torch.matmul`, and `bias` broadcasts to the result.

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "sigmoid".
    """
    if (result := _plain_product(a, b, bias, activation, False)) is not None:
        return result
    check_tensor(a, "a")
    check_tensor(b, "b")
    check_tensor(bias, "bias", optional=True)
    if takes_product(a, b, bias):
        return _product(a, b, bias, activation)
    return _composite(a, b, bias, code_of(activation))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """What is left to torch reaches it as `linear`, which is all that some kinds of weight implement."""
    if (result := _plain_product(x, weight, bias, activation, True)) is not None:
        return result
    check_tensor(x, "input")
    if takes_product(x, weight, bias):
        if not is_compiling() and (device := _autocast.region(x)):
            weight = _autocast.cached_cast(weight, device)  # its transpose is a new tensor each time
        return _product(x, weight.t(), bias, activation)
    return activate(functional.linear(x, weight, bias), activation)


class _Linear(products.Matmul):
    """b is passed as a weight is kept, which spares each call its transpose."""

    def __init__(self, views: dict[str, View], *rest: Any) -> None:
        if len((weight := views["b"]).shape) > 2:
            raise ValueError("a weight has at most two axes")
        super().__init__(views | {"b": replace(weight, shape=weight.shape[::-1], strides=weight.strides[::-1])}, *rest)


def _plain_product(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, is_linear: bool) -> Tensor | None:
    """For plain tensors that need no gradient. A model that decodes makes hundreds a token, and waits on the host.

    None for a call that has to go the long way, which also says what is wrong with a bad one.
    """
    if is_compiling() or type(a) not in PLAIN_KINDS or type(b) not in PLAIN_KINDS:
        return None
    if (dtype := a.dtype) is not b.dtype or dtype not in TYPES or standing(a.device) != TUNED:
        return None
    if bias is not None and (type(bias) not in PLAIN_KINDS or bias.dtype is not dtype):
        return None
    if needs_gradient(a, b, bias) or is_watched() or torch._C._is_any_autocast_enabled():
        return None
    arrays = {"a": a, "b": b} if bias is None else {"a": a, "b": b, "bias": bias}
    try:
        settings = ((), None, None, activation, math_for(a), None, False, None)
        return run(_Linear if is_linear else products.Matmul, arrays, (), settings)
    except (RuntimeError, TypeError, ValueError):
        return None


def _product(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    code = code_of(activation)
    if code and _sharding.splits_last_axis(a):
        # An activation needs whole sums. Adding them up moves less than gathering the factors would.
        return activate(_MATMUL((a, b, bias), 0), activation)
    return _MATMUL((a, b, bias), code)


def _kernel(a: Tensor, b: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    check_alike(a, "a", b=b, bias=bias)
    return products.matmul(a, b, bias=bias, activation=ACTIVATIONS[activation], math=math_for(a))


def _shape(a: Tensor, b: Tensor, bias: Tensor | None, activation: int) -> tuple[int, ...]:
    check_alike(a, "a", b=b, bias=bias)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        shapes = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
        raise ValueError(f"{shapes}, so a's columns do not match b's rows: transpose or reshape one of them")
    batch = a.shape[:-2] if b.ndim <= 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # which is slow
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if bias is not None and bias.shape != shape[-1:] and torch.broadcast_shapes(bias.shape, shape) != shape:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, which does not broadcast to the result's {shape}")
    return shape


def _flops(a: Tensor, *others: Any) -> int:
    depth: int = a.shape[-1]
    return 2 * prod(_shape(a, *others)) * depth


def _composite(a: Tensor, b: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    if bias is None:
        result = a @ b
    elif b.ndim == 2 and bias.shape == b.shape[1:]:
        result = functional.linear(a, b.t(), bias)  # which fuses the bias
    else:
        product = a @ b
        result = product + bias.to(product.dtype).expand_as(product)
    return activate(result, ACTIVATIONS[activation])


def _differentiate(compute: Formula, a: Tensor, b: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    if ACTIVATIONS[activation] in TOLD_BY_RESULT or (activation and not needs_gradient(a, b, bias)):
        return _Matmul.apply(compute, a, b, bias, activation)
    return activate(apply_saving_first(_Matmul, _shape, compute, a, b, bias, 0), ACTIVATIONS[activation])


class _Matmul(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Formula, a: Tensor, b: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        result = compute(a, b, bias, activation)
        _, for_a, for_b, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None, result if activation else None)
        ctx.activation, ctx.shapes = ACTIVATIONS[activation], (a.shape, b.shape, None if bias is None else bias.shape)
        ctx.b_is_transposed = for_b and b.ndim == 2 and b.stride(0) == 1
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, result), (a_shape, b_shape, bias_shape) = ctx.saved_tensors, ctx.shapes
        _, for_a, for_b, for_bias, _ = ctx.needs_input_grad
        if ctx.activation:
            grad = gradient_before(ctx.activation, grad, result)
        grad_bias = grad.sum_to_size(bias_shape) if for_bias else None
        # From here on a vector is a matrix: one row if it is a, one column if it is b.
        if b_is_vector := len(b_shape) == 1:
            grad, b = grad.unsqueeze(-1), b.unsqueeze(-1) if for_a else None
        if len(a_shape) == 1:
            grad, a = grad.unsqueeze(-2), a.unsqueeze(0) if for_b else None
        grad_a = matmul(grad, b.transpose(-1, -2)).sum_to_size(a_shape) if for_a else None
        grad_b = None
        if for_b:
            grad_b = _gradient_of_b(a, grad, len(b_shape) <= 2, ctx.b_is_transposed)
            grad_b = (grad_b.squeeze(-1) if b_is_vector else grad_b).sum_to_size(b_shape)
        return None, grad_a, grad_b, grad_bias, None


def _gradient_of_b(a: Tensor, grad: Tensor, is_shared: bool, is_transposed: bool) -> Tensor:
    if is_shared and a.ndim > 2 and _sharding.folds_into_rows(a) and _sharding.folds_into_rows(grad):
        rows = prod(a.shape[:-1])  # so that the sum over the batch is part of the product's own
        a, grad = a.reshape(rows, a.shape[-1]), grad.reshape(rows, grad.shape[-1])
    if is_transposed:  # autograd would copy a weight's gradient if it did not lie as the weight does
        return matmul(grad.transpose(-1, -2), a).transpose(-1, -2)
    return matmul(a.transpose(-1, -2), grad)


_MATMUL = Operator(
    "matmul(Tensor a, Tensor b, Tensor? bias, int activation) -> Tensor",
    kernel=_kernel,
    shape=_shape,
    flops=_flops,
    composite=_composite,
    differentiate=_differentiate,
)
_sharding.register(_MATMUL.overload, _sharding.product_rules)
