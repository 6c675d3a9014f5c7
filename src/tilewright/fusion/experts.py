"""A layer of experts as one launcher, for inference: a model that decodes would otherwise wait on the host."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from math import inf, prod
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import u8
from tilewright.arrays.view import View
from tilewright.formats.format import Format
from tilewright.fusion.fused import fuse
from tilewright.fusion.program import Fixed, FusedOp
from tilewright.fusion.proxy import operation
from tilewright.integers import round_up
from tilewright.products.gated import GPT_OSS, GPT_OSS_SLOPE, Gate, GatedMatmul
from tilewright.products.grouped import GroupedMatmul
from tilewright.products.routing import MoveRows, Route
from tilewright.runtime.op import Op
from tilewright.targets.launch import Schedule

_BOUNDARY = 256  # of each temporary


def halves(both: Any, gate: Gate) -> tuple[Any, Any]:
    half = both.shape[1] // 2
    return (both[:, 0::2], both[:, 1::2]) if gate.is_interleaved else (both[:, :half], both[:, half:])


def gated(gates: Any, ups: Any, gate: Gate) -> Any:
    if gate.limit != inf:
        gates, ups = operation("clip", gates, -inf, gate.limit), operation("clip", ups, -gate.limit, gate.limit)
    if gate.activation == GPT_OSS:
        return gates * operation("sigmoid", gates * GPT_OSS_SLOPE) * (ups + 1)
    return operation(gate.activation, gates) * ups


def gate_step(both: Any, gate: Gate) -> Any:
    """To be fused. torch's own activations can round an element by where it lies, which batch invariance forbids."""
    return gated(*halves(both, gate), gate)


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
        if is_routed := batch_invariant or x.view.shape[0] != 1:
            table = self._step(Route, {"ids": ids}, self.target, experts)
            slots, places = (table.part(start, ids.view.shape) for start in (0, count))
            groups = {"ends": table.part(2 * count, (experts,))}
            rows = self._step(MoveRows, {"source": x, "table": slots}, self.target, "gather")
        else:
            rows, places, groups = x, ids, {"ids": ids.part(0, (count,))}
        hidden = self._gated_product({"a": rows, **self._parameters("gate_up"), **groups}, gate, batch_invariant)
        second = {"a": hidden, **self._parameters("down"), **groups}
        rows = self._step(GroupedMatmul, second, *self._options, weight="down", into=rows if is_routed else None)
        combined, out = {"source": rows, "weights": weights, "table": places}, _Held(self.results["out"], "out")
        self._step(MoveRows, combined, self.target, "combine", 0 if is_routed else experts, into=out)
        self.results["temporaries"] = View.contiguous(u8, (self._end,), self.device)

    def _parameters(self, weight: str) -> dict[str, _Held]:
        """By the names that a product has for them."""
        names = {name.replace(weight, "b"): name for name in self.views if name.partition(".")[0] == weight}
        names["bias"] = f"{weight}_bias"
        return {its_name: _Held(self.views[name], name) for its_name, name in names.items() if name in self.views}

    def _gated_product(self, arrays: dict[str, _Held], gate: Gate, batch_invariant: bool) -> _Held:
        """Whether one launch pays depends on the number of rows, and its sums are not rounded ahead of the gate."""
        if not batch_invariant and (one := self._op(GatedMatmul, arrays, (gate, *self._options), "gate_up")).results:
            return self._append(one, arrays)
        both = self._step(GroupedMatmul, arrays, *self._options, weight="gate_up")
        function = fuse(gate_step, target=self.target)
        outline = ("both", None), ("gate", Fixed(gate, gate))
        return self._step(FusedOp, {"both": both}, weakref.ref(function), (), *outline)

    def _op(self, kind: type[Op], arrays: dict[str, _Held], settings: tuple[Any, ...], weight: str) -> Op:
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
