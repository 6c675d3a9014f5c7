"""From a call's arrays to its launch. A warm call is one dictionary look-up, the pointers, and a launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Complex, Real
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tilewright.arrays.dtypes import RESULT_TYPES, as_dtype
from tilewright.arrays.libraries import LIBRARY_OF_TYPE, DLPack, Library, common_library, library_of, stream_handle
from tilewright.arrays.scaled import Encoding, ScaledArray, unpacked_shape
from tilewright.arrays.view import View
from tilewright.float_mode import in_ieee_mode
from tilewright.planning.options import Options
from tilewright.planning.request import Number, Request, Scaling, kind_of
from tilewright.planning.routine import Routine
from tilewright.products import log
from tilewright.products.arguments import stream_for
from tilewright.targets import find_target
from tilewright.targets.arguments import Values
from tilewright.targets.target import Launcher

MAX_SIGNATURES = 1024  # that are kept ready; kernels stay compiled beyond that
ON_NEW_THREAD_COUNT: list[Callable[[], None]] = []  # how other faces forget theirs

Key: TypeAlias = tuple[object, ...]
Extras: TypeAlias = tuple[Any, ...] | None  # by these names; or None where all have their defaults
EXTRA_NAMES, NO_EXTRAS = ("c", "bias", "alpha", "beta", "a.scale", "b.scale"), (None, None, 1, None, None, None)
_NO_EXTRA_VALUES = (0, 0, 1.0, 0.0, 0, 0)
_Call = TypeVar("_Call")


class Settings(NamedTuple):
    """The arguments that are no arrays, as the user passed them."""

    out_dtype: Any
    activation: Any
    math: Any
    split_k: Any
    batch_invariant: Any
    instance: Any
    target: Any
    encodings: tuple[Encoding | None, Encoding | None] = (None, None)  # of factors that came with scales


class Call:
    """What calls with one signature share."""

    @in_ieee_mode
    def __init__(self, library: Library, a: Any, b: Any, out: Any, extras: Extras, settings: Settings) -> None:
        extras, view = extras or NO_EXTRAS, library.view
        common_library(arrays_among(a, b, out, extras))

        def extra(given: Any, name: str) -> View | Number | None:
            number = as_number(given)
            if given is None and name == "alpha":
                raise TypeError("alpha must be a number, or an array that holds one, not None")
            return None if given is None else view(given, name) if number is None else kind_of(number)

        def factor(data: Any, scale: Any, encoding: Encoding | None, name: str) -> tuple[View, Scaling | None]:
            stored = view(data, name)
            if encoding is None:
                return stored, None
            encoding.check(stored, scales := view(scale, f"{name}.scale"), name)
            values = replace(stored, dtype=encoding.dtype, shape=unpacked_shape(stored.shape, encoding.packing))
            return values, Scaling(scales, encoding)

        c, bias, alpha, beta = map(extra, extras[:4], EXTRA_NAMES)
        assert alpha is not None
        out_dtype = None if settings.out_dtype is None else as_dtype(settings.out_dtype, "out_dtype", RESULT_TYPES)
        (left, a_scaling), (right, b_scaling) = map(factor, (a, b), extras[4:], settings.encodings, "ab")
        views, scalings = (left, right, None if out is None else view(out, "out")), (a_scaling, b_scaling)
        self.request = request = Request(*views, c, bias, alpha, beta, out_dtype, settings.activation, scalings)
        options = Options.checked(settings.math, settings.split_k, settings.batch_invariant, settings.instance)
        self.device, self.is_scalar = request.a.device, not request.shape
        self.routine = Routine(request.problem, options, find_target(settings.target, self.device))
        self.launchers = log.Logged(self.routine, request) if log.PATH else self.routine
        self.current_stream = library.current_stream(self.device)
        if out is None:
            self.allocate = library.allocator(request.out, a)


def as_number(given: Any) -> complex | None:
    """The value of a number, or of an array without dimensions in host memory; None for anything else."""
    if type(given) in LIBRARY_OF_TYPE and getattr(given, "ndim", None):  # the usual case; the rest is slow
        return None
    on_host = type(given) is np.ndarray or (getattr(given, "is_cpu", False) and not given.requires_grad)
    is_single = on_host and given.ndim == 0 and not library_of(given, "a scalar").loss_in_reading(given)
    if isinstance(given, np.generic) or is_single:
        given = given.item()
    if not isinstance(given, Complex):
        return None
    return float(given.real) if isinstance(given, Real) or not given.imag else complex(given)


def arrays_among(a: Any, b: Any, out: Any, extras: Extras) -> dict[str, Any]:
    """The arguments that have to be arrays, by name. A scale is always read where it lies, and never as a number."""
    arrays = {"a": a, "b": b} if out is None else {"a": a, "b": b, "out": out}
    for name, given in zip(EXTRA_NAMES, extras or NO_EXTRAS, strict=True):
        if given is not None and (name.endswith("scale") or as_number(given) is None):
            arrays[name] = given
    return arrays


def converted(
    convert: Callable[[Any, str], Any], a: Any, b: Any, out: Any, extras: Extras
) -> tuple[Any, Any, Any, Extras]:
    """The same arguments, with `convert(array, name)` in place of each array."""
    common_library(arrays := arrays_among(a, b, out, extras))
    new = {name: convert(array, name) for name, array in arrays.items()}
    return new["a"], new["b"], new.get("out"), tuple(map(new.get, EXTRA_NAMES, extras or NO_EXTRAS))


def remember(calls: dict[Key, _Call], key: Key, call: _Call) -> _Call:
    """When there are too many, the older half goes."""
    if len(calls) >= MAX_SIGNATURES:
        for old in list(calls)[: MAX_SIGNATURES // 2]:
            calls.pop(old, None)
    calls[key] = call
    return call


def unwrap(a: Any, b: Any, extras: Extras, settings: Key) -> tuple[Any, Any, tuple[Any, ...], tuple[Any, ...]]:
    """Take quantised factors apart: their scales join the extras, and their encodings the settings."""
    (a, a_scale, a_encoding), (b, b_scale, b_encoding) = (
        (x.data, x.scale, x.encoding) if isinstance(x, ScaledArray) else (x, None, None) for x in (a, b)
    )
    return a, b, (*(extras or NO_EXTRAS)[:4], a_scale, b_scale), (*settings[:7], (a_encoding, b_encoding))


@in_ieee_mode
def _read_extras(library: Library, extras: tuple[Any, ...]) -> tuple[Key, Values]:
    keys: list[object] = []
    values: list[complex] = []
    for place, given in enumerate(extras):
        if given is None:
            keys.append(None)
            values.append(0)
        elif place < 4 and (number := float(given) if type(given) in (float, int) else as_number(given)) is not None:
            keys.append(kind_of(number))
            values.append(number)
        else:
            keys.append((type(given), library.signature(given), (address := library.address(given)) & 15))
            values.append(address)
    return tuple(keys), tuple(values)


class Dispatcher:
    """Finds the `Call` for some arrays, building it the first time that their signature is seen."""

    def __init__(self, vet: Callable[[Call], None] = lambda call: None) -> None:
        self.calls: dict[Key, Call] = {}
        self._vet = vet

    def stage(
        self, library: Library, a: Any, b: Any, out: Any, extras: Extras, settings: tuple[Any, ...], stream: Any
    ) -> tuple[Call, Launcher, Values, Any]:
        """All that a launch needs, and the array that it will write."""
        signature, address = library.signature, library.address
        try:
            extra_key, extra_values = (None, _NO_EXTRA_VALUES) if extras is None else _read_extras(library, extras)
            # A signature comes before its address, and fails for what is no array.
            key = (
                type(a), signature(a), (at_a := address(a)) & 15, type(b), signature(b), (at_b := address(b)) & 15,
                out is None or (type(out), signature(out), (at_out := address(out)) & 15), extra_key, settings,
            )  # fmt: skip
            call = self.calls.get(key)
        except (AttributeError, RuntimeError, TypeError):
            Call(library, a, b, out, extras, Settings(*settings))  # which says what is wrong, and with what
            raise
        if call is None:
            self._vet(call := Call(library, a, b, out, extras, Settings(*settings)))
            remember(self.calls, key, call)
        if out is not None:
            values = (at_a, at_b, at_out) + extra_values  # noqa: RUF005, as unpacking is slower
            return call, call.launchers.launcher_for(values), values, out
        launcher = call.launchers.launcher
        if stream is None:
            out = call.allocate()
        else:
            out = library.allocate_on(stream_for(stream, call.device), call.device, call.allocate)
        return call, launcher, (at_a, at_b, address(out)) + extra_values, out  # noqa: RUF005

    def run(self, a: Any, b: Any, out: Any, extras: Extras, settings: tuple[Any, ...], stream: Any) -> Any:
        library = LIBRARY_OF_TYPE.get(type(a))
        if library is None or type(b) not in LIBRARY_OF_TYPE:
            if isinstance(a, ScaledArray) or isinstance(b, ScaledArray):
                a, b, extras, settings = unwrap(a, b, extras, settings)
            library = LIBRARY_OF_TYPE.get(type(a)) or library_of(a, "a")
        if library.is_lent:
            return self._run_on_loans(library, a, b, out, extras, settings, stream)
        call, launcher, values, result = self.stage(library, a, b, out, extras, settings, stream)
        if stream is None:
            launcher(values, call.current_stream())
        else:
            launcher(values, stream_for(stream, call.device))
            library.keep_for(stream, call.device, [*arrays_among(a, b, out, extras).values()])
        if out is not None:
            library.note_write(out)
        elif call.is_scalar:
            return library.as_result(result)
        return result

    def _run_on_loans(
        self, library: Library, a: Any, b: Any, out: Any, extras: Extras, settings: tuple[Any, ...], stream: Any
    ) -> Any:
        """The lender cannot tell when we are done with its memory, so we are done when we return."""
        loans = borrow(library, a, b, out, extras, stream)
        call, launcher, values, result = self.stage(library, *loans, settings, stream)
        handle = 0 if stream is None else stream_for(stream, call.device)
        launcher(values, handle)
        call.routine.target.synchronize(handle)
        return result.array


def borrow(library: Library, a: Any, b: Any, out: Any, extras: Extras, stream: Any) -> tuple[Any, Any, Any, Extras]:
    """The arrays as their library's methods take them: themselves, or DLPack loans of them."""
    if not isinstance(library, DLPack):
        return a, b, out, extras
    handle = 0 if stream is None else stream_handle(stream)
    return converted(lambda array, name: library.borrow(array, handle, name), a, b, out, extras)
