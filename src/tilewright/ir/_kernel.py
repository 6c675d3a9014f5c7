"""Compiling and launching a user's kernel. A warm launch is one dictionary look-up, the pointers, and a launch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, update_wrapper
from numbers import Integral
from typing import Any, NamedTuple

from tilewright.arrays.libraries import LIBRARY_OF_TYPE, DLPack, Jax, Library, common_library, stream_handle
from tilewright.arrays.view import CPU, Device, View
from tilewright.builder import KernelTypeError
from tilewright.integers import round_up
from tilewright.ir._parameters import MAX_SIZE, SHARED_BYTES, ArrayForm, ArrayParameter, ScalarParameter, parameters_of
from tilewright.ir._tracing import TracedKernel, trace
from tilewright.products.arguments import stream_for
from tilewright.products.dispatch import MAX_SIGNATURES, Key, remember
from tilewright.targets import assembling_target, find_target
from tilewright.targets.launch import Argument, Launch, Slot
from tilewright.targets.target import CompiledTarget, Launcher, Target

_MAX_THREADS = 1024
_SHARED_STEP = 4096  # launches whose shared_bytes round up to the same multiple of this share a binary
_HOST_DEFAULT = "sim:sm_80"

_assembling_target = cache(assembling_target)


class Compiled:
    """A kernel, compiled for one target and for arrays of one form."""

    target: str
    shared_bytes: int  # that a workgroup takes

    def __init__(self, target: Target, traced: TracedKernel) -> None:
        self._target, self._traced = target, traced
        self.target, self.shared_bytes = target.name, traced.program.shared_bytes

    def assembly(self) -> str:
        """The target's assembly: PTX for NVIDIA's chips, and LLVM IR in the simulator."""
        return self._target.assembly(self._traced)

    def __repr__(self) -> str:
        return f"<{self._traced.name} for {self.target}>"


class _Call(NamedTuple):
    """What launches with one signature share."""

    target: Target
    launcher: Launcher
    current_stream: Callable[[], int]


class Kernel:
    """A function of a builder. It is traced once for each target and each form of its arrays."""

    def __init__(self, function: Callable[..., None], threads: int) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"a kernel is made of a Python function, not of a {type(function).__name__}")
        update_wrapper(self, function, updated=())
        self._function, self._threads = function, threads
        self._parameters = parameters_of(function)
        self._arrays = [(at, each) for at, each in enumerate(self._parameters) if isinstance(each, ArrayParameter)]
        self._scalars = [(at, each) for at, each in enumerate(self._parameters) if isinstance(each, ScalarParameter)]
        self._calls: dict[Key, _Call] = {}
        self._traced = lru_cache(MAX_SIGNATURES)(self._trace)

    @property
    def threads(self) -> int:
        """The work-items in each workgroup."""
        return self._threads

    def __call__(
        self,
        /,
        *arguments: Any,
        groups: int,
        shared_bytes: int | None = None,
        target: str | None = None,
        stream: Any = None,
        **named: Any,
    ) -> None:
        """Launch `groups` workgroups where the arrays live; for arrays on the host, in the simulator."""
        handle = 0 if stream is None else stream_handle(stream)
        library, arrays, numbers = self._sort(arguments, named, handle)
        shared_bytes = None if shared_bytes is None else _count(shared_bytes, "shared_bytes")
        settings = _count(groups, "groups"), shared_bytes, _name(target)
        try:
            addresses = list(map(library.address, arrays))
            key = (*settings, library, *map(library.signature, arrays), *[address & 15 for address in addresses])
        except RuntimeError:
            self._views(library, arrays)  # which says what is wrong, and with what
            raise
        call = self._calls.get(key) or remember(self._calls, key, self._prepare(library, arrays, *settings))
        handle = call.current_stream() if stream is None else stream_for(stream, call.target.device)
        if groups:
            call.launcher((*addresses, *numbers), handle)
        if stream is not None:
            library.keep_for(stream, call.target.device, arrays)
        if library.is_lent:  # the lender cannot tell when we are done with its memory
            call.target.synchronize(handle)
        for array, (_, parameter) in zip(arrays, self._arrays, strict=True):
            if parameter.is_written:
                library.note_write(array)

    def compile(self, /, *arguments: Any, target: str | None = None, shared_bytes: int = 0, **named: Any) -> Compiled:
        """Compile for arguments like these, and launch nothing. The target need not be present."""
        library, arrays, _ = self._sort(arguments, named, 0)
        views = self._views(library, arrays)
        name = _name(target)
        chosen = _running_target(None, views[0].device) if name is None else _assembling_target(name)
        traced = self._specialised(chosen, views, _count(shared_bytes, "shared_bytes"))
        if isinstance(chosen, CompiledTarget):
            chosen.binary(traced)
        return Compiled(chosen, traced)

    def __repr__(self) -> str:
        return f"<kernel {self._function.__name__} of {self._threads} threads>"

    def _sort(self, given: Sequence[Any], named: dict[str, Any], stream: int) -> tuple[Library, list[Any], list[int]]:
        """The arrays as their library's methods take them, and the bits of the numbers."""
        if named or len(given) != len(self._parameters):
            try:
                bound = inspect.signature(self._function).bind(None, *given, **named)
            except TypeError as error:
                raise TypeError(f"{self._function.__name__}: {error}") from None
            bound.apply_defaults()
            given = bound.args[1:]
        arrays = [given[at] for at, _ in self._arrays]
        library = LIBRARY_OF_TYPE.get(type(arrays[0]))
        if library is None or len(set(map(type, arrays))) > 1:
            library = common_library({each.name: given[at] for at, each in self._arrays})
        if library.is_lent:
            arrays = [_borrowed(library, given[at], each, stream) for at, each in self._arrays]
        return library, arrays, [parameter.bits(given[at]) for at, parameter in self._scalars]

    def _views(self, library: Library, arrays: Sequence[Any]) -> list[View]:
        names = [parameter.name for _, parameter in self._arrays]
        views = list(map(library.view, arrays, names))
        for name, view in zip(names, views, strict=True):
            if view.device != views[0].device:
                raise ValueError(f"{name} is on {view.device} but {names[0]} is on {views[0].device}: move one of them")
        return views

    def _prepare(
        self, library: Library, arrays: Sequence[Any], groups: int, shared_bytes: int | None, name: str | None
    ) -> _Call:
        views = self._views(library, arrays)
        target = _running_target(name, views[0].device)
        traced = self._specialised(target, views, shared_bytes or 0)
        if traced.has_dynamic_array and shared_bytes is None:
            raise ValueError(f"{self._function.__name__} has a shared array of no fixed size: pass shared_bytes=")
        arguments: dict[str, Argument] = {SHARED_BYTES: shared_bytes or 0}
        for (_, parameter), view in zip(self._arrays, views, strict=True):
            arguments.update(parameter.arguments(view))
        arguments.update((parameter.name, Slot(parameter.name)) for _, parameter in self._scalars)
        slots = [each.name for _, each in self._arrays] + [each.name for _, each in self._scalars]
        launcher = target.launcher(Launch(traced, groups, arguments), slots)
        return _Call(target, launcher, library.current_stream(target.device))

    def _specialised(self, target: Target, views: Sequence[View], shared_bytes: int) -> TracedKernel:
        forms = tuple(parameter.form(view) for (_, parameter), view in zip(self._arrays, views, strict=True))
        try:
            traced = self._traced(target, forms, round_up(shared_bytes, _SHARED_STEP))
        except KernelTypeError:
            if shared_bytes % _SHARED_STEP == 0:
                raise
            traced = None
        traced = traced or self._traced(target, forms, shared_bytes)  # the exact size may still fit the chip
        if shared_bytes and not traced.has_dynamic_array:
            raise ValueError(f"{self._function.__name__} has no use for shared_bytes: give k.shared a size of None")
        return traced

    def _trace(self, target: Target, forms: tuple[ArrayForm, ...], spare_bytes: int) -> TracedKernel:
        return trace(self._function, self._threads, self._parameters, forms, target, spare_bytes)


def kernel(*, threads: int) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a kernel of a function, to run in workgroups of `threads` work-items.

    The function takes a `Builder`, then arrays annotated `In`, `Out` or `InOut`, and numbers annotated with a type.
    """
    if not 1 <= _count(threads, "threads") <= _MAX_THREADS:
        raise ValueError(f"a workgroup has 1 to {_MAX_THREADS} threads, not {threads}")
    return lambda function: Kernel(function, int(threads))


def _count(number: Any, name: str) -> int:
    if type(number) is not int and (not isinstance(number, Integral) or isinstance(number, bool)):
        raise TypeError(f"{name} must be an int, not {type(number).__name__}")
    if not 0 <= int(number) <= MAX_SIZE:
        raise ValueError(f"{name} must be from 0 to {MAX_SIZE}, not {number}")
    return int(number)


def _name(target: object) -> str | None:
    if target is not None and not isinstance(target, str):
        raise TypeError(f"target must be a name such as 'sim:gfx942', not {type(target).__name__}")
    return target and target.lower()


def _running_target(name: str | None, device: Device) -> Target:
    return find_target(_HOST_DEFAULT if name is None and device == CPU else name, device)


def _borrowed(library: Library, array: Any, parameter: ArrayParameter, stream: int) -> Any:
    assert isinstance(library, DLPack)
    if isinstance(library, Jax) and parameter.is_written:
        raise TypeError(f"{parameter.name} is a JAX array, which is immutable, but the kernel writes it")
    return library.borrow(array, stream, parameter.name)
