"""The kernel that a product gets on a target, and its launches."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from math import inf

from tilewright.arrays.dtypes import i8, i32
from tilewright.graph.expression import Input
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.planning.ranking import Candidate, choose, rank, schedule_of
from tilewright.problem import Gemm
from tilewright.runtime import ordering
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Schedule
from tilewright.targets.target import Target

_LAUNCH_SECONDS = 2e-6
_CPU_BANDWIDTH = 1e10


class Plan:
    """Making one compiles nothing. Its `problem` is the `whole` one, or with an order the first part of that."""

    def __init__(self, asked: Gemm, options: Options, target: Target) -> None:
        self.asked, self.options, self.target = asked, options, target
        self.whole = self.problem = whole = None if 0 in asked.out.shape else asked.normalised(options.math)
        if whole and (whole.a.order or whole.b.order):
            self.problem = ordering.gathered(next(ordering.parts(whole)))

    @cached_property
    def choice(self) -> Candidate | None:
        return None if self.problem is None else choose(self.problem, self.target, self.options)

    @property
    def seconds(self) -> float:
        """By the model. Infinite if no instance takes the product, or not the one that the caller names."""
        try:
            return self.choice.seconds if self.choice and not self.options.instance else 0.0
        except ValueError:
            return inf

    def seconds_to_pass(self, size: int) -> float:
        """What it costs to hand so many bytes to another launch, through memory."""
        chip = self.target.chip
        return _LAUNCH_SECONDS + 2 * size / (chip.bandwidth if isinstance(chip, Gpu) else _CPU_BANDWIDTH)

    @cached_property
    def candidates(self) -> list[Candidate]:
        return [] if self.problem is None else rank(self.problem, self.target.chip, self.options)

    @cached_property
    def schedule(self) -> Schedule:
        if self.whole is None or self.choice is None:
            return Schedule(())
        if self.whole is not self.problem:
            return self.into(self.whole.out)
        return schedule_of(self.choice, self.whole, self.target.chip)

    def into(self, out: Matrix) -> Schedule:
        """For a result that lies elsewhere, and has the normalised one's shape."""

        def product(problem: Gemm) -> Schedule:
            return schedule_of(choose(problem, self.target, self.options), problem, self.target.chip)

        assert self.whole is not None
        whole = replace(self.whole, out=out)
        return product(whole) if self.whole is self.problem else ordering.schedule(whole, product, self.target.chip)

    def assembly(self) -> str:
        kernels = dict.fromkeys(launch.kernel for launch in self.schedule.launches)
        return "\n".join(map(self.target.assembly, kernels))


def copying(source: Matrix, out: Matrix, target: Target) -> Schedule:
    """A copy is a product of no depth."""
    nothing = replace(source, dtype=i8 if out.dtype is i32 else out.dtype.plain)
    problem = Gemm.reading(nothing, nothing, out, Input(source.slot), (source,))
    return schedule_of(rank(problem, target.chip, Options())[0], problem, target.chip)
