"""From the arrays and options of a dot interaction to its launch: the checks, and the choice of instance."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewright.arrays.dtypes import as_dtype, bf16, f16, f32, f64
from tilewright.arrays.view import View
from tilewright.graph.expression import Input
from tilewright.integers import round_up
from tilewright.kernels.interaction import instances_for
from tilewright.kernels.interaction.problem import MAX_SIDE, Interaction, Pairs
from tilewright.matrix import Matrix
from tilewright.planning.options import Options, truth_value, whole_number
from tilewright.planning.ranking import Candidate, rank, schedule_of
from tilewright.problem import Gemm
from tilewright.targets.arguments import Values
from tilewright.targets.launch import WORKSPACE, Launch, Schedule
from tilewright.targets.target import Launcher, Target

TYPES = (f16, bf16, f32, f64)
_MAX_PAD = 1 << 24


class InteractionRequest:
    """`views` holds "x", perhaps "sparse" and "grad", and then any results that the caller provides."""

    def __init__(self, views: Mapping[str, View], order: Any, diagonal: Any, pad_to: Any) -> None:
        x, sparse = views["x"], views.get("sparse")
        if not isinstance(order, str) or order not in ("lower", "upper"):
            raise ValueError(f"unknown order {order!r}: use 'lower', or 'upper' as torchrec does")
        self.pad_to = whole_number(pad_to, "pad_to")
        if not 1 <= self.pad_to <= _MAX_PAD:
            raise ValueError(f"pad_to must be from 1, for no padding, to {_MAX_PAD}, not {pad_to}")
        _check_features(x, sparse)
        batch, features, dim = x.shape[0], 1 + sparse.shape[1] if sparse else x.shape[1], x.shape[-1]
        if max(features, dim) > MAX_SIDE:
            raise ValueError(f"there are {features} features of dim {dim}, and each may be at most {MAX_SIDE}")
        self.pairs = Pairs(features, order == "upper", truth_value(diagonal, "diagonal"))
        flat = (batch, round_up(dim + self.pairs.count, self.pad_to))
        shapes = {"grad_x": (batch, features, dim), "grad_dense": (batch, dim)} if "grad" in views else {"out": flat}
        for name, view in views.items():
            if view.device != x.device:
                raise ValueError(f"{name} is on {view.device} but x is on {x.device}: move one of them")
            if view.dtype is not x.dtype:
                raise TypeError(f"{name} is {view.dtype} but x is {x.dtype}: convert one of them")
            if view.shape != (wanted := {**shapes, "grad": flat}.get(name, view.shape)):
                raise ValueError(f"{name} has the shape {view.shape}, but x and the options call for {wanted}")
            if name in shapes:
                view.check_as_result(name)
        self.results = {
            name: views.get(name) or View.contiguous(x.dtype, each, x.device) for name, each in shapes.items()
        }
        self.views = {**views, **self.results}

    @cached_property
    def problem(self) -> Interaction:
        arrays = {name: _matrix(name, view) for name, view in self.views.items()}
        x = arrays.pop("x")
        arrays = {"dense": x.part(1, 0, 1), "sparse": x.part(1, 1, x.shape[1])} | arrays
        return Interaction(self.pairs, self.pad_to, {name: each.broadcast(each.shape) for name, each in arrays.items()})


def _check_features(x: View, sparse: View | None) -> None:
    as_dtype(x.dtype, "x", TYPES)
    if sparse is None:
        if len(x.shape) != 3:
            raise ValueError(f"x has the shape {x.shape}: pass [batch, features, dim], or [batch, dim] with sparse")
        if not x.shape[1]:
            raise ValueError(f"x has the shape {x.shape}, without features: the first must be the dense vector")
    elif len(x.shape) != 2:
        raise ValueError(f"x has the shape {x.shape}: beside sparse it must be the dense [batch, dim]")
    elif len(sparse.shape) != 3 or sparse.shape[::2] != x.shape:
        raise ValueError(f"sparse has the shape {sparse.shape}, but x calls for ({x.shape[0]}, features, {x.shape[1]})")


def _matrix(slot: str, view: View) -> Matrix:
    matrix = Matrix.of(slot, view)
    return matrix.with_axis(1) if len(view.shape) == 2 else matrix


class InteractionRoutine:
    """Launchers take the addresses of the request's views, in their order. Nothing is compiled until one is needed."""

    def __init__(self, request: InteractionRequest, instance: Any, target: Target) -> None:
        self.request, self.target, self._slots = request, target, tuple(request.views)
        self._instances = {each.name: each for each in instances_for(target.chip)}
        problem, chip = request.problem, target.chip
        assessed = [
            Candidate(name, reason)
            if (reason := each.refusal(problem, chip))
            else Candidate(name, None, 1, each.seconds(problem, chip))
            for name, each in self._instances.items()
        ]
        self.candidates = sorted(assessed, key=lambda each: each.seconds)
        self.choice = self._choose(getattr(instance, "name", instance))
        spans = [view.span for view in request.views.values()]
        # For each result and each array before it: the open range of distances at which the two overlap.
        self._hazards = [
            (other, result, spans[result][0] - spans[other][1], spans[result][1] - spans[other][0])
            for result in range(len(spans) - len(request.results), len(spans))
            for other in range(result)
        ]

    def _choose(self, name: Any) -> Candidate:
        if not isinstance(name, str | None):
            raise TypeError(f"instance must be a name, {' or '.join(self._instances)}, not {name!r}")
        found = next((each for each in self.candidates if name is None or each.name == name.strip().lower()), None)
        if found is None:
            raise ValueError(f"the interaction has no instance '{name}': use {' or '.join(self._instances)}")
        if not found.supported:
            raise ValueError(f"the instance {found.name} does not support this interaction: {found.reason}")
        return found

    def launch(self, problem: Interaction | None = None) -> Launch:
        return self._instances[self.choice.name].launch(problem or self.request.problem, self.target.chip)

    @cached_property
    def launcher(self) -> Launcher:
        """For results that overlap nothing."""
        if all(0 in view.shape for view in self.request.results.values()):
            return lambda values, stream: None
        return self.target.launcher(self.launch(), self._slots)

    def launcher_for(self, values: Values) -> Launcher:
        """For results that the caller provides, which may lie over the arrays that are read."""
        for other, result, low, high in self._hazards:
            if low < values[other] - values[result] < high:
                self._check_apart(values)
                return self._detour
        return self.launcher

    def _check_apart(self, values: Values) -> None:
        if len(self.request.results) == 2:
            grad_x, grad_dense = self.request.results.values()
            if grad_x.shares_memory(values[-2], grad_dense, values[-1]):
                raise ValueError("grad_x and grad_dense share memory: give each its own")

    @cached_property
    def _detour(self) -> Launcher:
        """Compute into the workspace, and copy from there with products of no depth."""
        direct, chip, size = self.request.problem, self.target.chip, 0
        if any(0 in view.shape for view in self.request.results.values()):
            return self.launcher
        arrays, copies = dict(direct.arrays), list[Launch]()
        for name in self.request.results:
            out = arrays[name]
            arrays[name] = held = Matrix.padded(WORKSPACE, out.dtype, out.shape, out.dtype.size, size)
            size += round_up(held.span[1], 256)
            copying = Gemm.reading(held, held, out, Input(WORKSPACE), (held,))
            copies += schedule_of(rank(copying, chip, Options())[0], copying, chip).launches
        return self.target.prepare(Schedule((self.launch(replace(direct, arrays=arrays)), *copies), size), self._slots)
