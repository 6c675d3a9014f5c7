"""Backward on a CPU: a band of the symmetric S is spread out, and multiplies X one strip of columns at a time."""

from dataclasses import dataclass
from functools import partial

from tilewright.arrays.dtypes import i32
from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.runs import sweep
from tilewright.kernels.interaction.cpu.lines import Lookahead, copy, my_share, read, scratch, write
from tilewright.kernels.interaction.cpu.sums import RegisterSums
from tilewright.kernels.interaction.problem import InteractionForm, Sample
from tilewright.kernels.tensor import Index, Tensor


@dataclass(frozen=True)
class CpuBackward:
    form: InteractionForm
    lanes: int
    tile: tuple[int, int]  # rows and columns of sums in registers
    span: int  # rows of S in a band: whole tiles

    @property
    def places(self) -> int:
        return ceil_div(self.form.features, self.span)

    @property
    def steps(self) -> int:
        """Of the innermost loop, over one sample."""
        form = self.form
        return ceil_div(form.features, self.tile[0]) * ceil_div(form.dim, self.tile[1]) * form.features


def interaction_backward(k: Builder, cut: CpuBackward) -> None:
    form, dtype, (rows, columns) = cut.form, cut.form.accumulator, cut.tile
    pitch = (ceil_div(form.features, cut.lanes) | 1) * cut.lanes  # an odd number of vectors, for the cache's sets
    s = scratch(k, "gradients", dtype, round_up(cut.span, cut.lanes), pitch)
    strip = scratch(k, "features", dtype, form.features, columns)
    size = form.features * form.dim
    counts = {"dense": form.dim, "sparse": size - form.dim, "grad": form.dim + form.pairs.count, "grad_x": size}

    def gradient(row: Value, feature: Value, more: int) -> Value:
        return s.at(row + more, feature).load()

    def run_of(feature: Value, vector: int) -> Value:
        return strip.at(feature, vector * cut.lanes).load(cut.lanes)

    def multiply_strip(sample: Sample, top: Value, ahead: Lookahead, left: Index, short: Value | None) -> None:
        width = columns if short is None else form.dim % columns
        runs = [(at, None if at + cut.lanes <= width else k.index(width - at)) for at in range(0, width, cut.lanes)]

        def pack(feature: Index, source: Tensor) -> None:
            for at, rest in runs:
                strip.at(feature, at).store(read(source, left + at, cut.lanes, dtype, rest))

        pack(0, sample["dense"])
        for feature in k.range(1, form.features):
            pack(feature, sample["sparse"].starting_at(feature - 1, 0))
        height = k.minimum(form.features - top, cut.span)
        for row in k.range(0, height, rows):
            sums = RegisterSums(k, dtype, cut.lanes, rows, len(runs))
            for feature in k.range(0, form.features):
                ahead.step()
                sums.add_outer_product(partial(gradient, row, feature), partial(run_of, feature))
            for more, totals in enumerate(sums.totals()):
                with k.when(row + more < height):
                    for vector, ((at, rest), total) in enumerate(zip(runs, totals, strict=True)):
                        if form.pairs.diagonal:  # which counts twice, and might overflow if it were doubled in S
                            own = top + row + more
                            total = k.fma(gradient(row, own, more), run_of(own, vector), total)
                        write(sample["grad_x"].starting_at(top + row + more, left), at, total, rest)

    for unit in my_share(k, cut.places):
        number, place = divmod(unit, cut.places)
        sample, top = Sample(form, number), place * cut.span
        ahead = Lookahead(form, number, counts if cut.places == 1 else {}, cut.steps)
        with k.when(top == 0):
            copy(sample["grad_dense"], sample["grad"], form.dim, cut.lanes)
        _spread(cut, sample["grad"].starting_at(0, form.dim), top, s)
        sweep(k, form.dim, columns, partial(multiply_strip, sample, top, ahead))


def _spread(cut: CpuBackward, grad: Tensor, top: Value, s: Tensor) -> None:
    """S is the triangle and its mirror image. A block of it is a vector square."""
    k, pairs, dtype, lanes = top.k, cut.form.pairs, cut.form.accumulator, cut.lanes
    places = k.constant(range(lanes), i32)

    def line_from(line: Value, left: Value) -> Value:
        first, end = pairs.partners(line)
        run = read(grad, pairs.start(line) + left, lanes, dtype, k.select(line < pairs.features, end - left, 0))
        return k.select(places >= (first - left).to(i32), run, 0) if pairs.upper else run

    for row in k.range(0, k.minimum(pairs.features - top, cut.span), lanes):
        for column in k.range(0, pairs.features, lanes):
            block = [k.variable(k.constant(0, dtype, lanes)) for _ in range(lanes)]
            with k.when(pairs.reaches(column, top + row, (lanes, lanes))):
                mirrored = _transposed([line_from(column + more, top + row) for more in range(lanes)])
                for held, run in zip(block, mirrored, strict=True):
                    held.value = run
            with k.when(pairs.reaches(top + row, column, (lanes, lanes))):
                for more, held in enumerate(block):
                    run, is_own = line_from(top + row + more, column), places == (top + row + more - column).to(i32)
                    held.value = k.select(is_own, run, held.value + run) if pairs.diagonal else held.value + run
            for more, held in enumerate(block):
                s.at(row + more, column).store(held.value)


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal quarters of squares of one size."""
    size, rows = len(rows), list(rows)
    for half in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + at - half if at & half else at for at in range(size)]
        for top in (row for row in range(size) if not row & half):
            a, b = rows[top], rows[top + half]
            rows[top], rows[top + half] = a.shuffle(low, b), a.shuffle([at + half for at in low], b)
    return rows
