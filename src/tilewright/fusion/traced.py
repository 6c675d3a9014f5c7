"""What a fused function gets in place of its arrays and numbers. It computes nothing, and records what is asked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.arrays.dtypes import DType
from tilewright.fusion.promotion import Typed, kind_of, working
from tilewright.fusion.proxy import Proxy, operation, operator_for
from tilewright.fusion.trace import Contraction, Factor, Stored, Trace, TraceError, moved
from tilewright.graph.expression import Expression, Input, Scalar, convert

Reshaping = Callable[[np.ndarray[Any, Any]], np.ndarray[Any, Any]]


def check_current(*values: object) -> None:
    for value in values:
        if isinstance(value, Traced) and any(map(value.overlaps, value.overwritten)):
            raise TraceError(
                "this value was changed in place under another name, or through a view: write y = y + x for y += x"
            )


@dataclass(frozen=True, eq=False, repr=False)
class Traced(Proxy):
    trace: Trace
    expression: Expression  # in the working type
    shape: tuple[int, ...]
    typed: Typed
    overwritten: list[Traced] = field(default_factory=list)  # which it shares with its views

    @classmethod
    def of(cls, trace: Trace, array: Stored, dtype: DType | None = None) -> Traced:
        """An array in memory. If it is held in a working type, `dtype` is the one that it stands for."""
        dtype = dtype or array.view.dtype.plain
        return cls(trace, Input(trace.name_of(array), working(dtype)), array.view.shape, Typed(dtype))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"

    def copied(self) -> Traced:
        check_current(self)
        return replace(self, overwritten=[])

    def updated(self, name: str, other: object) -> Traced:
        """Other names for its memory would see the new value, and are out of date."""
        result: Traced = operation(name, self, other)
        if self.typed.is_weak and not self.shape:  # a Python number, which never changes
            return result
        self.overwritten.append(self)
        if kind_of(result.typed.dtype) != kind_of(self.typed.dtype):
            return result
        return replace(result, expression=result.computed_as(self.typed.dtype), typed=self.typed)

    def computed_as(self, dtype: DType) -> Expression:
        """In the working type of another, with no rounding to that type itself."""
        expression, wanted = self.expression, working(dtype)
        if isinstance(expression, Scalar) and wanted.kind != "bool" and not wanted.is_integer:
            return replace(expression, dtype=wanted)  # so that 2 and 2.5 share a kernel
        return expression if wanted is working(self.typed.dtype) else convert(expression, wanted)

    def _source(self) -> Stored | None:
        """The array that it is, if nothing has been computed from that yet."""
        return self.trace.arrays.get(self.expression.name) if isinstance(self.expression, Input) else None

    def overlaps(self, other: Traced) -> bool:
        """For two views of one value."""
        mine, theirs = self._source(), other._source()
        if mine is None or theirs is None or mine.buffer != theirs.buffer:
            return True
        origin = 1 << 62  # of addresses that are never read
        return mine.view.shares_memory(origin + mine.offset, theirs.view, origin + theirs.offset)

    def in_memory(self, dtype: DType) -> Stored:
        """Where it lies as `dtype`: where it came from, or where a kernel will leave it."""
        if (source := self._source()) and source.view.dtype.plain is dtype:
            return source
        return self.trace.store(self.expression, dtype, self.shape)

    # Views. Those of a computed value make a kernel store it, unrounded.

    def _viewed(self, change: Reshaping) -> Traced:
        self.trace.count_operation()
        dtype = self.typed.dtype
        wide = working(dtype) if dtype.is_narrow else dtype
        try:
            array = _changed(self._source() or self.in_memory(wide), change)
        except _NeedsCopyError:
            array = _changed(self.trace.store(self.expression, wide, self.shape), change)
        return replace(Traced.of(self.trace, array, dtype), overwritten=self.overwritten)

    @property
    def T(self) -> Traced:  # noqa: N802
        return self._viewed(np.transpose)

    @property
    def mT(self) -> Traced:  # noqa: N802
        return self._viewed(lambda array: array.swapaxes(-1, -2))

    def __getitem__(self, index: object) -> Traced:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            raise TraceError("a traced array is indexed with integers, slices, None and '...' only")
        return self._viewed(lambda array: array[(*parts, ...) if ... not in parts else parts])

    def reshape(self, *shape: Any) -> Traced:
        wanted = np.broadcast_to(False, prod(self.shape)).reshape(*shape).shape

        def change(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
            if not array.flags.c_contiguous:
                raise _NeedsCopyError
            return array.reshape(wanted)

        return self._viewed(change)


class _NeedsCopyError(Exception):
    pass


def _changed(array: Stored, change: Reshaping) -> Stored:
    """NumPy works out the view, on a stand-in whose elements are never read."""
    stand_in = as_strided(np.zeros(1, np.uint8), array.view.shape, array.view.strides, writeable=False)
    result = change(stand_in)
    return moved(array, result.shape, result.strides, result.ctypes.data - stand_in.ctypes.data if result.size else 0)


@dataclass(frozen=True, eq=False)
class TracedQuantized:
    """A `tw.Quantized` argument, which can only be transposed and multiplied."""

    trace: Trace
    factor: Factor

    __array_ufunc__ = None
    __matmul__, __rmatmul__ = operator_for("matmul"), operator_for("matmul", reflected=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.factor.data.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> TracedQuantized:  # noqa: N802
        return self if self.ndim < 2 else TracedQuantized(self.trace, self.factor.transposed)

    mT = T  # noqa: N815


def multiplied(a: Traced | TracedQuantized, b: Traced | TracedQuantized) -> Traced:
    """a @ b. A factor that was computed is stored first, in its own type."""
    trace = a.trace
    trace.count_operation(b.trace)
    check_current(a, b)
    product = Contraction(*(Factor(x.in_memory(x.typed.dtype)) if isinstance(x, Traced) else x.factor for x in (a, b)))
    request = product.request
    dtype, (rows, columns) = request.out.dtype, (len(x.shape) > 1 for x in (a, b))
    name, scales = trace.name_product(product), []
    for scale in request.factors[2]:
        source = product.arrays[scale.slot]
        strides = (*scale.strides[:-2], *scale.strides[-2:-1] * rows, *scale.strides[-1:] * columns)
        view = replace(source.view, dtype=scale.dtype, shape=request.shape, strides=strides)
        scales.append(Input(trace.name_of(replace(source, view=view)), working(dtype)))
    trace.scales[name] = tuple(scales)
    return Traced(trace, Input(name, working(dtype)), request.shape, Typed(dtype))
