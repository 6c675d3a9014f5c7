"""DeepSeek's and Qwen's fp8, with a scale for each block. Despite its name, `weight_scale_inv` multiplies."""

import torch

from tilewright.formats.format import WHOLE
from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, expect
from tilewright.torch._quantized.portable import PortableWeight

METHOD, PARAMETER, SUFFIXES = "fp8", "", ("_scale_inv", "_scale")


def check(config: Config) -> None:
    packing.require(config, "fmt", among=("e4m3", "float8_e4m3fn"), default="e4m3")


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    data = expect(tensors, "", torch.float8_e4m3fn)
    if block := config.get("weight_block_size"):
        return PortableWeight.of(data, tensors["_scale_inv"], block, "e4m3")
    scale = tensors["_scale"] if "_scale" in tensors else tensors["_scale_inv"]  # for the tensor, or for each row
    by_rows = scale.reshape(*data.shape[:-2], -1, 1).expand(*data.shape[:-1], 1).contiguous()
    return PortableWeight.of(data, by_rows, (1, WHOLE), "e4m3")


def write(weights: Weights, plain: list[str]) -> Written:
    blocks = {each.block for each in weights.values()}
    if not packing.are_linear(weights) or len(blocks) > 1 or not all(map(_fits, weights.values())):
        return None
    layers = {
        name: {"": each.q.data.view(torch.float8_e4m3fn), "_scale_inv": each.q.scale} for name, each in weights.items()
    }
    config = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [*blocks.pop()]}
    return packing.named(layers), config | {"modules_to_not_convert": plain}


def _fits(weight: PortableWeight) -> bool:
    """transformers takes the block from the shapes, so it would misread a weight whose last blocks are short."""
    q = weight.q
    is_whole = all(side > 1 and size % side == 0 for size, side in zip(q.shape, weight.block, strict=True))
    return q.dtype == "e4m3" and is_whole and q.scale.is_floating_point()
