"""Split-K: slices of K are summed apart, and then added in a fixed order, as a rule by the last group to finish."""

from dataclasses import replace

from tilewright.arrays.dtypes import DType, i32
from tilewright.builder import Builder, Value
from tilewright.targets.launch import COUNTERS, WORKSPACE, Address, Argument, Launch, Schedule


def share_of(each_and_extra: tuple[Value, Value], part: Value) -> tuple[Value, Value]:
    """The first item that falls to a part, and how many do, given the items' quotient and remainder by the parts."""
    each, extra = each_and_extra
    return part * each + part.k.minimum(part, extra), each + (part < extra).to(each.dtype)


def is_last_to_arrive(k: Builder, counter: Value, expected: Value) -> Value:
    """For one work-item, once its group's partial sums are written. The last one clears the counter again."""
    place = k.pointer("counters", i32, writable=True) + counter
    last = place.atomic_add(1) == (expected - 1).to(i32)
    place.store(0, where=last)
    return last


def with_partials(launch: Launch, dtype: DType, elements: int, counters: int) -> Schedule:
    """The schedule of a launch whose kernel takes the pointers 'partials' and 'counters'."""
    size, counter_bytes = elements * dtype.size, counters * i32.size
    borrowed: dict[str, Argument] = {
        "partials": Address(WORKSPACE, 0, (0, size)) if size else 0,
        "counters": Address(COUNTERS, 0, (0, counter_bytes)) if size else 0,
    }
    return Schedule((replace(launch, arguments={**launch.arguments, **borrowed}),), size, counter_bytes if size else 0)
