"""Where the marks of a run's charts go. The templates draw them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log, log10
from typing import NamedTuple, Self

from tilewright.cli.saved import Row

_MAX_TICKS = 12


@dataclass(frozen=True)
class Axis:
    """Logarithmic, from one power of its base to another. Calling it gives a value's pixel."""

    base: float
    powers: range
    start: float
    end: float

    @classmethod
    def around(cls, values: Iterable[float], base: float, start: float, end: float) -> Self:
        exponents = [log(value, base) for value in values]
        low = floor(min(exponents))
        return cls(base, range(low, max(ceil(max(exponents)), low + 1) + 1), start, end)

    def __call__(self, value: float) -> float:
        share = (log(value, self.base) - self.powers[0]) / (len(self.powers) - 1)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def limits(self) -> tuple[float, float]:
        return self.base ** self.powers[0], self.base ** self.powers[-1]

    @property
    def ticks(self) -> list[float]:
        return [self.base**power for power in self.powers if power % ceil(len(self.powers) / _MAX_TICKS) == 0]

    @property
    def decimal_ticks(self) -> list[float]:
        """For values whose powers of two would have too many digits."""
        low, high = self.limits
        decades = range(floor(log10(low)), ceil(log10(high)) + 1)
        steps = (1, 2, 5) if 3 * log10(high / low) <= _MAX_TICKS else (1,)
        return [tick for power in decades for step in steps if low <= (tick := step * 10.0**power) <= high]


class Point(NamedTuple):
    row: Row
    intensity: float  # flops for each byte
    tflops: float
    peer_tflops: float | None


class Series(NamedTuple):
    """The problems of one kind of arithmetic, under their roof."""

    name: str
    peak: float  # TFLOP/s
    bandwidth: float  # TB/s
    points: list[Point]

    def roof(self, x: Axis, y: Axis) -> str:
        """As the points of a polyline that stays within the axes."""
        left, ridge = max(x.limits[0], y.limits[0] / self.bandwidth), self.peak / self.bandwidth
        corners = ((left, left * self.bandwidth), (ridge, self.peak), (x.limits[1], self.peak))
        return " ".join(f"{x(intensity)},{y(tflops)}" for intensity, tflops in corners)


def roofline(rows: Sequence[Row]) -> tuple[Axis, Axis, list[Series]] | None:
    series: dict[tuple[str, str], Series] = {}
    for row in rows:
        traffic, bandwidth = row.gigabytes_per_second, row.peak_gigabytes_per_second
        if row.tflops and traffic and row.peak_tflops and bandwidth:
            name = row.words[1].partition(">")[0] + f" as {row.math}" * (row.math != "default")
            new = Series(name, row.peak_tflops, bandwidth / 1e3, [])
            point = Point(row, 1e3 * row.tflops / traffic, row.tflops, row.speed_up and row.tflops / row.speed_up)
            series.setdefault((name, f"{new.peak:.2g}"), new).points.append(point)
    if not series:
        return None
    kinds = list(series.values())
    points = [point for kind in kinds for point in kind.points]
    ridges = [scale * kind.peak / kind.bandwidth for kind in kinds for scale in (0.5, 2)]
    heights = [each for point in points for each in (point.tflops, point.peer_tflops) if each]
    x = Axis.around([*ridges, *(point.intensity for point in points)], 4, 70, 770)
    y = Axis.around([*heights, *(scale * kind.peak for kind in kinds for scale in (0.5, 1.1))], 2, 420, 20)
    return x, y, kinds
