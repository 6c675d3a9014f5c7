"""The order in which workgroups take tiles, and how a kernel finds a tile from its number."""

from typing import NamedTuple

from tilewright.arrays.dtypes import u32, u64
from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div
from tilewright.kernels.splitting import share_of
from tilewright.targets.launch import Argument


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


def order_arguments(down: int, across: int, band: int) -> dict[str, Argument]:
    """What `locate_tile` reads, for products of so many tiles and bands of that height."""
    band = max(min(band, down), 1)
    divisors = {"product": down * across, "band": band * across, "height": band, "last_height": down % band or band}
    arguments: dict[str, Argument] = {"order.across": across, "order.whole_bands": down // band}
    for name, value in divisors.items():
        arguments |= Divisor.arguments(f"order.{name}", value)
    return arguments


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
    """Workgroups are dealt to the chiplets in turn. Renumber them so that each one's L2 serves a run of neighbours."""
    turn, chiplet = divmod(group, chiplets)
    return share_of(divmod(groups, chiplets), chiplet)[0] + turn
