"""bitsandbytes' NF4: the flattened weight with its first code in the high bits, and scales that may be codes too."""

import json
from math import gcd

import torch
from torch import Tensor

from tilewright.formats.format import NF4_LEVELS
from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written
from tilewright.torch._quantized.portable import PortableWeight, text_tensor

_STATE = ".quant_state.bitsandbytes__nf4"
METHOD, PARAMETER = "bitsandbytes", ""
SUFFIXES = ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _STATE
_BLOCKS = (64, 128, 256, 512, 1024, 2048, 4096)


def check(config: Config) -> None:
    packing.require(config, "load_in_8bit", "_load_in_8bit", among=("false",), default="false")
    packing.require(config, "bnb_4bit_quant_type", among=("nf4",), default="fp4")


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    state, scales = json.loads(bytes(tensors[_STATE].tolist())), tensors[".absmax"]
    if not torch.allclose(tensors[".quant_map"].float().cpu(), torch.tensor(NF4_LEVELS, dtype=torch.float32)):
        raise ValueError("its quant_map is not NF4's")
    if "nested_blocksize" in state:
        factors = tensors[".nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = tensors[".nested_quant_map"][scales.long()] * factors + state["nested_offset"]
    *rows, depth = state["shape"]
    if depth % 2:
        raise ValueError(f"its rows have {depth} codes, which do not fill their bytes")
    data = _swapped(packing.as_bytes(tensors[""].flatten())).view(*rows, depth // 2)
    group = gcd(depth, state["blocksize"])  # its blocks run on from one row into the next
    scales = scales.repeat_interleave(state["blocksize"] // group)[: 2 * data.numel() // group]
    return PortableWeight.of(data, scales.view(*rows, depth // group), (1, group), "nf4")


def write(weights: Weights, plain: list[str]) -> Written:
    if not packing.are_linear(weights, conv1d=True) or not all(map(_fits, weights.values())):
        return None
    config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": False}
    config |= {"bnb_4bit_quant_storage": "uint8", "llm_int8_skip_modules": plain}
    return packing.named({name: _tensors(each) for name, each in weights.items()}), config


def _swapped(data: Tensor) -> Tensor:
    return data << 4 | data >> 4


def _fits(weight: PortableWeight) -> bool:
    q, group = weight.q, weight.block[1]
    return q.dtype == "nf4" and group in _BLOCKS and q.shape[1] % group == 0 and q.scale.dtype is torch.float32


def _tensors(weight: PortableWeight) -> dict[str, Tensor]:
    state = {"quant_type": "nf4", "blocksize": weight.block[1], "dtype": "float32", "shape": weight.q.shape}
    return {
        "": _swapped(weight.q.data).reshape(-1, 1),
        ".absmax": weight.q.scale.flatten(),
        ".quant_map": torch.tensor(NF4_LEVELS, dtype=torch.float32),
        _STATE: text_tensor(json.dumps(state)),
    }
