"""Cutting a trace into kernels.

A kernel stores goals of one shape. It may first compute one product, or two that share a factor; the rest of its
goals' expressions is then its epilogue. Any other product that they need is stored, unrounded, by an earlier kernel.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

from tilewright.fusion.trace import NO_BUFFER, Contraction, Goal, Trace
from tilewright.graph.expression import Input


@dataclass(frozen=True)
class Cut:
    products: tuple[str, ...]
    goals: tuple[Goal, ...]


Pairing: TypeAlias = Callable[[Contraction, Contraction], bool]  # whether one kernel should compute both


class _Cutter:
    def __init__(self, trace: Trace, are_dual: Pairing) -> None:
        self._trace, self._are_dual, self.cuts = trace, are_dual, list[Cut]()
        self._ready = {NO_BUFFER, *range(trace.arguments)}  # buffers

    def _pending(self, goal: Goal) -> list[str]:
        """Its products that no kernel has stored."""
        return [name for name in goal.names if name not in self._trace.arrays]

    def _buffers(self, goal: Goal) -> set[int]:
        trace, needed = self._trace, set[int]()
        for name in goal.names:
            if name in trace.arrays:
                needed.add(trace.arrays[name].buffer)
            else:
                needed |= {trace.products[name].a.data.buffer, trace.products[name].b.data.buffer}
        return needed

    def needed_for(self, results: Iterable[int]) -> list[Goal]:
        wanted, goals = set(results), list[Goal]()
        for goal in reversed(self._trace.goals):
            if goal.target.buffer in wanted:
                wanted |= self._buffers(goal)
                goals.insert(0, goal)
        return goals

    def _kept(self, product: str) -> Goal:
        """The goal of storing a product's sums. Later kernels read them under the product's name."""
        request = self._trace.products[product].request
        dtype = request.problem.form.epilogue_type
        self._trace.arrays[product] = self._trace.new_buffer(dtype, request.shape)
        return Goal(Input(product, dtype), self._trace.arrays[product])

    def _fits(self, product: str, goal: Goal) -> bool:
        request, view = self._trace.products[product].request, goal.target.view
        return request.shape == view.shape and (view.dtype.is_complex or not request.out.dtype.is_complex)

    def _hosts(self, goal: Goal, later: list[Goal]) -> tuple[str, ...]:
        """The products in whose kernel a goal is finished. The second may be one that only a later result needs."""
        products, mine = self._trace.products, [name for name in self._pending(goal) if self._fits(name, goal)]
        others = [name for each in later if self._buffers(each) <= self._ready for name in self._pending(each)]
        pairs = [*combinations(mine, 2), *((mine[-1], name) for name in others if mine and name not in mine)]
        return next((pair for pair in pairs if self._are_dual(*(products[name] for name in pair))), tuple(mine[-1:]))

    def _add(self, products: tuple[str, ...], goals: list[Goal]) -> None:
        self.cuts.append(Cut(products, tuple(goals)))
        self._ready |= {goal.target.buffer for goal in goals}

    def cut(self, goals: list[Goal]) -> None:
        while goals:
            first, *later = goals
            hosts = self._hosts(first, later)
            for name in self._pending(first):
                if name not in hosts:
                    self._add((name,), [self._kept(name)])

            def joins(goal: Goal, first: Goal = first, hosts: tuple[str, ...] = hosts) -> bool:
                pending = set(self._pending(goal))
                is_ready = self._buffers(goal) <= self._ready and pending <= set(hosts)
                return is_ready and bool(pending) == bool(hosts) and goal.target.view.shape == first.target.view.shape

            group, goals = [first, *filter(joins, later)], [goal for goal in later if not joins(goal)]
            wanted_later = {name for goal in goals for name in self._pending(goal)}
            self._add(hosts, group + [self._kept(name) for name in hosts if name in wanted_later])


def cut(trace: Trace, results: Iterable[int], are_dual: Pairing) -> list[Cut]:
    """The kernels, in order, that fill these buffers."""
    cutter = _Cutter(trace, are_dual)
    cutter.cut(cutter.needed_for(results))
    return cutter.cuts
