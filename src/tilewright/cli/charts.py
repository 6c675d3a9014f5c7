"""Where the marks of a run's charts go. The templates draw them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log, log10
from typing import NamedTuple, Self

from tilewright.cli.saved import Group, Row

_MAX_BARS = 60
_MAX_POINTS = 2000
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


class Bars(NamedTuple):
    """From 1 to each speed-up, so that twice as fast and twice as slow look alike."""

    axis: Axis
    bars: list[tuple[str, float, Row]]  # a name, and a ratio
    left_out: int


def bars(ratios: Sequence[tuple[str, float, Row]], start: float, end: float) -> Bars | None:
    if not ratios:
        return None
    weights = [(row.count or 1) * max(row.seconds or 0, row.rival_seconds or 0) for _, _, row in ratios]
    heaviest = sorted(sorted(range(len(ratios)), key=lambda index: -weights[index])[:_MAX_BARS])
    shown = [ratios[index] for index in heaviest]
    return Bars(
        Axis.around([0.9, 1.1, *(ratio for _, ratio, _ in shown)], 2, start, end), shown, len(ratios) - len(shown)
    )


class Strips(NamedTuple):
    """A lane for each group, with a dot for each of its speed-ups."""

    axis: Axis
    lanes: list[tuple[Group, list[float]]]
    untimed: int


def strips(groups: Sequence[Group], start: float, end: float) -> Strips:
    lanes = [(group, [row.speed_up for row in group.rows if row.speed_up]) for group in groups if group.mean]
    ratios = [ratio for _, each in lanes for ratio in each]
    axis = Axis.around([0.499, 2.001, *ratios], 2**0.25, start, end)
    return Strips(axis, lanes, sum(len(group.rows) for group in groups) - len(ratios))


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


class Roofline(NamedTuple):
    x: Axis
    y: Axis
    series: list[Series]


def roofline(rows: Sequence[Row], across: tuple[float, float], up: tuple[float, float]) -> Roofline | None:
    series: dict[tuple[str, str], Series] = {}
    for row in rows[:_MAX_POINTS]:
        traffic, bandwidth = row.gigabytes_per_second, row.peak_gigabytes_per_second
        if row.tflops and traffic and row.peak_tflops and bandwidth:
            name = row.words[1].partition(">")[0] + f" as {row.math}" * (row.math != "default")
            kind = series.setdefault(
                (name, f"{row.peak_tflops:.2g}"), Series(name, row.peak_tflops, bandwidth / 1e3, [])
            )
            kind.points.append(
                Point(row, 1e3 * row.tflops / traffic, row.tflops, row.speed_up and row.tflops / row.speed_up)
            )
    if not series:
        return None
    kinds = list(series.values())
    points = [point for kind in kinds for point in kind.points]
    ridges = [scale * kind.peak / kind.bandwidth for kind in kinds for scale in (0.5, 2)]
    heights = [each for point in points for each in (point.tflops, point.peer_tflops) if each]
    x = Axis.around([*ridges, *(point.intensity for point in points)], 4, *across)
    y = Axis.around([*heights, *(scale * kind.peak for kind in kinds for scale in (0.5, 1.1))], 2, *up)
    return Roofline(x, y, kinds)
