"""A fused function, traced and cut for one signature."""

from __future__ import annotations

import linecache
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import ELEMENT_TYPES, as_dtype, u8
from tilewright.arrays.libraries import Library
from tilewright.arrays.scaled import Encoding, unpacked_shape
from tilewright.arrays.view import View
from tilewright.fusion.cutting import cut
from tilewright.fusion.promotion import check_fits, of_number, working
from tilewright.fusion.steps import ElementwiseStep, ProductStep, Tiling
from tilewright.fusion.trace import Stored, Trace, TraceError
from tilewright.fusion.traced import Traced, TracedQuantized, check_current
from tilewright.graph.expression import Scalar
from tilewright.planning.options import Options
from tilewright.products import log
from tilewright.targets import find_target
from tilewright.targets.target import Launcher

_NOWHERE = 4096  # the address of an array that only counts positions
_PACKAGE = Path(__file__).parents[1]


class Settings(NamedTuple):
    tiling: Tiling | None
    target: str | None
    options: Options


class Argument(NamedTuple):
    """An array, or a number."""

    name: str
    given: Any
    is_array: bool
    encoding: Encoding | None = None  # if it is a quantised array's data, whose scale comes next


class Program:
    def __init__(
        self, call: Callable[[list[Any]], Any], arguments: Sequence[Argument], library: Library, settings: Settings
    ) -> None:
        """`call` runs the user's function with these in place of the arguments."""
        views = {number: library.view(x.given, x.name) for number, x in enumerate(arguments) if x.is_array}
        first = arguments[min(views)]
        self.library, self.device = library, views[min(views)].device
        for number, view in views.items():
            if view.device != self.device:
                name = arguments[number].name
                raise ValueError(f"{name} is on {view.device} but {first.name} is on {self.device}: move one of them")
        self.target, trace = find_target(settings.target, self.device), Trace(self.device, [x.name for x in arguments])
        self._results, self._rebuild = _results_of(trace, call, _stand_ins(trace, arguments, views))
        cuts = [
            each for each in cut(trace, (x.buffer for x in self._results)) if 0 not in each.goals[0].target.view.shape
        ]
        self._steps = [
            ProductStep(each, trace, self.target, settings.options)
            if each.products
            else ElementwiseStep(each, trace, self.target, settings.tiling)
            for each in cuts
        ]
        logged = (trace.products[name].request for each in cuts for name in each.products if log.PATH)
        self._lines = [log.line_of(request, settings.options.math) for request in logged]
        self._narrowed = [(buffer, dtype, trace.names[buffer]) for buffer, dtype in trace.narrowed]
        self._exponents = [(buffer, trace.names[buffer]) for buffer in trace.exponents]
        self._has_scalars = any(not each.view.shape for each in self._results)
        self._buffers, self._stream = len(trace.names) - trace.arguments, library.current_stream(self.device)
        stored = {goal.target.buffer: _as_bytes(goal.target.view) for each in cuts for goal in each.goals}
        stored |= {each.buffer: each.view for each in self._results}
        self._allocators = [(buffer, library.allocator(view, first.given)) for buffer, view in stored.items()]

    @cached_property
    def _launchers(self) -> list[Launcher]:
        return [step.prepare() for step in self._steps]

    def run(self, values: list[Any]) -> Any:
        """`values` are the arguments' addresses and numbers."""
        for buffer, dtype, name in self._narrowed:
            check_fits(values[buffer], dtype, name)
        for buffer, name in self._exponents:
            if values[buffer] < 0:
                raise ValueError(f"{name} is {values[buffer]}, and integers have no negative powers: pass a float")
        library, launchers, stream = self.library, self._launchers, self._stream()
        values, arrays = [*values, *[0] * self._buffers, _NOWHERE], {}
        for buffer, allocate in self._allocators:
            arrays[buffer] = array = allocate()
            values[buffer] = library.address(array)
        for line in self._lines:
            log.write(line)
        for step, launch in zip(self._steps, launchers, strict=True):
            launch(
                tuple([values[buffer] + offset if offset else values[buffer] for buffer, offset in step.places]), stream
            )
        results = [arrays[each.buffer] for each in self._results]
        if library.is_lent:  # the lender cannot tell when we are done with its memory
            self.target.synchronize(stream)
            results = [each.array for each in results]
        return self._rebuild([*map(library.as_result, results)] if self._has_scalars else results)

    def explain(self) -> str:
        count = len(self._steps)
        lines = (f"{number}. {step.explain()}" for number, step in enumerate(self._steps, 1))
        return "\n".join((f"{count} kernel{'s' * (count != 1)} on {self.target.title}", *lines))

    def assembly(self) -> str:
        return "\n".join(step.assembly() for step in self._steps)


def _as_bytes(view: View) -> View:
    """A temporary may be of a type that the arrays' library lacks."""
    return View.contiguous(u8, (prod(view.shape) * view.dtype.size,), view.device)


def _stand_ins(trace: Trace, arguments: Sequence[Argument], views: dict[int, View]) -> list[Any]:
    stand_ins: list[Any] = []
    for number, (name, given, is_array, encoding) in enumerate(arguments):
        if not is_array:
            typed = of_number(given)
            stand_ins.append(Traced(trace, Scalar(trace.name_scalar(number), dtype=working(typed.dtype)), (), typed))
        elif encoding is not None:
            encoding.check(views[number], views[number + 1], name)
            data = replace(
                views[number], dtype=encoding.dtype, shape=unpacked_shape(views[number].shape, encoding.packing)
            )
            stand_ins.append(
                TracedQuantized(trace, Stored(number, data), Stored(number + 1, views[number + 1]), encoding)
            )
        elif number == 0 or arguments[number - 1].encoding is None:
            as_dtype(views[number].dtype, name, ELEMENT_TYPES)
            stand_ins.append(Traced.of(trace, Stored(number, views[number])))
    return stand_ins


def _results_of(
    trace: Trace, call: Callable[[list[Any]], Any], stand_ins: list[Any]
) -> tuple[list[Stored], Callable[[list[Any]], Any]]:
    """Where the results will lie, and a function that puts their arrays together as the user's did."""
    try:
        returned = call(stand_ins)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        if type(error).__module__ in ("builtins", TraceError.__module__) and (place := _users_line(error)):
            raise type(error)(f"{place}: {error}").with_traceback(error.__traceback__) from None
        raise
    finally:
        trace.is_open = False
    several = isinstance(returned, tuple | list)
    results: list[Stored] = []
    for value in returned if several else [returned]:
        if not isinstance(value, Traced) or value.trace is not trace:
            raise TraceError(
                f"a fused function returns what it computed from its arguments, not a {type(value).__name__}"
            )
        check_current(value)
        dtype, taken = value.typed.dtype, {each.buffer for each in results}
        results.append(trace.store(value.expression, dtype, value.shape, besides=taken))
        trace.names[results[-1].buffer] = f"result {len(results)}" if several else "the result"
    return results, getattr(type(returned), "_make", type(returned)) if several else lambda arrays: arrays[0]


def _users_line(error: Exception) -> str | None:
    """The line of the user's function, or of one that it calls, from which the failing operation was asked for."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    stretches = groupby(frames, key=lambda frame: Path(frame[0]).is_relative_to(_PACKAGE))
    outside = next((list(stretch) for is_ours, stretch in stretches if not is_ours), None)
    if outside is None:
        return None
    path, line = next((x for x in reversed(outside) if not x[0].startswith(sysconfig.get_path("purelib"))), outside[0])
    source = linecache.getline(path, line).strip()
    return f"{path}, line {line}" + f" (`{source}`)" * bool(source)
