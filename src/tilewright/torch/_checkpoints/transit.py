"""A quantised weight on its way between a file and a model, whose parameters transformers stacks, joins and cuts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import gcd
from typing import Any, Self

import torch
from torch import Tensor

from tilewright.arrays.dtypes import f32
from tilewright.formats.array import parts_of
from tilewright.formats.format import WHOLE
from tilewright.integers import ceil_div
from tilewright.torch._quantized.portable import PortableWeight
from tilewright.torch._quantized.stand_in import StandIn


class _NeedsValuesError(Exception):
    """This cannot be done to codes and scales."""


class InTransit(StandIn):
    """It stays quantised through the few functions that rearrange experts and fused layers. Any other widens it."""

    source: PortableWeight
    _label: str
    _widened: list[str]

    @classmethod
    def of(cls, weight: PortableWeight, dtype: torch.dtype, label: str, widened: list[str]) -> Self:
        """`label` is added to `widened` if the values are ever needed."""
        made = cls(weight, dtype)
        made._label, made._widened = label, widened
        return made

    def dequantize(self) -> Tensor:
        self._widened.append(self._label)
        return super().dequantize()

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rule := _RULES.get(function):
            given = [*args[0]] if isinstance(args[0], list | tuple) else [args[0]]
            try:
                _need(all(isinstance(each, InTransit) for each in given))
                result = rule([each.source for each in given], *args[1:], **kwargs or {})
            except _NeedsValuesError:
                pass
            else:
                first, several = given[0], isinstance(result, list)
                made = [cls.of(x, first.dtype, first._label, first._widened) for x in (result if several else [result])]
                return (*made,) if several else made[0]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _need(condition: bool) -> None:
    if not condition:
        raise _NeedsValuesError


def _axis(weight: PortableWeight, dim: int) -> int:
    """Of its quantised array, counted from the end. That may not be K."""
    axis = dim % weight.q.ndim - weight.q.ndim
    axis = -3 - axis if weight.is_transposed and axis > -3 else axis
    _need(axis != -1)
    return axis


def _alike(weights: Sequence[PortableWeight], rows: Sequence[int] = ()) -> list[PortableWeight]:
    """In one format, with blocks that also divide these numbers of rows."""
    heights, widths = ({each.block[side] for each in weights} for side in (0, 1))
    _need(WHOLE not in heights and (WHOLE not in widths or len(widths) == 1))
    block = gcd(*heights, *rows), WHOLE if WHOLE in widths else gcd(*widths)
    weights = [each.refined(block) for each in weights]
    _need(len({(each.q.format, each.q.data.dtype, each.is_transposed) for each in weights}) == 1)
    return weights


def _stacked(weights: Sequence[PortableWeight], dim: int = 0) -> PortableWeight:
    _need(dim == 0 and weights[0].q.ndim == 2)
    first, *_ = weights = _alike(weights)
    if any(each.order is not None for each in weights):
        columns = torch.arange(first.q.shape[1], dtype=torch.int32, device=first.device)
        weights = [each if each.order is not None else replace(each, order=columns) for each in weights]
    parts = {name: torch.stack([each.parts[name] for each in weights]) for name in weights[0].parts}
    return first.with_parts({name: x.reshape(-1, 1, 1) if name == "tensor_scale" else x for name, x in parts.items()})


def _joined(weights: Sequence[PortableWeight], dim: int = 0) -> PortableWeight:
    _need(_axis(weights[0], dim) == -2 and _are_equal([each.order for each in weights]))
    if not _are_equal([each.q.tensor_scale for each in weights]):
        weights = [*map(_without_tensor_scale, weights)]
    first, *_ = weights = _alike(weights, [each.q.shape[-2] for each in weights[:-1]])
    names = (name for name in ("data", "scale", "zero") if name in first.parts)
    return first.with_parts({name: torch.cat([each.parts[name] for each in weights], -2) for name in names})


def _are_equal(tensors: Sequence[Tensor | None]) -> bool:
    first = tensors[0]
    return all(each is first if each is None or first is None else torch.equal(each, first) for each in tensors)


def _without_tensor_scale(weight: PortableWeight) -> PortableWeight:
    """A matrix has only one, so NVFP4's gate and up with different ones get f32 scales."""
    q = weight.q
    _need(q.tensor_scale is not None and q.format.scale_dtype.name == "e4m3")
    scale = q.scale.view(torch.float8_e4m3fn).float() * q.tensor_scale
    return replace(weight, q=q.unchecked(q.data, scale, q.format._replace(scale_dtype=f32), q.zero))


def _split(weights: Sequence[PortableWeight], split_size: int | Sequence[int], dim: int = 0) -> list[PortableWeight]:
    (weight,), axis = weights, _axis(weights[0], dim)
    size = weight.q.shape[axis]
    bounds = [*range(0, size, split_size), size] if isinstance(split_size, int) else [0, *accumulate(split_size)]
    _need(bounds[-1] == size and (axis < -2 or all(each % weight.block[0] == 0 for each in bounds[:-1])))
    return [_part(weight, slice(*each), axis) for each in pairwise(bounds)]


def _chunks(weights: Sequence[PortableWeight], chunks: int, dim: int = 0) -> list[PortableWeight]:
    return _split(weights, ceil_div(weights[0].shape[dim], chunks), dim)


def _squeezed(weights: Sequence[PortableWeight], dim: int | None = None) -> PortableWeight:
    _need(dim == 0 and weights[0].q.ndim == 3 and weights[0].shape[0] == 1)
    return _part(weights[0], 0, -3)


def _part(weight: PortableWeight, index: int | slice, axis: int) -> PortableWeight:
    if axis == -2:
        return weight.with_parts(parts_of(weight.q[..., index, :]))
    _need(weight.q.ndim == 3)
    return weight.with_parts(
        parts_of(weight.q[index]) | ({} if weight.order is None else {"order": weight.order[index]})
    )


def _transposed(weights: Sequence[PortableWeight], dim0: int, dim1: int) -> PortableWeight:
    (weight,), count = weights, weights[0].q.ndim
    _need({dim0 % count, dim1 % count} == {count - 2, count - 1})
    return replace(weight, is_transposed=not weight.is_transposed)


_RULES: dict[Any, Callable[..., Any]] = {
    torch.stack: _stacked,
    torch.cat: _joined,
    torch.split: _split,
    torch.chunk: _chunks,
    torch.transpose: _transposed,
    Tensor.squeeze: _squeezed,
    Tensor.contiguous: lambda weights: weights[0],
}
