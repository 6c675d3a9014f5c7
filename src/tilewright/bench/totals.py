"""What a whole workload gains."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.bench.logs.reading import Log, LogEntry
from tilewright.bench.results import Result


@dataclass(frozen=True)
class Total:
    """Times are of all the calls of the problems that were timed, each against its own fastest peer."""

    name: str
    problems: int
    timed: int
    calls: int
    seconds: float
    peer_seconds: float
    speed_up: float | None


def seconds_saved(result: Result, count: int) -> float | None:
    return count * (result.race.rival_seconds - result.race.seconds) if result.race else None


def totals(log: Log, results: Mapping[LogEntry, Result]) -> list[Total]:
    """For each file, and for all together if there are several."""
    workloads = [(name, counts) for name, counts in log.counts.items() if counts]
    if len(workloads) > 1:
        workloads.append(("all files", {entry: entry.count for entry in log.entries.values()}))
    return [_total(name, counts, results) for name, counts in workloads]


def _total(name: str, counts: Mapping[LogEntry, int], results: Mapping[LogEntry, Result]) -> Total:
    races = [(counts[entry], each.race) for entry, each in results.items() if each.race and entry in counts]
    ours = sum(count * race.seconds for count, race in races)
    peers = sum(count * race.rival_seconds for count, race in races)
    return Total(
        name, len(counts), len(races), sum(count for count, _ in races), ours, peers, peers / ours if ours else None
    )
