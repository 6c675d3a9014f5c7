"""The tile scheduler that gives each workgroup one slice of K of one tile."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil, prod

from tilewright.builder import Builder, Value
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div
from tilewright.kernels.gpu.raster import Divisor, Raster, best_raster, by_chiplet, locate_tile
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.groups import GroupCursor, most_tiles
from tilewright.kernels.operands import Operands, gemm_arguments
from tilewright.kernels.splitting import share_of, with_partials
from tilewright.kernels.triangle import TriangleCursor, count_tiles
from tilewright.problem import Form, Gemm, M, N
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Argument, KernelSpec, Launch, Schedule

MAX_SIZE = 2**31 - 2**16  # sizes and workgroup numbers are i32, with room to round them up to a tile
MOST_COOPERATING, _FIX_UP_COUNTERS = 56, 4  # a cooperative fix-up has two 64-bit words, and in one a bit for each
SPIN_LIMIT = 64  # the looks that a workgroup takes for the others, each a trip to L2
_BAND_ROWS = 2048  # of `out`
_CHIPLET_BAND_ROWS = 1024  # a chiplet has a few dozen tiles at a time, which should make a square


def _down_and_across(problem: Gemm, tile_m: int, tile_n: int) -> tuple[int, int]:
    return ceil_div(problem.m, tile_m), ceil_div(problem.columns, tile_n)


def _tiles(problem: Gemm, tile_m: int, tile_n: int) -> int:
    if problem.groups:
        return most_tiles(problem, (tile_m, tile_n // problem.form.products))
    if problem.triangle:
        return problem.batch * count_tiles(problem.n, (tile_m, tile_n), problem.triangle.is_upper)
    if problem.uneven is not None:
        down, across = problem.tiles_along(M, tile_m), problem.tiles_along(N, tile_n // problem.form.products)
        return ceil(problem.batch * down * across)
    return problem.batch * prod(_down_and_across(problem, tile_m, tile_n))


def size_refusal(problem: Gemm, tile_m: int, tile_n: int) -> str | None:
    if max(problem.m, problem.n, problem.k, problem.batch, _tiles(problem, tile_m, tile_n)) > MAX_SIZE:
        return f"on a GPU, M, N, K, the batch and the number of tiles are each at most {MAX_SIZE}"
    return None


def tile_locator(
    operands: Operands, shape: tuple[Value | int, Value | int]
) -> Callable[[Value], tuple[Value, Value, Value]]:
    """From rising numbers of tiles to their products, and their rows and columns among the tiles of those."""
    triangle = operands.form.triangle
    return TriangleCursor(operands.n, shape, triangle.is_upper).locate if triangle else locate_tile


class SplitKScheduler:
    """In a kernel: this workgroup's tile and slice, and its place among the slices of that tile."""

    def __init__(self, k: Builder, form: Form, shape: Place, chiplets: int = 1) -> None:
        tiles, self.global_splits = Divisor.argument(k, "tiles"), k.argument("global_splits")
        if k.machine.max_cluster > 1:
            together = Divisor.argument(k, "cluster_splits")
            self.cluster_splits, (group, self.rank) = together.value, together.divide(k.group)
        else:
            self.cluster_splits, self.rank = k.index(1), k.index(0)
            group = by_chiplet(k.group, tiles.value * self.global_splits, chiplets) if chiplets > 1 else k.group
        self.part, self.number = tiles.divide(group)
        self._shape, self._is_dense = shape, not (form.groups or form.triangle)
        if self._is_dense:  # at once, ahead of the barriers and waits that the operands may need
            self._place(*locate_tile(self.number))

    def _place(self, product: Value, row: Value, column: Value) -> None:
        self._product, self.corner = product, (row * self._shape[0], column * self._shape[1])

    def tile(self, operands: Operands, depth: int) -> Tile:
        """In steps of that depth."""
        k, is_grouped = operands.k.k, operands.form.groups is not None
        if is_grouped:
            (cursor := GroupCursor(operands, self._shape, k.machine.wave_size)).seek(self.number)
            operands, row, column = cursor.tile(self.number)
            self._place(operands.batch[0], row, column)
        elif not self._is_dense:
            self._place(*tile_locator(operands, self._shape)(self.number))
        own = operands if is_grouped else operands.product(self._product)
        steps = k.ceil_div(own.k, depth)
        if own.form.is_listed:  # whose products all have as many tiles as the largest
            steps = k.select((self.corner[0] < own.m) & (self.corner[1] < own.n), steps, 0)
        each_and_extra = Divisor.argument(k, "splits").divide(steps)
        first, steps = share_of(each_and_extra, self.part * self.cluster_splits + self.rank)
        return Tile(own, self.corner, self._shape, first, steps, self.corner)


@dataclass(frozen=True, slots=True)
class Grid:
    """On the host: one workgroup for each slice of each tile.

    So many `cluster_splits` lie in one cluster, and add up their sums through its shared memory. The `global_splits`
    that are left meet in global memory for the fix-up: the last to arrive adds up all their sums, unless the fix-up
    `is_cooperative`, and each waits for the others and adds up a share.
    """

    problem: Gemm
    chip: Gpu
    tile: tuple[int, int, int]
    tiles: int
    cluster_splits: int
    global_splits: int
    is_cooperative: bool = False

    @classmethod
    def of(cls, problem: Gemm, chip: Gpu, tile: tuple[int, int, int], splits: int = 1) -> "Grid":
        """With as many slices in a cluster as divide them."""
        tiles = _tiles(problem, *tile[:2])
        splits = max(min(splits, ceil_div(problem.k, tile[2])), 1)
        together = next(size for size in range(min(chip.max_cluster, splits), 0, -1) if splits % size == 0)
        return cls(problem, chip, tile, tiles, together, splits // together)

    def regroupings(self) -> list["Grid"]:
        """The same slices in clusters of every size, which each sum in another order; and cooperating, if all fit."""
        sizes = (size for size in range(1, self.cluster_splits) if self.splits % size == 0)
        can_cooperate = 2 < self.splits <= MOST_COOPERATING and self.groups <= self.chip.sms
        regrouped = partial(Grid, self.problem, self.chip, self.tile, self.tiles)
        cooperative = [regrouped(1, self.splits, is_cooperative=True)] * can_cooperate
        return [self, *(regrouped(size, self.splits // size) for size in sizes), *cooperative]

    @property
    def splits(self) -> int:
        return self.cluster_splits * self.global_splits

    @property
    def steps(self) -> int:
        """In the longest slice."""
        return ceil_div(self.problem.k, self.tile[2] * self.splits)

    @property
    def groups(self) -> int:
        return self.tiles * self.splits

    @property
    def raster(self) -> Raster:
        """Where tiles share both rows of a and columns of b, a block of them shares a cluster, if all fit."""
        chip, tile, (down, across) = self.chip, self.tile[:2], _down_and_across(self.problem, *self.tile[:2])
        if min(down, across) > 1 and self.problem.is_dense:
            for count in range(min(chip.max_cluster // self.cluster_splits, self.tiles), 1, -1):
                if self.tiles * self.global_splits % count == 0 and chip.fits_at_once(
                    self.groups, count * self.cluster_splits
                ):
                    return best_raster(tile, down, across, count, (1, 2, 3, down))
        band = (_CHIPLET_BAND_ROWS if chip.chiplets > 1 else _BAND_ROWS) // tile[0]
        return Raster(tile, down, across, 1, max(min(band, down), 1))

    @property
    def cluster(self) -> int:
        return self.raster.together * self.cluster_splits

    def split_choices(self, resident: int) -> list[int]:
        """Slices pay only while there are SMs to fill: a few, or as many clusters as just fill some of them."""
        chip, counts = self.chip, set(range(2, 9))
        for size in (2, 6, 8) if chip.max_cluster >= 8 else (1,):
            count = chip.sms_for(size) / (self.tiles * size)
            counts.update(size * int(count * share) for share in (0.25, 0.5, 1, min(resident, 2)))
        counts.add(chip.sms_for(chip.max_cluster) // self.tiles)
        most = min(3 * chip.sms // self.tiles, ceil_div(self.problem.k, self.tile[2]))
        return [1, *sorted(count for count in counts if 1 < count <= most)]

    @property
    def arguments(self) -> dict[str, Argument]:
        """What `SplitKScheduler` reads."""
        return {
            **self.raster.arguments,
            **Divisor.arguments("tiles", self.tiles),
            **Divisor.arguments("cluster_splits", self.cluster_splits),
            **Divisor.arguments("splits", self.splits),
            "global_splits": self.global_splits,
            "spin_limit": SPIN_LIMIT * self.is_cooperative,
        }

    def schedule(self, kernel: KernelSpec, arguments: Mapping[str, Argument], bands: int = 1) -> Schedule:
        launch = Launch(
            kernel, self.groups, {**gemm_arguments(self.problem), **self.arguments, **arguments}, self.cluster
        )
        elements = self.tiles * self.global_splits * self.tile[0] * self.tile[1] if self.global_splits > 1 else 0
        counters = self.tiles * bands * self.cluster_splits * (_FIX_UP_COUNTERS if self.is_cooperative else 1)
        return with_partials(launch, self.problem.form.accumulator, elements, counters)
