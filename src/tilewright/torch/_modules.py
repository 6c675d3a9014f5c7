"""The layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from tilewright.torch import _fp8
from tilewright.torch._activations import activate, code_of
from tilewright.torch._choice import trains_as_fast_on_torch
from tilewright.torch._interaction import checked_options, dot_interaction
from tilewright.torch._warm import product

# torch.fx, which torchrec's pipelines use, records these as calls: its proxies cannot tell their types or devices.
torch.fx.wrap("product")
torch.fx.wrap("dot_interaction")


class Linear(nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with the bias and an activation in the product's own kernel.

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "sigmoid".
    """

    activation: str | None = None
    batch_invariant = _is_selective = _trains_in_fp8 = False  # as `accelerate` sets them

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: str | None = None,
    ) -> None:
        code_of(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        try:  # `self.weight` takes a Python call, after a failed look-up
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # as after pruning, and under FSDP
            weight, bias = self.weight, self.bias
        if self._trains_in_fp8 and _fp8.takes(input, weight, bias, self.training):
            return activate(_fp8.linear(input, weight, bias, self.batch_invariant), self.activation)
        is_plain = self._is_selective and not (self.batch_invariant or self.activation or is_compiling())
        if is_plain and trains_as_fast_on_torch(weight):
            return functional.linear(input, weight, bias)
        return product(input, weight, bias, self.activation, True, self.batch_invariant, self._is_selective)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


def bypass_fused_path(parent: nn.Module) -> None:
    """In eval mode, torch's encoder layer hands its layers' weights to one operator instead of calling them."""
    if isinstance(parent, nn.TransformerEncoderLayer):
        parent.activation_relu_or_gelu = 0  # which nothing else reads


@nn.modules.module.register_module_module_registration_hook  # type: ignore[untyped-decorator]
def _on_adoption(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """Some parents take any `nn.Linear` to be linear."""
    if not isinstance(layer, Linear):
        return
    bypass_fused_path(parent)
    # peft's adapters add to their base layer's output, but for the one that adds to its weight.
    if layer.activation and name == "base_layer" and type(parent).__name__ != "ParamWrapper":
        raise TypeError(
            f"an adapter's term would be added after this tw.torch.Linear's {layer.activation}: "
            "make the activation a layer of its own, or name the weight in LoraConfig's target_parameters"
        )


class DotInteraction(nn.Module):  # type: ignore[misc]
    """DLRM's interaction of a dense [batch, dim] with a sparse [batch, features, dim], as `tw.dot_interaction` has it.

    `order` has no default, since the wrong one would permute the columns that the next layer was trained on.
    It is "upper" for torchrec's `InteractionArch`, and "lower" for the original DLRM and for NVIDIA's.
    """

    def __init__(self, *, order: str, diagonal: bool = False, pad_to: int = 1) -> None:
        super().__init__()
        self.pad_to, self.order, self.diagonal = checked_options(pad_to, order, diagonal)

    def forward(
        self,
        dense: Tensor | None = None,
        sparse: Tensor | None = None,
        *,
        dense_features: Tensor | None = None,
        sparse_features: Tensor | None = None,
    ) -> Tensor:
        """torchrec's DLRM passes the two by the longer names."""
        if (dense is None) == (dense_features is None) or (sparse is None) == (sparse_features is None):
            raise TypeError("DotInteraction takes two tensors: dense, [batch, dim], and sparse, [batch, features, dim]")
        dense, sparse = dense_features if dense is None else dense, sparse_features if sparse is None else sparse
        return dot_interaction(dense, sparse, order=self.order, diagonal=self.diagonal, pad_to=self.pad_to)

    def extra_repr(self) -> str:
        return f"order={self.order!r}, diagonal={self.diagonal}, pad_to={self.pad_to}"
