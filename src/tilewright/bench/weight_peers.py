"""Others' products by weights. Importing this imports torch. Their results are not checked, so any values will do."""

from functools import partial
from importlib import import_module

import numpy as np
import torch

from tilewright.bench import memory
from tilewright.bench.operands import Call, OperandSet

_GROUP = 128
_INNER_K_TILES = 8  # the most that torch's kernel takes, and torchao's default
_FP4 = {"dtype": "float4e2m1"}
HUMMING: dict[str, dict[str, object]] = {  # its `weight_config` for each scheme that it has
    "int4": {"dtype": "int4", "group_size": _GROUP},
    "uint4": {"dtype": "uint4", "group_size": _GROUP, "has_zero_point": True},
    "mxfp4": {**_FP4, "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {**_FP4, "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "float8e4m3", "group_size": _GROUP, "group_size_n": _GROUP},
}


def mm(x: OperandSet) -> Call:
    return partial(torch.mm, x.a, x.b, out=x.out)


def blockwise_fp8(x: OperandSet) -> Call:
    """cuBLAS wants the activations' scales to run along M, and a row of the weight's to be a multiple of four."""
    a, weight, of_a, of_weight = (x.memory[name] for name in ("a", "b", "a.scale", "b.scale"))
    blocks = of_weight.shape[1]
    padded = torch.nn.functional.pad(of_weight, (0, -blocks % 4))[:, :blocks]
    return partial(torch._scaled_mm, a, weight.T, of_a, padded.T, out_dtype=x.out.dtype, out=x.out)


def int4_mm(x: OperandSet) -> Call:
    """It has a scale and an offset for each group, whether or not the weight has zero points."""
    a, codes = (memory.as_tensor(each) if isinstance(each, np.ndarray) else each for each in (x.a, x.memory["b"]))
    qparams = torch.rand(a.shape[1] // _GROUP, len(codes), 2, device=a.device).to(a.dtype)
    if a.is_cuda:
        packed = torch._convert_weight_to_int4pack(codes, _INNER_K_TILES)
        return partial(torch._weight_int4pack_mm, a, packed, _GROUP, qparams)
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.cat([codes & 15, codes >> 4], 1).int(), 1)
    return partial(torch._weight_int4pack_mm_for_cpu, a, packed, _GROUP, qparams)


def humming(scheme: str, x: OperandSet) -> Call:
    (k, n), config = x.b.shape, dict(HUMMING[scheme])
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": _GROUP}
    layer = import_module("humming.layer").HummingLayer(n, k, config, torch_dtype=x.a.dtype, **padding).to(x.a.device)
    layer.load_from_unquantized(torch.randn(n, k, dtype=x.a.dtype, device=x.a.device))
    layer.transform()
    return partial(layer, x.a, outputs=x.out)
