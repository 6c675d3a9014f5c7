"""What calls with one signature compute. An `Op` sees no array, only views, and knows each by its argument's name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar

from tilewright.arrays.view import View
from tilewright.formats.array import PARTS
from tilewright.formats.format import Format
from tilewright.integers import round_up
from tilewright.matrix import Matrix
from tilewright.planning.request import Scaling
from tilewright.problem import IN_PLACE_SLOT
from tilewright.runtime.plan import Plan, copying
from tilewright.targets import find_target
from tilewright.targets.launch import WORKSPACE, Hazard, Launcher, Schedule
from tilewright.targets.target import Target


class Op(ABC):
    """A subclass takes its settings after these arguments, checks all, and says in `results` what to allocate.

    A quantised operand has a format, and a view for each of its parts: "a", "a.scale".
    """

    result_names: ClassVar[tuple[str, ...]] = ("out",)  # of the arrays that it writes, if the caller passes them
    takes_copies: ClassVar[bool] = True  # of arrays that are byte-swapped, misaligned or lazily negated
    gives_scalars: ClassVar[bool] = False  # for new results without axes, where the library's own functions do
    gives_bytes: ClassVar[bool] = False  # for new results of a narrow type that the library lacks

    is_resizable = False  # whether its sizes show only in its checks, results, schedule and hazards: see `resizing.py`
    numbers: Sequence[str] = ()  # the names of those that a call passes by value
    finish: Callable[[list[Any]], Any] = itemgetter(0)  # from the new results and the given ones to what is returned

    def __init__(self, views: Mapping[str, View], formats: Mapping[str, Format], target: Any) -> None:
        self.views, self.formats, self.results = views, formats, dict[str, View]()
        first = next(iter(views))
        self.device = views[first].device
        for name, view in views.items():
            if view.device != self.device:
                raise ValueError(f"{name} is on {view.device} but {first} is on {self.device}: move one of them")
        self.target = target if isinstance(target, Target) else find_target(target, self.device)

    @classmethod
    def written(cls, settings: tuple[Any, ...]) -> tuple[str, ...]:
        return cls.result_names

    def refuse_quantised(self, *names: str) -> None:
        for name in self.formats:
            if name in names:
                raise TypeError(f"{name} must be a NumPy, torch, CuPy, JAX or DLPack array, not Quantized")

    def operand(self, name: str) -> tuple[View, Scaling | None]:
        """The view has the shape of the values, however they are packed."""
        stored, format = self.views[name], self.formats.get(name)
        if format is None:
            return stored, None
        parts = {part: view for part in PARTS if (view := self.views.get(f"{name}.{part}"))}
        parts |= {part: format.qparam_view(parts[part], stored) for part in ("scale", "zero") if part in parts}
        format.check(data := format.data_view(stored), parts, name)
        return replace(data, dtype=format.dtype, shape=format.values_shape(data.shape)), Scaling(format=format, **parts)

    @property
    def slots(self) -> Sequence[str]:
        """What the schedule calls a call's values."""
        return *self.views, *self.numbers, *self.results

    @property
    @abstractmethod
    def schedule(self) -> Schedule: ...

    def around(self, launcher: Launcher) -> Launcher:
        """For what Python must do in each call, such as writing to the log."""
        return launcher

    # A result that the caller provides may lie over the arrays that are read. It is then computed into the workspace.

    @property
    def hazards(self) -> Sequence[Hazard]:
        return ()

    @property
    def outputs(self) -> Sequence[Matrix]:
        raise NotImplementedError

    def into(self, outputs: Sequence[Matrix]) -> Schedule:
        """The schedule that writes these in place of its own."""
        raise NotImplementedError

    @cached_property
    def detour(self) -> Launcher:
        """For a call that meets one of the hazards."""
        return self.through_workspace

    @cached_property
    def through_workspace(self) -> Launcher:
        def laid_out(end: int) -> tuple[list[Matrix], int]:
            held = []
            for out in self.outputs:
                held.append(Matrix.padded(WORKSPACE, out.dtype, out.shape, out.dtype.size, round_up(end, 256)))
                end = held[-1].offset + held[-1].span[1]
            return held, end

        held, end = laid_out(self.into(laid_out(0)[0]).workspace_bytes)  # what it borrows for itself comes first
        copies = (copying(*pair, self.target) for pair in zip(held, self.outputs, strict=True))
        return self.target.prepare(Schedule.of(self.into(held), *copies, Schedule((), end)), self.slots)


class GemmOp(Op):
    """One product, whose result has the slot "out"."""

    plan: Plan

    @property
    def schedule(self) -> Schedule:
        return self.plan.schedule

    @property
    def hazards(self) -> Sequence[Hazard]:
        """`c` may be `out` itself. Matrices behind a table of addresses are the caller's to keep apart."""
        problem, out, hazards = self.plan.asked, self.plan.asked.out, list[Hazard]()
        if out.slot in self.results or self.plan.problem is None or out.indirect:
            return hazards
        a, b = problem.a, problem.b
        tables = filter(None, (a.order, b.order, problem.table))
        for read in (a, b, *a.qparams, *b.qparams, *tables, *problem.inputs):
            if 0 not in read.shape and not read.indirect:
                in_step = read.slot == IN_PLACE_SLOT and (read.strides, read.dtype) == (out.strides, out.dtype)
                hazards.append(Hazard.between(read.slot, read.span, out.slot, out.span, in_step=in_step))
        return hazards

    @property
    def outputs(self) -> Sequence[Matrix]:
        return [self.plan.whole.out] if self.plan.whole else []

    def into(self, outputs: Sequence[Matrix]) -> Schedule:
        return self.plan.into(*outputs)
