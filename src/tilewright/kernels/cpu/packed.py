"""The packed family: both factors are copied into cache-sized blocks, which a microkernel sweeps."""

from functools import partial

from tilewright.builder import Builder, Pointer, Value
from tilewright.formats.format import CHUNK
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.decoding import decoder_for
from tilewright.kernels.cpu.epilogue import BufferedEpilogue
from tilewright.kernels.cpu.family import CLOCK, Blocked, schedule_tiles
from tilewright.kernels.cpu.loaders import BlockLoaderB, PanelLoaderA, loader_for_a
from tilewright.kernels.cpu.microkernel import RegisterTile
from tilewright.kernels.cpu.runs import CACHE_LINE, prefetch_run, short_run_cycles, unrolled
from tilewright.kernels.cpu.scheduler import Blocking, MacroTile
from tilewright.kernels.cpu.underflow import would_flush
from tilewright.kernels.tensor import Index, Tensor
from tilewright.problem import Form, Gemm, M
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import KernelSpec, Schedule

KC_BYTES = 2048  # a micro-panel of a then fills under half of the first-level cache
_MAX_NC = 4096
# Up to so much of k, the result is most of the traffic. Blocks are then wider, so that its rows come in long runs, and
# are stored a few vectors at a time. The panels stay near the core, and fetching them ahead would only cost time.
SHALLOW_BYTES, _STORED_VECTORS = 512, 8
_COLD_ROWS = 256  # with more in a group, reading its b from memory takes too little of the time to be worth hiding
_FETCHING_PANELS = 8  # of a: as they pass over a block of b, they share out fetching the next
_L2_VECTOR_CYCLES = 2.4  # between vectors that stream from the second-level cache


class Packed(Blocked):
    decoding_site = "as its panels are packed"

    @property
    def name(self) -> str:
        return f"packed_{self.mr}x{self.vectors}v"

    def refusal(self, problem: Gemm, chip: Cpu) -> str | None:
        return Arithmetic.fastest(problem.form, chip).register_refusal(self.mr, self.vectors)

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        return True

    def seconds(self, problem: Gemm, chip: Cpu, splits: int) -> float:
        arithmetic = Arithmetic.fastest(problem.form, chip)
        lanes, steps = arithmetic.lanes, ceil_div(problem.k, arithmetic.depth)
        down, across = ceil_div(problem.m, self.mr), ceil_div(problem.n, self.vectors * lanes)
        step = max(arithmetic.step_cycles(self.mr, self.vectors), self.vectors * _L2_VECTOR_CYCLES)
        multiplying = down * across * (step * steps + 3 * self.mr * self.vectors + 20)
        rows, columns = down * self.mr, across * self.vectors * lanes
        max_mc = loader_for_a(problem.form.a, arithmetic, _is_deep(problem, arithmetic)).max_mc
        copied = steps * (rows * ceil_div(problem.n, 1024) + columns * ceil_div(problem.m, max_mc))
        edge = short_run_cycles(problem.b.dtype, self.vectors * lanes, chip) * problem.k * (columns > problem.n)
        packing = copied * problem.form.accumulator.size / 5.5 + edge * problem.b.row_major
        if decoder := decoder_for(problem.form.b, arithmetic.sums, chip):
            vectors = problem.k * across * self.vectors * ceil_div(problem.m, max_mc)
            rounding, unread = 4 * bool(arithmetic.dot), chip.vector_bytes / arithmetic.depth / 10  # against a copy
            packing += vectors * (decoder.cycles + rounding - unread)
        if problem.triangle:
            multiplying *= min(0.5 + (self.mr + self.vectors * lanes) / (2 * problem.n), 1)
        return problem.batch * (multiplying + packing + 300) / CLOCK

    def block_columns(self, arithmetic: Arithmetic, is_deep: bool, fetches_b: bool) -> int:
        """Those of b that are packed at once: half of the second-level cache, or a third beside the next ones."""
        nr = self.vectors * arithmetic.lanes
        return round_up(arithmetic.chip.cache_bytes // (3 if fetches_b else 2) // _kc_bytes(is_deep) - nr // 2, nr)

    def schedule(self, problem: Gemm, chip: Cpu, splits: int) -> Schedule:
        arithmetic = Arithmetic.fastest(problem.form, chip)
        lanes, is_deep = arithmetic.lanes, _is_deep(problem, arithmetic)
        loader = loader_for_a(problem.form.a, arithmetic, is_deep)
        # Where b's blocks share no packing of a, a tall tile needs only one, and more tiles even out the threads.
        blocks = max(loader.max_mc // problem.evened.m, 1) if loader is PanelLoaderA else _MAX_NC
        fetches_b = is_deep and _has_cold_b(problem)
        max_nc = min(blocks * self.block_columns(arithmetic, is_deep, fetches_b), _MAX_NC)
        edge_cost = loader.copy_cost * lanes, 1.5 * lanes
        blocking = Blocking(self.mr, self.vectors * lanes, loader.max_mc, max_nc, edge_cost)
        kernel = KernelSpec(packed_gemm, (problem.form.unaligned, self, chip, is_deep, fetches_b))
        return schedule_tiles(kernel, problem, blocking, splits, self.seconds(problem.evened, chip, splits))


def _is_deep(problem: Gemm, arithmetic: Arithmetic) -> bool:
    return problem.k * arithmetic.left.value.size > SHALLOW_BYTES


def _kc_bytes(is_deep: bool) -> int:
    return KC_BYTES if is_deep else SHALLOW_BYTES


def _has_cold_b(problem: Gemm) -> bool:
    """Each group's b comes from memory, for few rows. Fetching it ahead gains only where its lines run along K."""
    has_few_rows = problem.groups is not None and problem.groups.axis == M and problem.evened.m <= _COLD_ROWS
    return has_few_rows and problem.form.b.row_stride == 1 and not problem.form.b.is_encoded


def packed_gemm(k: Builder, form: Form, instance: Packed, chip: Cpu, is_deep: bool, fetches_b: bool) -> None:
    """A micro-panel of a stays in the first-level cache while a block of b streams past it from the second."""
    for tile in MacroTile.each(k, form):
        _multiply(tile, instance, chip, is_deep, fetches_b)


def _multiply(tile: MacroTile, instance: Packed, chip: Cpu, is_deep: bool, fetches_b: bool) -> None:
    k, form = tile.row.k, tile.operands.form
    arithmetic = Arithmetic.fastest(form, chip)
    mr, nr, kc = instance.mr, instance.vectors * arithmetic.lanes, _kc_bytes(is_deep) // arithmetic.left.value.size
    block_columns = instance.block_columns(arithmetic, is_deep, fetches_b)
    run = block_columns if is_deep else round_up(_STORED_VECTORS * arithmetic.lanes, nr)
    epilogue = BufferedEpilogue(tile, arithmetic.lanes)
    a = loader_for_a(form.a, arithmetic, is_deep)(k, tile.operands.a, arithmetic, mr, kc)
    b = BlockLoaderB(k, form.b, arithmetic, nr, block_columns, kc, is_deep)
    # A decoder needs whole chunks. Batch invariance needs the same blocks of K wherever the codes lie.
    grain = CHUNK if form.a.is_encoded or form.b.is_encoded else 16

    def fetch_next_panel(row: Value, column: Value, step: Value) -> None:
        """The register tiles along a block of b share out its rows."""
        share, last = ceil_div(mr, block_columns // nr), k.minimum(row + 2 * mr, tile.rows) - 1
        for more in range(share) if is_deep else ():
            a.prefetch(k.minimum(row + mr + column // nr * share + more, last), step)

    def rank_kc_update(a_source: Tensor, b_source: Tensor, buffer: Pointer, start: Value, depth: Value) -> None:
        stores = (start + depth >= tile.depth) & epilogue.needs_one_pass
        is_only_block, steps = stores & (start == 0), k.ceil_div(depth, arithmetic.depth)

        def rank_1_update(sums: RegisterTile, panel: Pointer, column: Value, step: Value) -> None:
            sums.multiply_add(a.packer.column(panel, step), b.row(column, step))

        def fetch_ahead(row: Value, first: Value, column: Value, unroll: int, step: Value) -> None:
            fetch_next_panel(row, column, step)
            if not fetches_b:
                return
            wraps = (first + block_columns >= tile.columns) & (start + depth < tile.depth)
            later = b_source.starting_at(start + k.select(wraps, depth, 0), k.select(wraps, 0, first + block_columns))
            # So many calls fall within one cache line's worth of K, and take turns at this panel's share of columns.
            calls = max(CACHE_LINE // (form.b.dtype.size * arithmetic.depth * unroll), 1)
            each = ceil_div(share := ceil_div(nr, _FETCHING_PANELS), calls)
            own = column + k.minimum(row // mr, _FETCHING_PANELS - 1) * share + step // unroll % calls * each
            for more in range(each):
                later.at(step * arithmetic.depth, own + more).prefetch(level=2)

        def across(panel: Pointer, row: Value, first: Value, part: Index, columns: Value, way: Arithmetic) -> None:
            """Over so many columns of the block that starts at `first`, from `part` on."""
            left, right = tile.wanted_columns(row, mr, first + part, columns)
            for offset in k.range(left // nr * nr, right, nr):
                column, target = part + offset, strip(row, first + part) + offset
                for down in range(mr):
                    prefetch_run(target + down * epilogue.pitch, nr if is_deep else 0)
                    with k.when(stores):
                        prefetch_run(epilogue.out.at(row + down, first + column), nr, level=1 if is_deep else 2)
                sums = RegisterTile(k, way, mr, instance.vectors, b.initial_sums(column))
                update = partial(rank_1_update, sums, panel, column)
                unrolled(steps, way.unroll, update, partial(fetch_ahead, row, first, column, way.unroll))
                sums.add_into(target, epilogue.pitch, is_first=start == 0)

        def strip(row: Value, column: Value) -> Pointer:
            """Sums that need no second block of K all pass through the same few cache lines."""
            return buffer + k.select(is_only_block, 0, row * epilogue.pitch + column)

        def multiply_and_store(panel: Pointer, row: Value, first: Value, part: Index, columns: Value) -> None:
            sweep = partial(across, panel, row, first, part, columns)
            if arithmetic.may_flush:
                is_tiny = would_flush(a.packer.least.biased(), b.packer.least.biased())
                k.branch(is_tiny, partial(sweep, arithmetic.emulated), partial(sweep, arithmetic))
            else:
                sweep(arithmetic)
            with k.when(stores):
                epilogue.store(strip(row, first + part), row, first + part, k.minimum(mr, tile.rows - row), columns)

        a.load(a_source.starting_at(0, start), tile.rows, depth)
        for first in k.range(0, tile.columns, block_columns):
            columns = k.minimum(block_columns, tile.columns - first)
            b.load(b_source.starting_at(start, first), columns, depth)
            top, bottom = tile.wanted_rows(first, columns)
            for row in k.range(top // mr * mr, bottom, mr):
                panel = a.panel(row)
                for part in (0,) if is_deep else k.range(0, columns, run):
                    multiply_and_store(panel, row, first, part, k.minimum(run, columns - part))

    for a_source, b_source, buffer in epilogue.passes():
        for start, depth in tile.k_blocks(kc, grain):
            rank_kc_update(a_source, b_source, buffer, start, depth)
    epilogue.finish(stored_early=True)


_REGISTER_TILES = (6, 4), (8, 3), (12, 2), (6, 2), (4, 3), (8, 1), (3, 4), (3, 2)
INSTANCES = tuple(Packed(mr, vectors) for mr, vectors in _REGISTER_TILES)
