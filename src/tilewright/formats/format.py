"""How a quantised array stands for its values. A plain array has no format but its type."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, TypeAlias

from tilewright.arrays.dtypes import DType, bf16, e4m3, e8m0, f16, f32, f64, u8
from tilewright.arrays.view import View
from tilewright.integers import ceil_div

Block: TypeAlias = tuple[int, int]  # rows and columns; WHOLE stands for all of them
WHOLE = -1
SCALE_TYPES = (f32, e8m0, f16, bf16, f64, e4m3, u8)


class Format(NamedTuple):
    """All about a quantised array but its arrays and their sizes."""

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


def unpacked_shape(shape: tuple[int, ...], packing: Block) -> tuple[int, ...]:
    return (*shape[:-2], *(size * packing[0] for size in shape[-2:-1]), shape[-1] * packing[1])
