"""compressed-tensors: integers in words along K, fp8 and int8 as they are, and NVFP4 and MXFP4 in bytes."""

import re
from collections import defaultdict
from json import dumps, loads
from math import gcd
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.format import WHOLE, Block, scale_shape
from tilewright.torch._checkpoints import packing
from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, expect, fields, setting, words
from tilewright.torch._quantized.portable import PortableWeight

METHOD, PARAMETER = "compressed-tensors", ".weight"
SUFFIXES = tuple(f".weight_{part}" for part in ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale"))
_FORMATS = tuple(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"))
_GROUP = 128  # of our int4 and uint4


def check(config: Config) -> None:
    packing.require(config, "format", among=(*_FORMATS, "mixed-precision"))
    packing.require(config.get("sparsity_config") or {}, "format", among=("dense",), default="dense")
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, and Tilewright does not rotate activations")
    if not config.get("config_groups"):
        raise ValueError("it has no config_groups")
    for group in config["config_groups"].values():
        if not isinstance(group, dict):
            raise ValueError(
                f"its config_groups name the preset for {group}, and Tilewright needs its weights' settings"
            )
        packing.require(group, "format", among=(*_FORMATS, "dense"), default="dense")
        if weights := group.get("weights"):
            packing.require(weights, "type", among=("int", "float"), default="int")
            packing.require(weights, "num_bits", among=("4", "8"), default="8")


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    scale = tensors[".weight_scale"]
    if ".weight_packed" not in tensors:
        data = expect(tensors, ".weight", torch.int8, torch.float8_e4m3fn)
        is_integer, bits, shape = data.dtype is torch.int8, 8, tuple(data.shape)
    elif (data := expect(tensors, ".weight_packed", torch.int32, torch.uint8)).dtype is torch.uint8:
        is_integer, bits, shape = False, 4, (data.shape[0], 2 * data.shape[1])
    else:
        is_integer, shape = True, tuple(tensors[".weight_shape"].tolist())
        bits = 8 if data.shape[1] == (shape[1] + 3) // 4 else 4
    scheme, block = _scheme(config, packing.layer_of(name), "int" if is_integer else "float", shape, scale)
    if block == (WHOLE, WHOLE):  # by rows, so that it can join others
        scale, block = scale.reshape(1, 1).repeat(shape[0], 1), (1, WHOLE)
    scale = scale.reshape(scale_shape(shape, block))
    if is_integer:
        return _merged(_integers(tensors, data, bits, shape[1], scale, block, scheme))
    if bits == 8:
        return PortableWeight.of(data, scale, block, "e4m3")
    tensor_scale = 1 / tensors[".weight_global_scale"].float() if block[1] == 16 else None
    return PortableWeight.of(data, scale, block, "e2m1x2", tensor_scale=tensor_scale)


def _scheme(config: Config, layer: str, kind: str, shape: tuple[int, ...], scale: Tensor) -> tuple[Config, Block]:
    """Of the settings that fit a layer's tensors, the likeliest. Targets alone may be in some engine's own names."""
    found = []
    for group in config["config_groups"].values():
        if not (scheme := group.get("weights")) or setting(scheme, "type", default="int") != kind:
            continue
        if scale_shape(shape, block := _block(scheme)) == (*scale.shape, 1, 1)[:2]:
            targets = group.get("targets", ())
            is_named = any(re.match(x[3:], layer) if x.startswith("re:") else x == layer for x in targets)
            is_whole = all(size % side == 0 for size, side in zip(shape, block, strict=True))
            found.append(((is_named, "Linear" in targets, is_whole), scheme, block))
    if not found:
        raise ValueError(f"none of the config_groups gives {kind} codes of shape {shape} scales of {(*scale.shape,)}")
    return max(found, key=lambda each: each[0])[1:]


def _block(scheme: Config) -> Block:
    group, block = scheme.get("group_size"), scheme.get("block_structure")
    if setting(scheme, "strategy", default="group" if group else "tensor") == "tensor":
        return WHOLE, WHOLE
    rows, columns = map(int, block.split("x") if isinstance(block, str) else block or (1, group or WHOLE))
    return rows, columns


def _integers(
    tensors: Tensors, data: Tensor, bits: int, depth: int, scale: Tensor, block: Block, scheme: Config
) -> PortableWeight:
    """Words hold a signed number plus half the range, and bytes its two's complement."""
    if block[0] != 1:
        raise ValueError(f"its integers are in blocks of {block}, and Tilewright reads only groups within a row")
    middle, is_ordered = 1 << bits - 1, setting(scheme, "actorder") in ("group", "dynamic", "true")
    codes = fields(data, bits)[:, :depth] if data.dtype is torch.int32 else data.view(torch.uint8) ^ middle
    zero = tensors.get(".weight_zero_point") if scheme.get("symmetric", True) else tensors[".weight_zero_point"]
    if zero is not None and zero.dtype is torch.int32:
        zero = fields(zero.T, bits).T[: len(codes)].contiguous()
    elif zero is not None:
        zero = (zero.reshape(-1, scale.shape[1]).int() + middle).to(torch.uint8).expand_as(scale).contiguous()
    g_idx = tensors[".weight_g_idx"] if is_ordered else tensors.get(".weight_g_idx")
    is_unset = g_idx is None or (g_idx == -1).all()
    return packing.integer_weight(codes, bits, scale, zero, block[1], None if is_unset else g_idx)


def _merged(weight: PortableWeight) -> PortableWeight:
    """With groups of 128 again, if `write` has cut them."""
    if not 0 < (group := weight.block[1]) < _GROUP or _GROUP % group:
        return weight
    qparams = {name: weight.parts[name] for name in ("scale", "zero") if name in weight.parts}
    merged = weight.with_parts(
        {name: x[:, :: _GROUP // group].contiguous() for name, x in qparams.items()}, block=(1, _GROUP)
    )
    again = merged.refined((1, group)).parts
    return merged if all(torch.equal(again[name], each) for name, each in qparams.items()) else weight


def write(weights: Weights, plain: list[str]) -> Written:
    if not packing.are_linear(weights):
        return None
    if any(".experts." in name and each.q.tensor_scale is not None for name, each in weights.items()):
        return None  # transformers would load them without their global scales, and say nothing
    # Its groups must divide the rows. Cutting all alike leaves one scheme, which engines need to fuse layers.
    depths = [
        each.q.shape[1] for each in weights.values() if each.q.dtype in packing.INTEGERS and each.block[1] == _GROUP
    ]
    layers, targets, group = {}, defaultdict(list), gcd(_GROUP, *depths)
    for name, weight in weights.items():
        if weight.q.dtype in packing.INTEGERS and weight.block[1] == _GROUP and group >= 16:
            weight = weight.refined((1, group))
        if (written := _layer(weight)) is None:
            return None
        layers[layer := packing.layer_of(name)] = written[0]
        targets[dumps(written[1])].append(layer)
    usual = max(targets, key=lambda scheme: len(targets[scheme]))
    groups = [loads(scheme) | {"targets": ["Linear"] if scheme == usual else own} for scheme, own in targets.items()]
    formats = {each["format"] for each in groups}
    return packing.named(layers), {
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
        "ignore": plain,
        "quantization_status": "compressed",
    }


def _layer(weight: PortableWeight) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Its tensors, and its group of the config."""
    q, (rows, columns) = weight.q, weight.block
    tensors, scales = {".weight_scale": q.scale}, q.format.scale_dtype.name
    scheme: dict[str, Any] = {
        "type": "float",
        "num_bits": 4 if q.format.dtype.is_packed else 8,
        "symmetric": q.zero is None,
    }
    if rows > 1:
        scheme |= {"strategy": "block", "block_structure": [rows, columns]}
    elif q.shape[1] % columns:
        return None
    else:
        scheme |= {"strategy": "group", "group_size": columns} if columns > 0 else {"strategy": "channel"}
    if packing.has_rows_of_integers(weight):
        (codes, bits, zero, g_idx), format = packing.integer_parts(weight), "pack"
        tensors |= {".weight_packed": words(codes, bits), ".weight_shape": torch.tensor(q.shape)}
        tensors |= {} if q.zero is None else {".weight_zero_point": words(zero.T, bits).T}
        tensors |= {} if weight.order is None else {".weight_g_idx": g_idx}
        scheme |= {"type": "int"} | ({} if weight.order is None else {"actorder": "group"})
    elif q.dtype == "e4m3" and q.scale.is_floating_point():
        tensors[".weight"], format = q.data.view(torch.float8_e4m3fn), "float"
    elif (q.dtype, columns, scales) == ("e2m1x2", 32, "e8m0"):
        tensors[".weight_packed"], scheme["scale_dtype"], format = q.data, "torch.uint8", "mxfp4-pack"
    elif (q.dtype, columns, scales) == ("e2m1x2", 16, "e4m3") and 1 / (1 / q.tensor_scale) == q.tensor_scale:
        tensors = {".weight_packed": q.data, ".weight_scale": q.scale.view(torch.float8_e4m3fn)}
        tensors[".weight_global_scale"], format = 1 / q.tensor_scale.reshape(1), "nvfp4-pack"
        scheme |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    else:
        return None
    return tensors, {"format": f"{format}-quantized", "weights": scheme}
