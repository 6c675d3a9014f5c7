"""What `from_pretrained` does. transformers builds the model and renames its weights, which we read for it."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tilewright.formats.schemes import Scheme
from tilewright.torch._checkpoints import own
from tilewright.torch._checkpoints.files import Repository, StoredTensor
from tilewright.torch._checkpoints.layouts import StoredWeight, layout_for, parameters
from tilewright.torch._checkpoints.packing import Config
from tilewright.torch._checkpoints.quantizer import Loading, QuantizerConfig, with_separate_experts
from tilewright.torch._quantized.frozen import FrozenWeight
from tilewright.torch._quantized.layers import PREFIX
from tilewright.torch._quantized.portable import VERSION
from tilewright.torch._quantized.selection import first_few, selected

_FOR_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = ("quantization_config", "gguf_file", "state_dict", "output_loading_info", "tp_plan", "distributed_config")
# Where older checkpoints keep their settings, and for which method
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def load(name: str, scheme: Scheme | None, skip: str | Iterable[str] | None, options: dict[str, Any]) -> nn.Module:
    if refused := [each for each in _REFUSED if options.get(each)]:
        raise TypeError(f"tw.torch.from_pretrained does not take {refused[0]}")
    if name.startswith((os.sep, os.curdir)) and not os.path.isdir(name):  # which the Hub would call a bad name
        raise FileNotFoundError(f"there is no folder {name}")
    repository = Repository(name, {each: options.pop(each) for each in _FOR_THE_HUB if each in options})
    dtype, old_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    variant, trusts = options.pop("variant", None), options.pop("trust_remote_code", False)
    config, options = _config(repository, trusts, options)
    if (quantization := _taken_from(config) or _beside(repository)) is not None:
        layout_for(quantization)  # ahead of a long download
    stored, widened = repository.tensors(variant), list[str]()
    if quantization is None and any(f".{PREFIX}" in key and key.endswith(".format") for key in stored):
        quantization = {"quant_method": own.METHOD, "version": VERSION}  # only a part of the model was quantised
    state = parameters(stored, quantization, widened)
    if scheme and any(isinstance(each, StoredWeight) for each in state.values()):
        raise ValueError(f"{name} is already quantised: leave out weights, and call tw.torch.quantize for the rest")

    if scheme:
        loading = Loading(scheme, partial(_sizes_in_scheme, scheme, skip))
    else:
        loading = Loading(None, partial(_sizes_as_stored, state, options.get("key_mapping")))
    if scheme or quantization is not None:
        options["quantization_config"] = QuantizerConfig(loading)
    if (dtype := dtype or old_dtype or "auto") == "auto":
        dtypes = (each.dtype for each in state.values() if isinstance(each, StoredTensor))
        dtype = config.dtype or next(filter(None, dtypes), torch.get_default_dtype())
    kind = _model_class(config, repository, trusts)
    if kind.can_generate() and "generation_config" not in options:
        options["generation_config"] = _generation_config(repository)
    try:
        model, report = kind.from_pretrained(
            None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
        )
    except RuntimeError:
        if loading.errors:
            raise loading.errors[0] from None
        if lacking := _absent_experts(state):
            raise ValueError(f"{name} lacks weights that other experts have: {first_few(lacking)}") from None
        raise
    if lacking := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise ValueError(f"{name} lacks weights that {kind.__name__} needs: {first_few(lacking)}")
    _check_biases(model, state, report["unexpected_keys"])
    if widened:
        names = first_few(sorted(set(widened)))
        warnings.warn(
            f"Tilewright has no quantised layer for these weights, and has widened them: {names}", stacklevel=3
        )
    model.name_or_path = model.config.name_or_path = name  # which peft records for its adapters
    _settle_quantizer(model, quantization)
    return model


def _config(repository: Repository, trusts: bool, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's, and the options that are not its fields."""
    if isinstance(given := options.pop("config", None), transformers.PreTrainedConfig):
        return deepcopy(given), options
    if given is None and repository.json("config.json") is None:
        raise FileNotFoundError(f"{repository.name} has no config.json")
    config, others = transformers.AutoConfig.from_pretrained(
        given or repository.name, return_unused_kwargs=True, trust_remote_code=trusts, **repository.options, **options
    )
    return config, {name: each for name, each in options.items() if name in others}


def _taken_from(config: Any) -> Config | None:
    """Its `quantization_config`, without which transformers leaves the quantised weights to us."""
    holders = config, config.get_text_config(decoder=True)
    found = [vars(each).pop(name, None) for name in ("quantization_config", "compression_config") for each in holders]
    return next((dict(each) for each in found if each), None)


def _beside(repository: Repository) -> Config | None:
    for file, method in _SIDE_FILES.items():
        if found := repository.json(file):
            return {"quant_method": method, **found}
    return None


def _model_class(config: Any, repository: Repository, trusts: bool) -> Any:
    """The one that the checkpoint was saved from, so that each of its weights has a place."""
    names = [each.lower() for each in config.architectures or ()]
    for auto_class, reference in getattr(config, "auto_map", {}).items() if trusts else ():
        if isinstance(reference, str) and reference.rpartition(".")[2].lower() in names:
            kind = get_class_from_dynamic_module(reference, repository.name, **repository.options)
            kind.register_for_auto_class(auto_class)  # so that its code is saved with it
            return kind
    for each in transformers.__all__:
        if each.lower() in names:
            return getattr(transformers, each)
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers has no model for {repository.name}, whose architectures are {config.architectures}")


def _generation_config(repository: Repository) -> Any:
    if (found := repository.json("generation_config.json")) is not None:
        return transformers.GenerationConfig.from_dict(found)
    found = repository.json("config.json")  # where older checkpoints keep those settings
    return found and transformers.GenerationConfig.from_model_config(found)


def _sizes_in_scheme(scheme: Scheme, skip: str | Iterable[str] | None, model: nn.Module) -> dict[str, float]:
    """A sixteenth of a byte stands for the scales."""
    return dict.fromkeys(selected(model, scheme, skip), (0.5 if scheme.dtype.is_packed else 1) + 1 / 16)


def _sizes_as_stored(state: Mapping[str, Any], key_mapping: Any, model: nn.Module) -> dict[str, float]:
    conversions = with_separate_experts(get_model_conversion_mapping(model, key_mapping), model)
    blanks = model.state_dict()
    steps = [[each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]
    sizes = Counter[str]()
    for key, weight in state.items():
        if isinstance(weight, StoredWeight):
            name, _ = rename_source_key(key, *steps, model.base_model_prefix, blanks)
            sizes[name if name in blanks else key] += sum(each.nbytes for each in weight.tensors.values())
    return {name: size / blanks[name].numel() for name, size in sizes.items() if name in blanks}


def _absent_experts(keys: Iterable[str]) -> list[str]:
    """transformers says only that it could not stack them."""
    found = [match.groups() for key in keys if (match := re.fullmatch(r"(.*experts)\.(\d+)\.(.*weight)", key))]
    experts, parts = {(layer, number) for layer, number, _ in found}, {part for *_, part in found}
    return sorted(".".join(each) for each in {(*expert, part) for expert in experts for part in parts} - {*found})


def _check_biases(model: nn.Module, state: Mapping[str, Any], unexpected: Iterable[str]) -> None:
    """Older GPTQ checkpoints have a bias of zeros for each layer that has none, and only zeros may be dropped."""
    for key in unexpected:
        is_quantized = isinstance(state.get(key.removesuffix("bias") + "weight"), StoredWeight)
        if key.endswith(".bias") and is_quantized and state[key][...].any():
            raise ValueError(f"the checkpoint has the bias {key}, but the config gives that layer none")


def _settle_quantizer(model: Any, quantization: Config | None) -> None:
    if (quantizer := getattr(model, "hf_quantizer", None)) is None:
        return
    quantizer.method = quantization and layout_for(quantization).METHOD
    if not any(isinstance(each, FrozenWeight) for each in model.modules()):
        quantizer.remove_quantization_config(model)
