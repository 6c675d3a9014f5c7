"""How tiles are dealt out to workgroups that stay on their units: in waves, and in an order that L2 can serve."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilewright.builder import Value
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.hopper.method import method_of
from tilewright.kernels.gpu.order import locate_tile, order_arguments
from tilewright.kernels.operands import Operands
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Argument, Kernel, Launch, Schedule

_SIDES_OF_L2 = 2  # what it costs that far-apart units read a line from memory, in lines from L2
_SMALL_SUMS = 128 * 112  # a workgroup with fewer multiplies faster than L2 can feed every unit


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
        """A complex merges its units' reads of L2, so neighbours share a cluster, as large as leaves room for all."""
        groups, is_known = self.tiles * self.size, chip.units == sum(chip.complexes)
        sizes = (size for size in (8, 4) if is_known and round_up(groups, size) <= chip.units_for(size))
        return next(sizes, 2) if self.down * self.across > 1 and chip.units % 2 == 0 else self.size

    def starves(self, chip: Gpu) -> bool:
        """Whether small tiles leave no room for large clusters. A result that is two tiles wide needs none."""
        is_small = self.rows * self.columns / self.size < _SMALL_SUMS
        return is_small and self.waves == 1 and min(self.down, self.across) > 2 and self.cluster(chip) <= 2

    def seating(self, chip: Gpu) -> "Seating":
        cluster, bands = self.cluster(chip), {1, 2, self.down} if self.waves == 1 else {self._band_for_waves}
        return min((Seating(self, cluster, min(band, self.down)) for band in bands), key=Seating.traffic)

    @property
    def _band_for_waves(self) -> int:
        """A wave reads least from memory if it is square. But a narrow result is crossed row by row, so that all that
        read a row of a are in one wave."""
        square: float = (self.slots * self.columns / self.rows) ** 0.5
        if self.across < 1.5 * self.slots / square and self.down > 1.5 * square:
            return 1
        return ceil_div(self.down, max(round(self.down / square), 1))


class Seating(NamedTuple):
    """Which tiles are neighbours: they go down bands of a height, and clusters take them in that order."""

    deal: Deal
    cluster: int  # in workgroups
    band: int

    def _readers(self, count: int) -> tuple[float, float]:
        """How many of so many tiles in a row read the same rows of a, and the same columns of b."""
        deal, band = self.deal, self.band
        count = min(count, deal.down * deal.across)
        columns = 1 + (count - 1) / band if count % band else count / band
        rows = min(count, band) * (1 + (columns - 1) / deal.across * (band < deal.down))
        return min(count / rows, deal.across), min(count / min(columns, deal.across), deal.down)

    @property
    def block(self) -> tuple[float, float]:
        """The tiles down and across that a cluster covers."""
        return self._readers(self.cluster // self.deal.size)[::-1]

    @property
    def merging(self) -> float:
        """The share of the tiles' reads that reach L2. The next tile is seldom far, even in another cluster."""
        deal, (of_a, of_b) = self.deal, self._readers(max(self.cluster // self.deal.size, 2))
        return (deal.rows / of_a + deal.columns / of_b) / (deal.rows + deal.columns)

    def traffic(self) -> float:
        """The lines that L2 hands out for each step, and the worth of those that both its sides must hold."""
        deal, (down, across) = self.deal, self.block
        apart = deal.down * deal.rows * (1 - across / deal.across) + deal.across * deal.columns * (1 - down / deal.down)
        return deal.down * deal.across * (deal.rows + deal.columns) * self.merging + _SIDES_OF_L2 * apart

    def schedule(self, kernel: Kernel, arguments: Mapping[str, Argument]) -> Schedule:
        deal = self.deal
        mine = {"width": deal.width, "tiles": deal.tiles, **order_arguments(deal.down, deal.across, self.band)}
        groups = round_up(min(deal.tiles, deal.slots) * deal.size, self.cluster)
        return Schedule((Launch(kernel, groups, {**arguments, **mine}, self.cluster),))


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
