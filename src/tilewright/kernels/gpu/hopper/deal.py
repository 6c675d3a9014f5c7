"""How tiles are dealt out to workgroups that stay on their units: in waves, and in an order that L2 can serve."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilewright.builder import Value
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.hopper.method import method_of
from tilewright.kernels.gpu.order import locate_tile
from tilewright.kernels.gpu.seating import Seating, best_seating
from tilewright.kernels.operands import Operands
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Argument, Kernel, Launch, Schedule

_SMALL_SUMS = 128 * 128  # a workgroup with fewer multiplies faster than L2 can feed every unit


class Deal(NamedTuple):
    """On the host. Here a tile is what one workgroup or a pair computes at a time, and each workgroup has a part."""

    rows: int  # of a tile, in real sums
    columns: int
    pair: Place  # its parts, down and across
    slots: int  # for tiles
    batch: int
    down: int
    across: int

    @classmethod
    def of(cls, problem: Gemm, chip: Gpu, part: Place, pair: Place) -> "Deal":
        rows, columns, parts = part[0] * pair[0], part[1] * pair[1], method_of(problem.form).parts
        down, across = ceil_div(problem.m * parts, rows), ceil_div(problem.n * parts * problem.form.twins, columns)
        return cls(rows, columns, pair, chip.units // (pair[0] * pair[1]), problem.batch, down, across)

    @property
    def width(self) -> int:
        """Of a part."""
        return self.columns // self.pair[1]

    @property
    def size(self) -> int:
        return self.pair[0] * self.pair[1]

    @property
    def tiles(self) -> int:
        return self.batch * self.down * self.across

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles, self.slots)

    def cluster(self, chip: Gpu) -> int:
        """Neighbours share one, as large as leaves room for all."""
        sizes = (size for size in (8, 4) if chip.has_seats(self.tiles * self.size, size))
        return next(sizes, 2) if self.down * self.across > 1 and chip.units % 2 == 0 else self.size

    def starves(self, chip: Gpu) -> bool:
        """Whether small tiles leave no room for large clusters. A result that is two tiles wide needs none."""
        is_small = self.rows * self.columns / self.size < _SMALL_SUMS
        return is_small and self.waves == 1 and min(self.down, self.across) > 2 and self.cluster(chip) <= 2

    def seating(self, chip: Gpu) -> Seating:
        bands = (1, 2, self.down) if self.waves == 1 else (self._band_for_waves,)
        return best_seating((self.rows, self.columns), self.down, self.across, self.cluster(chip) // self.size, bands)

    @property
    def _band_for_waves(self) -> int:
        """A wave reads least from memory if it is square. But a narrow result is crossed row by row, so that all that
        read a row of a are in one wave."""
        square: float = (self.slots * self.columns / self.rows) ** 0.5
        if self.across < 1.5 * self.slots / square and self.down > 1.5 * square:
            return 1
        return ceil_div(self.down, max(round(self.down / square), 1))

    def schedule(self, kernel: Kernel, arguments: Mapping[str, Argument], chip: Gpu) -> Schedule:
        mine, cluster = {"width": self.width, "tiles": self.tiles, **self.seating(chip).arguments}, self.cluster(chip)
        groups = round_up(min(self.tiles, self.slots) * self.size, cluster)
        return Schedule((Launch(kernel, groups, {**arguments, **mine}, cluster),))


def my_parts(
    operands: Operands, part: tuple[int, Value | int], pair: Place, first: Value | int = 0, every: int = 1
) -> Iterator[tuple[Operands, Value, Value]]:
    """A loop over this workgroup's parts, or over every so many: the product, and where the real sums start."""
    k, (down, across) = operands.m.k, pair
    mine, rank = divmod(k.group, down * across)
    slots = k.groups // (down * across)
    for number in k.range(mine + slots * first, k.argument("tiles"), slots * every):
        product, row, column = locate_tile(number)
        row, column = row * down + rank % down, column * across + rank % across
        yield operands.product(product), row * part[0], column * part[1]
