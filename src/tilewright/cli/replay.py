"""`tilewright replay`."""

import json as json_module
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option, echo

from tilewright.bench.ahead import compiling_ahead
from tilewright.bench.devices import default_target, open_rig
from tilewright.bench.logs import reading
from tilewright.bench.logs.reading import Log, LogEntry
from tilewright.bench.measure import measure
from tilewright.bench.results import Result
from tilewright.bench.rig import Rig
from tilewright.bench.timing import BLOCK_SECONDS, ROUNDS
from tilewright.cli import flags, records, tables
from tilewright.cli.figures import counted
from tilewright.cli.saved import Total
from tilewright.cli.saving import check_destinations, deliver
from tilewright.cli.terminal import FAULT, WRONG_CALL, fail, finish, reading_the_call, work_through
from tilewright.planning.options import Options

Files = Annotated[
    list[str] | None,
    Argument(
        metavar="[FILE]...", help="Logs of rocBLAS, hipBLASLt or Tilewright, or CSV of shapes; - is standard input."
    ),
]
_BLOCK = f"Milliseconds in a block of timing; by default {BLOCK_SECONDS * 1e3:g}."


def replay(
    files: Files = None,
    only_list: Annotated[bool, Option("--list", help="List the problems, and run nothing.")] = False,
    target: flags.Target = None,
    rounds: flags.Rounds = ROUNDS,
    block: Annotated[int | None, Option(min=1, max=10_000, metavar="MS", help=_BLOCK, show_default=False)] = None,
    json: flags.Json = False,
    save: flags.Save = None,
) -> None:
    """Check and time the products in logs beside the peers, and rank them by the time saved."""
    with reading_the_call():
        if not files and (sys.stdin is None or sys.stdin.isatty()):
            raise ValueError("replay needs a workload: name a file, or pipe one in")
        if only_list and save:
            raise ValueError("--list has no results to --save: redirect its --json instead")
        check_destinations(save, files or ())
    log = read_workload(files or [reading.STANDARD_INPUT])
    if only_list:
        (_list_as_json if json else tables.listing)(list(log.entries.values()))
        finish(faulty=log.unreadable > 0, interrupted=False)
    entries = log.heaviest_first()  # so that a run which is cut short has the problems that matter most
    jobs = ((each.call.case(), _options(each)) for each in entries)
    with reading_the_call(), compiling_ahead(jobs, (target or default_target()).lower()):
        rig = open_rig(target)
    rig.block_seconds = block and block / 1e3
    results = work_through(entries, lambda each: measure(each.call.case(), rig, _options(each), rounds))
    deliver(_document(log, dict(zip(entries, results, strict=False)), rig), save, json)


def _options(entry: LogEntry) -> Options:
    return Options(entry.call.math)


def read_workload(files: Sequence[str]) -> Log:
    """Says on standard error what it made of the files, and ends the command if there is nothing to run."""
    try:
        log = reading.read(files)
    except OSError as error:
        fail(f"cannot read {error.filename or 'the input'} ({error.strerror})", WRONG_CALL)
    except reading.LimitError as error:
        fail(error, FAULT)
    echo("\n".join([*log.errors, _summary(log)]), err=True)
    if not log.entries:
        wanted = "lines that rocBLAS, hipBLASLt or TILEWRIGHT_LOG wrote, or a CSV whose header has m, n and k"
        fail(f"there is no problem to run: the input must have {wanted}", FAULT)
    return log


def _summary(log: Log) -> str:
    calls, unlisted = sum(each.count for each in log.entries.values()), log.unreadable - len(log.errors)
    text = f"Read {counted(len(log.entries), 'problem')} in {counted(calls, 'call')}."
    if log.skipped:
        text += f" Skipped {counted(log.skipped, 'line')} without a GEMM call."
    if log.unreadable:
        text += f" Could not read {counted(log.unreadable, 'line')}{f', {unlisted:,} not listed' * (unlisted > 0)}."
    return text + f"\nColumns that were not read: {', '.join(log.ignored_columns)}." * bool(log.ignored_columns)


def place(entry: LogEntry) -> dict[str, Any]:
    return {"count": entry.count, "origin": entry.label, "file": entry.file, "line": entry.line}


def _list_as_json(entries: Sequence[LogEntry]) -> None:
    """One at a time, since the whole would not fit in the memory that reading takes."""
    for index, entry in enumerate(entries):
        sys.stdout.write(f"{',' if index else '['}\n{json_module.dumps(entry.call.record() | place(entry))}")
    print("\n]")


def _document(log: Log, results: dict[LogEntry, Result], rig: Rig) -> dict[str, Any]:
    rows = [
        records.result(result, entry.call)
        | place(entry)
        | {"saved_seconds": result.race and entry.count * (result.race.rival_seconds - result.race.seconds)}
        | records.roofs(result, rig, _options(entry))
        for entry, result in results.items()
    ]
    rows.sort(key=lambda row: (row["saved_seconds"] is None, -(row["saved_seconds"] or 0)))
    nearest = [
        f"{each.call} is the nearest product to one with {each.call.notes}." for each in results if each.call.notes
    ]
    workloads = [(name, counts) for name, counts in log.counts.items() if counts]
    if len(workloads) > 1:
        workloads.append(("all files", {entry: entry.count for entry in log.entries.values()}))
    return records.document(
        "replay",
        machine=records.machine(rig),
        results=rows,
        workloads=[asdict(_total(name, counts, results)) for name, counts in workloads],
        skipped=log.skipped,
        unreadable=log.unreadable,
        errors=log.errors,
        notes=[*records.caveats(results.items(), rig), *nearest, *_summary(log).splitlines()[: log.unreadable]],
        interrupted=len(results) < len(log.entries),
    )


def _total(name: str, counts: dict[LogEntry, int], results: dict[LogEntry, Result]) -> Total:
    races = [(counts[entry], each.race) for entry, each in results.items() if each.race and entry in counts]
    calls, ours = sum(count for count, _ in races), sum(count * race.seconds for count, race in races)
    peers = sum(count * race.rival_seconds for count, race in races)
    return Total(name, len(counts), len(races), calls, ours, peers, peers / ours if ours else None)
