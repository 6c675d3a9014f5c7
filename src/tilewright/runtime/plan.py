"""The kernel that a product gets on a target, and its launches."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from tilewright.arrays.dtypes import i8, i32
from tilewright.graph.expression import Input
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.planning.ranking import Candidate, choose, rank, schedule_of
from tilewright.problem import Gemm
from tilewright.targets.launch import Schedule
from tilewright.targets.target import Target


class Plan:
    """Making one compiles nothing."""

    def __init__(self, asked: Gemm, options: Options, target: Target) -> None:
        self.asked, self.options, self.target = asked, options, target
        self.problem = None if 0 in asked.out.shape else asked.normalised(options.math)

    @cached_property
    def choice(self) -> Candidate | None:
        return None if self.problem is None else choose(self.problem, self.target, self.options)

    @cached_property
    def candidates(self) -> list[Candidate]:
        return [] if self.problem is None else rank(self.problem, self.target.chip, self.options)

    @cached_property
    def schedule(self) -> Schedule:
        if self.problem is None or self.choice is None:
            return Schedule(())
        return schedule_of(self.choice, self.problem, self.target.chip)

    def into(self, out: Matrix) -> Schedule:
        """For a result that lies elsewhere, and has the normalised one's shape."""
        assert self.problem is not None
        problem = replace(self.problem, out=out)
        return schedule_of(choose(problem, self.target, self.options), problem, self.target.chip)

    def assembly(self) -> str:
        kernels = dict.fromkeys(launch.kernel for launch in self.schedule.launches)
        return "\n".join(map(self.target.assembly, kernels))


def copying(source: Matrix, out: Matrix, target: Target) -> Schedule:
    """A copy is a product of no depth."""
    nothing = replace(source, dtype=i8 if out.dtype is i32 else out.dtype.plain)
    problem = Gemm.reading(nothing, nothing, out, Input(source.slot), (source,))
    return schedule_of(rank(problem, target.chip, Options())[0], problem, target.chip)
