"""A problem made ready to launch on a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tilewright.arrays.dtypes import i8, i32
from tilewright.graph.expression import Input
from tilewright.integers import round_up
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.planning.ranking import Candidate, choose, rank, schedule_of
from tilewright.planning.request import SLOTS
from tilewright.problem import IN_PLACE_SLOT, Gemm
from tilewright.targets.arguments import Values
from tilewright.targets.launch import WORKSPACE, Schedule
from tilewright.targets.target import Launcher, Target


class Routine:
    """Its launchers take a value for each of `slots`. Nothing is compiled until one is asked for."""

    def __init__(self, asked: Gemm, options: Options, target: Target, slots: Sequence[str] = SLOTS) -> None:
        self.options, self.target, self._slots = options, target, slots
        self.problem = None if 0 in asked.out.shape else asked.normalised(options.math)
        self._out, self._hazards = slots.index(asked.out.slot), _hazards(asked, slots)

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

    @cached_property
    def launcher(self) -> Launcher:
        """For a result that overlaps nothing."""
        return self.target.prepare(self.schedule, self._slots) if self.problem else lambda values, stream: None

    def launcher_for(self, values: Values) -> Launcher:
        """For a result that the caller provides, which may lie over the arrays that are read."""
        out = values[self._out]
        for slot, low, high, harmless in self._hazards:
            if low < values[slot] - out < high and values[slot] - out != harmless:
                return self._detour
        return self.launcher

    @cached_property
    def _detour(self) -> Launcher:
        """Compute into the workspace, and copy from there with a product of no depth."""
        assert self.problem is not None
        direct, chip, out = self.problem, self.target.chip, self.problem.out

        def into(offset: int) -> tuple[Matrix, Schedule]:
            problem = replace(direct, out=Matrix.padded(WORKSPACE, out.dtype, out.shape, out.dtype.size, offset))
            return problem.out, schedule_of(choose(problem, self.target, self.options), problem, chip)

        result, product = into(round_up(into(0)[1].workspace_bytes, 256))
        nothing = replace(result, dtype=i8 if out.dtype is i32 else out.dtype.plain)
        copying = Gemm.reading(nothing, nothing, out, Input(WORKSPACE), (result,))
        copy = schedule_of(rank(copying, chip, Options())[0], copying, chip)
        both = Schedule(product.launches + copy.launches, result.offset + result.span[1], product.counter_bytes)
        return self.target.prepare(both, self._slots)

    def assembly(self) -> str:
        kernels = dict.fromkeys(launch.kernel for launch in self.schedule.launches)
        return "\n".join(map(self.target.assembly, kernels))


def _hazards(problem: Gemm, slots: Sequence[str]) -> list[tuple[int, int, int, int | None]]:
    """For each array that is read: its slot, and the open range of distances from `out` at which they overlap.

    `c` may be `out` itself, since each element is read before it is written: that distance is harmless.
    Matrices behind a table of addresses are the caller's to keep apart.
    """
    out, hazards = problem.out, []
    for matrix in (problem.a, problem.b, problem.a.scale, problem.b.scale, *problem.inputs):
        if matrix and 0 not in matrix.shape and 0 not in out.shape and not (matrix.indirect or out.indirect):
            in_step = matrix.slot == IN_PLACE_SLOT and (matrix.strides, matrix.dtype) == (out.strides, out.dtype)
            low, high = out.span[0] - matrix.span[1], out.span[1] - matrix.span[0]
            hazards.append((slots.index(matrix.slot), low, high, 0 if in_step else None))
    return hazards
