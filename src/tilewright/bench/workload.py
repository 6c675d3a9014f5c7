"""A problem with its arrays on a rig: the only way to a timer is past the check."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tilewright import check
from tilewright.arrays.view import CPU
from tilewright.bench import memory
from tilewright.bench.case import Case, Storage
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import forced_options, swiglu, swiglu_fault, through_blas
from tilewright.bench.peers import refusal
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.rig import Rig
from tilewright.bench.timing import Timer
from tilewright.fusion.fused import fuse
from tilewright.integers import round_up
from tilewright.planning.options import Options
from tilewright.products.interaction import InteractionOp
from tilewright.products.matmul import matmul
from tilewright.runtime.plan import Plan

# What an operand's flat memory is to hold, by its name; None leaves it random.
Fill: TypeAlias = Callable[[str, Storage], np.ndarray[Any, Any] | None]


def plan_for(case: Case, rig: Rig, options: Options) -> Plan:
    """What `matmul` would do, found without allocating."""
    if case.is_interaction:
        raise UnmeasuredError("skipped", "an interaction is no product: tilewright bench times it")
    if case.op == "swiglu" and rig.target.device == CPU:
        raise UnmeasuredError("skipped", "SwiGLU has its peers only on a GPU")
    if 0 in (case.m, case.n, case.batch):
        raise UnmeasuredError("skipped", "the result is empty")
    for stored in case.storage.values():
        if reason := rig.lacks(stored.dtype):
            raise UnmeasuredError("skipped", reason)
        if stored.elements * stored.dtype.size >> 62 or stored.values >> 62:
            raise UnmeasuredError("skipped", "too large: no memory holds its operands")
    try:
        return Plan(case.problem(rig.target.device), options, rig.target)
    except TypeError as error:
        raise ValueError(str(error)) from error


def varied_scales(name: str, stored: Storage) -> np.ndarray[Any, Any] | None:
    """Powers of two, which any type of scale holds, and which show a scale that meets the wrong block."""
    if not name.endswith("_scale"):
        return None
    return np.random.default_rng(0).choice([0.25, 0.5, 1], stored.elements).astype(stored.dtype.numpy)


class Workload:
    """`sets` of operands, by default as many as the rig wants to take in turn."""

    error: float | None = None  # of the last result judged, where the operation has a customary figure

    def __init__(
        self, case: Case, rig: Rig, math: str = "default", sets: int | None = None, fill: Fill = varied_scales
    ) -> None:
        self.case, self.rig, self.math = case, rig, math
        self.sets = self.allocate(sets, fill)

    def allocate(self, count: int | None, fill: Fill) -> list[OperandSet]:
        return _allocate(self.case, self.rig, count, fill)

    @staticmethod
    def plan(case: Case, rig: Rig, options: Options) -> Plan | InteractionOp:
        return plan_for(case, rig, options)

    def ours(self, options: Options) -> Contender:
        if self.case.terms.needs_blas:
            return through_blas(self.case, self.rig, options)
        forced = forced_options(self.rig, options)
        if self.case.op == "swiglu":
            fused = fuse(swiglu, **forced)
            return lambda x: partial(fused, x.a, x.b, x.up)

        def contender(x: OperandSet) -> Call:
            a, b = x.factors()
            return partial(matmul, a, b, out=x.out, **x.epilogue(x.addend), **forced)

        return contender

    def offered_peers(self) -> dict[str, Contender]:
        return self.rig.peers(self.case, self.math)

    def bystanders(self) -> dict[str, Contender]:
        """Further peers, which are timed but never decide the speed-up."""
        return {}

    def peers(self) -> tuple[dict[str, Contender], list[str]]:
        """Those that take the problem, and what the others say."""
        offered = self.offered_peers()
        excuses = {name: text for name, peer in offered.items() if (text := refusal(peer, self.sets[0]))}
        willing = {name: peer for name, peer in offered.items() if name not in excuses}
        refusals = [f"{name} {text}" for name, text in excuses.items()]
        if not willing:
            raise UnmeasuredError("skipped", f"there is no peer: {'; '.join(refusals)}")
        return willing, refusals

    def timers(self, *checked: Contender, beside: tuple[Contender, ...] = ()) -> list[Timer]:
        """For contenders whose results must first prove right, and then for their peers."""
        for contender in checked:
            if self.case.op != "swiglu":
                self.judge(self.compute(contender))
            elif fault := swiglu_fault(self.sets[0], contender(self.sets[0])()):
                raise UnmeasuredError("wrong", fault)
        timers = self.rig.timers((*checked, *beside), self.sets)
        return [replace(each, block_seconds=self.rig.block_seconds) for each in timers]

    def compute(self, contender: Contender) -> OperandSet:
        """One call, into a result that is poisoned wherever the call must not read it."""
        self.poison()
        contender(self.sets[0])()
        return self.sets[0]

    def poison(self) -> None:
        x = self.sets[0]
        memory.as_bytes(x.memory["out"])[...] = memory.POISON
        if x.terms.in_place:
            x.out[...] = x.c

    def judge(self, x: OperandSet) -> None:
        """Raises unless what `compute` gave is right. It may spoil the result."""
        if not (verdict := check.verify(*x.factors(), x.out, math=self.math, **x.epilogue(x.c))):
            raise UnmeasuredError("wrong", str(verdict))
        if (stored := self.case.storage["out"]).values < stored.elements:
            memory.as_bytes(x.out)[...] = memory.POISON
            if (memory.as_bytes(x.memory["out"]) != memory.POISON).any():
                raise UnmeasuredError("wrong", "the padding between the rows of out was written")


def too_large(held: int, needed: int, free: int) -> UnmeasuredError:
    sizes = f"{held / 1e9:,.1f} GB of operands need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free"
    return UnmeasuredError("skipped", f"too large: {sizes}")


def _allocate(case: Case, rig: Rig, count: int | None, fill: Fill) -> list[OperandSet]:
    """One allocation for each operand, cut into sets that are each aligned like a fresh one."""
    storage, terms = case.storage, case.terms
    steps = {name: round_up(each.elements or 1, rig.alignment // each.dtype.size) for name, each in storage.items()}
    sizes = {name: step * storage[name].dtype.size for name, step in steps.items()}
    count = count or rig.set_count(sum(sizes.values()) - (sizes["c"] if terms.in_place else 0))
    # A peer's copy of matrices that overlap is larger than they are.
    spread = sum(max(sizes[name], each.values * each.dtype.size) for name, each in storage.items())
    headroom = memory.HEADROOM * (2 if case.element.size == 1 else 1)
    if (needed := headroom * count * spread) > (free := rig.free_bytes()):
        raise too_large(sum(sizes.values()), needed, free)
    flats = {name: rig.random(count * step, storage[name].dtype) for name, step in steps.items()}
    contents = {name: content for name, each in storage.items() if (content := fill(name, each)) is not None}

    def operands(index: int) -> OperandSet:
        parts = {name: flats[name][index * step : (index + 1) * step] for name, step in steps.items()}
        for name, content in contents.items():
            memory.write(parts[name], content)
        return OperandSet(
            **{name: storage[name].carve(part) for name, part in parts.items()}, terms=terms, memory=parts
        )

    return [operands(index) for index in range(count)]
