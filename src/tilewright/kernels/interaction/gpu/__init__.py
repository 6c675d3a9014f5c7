"""The interaction on any GPU's fragments: how an instance cuts it up, and how many samples a workgroup takes.

It is bound by memory. A workgroup asks for all of its samples at once, and then multiplies and writes them while the
SM's other workgroups wait for theirs. So workgroups are small, and many are resident.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tilewright.arrays.dtypes import bf16, f32, f64
from tilewright.builder.fragments import fma_instruction
from tilewright.integers import ceil_div, next_power_of_two, round_up
from tilewright.kernels.gpu.atom import MmaAtom
from tilewright.kernels.gpu.scheduler import MAX_SIZE
from tilewright.kernels.interaction.gpu.backward import GpuBackward, interaction_backward
from tilewright.kernels.interaction.gpu.forward import GpuForward, interaction
from tilewright.kernels.interaction.gpu.wave_group import WorkgroupLayout
from tilewright.kernels.interaction.problem import Interaction, InteractionForm, InteractionInstance
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import KernelSpec, Launch

_MOST_BLOCKS = 4  # along the side of a panel
_LONGEST_SIDE = 48  # of a block
_SAMPLE_BYTES = 56 << 10  # of shared memory, at most: it fits every chip, and leaves room for others on NVIDIA's
_WAVE_BYTES = 18 << 10  # and for each wave, so that enough of them are resident to fill the arithmetic units
_GROUP_WAVES, _GROUP_BYTES = 4, 20 << 10  # small samples share a workgroup, up to these waves and shared memory
_SHARED_RATE = 128  # bytes a cycle
_SPLIT_CYCLES = 8 / 128  # of an SM, for each element: eight instructions, of 128 lanes a cycle

_Cut = TypeVar("_Cut", GpuForward, GpuBackward)


@dataclass(frozen=True)
class Fragments(InteractionInstance[Gpu]):
    def _atom(self, form: InteractionForm, chip: Gpu, is_backward: bool) -> MmaAtom:
        wide = chip.instruction_for(f64)
        if form.dtype is f32 and is_backward and wide and chip.hopper:
            return MmaAtom(wide, f64)  # each fragment meets few others, so splitting it would cost more than it saves
        if form.dtype is f32 and chip.splits_f32 and (on_pieces := chip.instruction_for(bf16)):
            return MmaAtom(on_pieces, f32, on_pieces.k, splits=True)
        plain = fma_instruction(form.accumulator, chip.wave_size, 4, chip.fma_rate)
        operand = form.accumulator if chip.flushes_subnormals else form.dtype
        return MmaAtom(chip.instruction_for(operand) or plain, operand)

    def refusal(self, problem: Interaction, chip: Gpu) -> str | None:
        if problem.batch * self._cut(problem, chip).places > MAX_SIZE:
            return f"on a GPU, the batch times the panels of a sample is at most {MAX_SIZE}"
        return None

    def seconds(self, problem: Interaction, chip: Gpu) -> float:
        cut = self._cut(problem, chip)
        loaded, products = cut.work
        each = cut.form.dtype.size / _SHARED_RATE + _SPLIT_CYCLES * cut.atom.splits
        cycles = problem.batch * (loaded * each + products * cut.atom.cycles)
        shorter, longer = sorted((cycles / (chip.sms * chip.clock), problem.bytes_moved / chip.bandwidth))
        return longer + 0.1 * shorter + 2e-6

    def launch(self, problem: Interaction, chip: Gpu) -> Launch:
        cut = self._cut(problem, chip)
        samples = max(min(_GROUP_WAVES // cut.waves, _GROUP_BYTES // cut.shared_bytes), 1)
        threads = samples * cut.waves * chip.wave_size
        registers = 64 if cut.form.dtype.is_narrow else 128  # of a work-item
        resident = min(chip.shared_bytes // (samples * cut.shared_bytes), chip.registers // (threads * registers))
        layout = WorkgroupLayout(cut.waves, samples, cut.places, min(max(resident, 1), 16))
        kernel = KernelSpec(interaction_backward if problem.is_backward else interaction, (cut, layout), threads)
        return Launch(kernel, ceil_div(problem.batch, samples) * cut.places, problem.arguments)

    def _cut(self, problem: Interaction, chip: Gpu) -> GpuForward | GpuBackward:
        form = problem.form(aligned=True)
        cut = self._backward if problem.is_backward else self._forward
        return cut(form, self._atom(form, chip, problem.is_backward))

    def _side(self, form: InteractionForm, multiple: int, *, stretches: bool) -> int:
        """Of a wave's block. Where registers allow, the larger tile stretches if it then holds all the features."""
        whole = round_up(form.features, multiple)
        return whole if whole <= (_LONGEST_SIDE if stretches and self.tile > 16 else self.tile) else self.tile

    def _forward(self, form: InteractionForm, atom: MmaAtom) -> GpuForward:
        mma = atom.instruction
        side = self._side(form, max(mma.m, mma.n), stretches=form.dtype is not f64)
        blocks = ceil_div(form.features, side)
        if blocks > _MOST_BLOCKS or form.pairs.count * form.dtype.size > _SAMPLE_BYTES:
            # Several panels stay resident, with registers for their sums and for the next part's addresses.
            blocks = _MOST_BLOCKS if side <= 16 else 3 if form.dtype.is_narrow else 2
        return _deepest(lambda depth: GpuForward(form, atom, side, blocks, depth), max(form.dim, 1), max(mma.k, 8))

    def _backward(self, form: InteractionForm, atom: MmaAtom) -> GpuBackward:
        mma, dim, waves = atom.instruction, max(form.dim, 1), 4 if form.dtype.size == 8 else 8
        rows = self._side(form, mma.m, stretches=form.dtype.is_narrow)
        block = rows, min(self.tile if rows <= self.tile else self.tile // 2, round_up(dim, mma.n))
        down = min(ceil_div(form.features, block[0]), _MOST_BLOCKS)
        across = ceil_div(dim, block[1])
        blocks = down, ceil_div(across, ceil_div(across, waves // down))  # in strips of one width
        features = max(form.features, down * block[0])  # a square S is spread in one pass
        return _deepest(lambda depth: GpuBackward(form, atom, block, blocks, depth), features, mma.k)


def _deepest(cut: Callable[[int], _Cut], size: int, multiple: int) -> _Cut:
    """The cut that takes all of `size` at once, if that fits shared memory.

    Else it takes a power of two at a time, so that parts start on cache lines and divide evenly among the lanes.
    """
    depth = round_up(size, multiple)
    while (found := cut(depth)).shared_bytes > min(found.waves * _WAVE_BYTES, _SAMPLE_BYTES) and depth > multiple:
        depth = next_power_of_two(depth) // 2
    return found


INSTANCES = (Fragments(16), Fragments(32))
