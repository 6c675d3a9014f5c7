"""Forward on a GPU: each wave multiplies one block under the diagonal of X·Xᵀ.

Where a workgroup's waves cover the whole triangle, it reads its samples once and packs their pairs in shared memory.
A larger triangle is cut into square panels, with a workgroup for each.
"""

from dataclasses import dataclass
from functools import partial

from tilewright.arrays.dtypes import i32
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.shared_matrix import best_pitch
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.atom import MmaAtom
from tilewright.kernels.interaction.gpu.wave_group import WaveGroup, WorkgroupLayout, steps
from tilewright.kernels.interaction.gpu.wave_tile import WaveTile
from tilewright.kernels.interaction.problem import InteractionForm


@dataclass(frozen=True)
class GpuForward:
    form: InteractionForm
    atom: MmaAtom
    side: int  # of a wave's block
    blocks: int  # along the side of a panel
    depth: int  # of the features in shared memory at one time

    @property
    def span(self) -> int:
        return self.side * self.blocks

    @property
    def panels(self) -> int:
        """Along the side of the triangle."""
        return ceil_div(self.form.features, self.span)

    @property
    def places(self) -> int:
        return self.panels * (self.panels + 1) // 2

    @property
    def waves(self) -> int:
        return self.blocks * (self.blocks + 1) // 2 if self.panels == 1 else self.blocks**2

    @property
    def work(self) -> tuple[int, int]:
        """For one sample: the elements that waves load as fragments, and their multiply-adds."""
        blocks, depth = ceil_div(self.form.features, self.side), round_up(self.form.dim, self.depth)
        if self.panels > 1:
            return blocks * (blocks + 1) * self.side * depth, blocks * (blocks + 1) // 2 * self.side**2 * depth
        return blocks**2 * self.side * depth, self.span * (self.span + self.atom.instruction.m) // 2 * depth

    @property
    def pitch(self) -> int:
        return best_pitch(self.atom.instruction.a, self.form.dtype, self.depth)

    @property
    def square_pitch(self) -> int:
        return self.span + VECTOR_BYTES // self.form.dtype.size

    @property
    def shared_bytes(self) -> int:
        """For one wave group."""
        results = self.form.pairs.count if self.panels == 1 else self.span * self.square_pitch
        return max(min(self.panels, 2) * self.span * self.pitch, results) * self.form.dtype.size + 2 * VECTOR_BYTES


def interaction(k: Builder, cut: GpuForward, layout: WorkgroupLayout) -> None:
    form, is_whole = cut.form, cut.panels == 1
    waves, block = WaveGroup(k, form, layout), WaveTile(k, cut.atom, (cut.side, cut.side))
    top, left = (each * cut.span for each in _in_triangle(waves.place, cut.panels))
    mine = _in_triangle(waves.wave, cut.blocks) if is_whole else divmod(waves.wave, cut.blocks)
    row, column = (each * cut.side for each in mine)
    with k.shared_scope():
        a = waves.matrix("features", cut.span, cut.pitch)
        b = a if is_whole else waves.matrix("partners", cut.span, cut.pitch)
        for first in steps(k, 0, form.dim, cut.depth):
            waves.fetch_features(a, top, first, (cut.span, cut.depth))
            if not is_whole:
                waves.fetch_features(b, left, first, (cut.span, cut.depth))
            waves.await_fetches()
            with k.when(top == 0):
                waves.send(waves.sample["out"].starting_at(0, first), a, (1, cut.depth), (1, form.dim - first))
            among_themselves = partial(block.multiply_add, a.at(row, 0), None, cut.depth)
            with_others = partial(block.multiply_add, a.at(row, 0), b.at(column, 0), cut.depth)
            if not is_whole:
                with k.when((left + column <= top + row) & (top + row < form.features)):
                    with_others()
            elif cut.blocks > 1:
                k.branch(row == column, among_themselves, with_others)
            else:
                among_themselves()
            k.barrier()
    if is_whole:
        _write_triangle(waves, cut, block, row, column)
    else:
        _write_panel(waves, cut, block, (top, left), (row, column))
    with k.when(waves.writes & (top == 0)):
        for place in k.range(waves.thread, form.padding, waves.threads):
            waves.sample["out"].at(0, form.dim + form.pairs.count + place).store(0)


def _in_triangle(number: Value, side: int) -> tuple[Value, Value]:
    """The row and column of a cell, counting along the rows of a lower triangle."""
    k = number.k
    row = sum(((number >= line * (line + 1) // 2).to(i32) for line in range(1, side)), k.index(0))
    return row, number - (row * (row + 1) >> 1) if side > 1 else row


def _write_triangle(waves: WaveGroup, cut: GpuForward, block: WaveTile, row: Value, column: Value) -> None:
    """A sample's pairs start at any address. Staged with the same skew, all but their ends move 16 bytes at a time."""
    k, pairs, dtype = waves.k, cut.form.pairs, cut.form.dtype
    out = waves.sample["out"].starting_at(0, cut.form.dim)
    piece = VECTOR_BYTES // dtype.size if out.access.column_stride == 1 else 1
    skew = out.origin.address().to(i32) // dtype.size & piece - 1
    staged = waves.shared("pairs", dtype, pairs.count + piece) + skew
    for down, across, value in block.elements(dtype, lower=cut.blocks == 1):
        line, partner = (column + across, row + down) if pairs.upper else (row + down, column + across)
        (staged + pairs.start(line) + partner).store(value, where=pairs.holds(line, partner))
    k.barrier()
    head = k.minimum((piece - skew) & piece - 1, pairs.count)
    tail = head + (pairs.count - head) // piece * piece
    with k.when(waves.writes):
        size = piece * dtype.size
        for first in k.range(head + waves.thread * piece, tail, waves.threads * piece):
            out.at(0, first).store((staged + first).load(piece, align=size), align=size)
        odd = k.select(waves.thread < head, waves.thread, tail + waves.thread - head)
        with k.when(odd < pairs.count):
            out.at(0, odd).store((staged + odd).load())


def _write_panel(
    waves: WaveGroup, cut: GpuForward, block: WaveTile, corner: tuple[Value, Value], mine: tuple[Value, Value]
) -> None:
    """Through a square in shared memory, so that neighbouring lanes write neighbouring pairs."""
    k, pairs, out = waves.k, cut.form.pairs, waves.sample["out"].starting_at(0, cut.form.dim)
    square = waves.matrix("pairs", cut.span, cut.square_pitch)
    block.store((square.transposed if pairs.upper else square).at(*mine))
    k.barrier()
    top, left = corner[::-1] if pairs.upper else corner
    for first, column, downs in waves.runs((cut.span, cut.span), 1, at_once=4):
        for row in (first + down for down in downs):
            with k.when(waves.writes & (row < cut.span) & pairs.holds(top + row, left + column)):
                out.at(0, pairs.start(top + row) + left + column).store(square.at(row, column).origin.load())
