"""Timing that is fair to both sides on hardware whose speed drifts with heat and power."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from statistics import median

from tilewright.bench.sensors import Conditions, typical

BLOCK_SECONDS = 0.05  # shorter bursts run at a clock that a power-limited card cannot hold
ROUNDS = 3


@dataclass
class Timer:
    """Times one contender."""

    run: Callable[[int], float]  # does a unit of work so many times, and returns the seconds that took
    calls: int = 1  # in a unit
    settle: Callable[[], None] = lambda: None  # waits until the device is free of another library
    readings: list[Conditions] = field(default_factory=list)  # that `run` takes, on a device that has sensors
    block_seconds: float | None = None  # of a settled block, where it is not the usual
    _unit_seconds: float = 0.0

    def block(self, seconds: float) -> float:
        """The time of one call, over a block that lasts `seconds` or more."""
        units, elapsed = 0, 0.0
        while elapsed < seconds:
            # Aim a little past the end, so that a block is usually one unbroken run.
            more = ceil(1.03 * (seconds - elapsed) / self._unit_seconds) if self._unit_seconds else 1
            units, elapsed = units + more, elapsed + self.run(more)
            self._unit_seconds = elapsed / units
        return self._unit_seconds / self.calls

    def settled_block(self) -> float:
        self.settle()
        return self.block(self.block_seconds or BLOCK_SECONDS)


@dataclass(frozen=True)
class Race:
    """Medians over the rounds."""

    seconds: float
    rival_seconds: float
    speed_up: float  # the rival's time over ours, round by round
    conditions: Conditions | None = None
    rival_conditions: Conditions | None = None


def race(ours: Timer, rival: Timer, rounds: int = ROUNDS) -> Race:
    """Each round is A B B A, so that a steady drift costs both sides the same."""
    pairs = []
    for timer in (ours, rival):
        timer.readings.clear()
    for _ in range(rounds):
        a, b, b_again, a_again = (timer.settled_block() for timer in (ours, rival, rival, ours))
        pairs.append(((a + a_again) / 2, (b + b_again) / 2))
    medians = median(a for a, _ in pairs), median(b for _, b in pairs), median(b / a for a, b in pairs)
    return Race(*medians, typical(ours.readings), typical(rival.readings))
