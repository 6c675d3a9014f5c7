"""Numbers for people."""

from math import floor, log10

_LEVEL = 0.03  # a speed-up this near to one is a tie


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.{min(max(2 - floor(log10(abs(value))), 0), 4)}f}" if value else ""


def duration(seconds: float | None) -> str:
    if not seconds:
        return ""
    scale, unit = (1, "s") if abs(seconds) >= 1 else (1e3, "ms") if abs(seconds) >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def standing(speed_up: float) -> str:
    return "faster" if speed_up > 1 + _LEVEL else "slower" if speed_up < 1 - _LEVEL else "level"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
