"""Putting our layers into a model that exists."""

import sys
import warnings
from types import MethodType
from typing import TypeVar

from torch import nn

from tilewright.torch._model_experts import use_our_experts
from tilewright.torch._modules import Linear, bypass_fused_path
from tilewright.torch._quantized.layers import QuantizedLayer

_Model = TypeVar("_Model", bound=nn.Module)
_Swaps = dict[type[nn.Module], type[nn.Module]]  # from a class to our subclass of it
_NAMES_SHOWN = 3


def accelerate(model: _Model) -> _Model:
    """Make each `torch.nn.Linear` and each `Conv1D` of transformers in a model use our kernels, and return the model.

    The state dict, tied weights, hooks and optimisers stay as they are. A warning names the linear layers whose
    products stay with torch, such as subclasses, which may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    swaps: _Swaps = {nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from tilewright.torch._transformers import Conv1D

        swaps[Conv1D.__bases__[0]] = Conv1D
    for module in model.modules():
        bypass_fused_path(module)
        if type(module) in swaps:
            _swap(module, swaps[type(module)])
    use_our_experts(model)
    if left := _left_to_torch(model, swaps):
        warnings.warn(f"tw.torch.accelerate leaves to torch {'; '.join(left)}", stacklevel=2)
    return model


def _swap(module: nn.Module, kind: type[nn.Module]) -> None:
    """A wrapper of `forward`, such as an offloading hook of Hugging Face's, keeps the old method as an attribute."""
    old = MethodType(type(module).forward, module)
    module.__class__ = kind
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value == old:
            vars(module)[name] = MethodType(kind.forward, module)


def _left_to_torch(model: nn.Module, swaps: _Swaps) -> list[str]:
    """A phrase for each reason, with the first few layers that it holds for."""
    names: dict[str, list[str]] = {}
    uncalled = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if module not in uncalled and (reason := _reason(module, swaps)):
            names.setdefault(reason, []).append(name or "the model")
    if not names and not any(isinstance(each, tuple(swaps)) for each in model.modules()):
        return ["the whole model, which has no nn.Linear"]
    return [f"{reason} ({_first_few(each)})" for reason, each in names.items()]


def _reason(module: nn.Module, swaps: _Swaps) -> str | None:
    if isinstance(module, nn.MultiheadAttention):
        return "the projections of nn.MultiheadAttention"
    if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
        return "padded batches in eval mode, unless enable_nested_tensor=False"
    if isinstance(module, QuantizedLayer):
        return None
    kind: type[nn.Module] = type(module)
    if not issubclass(kind, tuple(swaps.values())):
        return f"the subclass {kind.__name__}" if issubclass(kind, tuple(swaps)) else None
    ours, own = MethodType(module.__class__.forward, module), vars(module)
    if "forward" in own and ours not in (each for each in own.values() if isinstance(each, MethodType)):
        return "layers whose forward has been replaced"
    return None


def _first_few(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
