"""The interaction on a CPU. An instance's tile is the columns of sums in registers, with as many rows as then fit."""

from dataclasses import dataclass

from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.family import BYTES_A_CYCLE, CLOCK
from tilewright.kernels.interaction.cpu.backward import CpuBackward, interaction_backward
from tilewright.kernels.interaction.cpu.forward import CpuForward, interaction
from tilewright.kernels.interaction.cpu.sums import RegisterSums
from tilewright.kernels.interaction.problem import Interaction, InteractionForm, InteractionInstance
from tilewright.targets.chips import Cpu
from tilewright.targets.host.pool import groups_for
from tilewright.targets.launch import KernelSpec, Launch

_BUSY_SUMS = 8  # independent ones, that two FMA units with a latency of four cycles need
_NEAR_BYTES, _STREAMED_CYCLES = 24 << 10, 3  # a larger strip comes from the second-level cache, at this for each vector


@dataclass(frozen=True)
class Vectors(InteractionInstance[Cpu]):
    def refusal(self, problem: Interaction, chip: Cpu) -> str | None:
        form = problem.form(aligned=False)
        lanes = chip.lanes(form.accumulator)
        vectors = self.tile // (lanes if problem.is_backward else min(lanes, 4))
        return None if vectors + 2 <= chip.registers else f"one row of its sums does not fit {chip.name}'s registers"

    def seconds(self, problem: Interaction, chip: Cpu) -> float:
        cut = self._cut(problem, chip)

        def step(vectors: int) -> float:
            length = cut.form.features if problem.is_backward else cut.steps
            streaming = _STREAMED_CYCLES * vectors * (vectors * length * chip.vector_bytes > _NEAR_BYTES)
            return max(max(cut.tile[0] * vectors, 1.25 * (cut.tile[0] + vectors), _BUSY_SUMS) / 2, streaming)

        if isinstance(cut, CpuBackward):
            cycles = cut.steps * step(cut.tile[1] // cut.lanes) + cut.form.features**2
        else:
            cycles = sum(cut.steps * step(vectors) + 2 * cut.tile[0] * vectors + 10 for vectors in cut.tiles)
        return (problem.batch * cycles + 0.5 * problem.bytes_moved / BYTES_A_CYCLE) / CLOCK

    def launch(self, problem: Interaction, chip: Cpu) -> Launch:
        cut, seconds = self._cut(problem, chip), self.seconds(problem, chip)
        units = problem.batch * cut.places
        share = ceil_div(units, groups_for(seconds))
        kernel = KernelSpec(interaction_backward if problem.is_backward else interaction, (cut,))
        return Launch(kernel, ceil_div(units, share), {**problem.arguments, "share": share}, seconds=seconds)

    def _cut(self, problem: Interaction, chip: Cpu) -> CpuForward | CpuBackward:
        return (self._backward if problem.is_backward else self._forward)(problem.form(aligned=False), chip)

    def _forward(self, form: InteractionForm, chip: Cpu) -> CpuForward:
        """Tiles of more than four lines waste products along the diagonal, which only a large triangle can afford."""
        lanes = chip.lanes(form.accumulator)
        lines = min(RegisterSums.most_rows(self.tile // min(lanes, 4), chip.registers), 4 if form.features <= 64 else 8)
        return CpuForward(form, lanes, (lines, self.tile), _span(form.features, form.dim, self.tile, form, chip))

    def _backward(self, form: InteractionForm, chip: Cpu) -> CpuBackward:
        lanes = chip.lanes(form.accumulator)
        columns = min(self.tile, round_up(max(form.dim, 1), lanes))
        most = min(RegisterSums.most_rows(columns // lanes, chip.registers), 14)
        rows = ceil_div(form.features, ceil_div(form.features, most))
        return CpuBackward(form, lanes, (rows, columns), _span(form.features, form.features, rows, form, chip))


def _span(size: int, length: int, multiple: int, form: InteractionForm, chip: Cpu) -> int:
    """An equal part of `size` lines of some `length`, that takes at most a quarter of the second-level cache."""
    most = min(chip.cache_bytes // 4 // (max(length, 1) * form.accumulator.size), 128)
    return round_up(ceil_div(size, ceil_div(size, max(most // multiple, 1) * multiple)), multiple)


INSTANCES = (Vectors(16), Vectors(32))
