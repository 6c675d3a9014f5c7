"""A linear layer whose three products run in block-scaled fp8.

Each has scales for 128 values of a row on its left, and for tiles of 128 by 128 on its right, which is the pair that
Hopper's promoting mainloop holds in registers. The output's gradient is always on the left: its rows differ most.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewright.arrays.view import ALIGNMENT
from tilewright.kernels.quantize.cast_transpose import BY_ROW, BY_TILE, TILE
from tilewright.products import fp8
from tilewright.torch import _autocast
from tilewright.torch._choice import LOCAL_KINDS, TUNED, standing
from tilewright.torch._operator import is_transformed, is_watched, register_flops

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_NONE, _BY_ROW, _BY_TILE = range(3)  # an operator's names for these:
_BLOCKS = (None, BY_ROW, BY_TILE)


def suits(inputs: int, outputs: int) -> bool:
    """Narrower layers would gain nothing, and others' rows would not be aligned."""
    return all(size >= TILE and size % ALIGNMENT == 0 for size in (inputs, outputs))


def takes(x: Any, weight: Tensor, bias: Tensor | None, is_training: bool) -> bool:
    """Whatever it does not take goes the usual way, which also says what is wrong with a bad call."""
    if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided or x.shape[-1:] != weight.shape[1:]:
        return False
    if not (is_training or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))):
        return False
    for each in (x, weight) if bias is None else (x, weight, bias):
        if type(each) not in LOCAL_KINDS or each.dtype not in _TYPES or each.device != x.device:
            return False
        if each.dtype != x.dtype and not _autocast.region(x):
            return False
    return standing(x.device) == TUNED and (is_compiling() or not is_transformed())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    """Under autocast the casts read f32 as it is, so nothing is rounded twice."""
    rows, dtype = x.reshape(prod(x.shape[:-1]), x.shape[-1]), _autocast.dtype_for(x) or x.dtype
    keeps = torch.is_grad_enabled() and weight.requires_grad
    return _Fp8Linear.apply(rows, weight, bias, dtype, keeps, batch_invariant).view(*x.shape[:-1], weight.shape[0])


class _Fp8Linear(torch.autograd.Function):  # type: ignore[misc]
    """It keeps the input's transpose in fp8. The weight is cast again, since a copy would undo FSDP's sharding."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any, keeps: bool, batch_invariant: bool
    ) -> Tensor:
        codes, scales, *turned = _cast(x, _BY_ROW, _BY_TILE if keeps else _NONE)
        ctx.save_for_backward(weight, *turned)
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        return _product(codes, scales, *_cast(weight, _BY_TILE, _NONE), bias, dtype, batch_invariant)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a layer that trains in fp8 has no second derivative: use accelerate(model, fp8=False)")
        (weight, *turned), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        parts = (
            _cast(grad, _BY_ROW if for_x else _NONE, _BY_ROW if for_weight else _NONE) if for_x or for_weight else []
        )
        grad_x = _product(*parts[:2], *_cast(weight, _NONE, _BY_TILE), None, ctx.dtypes[0], False) if for_x else None
        grad_weight = _product(*parts[-2:], *turned, None, weight.dtype, False) if for_weight else None
        return grad_x, grad_weight, grad.sum(0, dtype=ctx.dtypes[1]) if for_bias else None, None, None, None


def _cast(x: Tensor, straight: int, turned: int) -> Any:
    return (torch.ops.tilewright.cast_fp8 if is_compiling() or is_watched() else _cast_kernel)(x, straight, turned)


def _product(*arguments: Any) -> Tensor:
    return (torch.ops.tilewright.fp8_matmul if is_compiling() or is_watched() else _product_kernel)(*arguments)


def _cast_kernel(x: Tensor, straight: int, turned: int) -> list[Tensor]:
    if x.stride(1) != 1 or (x.data_ptr() | x.stride(0) * x.itemsize) % ALIGNMENT or x.is_neg() or x._is_zerotensor():
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return fp8.cast(x.detach(), _BLOCKS[straight], _BLOCKS[turned])


def _product_kernel(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, invariant: bool
) -> Tensor:
    return fp8.product(a, a_scale, b, b_scale, bias=bias, out_dtype=dtype, batch_invariant=invariant)


@torch.library.custom_op("tilewright::cast_fp8", _cast_kernel, mutates_args=()).register_fake  # type: ignore[untyped-decorator]
def _(x: Tensor, straight: int, turned: int) -> list[Tensor]:
    sides = ((x.shape, _BLOCKS[straight]), (x.shape[::-1], _BLOCKS[turned]))
    shapes = (fp8.shapes_of(shape, block) for shape, block in sides if block)
    dtypes = torch.float8_e4m3fn, torch.float32
    return [x.new_empty(shape, dtype=dtype) for pair in shapes for shape, dtype in zip(pair, dtypes, strict=True)]


@torch.library.custom_op("tilewright::fp8_matmul", _product_kernel, mutates_args=()).register_fake  # type: ignore[untyped-decorator]
def _(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Any, dtype: torch.dtype, invariant: bool) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


register_flops(torch.ops.tilewright.fp8_matmul, lambda a, _, b, *others, out_val: 2 * a.numel() * b.shape[0])
