"""`quantize`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilewright.arrays.dtypes import BYTE_TYPES, DType, as_dtype, bf16, e2m1, e2m1x2, e8m0, f16, f32, f64
from tilewright.arrays.view import View
from tilewright.formats.array import swapped
from tilewright.formats.format import Block, Format, as_block, scale_shape, unpacked_shape
from tilewright.kernels.quantize import quantizing
from tilewright.matrix import Matrix
from tilewright.products.weights.quantized import Quantized
from tilewright.runtime.dispatch import run
from tilewright.runtime.op import Op
from tilewright.targets.launch import Schedule

_PLAIN_TYPES = (f16, bf16, f32, f64)


def quantize(
    x: Any, dtype: Any, *, block: Any = None, scale_dtype: Any = "f32", target: str | None = None, stream: Any = None
) -> Quantized:
    """Round `x` to narrow codes, with a scale for each block, where it lives.

    Args:
        x: A NumPy, torch, CuPy, JAX or other DLPack array of f16, bf16, f32 or f64. Any strides work.
        dtype: "i8", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2" or "e2m1", or a library's name for it.
        block: The rows and columns that share a scale, with -1 for a whole axis: (1, -1) gives one for each row.
            None gives one for the whole array.
        scale_dtype: "f32" takes a block's largest magnitude to the largest code. "e8m0" gives powers of two: for
            float codes, those of OCP MX.
        target, stream: As for `matmul`.

    Returns:
        New arrays of the same library, which are column-major if `x` is. A block with NaN or Inf has a NaN scale.
    """
    quantized: Quantized = run(_Quantizing, {"x": x}, (), (target, dtype, as_block(block), scale_dtype), stream)
    return quantized


class _Recoding(Op):
    """Kernels go along rows, so they get a column-major array's transpose."""

    gives_bytes, schedule = True, Schedule(())

    def __init__(self, views: Mapping[str, View], formats: Mapping[str, Format], target: str | None) -> None:
        super().__init__(views, formats, target)
        name, first = next(iter(views.items()))
        if not first.shape:
            raise ValueError(f"{name} is a scalar: reshape it to have at least one axis")
        self.is_flipped = len(first.shape) > 1 and _goes_down(_matrix(name, first))
        self._swaps: list[bool] = []  # for each result, whether what is allocated is its transpose

    def result(self, name: str, dtype: DType, shape: tuple[int, ...]) -> View:
        """Have each call make an array that lies as the first one does."""
        self._swaps.append(swaps := self.is_flipped and len(shape) > 1 and min(shape[-2:]) > 1)
        self.results[name] = made = View.contiguous(dtype, _swap(shape) if swaps else shape, self.device)
        return View(dtype, shape, _swap(made.strides) if swaps else made.strides, self.device)

    def turned(self, made: list[Any], place: int) -> Any:
        return swapped(made[place]) if self._swaps[place] else made[place]

    def along_rows(self, matrix: Matrix) -> Matrix:
        return matrix.transposed if self.is_flipped else matrix


class _Quantizing(_Recoding):
    def __init__(self, views: Any, formats: Any, target: Any, dtype: Any, block: Block | None, scales: Any) -> None:
        super().__init__(views, formats, target)
        self.refuse_quantised("x")
        x = self.views["x"]
        as_dtype(x.dtype, "x", _PLAIN_TYPES)
        dtype = as_dtype(dtype, "dtype", (*BYTE_TYPES, e2m1x2)).plain
        scale_dtype = as_dtype(scales, "scale_dtype", (f32, e8m0))
        pairs = 2 if dtype is e2m1 and x.shape[-1] % 2 == 0 else 1
        format = Format(e2m1x2 if pairs == 2 else dtype, scale_dtype, block, (1, pairs))
        data = self.result("data", format.dtype, (*x.shape[:-1], x.shape[-1] // pairs))
        scale = self.result("data.scale", scale_dtype, scale_shape(x.shape, block))
        source, codes = self.along_rows(_matrix("x", x)), self.along_rows(_codes(data, scale, format))
        self.schedule = quantizing(source, codes, block[::-1] if block and self.is_flipped else block, self.target.chip)
        self.finish = lambda made: Quantized.unchecked(self.turned(made, 0), self.turned(made, 1), format)


def _swap(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2])


def _matrix(slot: str, view: View) -> Matrix:
    """A vector is one row. Axes of size one get a stride of zero, which stands in the way of no alignment."""
    return Matrix.of(slot, view).broadcast((1,) * (2 - len(view.shape)) + view.shape)


def _goes_down(matrix: Matrix) -> bool:
    rows, columns = matrix.shape[-2:]
    return rows > 1 and (columns == 1 or not matrix.row_major)


def _codes(data: View, scale: View, format: Format) -> Matrix:
    codes = _matrix("data", data)
    shape = unpacked_shape(codes.shape, format.packing)
    scales = _matrix("data.scale", scale)
    rows, columns = format.scale_block
    covered = (*shape[:-2], scales.shape[-2] * rows, scales.shape[-1] * columns)  # by all the scales
    scales = replace(scales.broadcast(covered), dtype=format.scale_dtype, block=(rows, columns))
    return replace(codes, dtype=format.dtype, shape=shape, block=format.packing, scale=scales)
