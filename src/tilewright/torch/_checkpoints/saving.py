"""A model with quantised layers, as the tensors and the config of the first format that holds them exactly."""

from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tilewright.torch._checkpoints import own
from tilewright.torch._checkpoints.layouts import LAYOUTS
from tilewright.torch._checkpoints.packing import layer_of
from tilewright.torch._checkpoints.transit import InTransit
from tilewright.torch._quantized.frozen import FrozenWeight
from tilewright.torch._quantized.layers import PREFIX


def saved(model: nn.Module, method: str | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`method` names the format to try first."""
    state, widened = model.state_dict(keep_vars=True), list[str]()  # which unpacks nothing
    for path, frozen in model.named_modules(remove_duplicate=False):
        if isinstance(frozen, FrozenWeight):
            for part, _ in frozen.named_buffers():
                del state[f"{path}.{part}"]
            name = path.replace(f".{PREFIX}", ".")
            state[name] = InTransit.of(frozen.portable().to("cpu"), frozen.dtype, name, widened)
    state = {name: each if isinstance(each, InTransit) else each.detach() for name, each in state.items()}
    # Other engines expect the names that the model was published with, and each expert by itself.
    published = revert_weight_conversion(model, state)
    plain = sorted({layer_of(name) for name, x in (*state.items(), *published.items()) if _is_plain_layer(name, x)})
    for layout in sorted(LAYOUTS, key=lambda each: method != each.METHOD or each is own):
        tensors = state if layout is own else published
        weights = {name: each.source for name, each in tensors.items() if isinstance(each, InTransit)}
        if (layout is own or not widened) and (written := layout.write(weights, plain)):
            others = {name: each for name, each in tensors.items() if name not in weights}
            # Experts are views of one tensor, and transformers takes tensors that share memory to be tied.
            own_memory = {name: each.clone() for name, each in written[0].items()}
            return others | own_memory, {"quant_method": layout.METHOD} | written[1]
    raise AssertionError("our own format holds every weight")


def _is_plain_layer(name: str, tensor: Tensor) -> bool:
    return name.endswith(".weight") and not isinstance(tensor, InTransit) and tensor.ndim == 2
