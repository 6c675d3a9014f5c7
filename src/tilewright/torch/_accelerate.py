"""Putting our layers into a model that exists."""

import sys
import warnings
from types import MethodType
from typing import TypeVar

from torch import nn

from tilewright.torch import _fp8
from tilewright.torch._model_experts import use_our_experts
from tilewright.torch._modules import Linear, bypass_fused_path
from tilewright.torch._quantized.layers import QuantizedLayer
from tilewright.torch._quantized.selection import is_adapter, is_router

_Model = TypeVar("_Model", bound=nn.Module)
_Swaps = dict[type[nn.Module], type[nn.Module]]  # from a class to our subclass of it
_NAMES_SHOWN = 3
_WRAPPED = "base_layer"  # what peft's adapters call the layer that they add to
_FOLLOWED = "_tilewright_batch_invariant"


def accelerate(model: _Model, *, batch_invariant: bool = False, fp8: bool = False) -> _Model:
    """Run a model's linear layers and experts on our kernels wherever those are faster, and return the model.

    A fixed rule leaves the other products to torch, and `coverage` shows which. The state dict, tied weights, hooks and
    optimisers stay as they are, and peft's adapters that are added later are reached too. A warning names the linear
    layers that cannot be, such as subclasses, which may compute something else.

    Args:
        model: Any module. Its `nn.Linear` layers, and transformers' `Conv1D` and experts, are changed in place.
        batch_invariant: Run all their products on our kernels, so that a row's bits do not depend on the other rows.
        fp8: Train its `nn.Linear` layers with block-scaled fp8 in all three products. The output layer, routers,
            adapters and narrow layers keep their types, as does inference in eval mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for name, option in {"batch_invariant": batch_invariant, "fp8": fp8}.items():
        if not isinstance(option, bool):
            raise TypeError(f"{name} must be True or False, not {option!r}")
    _reach(model, batch_invariant)
    if not _choose_for_fp8(model, fp8) and fp8:
        reason = "it takes nn.Linear layers whose sides are multiples of 16, from 128 up"
        warnings.warn(f"tw.torch.accelerate found no layer to train in fp8: {reason}", stacklevel=2)
    for wrapper in model.modules():
        if _is_reached(wrapper._modules.get(_WRAPPED)):
            _follow(wrapper, batch_invariant)
    use_our_experts(model, batch_invariant)
    if left := _left_to_torch(model, _swaps()):
        warnings.warn(f"tw.torch.accelerate leaves to torch {'; '.join(left)}", stacklevel=2)
    return model


def _swaps() -> _Swaps:
    swaps: _Swaps = {nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from tilewright.torch._transformers import Conv1D

        swaps[Conv1D.__bases__[0]] = Conv1D
    return swaps


def _reach(model: nn.Module, batch_invariant: bool) -> None:
    swaps = _swaps()
    for module in model.modules():
        bypass_fused_path(module)
        if type(module) in swaps:
            _swap(module, swaps[type(module)])
            module._is_selective = True
        if isinstance(module, (*swaps.values(), QuantizedLayer)):
            vars(module)["batch_invariant"] = batch_invariant


def _choose_for_fp8(model: nn.Module, fp8: bool) -> bool:
    """Whether any layer is chosen. Logits and a router's choices would show the rounding most."""
    heads = [each.get_output_embeddings() for each in model.modules() if fp8 and hasattr(each, "get_output_embeddings")]
    layers = {path: each for path, each in model.named_modules() if isinstance(each, Linear)}
    for path, layer in layers.items():
        is_suited = fp8 and layer not in heads and _fp8.suits(layer.in_features, layer.out_features)
        layer._trains_in_fp8 = is_suited and not (is_router(model, path) or is_adapter(model, path))
    return any(each._trains_in_fp8 for each in layers.values())


def _is_reached(layer: nn.Module | None) -> bool:
    return isinstance(layer, (*_swaps().values(), QuantizedLayer)) and "batch_invariant" in vars(layer)


def _follow(adapter: nn.Module, batch_invariant: bool) -> None:
    """Have the layers that are put into it from now on accelerated too."""
    for module in adapter.modules():
        if module is adapter or isinstance(module, nn.ModuleDict):
            vars(module)[_FOLLOWED] = batch_invariant


@nn.modules.module.register_module_module_registration_hook  # type: ignore[untyped-decorator]
def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft wraps a layer, and then fills the wrapper's dictionaries with layers of its own."""
    if child is None:
        return
    if name == _WRAPPED and _is_reached(child):
        _follow(parent, child.batch_invariant)
    elif _FOLLOWED in vars(parent) and name != _WRAPPED:
        _reach(child, batch_invariant := vars(parent)[_FOLLOWED])
        _follow(child, batch_invariant)


def _swap(module: nn.Module, kind: type[nn.Module]) -> None:
    """A wrapper of `forward`, such as an offloading hook of Hugging Face's, keeps the old method as an attribute."""
    old = MethodType(type(module).forward, module)
    module.__class__ = kind
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value == old:
            vars(module)[name] = MethodType(kind.forward, module)


def why_unreached(module: nn.Module) -> str | None:
    """For a linear layer that is not ours."""
    if type(module) in (swaps := _swaps()):
        return "it has not been accelerated"
    reason = None if isinstance(module, nn.TransformerEncoder) else _reason(module, swaps)
    return reason and f"accelerate cannot reach {reason}"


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
