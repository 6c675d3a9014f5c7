"""ModelOpt's NVFP4: bytes of two codes, e4m3 scales, and a factor for the whole tensor."""

import torch

from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, expect
from tilewright.torch._quantized.portable import PortableWeight

METHOD, PARAMETER, SUFFIXES = "modelopt", ".weight", (".weight_scale", ".weight_scale_2")


def check(config: Config) -> None:
    packing.require(config.get("quantization", config), "quant_algo", among=("nvfp4", "w4a16_nvfp4"))


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    data, scale = expect(tensors, ".weight", torch.uint8), expect(tensors, ".weight_scale", torch.float8_e4m3fn)
    block = 1, config.get("quantization", config).get("group_size") or 16
    return PortableWeight.of(data, scale, block, "e2m1x2", tensor_scale=tensors[".weight_scale_2"].float())


def write(weights: Weights, plain: list[str]) -> Written:
    if not packing.are_linear(weights) or not all(map(_fits, weights.values())):
        return None
    layers = {
        packing.layer_of(name): {
            ".weight": each.q.data,
            ".weight_scale": each.q.scale.view(torch.float8_e4m3fn),
            ".weight_scale_2": each.q.tensor_scale.reshape(()),
        }
        for name, each in weights.items()
    }
    group = {"weights": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}, "targets": ["Linear"]}
    config = {"quant_algo": "W4A16_NVFP4", "group_size": 16, "config_groups": {"group_0": group}, "ignore": plain}
    return packing.named(layers), config


def _fits(weight: PortableWeight) -> bool:
    q = weight.q
    return (q.dtype, q.block, q.format.scale_dtype.name, q.shape[1] % 16) == ("e2m1x2", (1, 16), "e4m3", 0)
