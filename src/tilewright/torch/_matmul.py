"""The product as an operator, and its gradient."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from tilewright.products import matmul as products
from tilewright.torch import _autocast, _sharding
from tilewright.torch._activations import ACTIVATIONS, TOLD_BY_RESULT, activate, code_of, gradient_before
from tilewright.torch._choice import math_for, takes_product
from tilewright.torch._operator import (
    Formula,
    Operator,
    apply_saving_first,
    check_alike,
    check_tensor,
    needs_gradient,
)


def through_operator(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    is_linear: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """The way that serves every tensor, tracer and mode. With `is_linear`, b is a weight of [N, K]."""
    check_tensor(a, "input" if is_linear else "a")
    check_tensor(b, "b")
    check_tensor(bias, "bias", optional=True)
    if not takes_product(a, b, bias, batch_invariant):
        return by_torch(a, b, bias, activation, is_linear)
    if is_linear:
        if not is_compiling() and (device := _autocast.region(a)):
            b = _autocast.cached_cast(b, device)  # its transpose is a new tensor each time
        b = b.t()
    operator, code = _INVARIANT_MATMUL if batch_invariant else _MATMUL, code_of(activation)
    if code and _sharding.splits_last_axis(a):
        # An activation needs whole sums. Adding them up moves less than gathering the factors would.
        return activate(operator((a, b, bias), 0), activation)
    return operator((a, b, bias), code)


def by_torch(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, is_linear: bool) -> Tensor:
    """A layer's product reaches it as `linear`, which is all that some kinds of weight implement."""
    if is_linear:
        return activate(functional.linear(a, b, bias), activation)
    return _composite(a, b, bias, code_of(activation))


def _kernel(a: Tensor, b: Tensor, bias: Tensor | None, activation: int, batch_invariant: bool) -> Tensor:
    check_alike(a, "a", b=b, bias=bias)
    options: Any = {"activation": ACTIVATIONS[activation], "math": math_for(a), "batch_invariant": batch_invariant}
    return products.matmul(a, b, bias=bias, **options)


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
        grad_a = through_operator(grad, b.transpose(-1, -2), None).sum_to_size(a_shape) if for_a else None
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
        return through_operator(grad.transpose(-1, -2), a, None).transpose(-1, -2)
    return through_operator(a.transpose(-1, -2), grad, None)


def _operator(name: str, batch_invariant: bool) -> Operator:
    operator = Operator(
        f"{name}(Tensor a, Tensor b, Tensor? bias, int activation) -> Tensor",
        kernel=partial(_kernel, batch_invariant=batch_invariant),
        shape=_shape,
        flops=_flops,
        composite=_composite,
        differentiate=_differentiate,
    )
    _sharding.register(operator.overload, _sharding.product_rules)
    return operator


_MATMUL, _INVARIANT_MATMUL = _operator("matmul", False), _operator("invariant_matmul", True)
