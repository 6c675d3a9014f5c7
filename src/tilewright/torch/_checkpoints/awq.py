"""AWQ's GEMM layout: words of codes and of zero points along N, each with its even columns first."""

import torch
from torch import Tensor

from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, expect, fields, words
from tilewright.torch._quantized.portable import PortableWeight

METHOD, PARAMETER, SUFFIXES = "awq", ".weight", (".qweight", ".qzeros", ".scales")


def check(config: Config) -> None:
    for name in ("version", "format", "checkpoint_format"):
        packing.require(config, name, among=("gemm",), default="gemm")
    packing.require(config, "bits", "w_bit", among=("4",), default="4")
    if packing.setting(config, "backend") in ("llm-awq", "llmawq"):
        raise ValueError("its backend is llm-awq, and Tilewright reads only AutoAWQ's layout")


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    codes, zero = (_by_rows(expect(tensors, part, torch.int32)) for part in (".qweight", ".qzeros"))
    scales = tensors[".scales"].T.contiguous()
    group = int(config.get("group_size") or config.get("q_group_size") or codes.shape[1] // scales.shape[1])
    return packing.integer_weight(codes, 4, scales, zero, group)


def write(weights: Weights, plain: list[str]) -> Written:
    groups = {each.block[1] for each in weights.values()}
    if not packing.are_linear(weights) or "lm_head.weight" in weights or len(groups) > 1:
        return None
    if not all(map(_fits, weights.values())):
        return None
    config = {"bits": 4, "group_size": groups.pop(), "zero_point": True, "version": "gemm"}
    layers = {packing.layer_of(name): _tensors(each) for name, each in weights.items()}
    # Its readers match these as parts of names, where Mixtral's "gate" must not take a "gate_proj".
    unambiguous = [name for name in plain if not any(name in layer for layer in layers)]
    return packing.named(layers), config | {"modules_to_not_convert": unambiguous}


def _by_rows(packed: Tensor) -> Tensor:
    return fields(packed, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T.contiguous()


def _by_words(rows: Tensor) -> Tensor:
    return words(rows.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)


def _fits(weight: PortableWeight) -> bool:
    q = weight.q
    is_aligned = q.shape[0] % 8 == q.shape[1] % weight.block[1] == 0
    return packing.has_rows_of_integers(weight) and q.dtype[1] == "4" and is_aligned and weight.order is None


def _tensors(weight: PortableWeight) -> dict[str, Tensor]:
    codes, _, zero, _ = packing.integer_parts(weight)
    return {".qweight": _by_words(codes), ".qzeros": _by_words(zero), ".scales": weight.q.scale.T}
