"""gpt-oss's MXFP4: its experts as [E, N, blocks, 16 bytes], for parameters that are [E, K, N]."""

from dataclasses import replace

import torch

from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, expect
from tilewright.torch._quantized.portable import PortableWeight

METHOD, PARAMETER, SUFFIXES = "mxfp4", "", ("_blocks", "_scales")


def check(config: Config) -> None:
    """It has no variants."""


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    blocks, scales = (expect(tensors, part, torch.uint8) for part in SUFFIXES)
    return replace(PortableWeight.of(blocks.flatten(-2), scales, (1, 32), "e2m1x2"), is_transposed=True)


def write(weights: Weights, plain: list[str]) -> Written:
    if not all(
        name.endswith(("experts.gate_up_proj", "experts.down_proj")) and _fits(x) for name, x in weights.items()
    ):
        return None
    layers = {name: {"_blocks": x.q.data.unflatten(-1, (-1, 16)), "_scales": x.q.scale} for name, x in weights.items()}
    return packing.named(layers), {"modules_to_not_convert": plain}


def _fits(weight: PortableWeight) -> bool:
    q = weight.q
    is_mxfp4 = (q.dtype, q.block, q.format.scale_dtype.name) == ("e2m1x2", (1, 32), "e8m0")
    return is_mxfp4 and weight.is_transposed and q.shape[-1] % 32 == 0
