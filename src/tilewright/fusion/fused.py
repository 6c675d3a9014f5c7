"""The public face: `fuse`, and the function that it returns."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, overload

import numpy as np

import tilewright.fusion.operations  # noqa: F401, which fills the table that traced values look in
from tilewright.arrays.libraries import DLPack, Library, common_library
from tilewright.arrays.scaled import ScaledArray
from tilewright.float_mode import in_ieee_mode
from tilewright.fusion.program import Argument, Program, Settings
from tilewright.fusion.steps import Tiling
from tilewright.fusion.traced import Traced, TracedQuantized, check_current
from tilewright.planning.options import Options
from tilewright.products.arguments import regular
from tilewright.products.dispatch import ON_NEW_THREAD_COUNT, Key, remember

_NUMBERS: tuple[Any, ...] = (int, float, complex)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_ALIVE: weakref.WeakValueDictionary[int, Fused] = weakref.WeakValueDictionary()


def _forget() -> None:
    for reference in _ALIVE.valuerefs():  # a list, so that other threads may go on making more
        if (each := reference()) is not None:
            each._programs.clear()


ON_NEW_THREAD_COUNT.append(_forget)


class Fused:
    """A function that `fuse` has wrapped. It is traced once for each signature of its arguments."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function)
        self._function, self._settings, names = function, settings, inspect.signature(function).parameters
        self._positional = [name for name, each in names.items() if each.kind in _POSITIONAL]
        self._programs: dict[Key, Program] = {}
        self._latest: Program | None = None
        _ALIVE[id(self)] = self
        if unknown := [name for name in (settings.tiling.shared if settings.tiling else ()) if name not in names]:
            raise ValueError(f"tiling names {unknown[0]!r}, which is none of the arguments: {', '.join(names)}")

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    @in_ieee_mode
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Traced | TracedQuantized) for each in (*args, *kwargs.values())):
            # Inside another fused function, it is part of that one.
            return self._function(*map(_copied, args), **{name: _copied(each) for name, each in kwargs.items()})
        program, arguments = self._prepare(args, kwargs)
        address = program.library.address
        return program.run([address(each.given) if each.is_array else each.given for each in arguments])

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The kernels that a call with these arguments runs; without any, those of the latest call."""
        return self._program_for(args, kwargs).explain()

    def assembly(self, *args: Any, **kwargs: Any) -> str:
        """Their generated code."""
        return self._program_for(args, kwargs).assembly()

    @in_ieee_mode
    def _program_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        if args or kwargs:
            return self._prepare(args, kwargs)[0]
        if self._latest is None:
            raise ValueError("the kernels depend on the arguments: pass them, or call the function first")
        return self._latest

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, list[Argument]]:
        names = self._positional[: len(args)]
        names += [f"argument {number + 1}" for number in range(len(names), len(args))]
        given = [*args, *kwargs.values()]
        arguments, outline, places = list[Argument](), list[object](kwargs), list[int]()
        for place, (name, value) in enumerate(zip((*names, *kwargs), given, strict=True)):
            if found := _arguments_in(name, value):
                arguments += found
                places.append(place)
            outline.append(len(found) or _with_types(value))
        if not (arrays := {each.name: each.given for each in arguments if each.is_array}):
            raise TypeError("a fused function needs an array among its arguments, to know where to run")
        library = common_library(arrays)
        if isinstance(library, DLPack):
            arguments = _converted(arguments, lambda array, name: library.borrow(array, 0, name))
        key = (*outline, *[_signature(library, each) for each in arguments])
        try:
            program = self._programs.get(key)
        except TypeError as error:
            raise TypeError(f"an argument that is no array and no number must be hashable: {error}") from None

        def call(stand_ins: list[Any]) -> Any:
            values = [*given]
            for place, stand_in in zip(places, stand_ins, strict=True):
                values[place] = stand_in
            return self._function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        if program is None:  # as always with an array that has to be copied, since only its copy has a program
            arguments = _converted(arguments, lambda array, name: regular(library, array, name, None))
            key = (*outline, *[_signature(library, each) for each in arguments])
            program = self._programs.get(key)
        program = program or remember(self._programs, key, Program(call, arguments, library, self._settings))
        self._latest = program
        return program, arguments


def _copied(value: Any) -> Any:
    """So that `+=` on an argument leaves the caller's value alone."""
    check_current(value)
    return replace(value, overwritten=[]) if isinstance(value, Traced) else value


def _arguments_in(name: str, value: Any) -> list[Argument]:
    """None for what the function gets as it is: truth values, strings, types and the like."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, _NUMBERS) and not isinstance(value, bool):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{name} is {value}, which does not fit 64 bits: pass it as a float")
        return [Argument(name, next(kind for kind in _NUMBERS if isinstance(value, kind))(value), False)]
    if isinstance(value, ScaledArray):
        return [Argument(name, value.data, True, value.encoding), Argument(f"{name}.scale", value.scale, True)]
    if isinstance(value, tuple | list) and any(hasattr(each, "__dlpack__") for each in value):
        raise TypeError(f"{name} is a {type(value).__name__} of arrays: pass each as an argument of its own")
    return [Argument(name, value, True)] if hasattr(value, "shape") and not isinstance(value, type | np.dtype) else []


def _with_types(value: Any) -> object:
    """Tells apart values that are equal but trace differently, such as (1,) and (1.0,)."""
    if isinstance(value, tuple):
        return type(value), *map(_with_types, value)
    return type(value), repr(value) if isinstance(value, float | complex) else value


def _converted(arguments: list[Argument], convert: Callable[[Any, str], Any]) -> list[Argument]:
    return [each._replace(given=convert(each.given, each.name)) if each.is_array else each for each in arguments]


def _signature(library: Library, argument: Argument) -> object:
    name, given, is_array, encoding = argument
    if not is_array:
        return type(given)
    try:
        return type(given), library.signature(given), library.address(given) & 15, encoding
    except RuntimeError:
        library.view(given, name)  # which says what is wrong, and with what
        raise


@overload
def fuse(function: Callable[..., Any], /, **options: Any) -> Fused: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], Fused]: ...


def fuse(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    tiling: Tiling | None = None,
    target: str | None = None,
    math: str = "default",
    split_k: int | None = None,
    batch_invariant: bool = False,
    instance: Any = None,
) -> Fused | Callable[[Callable[..., Any]], Fused]:
    """Turn a function of arrays and numbers into as few kernels as can compute it. It serves as a decorator too.

    The function may use operators, `@`, `astype`, views and `tw.ops`, and returns one array or several. Narrow floats
    are computed in f32, and rounded where they are stored or converted. A new value of a number compiles nothing.

    Args:
        tiling: The tiles of its element-wise kernels; by default they are chosen.
        target, math, split_k, batch_invariant, instance: As in `matmul`, for each of its products.
    """
    if not isinstance(tiling, Tiling | None):
        raise TypeError(f"tiling must be a tw.Tiling, not a {type(tiling).__name__}")
    settings = Settings(tiling, target, Options.checked(math, split_k, batch_invariant, instance))
    if function is None:
        return functools.partial(Fused, settings=settings)
    if not callable(function):
        raise TypeError(f"tw.fuse takes a function, not a {type(function).__name__}: pass options by keyword")
    return Fused(function, settings)
