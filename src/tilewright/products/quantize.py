"""`quantize`."""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype, bf16, e2m1, e2m1x2, e4m3, e8m0, f16, f32, f64, i4, nf4, u4, u8
from tilewright.arrays.view import View
from tilewright.formats.array import swapped
from tilewright.formats.format import WHOLE, Block, Format, as_block, scale_shape
from tilewright.formats.parts import CODE_TYPES
from tilewright.kernels.quantize import measuring, quantizing, searching
from tilewright.kernels.quantize.search import RUN, reach, top_level
from tilewright.matrix import Matrix
from tilewright.products.weights.quantized import Quantized
from tilewright.runtime.dispatch import run
from tilewright.runtime.op import Op
from tilewright.targets.launch import Launcher, Schedule, Values

_PLAIN_TYPES = (f16, bf16, f32, f64)
_SCALE_TYPES = (f32, bf16, f16, e8m0, e4m3)
_WEIGHT_CODES = (i4, u4, nf4, u8)  # which only the search kernel makes


def quantize(
    x: Any,
    dtype: Any,
    *,
    block: Any = None,
    scale_dtype: Any = "f32",
    search: bool = True,
    target: str | None = None,
    stream: Any = None,
) -> Quantized:
    """Round `x` to narrow codes, with a scale for each block, where it lives.

    Without a search, a scale is `amax / largest`: the block's largest magnitude over the type's. It is at least 2^-126,
    or 2^-24 in f16. In e8m0 it is 2^(⌊log₂ amax⌋ - ⌊log₂ largest⌋), so a block's largest values may saturate. Under any
    other type, data past the scale's reach counts as Inf. A code is `x / scale` in f32 or f64, rounded to even.

    A search tries up to 25 scales for each block. Those of i4 and nf4 may be negative, which gives the longer side of
    their levels to either sign. Zero points are whole numbers, so 0 stays exact. Under e4m3 scales, the `tensor_scale`
    takes the largest to about 448.

    Args:
        x: A NumPy, torch, CuPy, JAX or other DLPack array of f16, bf16, f32 or f64. Any strides work.
        dtype: "i4", "u4", "nf4", "e2m1" or "u8", for weights; or "i8", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3"
            or "e3m2". Unsigned codes get zero points.
        block: The rows and columns that share a scale, with -1 for a whole axis: (1, -1) gives one for each row.
            None gives one for the whole array. A weight's block is (1, n) or (n, 1), with n a multiple of 16 or -1.
        scale_dtype: "f32", "bf16" or "f16"; "e8m0" for powers of two; or "e4m3", which adds a `tensor_scale`.
        search: Whether the codes for weights get the scales with the least error. The call then waits for the
            device, and raises ValueError for NaN or Inf. Else a block's largest magnitude decides its scale.
        target, stream: As for `matmul`.

    Returns:
        New arrays of the same library, which are column-major if `x` is. Without a search, and in a graph that is
        being captured, a block with NaN or Inf has a NaN scale. Codes of four bits are packed two to a byte; fp4 only
        if the last axis is even. Where the library lacks a type, the array is uint8.
    """
    if not isinstance(search, bool):
        raise TypeError(f"search must be True or False, not {search!r}")
    settings = target, dtype, as_block(block), scale_dtype, search
    quantized: Quantized = run(_Quantizing, {"x": x}, (), settings, stream)
    return quantized


def _is_a_stretch(block: Block | None) -> bool:
    """Of one row or one column, and made of the search's whole runs."""
    return block is not None and any(
        one == 1 and (side == WHOLE or side % RUN == 0) for one, side in (block, block[::-1])
    )


def _format(shape: tuple[int, ...], dtype: DType, block: Block | None, scale_dtype: DType) -> Format:
    if scale_dtype is e4m3 and not (dtype.is_packed or dtype is e2m1):
        raise TypeError(f"e4m3 scales are for codes of four bits, not for {dtype}: use f32, bf16 or f16")
    if scale_dtype is e8m0 and dtype in _WEIGHT_CODES:
        raise TypeError(f"{dtype} codes take no e8m0 scales: use f32, bf16 or f16")
    if (dtype in _WEIGHT_CODES or scale_dtype is e4m3) and not _is_a_stretch(block):
        raise ValueError(
            f"block={block} does not fit {dtype} codes with {scale_dtype} scales: "
            f"a weight of shape [N, K] takes (1, n), with n a multiple of {RUN}, or -1 for whole rows"
        )
    scale_shape(shape, block)  # which refuses a vector
    if dtype.plain is e2m1:
        return Format(e2m1, scale_dtype, block, (1, 1)) if shape[-1] % 2 else Format(e2m1x2, scale_dtype, block, (1, 2))
    packing = (1, 1) if not dtype.is_packed else (1, 2) if block and block[0] == 1 else (2, 1)
    if dtype.is_packed and (depth := shape[packing.index(2) - 2]) % 2:
        raise ValueError(f"{dtype} codes are two to a byte along their blocks, and x has {depth} there: pad it by one")
    return Format(dtype, scale_dtype, block, packing, u8 if dtype in (u4, u8) else None)


class _Quantizing(Op):
    """Kernels go along rows, so they get a column-major array's transpose."""

    gives_bytes, schedule = True, Schedule(())

    def __init__(
        self, views: Any, formats: Any, target: Any, dtype: Any, block: Block | None, scales: Any, search: bool
    ) -> None:
        super().__init__(views, formats, target)
        self.refuse_quantised("x")
        if not (x := self.views["x"]).shape:
            raise ValueError("x is a scalar: reshape it to have at least one axis")
        as_dtype(x.dtype, "x", _PLAIN_TYPES)
        dtype, scale_dtype = as_dtype(dtype, "dtype", CODE_TYPES), as_dtype(scales, "scale_dtype", _SCALE_TYPES)
        self._format = format = _format(x.shape, dtype, block, scale_dtype)
        self._is_flipped = len(x.shape) > 1 and _goes_down(_matrix("x", x))
        self._turned = set[str]()  # the results of which the transpose is allocated
        source, codes, chip = _matrix("x", x), self._codes(x.shape), self.target.chip
        if self._is_flipped:
            source, codes, block = source.transposed, codes.transposed, block and block[::-1]

        self._searches = search and (dtype in _WEIGHT_CODES or dtype.plain is e2m1) and _is_a_stretch(block)
        if not (self._searches or dtype in _WEIGHT_CODES or scale_dtype is e4m3):
            self.schedule = quantizing(source, codes, block, chip)
        else:
            self._top = top_level(format.dtype) * e4m3.largest if scale_dtype is e4m3 else 1
            # Under other scales than e4m3 this is just the largest magnitude, by which the host finds bad values.
            overall = _matrix("tensor_scale", self._result("tensor_scale", f32, ()))
            first = measuring(source, overall, self._top, chip) if search or scale_dtype is e4m3 else Schedule(())
            assert block
            rest = searching(source, codes, block, overall if scale_dtype is e4m3 else None, chip, tries_all=search)
            self.schedule = replace(first, launches=(*first.launches, *rest))
        self.finish = self._assembled

    def around(self, launcher: Launcher) -> Launcher:
        if not self._searches:
            return launcher
        place, format = self.slots.index("tensor_scale"), self._format
        limit = reach(format.dtype, format.scale_dtype)

        def checked(values: Values, stream: int) -> None:
            launcher(values, stream)
            content = self.target.read_back(values[place], f32.size, stream)
            largest = struct.unpack("f", content)[0] * self._top if content else 0
            if not largest < 1.001 * f32.largest:
                raise ValueError("x holds NaN or Inf, or is beyond the range of f32: a quantised weight must be finite")
            if format.scale_dtype is f16 and largest > limit:
                raise ValueError(
                    f"x reaches {largest:g}, and {format.dtype} codes under f16 scales only {limit:g}: "
                    "use scale_dtype='bf16' or 'f32'"
                )

        return checked

    def _result(self, name: str, dtype: DType, shape: tuple[int, ...]) -> View:
        """Have each call make an array that lies as x does."""
        if self._is_flipped and len(shape) > 1 and min(shape[-2:]) > 1:
            self._turned.add(name)
            shape = (*shape[:-2], shape[-1], shape[-2])
        self.results[name] = made = View.contiguous(dtype, shape, self.device)
        return made.transposed if name in self._turned else made

    def _codes(self, shape: tuple[int, ...]) -> Matrix:
        format, (rows, columns) = self._format, self._format.scale_block
        sides = (size // side for size, side in zip(shape[-2:], format.packing[-len(shape) :], strict=True))
        data = _matrix("data", self._result("data", format.dtype, (*shape[:-2], *sides)))
        values = (*data.shape[:-2], data.shape[-2] * format.packing[0], shape[-1])

        def qparam(name: str, dtype: DType) -> Matrix:
            each = _matrix(name, self._result(name, dtype, scale_shape(shape, format.block)))
            covered = (*values[:-2], each.shape[-2] * rows, each.shape[-1] * columns)  # by all of them
            return replace(each.broadcast(covered), block=(rows, columns))

        scale, zero = qparam("scale", format.scale_dtype), qparam("zero", u8) if format.zero_dtype else None
        return replace(data, shape=values, block=format.packing, scale=scale, zero=zero)

    def _assembled(self, made: list[Any]) -> Quantized:
        parts = {name: swapped(x) if name in self._turned else x for name, x in zip(self.results, made, strict=True)}
        if self._format.scale_dtype is not e4m3:
            parts.pop("tensor_scale", None)
        return Quantized.unchecked(format=self._format, **parts)


def _matrix(slot: str, view: View) -> Matrix:
    """A vector is one row. Axes of size one get a stride of zero, which stands in the way of no alignment."""
    return Matrix.of(slot, view).broadcast((1,) * (2 - len(view.shape)) + view.shape)


def _goes_down(matrix: Matrix) -> bool:
    rows, columns = matrix.shape[-2:]
    return rows > 1 and (columns == 1 or not matrix.row_major)
