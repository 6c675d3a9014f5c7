"""A quantised weight in the layout that is saved, which depends on neither the device nor the version."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.array import parts_of
from tilewright.formats.format import WHOLE, Block, scale_shape
from tilewright.formats.parts import checked_parts
from tilewright.products.weights.quantized import Quantized

VERSION = 1  # of what `tensors` gives
NAMES = ("data", "scale", "zero", "tensor_scale", "order", "format")


@dataclass(frozen=True, eq=False)
class PortableWeight:
    q: Quantized  # [..., N, K]. Codes of four bits pair up along K, and every type of a byte is held as uint8.
    order: Tensor | None = None  # [..., K], in int32: column j of `q` is the weight's column `order[j]`
    is_transposed: bool = False  # whether its layer has it as [..., K, N]

    @classmethod
    def of(
        cls,
        data: Tensor,
        scale: Tensor,
        block: Any,
        dtype: Any,
        *,
        zero: Tensor | None = None,
        tensor_scale: Tensor | None = None,
        scale_dtype: Any = None,
        order: Tensor | None = None,
    ) -> PortableWeight:
        """From the arguments of `tw.Quantized`, which are checked."""
        if scale_dtype is None and scale.dtype is not torch.uint8:
            scale_dtype = scale.dtype
        data, scale = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (data, scale))
        q = Quantized.unchecked(**checked_parts(data, scale, block, dtype, -1, zero, tensor_scale, scale_dtype))
        if order is not None:
            columns = torch.arange(q.shape[-1], dtype=torch.int32, device=order.device).expand(*q.shape[:-2], -1)
            if order.shape != columns.shape or not (order.sort().values == columns).all():
                raise ValueError(f"its order is no permutation of its {q.shape[-1]} columns")
            order = None if (order == columns).all() else order.int()
        return cls(q, order)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> PortableWeight:
        facts = json.loads(bytes(tensors["format"].tolist()))
        if facts["version"] != VERSION:
            raise ValueError(f"its format has the version {facts['version']}, not {VERSION}: upgrade Tilewright")
        optional = {name: tensors[name] for name in facts["parts"][2:]} | {"scale_dtype": facts["scale_dtype"]}
        weight = cls.of(tensors["data"], tensors["scale"], facts["block"], facts["dtype"], **optional)
        return replace(weight, is_transposed=facts["transposed"])

    @property
    def parts(self) -> dict[str, Tensor]:
        return parts_of(self.q) | ({} if self.order is None else {"order": self.order})

    def tensors(self) -> dict[str, Tensor]:
        """Its parts, and their format as JSON in a tensor, since a state dict and a file should hold nothing else."""
        q, parts = self.q, self.parts
        facts = {"version": VERSION, "parts": [*parts], "dtype": q.dtype, "block": q.block}
        facts |= {"scale_dtype": q.format.scale_dtype.name, "transposed": self.is_transposed}
        return parts | {"format": text_tensor(json.dumps(facts))}

    @property
    def shape(self) -> tuple[int, ...]:
        return oriented(self.q.shape, self.is_transposed)

    @property
    def block(self) -> Block:
        return self.q.block or (WHOLE, WHOLE)

    @property
    def device(self) -> torch.device:
        return self.q.device

    def to(self, device: Any) -> PortableWeight:
        return self.with_parts({name: each.to(device) for name, each in self.parts.items()})

    def with_parts(self, parts: Mapping[str, Tensor], **format: Any) -> PortableWeight:
        """With some parts, and fields of its format, replaced by others that fit."""
        order = (parts := self.parts | dict(parts)).pop("order", None)
        return replace(self, q=Quantized.unchecked(format=self.q.format._replace(**format), **parts), order=order)

    def refined(self, block: Block) -> PortableWeight:
        """The same values in blocks whose sides divide those that it has."""
        if block == self.block:
            return self
        counts, qparams = scale_shape(self.q.shape, block), {}
        for name in self.parts.keys() & {"scale", "zero"}:
            part = self.parts[name]
            for axis in (-2, -1):
                part = part.repeat_interleave(self.block[axis] // block[axis], axis).narrow(axis, 0, counts[axis])
            qparams[name] = part.contiguous()
        return self.with_parts(qparams, block=block)

    def values(self, dtype: torch.dtype) -> Tensor:
        return in_order(self.q.dequantize(dtype), self.order, self.is_transposed)


def oriented(shape: tuple[int, ...], is_transposed: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def in_order(values: Tensor, order: Tensor | None, is_transposed: bool) -> Tensor:
    """As its layer would hold them."""
    if order is not None:
        values = values.scatter(-1, order.long().unsqueeze(-2).expand_as(values), values)
    return values.mT.contiguous() if is_transposed else values


def text_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()
