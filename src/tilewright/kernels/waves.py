"""Scans across the lanes of a wave."""

from collections.abc import Callable
from operator import add

from tilewright.builder import Value


def wave_scan(own: Value, join: Callable[[Value, Value], Value] = add, lanes: int = 0) -> tuple[Value, Value]:
    """Joined over the lanes before this one, and over all, or over so many. Zero must be neutral to `join`."""
    k, before, total = own.k, own * 0, own
    for flip in (1 << bit for bit in range((lanes or k.machine.wave_size).bit_length() - 1)):
        other = k.machine.exchange(total, flip)
        before, total = join(before, k.select(k.lane & flip != 0, other, 0)), join(total, other)
    return before, total
