"""Compiling and launching a user's kernel."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial, update_wrapper
from numbers import Integral
from typing import Any

from tilewright.arrays.view import CPU, View
from tilewright.builder import KernelTypeError
from tilewright.integers import round_up
from tilewright.ir._parameters import MAX_SIZE, SHARED_BYTES, ArrayParameter, ScalarParameter, parameters_of
from tilewright.ir._tracing import TracedKernel, trace
from tilewright.runtime.dispatch import describe, run
from tilewright.runtime.op import Op
from tilewright.targets import assembling_target
from tilewright.targets.launch import Argument, Launch, Schedule, Slot, Values
from tilewright.targets.target import CompiledTarget, Target

_MAX_THREADS, _MAX_TRACES = 1024, 1024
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


class _Launching(Op):
    takes_copies, schedule = False, Schedule(())

    def __init__(
        self, views: Mapping[str, View], formats: Any, owner: Any, target: Any, groups: int, shared_bytes: int | None
    ) -> None:
        """`owner` is a weak reference to the kernel. Without `groups` it launches nothing."""
        is_on_host, kernel = next(iter(views.values())).device == CPU, owner()
        super().__init__(views, formats, _HOST_DEFAULT if target is None and is_on_host else target)
        self.refuse_quantised(*views)
        self.traced = kernel._specialised(self.target, [*views.values()], shared_bytes or 0)
        if self.traced.has_dynamic_array and shared_bytes is None:
            raise ValueError(f"{kernel.__name__} has a shared array of no fixed size: pass shared_bytes=")
        self.numbers, self.finish = [parameter.name for _, parameter in kernel._scalars], lambda results: None
        arguments: dict[str, Argument] = {SHARED_BYTES: shared_bytes or 0} | {name: Slot(name) for name in self.numbers}
        for _, parameter in kernel._arrays:
            arguments.update(parameter.arguments(views[parameter.name]))
        if groups:
            self.schedule = Schedule((Launch(self.traced, groups, arguments),))

    @classmethod
    def written(cls, settings: tuple[Any, ...]) -> tuple[str, ...]:
        return tuple(parameter.name for _, parameter in settings[0]()._arrays if parameter.is_written)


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
        self._traced = lru_cache(_MAX_TRACES)(partial(trace, function, threads, self._parameters))
        self._reference = weakref.ref(self)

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
        arrays, numbers = self._sort(arguments, named)
        shared_bytes = None if shared_bytes is None else _count(shared_bytes, "shared_bytes")
        settings = self._reference, _name(target), _count(groups, "groups"), shared_bytes
        run(_Launching, arrays, numbers, settings, stream)

    def compile(self, /, *arguments: Any, target: str | None = None, shared_bytes: int = 0, **named: Any) -> Compiled:
        """Compile for arguments like these, and launch nothing. The target need not be present."""
        arrays, name = self._sort(arguments, named)[0], _name(target)
        settings = self._reference, name and _assembling_target(name), 0, _count(shared_bytes, "shared_bytes")
        op = describe(_Launching, arrays, settings)
        if isinstance(op.target, CompiledTarget):
            op.target.binary(op.traced)
        return Compiled(op.target, op.traced)

    def __repr__(self) -> str:
        return f"<kernel {self._function.__name__} of {self._threads} threads>"

    def _sort(self, given: Sequence[Any], named: dict[str, Any]) -> tuple[dict[str, Any], Values]:
        """The arrays by name, and the bits of the numbers."""
        if named or len(given) != len(self._parameters):
            try:
                bound = inspect.signature(self._function).bind(None, *given, **named)
            except TypeError as error:
                raise TypeError(f"{self._function.__name__}: {error}") from None
            bound.apply_defaults()
            given = bound.args[1:]
        arrays = {parameter.name: given[at] for at, parameter in self._arrays}
        return arrays, tuple([parameter.bits(given[at]) for at, parameter in self._scalars])

    def _specialised(self, target: Target, views: Sequence[View], shared_bytes: int) -> TracedKernel:
        forms = tuple(parameter.form(view) for (_, parameter), view in zip(self._arrays, views, strict=True))
        try:
            traced = self._traced(forms, target, round_up(shared_bytes, _SHARED_STEP))
        except KernelTypeError:
            if shared_bytes % _SHARED_STEP == 0:
                raise
            traced = None
        traced = traced or self._traced(forms, target, shared_bytes)  # the exact size may still fit the chip
        if shared_bytes and not traced.has_dynamic_array:
            raise ValueError(f"{self._function.__name__} has no use for shared_bytes: give k.shared a size of None")
        return traced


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
