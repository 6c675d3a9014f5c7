"""Going over a line in runs of a vector, up to any edge."""

from collections.abc import Callable

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Pointer, Value
from tilewright.targets.chips import Cpu

CACHE_LINE = 64  # bytes


def short_run_cycles(stored: DType, width: int, chip: Cpu) -> float:
    """What `left` adds to a tensor's `read`. Without a masked load, each element has a branch of its own."""
    return 0 if stored.size in chip.masked_sizes else 2 * width


def sweep(k: Builder, count: Value | int, width: int, visit: Callable[[Value, Value | None], None]) -> None:
    """Call `visit(first, None)` in a loop over whole runs, then `visit(first, left)` for a short last one."""
    whole = count // width * width
    for first in k.range(0, whole, width):
        visit(first, None)
    if count % width if isinstance(count, int) else width > 1:
        with k.when(k.index(whole) < count):
            visit(k.index(whole), k.index(count - whole))


def unrolled(count: Value, unroll: int, visit: Callable[[Value], None], meanwhile: Callable[[Value], None]) -> None:
    """Call `visit` on each index, and `meanwhile` on the first of every `unroll`."""
    whole = count // unroll * unroll
    for first in count.k.range(0, whole, unroll):
        meanwhile(first)
        for more in range(unroll):
            visit(first + more)
    for index in count.k.range(whole, count) if unroll > 1 else ():
        visit(index)


def prefetch_run(start: Pointer, count: int, *, level: int = 1) -> None:
    for offset in range(0, count, CACHE_LINE // start.dtype.size):
        (start + offset).prefetch(level=level)


def interleave(a: Value, b: Value, side: int, start: int) -> Value:
    """In each piece of `side` elements, alternate a's and b's from `start` on."""
    picks = [piece + start + step for piece in range(0, a.width, side) for step in range(side // 2)]
    return a.shuffle([index for pick in picks for index in (pick, pick + a.width)], b)
