"""Backward on a GPU: the pairs' gradients are spread into the symmetric S, and each wave takes one block of S·X."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES, Place
from tilewright.builder.shared_matrix import SharedMatrix, best_pitch
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.atom import MmaAtom
from tilewright.kernels.interaction.gpu.wave_group import WaveGroup, WorkgroupLayout, steps
from tilewright.kernels.interaction.gpu.wave_tile import WaveTile
from tilewright.kernels.interaction.problem import InteractionForm

_GRADIENT_BYTES = 64  # that a work-item has in flight


@dataclass(frozen=True)
class GpuBackward:
    form: InteractionForm
    atom: MmaAtom
    block: Place  # of a wave
    blocks: Place  # down and across a panel of the result
    depth: int  # features in shared memory at one time

    @property
    def panel(self) -> Place:
        return self.block[0] * self.blocks[0], self.block[1] * self.blocks[1]

    @property
    def strips(self) -> int:
        return ceil_div(self.form.dim, self.panel[1])

    @property
    def places(self) -> int:
        return ceil_div(self.form.features, self.panel[0]) * self.strips

    @property
    def waves(self) -> int:
        return self.blocks[0] * self.blocks[1]

    @property
    def work(self) -> tuple[int, int]:
        """For one sample: the elements that waves load as fragments, and their multiply-adds."""
        (rows, columns), depth = self.block, self.places * self.waves * round_up(self.form.features, self.depth)
        return (rows + columns) * depth, rows * columns * depth

    @property
    def pitches(self) -> tuple[int, int, int]:
        """Of S, X and their product."""
        mma, dtype, columns = self.atom.instruction, self.form.dtype, self.panel[1]
        return (
            best_pitch(mma.a, dtype, self.depth),
            best_pitch(mma.b, dtype, columns),
            best_pitch(mma.c, dtype, columns),
        )

    @property
    def shared_bytes(self) -> int:
        """For one wave group."""
        (s, x, product), rows = self.pitches, self.panel[0]
        return max(rows * s + self.depth * x, rows * product) * self.form.dtype.size + 2 * VECTOR_BYTES


def interaction_backward(k: Builder, cut: GpuBackward, layout: WorkgroupLayout) -> None:
    form, (rows, columns) = cut.form, cut.panel
    waves, block = WaveGroup(k, form, layout), WaveTile(k, cut.atom, cut.block)
    band, strip = divmod(waves.place, cut.strips)
    down, across = divmod(waves.wave, cut.blocks[1])
    top, left, row, column = band * rows, strip * columns, down * cut.block[0], across * cut.block[1]
    # A wave group has a work-item for each of its columns. Their load is only waited for at the very end.
    passes_on = waves.writes & (top == 0) & (waves.thread < k.minimum(form.dim - left, columns))
    of_dense = waves.sample["grad"].at(0, k.minimum(left + waves.thread, form.dim - 1)).load()
    with k.shared_scope():
        s, x = waves.matrix("gradients", rows, cut.pitches[0]), waves.matrix("features", cut.depth, cut.pitches[1])
        for first in steps(k, 0, form.features, cut.depth):
            waves.fetch_features(x, first, left, (cut.depth, columns))
            if form.features <= rows == cut.depth:
                _spread(waves, form, (first, first), (rows, rows), s, s.transposed)
            else:
                _spread(waves, form, (top, first), (rows, cut.depth), s, None)
                _spread(waves, form, (first, top), (cut.depth, rows), None, s.transposed)
            waves.await_fetches()
            block.multiply_add(s.at(row, 0), x.transposed.at(column, 0), cut.depth)
            if form.pairs.diagonal:  # which counts twice, and might overflow if it were doubled in S
                block.add_diagonal(s.at(row, 0), x.at(0, column), top + row - first, cut.depth)
            k.barrier()
    product, grad_x = waves.matrix("product", rows, cut.pitches[2]), waves.sample["grad_x"].starting_at(top, left)
    block.store(product.at(row, column))
    k.barrier()
    waves.send(grad_x, product, cut.panel, (form.features - top, form.dim - left))
    waves.sample["grad_dense"].at(0, left + waves.thread).store(of_dense, where=passes_on)


def _spread(
    waves: WaveGroup,
    form: InteractionForm,
    corner: Sequence[Value],
    shape: Place,
    direct: SharedMatrix | None,
    mirror: SharedMatrix | None,
) -> None:
    """Read some lines of the packed triangle, lanes along them, into S as they lie and into its mirror image."""
    k, pairs, (top, left) = waves.k, form.pairs, corner
    grad = waves.sample["grad"].starting_at(0, form.dim)
    with k.when(pairs.reaches(top, left, shape)):
        for row, column, downs in waves.runs(shape, 1, _GRADIENT_BYTES // max(form.dtype.size, 4)):
            lines, partner = [top + row + down for down in downs], left + column
            loaded = [grad.at(0, pairs.start(line) + partner).load(where=pairs.holds(line, partner)) for line in lines]
            for down, line, value in zip(downs, lines, loaded, strict=True):
                (low, high), is_mine = (line, partner) if pairs.upper else (partner, line), row + down < shape[0]
                if direct:
                    direct.at(row, column).at(down, 0).origin.store(value, where=is_mine & (low <= high))
                if mirror:
                    mirror.at(row, column).at(down, 0).origin.store(value, where=is_mine & (low < high))
