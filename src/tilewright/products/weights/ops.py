"""The launches that prepack, unpack and dequantise. Each op takes one quantised array, by the name "q"."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype, bf16, f16, f32, f64, i16, i32, u8, u16, u32, u64
from tilewright.arrays.view import ALIGNMENT, View
from tilewright.formats.array import swapped
from tilewright.formats.format import CHUNK, Block, Format, Prepacking, scale_shape
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.weights.dequantize import dequantizing
from tilewright.kernels.weights.relayout import relaying
from tilewright.matrix import Matrix
from tilewright.runtime.op import Op
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import Schedule

_UNSIGNED = {1: u8, 2: u16, 4: u32, 8: u64}
_WORDS = {2: i16, 4: i32}  # that every library has


def _matrix(slot: str, view: View) -> Matrix:
    """A vector is one row. Axes of size one get a stride of zero, which stands in the way of no alignment."""
    return Matrix.of(slot, view).broadcast((1,) * (2 - len(view.shape)) + view.shape)


def _bits(slot: str, view: View, sides: tuple[int, ...] | None = None, fields: Block = (1, 1)) -> Matrix:
    """Scales or zero points as a matrix of their own, which is `sides` large."""
    matrix, field = _matrix(slot, view), _UNSIGNED[view.dtype.size // max(fields)] if max(fields) > 1 else None
    shape = (*matrix.shape[:-2], *(sides or matrix.shape[-2:]))
    return replace(matrix, dtype=_UNSIGNED[view.dtype.size], shape=shape, block=fields, field=field)


def _codes(slot: str, view: View, shape: tuple[int, ...], format: Format) -> Matrix:
    dtype, is_interleaved = format.dtype if format.dtype.is_packed else u8, format.is_prepacked
    return replace(_matrix(slot, view), dtype=dtype, shape=shape, block=format.packing, is_prepacked=is_interleaved)


class _OnWeight(Op):
    """A call returns the new arrays by their names, and the `format` of those that are a quantised array's."""

    schedule = Schedule(())

    def __init__(self, views: Mapping[str, View], formats: Mapping[str, Format], target: Any) -> None:
        super().__init__(views, formats, target)
        self.values, scaling = self.operand("q")
        assert scaling is not None
        self.scaling = scaling
        self.qparams = {name: view for name, view in (("scale", scaling.scale), ("zero", scaling.zero)) if view}

    def result(self, name: str, dtype: DType, shape: tuple[int, ...]) -> View:
        self.results[name] = View.contiguous(dtype, shape, self.device)
        return self.results[name]

    def copy(self, source: Matrix, target: Matrix) -> None:
        self.schedule = Schedule((*self.schedule.launches, *relaying(source, target, self.target.chip)))


class PrepackOp(_OnWeight):
    def __init__(self, views: Any, formats: Any, target: Any) -> None:
        super().__init__(views, formats, target)
        old, is_for_gpu = self.scaling.format, not isinstance(self.target.chip, Cpu)
        (*batch, n, k), pairs = self.values.shape, 1 + old.dtype.is_packed
        padded = round_up(k, CHUNK // 2 * pairs if is_for_gpu else pairs)
        held = views["q"].dtype, *(each.dtype for each in self.qparams.values())
        prepacking = Prepacking(held, -2 if old.packing[0] > 1 else -1)
        new = old._replace(packing=(1, pairs), is_prepacked=is_for_gpu, padding=padded - k, prepacking=prepacking)
        data = self.result("data", u8, (*batch, n, padded // pairs))
        self.copy(_codes("q", self.values, self.values.shape, old), _codes("data", data, (*batch, n, padded), new))
        for name, view in self.qparams.items():
            self.copy(_bits(f"q.{name}", view), self._laid_out(name, view, new))
        self.finish = lambda made: dict(zip(self.results, made, strict=True), format=new)

    def _laid_out(self, name: str, view: View, format: Format) -> Matrix:
        if not format.turns_qparams:
            return _bits(name, self.result(name, view.dtype, view.shape))
        (*batch, n, blocks), fields = view.shape, format.fields(view.dtype)
        dtype = view.dtype if fields[1] == 1 else _WORDS[view.dtype.size * fields[1]]
        lines, pitch = ceil_div(blocks, fields[1]), round_up(n, ALIGNMENT // dtype.size)
        return _bits(name, self.result(name, dtype, (*batch, lines, pitch)).transposed, (pitch, blocks), fields)


class UnpackOp(_OnWeight):
    """For a weight that is not transposed."""

    gives_bytes = True

    def __init__(self, views: Any, formats: Any, target: Any) -> None:
        super().__init__(views, formats, target)
        old, (n, k) = self.scaling.format, self.values.shape[-2:]
        assert old.prepacking is not None
        (codes, *held), is_turned = old.prepacking.held, old.prepacking.packed_axis == -2
        new = Format(old.dtype, old.scale_dtype, old.block, old.packing, old.zero_dtype)
        source = _codes("q", self.values, self.values.shape, old)
        source = source.transposed if is_turned else source  # since the kernel pairs neighbours in a row
        data = self.result("data", codes, (*source.shape[:-1], source.shape[-1] // new.packing[1]))
        self.copy(source, _codes("data", data, source.shape, new))
        sides = scale_shape((n, k), old.block)
        for (name, view), dtype in zip(self.qparams.items(), held, strict=True):
            made = self.result(name, dtype, (*view.shape[:-2], *sides))
            self.copy(_bits(f"q.{name}", view, sides, old.fields(dtype)), _bits(name, made))

        def finish(made: list[Any]) -> dict[str, Any]:
            parts = dict(zip(self.results, made, strict=True), format=new)
            return parts | {"data": swapped(made[0]), "format": new._replace(packing=(2, 1))} if is_turned else parts

        self.finish = finish


class DequantizeOp(_OnWeight):
    """The kernel goes along rows, so it gets a column-major array's transpose, and the result lies as that does."""

    def __init__(self, views: Any, formats: Any, target: Any, dtype: Any) -> None:
        super().__init__(views, formats, target)
        dtype, scaling, shape = as_dtype(dtype, "dtype", (f16, bf16, f32, f64)), self.scaling, self.values.shape
        codes = scaling.applied(_matrix("q", self.values))
        if prepacking := scaling.format.prepacking:
            is_turned = prepacking.is_transposed
        else:
            is_turned = codes.shape[-2] > 1 and (codes.shape[-1] == 1 or not codes.row_major)
        codes = codes.transposed if is_turned else codes
        out = _matrix("out", self.result("out", dtype, codes.shape[-len(shape) :]))
        factor = (
            Matrix.of("q.tensor_scale", scaling.tensor_scale).broadcast(codes.shape) if scaling.tensor_scale else None
        )
        self.schedule = Schedule((*dequantizing(codes, factor, out, self.target.chip),))
        self.finish = lambda made: swapped(made[0]) if is_turned else made[0]
