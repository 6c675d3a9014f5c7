"""A fused function, traced and cut for one signature."""

import linecache
import sysconfig
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import ELEMENT_TYPES, as_dtype, u8
from tilewright.arrays.view import View
from tilewright.formats.format import Format
from tilewright.fusion.cutting import cut
from tilewright.fusion.pairing import are_dual
from tilewright.fusion.promotion import check_fits, of_number, working
from tilewright.fusion.steps import ElementwiseStep, ProductStep, Tiling
from tilewright.fusion.trace import Factor, Stored, Trace, TraceError
from tilewright.fusion.traced import Traced, TracedQuantized, check_current
from tilewright.graph.expression import Scalar
from tilewright.planning.options import Options
from tilewright.products import log
from tilewright.runtime.op import Op
from tilewright.targets.launch import Launcher, Schedule, Values

_PACKAGE = Path(__file__).parents[1]


class Settings(NamedTuple):
    tiling: Tiling | None
    target: str | None
    options: Options


@dataclass(frozen=True)
class Fixed:
    """An argument that the function gets as it is: a truth value, a string, a type and the like."""

    value: Any = field(compare=False)
    key: object


class FusedOp(Op):
    """A call's arrays and numbers are its first buffers, and its slots are the numbers of the buffers.

    A call returns the program itself, and then what the function does.
    """

    gives_scalars, result_names = True, ()

    def __init__(
        self,
        views: Mapping[str, View],
        formats: Mapping[str, Format],
        owner: Any,
        keywords: tuple[str, ...],
        *outline: tuple[str, type | Fixed | None],
    ) -> None:
        """`owner` refers weakly to the `Fused`. Each argument has a name, and a number's type or None for an array."""
        function, settings = owner()._function, owner()._settings
        super().__init__(views, formats, settings.target)
        self.numbers = [name for name, kind in outline if isinstance(kind, type)]
        trace = Trace(self.device, [*views, *self.numbers])
        stand_ins, positional = [self._stand_in(trace, *each) for each in outline], len(outline) - len(keywords)
        named = dict(zip(keywords, stand_ins[positional:], strict=True))
        returned, rebuild = _results_of(trace, lambda: function(*stand_ins[:positional], **named))
        cuts = cut(trace, (x.buffer for x in returned), partial(are_dual, target=self.target, options=settings.options))
        cuts = [each for each in cuts if 0 not in each.goals[0].target.view.shape]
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
        self.results = {str(each.buffer): each.view for each in returned}
        for goal in (goal for each in cuts for goal in each.goals):
            self.results.setdefault(str(goal.target.buffer), _as_bytes(goal.target.view))
        count = len(returned)
        self.finish = lambda made: (self, rebuild(made[:count]) if rebuild else made[0])

    def _stand_in(self, trace: Trace, name: str, kind: type | Fixed | None) -> Any:
        if isinstance(kind, Fixed):
            return kind.value
        buffer = trace.names.index(name)
        if kind is not None:
            typed = of_number(kind())
            return Traced(trace, Scalar(trace.name_scalar(buffer), dtype=working(typed.dtype)), (), typed)
        view, scaling = self.operand(name)
        if scaling is None:
            as_dtype(view.dtype, name, ELEMENT_TYPES)
            return Traced.of(trace, Stored(buffer, view))
        views = ((part, each) for part, each in scaling._asdict().items() if isinstance(each, View))
        parts = tuple((part, Stored(trace.names.index(f"{name}.{part}"), each)) for part, each in views)
        return TracedQuantized(trace, Factor(Stored(buffer, view), parts, scaling.format))

    @property
    def slots(self) -> Sequence[str]:
        return *map(str, range(len(self.views) + len(self.numbers))), *self.results

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of(*(step.schedule for step in self._steps))

    def around(self, launcher: Launcher) -> Launcher:
        def run(values: Values, stream: int) -> None:
            for buffer, dtype, name in self._narrowed:
                check_fits(values[buffer], dtype, name)
            for buffer, name in self._exponents:
                if values[buffer] < 0:
                    raise ValueError(f"{name} is {values[buffer]}, and integers have no negative powers: pass a float")
            for line in self._lines:
                log.write(line)
            launcher(values, stream)

        return run if self._narrowed or self._exponents or self._lines else launcher

    def explain(self) -> str:
        count = len(self._steps)
        lines = (f"{number}. {step.explain()}" for number, step in enumerate(self._steps, 1))
        return "\n".join((f"{count} kernel{'s' * (count != 1)} on {self.target.title}", *lines))

    def assembly(self) -> str:
        return "\n".join(self.target.assembly(launch.kernel) for launch in self.schedule.launches)


def _as_bytes(view: View) -> View:
    """A temporary may be of a type that the arrays' library lacks."""
    return View.contiguous(u8, (prod(view.shape) * view.dtype.size,), view.device)


def _results_of(trace: Trace, call: Callable[[], Any]) -> tuple[list[Stored], Callable[[list[Any]], Any] | None]:
    """Where the results will lie and, if there are several, what puts their arrays together as the user did."""
    try:
        returned = call()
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
    return results, getattr(type(returned), "_make", type(returned)) if several else None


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
