"""Reading parts of the arguments in f64, however they are stored. What a code means is ml_dtypes' word."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from tilewright.arrays.dtypes import FACTOR_TYPES, DType, e2m1, e2m1x2, f32, i4, i8, nf4, u4
from tilewright.check.prepacked import plain_codes, plain_qparams
from tilewright.check.spaces import Array, ArraySpace, dtype_of
from tilewright.formats.array import QuantizedArray, parts_of
from tilewright.formats.format import NF4_LEVELS, WHOLE, Block

_ENDLESS = 1 << 62  # the side of a block that covers a whole axis


@dataclass(frozen=True)
class Values:
    """An array whose parts are widened as they are indexed.

    It holds plain memory, since torch lacks many operations on fp8, and copies a lazy conjugate whole for others.
    """

    space: ArraySpace
    array: Array
    dtype: DType

    @classmethod
    def of(cls, space: ArraySpace, array: Array, dtype: DType) -> Self:
        if _is_coded(dtype):
            return cls(space, array.view(space.xp.uint8), dtype)
        if getattr(array, "is_conj", bool)():
            return cls(space, array.conj(), dtype.conjugate)
        return cls(space, array, dtype)

    def viewed(self, view: Callable[[Array], Array]) -> Self:
        return replace(self, array=view(self.array))

    def __getitem__(self, where: tuple[Any, ...]) -> Array:
        if _is_coded(self.dtype):
            return self.decode(self.array[where])
        wide = self.space.widen(self.array[where])
        return wide.conj() if self.dtype.conjugated else wide

    def decode(self, codes: Array) -> Array:
        return self._meanings[self.space.integers(codes)]

    @cached_property
    def _meanings(self) -> Array:
        if self.dtype is nf4:
            return self.space.widen(np.array(NF4_LEVELS))
        # NumPy knows these names once `e2m1.numpy` has loaded ml_dtypes.
        meanings: dict[DType, Any] = {e2m1x2: e2m1.numpy, i4: "int4", u4: "uint4"}
        codes = np.arange(16 if self.dtype.is_packed else 256, dtype=np.uint8)
        return self.space.widen(codes.view(meanings.get(self.dtype, self.dtype.numpy)).astype(np.float64))


def _is_coded(dtype: DType) -> bool:
    return dtype.is_packed or (dtype.is_float and dtype.bits == 8)


@dataclass(frozen=True)
class FactorValues:
    """The values of `a` or `b`, as given or as lines: [*batch, M or N, K]."""

    data: Values
    shape: tuple[int, ...]
    scale: Values | None = None
    block: Block = (_ENDLESS, _ENDLESS)
    packing: Block = (1, 1)
    zero: Values | None = None
    tensor_scale: Values | None = None
    places: Array | None = None  # for a weight with an order, where along its own K each k is

    @classmethod
    def of(cls, space: ArraySpace, given: Any, argument: str) -> Self:
        if not isinstance(given, QuantizedArray):
            array = space.adopt(given, argument)
            return cls(Values.of(space, array, dtype_of(array, argument, FACTOR_TYPES)), tuple(array.shape))
        format, places = given.format, None
        parts = {name: space.adopt(part, f"{argument}.{name}") for name, part in parts_of(given).items()}

        def qparam(name: str, dtype: DType | None) -> Values | None:
            return Values.of(space, plain_qparams(space, parts[name], dtype, format), dtype) if dtype else None

        if "order" in parts:
            format.check_order(argument)
            places = space.xp.argsort(parts["order"])
        codes = parts["data"].view(space.xp.int8 if format.dtype is i8 else space.xp.uint8)
        data = Values.of(space, plain_codes(space, codes, format), format.dtype)
        scale, zero = qparam("scale", format.scale_dtype), qparam("zero", format.zero_dtype)
        factor = Values(space, parts["tensor_scale"], f32) if "tensor_scale" in parts else None
        rows, columns = (_ENDLESS if side == WHOLE else side for side in format.block or (WHOLE, WHOLE))
        return cls(data, given.shape, scale, (rows, columns), format.packing, zero, factor, places)

    @property
    def qparam_count(self) -> int:
        return sum(each is not None for each in (self.scale, self.zero, self.tensor_scale))

    @property
    def dtype(self) -> DType:
        return self.data.dtype.plain

    def as_lines(self, shape: tuple[int, ...], *, transposed: bool = False) -> Self:
        """With the batch broadcast, and K last. The shape's K may be less than the data's."""

        def arranged(array: Array) -> Array:
            matrices = array[(None,) * (2 - array.ndim) + (...,)]
            matrices = matrices.mT if transposed else matrices
            return self.data.space.xp.broadcast_to(matrices, (*shape[:-2], *matrices.shape[-2:]))

        block, packing = ((each[1], each[0]) if transposed else each for each in (self.block, self.packing))
        scale, zero, factor = (x and x.viewed(arranged) for x in (self.scale, self.zero, self.tensor_scale))
        return type(self)(self.data.viewed(arranged), shape, scale, block, packing, zero, factor, self.places)

    def line_count(self, where: tuple[slice, ...]) -> int:
        return prod(len(range(size)[part]) for size, part in zip(self.shape, where, strict=False))

    def read(self, where: tuple[Any, ...], run: slice = slice(None)) -> Array:
        """A run of K of some lines, which `where` names by slices alone or by arrays of indices alone."""
        depths, (*batch, lines) = run.indices(self.shape[-1]), where
        if self.scale is None:
            return self.data[*where, slice(*depths)]
        integers = self.data.space.integers
        if isinstance(lines, slice):
            lines = np.arange(*lines.indices(self.shape[-2]))
        else:
            batch = [integers(each)[:, None] for each in batch]
        i, k = integers(lines)[:, None], integers(np.arange(*depths))
        k = k if self.places is None else self.places[k]
        if self.packing == (1, 1):
            values = self.data[*batch, i, k]
        else:
            pairs = integers(self.data.array[*batch, i // self.packing[0], k // self.packing[1]])
            values = self.data.decode((pairs >> 4 * (i % self.packing[0] + k % self.packing[1])) & 15)
        block = (*batch, i // self.block[0], k // self.block[1])
        values = (values - self.zero[block] if self.zero else values) * self.scale[block]
        return values * self.tensor_scale[*batch, i * 0, k[:1] * 0] if self.tensor_scale else values
