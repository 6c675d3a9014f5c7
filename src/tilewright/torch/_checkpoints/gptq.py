"""GPTQ: words of codes along K, and of zero points along N, with the group of each column in `g_idx`."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, expect, fields, setting, words
from tilewright.torch._quantized.portable import PortableWeight

METHOD, PARAMETER, SUFFIXES = "gptq", ".weight", (".qweight", ".qzeros", ".scales", ".g_idx")
_VERSION = "checkpoint_format", "format"
# The first version stores zero points less one. That is taken off the whole word, so a 0 borrows from its neighbour.
_ONES = {4: 0x11111111, 8: 0x01010101}


def check(config: Config) -> None:
    packing.require(config, *_VERSION, among=("gptq", "gptq_v2"), default="gptq")
    packing.require(config, "is_marlin_format", among=("false",), default="false")
    packing.require(config, "bits", among=("4", "8"))


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    """The config may give each layer other bits and groups, so the tensors are asked."""
    codes, zeros = (expect(tensors, part, torch.int32) for part in (".qweight", ".qzeros"))
    scales = tensors[".scales"].T.contiguous()
    width, groups = scales.shape
    if (bits := 32 * zeros.shape[1] // width) not in _ONES:
        raise ValueError(f"its codes have {bits} bits, and Tilewright reads only 4 or 8")
    if setting(config, *_VERSION, default="gptq") == "gptq":
        zeros = zeros + _ONES[bits]
    g_idx = tensors[".g_idx"] if setting(config, "desc_act") == "true" else tensors.get(".g_idx")
    group = -1 if groups == 1 else int(config["group_size"] if g_idx is None else (g_idx == 0).sum())
    if groups == 1 and int(config.get("group_size", -1)) >= codes.shape[0] * 32 // bits:
        group = int(config["group_size"])
    return packing.integer_weight(fields(codes.T, bits), bits, scales, fields(zeros, bits).T.contiguous(), group, g_idx)


def write(weights: Weights, plain: list[str]) -> Written:
    if not packing.are_linear(weights, conv1d=True) or not all(map(_fits, weights.values())):
        return None
    settings = {packing.layer_of(name): _settings(each) for name, each in weights.items()}
    # gptqmodel refuses other people's zero points in the first version, which is the one that most engines read.
    is_first = all(each.q.zero is None for each in weights.values())
    usual = Counter(settings.values()).most_common(1)[0][0]
    dynamic = {f"+:{re.escape(layer)}$": dict(own) for layer, own in settings.items() if own != usual}
    config: dict[str, Any] = {
        **dict(usual),
        "checkpoint_format": "gptq" if is_first else "gptq_v2",
        "desc_act": any(each.order is not None for each in weights.values()),
        "lm_head": "lm_head" in settings,
        "dynamic": {f"-:{re.escape(layer)}$": {} for layer in plain} | dynamic,
    }
    return packing.named({packing.layer_of(name): _tensors(each, is_first) for name, each in weights.items()}), config


def _fits(weight: PortableWeight) -> bool:
    q = weight.q
    is_aligned = q.shape[0] % 8 == q.shape[1] % 8 == 0
    return packing.has_rows_of_integers(weight) and q.scale.dtype is torch.float16 and is_aligned


def _settings(weight: PortableWeight) -> tuple[tuple[str, int], ...]:
    q = weight.q
    return ("bits", int(q.dtype[1])), ("group_size", weight.block[1]), ("sym", q.zero is None)


def _tensors(weight: PortableWeight, is_first: bool) -> dict[str, Tensor]:
    codes, bits, zero, g_idx = packing.integer_parts(weight)
    zeros = words(zero.T, bits) - _ONES[bits] * is_first
    return {".qweight": words(codes, bits).T, ".qzeros": zeros, ".scales": weight.q.scale.T, ".g_idx": g_idx}
