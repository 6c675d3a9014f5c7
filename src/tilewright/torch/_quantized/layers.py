"""Quantised layers. Each stays an instance of the class that it had, with a `FrozenWeight` in its parameter's place."""

from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tilewright.products.matmul import Matmul
from tilewright.runtime.dispatch import run
from tilewright.torch._activations import activate
from tilewright.torch._choice import TYPES, math_for
from tilewright.torch._model_experts import has_plain_experts, matrix_names, run_experts
from tilewright.torch._modules import Linear
from tilewright.torch._operator import PLAIN_KINDS, is_watched, needs_gradient
from tilewright.torch._quantized.frozen import FrozenWeight
from tilewright.torch._quantized.operators import quantized_linear

torch.fx.wrap("quantized_linear")  # since its proxies cannot tell their types or devices

PREFIX = "quantized_"  # of the child that holds a weight, ahead of the name that the parameter had
_CONV1D = ("transformers.pytorch_utils.Conv1D", "tilewright.torch._transformers.Conv1D")
_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"  # a subclass that is known to compute the same


class QuantizedLayer(nn.Module):  # type: ignore[misc]
    plain_class: type[nn.Module]
    batch_invariant = False

    def __getattr__(self, name: str) -> Any:
        """Other code asks a weight for its type, and some for its values."""
        if (frozen := self.__dict__.get("_modules", {}).get(PREFIX + name)) is not None:
            return frozen.as_tensor()
        return super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank_layer, (self.plain_class,), self.__getstate__()


class _Projection(QuantizedLayer):
    activation: str | None = None

    def forward(self, input: Tensor) -> Tensor:
        """A model that decodes makes hundreds of these calls a token, and waits on the host.

        So nothing here goes through `__getattr__`, which is slow, and gives a compiled model guards in Python.
        """
        frozen, parameters = self._modules["quantized_weight"], self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if is_compiling() or type(input) not in PLAIN_KINDS:
            return _through_operator(self, frozen, input, bias)
        if needs_gradient(input, bias) or is_watched() or torch._C._is_any_autocast_enabled():
            return _through_operator(self, frozen, input, bias)
        if input.dtype not in TYPES or frozen._buffers["order"] is not None:
            return _through_operator(self, frozen, input, bias)
        arrays = (
            {"a": input, "b": frozen.factor()} if bias is None else {"a": input, "b": frozen.factor(), "bias": bias}
        )
        settings = ((), None, None, self.activation, math_for(input), None, self.batch_invariant, None)
        try:
            return run(Matmul, arrays, (), settings)
        except (RuntimeError, TypeError, ValueError):
            return _through_operator(self, frozen, input, bias)  # which says what is wrong in the layer's terms


def _through_operator(layer: _Projection, frozen: FrozenWeight, x: Tensor, bias: Tensor | None) -> Tensor:
    buffers = frozen._buffers
    parts = [buffers[name] for name in frozen._names]
    result = quantized_linear(x, bias, parts, frozen.format, buffers["order"], layer.batch_invariant)
    return activate(result, layer.activation)


class _Experts(QuantizedLayer):
    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Models have their own names for the ids and the weights, and only the ids are integers."""
        ids, weights = (*routing, *named.values())
        if ids.is_floating_point():
            ids, weights = weights, ids
        (first, order), (second, other) = [self._matrices(name) for name in matrix_names(self)]
        return run_experts(self, first, second, hidden_states, ids, weights, (order, other))

    def _matrices(self, name: str) -> tuple[Any, Tensor | None]:
        if (frozen := self._modules.get(PREFIX + name)) is not None:
            return frozen.quantized() if is_compiling() else frozen.factor().T, frozen.order
        return getattr(self, name).mT if self.is_transposed else getattr(self, name), None


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Of a module's own parameters, those that it could hold quantised."""
    if isinstance(module, _Experts) or has_plain_experts(module):
        return tuple(name for name in matrix_names(module) if name in module._parameters)
    is_linear = type(module) in (nn.Linear, Linear) or _path(type(module)) in (*_CONV1D, _LINEAR)
    weight = module._parameters.get("weight")
    if not is_linear or type(weight) not in PLAIN_KINDS or weight.dtype not in TYPES:
        return ()
    return ("weight",) if "forward" not in vars(module) or _wrapped_forwards(module) else ()


def is_transposed(module: nn.Module) -> bool:
    """Whether it has its weights as [..., K, N]."""
    return bool(module.is_transposed if matrix_names(module) else is_conv1d(module))


def is_conv1d(module: nn.Module) -> bool:
    return any(_path(kind) in _CONV1D for kind in type(module).__mro__)


def freeze(module: nn.Module, name: str, frozen: FrozenWeight) -> None:
    """Put a quantised weight in the place of one of `weight_names(module)`."""
    del module._parameters[name]
    module.add_module(PREFIX + name, frozen.train(module.training))
    if not isinstance(module, QuantizedLayer):
        _set_class(module, _quantized_class(module.__class__))


def thaw(module: QuantizedLayer) -> None:
    """Make it the plain layer that it was, with the quantised weights' values."""
    _set_class(module, module.plain_class)
    for name, frozen in list(module.named_children()):
        if isinstance(frozen, FrozenWeight):
            delattr(module, name)
            module.register_parameter(name.removeprefix(PREFIX), nn.Parameter(frozen.values(frozen.dtype)))


def blank_layer(plain_class: type) -> QuantizedLayer:
    """Pickles name this function, since the classes are made as they are needed."""
    return object.__new__(_quantized_class(plain_class))


@cache
def _quantized_class(plain_class: type[nn.Module]) -> type[QuantizedLayer]:
    bases = _Experts if hasattr(plain_class, "_apply_gate") else _Projection, plain_class
    return type(f"Quantized{plain_class.__name__}", bases, {"plain_class": plain_class, "__module__": __name__})


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    names, module.__class__ = _wrapped_forwards(module), kind
    vars(module).update(dict.fromkeys(names, MethodType(kind.forward, module)))


def _wrapped_forwards(module: nn.Module) -> list[str]:
    """A wrapper of `forward`, such as a hook of Hugging Face's that moves inputs, keeps the method as an attribute."""
    forward = MethodType(type(module).forward, module)
    return [name for name, each in vars(module).items() if isinstance(each, MethodType) and each == forward]


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
