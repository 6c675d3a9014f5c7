"""Which tiles are neighbours on the chip. A complex merges its units' reads of L2, and a cluster lies in one."""

from functools import lru_cache
from typing import NamedTuple

from tilewright.builder.fragments import Place
from tilewright.kernels.gpu.order import order_arguments
from tilewright.targets.launch import Argument

_SIDES_OF_L2 = 2  # what it costs that far-apart units read a line from memory, in lines from L2


class Seating(NamedTuple):
    """Tiles go down bands of a height, and clusters take them in that order."""

    tile: Place  # its rows and columns
    down: int  # the tiles of one product
    across: int
    together: int  # in a cluster
    band: int

    @property
    def block(self) -> tuple[float, float]:
        """The tiles down and across that a cluster covers."""
        return _readers(self, self.together)[::-1]

    @property
    def merging(self) -> float:
        """The share of the tiles' reads that reach L2. The next tile is seldom far, even in another cluster."""
        (rows, columns), (of_a, of_b) = self.tile, _readers(self, max(self.together, 2))
        return (rows / of_a + columns / of_b) / (rows + columns)

    def traffic(self) -> float:
        """The lines that L2 hands out for each step, and the worth of those that both its sides must hold."""
        (rows, columns), (down, across) = self.tile, self.block
        apart = self.down * rows * (1 - across / self.across) + self.across * columns * (1 - down / self.down)
        return self.down * self.across * (rows + columns) * self.merging + _SIDES_OF_L2 * apart

    @property
    def arguments(self) -> dict[str, Argument]:
        return order_arguments(self.down, self.across, self.band)


@lru_cache(256)
def _readers(seating: Seating, count: int) -> tuple[float, float]:
    """How many of so many tiles in a row read the same rows of a, and the same columns of b."""
    _, down, across, _, band = seating
    count = min(count, down * across)
    columns = 1 + (count - 1) / band if count % band else count / band
    rows = min(count, band) * (1 + (columns - 1) / across * (band < down))
    return min(count / rows, across), min(count / min(columns, across), down)


@lru_cache(256)
def best_seating(tile: Place, down: int, across: int, together: int, bands: tuple[int, ...]) -> Seating:
    return min((Seating(tile, down, across, together, min(band, down)) for band in bands), key=Seating.traffic)
