"""The product with a frozen quantised weight as an operator, and the weight's values as another."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.products.matmul import matmul
from tilewright.torch._choice import TYPES, math_for
from tilewright.torch._operator import Formula, Operator, apply_saving_first, check_tensor
from tilewright.torch._weights import restored


@torch.library.custom_op("tilewright::dequantize", mutates_args=())  # type: ignore[untyped-decorator]
def dequantize(parts: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return restored(None, parts, format, False).dequantize(dtype)


@dequantize.register_fake  # type: ignore[untyped-decorator]
def _(parts: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(restored(None, parts, format, False).shape, dtype=dtype)


def quantized_linear(
    x: Tensor, bias: Tensor | None, parts: list[Tensor], format: str, order: Tensor | None, batch_invariant: bool
) -> Tensor:
    """The activations are gathered by torch, whose gradient then scatters them back."""
    check_tensor(x, "input")
    if order is not None and x.shape[-1:] == order.shape:
        x = x.index_select(-1, order)
    return _QUANTIZED_MATMUL((x, bias), parts, format, True, batch_invariant)


def _shape(x: Tensor, bias: Tensor | None, parts: list[Tensor], format: str, transposes: bool, _: bool) -> Any:
    depth, width = restored(None, parts, format, transposes).shape
    if x.dtype not in TYPES:
        raise TypeError(f"the input is {x.dtype}, but a quantised layer takes f16, bf16, f32 or f64")
    if x.shape[-1:] != (depth,):
        raise ValueError(f"the input has shape {tuple(x.shape)}, but this layer takes {depth} features")
    if x.device != parts[0].device:
        raise ValueError(f"the input is on {x.device} but the layer is on {parts[0].device}: move one of them")
    return *x.shape[:-1], width


def _kernel(x: Tensor, bias: Tensor | None, parts: list[Tensor], format: str, transposes: bool, invariant: bool) -> Any:
    shape = _shape(x, bias, parts, format, transposes, invariant)
    if x.is_meta:
        return x.new_empty(shape)
    weight = restored(None, parts, format, transposes)
    return matmul(x, weight, bias=bias, math=math_for(x), batch_invariant=invariant)


def _composite(x: Tensor, bias: Tensor | None, parts: list[Tensor], format: str, transposes: bool, _: bool) -> Tensor:
    weight = dequantize(parts, format, x.dtype)
    return functional.linear(x, weight if transposes else weight.T, bias if bias is None else bias.to(x.dtype))


class _QuantizedMatmul(torch.autograd.Function):  # type: ignore[misc]
    """It keeps nothing but the weight."""

    @staticmethod
    def forward(ctx: Any, compute: Formula, x: Tensor, bias: Tensor | None, parts: list[Tensor], *rest: Any) -> Tensor:
        ctx.save_for_backward(*parts)
        ctx.options = rest
        return compute(x, bias, parts, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (format, transposes, invariant), (_, for_x, for_bias, *_) = ctx.options, ctx.needs_input_grad
        grad_x = None
        if for_x:
            grad_x = _QUANTIZED_MATMUL((grad, None), [*ctx.saved_tensors], format, not transposes, invariant)
        return None, grad_x, grad.sum_to_size(grad.shape[-1]) if for_bias else None, None, None, None, None


_QUANTIZED_MATMUL = Operator(
    "quantized_matmul(Tensor x, Tensor? bias, Tensor[] parts, str format, bool transposes, bool batch_invariant) "
    "-> Tensor",
    kernel=_kernel,
    shape=_shape,
    flops=lambda x, *others: 2 * prod(_shape(x, *others)) * x.shape[-1],
    composite=_composite,
    differentiate=lambda compute, *arguments: apply_saving_first(_QuantizedMatmul, _shape, compute, *arguments),
)
