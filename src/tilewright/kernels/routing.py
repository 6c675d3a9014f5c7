"""Tokens on their way to their experts and back. No kernel uses atomics, so every sum has a fixed order.

A slot is one of a token's choices, and rows are the slots sorted by expert. `slots` has the slot of each row, and
`places` the row of each slot. Both hold -1 for a slot without an expert, whose rows come last.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.arrays.dtypes import DType, f32, f64, i32, i64
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.conversions import rounded
from tilewright.kernels.tensor import vector_alignment
from tilewright.kernels.waves import wave_scan
from tilewright.kernels.weights.runs import each_run

ROUTING_THREADS, DOT_THREADS = 512, 128
_AT_ONCE = 8  # loads that a work-item has in flight


def _table(k: Builder, index: DType) -> tuple[Pointer, Pointer, Pointer]:
    """slots, places and the experts' ends, one after another."""
    slots, count = k.pointer("table", index, writable=True), k.argument("count")
    return slots, slots + count, slots + count + count


def _expert_of(chosen: Value) -> Value:
    """One past the last, for an id that names none."""
    k, experts = chosen.k, chosen.k.argument("experts")
    return k.select((chosen >= 0) & (chosen < experts), chosen, experts).to(experts.dtype)


def route_by_counting(k: Builder, index: DType, most_experts: int) -> None:
    """For a CPU: a counting sort."""
    ids, count, experts, (slots, places, ends) = (
        k.pointer("ids", index),
        k.argument("count"),
        k.argument("experts"),
        _table(k, index),
    )
    following, total = k.shared("next rows", i64, most_experts + 1), k.variable(k.index(0))
    for expert in k.range(0, experts + 1):
        (following + expert).store(0)
    for slot in k.range(0, count):
        tally = following + _expert_of((ids + slot).load())
        tally.store(tally.load() + 1)
    for expert in k.range(0, experts + 1):
        start, total.value = total.value, total.value + (following + expert).load()
        (following + expert).store(start)
        (ends + expert).store(total.value.to(index), where=expert < experts)
    for slot in k.range(0, count):
        expert = _expert_of((ids + slot).load())
        (following + expert).store((row := (following + expert).load()) + 1)
        _pair(slots, places, slot, row, expert < experts)


def route_by_expert(k: Builder, index: DType) -> None:
    """For a GPU: each expert has a workgroup, which reads all the ids from L2. None waits for another.

    A work-item's slots take neighbouring rows, so a single prefix sum places them all.
    """
    ids, count, experts, (slots, places, ends) = (
        k.pointer("ids", index),
        k.argument("count"),
        k.argument("experts"),
        _table(k, index),
    )
    k.machine.await_earlier_kernels(k)

    def my_slots() -> Iterator[tuple[Value, Value]]:
        for first in k.range(k.thread, count, _AT_ONCE * k.threads):
            mine = [first + turn * k.threads for turn in range(_AT_ONCE)]
            chosen = [(ids + k.minimum(slot, count - 1)).load() for slot in mine]
            yield from ((x, k.select(x < count, _expert_of(y), experts + 1)) for x, y in zip(mine, chosen, strict=True))

    tallies = k.variable(k.constant(0, i32, 2))  # of the slots that come before this expert's, and of its own
    for _, expert in my_slots():
        tallies.value += k.vector([(expert < k.group).to(i32), (expert == k.group).to(i32)])
    before, total = _prefix_sum(tallies.value)
    (ends + k.group).store((total[0] + total[1]).to(index), where=(k.thread == 0) & (k.group < experts))
    row = k.variable(total[0] + before[1])
    with k.when(tallies.value[1] > 0):
        for slot, expert in my_slots():
            with k.when(expert == k.group):
                _pair(slots, places, slot, row.value, expert < experts)
                row.value += 1


def _pair(slots: Pointer, places: Pointer, slot: Value, row: Value, is_used: Value) -> None:
    (slots + row).store(row.k.select(is_used, slot, -1).to(slots.dtype))
    (places + slot).store(row.k.select(is_used, row, -1).to(slots.dtype))


def _prefix_sum(own: Value) -> tuple[Value, Value]:
    """Over the work-items before this one, and over all of the workgroup."""
    k, size, (before, total) = own.k, own.k.machine.wave_size, wave_scan(own)
    of_waves = k.shared("totals", own.dtype, own.width * k.threads // size)
    (of_waves + k.wave * own.width).store(total, where=k.lane == 0)
    k.barrier()
    total = own * 0
    for wave in range(k.threads // size):
        other = (of_waves + wave * own.width).load(own.width)
        before, total = before + k.select(k.wave > wave, other, 0), total + other
    return before, total


@dataclass(frozen=True)
class Traffic:
    """What the three kernels below are specialised on. Each is the others' gradient. All arrays are contiguous."""

    dtype: DType  # of tokens and rows
    run: int  # of their elements, that is moved at once
    index: DType
    weights: DType | None
    is_sorted: bool = True  # or else each slot's row has its own number, and the table holds the ids

    @property
    def sums(self) -> DType:
        return f64 if f64 in (self.dtype, self.weights) else f32

    def at(self, k: Builder, name: str, line: Value, place: Value, *, writable: bool = False) -> Pointer:
        start = k.maximum(line, 0).to(i64) * k.argument("width", i64)
        return k.pointer(name, self.dtype, writable=writable) + (start + place.to(i64) * self.run)

    def load(self, k: Builder, name: str, line: Value, place: Value) -> Value:
        """Line -1 reads the first, so that no load waits behind a branch."""
        return self.at(k, name, line, place).load(self.run, align=vector_alignment(k, self.dtype, self.run))

    def store(self, k: Builder, line: Value, place: Value, run: Value) -> None:
        align = vector_alignment(k, self.dtype, self.run)
        self.at(k, "out", line, place, writable=True).store(rounded(run, self.dtype), align=align)

    def weighted(self, run: Value, slot: Value) -> Value:
        k, run = run.k, run.to(self.sums)
        return (
            run * (k.pointer("weights", self.weights) + k.maximum(slot, 0)).load().to(self.sums)
            if self.weights
            else run
        )


def _entry(k: Builder, traffic: Traffic, number: Value) -> Value:
    """Of the table, which has as many entries as there are rows and slots. None leads outside the arrays."""
    entry = (k.pointer("table", traffic.index) + number).load().to(i64)
    if traffic.is_sorted:
        return k.minimum(entry, k.argument("count", i64) - 1)
    return k.select((entry >= 0) & (entry < k.argument("experts", i64)), number, -1)


def rows_at_once(is_gpu: bool) -> int:
    """That a work-item asks for before it waits for one."""
    return _AT_ONCE // 2 if is_gpu else 1


def gather_rows(k: Builder, traffic: Traffic, batch_rank: int) -> None:
    """Each row is its token, times its slot's weight. The table is `slots`. A line is `rows_at_once` of them."""
    at_once, last = rows_at_once(k.threads > 1), k.argument("count", i64) - 1
    for _, line, place in each_run(k, batch_rank):
        rows = [k.minimum(line * at_once + more, last) for more in range(at_once)]
        slots = [_entry(k, traffic, row) for row in rows]
        tokens = [traffic.load(k, "source", k.index(k.maximum(x, 0)) // k.argument("top"), place) for x in slots]
        runs = [*map(traffic.weighted, tokens, slots)] if traffic.weights else tokens
        for row, slot, run in zip(rows, slots, runs, strict=True):
            traffic.store(k, row, place, k.select(slot >= 0, run, 0))


def combine_rows(k: Builder, traffic: Traffic, batch_rank: int) -> None:
    """Each token is the sum of its weighted rows, in the order of its slots. The table is `places`."""
    top, at_once = k.argument("top").to(i64), rows_at_once(k.threads > 1)
    for _, token, place in each_run(k, batch_rank):
        total, last = k.variable(k.constant(0, traffic.sums, traffic.run)), (token + 1) * top - 1
        for first in k.range(token * top, last + 1, at_once):
            slots = [k.minimum(first + more, last) for more in range(at_once)]
            rows = [k.select(first + more <= last, _entry(k, traffic, slot), -1) for more, slot in enumerate(slots)]
            runs = [traffic.load(k, "source", row, place) for row in rows]
            for slot, row, run in zip(slots, rows, runs, strict=True):
                total.value += k.select(row >= 0, traffic.weighted(run, slot), 0)
        traffic.store(k, token, place, total.value)


def dot_rows(k: Builder, traffic: Traffic) -> None:
    """Each slot gets the dot product of its token and its row, from a wave of its own. The table is `places`."""
    assert traffic.weights is not None
    size, share = k.machine.wave_size, k.argument("share")
    k.machine.await_earlier_kernels(k)
    for slot in k.range(
        k.group * share + k.wave, k.minimum((k.group + 1) * share, k.index(k.argument("count", i64))), k.threads // size
    ):
        row, token, total = (
            _entry(k, traffic, slot),
            slot // k.argument("top"),
            k.variable(k.constant(0, traffic.sums, traffic.run)),
        )
        for place in k.range(k.lane, k.index(k.argument("width", i64) // traffic.run), size):
            left, right = (
                traffic.load(k, *each, place).to(traffic.sums) for each in (("tokens", token), ("source", row))
            )
            total.value = k.fma(left, right, total.value)
        dot = total.value
        while dot.width > 1:
            dot = dot[: dot.width // 2] + dot[dot.width // 2 :]
        _, dot = wave_scan(dot)
        out = k.pointer("out", traffic.weights, writable=True) + slot
        out.store(rounded(k.select(row >= 0, dot, 0), traffic.weights), where=k.lane == 0)
