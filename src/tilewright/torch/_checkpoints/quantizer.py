"""The hooks through which transformers loads, saves and dequantises a model with our layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, ConversionOps, MergeModulelist, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.formats.schemes import Scheme
from tilewright.torch._checkpoints import own
from tilewright.torch._checkpoints.saving import saved
from tilewright.torch._checkpoints.transit import InTransit
from tilewright.torch._model_experts import matrix_names
from tilewright.torch._quantized.frozen import FrozenWeight
from tilewright.torch._quantized.layers import QuantizedLayer, freeze, is_conv1d, is_transposed, thaw, weight_names
from tilewright.torch._quantized.portable import VERSION, PortableWeight
from tilewright.torch._quantized.quantizing import check_values, rounded


class Loading(ConversionOps):  # type: ignore[misc]
    """Takes each weight that is to be quantised as transformers reads it, and puts it in its layer."""

    def __init__(self, scheme: Scheme | None, sizes: Callable[[nn.Module], Mapping[str, float]]) -> None:
        """`sizes` gives the bytes that an element of each such weight will take, by the parameter's name."""
        self.scheme, self.sizes_for = scheme, sizes
        self.sizes: Mapping[str, float] = {}
        self.errors: list[Exception] = []  # transformers would log them, and raise one that says nothing

    def __deepcopy__(self, memo: Any) -> "Loading":
        return self

    def convert(self, input_dict: dict[str, Any], model: nn.Module, missing_keys: set[str], **_: Any) -> Any:
        left = {}
        for key, value in input_dict.items():
            try:
                if (plain := self._placed(model, key, value[0] if isinstance(value, list) else value)) is not None:
                    left[key] = plain
                missing_keys.discard(key)
            except Exception as error:
                self.errors.append(error)
                raise
        return left

    def _placed(self, model: nn.Module, key: str, value: Tensor) -> Tensor | None:
        """What is left for transformers to set."""
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        blank, is_stored = getattr(module, name), isinstance(value, InTransit)
        if is_stored and is_conv1d(module):  # which the formats store as they do a Linear
            value.source = replace(value.source, is_transposed=True)
        if (shape := value.source.shape if is_stored else tuple(value.shape)) != tuple(blank.shape):
            raise ValueError(f"{key} has shape {shape} in the checkpoint, but the config asks for {tuple(blank.shape)}")
        if is_stored and name in weight_names(module) and not _is_tied(model, key):
            weight = _turned(value.source, is_transposed(module))
        elif self.scheme and key in self.sizes:
            check_values(value, key)
            weight = rounded(value, self.scheme, is_transposed(module))
        else:
            weight = None
        if weight is None:
            return value.dequantize() if is_stored else value
        # Until transformers is done: its calls of `state_dict` would unpack every weight at once.
        freeze(module, name, FrozenWeight(weight, value.dtype, prepacks=False))
        return None


def _is_tied(model: nn.Module, key: str) -> bool:
    return any(key in pair for pair in model.all_tied_weights_keys.items())


def _turned(weight: PortableWeight, is_transposed: bool) -> PortableWeight | None:
    """With K last, if its codes allow that."""
    if weight.is_transposed == is_transposed:
        return weight
    if weight.q.format.dtype.is_packed or weight.order is not None:
        return None
    return PortableWeight(weight.q.T, None, is_transposed)


@register_quantization_config(own.METHOD)
class QuantizerConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """What tells transformers to use `Quantizer`, and carries a `Loading` to it."""

    def __init__(self, loading: Loading | None = None, **_: Any) -> None:
        self.quant_method, self.loading = own.METHOD, loading

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": own.METHOD, "version": VERSION}


@register_quantizer(own.METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True
    method: str | None = None  # of the checkpoint that the model came from
    conversions: list[Any] | None = None  # the model's, from the names in files to its own

    def validate_environment(self, *_: Any, **__: Any) -> None:
        if self.quantization_config.loading is None:
            raise ValueError("this checkpoint is in Tilewright's own format: load it with tw.torch.from_pretrained")

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        loading = self.quantization_config.loading
        loading.sizes = loading.sizes_for(model)

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.loading.sizes

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> Any:
        return self.quantization_config.loading.sizes.get(param_name) or param.element_size()

    def get_quantize_ops(self) -> Loading:
        loading: Loading = self.quantization_config.loading
        return loading

    def update_weight_conversions(self, weight_conversions: list[Any], model: nn.Module) -> list[Any]:
        return with_separate_experts(weight_conversions, model)

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> None:
        self.quantization_config.loading = None
        model.is_quantized = False  # which would refuse `half()` and `float()`
        for module in model.modules():
            if isinstance(module, FrozenWeight):
                module.prepack()

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """transformers writes the config after this, and then renames the tensors, which has been done by then."""
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return model.state_dict(keep_vars=True), {}
        if getattr(model, "_weight_conversions", None) == [] and self.conversions != []:
            model._weight_conversions = self.conversions
        self.conversions = getattr(model, "_weight_conversions", None)
        tensors, model.config.quantization_config = saved(model, self.method)
        model._weight_conversions = []
        return tensors, {}

    def dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        """By default into the type that the model now has, which need not be its config's."""
        for module in list(model.modules()):
            if isinstance(module, QuantizedLayer):
                thaw(module)
            if isinstance(module, PreTrainedModel):
                self.remove_quantization_config(module)
        return model if dtype is None else model.to(dtype)


def with_separate_experts(conversions: list[Any], model: nn.Module) -> list[Any]:
    """Quantisers save each expert by itself under these names, whichever way its model was published."""
    modules = [each for each in model.modules() if matrix_names(each)]
    if not modules or not all(x.has_gate and x.is_concatenated and not x.is_transposed for x in modules):
        return conversions
    gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        *conversions,
        WeightConverter([gate, up], "experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter(down, "experts.down_proj", [MergeModulelist(dim=0)]),
    ]


def adopt(model: nn.Module) -> None:
    """Have `save_pretrained` of each of transformers' models in this one write its quantised layers."""
    for module in model.modules():
        is_new = isinstance(module, PreTrainedModel) and getattr(module, "hf_quantizer", None) is None
        if is_new and any(isinstance(each, FrozenWeight) for each in module.modules()):
            module.hf_quantizer = Quantizer(QuantizerConfig(), pre_quantized=False)
