"""The steps of a layer of experts around its products. `kernels/routing.py` says what its words mean."""

from collections.abc import Mapping
from math import prod
from typing import Any

from tilewright.arrays.view import ALIGNMENT, View
from tilewright.integers import ceil_div
from tilewright.kernels import routing
from tilewright.kernels.weights.runs import run_launch
from tilewright.planning.grouped import MAX_GROUPS
from tilewright.runtime.op import Op
from tilewright.symbolic import gcd
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import Address, Argument, KernelSpec, Launch, Schedule

MAX_SLOTS = 1 << 29
_CPU_SECONDS_A_SLOT, _CPU_SECONDS_A_BYTE, _CPU_SLOTS = 5e-9, 2e-10, 64


class _Step(Op):
    """Its arrays are contiguous, and its "table" or "ids" is [tokens, top]."""

    is_resizable = True
    schedule = Schedule(())

    def __init__(self, views: Mapping[str, View], formats: Any, target: Any, table: str) -> None:
        super().__init__(views, formats, target)
        self.count, self.index, self.is_cpu = (
            prod(views[table].shape),
            views[table].dtype,
            isinstance(self.target.chip, Cpu),
        )
        if self.count > MAX_SLOTS:
            raise ValueError(f"there are {self.count} slots, and a layer takes at most {MAX_SLOTS}: cut the batch")

    @property
    def arguments(self) -> dict[str, Argument]:
        addresses = {name: Address(name, 0, view.span) for name, view in {**self.views, **self.results}.items()}
        return {**addresses, "count": self.count}


class Route(_Step):
    """From "ids" to one array that holds `slots`, `places` and each expert's end."""

    def __init__(self, views: Mapping[str, View], formats: Any, target: Any, experts: int) -> None:
        super().__init__(views, formats, target, "ids")
        self.results["table"] = View.contiguous(self.index, (2 * self.count + experts,), self.device)
        if self.is_cpu:
            kernel, groups = KernelSpec(routing.route_by_counting, (self.index, MAX_GROUPS)), 1
        else:
            kernel, groups = KernelSpec(routing.route_by_expert, (self.index,), routing.ROUTING_THREADS), experts + 1
        seconds = (self.count + experts) * _CPU_SECONDS_A_SLOT
        self.schedule = Schedule((Launch(kernel, groups, {**self.arguments, "experts": experts}, seconds=seconds),))


class MoveRows(_Step):
    """One of "gather", "combine" and "dot", on a "source" of tokens or rows. "dot" takes only the weights' type.

    Given the number of `experts`, it combines rows that have not been sorted, and its table is the ids.
    """

    def __init__(self, views: Mapping[str, View], formats: Any, target: Any, kind: str, experts: int = 0) -> None:
        super().__init__(views, formats, target, "table")
        tokens, top = views["table"].shape
        source, weights, chip = views["source"], views.get("weights"), self.target.chip
        width, size = source.shape[1], source.dtype.size
        grain = (
            chip.vector_bytes
            if isinstance(chip, Cpu)
            else min(x.alignment for x in (source, views.get("tokens", source)))
        )
        traffic = routing.Traffic(
            source.dtype,
            int(gcd(width, max(min(grain, 4 * ALIGNMENT) // size, 1))),
            self.index,
            weights.dtype if weights else None,
            is_sorted=not experts,
        )
        lines = self.count if kind == "gather" else tokens
        like = (weights.dtype, (tokens, top)) if weights and kind == "dot" else (source.dtype, (lines, width))
        self.results["out"] = View.contiguous(*like, self.device)
        arguments = {**self.arguments, "width": width, "top": top, "experts": experts}
        if 0 in like[1]:
            return
        if kind == "dot":
            threads = 1 if isinstance(chip, Cpu) else routing.DOT_THREADS
            share = _CPU_SLOTS if isinstance(chip, Cpu) else threads // chip.wave_size
            kernel, seconds = (
                KernelSpec(routing.dot_rows, (traffic,), threads),
                self.count * width * size * _CPU_SECONDS_A_BYTE,
            )
            launch = Launch(kernel, ceil_div(self.count, share), {**arguments, "share": share}, seconds=seconds)
        else:
            body = routing.gather_rows if kind == "gather" else routing.combine_rows
            lines = ceil_div(lines, routing.rows_at_once(not self.is_cpu)) if kind == "gather" else lines
            launch = run_launch(body, (traffic,), (lines, width // traffic.run), arguments, chip)
        self.schedule = Schedule((launch,))
