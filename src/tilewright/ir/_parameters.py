"""A kernel's parameters: as its function declares them, as the kernel reads them, and as a launch supplies them."""

import inspect
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import gcd, inf
from numbers import Integral, Real
from typing import Annotated, Any, get_args, get_origin

from tilewright.arrays.dtypes import DType, f32, f64, i32, i64, u32, u64
from tilewright.arrays.view import View
from tilewright.builder import KernelTypeError
from tilewright.builder.strided import Strided
from tilewright.ir._arrays import Array, ArrayArgument
from tilewright.ir._static import TYPES, in_memory
from tilewright.ir._trace import KernelTrace
from tilewright.ir._values import Value
from tilewright.targets import launch

MAX_SIZE = (1 << 31) - 1
SHARED_BYTES = "shared bytes"  # the name of an argument, and of no Python parameter

_SCALAR_TYPES = (i32, i64, u32, u64, f32, f64)


@dataclass(frozen=True)
class ArrayForm:
    """All that a kernel is specialised on about an array. Its sizes and other strides come with each launch."""

    dtype: DType
    ndim: int
    contiguous_axis: int | None
    grain: int


@dataclass(frozen=True)
class ArrayParameter:
    name: str
    kind: type[ArrayArgument]
    dtype: DType | None  # if it takes only one

    @property
    def is_written(self) -> bool:
        return self.kind._writable

    def form(self, view: View) -> ArrayForm:
        if self.dtype is not None and in_memory(self.dtype) is not view.dtype:
            raise TypeError(f"{self.name} must be an array of {self.dtype}, not of {view.dtype}")
        if view.dtype not in map(in_memory, TYPES):
            raise TypeError(f"{self.name} holds {view.dtype.long_name}, which kernels lack: view it as a real type")
        if self.is_written:
            view.check_as_result(self.name)
        shape, strides = _axes(view)
        if max(shape) > MAX_SIZE:
            raise ValueError(f"{self.name} has an axis of {max(shape)} elements, and sizes are i32: reshape it")
        contiguous = max((axis for axis, stride in enumerate(strides) if stride == 1), default=None)
        others = [stride for axis, stride in enumerate(strides) if axis != contiguous]
        return ArrayForm(view.dtype, len(shape), contiguous, gcd(view.alignment // view.dtype.size, *others))

    def declare(self, trace: KernelTrace, form: ArrayForm) -> Array:
        k, axes = trace.k, range(form.ndim)
        origin = k.pointer(self.name, form.dtype, writable=self.is_written)
        shape = tuple(k.argument(f"{self.name} size {axis}", i32) for axis in axes)
        strides = tuple(
            1 if axis == form.contiguous_axis else k.argument(f"{self.name} stride {axis}", i64) for axis in axes
        )
        # A stray access on a CPU would harm the whole process.
        return self.kind(trace, Strided(origin, shape, strides, form.grain, is_checked=not trace.is_gpu))

    def arguments(self, view: View) -> Iterator[tuple[str, launch.Argument]]:
        yield self.name, launch.Address(self.name, 0, view.span)
        for axis, (size, stride) in enumerate(zip(*_axes(view), strict=True)):
            yield f"{self.name} size {axis}", size
            yield f"{self.name} stride {axis}", stride


def _axes(view: View) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """An array without axes has one, of a single element."""
    return view.shape or (1,), view.strides or (1,)


@dataclass(frozen=True)
class ScalarParameter:
    """It travels as its bits, since the launcher converts no number."""

    name: str
    dtype: DType

    def declare(self, trace: KernelTrace) -> Value:
        return Value(trace, trace.k.argument(self.name, u32 if self.dtype.bits == 32 else u64).bitcast(self.dtype))

    def bits(self, given: Any) -> int:
        dtype = self.dtype
        is_taken = type(given) is int or isinstance(given, Real if dtype.is_float else Integral)
        if not is_taken:
            wanted = "a real number" if dtype.is_float else "an integer"
            raise TypeError(f"{self.name} is an {dtype}, so it must be {wanted}, not {type(given).__name__}")
        if dtype.is_float:
            try:
                content = struct.pack("<f" if dtype is f32 else "<d", given)
            except (OverflowError, struct.error):
                return self.bits(inf if given > 0 else -inf)
            return int.from_bytes(content, "little")
        if not (-dtype.largest - 1 if dtype.kind == "int" else 0) <= int(given) <= dtype.largest:
            raise ValueError(f"{self.name} is an {dtype}, which cannot hold {given}")
        return int(given) % (1 << dtype.bits)


def parameters_of(function: Callable[..., object]) -> list[ArrayParameter | ScalarParameter]:
    """Those after the builder."""
    declared = list(inspect.signature(function).parameters.values())
    if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in declared):
        raise KernelTypeError("a kernel takes plain parameters: no *args, **kwargs or keyword-only ones")
    parameters = [_parameter(each.name, _evaluated(each, function)) for each in declared[1:]]
    if not any(isinstance(each, ArrayParameter) for each in parameters):
        raise KernelTypeError("a kernel takes the builder and then at least one array: def copy(k, x: ir.In, ...)")
    return parameters


def _evaluated(parameter: inspect.Parameter, function: Callable[..., object]) -> object:
    """Under `from __future__ import annotations` an annotation is text, which may name what the function closes on."""
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    function, enclosed = inspect.unwrap(function), {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is not filled yet
            enclosed[name] = cell.cell_contents
    try:
        return eval(parameter.annotation, function.__globals__, enclosed)
    except NameError as error:
        raise KernelTypeError(
            f"the annotation of '{parameter.name}' is kept as text, and its '{error.name}' is out of reach: "
            "use a global name, or one that the kernel's body uses too"
        ) from None


def _parameter(name: str, annotation: object) -> ArrayParameter | ScalarParameter:
    kind, dtype = get_args(annotation)[:2] if get_origin(annotation) is Annotated else (annotation, None)
    if isinstance(kind, type) and issubclass(kind, ArrayArgument):
        return ArrayParameter(name, kind, dtype if isinstance(dtype, DType) else None)
    if isinstance(kind, DType) and kind in _SCALAR_TYPES:
        return ScalarParameter(name, kind)
    raise KernelTypeError(
        f"annotate the parameter '{name}': an array with ir.In, ir.Out or ir.InOut, "
        f"and a number with one of {', '.join(f'ir.{each}' for each in _SCALAR_TYPES)}"
    )
