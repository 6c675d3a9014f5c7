"""Handing over a run's results: as files, and on the screen."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilewright.bench.logs.flags import printable
from tilewright.cli import page, records, tables
from tilewright.cli.saved import SavedRun
from tilewright.cli.terminal import FAULT, fail, finish
from tilewright.targets.cache import write_atomically

_FORMULA_STARTS = tuple("=+-@")


def _as_csv(document: dict[str, Any]) -> str:
    """A row for each result, after the mark by which spreadsheets know UTF-8."""
    rows = [_flat(each) for each in document["results"]]
    writer = csv.writer(text := io.StringIO())
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(name)) for name in columns] for row in rows)
    return "\ufeff" + text.getvalue()


def _flat(result: dict[str, Any]) -> dict[str, Any]:
    """Of the peers' times, only the fastest one's."""
    row = result | {"peer_seconds": result["peer_seconds"].get(result["peer"])}
    return {name: each for name, each in row.items() if not isinstance(each, dict | list)}


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that looks like a formula, but not after an apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


_WRITERS: dict[str, Callable[[dict[str, Any]], str]] = {
    ".json": lambda document: records.text(document) + "\n",
    ".csv": _as_csv,
    ".html": lambda document: page.html(SavedRun.of(document)),
    ".svg": lambda document: page.svg(SavedRun.of(document)),
}


def check_destinations(paths: Sequence[Path] | None, inputs: Iterable[str | Path] = ()) -> None:
    """Before the run, which may be long."""
    taken = {os.path.realpath(each) for each in inputs}
    for path in paths or ():
        if path.suffix.lower() not in _WRITERS:
            raise ValueError(f"cannot tell what to save in {path}: end its name in {', '.join(_WRITERS)}")
        if (real := os.path.realpath(path)) in taken:
            raise ValueError(f"saving to {path} would write over an input: choose another name")
        if os.path.exists(real) and not os.path.isfile(real):
            raise ValueError(f"cannot save to {path}: it is not a plain file")
        if not (os.path.isdir(folder := os.path.dirname(real)) and os.access(folder, os.W_OK)):
            raise ValueError(f"cannot save to {path}: {path.parent} is not a folder that can be written")


def deliver(document: dict[str, Any], paths: Sequence[Path] | None, json: bool) -> NoReturn:
    """Files come first, as the screen may be a pipe that has closed; and one that fails must not cost the rest."""
    run, failures = SavedRun.of(document), []
    for path in paths or ():
        try:
            write_atomically(path.resolve(), _WRITERS[path.suffix.lower()](document).encode(errors="replace"))
        except OSError as error:
            failures.append(f"cannot save to {path} ({error.strerror})")
    if json:
        print(records.text(document))
    else:
        tables.show(run)
    if failures:
        fail("; ".join(failures), FAULT)
    finish(faulty=run.is_faulty, interrupted=run.interrupted)
