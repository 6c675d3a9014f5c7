"""The tile scheduler of persistent workgroups, which take tiles in waves, and in an order that L2 can serve."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, prod
from typing import NamedTuple

from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.hopper.policy import policy_of
from tilewright.kernels.gpu.raster import Raster, best_raster
from tilewright.kernels.gpu.scheduler import tile_locator
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.groups import GroupCursor
from tilewright.kernels.operands import Operands
from tilewright.kernels.triangle import count_tiles
from tilewright.problem import Gemm, K, M, N
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Argument, KernelSpec, Launch, Schedule

_SMALL_SUMS = 128 * 128  # a workgroup with fewer multiplies faster than L2 can feed every SM


class PersistentGrid(NamedTuple):
    """On the host. Here a tile is what one workgroup or a pair computes at a time, and each workgroup has a part."""

    rows: int  # of a tile, in real sums
    columns: int
    pair: Place  # its parts, down and across
    slots: int  # for tiles
    down: int
    across: int
    tiles: int

    @classmethod
    def of(cls, problem: Gemm, chip: Gpu, part: Place, pair: Place) -> "PersistentGrid":
        rows, columns, parts = part[0] * pair[0], part[1] * pair[1], policy_of(problem.form).parts
        down, across = ceil_div(problem.m * parts, rows), ceil_div(problem.columns * parts, columns)
        each: float = down * across
        if problem.triangle:
            each = count_tiles(problem.n * parts, (rows, columns), problem.triangle.is_upper)
        elif problem.uneven is not None:
            each = problem.tiles_along(M, rows) * problem.tiles_along(N, columns // problem.form.products)
        return cls(rows, columns, pair, chip.sms // prod(pair), down, across, ceil(problem.batch * each))

    @property
    def width(self) -> int:
        """Of a part."""
        return self.columns // self.pair[1]

    @property
    def size(self) -> int:
        return self.pair[0] * self.pair[1]

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles, self.slots)

    def cluster(self, chip: Gpu) -> int:
        """Neighbours share one, as large as leaves room for all."""
        sizes = (size for size in (8, 4) if chip.fits_at_once(self.tiles * self.size, size))
        return next(sizes, 2) if self.down * self.across > 1 and chip.sms % 2 == 0 else self.size

    def starves(self, chip: Gpu) -> bool:
        """Whether small tiles leave no room for large clusters. A result that is two tiles wide needs none."""
        is_small = self.rows * self.columns / self.size < _SMALL_SUMS
        return is_small and self.waves == 1 and min(self.down, self.across) > 2 and self.cluster(chip) <= 2

    def raster(self, chip: Gpu) -> Raster:
        bands = (1, 2, self.down) if self.waves == 1 else (self._band_for_waves,)
        return best_raster((self.rows, self.columns), self.down, self.across, self.cluster(chip) // self.size, bands)

    @property
    def _band_for_waves(self) -> int:
        """A wave reads least from memory if it is square. But a narrow result is crossed row by row, so that all that
        read a row of a are in one wave."""
        square: float = (self.slots * self.columns / self.rows) ** 0.5
        if self.across < 1.5 * self.slots / square and self.down > 1.5 * square:
            return 1
        return ceil_div(self.down, max(round(self.down / square), 1))

    def schedule(self, kernel: KernelSpec, arguments: Mapping[str, Argument], chip: Gpu) -> Schedule:
        mine, cluster = {"width": self.width, "tiles": self.tiles, **self.raster(chip).arguments}, self.cluster(chip)
        groups = round_up(min(self.tiles, self.slots) * self.size, cluster)
        return Schedule((Launch(kernel, groups, {**arguments, **mine}, cluster),))


@dataclass(frozen=True)
class PersistentScheduler:
    """Workgroups stay on their SMs, and take the tiles of a dense or triangular product in waves."""

    shape: Place  # of a workgroup's results, at most
    pair: Place
    depth: int  # of a step
    narrows: bool  # whether a launch says how wide the tiles are

    def tiles(self, operands: Operands, lanes: int) -> Iterator[Tile]:
        k, (down, across) = operands.m.k, self.pair
        shape = self.shape[0], k.argument("width") if self.narrows else self.shape[1]
        mine, rank = divmod(k.group, down * across)
        steps, locate = k.ceil_div(operands.k, self.depth), tile_locator(operands, (shape[0] * down, shape[1] * across))
        for number in k.range(mine, k.argument("tiles"), k.groups // (down * across)):
            product, row, column = locate(number)
            corner = (row * down + rank % down) * shape[0], (column * across + rank % across) * shape[1]
            yield Tile(operands.product(product), corner, shape, k.index(0), steps, corner).moved_back()


class GroupedScheduler(PersistentScheduler):
    """The same waves, over the tiles of one group after another."""

    def tiles(self, operands: Operands, lanes: int) -> Iterator[Tile]:
        k, (down, across), groups = operands.m.k, self.pair, operands.form.groups
        shape = self.shape[0], k.argument("width") if self.narrows else self.shape[1]
        mine, rank = divmod(k.group, down * across)
        cursor, number = (
            GroupCursor(operands, (shape[0] * down, shape[1] * across), lanes),
            k.variable(mine),
        )
        with k.loop_while(lambda: cursor.seek(number.value)):
            group, row, column = cursor.tile(number.value)
            corner = (row * down + rank % down) * shape[0], (column * across + rank % across) * shape[1]
            steps = k.ceil_div(group.k, self.depth)
            if groups and groups.axis == K:  # an empty group's sums are those of one step of zeros
                steps = k.select(operands.k > 0, k.maximum(steps, 1), 0)
            yield Tile(group, corner, shape, k.index(0), steps, corner).moved_back()
            number.value += k.groups // (down * across)
