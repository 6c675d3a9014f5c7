"""Tuning files: for each kind of device, the instances that were measured to be fastest."""

import json
import os
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from tilewright.matrix import Matrix
from tilewright.problem import Gemm
from tilewright.symbolic import concrete, opaque
from tilewright.targets.cache import write_atomically
from tilewright.targets.target import Target

FORMAT = 1
MAX_FILE_BYTES = 64 << 20
_PROBLEM_FIELDS = ("a", "b", "out", "m", "n", "k", "batch", "layout", "aligned")
_DEFAULTS = {"math": "default"}  # fields that an entry may leave out


class TuningWarning(UserWarning):
    """A tuning file, or an entry of one, is not being used."""


class TuningFileError(ValueError):
    """A tuning file cannot be read."""


@dataclass(frozen=True)
class Winner:
    instance: str
    split_k: int


def path_for(target: Target) -> Path:
    folder = os.environ.get("TILEWRIGHT_TUNING_DIR") or platformdirs.user_data_path("tilewright") / "tuning"
    return Path(folder, re.sub(r"[^a-z0-9]+", "-", target.tuned_as.lower()).strip("-") + ".json")


def _describe(problem: Gemm) -> dict[str, object]:
    """What a normalised problem is recognised by. The epilogue is not part of it."""
    a, b, out = problem.a, problem.b, problem.out
    layout = "".join("N" if factor.row_major else "T" for factor in (a, b))
    aligned = all(each.line_alignment == 16 for each in (a, b, out))
    values = (*map(_spelt, (a, b, out)), problem.m, problem.n, problem.k, problem.batch, layout, aligned)
    return dict(zip(_PROBLEM_FIELDS, values, strict=True)) | (
        {} if problem.math == _DEFAULTS["math"] else {"math": problem.math}
    )


def _spelt(matrix: Matrix) -> str:
    """A type, with the blocks of its scales as in 'e4m3/1x128', and a mark for each way in which it is unusual."""
    blocks = "/{}x{}".format(*matrix.scale.block) if matrix.scale else ""
    marks = "*" * matrix.indirect + "+zero" * bool(matrix.zero) + "+prepacked" * matrix.is_prepacked
    return matrix.dtype.name.removeprefix("conj_") + blocks + marks


def _key(entry: dict[str, Any]) -> str:
    return " ".join(str((_DEFAULTS | entry).get(name)).strip().lower() for name in (*_PROBLEM_FIELDS, *_DEFAULTS))


def read_entries(path: Path) -> list[Any]:
    """A file's entries as they stand; none if there is no file."""
    try:
        is_too_large = path.stat().st_size > MAX_FILE_BYTES
        content = None if is_too_large else json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise TuningFileError(f"{path} cannot be read as JSON ({error})") from error
    if is_too_large:
        raise TuningFileError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if not isinstance(content, dict) or "format" not in content or not isinstance(content.get("entries"), list):
        raise TuningFileError(f"{path} is not a tuning file: it needs a 'format' and a list of 'entries'")
    if content["format"] != FORMAT:
        raise TuningFileError(f"{path} has format {content['format']!r}, and this version reads format {FORMAT}")
    return list(content["entries"])


@lru_cache(8)
def _winners(path: Path, version: tuple[int, ...]) -> dict[str, Winner]:
    winners = {}
    try:
        entries = read_entries(path)
    except TuningFileError as error:
        warnings.warn(f"{error}; it is ignored", TuningWarning, stacklevel=2)
        return {}
    for number, entry in enumerate(entries, 1):
        whole = isinstance(entry, dict) and all(name in entry for name in (*_PROBLEM_FIELDS, "instance", "split_k"))
        if whole and type(entry["split_k"]) is int and entry["split_k"] >= 1:
            winners[_key(entry)] = Winner(str(entry["instance"]), entry["split_k"])
        else:
            needs = f"{', '.join(_PROBLEM_FIELDS)}, instance, and a split_k of at least 1"
            warnings.warn(f"ignoring entry {number} of {path}: it needs {needs}", TuningWarning, stacklevel=2)
    return winners


def version_of(path: Path) -> tuple[int, ...] | None:
    """What tells one state of a file from the next. None if there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def look_up(problem: Gemm, target: Target) -> Winner | None:
    version = version_of(path := path_for(target))
    return concrete(_find(_winners(path, version), (*_describe(problem).items(),))) if version else None


@opaque
def _find(winners: dict[str, Winner], entry: tuple[tuple[str, object], ...]) -> Winner | None:
    return winners.get(_key(dict(entry)))


def store(problem: Gemm, target: Target, winner: Winner, seconds: float) -> None:
    """Add or replace one entry. All others stay, also those that another process adds meanwhile."""
    from filelock import FileLock

    path = path_for(target).resolve()  # a link to a shared file stays a link
    new = {
        **_describe(problem),
        "instance": winner.instance,
        "split_k": winner.split_k,
        "microseconds": round(seconds * 1e6, 2),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout=60):
        kept = [entry for entry in read_entries(path) if not isinstance(entry, dict) or _key(entry) != _key(new)]
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in (*kept, new))
        text = f'{{"format": {FORMAT}, "device": {json.dumps(target.title)}, "entries": [\n{lines}\n]}}\n'
        write_atomically(path, text.encode(), durable=True)
