"""The public face: `fuse`, and the function that it returns."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, cast, overload

import numpy as np

import tilewright.fusion.operations  # noqa: F401, which fills the table that traced values look in
from tilewright.arrays.recognising import LIBRARY_OF_TYPE
from tilewright.float_mode import in_ieee_mode
from tilewright.formats.array import QuantizedArray
from tilewright.fusion.program import Fixed, FusedOp, Settings
from tilewright.fusion.proxy import Proxy
from tilewright.fusion.steps import Tiling
from tilewright.fusion.traced import TracedQuantized
from tilewright.planning.options import Options
from tilewright.runtime import dispatch
from tilewright.targets.launch import Values

_NUMBERS: tuple[Any, ...] = (int, float, complex)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Fused:
    """A function that `fuse` has wrapped. It is traced once for each signature of its arguments."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._settings, names = settings, inspect.signature(function).parameters
        self._positional = [name for name, each in names.items() if each.kind in _POSITIONAL]
        self._latest: FusedOp | None = None
        self._reference = weakref.ref(self)  # so that the signatures that are kept do not keep it alive
        if unknown := [name for name in (settings.tiling.shared if settings.tiling else ()) if name not in names]:
            raise ValueError(f"tiling names {unknown[0]!r}, which is none of the arguments: {', '.join(names)}")

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (call := self._translated(args, kwargs)) is None:  # inside another fused function, it is part of that one
            return self._function(*map(_copied, args), **{name: _copied(each) for name, each in kwargs.items()})
        self._latest, result = dispatch.run(FusedOp, *call)
        return result

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The kernels that a call with these arguments runs; without any, those of the latest call."""
        return self._program_for(args, kwargs).explain()

    def assembly(self, *args: Any, **kwargs: Any) -> str:
        """Their generated code."""
        return self._program_for(args, kwargs).assembly()

    def _program_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FusedOp:
        if (args or kwargs) and (call := self._translated(args, kwargs)):
            self._latest = cast(FusedOp, dispatch.find(FusedOp, call[0], call[2], None)[0].op)
        if self._latest is None:
            raise ValueError("the kernels depend on the arguments: pass them, or call the function first")
        return self._latest

    def _translated(self, args: Values, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Values, Values] | None:
        """The arrays by name, the numbers and the settings; None if some are being traced."""
        names, arrays = self._positional, {}
        if kwargs or len(args) > len(names):
            names = names[: len(args)] + [f"argument {number + 1}" for number in range(len(names), len(args))]
            names, args = names + [name + "=" * (name in names) for name in kwargs], (*args, *kwargs.values())
        numbers: Values = ()
        settings: Values = (self._reference, (*kwargs,))
        for name, value in zip(names, args):  # noqa: B905, as the others have defaults
            if type(value) in LIBRARY_OF_TYPE:
                kind = None
            elif (kind := type(value)) is not float:
                if isinstance(value, Proxy | TracedQuantized):
                    return None
                value, kind = sorted_out(name, value)
            if kind is None:
                arrays[name] = value
            elif type(kind) is type:
                numbers += (value,)
            settings += ((name, kind),)
        if not arrays:
            raise TypeError("a fused function needs an array among its arguments, to know where to run")
        return arrays, numbers, settings


def _copied(value: Any) -> Any:
    """So that `+=` on an argument leaves the caller's value alone."""
    return value.copied() if isinstance(value, Proxy) else value


@in_ieee_mode
def sorted_out(name: str, value: Any) -> tuple[Any, Any]:
    """The value and, as `FusedOp` takes it, its kind."""
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, _NUMBERS) and not isinstance(plain, bool):
        kind = next(kind for kind in _NUMBERS if isinstance(plain, kind))
        if kind is int and not -(2**63) <= plain < 2**63:
            raise ValueError(f"{name} is {plain}, which does not fit 64 bits: pass it as a float")
        return kind(plain), kind
    if isinstance(value, tuple | list) and any(hasattr(each, "__dlpack__") for each in value):
        raise TypeError(f"{name} is a {type(value).__name__} of arrays: pass each as an argument of its own")
    if isinstance(value, QuantizedArray) or (hasattr(plain, "shape") and not isinstance(value, type | np.dtype)):
        return value, None
    try:
        hash(fixed := Fixed(value, _with_types(value)))
    except TypeError as error:
        raise TypeError(f"an argument that is no array and no number must be hashable: {error}") from None
    return value, fixed


def _with_types(value: Any) -> object:
    """Tells apart values that are equal but trace differently, such as (1,) and (1.0,)."""
    if isinstance(value, tuple):
        return type(value), *map(_with_types, value)
    return type(value), repr(value) if isinstance(value, float | complex) else value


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
