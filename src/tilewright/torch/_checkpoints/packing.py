"""What the formats share: codes in bytes and in words, and the settings of a config."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.torch._quantized.portable import PortableWeight

Config: TypeAlias = Mapping[str, Any]
Tensors: TypeAlias = Mapping[str, Tensor]
Weights: TypeAlias = Mapping[str, PortableWeight]
Written: TypeAlias = tuple[dict[str, Tensor], dict[str, Any]] | None

INTEGERS = ("i4", "u4", "i8", "u8")


def setting(config: Config, *names: str, default: str = "") -> str:
    """The first of these that is set. Writers differ in letter case, and some name the enum ahead of its member."""
    found = next((config[name] for name in names if config.get(name) is not None), default)
    return str(found).lower().rpartition(".")[2]


def require(config: Config, *names: str, among: tuple[str, ...], default: str = "") -> None:
    if (found := setting(config, *names, default=default)) not in among:
        name = next((name for name in names if config.get(name) is not None), names[0])
        raise ValueError(f"its {name} is {config.get(name, found)!r}, and Tilewright reads only {' or '.join(among)}")


def fields(packed: Tensor, bits: int) -> Tensor:
    """The unsigned fields of bytes or words, lowest bits first, with a byte for each along the last axis."""
    data = as_bytes(packed)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)


def paired(codes: Tensor, bits: int) -> Tensor:
    """Fields as bytes."""
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def words(codes: Tensor, bits: int) -> Tensor:
    """Fields as int32. The last word of a row is filled with zeros."""
    data = paired(torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits))), bits)
    return data.flatten().clone().view(torch.int32).view(*data.shape[:-1], -1)


def expect(tensors: Tensors, name: str, *dtypes: torch.dtype) -> Tensor:
    if (found := tensors[name]).dtype not in dtypes:
        raise ValueError(f"its {name.strip('._') or 'weight'} is {found.dtype}, not {' or '.join(map(str, dtypes))}")
    return found


def integer_weight(
    codes: Tensor, bits: int, scale: Tensor, zero: Tensor | None, group: int, g_idx: Tensor | None = None
) -> PortableWeight:
    """From unsigned codes [N, K], and scales and zero points [N, groups]. `g_idx` has the group of each column."""
    order, middle = None, 1 << bits - 1
    if g_idx is not None:
        groups, order = g_idx.sort(stable=True)
        regular = torch.arange(codes.shape[1], device=g_idx.device) // (group if group > 0 else codes.shape[1])
        if groups.shape != regular.shape or not (groups == regular).all():
            raise ValueError(f"its g_idx does not put its {codes.shape[1]} columns in groups of {group}")
        codes = codes.index_select(1, order)
    if zero is None or (zero.shape == scale.shape and (zero == middle).all()):  # signed codes spare kernels a load
        return PortableWeight.of(paired(codes ^ middle, bits), scale, (1, group), f"i{bits}", order=order)
    return PortableWeight.of(paired(codes, bits), scale, (1, group), f"u{bits}", zero=zero, order=order)


def integer_parts(weight: PortableWeight) -> tuple[Tensor, int, Tensor, Tensor]:
    """What `integer_weight` takes: the codes, their bits, the zero points, and `g_idx`."""
    q, bits = weight.q, int(weight.q.dtype[1])
    assert q.block
    codes, middle, depth = fields(q.data, bits), 1 << bits - 1, q.shape[1]
    zero = torch.full(q.scale.shape, middle, dtype=torch.uint8) if q.zero is None else q.zero
    codes = codes ^ middle if q.zero is None else codes
    g_idx = torch.arange(depth, dtype=torch.int32) // (q.block[1] if q.block[1] > 0 else depth)
    if weight.order is None:
        return codes, bits, zero, g_idx
    places = weight.order.argsort()
    return codes[:, places], bits, zero, g_idx[places]


def has_rows_of_integers(weight: PortableWeight) -> bool:
    """Whether it is a matrix of the kind that `integer_weight` makes."""
    q = weight.q
    is_signed = q.dtype.startswith("i")
    has_zeros = q.zero is None if is_signed else q.zero is not None and q.zero.dtype is torch.uint8
    return q.dtype in INTEGERS and has_zeros and q.tensor_scale is None and q.scale.is_floating_point()


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def are_linear(weights: Weights, *, conv1d: bool = False) -> bool:
    """Whether each is the matrix of an nn.Linear, or, if the format allows, of a Conv1D."""
    return all(
        name.endswith(".weight") and each.q.ndim == 2 and (conv1d or not each.is_transposed)
        for name, each in weights.items()
    )


def named(layers: Mapping[str, Tensors]) -> dict[str, Tensor]:
    """From each layer's tensors by their suffixes."""
    return {layer + suffix: each for layer, tensors in layers.items() for suffix, each in tensors.items()}
