"""Rasterisation: the order in which workgroups take tiles, and so which tiles are neighbours on the chip.

A GPC merges its SMs' reads of L2, and a cluster lies in one GPC. That gains most of what multicast does, so small tiles
launch in clusters of up to eight, even if some SMs stay idle.
"""

from functools import lru_cache
from typing import NamedTuple

from tilewright.arrays.dtypes import u32, u64
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import Place
from tilewright.integers import ceil_div
from tilewright.kernels.splitting import share_of
from tilewright.targets.launch import Argument

_SIDES_OF_L2 = 2  # what it costs that far-apart SMs read a line from memory, in lines from L2


class Divisor(NamedTuple):
    """One that the host knows, for numbers below 2^31.

    A GPU has no division. Its stand-in takes some forty instructions in a row, all ahead of a workgroup's first load.
    """

    value: Value
    reciprocal: Value  # 2^shift / value, rounded up
    shift: Value

    @staticmethod
    def arguments(name: str, value: int) -> dict[str, Argument]:
        shift = 31 + (value - 1).bit_length()
        return {name: value, f"{name}.reciprocal": ceil_div(1 << shift, max(value, 1)), f"{name}.shift": shift}

    @classmethod
    def argument(cls, k: Builder, name: str) -> "Divisor":
        return cls(k.argument(name), k.argument(f"{name}.reciprocal", u32), k.argument(f"{name}.shift", u32))

    def divide(self, number: Value) -> tuple[Value, Value]:
        quotient = (number.to(u32).to(u64) * self.reciprocal.to(u64) >> self.shift.to(u64)).to(number.dtype)
        return quotient, number - quotient * self.value


class Raster(NamedTuple):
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
        """What `locate_tile` reads."""
        _, down, across, _, band = self
        divisors = {"product": down * across, "band": band * across, "height": band, "last_height": down % band or band}
        arguments: dict[str, Argument] = {"order.across": across, "order.whole_bands": down // band}
        for name, value in divisors.items():
            arguments |= Divisor.arguments(f"order.{name}", value)
        return arguments


@lru_cache(256)
def _readers(raster: Raster, count: int) -> tuple[float, float]:
    """How many of so many tiles in a row read the same rows of a, and the same columns of b."""
    _, down, across, _, band = raster
    count = min(count, down * across)
    columns = 1 + (count - 1) / band if count % band else count / band
    rows = min(count, band) * (1 + (columns - 1) / across * (band < down))
    return min(count / rows, across), min(count / min(columns, across), down)


@lru_cache(256)
def best_raster(tile: Place, down: int, across: int, together: int, bands: tuple[int, ...]) -> Raster:
    return min((Raster(tile, down, across, together, min(band, down)) for band in bands), key=Raster.traffic)


def locate_tile(number: Value) -> tuple[Value, Value, Value]:
    """The product of a tile, and its row and column among the tiles of that.

    Tiles go down a band of rows before they move right, so those that run together share their operands in L2.
    """
    k = number.k
    height, last_height = (Divisor.argument(k, f"order.{name}") for name in ("height", "last_height"))
    product, number = Divisor.argument(k, "order.product").divide(number)
    band, number = Divisor.argument(k, "order.band").divide(number)
    is_whole = band < k.argument("order.whole_bands")
    column, row = Divisor(*(k.select(is_whole, *each) for each in zip(height, last_height, strict=True))).divide(number)
    column = k.select(band % 2 == 0, column, k.argument("order.across") - 1 - column)  # back, to what is still cached
    return product, band * height.value + row, column


def by_chiplet(group: Value, groups: Value, chiplets: int) -> Value:
    """Workgroups go to the chiplets in turn. Renumber them so that each one's L2 serves a run of neighbours."""
    turn, chiplet = divmod(group, chiplets)
    return share_of(divmod(groups, chiplets), chiplet)[0] + turn
