"""Which of a model's weights are quantised."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from tilewright.formats.schemes import Scheme
from tilewright.torch._quantized.layers import QuantizedLayer, is_conv1d, is_transposed, weight_names

_NAMES_SHOWN = 3


class Place(NamedTuple):
    """Of a weight."""

    module: nn.Module
    name: str


def selected(model: nn.Module, scheme: Scheme, skip: str | Iterable[str] | None) -> dict[str, Place]:
    """By their parameters' full names. A warning names the layers that a user would have expected among them."""
    skipped, tied = _skipped(model, skip), _tied(model)
    places, left = dict[str, Place](), defaultdict[str, list[str]](list)
    for path, module in model.named_modules():
        if module in skipped or is_router(model, path) or is_adapter(model, path):
            continue
        names = weight_names(module)
        if (
            not names
            and (isinstance(module, nn.Linear) or is_conv1d(module))
            and not isinstance(module, QuantizedLayer)
        ):
            left[f"layers that may compute something else, of the class {type(module).__name__}"].append(path)
        elif not names and _holds_experts(module):
            left[f"experts outside transformers' registry, of the class {type(module).__name__}"].append(path)
        for name in names:
            weight, key = module._parameters[name], f"{path}.{name}".removeprefix(".")
            if id(weight) in tied or not weight.numel():
                continue
            if scheme.dtype.is_packed and weight.shape[-2 if is_transposed(module) else -1] % 2:
                left["layers with an odd number of inputs, which codes of four bits cannot pair up"].append(path)
            else:
                places[key] = Place(module, name)
    phrases = [f"{reason} ({first_few(paths)})" for reason, paths in left.items()]
    if phrases or not places:
        what = "; ".join(phrases) or "the whole model, which has no plain linear layer or experts to quantise"
        warnings.warn(f"Tilewright does not quantise {what}", stacklevel=3)
    return places


def first_few(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(name or "the model" for name in names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _holds_experts(module: nn.Module) -> bool:
    return "expert" in type(module).__name__.lower() and any(x.ndim == 3 for x in module.parameters(recurse=False))


def _skipped(model: nn.Module, skip: str | Iterable[str] | None) -> set[nn.Module]:
    """A pattern matches whole parts of a module's name, and takes all that lies under it."""
    patterns = [] if skip is None else [*skip] if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    modules, found = dict(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes names of modules, such as 'lm_head', not {type(pattern).__name__}")
        if not (matches := {each for path, each in modules.items() if fnmatchcase(f".{path}.", f"*.{pattern}.*")}):
            raise ValueError(f"skip names {pattern!r}, which matches none of the model's named_modules()")
        found |= matches
    return found


def _tied(model: nn.Module) -> set[int]:
    """The ids of parameters that have several owners. transformers ties a model's only after it has loaded them."""
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    later = (name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair)
    return {each for each, count in owners.items() if count > 1} | {id(parameters.get(name)) for name in later}


def is_router(model: nn.Module, path: str) -> bool:
    """A "gate" is one only beside experts: elsewhere it is half of a gated feed-forward layer."""
    above, _, name = path.rpartition(".")
    parent = model.get_submodule(above)
    kinds = f"{type(parent).__name__} {type(model.get_submodule(path)).__name__}".lower()
    if "router" in path.lower() or "router" in kinds or "topkgating" in kinds:
        return True
    has_experts = any("experts" in sibling for sibling, _ in parent.named_children())
    return has_experts and name.endswith(("gate", "gating", "gating_network", "wg"))


def is_adapter(model: nn.Module, path: str) -> bool:
    """Whether it lies in what peft has added to train."""
    module = model
    for name in path.split(".") if path else ():
        if name in getattr(module, "adapter_layer_names", ()):
            return True
        module = module.get_submodule(name)
    return False
