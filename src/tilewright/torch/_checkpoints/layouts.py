"""The formats by name, and how a checkpoint's tensors fall into quantised weights and plain ones."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch

from tilewright.torch._checkpoints import awq, block_fp8, compressed_tensors, gpt_oss, gptq, modelopt, nf4, own
from tilewright.torch._checkpoints.files import StoredTensor
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, setting
from tilewright.torch._checkpoints.transit import InTransit
from tilewright.torch._quantized.layers import PREFIX
from tilewright.torch._quantized.portable import PortableWeight


class Layout(Protocol):
    """The module of a format."""

    @property
    def METHOD(self) -> str:  # noqa: N802
        """Its `quant_method`."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:  # noqa: N802
        """Of the tensors that show a weight to be quantised. The names of one weight's have the same stem."""

    @property
    def PARAMETER(self) -> str:  # noqa: N802
        """What follows the stem in the name of the plain parameter, under which some formats keep the codes."""

    def check(self, config: Config) -> None:
        """Raise ValueError for a variant that it cannot read."""

    def read(self, name: str, tensors: Tensors, config: Config) -> PortableWeight:
        """The weight of this name, from its tensors by their suffixes."""

    def write(self, weights: Weights, plain: list[str]) -> Written:
        """The tensors and the config for these weights beside those plain layers; None if they do not fit it."""


# In the order in which they are tried for saving
LAYOUTS: tuple[Layout, ...] = (gpt_oss, nf4, block_fp8, compressed_tensors, gptq, awq, modelopt, own)
_ALIASES = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}
# We quantise neither activations nor the cache.
_OF_ACTIVATIONS = re.compile(r"\.((input|output|activation)(_global)?_(scale|zero_point)|[qkv]_(scale|zero_point))$")
_OF_CODES = re.compile(r"\.(qweight|qzeros|weight_packed|weight_scale|weight\.absmax|SCB)$|_scale_inv$|_proj_blocks$")


def layout_for(config: Config) -> Layout:
    """That of a `quantization_config`."""
    method = setting(config, "quant_method") or ("bitsandbytes" if "load_in_4bit" in config else "")
    for layout in LAYOUTS:
        if _ALIASES.get(method, method) == layout.METHOD:
            try:
                layout.check(config)
            except (KeyError, ValueError) as error:
                reason = f"its config lacks {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"this {layout.METHOD} checkpoint cannot be loaded: {reason}") from None
            return layout
    known = ", ".join(sorted(each.METHOD for each in LAYOUTS))
    raise ValueError(f"this checkpoint's quant_method is {config.get('quant_method')!r}, and Tilewright reads {known}")


@dataclass
class StoredWeight:
    """A quantised weight in a file. transformers reads each of a state dict's values as `value[...].to(...)`."""

    name: str
    tensors: dict[str, StoredTensor]  # by suffix
    layout: Layout
    config: Config
    widened: list[str]  # as `InTransit` takes it

    def __getitem__(self, _: Any) -> Self:
        return self

    def to(self, device: Any, dtype: torch.dtype) -> InTransit:
        tensors = {suffix: each[...].to(device) for suffix, each in self.tensors.items()}
        try:
            weight = self.layout.read(self.name, tensors, self.config)
        except KeyError as error:
            raise ValueError(
                f"the {self.layout.METHOD} weight {self.name} lacks its {error.args[0] or 'codes'}"
            ) from None
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ValueError(f"the {self.layout.METHOD} weight {self.name} cannot be read: {error}") from error
        return InTransit.of(weight, dtype, self.name, self.widened)


def parameters(
    stored: Mapping[str, StoredTensor], config: Config | None, widened: list[str]
) -> dict[str, StoredTensor | StoredWeight]:
    """A checkpoint's tensors, with those of each quantised weight as one value under its parameter's name."""
    plain, weights = dict(stored), dict[str, StoredWeight]()
    if config is not None:
        layout, stems = layout_for(config), defaultdict[str, dict[str, StoredTensor]](dict)
        for name in stored:
            if suffix := next((each for each in layout.SUFFIXES if name.endswith(each)), None):
                stem = name.removesuffix(suffix)
                if suffix != "_scale" or stem in stored:  # which is also how many a plain parameter's name ends
                    stems[stem][suffix] = plain.pop(name)
        for stem, tensors in stems.items():
            if (name := stem + layout.PARAMETER) in plain:
                tensors[layout.PARAMETER] = plain.pop(name)
            name = name.replace(f".{PREFIX}", ".") if layout is own else name
            weights[name] = StoredWeight(name, tensors, layout, config, widened)
        for name in filter(_OF_ACTIVATIONS.search, stored):
            layer = name.rpartition(".")[0]
            if f"{layer}.weight" in weights or f"{layer}.o_proj.weight" in weights:
                del plain[name]
    for name, each in plain.items():
        layer, _, last = name.rpartition(".")
        is_stray = last != "bias" and f"{layer}.weight" in weights
        if is_stray or _OF_CODES.search(name) or each.is_narrow_float or (last == "weight" and not each.is_float):
            of = "the checkpoint has no quantization_config" if config is None else f"not one of {layout.METHOD}'s"
            raise ValueError(f"{name} is part of a quantised weight, but {of}, or the other parts are missing")
    return {**plain, **weights}
