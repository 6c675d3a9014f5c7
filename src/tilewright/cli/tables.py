"""Results as tables for people."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, starmap, zip_longest
from typing import Any, TypeAlias

from rich.text import Text

from tilewright.bench.budgets.reading import Reading
from tilewright.bench.case import EXPERT_OPS, GROUPED_OPS, WEIGHT_OPS
from tilewright.bench.logs.reading import LogEntry
from tilewright.cli.figures import counted, duration, figure, standing
from tilewright.cli.saved import ALL_INSTANCES, INTERACTION, Row, SavedRun, Total
from tilewright.cli.terminal import console

# Cells, or a line that stands by itself. A line's last cell runs on over any columns that it leaves empty.
Line: TypeAlias = Sequence[str | Text] | Text

_PROBLEM = ("m x n x k*batch", "type", "")
_SPEED = (">time", ">TFLOP/s", ">GB/s")
_PEER = ("peer", ">time", ">speed-up")
_STYLES = {"faster": "green", "slower": "yellow", "level": ""}


def _print(headings: Sequence[str], lines: Iterable[Line]) -> None:
    """Headings that start with '>' are of numbers, which align to the right."""
    lines = [[Text(heading.lstrip(">"), "bold") for heading in headings], *lines]
    grid = [line if len(line) == len(headings) else line[:-1] for line in lines if not isinstance(line, Text)]
    widths = [max(map(len, column)) for column in zip_longest(*grid, fillvalue="")]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= (screen := console()).width else " "
    for line in lines:
        cells = [line] if isinstance(line, Text) else [Text.assemble(cell) for cell in line]
        aligned = cells if len(cells) == len(headings) else cells[:-1]
        for cell, heading, width in zip(aligned, headings, widths, strict=False):
            cell.align("right" if heading.startswith(">") else "left", width)
        (text := Text(gap).join(cells)).rstrip()
        screen.print(text, soft_wrap=True)


def _ratio(ratio: float | None) -> Text:
    return Text(f"{ratio:.2f}", _STYLES[standing(ratio)]) if ratio else Text()


def _speed(row: Row) -> list[str]:
    return [duration(row.seconds), figure(row.tflops), figure(row.gigabytes_per_second)]


def _peer(row: Row) -> list[str | Text]:
    return [row.peer or "", duration(row.rival_seconds), _ratio(row.speed_up)]


def _excuse(row: Row) -> Text:
    return Text(row.status.upper(), "bold red") if row.is_fault else Text(row.note, "dim")


def _named(row: Row) -> list[str]:
    """An interaction has a direction where a product has a layout, and weights and groups have their op."""
    has_op = row.words[3].partition(" ")[0] in (*WEIGHT_OPS, *GROUPED_OPS, *EXPERT_OPS)
    return [*row.words[:2], row.words[3 if row.verdict or has_op else 2]]


def _unmeasured(row: Row) -> Line:
    return [*_named(row), *[row.kernel] * row.is_fault, _excuse(row)]


def header(machine: Mapping[str, str]) -> None:
    device, versions = describe(machine)
    console().print(Text(device, "bold"), versions, "", sep="\n")


def describe(machine: Mapping[str, str]) -> tuple[str, str]:
    """The device, and the versions."""
    versions = [f"{name} {value}" for name, value in machine.items() if name[:1].isupper() or name == "torch"]
    threads = f", threads: {machine['threads']}" if "threads" in machine else ""
    return machine.get("device", "") + threads, ", ".join(versions)


def footer(rows: Iterable[Row], notes: Sequence[str]) -> None:
    screen = console()
    for row in rows:
        if row.is_fault:
            screen.print("", Text.assemble(_excuse(row), f" {row.problem} {row.kernel}"), sep="\n")
            screen.print(row.note, soft_wrap=True)
    if notes:
        screen.print("", *notes, sep="\n", soft_wrap=True)


def show(run: SavedRun) -> None:
    header(run.machine)
    {"bench": _comparison, ALL_INSTANCES: _instances, INTERACTION: _interactions, "replay": _savings}[run.command](run)
    footer(run.results, run.notes)


def _comparison(run: SavedRun) -> None:
    def cells(row: Row) -> Line:
        return [*_named(row), row.kernel, *_speed(row), *_peer(row)] if row.speed_up else _unmeasured(row)

    lines: list[Line] = []
    for group in run.groups:
        lines += [Text(f"\n{group.name}", "bold cyan")] if group.name else []
        lines += map(cells, group.rows)
        if group.name and (worst := group.worst):
            mean, least = _ratio(group.mean), _ratio(worst.speed_up)
            lines.append(Text.assemble("  geometric mean ", mean, ", worst ", least, f" ({worst.problem})"))
    _print((*_PROBLEM, "instance /split", *_SPEED, *_PEER), lines)


def _instances(run: SavedRun) -> None:
    best = min((row.seconds for row in run.results if row.seconds), default=0)

    def cells(row: Row) -> Line:
        if not row.seconds:
            return [row.kernel, _excuse(row)]
        mark = Text("<- the model's pick" * row.picked, "cyan")
        return [row.kernel, *_speed(row), duration(row.model_seconds), f"{best / row.seconds:.2f}", mark]

    _print(("instance /split", *_SPEED, ">estimate", ">of best", ""), map(cells, run.results))


def _interactions(run: SavedRun) -> None:
    def cells(row: Row) -> Line:
        error = "" if row.max_relative_error is None else f"{row.max_relative_error:.1e}"
        if not row.seconds:
            verdict = Text("FAILED", "bold red") if row.is_fault else Text(f"skipped: {row.note}", "dim")
            return [*_named(row), row.kernel, error, verdict]
        speed = duration(row.seconds), figure(row.gflop), figure(row.tflops), f"{row.roofline_share or 0:.0%}"
        return [*_named(row), row.kernel, error, *speed, _ratio(row.speed_up), Text(row.verdict, "green")]

    means = [Text.assemble("geometric mean ", _ratio(group.mean)) for group in run.groups if group.name and group.mean]
    headings = (*_PROBLEM, "instance", ">error", ">time", ">GFLOP", ">TFLOP/s", ">roofline", ">speed-up", "")
    _print(headings, [*map(cells, run.results), *means])


def _savings(run: SavedRun) -> None:
    def cells(row: Row) -> Line:
        problem, rest = [*row.words[:3], f"{row.count or 0:,}"], Text(f"{row.words[3]} {row.origin}".strip(), "dim")
        if not row.speed_up:
            return [*problem, _excuse(row)]
        speed = duration(row.seconds) + "*" * row.tuned, figure(row.tflops)
        return [*problem, *speed, *_peer(row), duration(row.saved_seconds), rest]

    _print((*_PROBLEM, ">calls", *_SPEED[:2], *_PEER, ">saved", ""), map(cells, run.results))
    screen = console()
    screen.print()
    for total in run.workloads:
        verdict = Text.assemble(", speed-up ", _ratio(total.speed_up)) if total.speed_up else Text()
        screen.print(Text.assemble((total.name, "bold"), ": ", sums(total), verdict), soft_wrap=True)


def sums(total: Total) -> str:
    timed = f"{total.timed:,} of " * (total.timed < total.problems) + counted(total.problems, "problem")
    times = f", {counted(total.calls, 'call')}: {duration(total.seconds)} against {duration(total.peer_seconds)}"
    return f"{timed} timed" + times * bool(total.speed_up)


def tunings(outcomes: Iterable[tuple[Row, int, float | None]]) -> None:
    """Each winner, with the number of its trials and its gain."""

    def cells(row: Row, trials: int, gain: float | None) -> Line:
        if not row.seconds:
            return _unmeasured(row)
        return [*_named(row), row.kernel, *_speed(row), str(trials), _ratio(gain)]

    _print((*_PROBLEM, "winner /split", *_SPEED, ">tried", ">over model"), starmap(cells, outcomes))


def budgets(readings: Sequence[Reading]) -> None:
    def amount(value: float | None, unit: str) -> str:
        if value is None:
            return ""
        spelt = {"seconds": duration(value), "bytes": f"{value / 2**20:,.1f} MiB", "count": f"{value:.0f}"}
        return spelt.get(unit, f"{value:.2f}")

    def cells(each: Reading) -> Line:
        if each.measured is None:
            return Text.assemble(("  FAILED ", "bold red"), each.note)
        verdict = {True: Text("holds", "green"), False: Text("OVER", "bold yellow"), None: Text()}[each.holds]
        figures = amount(each.measured, each.unit), amount(each.budget, each.unit)
        return [f"  {each.problem}", *figures, verdict, Text(each.note, "dim")]

    lines: list[Line] = []
    for cost, rows in groupby(readings, lambda each: each.cost):
        lines += [Text(cost, "bold cyan"), *map(cells, rows)]
    _print(("", ">measured", ">budget", "", ""), lines)


def models(rows: Sequence[Mapping[str, Any]]) -> None:
    def cells(row: Mapping[str, Any]) -> Line:
        if row["note"]:
            return [row["name"], row["call"], Text.assemble(("FAILED ", "bold red"), row["note"])]
        times = duration(row["seconds"]), duration(row["torch_seconds"])
        return [row["name"], row["call"], *times, _ratio(row["speed_up"]), f"{row['target']:.2f}"]

    _print(("model and job", "call", ">time", ">torch", ">speed-up", ">target"), map(cells, rows))


def listing(entries: Sequence[LogEntry]) -> None:
    """Without rich, which would take minutes over the longest."""
    calls = max(len("calls"), len(f"{max(each.count for each in entries):,}"))
    shapes = max(len(_PROBLEM[0]), max(len(each.call.shape) for each in entries))
    types = max(len(each.call.types) for each in entries)
    print(f"{'calls':>{calls}}  {_PROBLEM[0]:{shapes}}  {_PROBLEM[1]}")
    for entry in entries:
        call = entry.call
        rest = " ".join(filter(None, (call.trans_a + call.trans_b, call.extras, call.notes, entry.label)))
        print(f"{entry.count:{calls},}  {call.shape:{shapes}}  {call.types:{types}}  {rest}")
