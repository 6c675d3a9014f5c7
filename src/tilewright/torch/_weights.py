"""Plain or quantised weights, as the tensors and the string that an operator can take."""

from ast import literal_eval
from functools import lru_cache
from operator import index
from typing import Any

import torch
from torch import Tensor

from tilewright.arrays.dtypes import ARRAY_TYPES
from tilewright.formats.array import QuantizedArray, parts_of
from tilewright.formats.format import Format, Prepacking
from tilewright.products.weights.quantized import Quantized

_TYPES = {each.name: each for each in ARRAY_TYPES}


def flattened(weight: object, name: str) -> tuple[Tensor | None, list[Tensor], str]:
    """A plain weight; or the parts of a quantised one, and its format. `torch.compile` traces this."""
    if isinstance(weight, Tensor):
        return weight, [], ""
    if not isinstance(weight, QuantizedArray) or not isinstance(weight.data, Tensor):
        raise TypeError(f"{name} must be a torch tensor or a tw.Quantized of tensors, not {type(weight).__name__}")
    format, parts = weight.format, parts_of(weight)
    if torch.is_grad_enabled() and any(each.requires_grad for each in parts.values()):
        raise TypeError(f"{name} is quantised, and so gets no gradient: detach its scales")
    packed = format.prepacking  # `index` fixes a number that a dynamic compile would leave open
    prepacking = packed and ([each.name for each in packed.held], index(packed.packed_axis), packed.is_transposed)
    types = format.dtype.name, format.scale_dtype.name, format.zero_dtype.name if format.zero_dtype else None
    block, packing = (each and (index(each[0]), index(each[1])) for each in (format.block, format.packing))
    facts = [*parts], types, block, packing, format.is_prepacked, index(format.padding), prepacking
    return None, [*parts.values()], f"{facts}"


def restored(plain: Tensor | None, parts: list[Tensor], format: str, transposes: bool) -> Any:
    """From what `flattened` gives, with the last two axes swapped if it `transposes`."""
    if plain is not None:
        return plain.mT if transposes else plain
    names, parsed = _parsed(format)
    weight = Quantized.unchecked(format=parsed, **dict(zip(names, parts, strict=True)))
    return weight.T if transposes else weight


@lru_cache(256)
def _parsed(format: str) -> tuple[list[str], Format]:
    names, (codes, scale, zero), block, packing, is_prepacked, padding, packed = literal_eval(format)
    prepacking = packed and Prepacking(tuple(_TYPES[each] for each in packed[0]), *packed[1:])
    layout = block, packing, _TYPES.get(zero), is_prepacked, padding, prepacking
    return names, Format(_TYPES[codes], _TYPES[scale], *layout)
