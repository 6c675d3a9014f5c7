"""Arrays of narrow codes, with a scale for each block of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilewright.arrays.dtypes import BYTE_TYPES, as_dtype, e2m1x2, e8m0, u8
from tilewright.arrays.libraries import common_library
from tilewright.formats.format import SCALE_TYPES, Block, Format, as_block, scale_shape, unpacked_shape


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantizedArray:
    """What `tw.Quantized` holds. Making one checks that the parts fit together, so they cannot be replaced."""

    data: Any
    scale: Any
    format: Format
    zero: Any
    tensor_scale: Any

    def __init__(self, data: Any, scale: Any, block: Any = None, *, dtype: Any = None, packed_axis: int = -1) -> None:
        if isinstance(scale, np.generic):  # as NumPy's reductions give it
            scale = np.asarray(scale)
        common_library({"data": data, "scale": scale})
        held = as_dtype(data.dtype, "data", (*BYTE_TYPES, e2m1x2, u8))
        named = e2m1x2 if held is u8 else held
        if dtype is not None and (named := as_dtype(dtype, "dtype", (*BYTE_TYPES, e2m1x2))) is not held is not u8:
            raise TypeError(f"data holds {held} but dtype is {named}: dtype is for naming the codes in uint8 data")
        if not data.shape:
            raise ValueError("data is a scalar: reshape it to have at least one axis")
        if not isinstance(packed_axis, int | np.integer) or packed_axis not in (-1, -2)[: len(data.shape)]:
            raise ValueError(f"packed_axis is -1, or -2 in a matrix, not {packed_axis!r} in {tuple(data.shape)}")
        packing = (1, 1) if named is not e2m1x2 else (1, 2) if packed_axis == -1 else (2, 1)
        scale_dtype = as_dtype(scale.dtype, "scale", SCALE_TYPES)
        format = Format(named, e8m0 if scale_dtype is u8 else scale_dtype, as_block(block), packing)
        scale = _shaped(scale, unpacked_shape(tuple(data.shape), packing), format)
        vars(self).update(data=data, scale=scale, format=format, zero=None, tensor_scale=None)

    @classmethod
    def unchecked(cls, data: Any, scale: Any, format: Format, zero: Any = None, tensor_scale: Any = None) -> Self:
        """From parts that are known to fit: checking them costs more than a launch."""
        made = cls.__new__(cls)
        vars(made).update(data=data, scale=scale, format=format, zero=zero, tensor_scale=tensor_scale)
        return made

    @property
    def block(self) -> Block | None:
        return self.format.block

    @property
    def dtype(self) -> str:
        """The name of the data's type."""
        return self.format.dtype.name

    @property
    def packed_axis(self) -> int:
        return -2 if self.format.packing[0] > 1 else -1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, which for packed data is not the data's."""
        return self.format.values_shape(tuple(self.data.shape))

    @property
    def T(self) -> Self:  # noqa: N802
        """The last two axes swapped, without a copy."""
        if len(self.data.shape) < 2:
            return self
        scale, zero = (x if x is None or self.block is None else swapped(x) for x in (self.scale, self.zero))
        return self.unchecked(swapped(self.data), scale, self.format.transposed, zero, self.tensor_scale)

    def __repr__(self) -> str:
        scales = self.format.scale_dtype
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, block={self.block}, scales={scales})"


def _shaped(scale: Any, shape: tuple[int, ...], format: Format) -> Any:
    """Axes of size one may be missing from a scale, or be too many; batch axes may be left to broadcast."""
    wanted, given = scale_shape(shape, format.block), tuple(scale.shape)
    if format.fits(shape, given):
        return scale
    if len(given) != len(wanted) and [n for n in given if n != 1] == [n for n in wanted if n != 1]:
        return scale.reshape(wanted)
    packed = ", two to a byte," * (format.dtype is e2m1x2)
    raise ValueError(
        f"values of shape {shape}{packed} with block={format.block} need a scale of shape {wanted}, not {given}"
    )


def swapped(array: Any) -> Any:
    """With its last two axes swapped. Libraries that only follow the array API standard spell that `mT`."""
    return array.swapaxes(-1, -2) if hasattr(array, "swapaxes") else array.mT
