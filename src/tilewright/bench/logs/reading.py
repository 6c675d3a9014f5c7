"""From files to a workload: every distinct call, with how often it was made."""

import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO, TypeAlias

from tilewright.bench.logs import lines
from tilewright.bench.logs.call import LoggedCall
from tilewright.bench.logs.flags import UnreadableError, printable
from tilewright.bench.logs.shapes import ShapeTable

_MAX_LINE = 64 << 10  # characters, also of a line that is continued
MAX_PROBLEMS = 100_000
MAX_REPORTED = 100  # lines that cannot be read; the rest are only counted
STANDARD_INPUT = "-"

_ENDLESS = 256 * _MAX_LINE  # a line this long is no text, and may never end
_REMEMBERED = MAX_PROBLEMS * 5 // 4  # different lines
_MAX_LABEL = 200
_COLOURS = re.compile(r"\x1b\[[\d;]*+[a-zA-Z]")

Numbered: TypeAlias = Iterator[tuple[int, str | None]]  # None for a line past the limit


class LimitError(ValueError):
    """The input is past a limit, or is no text."""


@dataclass(slots=True, eq=False)
class LogEntry:
    call: LoggedCall
    file: str  # where it first stood
    line: int
    label: str = ""
    count: int = 0

    def __str__(self) -> str:
        return str(self.call)


_Found: TypeAlias = tuple[tuple[LogEntry, int], ...] | str  # a line's calls with their counts, or why it cannot be read


@dataclass
class Log:
    """What some files hold."""

    entries: dict[LoggedCall, LogEntry] = field(default_factory=dict)
    counts: dict[str, dict[LogEntry, int]] = field(default_factory=dict)  # in each file
    skipped: int = 0  # lines that are not blank, and hold no GEMM call
    unreadable: int = 0
    errors: list[str] = field(default_factory=list)
    ignored_columns: dict[str, None] = field(default_factory=dict)

    def heaviest_first(self) -> list[LogEntry]:
        return sorted(self.entries.values(), key=lambda entry: -entry.count * entry.call.work)


@contextmanager
def opened(path: str) -> Iterator[TextIO]:
    """As text, in whichever of Unicode's encodings it starts in. Logs are ASCII where they matter."""
    source: Any = sys.stdin.buffer if path == STANDARD_INPUT else open(path, "rb", buffering=0)  # noqa: SIM115
    with io.BufferedReader(source) as file:
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")


def read(paths: Iterable[str]) -> Log:
    log = Log()
    for path in dict.fromkeys(paths):
        name = "standard input" if path == STANDARD_INPUT else printable(path)
        while name in log.counts:  # two names may differ only in what was cleaned away
            name += "'"
        with opened(path) as file:
            _Reader(log, name, numbered(file, name)).read()
    return log


def numbered(file: TextIO, name: str) -> Numbered:
    """The lines that are not blank. No more than one line's limit is ever held."""
    number = 0
    while line := file.readline(_MAX_LINE + 1):
        number += 1
        if len(line) <= _MAX_LINE or line.endswith("\n"):
            if line := (_COLOURS.sub("", line) if "\x1b" in line else line).rstrip().lstrip("\ufeff"):
                yield number, line
            continue
        for _ in range(_ENDLESS // _MAX_LINE):
            if (rest := file.readline(_MAX_LINE)).endswith("\n") or not rest:
                break
        else:
            raise LimitError(f"{name}:{number}: the line is longer than {_ENDLESS >> 20} MiB, so this is no log")
        yield number, None


def joined(line: str | None, rest: Numbered) -> str:
    """With the lines that continue it: after a backslash, or after a comma in a record that is still open."""
    line = _within_limit(line)
    while line.endswith("\\") or (line.endswith(",") and line.rfind("{") > line.rfind("}")):
        _, more = next(rest, (0, ""))
        if more == "":
            return line.removesuffix("\\")
        # A shell prompts for a further line with "> ".
        line = _within_limit(line.removesuffix("\\") + " " + _within_limit(more).removeprefix("> "))
    return line


def _within_limit(line: str | None) -> str:
    if line is None or len(line) > _MAX_LINE:
        raise UnreadableError(f"the line is longer than the limit of {_MAX_LINE >> 10} KiB")
    return line


class _Reader:
    """Of one file. Long logs repeat a few lines, so each is parsed once, and then known by its hash."""

    def __init__(self, log: Log, name: str, numbered: Numbered) -> None:
        self._log, self._name, self._lines = log, name, numbered
        self._counts = log.counts[name] = defaultdict[LogEntry, int](int)
        self._table: ShapeTable | None = None
        self._known: dict[int, _Found] = {}

    def read(self) -> None:
        log = self._log
        for number, line in self._lines:
            try:
                if not self._take(_within_limit(line), number):
                    log.skipped += 1
            except UnreadableError as error:
                log.unreadable += 1
                if len(log.errors) < MAX_REPORTED:
                    log.errors.append(f"{self._name}:{number}: {printable(str(error))}")
        for entry, count in self._counts.items():
            entry.count += count

    def _take(self, line: str, number: int) -> bool:
        """Whether the line had anything for us."""
        lower = line.lower()
        if line.endswith(("\\", ",")) and ("bench" in lower or "function" in lower) and line.lstrip()[0] != "#":
            lower = (line := joined(line, self._lines)).lower()
        start = lines.START.search(lower)
        if start and not (self._table and line.count(self._table.delimiter) == len(self._table.columns) - 1):
            self._table = None
            if not (repeats := lines.repeats(start)):
                return False
            key = hash(text := lines.essence(start))
            return self._count(self._known.get(key) or self._remember(key, self._calls(text, number)), repeats)
        if header := ShapeTable.headed_by(lower):
            self._table = header
            self._log.ignored_columns |= dict.fromkeys(printable(title[:_MAX_LABEL]) for title in header.ignored)
            return True
        if (table := self._table) is None or line.lstrip().startswith("#"):
            return False
        cells = table.cells(line, (_within_limit(more) for _, more in self._lines))
        key = hash((table.columns, *cells))
        return self._count(self._known.get(key) or self._remember(key, self._row(table, cells, number)))

    def _calls(self, text: str, number: int) -> _Found:
        try:
            return tuple((self._entry(call, number), count) for call, count in lines.calls_in(text))
        except UnreadableError as error:
            return str(error)

    def _row(self, table: ShapeTable, cells: list[str], number: int) -> _Found:
        return ((self._entry(row[0], number, row[2]), row[1]),) if (row := table.row(cells)) else ()

    def _entry(self, call: LoggedCall, number: int, label: str = "") -> LogEntry:
        new = LogEntry(call, self._name, number, printable(label[:_MAX_LABEL]))
        entry = self._log.entries.setdefault(call, new)
        if len(self._log.entries) > MAX_PROBLEMS:
            limit = f"there are more than {MAX_PROBLEMS:,} distinct problems: split the input"
            raise LimitError(f"{self._name}:{number}: {limit}")
        return entry

    def _remember(self, key: int, found: _Found) -> _Found:
        if len(self._known) == _REMEMBERED:
            self._known.clear()
        self._known[key] = found
        return found

    def _count(self, found: _Found, repeats: int = 1) -> bool:
        if isinstance(found, str):
            raise UnreadableError(found)
        for entry, count in found:
            self._counts[entry] += count * repeats
        return bool(found)
