"""Forward on a CPU. A vector holds a short run of dim for each of four features.

Vectors along dim alone would end in a sum across all their lanes for each pair. Vectors along the features alone would
need a full transpose, and waste half a vector on each line of the triangle. In between, both costs are small.
"""

from dataclasses import dataclass
from functools import partial

from tilewright.builder import Builder, Pointer, Value
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.runs import sweep
from tilewright.kernels.interaction.cpu.lines import Lookahead, copy, my_share, read, scratch
from tilewright.kernels.interaction.cpu.sums import RegisterSums
from tilewright.kernels.interaction.problem import InteractionForm, Sample
from tilewright.kernels.tensor import Index, Tensor


@dataclass(frozen=True)
class CpuForward:
    form: InteractionForm
    lanes: int
    tile: tuple[int, int]  # lines, and partners, whose sums are in registers
    span: int  # features in a panel

    @property
    def group(self) -> int:
        """The features in a vector."""
        return min(self.lanes, 4)

    @property
    def run(self) -> int:
        return self.lanes // self.group

    @property
    def steps(self) -> int:
        return ceil_div(self.form.dim, self.run)

    @property
    def places(self) -> int:
        return ceil_div(self.form.features, self.span)

    @property
    def pitch(self) -> int:
        """From one step of a panel to the next. An odd number of vectors spreads them over the cache's sets."""
        return (self.span // self.group | 1) * self.lanes

    @property
    def tiles(self) -> list[int]:
        """The vectors of partners in each tile, were the whole triangle one panel."""
        features, (lines, partners), found = self.form.features, self.tile, []
        for top in range(0, features, lines):
            first, end = self.form.pairs.partners(top)[0], self.form.pairs.partners(min(top + lines, features) - 1)[1]
            lefts = range(first // self.group * self.group, end, partners)
            found += [ceil_div(min(end - left, partners), self.group) for left in lefts]
        return found


def interaction(k: Builder, cut: CpuForward) -> None:
    """The unit of work is a panel of lines, which meets each panel of its partners in turn."""
    form, pairs, dtype, span = cut.form, cut.form.pairs, cut.form.accumulator, cut.span
    depth = round_up(cut.steps, cut.group) + 2  # whole vectors are packed, and tiles may overhang the last step
    lines = scratch(k, "lines", dtype, depth, cut.pitch).origin
    partners = lines if cut.places == 1 else scratch(k, "partners", dtype, depth, cut.pitch).origin
    square = scratch(k, "products", dtype, span + cut.tile[0], span + 2 * cut.tile[1])
    counts = {"dense": form.dim, "sparse": (form.features - 1) * form.dim, "out": form.dim + pairs.count + form.padding}
    for unit in my_share(k, cut.places):
        number, place = divmod(unit, cut.places)
        sample, top = Sample(form, number), place * span
        ahead = Lookahead(form, number, counts if cut.places == 1 else {}, len(cut.tiles) * cut.steps)
        out, height = sample["out"].starting_at(0, form.dim), k.minimum(form.features - top, span)
        _pack(cut, sample, top, lines)
        with k.when(top == 0):
            copy(sample["out"], sample["dense"], form.dim, cut.lanes)
            for extra in k.range(0, form.padding):
                out.at(0, pairs.count + extra).store(0)
        for left in k.range(top, form.features, span) if pairs.upper else k.range(0, top + 1, span):
            if cut.places > 1:
                _pack(cut, sample, left, partners)
            for row in k.range(0, height, cut.tile[0]):
                first, _ = _partners(cut, top + row, left)
                _, end = _partners(cut, top + k.minimum(row + cut.tile[0], height) - 1, left)
                for column in k.range(first // cut.group * cut.group, end, cut.tile[1]):
                    factors = lines + row * cut.run, partners + column * cut.run
                    _multiply(cut, *factors, square.starting_at(row, column), ahead, end - column)
            for row in k.range(0, height):
                first, end = _partners(cut, top + row, left)
                target = out.starting_at(0, pairs.start(top + row) + left + first)
                copy(target, square.starting_at(row, first), end - first, cut.lanes)


def _partners(cut: CpuForward, line: Value, left: Value) -> tuple[Value, Value]:
    """Those of a line's partners that lie in the panel at `left`, counted from there."""
    k, (first, end) = line.k, cut.form.pairs.partners(line)
    return k.maximum(first - left, 0), k.minimum(end - left, cut.span)


def _pack(cut: CpuForward, sample: Sample, top: Value, panel: Pointer) -> None:
    """Lay out features as [step][feature][run]. The last feature stands in for those past it."""
    k, form, dense, sparse = top.k, cut.form, sample["dense"], sample["sparse"]

    def pack_group(feature: Value, sources: list[Tensor]) -> None:
        def visit(first: Index, left: Value | None) -> None:
            runs = k.vector([read(source, first, cut.lanes, form.accumulator, left) for source in sources])
            for step in range(cut.group):
                picks = [each * cut.lanes + step * cut.run + at for each in range(cut.group) for at in range(cut.run)]
                (panel + (first // cut.run + step) * cut.pitch + feature * cut.run).store(runs.shuffle(picks))

        sweep(k, form.dim, cut.lanes, visit)

    def row(feature: Value) -> Tensor:
        return sparse.starting_at(k.minimum(feature, form.features - 1) - 1, 0) if form.features > 1 else dense

    with k.when(top == 0):
        pack_group(k.index(0), [dense, *(row(k.index(feature)) for feature in range(1, cut.group))])
    for feature in k.range(k.maximum(cut.group - top, 0), k.minimum(form.features - top, cut.span), cut.group):
        pack_group(feature, [row(top + feature + more) for more in range(cut.group)])


def _multiply(
    cut: CpuForward, lines: Pointer, partners: Pointer, products: Tensor, ahead: Lookahead, left: Value
) -> None:
    """One tile, of no more vectors than the partners that are `left` need."""
    k, dtype = left.k, cut.form.accumulator

    def repeated_run(step: Value, line: int) -> Value:
        return (lines + step + line * cut.run).load(cut.run).shuffle([*range(cut.run)] * cut.group)

    def group_of_runs(step: Value, vector: int) -> Value:
        return (partners + step + vector * cut.lanes).load(cut.lanes)

    def of_width(vectors: int) -> None:
        sums = RegisterSums(k, dtype, cut.lanes, cut.tile[0], vectors)
        for step in k.range(0, cut.steps * cut.pitch, cut.pitch):
            ahead.step()
            sums.add_outer_product(partial(repeated_run, step), partial(group_of_runs, step))
        for line, totals in enumerate(sums.totals()):
            for first in range(0, vectors, cut.run):
                products.at(line, first * cut.group).store(_fold(totals[first : first + cut.run], cut.run))

    def narrowest(widths: list[int]) -> None:
        if len(widths) == 1:
            of_width(widths[0])
        else:
            k.branch(left <= widths[0] * cut.group, partial(of_width, widths[0]), partial(narrowest, widths[1:]))

    narrowest(sorted(set(cut.tiles)) or [1] if cut.places == 1 else [cut.tile[1] // cut.group])


def _fold(vectors: list[Value], run: int) -> Value:
    """One vector with the sum of each `run` neighbours of up to `run` vectors."""
    while run > 1:
        evens, odds = (range(first, 2 * vectors[0].width, 2) for first in (0, 1))
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors, run = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs], run // 2
    return vectors[0]
