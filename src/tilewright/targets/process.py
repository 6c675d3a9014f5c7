"""Keeping the process's shared state whole through a fork and through Ctrl-C."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property


def after_fork(renew: Callable[[], object]) -> None:
    """Have a forked child call `renew`. Of its parent's threads, it has only the one that forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, so a child finds it open and what it guards whole."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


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
