"""A run's results as its JSON has them. Every table and report is made from this, so a saved run opens as it was."""

import json
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self, TypeVar, get_args, get_origin

from tilewright.bench.logs.flags import printable, printable_lines, quoted

FORMAT = 1  # a new key does not change it
MAX_FILE_BYTES = 256 << 20
ALL_INSTANCES, INTERACTION = "bench --all-instances", "bench --op interaction"

_COMMANDS = ("bench", ALL_INSTANCES, INTERACTION, "replay")
_RANGE = 1e60  # of any figure, either way: past it the charts' arithmetic overflows

Record = TypeVar("Record")


@dataclass(frozen=True)
class Row:
    problem: str  # shape, types and layout, and then anything else
    status: str
    note: str
    instance: str | None
    split_k: int | None
    tuned: bool
    model_seconds: float | None
    seconds: float | None
    tflops: float | None
    gigabytes_per_second: float | None
    peer: str | None
    peer_seconds: dict[str, float]
    speed_up: float | None
    peak_tflops: float | None = None
    peak_gigabytes_per_second: float | None = None
    math: str = "default"
    group: str = ""
    origin: str = ""
    picked: bool = False
    count: int | None = None
    saved_seconds: float | None = None
    max_relative_error: float | None = None
    gflop: float | None = None
    roofline_share: float | None = None
    verdict: str = ""

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        return _record(cls, record)

    @property
    def is_fault(self) -> bool:
        return self.status in ("wrong", "failed")

    @property
    def words(self) -> list[str]:
        """The problem's shape, its types, its layout, and the rest."""
        return [*self.problem.split(" ", 3), "", "", ""][:4]

    @property
    def kernel(self) -> str:
        return (self.instance or "") + f" /{self.split_k}" * ((self.split_k or 1) > 1) + "*" * self.tuned

    @property
    def rival_seconds(self) -> float | None:
        return self.peer_seconds.get(self.peer or "")


@dataclass(frozen=True)
class Group:
    name: str
    rows: list[Row]

    @property
    def worst(self) -> Row | None:
        return min((row for row in self.rows if row.speed_up), key=lambda row: row.speed_up or 0, default=None)

    @property
    def mean(self) -> float | None:
        return geometric_mean(row.speed_up for row in self.rows if row.speed_up) if self.worst else None


def grouped(rows: Iterable[Row]) -> list[Group]:
    groups: dict[str, Group] = {}
    for row in rows:
        groups.setdefault(row.group, Group(row.group, [])).rows.append(row)
    return list(groups.values())


@dataclass(frozen=True)
class Total:
    """Of a workload. Times are of all the calls of the problems that were timed, each against its own fastest peer."""

    name: str
    problems: int
    timed: int
    calls: int
    seconds: float
    peer_seconds: float
    speed_up: float | None


@dataclass(frozen=True)
class SavedRun:
    command: str
    machine: dict[str, str]
    results: list[Row]
    notes: list[str]
    interrupted: bool
    workloads: list[Total] = field(default_factory=list)
    unreadable: int = 0

    @classmethod
    def of(cls, document: Any) -> Self:
        if not isinstance(document, dict) or "format" not in document:
            raise ValueError("it has no 'format', so it was not saved by bench or replay")
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {quoted(str(document['format']))}, and this version reads format {FORMAT}")
        if document.get("command") not in _COMMANDS:
            raise ValueError("it was not saved by bench or replay")
        return _record(cls, document)

    @property
    def groups(self) -> list[Group]:
        return grouped(self.results)

    @property
    def is_faulty(self) -> bool:
        return self.unreadable > 0 or any(row.is_fault for row in self.results)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        document = json.loads(content)
        json.dumps(document, allow_nan=False)  # so that it can be saved again
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    return document


def _record(kind: type[Record], value: dict[str, Any], where: str = "") -> Record:
    """Keys that a later version adds are passed over."""
    wanted = fields(kind)  # type: ignore[arg-type]
    known = [each for each in wanted if each.name in value or each.default is each.default_factory is MISSING]
    return kind(**{f.name: _checked(f.type, value.get(f.name, MISSING), f"{where}.{f.name}") for f in known})


def _checked(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` has it."""
    shape, parts = get_origin(kind), get_args(kind)
    if shape is list and isinstance(value, list):
        return [_checked(parts[0], each, f"{where}[{index}]") for index, each in enumerate(value)]
    if shape is dict and isinstance(value, dict):
        return {printable(key): _checked(parts[1], each, f"{where}[{quoted(key)}]") for key, each in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    kinds = parts or (kind,)
    if shape not in (list, dict) and (type(value) in kinds or (type(value) is int and float in kinds)):
        if isinstance(value, str):
            return printable_lines(value)
        if not value or 1 / _RANGE < (abs(value) if where.endswith(".saved_seconds") else value) < _RANGE:
            return value
    raise ValueError(f"its {where.lstrip('.')} is {'missing' if value is MISSING else quoted(str(value))}")
