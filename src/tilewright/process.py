"""Keeping the process's shared state whole through a fork, Ctrl-C and the exit."""

from __future__ import annotations

import atexit
import ctypes
import logging  # noqa: F401, so that a fork takes its lock after waiting for imports, which may need that lock
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

_Kept = TypeVar("_Kept")

_delaying: dict[object, int] = {}  # the thread of each open `delaying_forks` block
_changed = threading.Condition()


def after_fork(renew: Callable[[], object]) -> None:
    """Have a forked child call `renew`. Of its parent's threads, it has only the one that forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's fork waits for the block's end. Every late import needs this, or a child finds it locked.

    Blocks do not wait for each other, since with Python's import locks that could deadlock.
    """
    block = object()
    try:
        with _changed:
            _delaying[block] = threading.get_ident()
        yield
    finally:
        with _changed:
            _delaying.pop(block, None)
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_delaying.values()) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_changed.release, after_in_child=_changed.release)


def immortal(kept: _Kept) -> _Kept:
    """It outlasts the interpreter's teardown, through which daemon threads go on running native code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    return kept


def after_exit_handlers(finish: Callable[[], object]) -> None:
    """Call `finish` once all `atexit` handlers have run, whatever their order, while daemon threads still live."""

    class Last:
        def __del__(self) -> None:
            if not threading.main_thread().is_alive():  # else multiprocessing is clearing a new child's handlers
                finish()

    atexit.register(id, Last())  # it lets go of its handlers' arguments after the last has returned


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block."""
    handler, pressed = signal.getsignal(signal.SIGINT), []
    try:
        if callable(handler):
            signal.signal(signal.SIGINT, lambda number, frame: pressed.append(frame))
    except ValueError:  # this is not the main thread, which alone is interrupted
        handler = None
    try:
        yield
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if pressed:
                handler(signal.SIGINT, pressed.pop())


def loaded_libraries(*prefixes: str) -> list[str]:
    """The paths of the process's shared libraries whose names start so. Only Linux has this list."""
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        paths = {line.split(maxsplit=5)[-1] for line in lines}
        return sorted(path for path in paths if path.rpartition("/")[2].startswith(prefixes))
    return []


def _renew_property_locks() -> None:
    """Python 3.11 computes a `cached_property` under one lock for all instances, and some of ours compile."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tilewright.") and module:
            classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == name]
            for member in (member for each in classes for member in vars(each).values()):
                if isinstance(member, cached_property):
                    vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    after_fork(_renew_property_locks)
