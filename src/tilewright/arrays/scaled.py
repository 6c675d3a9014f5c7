"""Arrays of narrow codes, with a scale for each block of them."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tilewright.arrays.dtypes import BYTE_TYPES, DType, as_dtype, bf16, e2m1x2, e4m3, e8m0, f16, f32, f64, u8
from tilewright.arrays.libraries import common_library
from tilewright.arrays.view import View
from tilewright.integers import ceil_div

Block: TypeAlias = tuple[int, int]  # rows and columns; WHOLE stands for all of them
WHOLE = -1
SCALE_TYPES = (f32, e8m0, f16, bf16, f64, e4m3, u8)


class Encoding(NamedTuple):
    """All about a scaled array but its two arrays."""

    dtype: DType  # of the data's elements
    scale_dtype: DType
    block: Block | None  # None if one scale serves the whole array
    packing: Block  # the values in one element of the data

    @property
    def scale_block(self) -> Block:
        """The block by which a kernel indexes the scales. Along a WHOLE side their stride is zero, so 1 will do."""
        rows, columns = (1 if side == WHOLE else side for side in self.block or (1, 1))
        return rows, columns

    def fits(self, shape: tuple[int, ...], given: tuple[int, ...]) -> bool:
        """Whether values of that shape can have scales of the `given` one, whose batch axes may broadcast."""
        wanted = scale_shape(shape, self.block)
        sizes = zip(given[::-1], wanted[::-1], strict=False)
        return len(given) <= len(wanted) and given[-2:] == wanted[-2:] and all(n in (1, full) for n, full in sizes)

    def check(self, data: View, scale: View, argument: str) -> None:
        """The parts fitted when they were put together, but an array's shape and type can be changed in place."""
        has_its_types = (
            data.dtype in (self.dtype, u8) and (e8m0 if scale.dtype is u8 else scale.dtype) is self.scale_dtype
        )
        if not (has_its_types and data.shape and self.fits(unpacked_shape(data.shape, self.packing), scale.shape)):
            raise ValueError(f"the scale of {argument} no longer fits its data: make a new tw.Quantized")


def as_block(block: Any) -> Block | None:
    if block is None:
        return None
    try:
        rows, columns = map(operator.index, block)
    except (TypeError, ValueError):
        raise TypeError(f"block must be None, or rows and columns such as (1, 32), not {block!r}") from None
    if not all(0 < size < 1 << 31 or size == WHOLE for size in (rows, columns)):
        raise ValueError(f"the sides of a block are from 1 to 2^31 - 1, or -1 for a whole axis, not {block!r}")
    return rows, columns


def scale_shape(shape: tuple[int, ...], block: Block | None) -> tuple[int, ...]:
    """There is a scale for each block, and the last blocks of a row or a column may be short."""
    if block is None:
        return ()
    if len(shape) < 2:
        raise ValueError(f"blocks are cut from matrices, and the shape is {shape}: reshape it, or leave block out")
    counts = (1 if side == WHOLE else ceil_div(size, side) for size, side in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ScaledArray:
    """What `tw.Quantized` holds. Making one checks that the parts fit together, so they cannot be replaced."""

    data: Any
    scale: Any
    encoding: Encoding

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
        encoding = Encoding(named, e8m0 if scale_dtype is u8 else scale_dtype, as_block(block), packing)
        scale = _shaped(scale, unpacked_shape(tuple(data.shape), packing), encoding)
        vars(self).update(data=data, scale=scale, encoding=encoding)

    @classmethod
    def unchecked(cls, data: Any, scale: Any, encoding: Encoding) -> Self:
        """From parts that are known to fit: checking them costs more than a launch."""
        made = cls.__new__(cls)
        vars(made).update(data=data, scale=scale, encoding=encoding)
        return made

    @property
    def block(self) -> Block | None:
        return self.encoding.block

    @property
    def dtype(self) -> str:
        """The name of the data's type."""
        return self.encoding.dtype.name

    @property
    def packed_axis(self) -> int:
        return -2 if self.encoding.packing[0] > 1 else -1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, which for packed data is not the data's."""
        return unpacked_shape(tuple(self.data.shape), self.encoding.packing)

    @property
    def T(self) -> Self:  # noqa: N802
        """The last two axes swapped, without a copy."""
        if len(self.data.shape) < 2:
            return self
        dtype, scale_dtype, block, packing = self.encoding
        encoding = Encoding(dtype, scale_dtype, block and block[::-1], packing[::-1])
        return self.unchecked(swapped(self.data), self.scale if block is None else swapped(self.scale), encoding)

    def __repr__(self) -> str:
        scales = self.encoding.scale_dtype
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, block={self.block}, scales={scales})"


def _shaped(scale: Any, shape: tuple[int, ...], encoding: Encoding) -> Any:
    """Axes of size one may be missing from a scale, or be too many; batch axes may be left to broadcast."""
    wanted, given = scale_shape(shape, encoding.block), tuple(scale.shape)
    if encoding.fits(shape, given):
        return scale
    if len(given) != len(wanted) and [n for n in given if n != 1] == [n for n in wanted if n != 1]:
        return scale.reshape(wanted)
    packed = ", two to a byte," * (encoding.dtype is e2m1x2)
    raise ValueError(
        f"values of shape {shape}{packed} with block={encoding.block} need a scale of shape {wanted}, not {given}"
    )


def swapped(array: Any) -> Any:
    """With its last two axes swapped. Libraries that only follow the array API standard spell that `mT`."""
    return array.swapaxes(-1, -2) if hasattr(array, "swapaxes") else array.mT


def unpacked_shape(shape: tuple[int, ...], packing: Block) -> tuple[int, ...]:
    return (*shape[:-2], *(size * packing[0] for size in shape[-2:-1]), shape[-1] * packing[1])
