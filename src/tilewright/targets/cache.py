"""The disk cache of compiled kernels. It is disposable: an entry that cannot be read is compiled again."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numpy as np
import platformdirs

from tilewright.builder import Parameter

DEFAULT_LIMIT_MIB = 256
_SPARE = 16  # trimming leaves this fraction of the limit free, so that few writes need to list the folder
_OURS = re.compile(r"[0-9a-f]{64}\.kernel|\.[0-9a-f]{64}\.kernel\.[0-9a-f]{16}\.draft")

_room: dict[tuple[Path, int], int] = {}  # by folder and limit: the bytes to write before it is trimmed again


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, with enough beside it to launch it without generating it again."""

    code: bytes
    parameters: tuple[Parameter, ...] = ()
    shared_bytes: int = 0
    starts_early: bool = False


class Entry(NamedTuple):
    last_used: int
    size: int
    path: Path


def directory() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("tilewright"))


def limit_bytes() -> int:
    setting = os.environ.get("TILEWRIGHT_CACHE_MIB", "").strip() or str(DEFAULT_LIMIT_MIB)
    if not setting.isdecimal():
        raise ValueError(f"TILEWRIGHT_CACHE_MIB must be a whole number of MiB, or 0 for no cache, not '{setting}'")
    return int(setting) << 20


def entries() -> list[Entry]:
    """The files that are the cache's own, with drafts that a killed process left. The longest unused comes first."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory()) as files:
        for file in files:
            with suppress(FileNotFoundError):  # another process is trimming too
                if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    found.append(Entry(file.stat().st_mtime_ns, file.stat().st_size, Path(file)))
    return sorted(found)


def clear() -> list[Entry]:
    """Delete every entry, and return them."""
    for entry in (found := entries()):
        entry.path.unlink(missing_ok=True)
    return found


def cached(description: str, build: Callable[[], Binary]) -> Binary:
    """The binary stored under `description`, built and stored if there is none."""
    path = directory() / f"{hashlib.sha256(f'{_toolchain()} {description}'.encode()).hexdigest()}.kernel"
    if not (limit := limit_bytes()):
        return build()
    binary = _read(path)
    if binary is None:
        binary = build()
        with suppress(OSError):  # a cache that cannot be written only costs time
            _write(path, binary, limit)
    return binary


@cache
def _toolchain() -> str:
    """All that shapes the code. Environments share the folder, and the launcher reads Python's and NumPy's structs."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{sys.version} {getattr(sys, 'abiflags', '')} {llvmlite.__version__} {np.__version__} {digest.hexdigest()}"


def _read(path: Path) -> Binary | None:
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(path, content):
        return None
    with suppress(OSError):
        os.utime(path)
    header, _, code = content.partition(b"\n")
    parameters, *rest = json.loads(header)
    return Binary(code, tuple(Parameter(*each) for each in parameters), *rest)


def _write(path: Path, binary: Binary, limit: int) -> None:
    header = json.dumps([binary.parameters, binary.shared_bytes, binary.starts_early])
    content = header.encode() + b"\n" + binary.code
    content = _checksum(path, content) + b"\n" + content
    if len(content) > limit:
        return
    room = _room.get((path.parent, limit), 0)
    if room < len(content):
        room = max(limit // _SPARE, len(content))
        _trim(limit - room)
    _room[path.parent, limit] = room - len(content)
    write_atomically(path, content)


def _trim(size: int) -> None:
    found = entries()
    excess = sum(entry.size for entry in found) - size
    for entry in found:
        if excess <= 0:
            break
        entry.path.unlink(missing_ok=True)
        excess -= entry.size


def _checksum(path: Path, content: bytes) -> bytes:
    """Of the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """A draft to write. Readers see the old file or the new one, never a part; if `durable`, also after a power cut.

    The new one has the old one's mode, and its group and owner as far as we may give them.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:80]}.{os.urandom(8).hex()}.draft")
    try:
        old = path.stat() if path.exists() else None
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        wanted = old or draft.stat()
        yield draft  # which the writer may replace with a file of its own
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        _take_permissions(draft, wanted)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _take_permissions(path: Path, old: os.stat_result) -> None:
    with suppress(OSError):
        os.chown(path, -1, old.st_gid)
        os.chown(path, old.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(old.st_mode & 0o7777)
