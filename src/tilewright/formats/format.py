"""How a quantised array stands for its values. A plain array has no format but its type."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from tilewright.arrays.dtypes import DType, bf16, e2m1, e4m3, e8m0, f16, f32, f64, i8, i32, nf4, u8
from tilewright.arrays.view import View
from tilewright.integers import ceil_div

Block: TypeAlias = tuple[int, int]  # rows and columns; WHOLE stands for all of them
WHOLE = -1
SCALE_TYPES = (f32, e8m0, f16, bf16, f64, e4m3, u8)
ZERO_TYPES = (u8, i8, f16, bf16, f32, f64)
CHUNK = 32  # packed codes in 16 bytes
SLAB = 64  # a prepacked row's scales for so many codes lie side by side

# The levels of QLoRA's NormalFloat (Dettmers et al., 2023), which are evenly spaced quantiles of a normal distribution
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

_Number = TypeVar("_Number", bound=Any)


def interleaved_place(code: _Number) -> _Number:
    """Which nibble of a prepacked row holds a code.

    Word q of a chunk holds codes 2q, 2q + 8, 2q + 16 and 2q + 24 in its low half, and the code after each in its high
    half. Those are what lane q of a quad gives to two of NVIDIA's instructions, and one mask takes out a pair.
    """
    return cast(_Number, code & -CHUNK | (code & 7) << 2 | code >> 3 & 3)


def is_exact(codes: DType, scale: DType | None, zero: DType | None, dtype: DType) -> bool:
    """Whether f16 or bf16 holds every value of a format."""
    if codes is nf4 or zero is not None:
        return False
    return scale is None or (codes.plain is e2m1 and (scale is e4m3 or (scale, dtype) == (e8m0, bf16)))


class Prepacking(NamedTuple):
    """Of a weight that `prepack` made. Its arrays are never transposed, since not every library has views."""

    held: tuple[DType, ...]  # the types of the source's data, scale and zero
    packed_axis: int  # the source's
    is_transposed: bool = False


class Format(NamedTuple):
    """All about a quantised array but its arrays and their sizes."""

    dtype: DType  # of the data's elements
    scale_dtype: DType
    block: Block | None  # None if one scale serves the whole array
    packing: Block  # the values in one element of the data
    zero_dtype: DType | None = None
    # Prepacked for a GPU, 4-bit codes are interleaved and their rows padded. Small blocks share elements of `scale`.
    is_prepacked: bool = False
    padding: int = 0  # the codes that follow each row
    prepacking: Prepacking | None = None

    @property
    def transposed(self) -> Format:
        return _transposed(self)

    def values_shape(self, data: tuple[int, ...]) -> tuple[int, ...]:
        """Given the shape of the data."""
        sides = zip(data[-2:], self.packing[-len(data) :], strict=True)
        return (*data[:-2], *(size * 2 - self.padding if side == 2 else size for size, side in sides))

    def fields(self, qparam: DType) -> Block:
        """How many scales or zero points of this type an element of their array holds, down and across."""
        if not (self.is_prepacked and self.dtype.is_packed and self.block):
            return 1, 1
        along = self.packing.index(2)
        shares = self.block[along] in (16, 32) and self.block[1 - along] == 1
        count = max(min(SLAB // self.block[along], 4 // qparam.size), 1) if shares else 1
        return (1, count) if along else (count, 1)

    @property
    def scale_block(self) -> Block:
        """The block by which a kernel indexes the scales. Along a WHOLE side their stride is zero, so 1 will do."""
        rows, columns = (1 if side == WHOLE else side for side in self.block or (1, 1))
        return rows, columns

    def fits(self, shape: tuple[int, ...], given: tuple[int, ...], fields: Block = (1, 1)) -> bool:
        """Whether values of that shape can have scales of the `given` one, whose batch axes may broadcast."""
        wanted = scale_shape(shape, self.block)
        wanted = (*wanted[:-2], *map(ceil_div, wanted[-2:], fields))
        sizes = zip(given[::-1], wanted[::-1], strict=False)
        return len(given) <= len(wanted) and given[-2:] == wanted[-2:] and all(n in (1, full) for n, full in sizes)

    @property
    def turns_qparams(self) -> bool:
        """Whether `prepack` has laid its scales and zero points along N, as arrays of [..., blocks, N and padding]."""
        if not (self.prepacking and self.is_prepacked and self.block):
            return False
        return self.block[self.prepacking.is_transposed] == 1

    def data_shape(self, held: tuple[int, ...]) -> tuple[int, ...]:
        """Given the shape of the array that holds the data."""
        if self.prepacking is None:
            return held
        sides = held[-2], held[-1] - (0 if self.dtype.is_packed else self.padding)
        return (*held[:-2], *(sides[::-1] if self.prepacking.is_transposed else sides))

    def data_view(self, held: View) -> View:
        if self.prepacking is None or len(held.shape) < 2:
            return held
        return replace(held.transposed if self.prepacking.is_transposed else held, shape=self.data_shape(held.shape))

    def qparam_view(self, held: View, data: View) -> View:
        """Given the views of the arrays that hold the scales or zero points, and the data."""
        if self.prepacking is None or min(len(held.shape), len(data.shape)) < 2:
            return held
        if self.turns_qparams:
            held = replace(held, shape=(*held.shape[:-1], min(held.shape[-1], data.shape[-2])))
        return held.transposed if self.turns_qparams != self.prepacking.is_transposed else held

    def check(self, data: View, parts: Mapping[str, View], argument: str) -> None:
        """The parts fitted when they were put together, but an array's shape and type can be changed in place."""
        has_data = len(data.shape) > bool(self.prepacking) and data.dtype in (self.dtype, u8)
        for name, view in parts.items():
            if not (has_data and self._holds(name, view, self.values_shape(data.shape))):
                raise ValueError(f"the {name} of {argument} no longer fits its data: make a new tw.Quantized")

    def check_order(self, factor: str) -> None:
        """For one with an order that is the factor "a" or "b"."""
        if self.prepacking is None or self.prepacking.is_transposed != (factor == "b"):
            raise ValueError(
                f"{factor} has an order of its K, but this product sums over its N: write x @ p.T or p @ x, "
                "or dequantize it"
            )

    def _holds(self, part: str, view: View, shape: tuple[int, ...]) -> bool:
        if part == "order":
            depth = shape[-2 if self.prepacking and self.prepacking.is_transposed else -1]
            return (view.dtype, view.shape, view.strides) == (i32, (depth,), (1,))
        if part == "tensor_scale":
            each_matrix = self._replace(block=(WHOLE, WHOLE) if view.shape and len(shape) > 1 else None)
            return view.dtype is f32 and each_matrix.fits(shape, view.shape)
        dtype = self.zero_dtype if part == "zero" and self.zero_dtype else self.scale_dtype
        fields = self.fields(dtype)
        is_raw = view.dtype.is_integer if fields != (1, 1) else view.dtype is u8 and dtype.is_float
        has_its_type = view.dtype.size == dtype.size * max(fields) and (is_raw or view.dtype is dtype)
        return has_its_type and self.fits(shape, view.shape, fields)


@lru_cache(256)
def _transposed(format: Format) -> Format:
    """Each `x @ q.T` asks for it."""
    prepacking = format.prepacking and format.prepacking._replace(is_transposed=not format.prepacking.is_transposed)
    return format._replace(
        block=format.block and format.block[::-1], packing=format.packing[::-1], prepacking=prepacking
    )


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
