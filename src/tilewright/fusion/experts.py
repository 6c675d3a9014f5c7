"""A layer of experts as one launcher, for inference: a model that decodes would otherwise wait on the host."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, TypeVar

from tilewright.arrays.dtypes import u8
from tilewright.arrays.view import View
from tilewright.formats.format import Format
from tilewright.fusion.fused import fuse
from tilewright.fusion.program import Fixed, FusedOp
from tilewright.fusion.proxy import operation
from tilewright.integers import round_up
from tilewright.products.gated import Gate, GatedMatmul
from tilewright.products.grouped import GroupedMatmul
from tilewright.products.routing import MoveRows, Route
from tilewright.runtime.op import Op
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Schedule

_BOUNDARY = 256  # of each temporary

_Op = TypeVar("_Op", bound=Op)


def halves(both: Any, gate: Gate) -> tuple[Any, Any]:
    half = both.shape[1] // 2
    return (both[:, 0::2], both[:, 1::2]) if gate.is_interleaved else (both[:, :half], both[:, half:])


def gate_step(both: Any, gate: Gate) -> Any:
    """To be fused. torch's own activations can round an element by where it lies, which batch invariance forbids."""
    return gate.of(*halves(both, gate), operation)


class _Held(NamedTuple):
    """An array, so many bytes into what a slot holds."""

    view: View
    slot: str
    offset: int = 0

    def part(self, start: int, shape: tuple[int, ...]) -> "_Held":
        view = replace(View.contiguous(self.view.dtype, shape, self.view.device), alignment=self.view.dtype.size)
        return _Held(view, self.slot, self.offset + start * view.dtype.size)


class Experts(Op):
    """Of contiguous "x", "ids" and "weights", with "gate_up" and "down" as [E, K, N], and perhaps their biases.

    Its caller checks that they fit together. One token needs no routing: its ids name the matrices of both products.
    """

    is_resizable, result_names, schedule = True, (), Schedule(())

    def __init__(
        self,
        views: Mapping[str, View],
        formats: Mapping[str, Format],
        gate: Gate,
        target: Any,
        math: str,
        batch_invariant: bool,
    ) -> None:
        super().__init__(views, formats, target)
        x, ids, weights = (_Held(views[name], name) for name in ("x", "ids", "weights"))
        self._options = (), self.target, x.view.dtype, None, math, None, batch_invariant, None
        self._end, self.results["out"] = 0, View.contiguous(x.view.dtype, x.view.shape, self.device)
        experts, count = views["down"].shape[0], prod(ids.view.shape)
        first, rows = {"a": x, **self._parameters("gate_up")}, None
        if is_routed := batch_invariant or x.view.shape[0] != 1:
            table = self._step(Route, {"ids": ids}, self.target, experts)
            slots, places = (table.part(start, ids.view.shape) for start in (0, count))
            groups = {"ends": table.part(2 * count, (experts,))}
            if not batch_invariant and self._loader_gathers(first | groups, slots, gate):
                first["slots"] = slots
            else:
                first["a"] = rows = self._step(MoveRows, {"source": x, "table": slots}, self.target, "gather")
        else:
            places, groups = ids, {"ids": ids.part(0, (count,))}
        second = {"a": self._gated_product(first | groups, gate, batch_invariant), **self._parameters("down"), **groups}
        rows = self._step(GroupedMatmul, second, *self._options, weight="down", into=rows)
        combined, out = {"source": rows, "weights": weights, "table": places}, _Held(self.results["out"], "out")
        self._step(MoveRows, combined, self.target, "combine", 0 if is_routed else experts, into=out)
        self.results["temporaries"] = View.contiguous(u8, (self._end,), self.device)

    def _parameters(self, weight: str) -> dict[str, _Held]:
        """By the names that a product has for them."""
        names = {name.replace(weight, "b"): name for name in self.views if name.partition(".")[0] == weight}
        names["bias"] = f"{weight}_bias"
        return {its_name: _Held(self.views[name], name) for its_name, name in names.items() if name in self.views}

    def _loader_gathers(self, arrays: dict[str, _Held], slots: _Held, gate: Gate) -> bool:
        """Few instances can, and another may be faster by more than a pass over the rows takes."""
        x, chip = arrays["a"].view, self.target.chip
        if self.formats or not (isinstance(chip, Gpu) and chip.hopper):
            return False
        rows = _Held(View.contiguous(x.dtype, (prod(slots.view.shape), x.shape[1]), x.device), "temporaries")
        settings, given = (gate, *self._options), (arrays | {"slots": slots}, arrays | {"a": rows})
        one, apart = (self._op(GatedMatmul, each, settings, "gate_up") for each in given)
        saved = apart.plan.seconds_to_pass(prod(rows.view.shape) * x.dtype.size // 2)
        return bool(one.results) and one.plan.seconds < apart.plan.seconds + saved

    def _gated_product(self, arrays: dict[str, _Held], gate: Gate, batch_invariant: bool) -> _Held:
        """Whether one launch pays depends on the number of rows, and its sums are not rounded ahead of the gate."""
        if not batch_invariant and (one := self._op(GatedMatmul, arrays, (gate, *self._options), "gate_up")).results:
            return self._append(one, arrays)
        both = self._step(GroupedMatmul, arrays, *self._options, weight="gate_up")
        function = fuse(gate_step, target=self.target)
        outline = ("both", None), ("gate", Fixed(gate, gate))
        return self._step(FusedOp, {"both": both}, weakref.ref(function), (), *outline)

    def _op(self, kind: type[_Op], arrays: dict[str, _Held], settings: tuple[Any, ...], weight: str) -> _Op:
        formats = {"b": self.formats[weight]} if weight in self.formats else {}
        return kind({name: each.view for name, each in arrays.items()}, formats, *settings)

    def _step(
        self, kind: type[Op], arrays: dict[str, _Held], *settings: Any, weight: str = "", into: _Held | None = None
    ) -> _Held:
        return self._append(self._op(kind, arrays, settings, weight), arrays, into)

    def _append(self, op: Op, arrays: dict[str, _Held], into: _Held | None = None) -> _Held:
        """Add its launches to the schedule. Returns its one result, which is a new temporary unless it goes `into`."""
        (view,) = op.results.values()
        if into is None:
            into = _Held(view, "temporaries", self._end)
            self._end += round_up(prod(view.shape) * view.dtype.size, _BOUNDARY)
        places = {slot: each[1:] for slot, each in zip(op.slots, (*arrays.values(), into), strict=True)}
        self.schedule = Schedule.of(self.schedule, op.schedule.moved(places))
        return into
