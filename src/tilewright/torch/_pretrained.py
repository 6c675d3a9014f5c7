"""`from_pretrained`."""

import os
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from tilewright.torch._accelerate import accelerate
from tilewright.torch._quantized.layers import QuantizedLayer
from tilewright.torch._quantized.quantizing import scheme_named


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    weights: str | None = None,
    skip: str | Iterable[str] | None = None,
    **options: Any,
) -> Any:
    """A model of transformers on our kernels, from a plain checkpoint or a published quantised one.

    Args:
        name_or_folder: A model on the Hub, or a folder. It may hold GPTQ, AWQ, compressed-tensors, ModelOpt's NVFP4,
            block fp8, gpt-oss's MXFP4 or bitsandbytes' NF4.
        weights, skip: As for `quantize`, which is then done to each weight of a plain checkpoint as it is read.
        options: For transformers' `from_pretrained`, such as `dtype`, `device_map` and `revision`.
    """
    scheme = None if weights is None else scheme_named(weights)
    if skip is not None and scheme is None:
        raise TypeError("skip says which layers not to quantise, so it needs weights")
    if find_spec("transformers") is None or find_spec("transformers.core_model_loading") is None:
        raise ModuleNotFoundError(
            "from_pretrained needs transformers 5, from the 'models' extra: pip install -U transformers",
            name="transformers",
        )
    from tilewright.torch._checkpoints.loading import load

    model = load(os.path.expanduser(name_or_folder), scheme, skip, options)
    if any(isinstance(each, QuantizedLayer) for each in model.modules()):
        return model  # as `quantize` leaves one, so that a saved model comes back with the same results
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tw.torch.accelerate")  # which the user has not called
        return accelerate(model)
