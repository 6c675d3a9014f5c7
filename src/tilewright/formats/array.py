"""Arrays of narrow codes, with a scale for each block of them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn, Self

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype
from tilewright.formats.format import Block, Format
from tilewright.formats.indexing import indexed
from tilewright.formats.parts import checked_parts

PARTS = ("data", "scale", "zero", "tensor_scale", "order")  # the fields that hold an array, or None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantizedArray:
    """What `tw.Quantized` holds. Making one checks that the parts fit together, so they cannot be replaced."""

    data: Any
    scale: Any
    format: Format
    zero: Any
    tensor_scale: Any
    order: Any

    __array_ufunc__ = None  # so that NumPy and CuPy leave `@` to it

    def __init__(
        self,
        data: Any,
        scale: Any,
        block: Any = None,
        *,
        dtype: Any = None,
        packed_axis: int = -1,
        zero: Any = None,
        tensor_scale: Any = None,
    ) -> None:
        vars(self).update(checked_parts(data, scale, block, dtype, packed_axis, zero, tensor_scale), order=None)

    @classmethod
    def unchecked(
        cls, data: Any, scale: Any, format: Format, zero: Any = None, tensor_scale: Any = None, order: Any = None
    ) -> Self:
        """From parts that are known to fit: checking them costs more than a launch."""
        made = cls.__new__(cls)
        for name, each in zip(("format", *PARTS), (format, data, scale, zero, tensor_scale, order), strict=True):
            object.__setattr__(made, name, each)  # torch.compile cannot trace `vars` in version 2.11
        return made

    @property
    def block(self) -> Block | None:
        return self.format.block

    @property
    def dtype(self) -> str:
        """The name of the codes' type."""
        return self.format.dtype.name

    @property
    def packed_axis(self) -> int:
        return -2 if self.format.packing[0] > 1 else -1

    @property
    def is_prepacked(self) -> bool:
        return self.format.prepacking is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, which for packed data is not the data's."""
        return self.format.values_shape(self.format.data_shape(tuple(self.data.shape)))

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def nbytes(self) -> int:
        """Of all its arrays."""
        return sum(prod(x.shape) * as_dtype(x.dtype, name, ARRAY_TYPES).size for name, x in parts_of(self).items())

    @property
    def device(self) -> Any:
        """As its library names it."""
        return self.data.device

    @property
    def T(self) -> Self:  # noqa: N802
        """The last two axes swapped, without a copy."""
        data, scale, format, zero = self.data, self.scale, self.format, self.zero
        if format.prepacking:
            return self._with_same_arrays_transposed
        if len(data.shape) < 2:
            return self
        if format.block:
            scale, zero = swapped(scale), zero if zero is None else swapped(zero)
        return self.unchecked(swapped(data), scale, format.transposed, zero, self.tensor_scale)

    @property
    def _with_same_arrays_transposed(self) -> Self:
        """It holds no view that could go out of date, so it is kept for each `x @ p.T`."""
        kept: Self | None = getattr(self, "_transposed", None)  # torch.compile cannot trace cached_property's lock
        if kept is None:
            kept = self.unchecked(format=self.format.transposed, **parts_of(self))
            object.__setattr__(self, "_transposed", kept)
        return kept

    def __getitem__(self, index: Any) -> Self:
        return self.unchecked(format=self.format, **indexed(parts_of(self), self.format, self.shape, index))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a quantised array does not turn into its values by itself: call its dequantize()")

    def __repr__(self) -> str:
        scales, notes = self.format.scale_dtype, [*parts_of(self)][2:] + ["prepacked"] * self.is_prepacked
        facts = ", ".join((f"shape={self.shape}, dtype={self.dtype}, block={self.block}, scales={scales}", *notes))
        return f"{type(self).__name__}({facts})"


def parts_of(array: QuantizedArray) -> dict[str, Any]:
    """Its arrays, by the names that `unchecked` takes."""
    return {name: part for name in PARTS if (part := getattr(array, name)) is not None}


def swapped(array: Any) -> Any:
    """With its last two axes swapped. Libraries that only follow the array API standard spell that `mT`."""
    return array.swapaxes(-1, -2) if hasattr(array, "swapaxes") else array.mT
