"""`quantize`."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from tilewright.arrays.dtypes import as_dtype
from tilewright.formats.schemes import SCHEMES, Scheme
from tilewright.products import quantize as arrays
from tilewright.torch._modules import bypass_fused_path
from tilewright.torch._quantized.frozen import FrozenWeight
from tilewright.torch._quantized.layers import freeze, is_transposed
from tilewright.torch._quantized.portable import PortableWeight
from tilewright.torch._quantized.selection import selected

_Model = TypeVar("_Model", bound=nn.Module)


def quantize(model: _Model, weights: str = "int4", *, skip: str | Iterable[str] | None = None) -> _Model:
    """Quantise the weights of a model's linear layers and experts in place, and return the model.

    Tied weights, routers and adapters stay as they are. Quantised weights are frozen, and pass gradients through.

    Args:
        model: A module on the CPU or on GPUs.
        weights: "int4", "uint4", "nf4", "mxfp4", "nvfp4", "int8" or "fp8".
        skip: Modules to leave alone, by a part of their names, such as "lm_head", "layers.0" or "mlp.*_proj".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    places = selected(model, scheme := scheme_named(weights), skip)
    for key, (module, name) in places.items():
        check_values(getattr(module, name), key)
    for module, name in places.values():
        weight = getattr(module, name)
        freeze(module, name, FrozenWeight(rounded(weight, scheme, is_transposed(module)), weight.dtype))
    for module in model.modules():
        bypass_fused_path(module)
    if places and "transformers.core_model_loading" in sys.modules:  # as it is with any model of transformers 5
        from tilewright.torch._checkpoints.quantizer import adopt

        adopt(model)
    return model


def scheme_named(weights: str) -> Scheme:
    if not isinstance(weights, str) or weights.lower() not in SCHEMES:
        raise ValueError(f"unknown scheme {weights!r} for weights: use one of {', '.join(SCHEMES)}")
    return SCHEMES[weights.lower()]


def check_values(weight: Tensor, key: str) -> None:
    if not (weight.is_cpu or weight.is_cuda):
        raise ValueError(f"{key} is on {weight.device}: quantise a model whose weights are on the CPU or a GPU")
    if not torch.stack(torch.aminmax(weight.detach())).float().isfinite().all():
        raise ValueError(f"{key} holds NaN or Inf, or is beyond the range of f32, so it cannot be quantised")


def rounded(weight: Tensor, scheme: Scheme, is_transposed: bool) -> PortableWeight:
    format, weight = scheme.format(as_dtype(weight.dtype, "the weight")), weight.detach()
    rows = (weight.mT if is_transposed else weight).contiguous()
    # Each expert gets a tensor_scale of its own, as it has in a file.
    matrices = rows.unbind() if rows.ndim > 2 and scheme.has_tensor_scale else (rows,)
    made = [arrays.quantize(x, format.dtype, block=format.block, scale_dtype=format.scale_dtype) for x in matrices]
    data, scale, zero, tensor_scale = made[0].data, made[0].scale, made[0].zero, made[0].tensor_scale
    if rows.ndim > 2 and scheme.has_tensor_scale:
        data, scale, tensor_scale = (
            torch.stack([getattr(q, x) for q in made]) for x in ("data", "scale", "tensor_scale")
        )
    if tensor_scale is not None:
        # compressed-tensors stores the reciprocal. This moves it by an ulp at most, to a value that survives that.
        tensor_scale = torch.where((1 / tensor_scale).isfinite(), 1 / (1 / tensor_scale), tensor_scale)
    parts = {"zero": zero, "tensor_scale": tensor_scale, "scale_dtype": format.scale_dtype}
    return replace(PortableWeight.of(data, scale, format.block, format.dtype, **parts), is_transposed=is_transposed)
