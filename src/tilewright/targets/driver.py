"""What Tilewright needs of a GPU's driver, besides loading and launching. CUDA and HIP differ only in the spelling."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any, NamedTuple, TypeAlias

from tilewright.process import after_fork

POOL_BYTES = 256 << 20  # of the memory given back, this much is held for the next call
FORK_ADVICE = "start workers with multiprocessing's 'spawn' method, or fork before anything uses the GPU"

Stream: TypeAlias = Any  # a raw handle, or the bindings' object for one


class DriverError(RuntimeError):
    """The driver is missing, or refused a call."""


def started_once(start: Callable[[], Any]) -> Callable[[], Any]:
    """Keeps the bindings that `start` returns, and refuses them to a forked child, where no driver works."""
    starter = None

    @cache
    @wraps(start)
    def api() -> Any:
        nonlocal starter
        if starter not in (None, os.getpid()):
            raise DriverError(f"this process was forked from one that had started the GPU's driver: {FORK_ADVICE}")
        bindings, starter = start(), os.getpid()
        return bindings

    after_fork(api.cache_clear)
    return api


class Capture(NamedTuple):
    """A graph that a stream is recording."""

    number: int
    graph: Any


class Driver(ABC):
    """For one device, which must be current. Whatever takes a stream happens in that stream's order."""

    @abstractmethod
    def is_current(self) -> bool: ...

    @abstractmethod
    def outside_capture(self) -> AbstractContextManager[None]:
        """Make the device current, and allow set-up calls that a graph capture in progress would forbid."""

    @abstractmethod
    def capture_on(self, stream: int) -> Capture | None: ...

    @abstractmethod
    def identity(self, stream: int) -> int:
        """Equal only for streams whose work runs in order."""

    @abstractmethod
    def new_stream(self) -> Stream:
        """One that never waits for the default stream."""

    @abstractmethod
    def wait_for(self, stream: Stream) -> None: ...

    @abstractmethod
    def allocate(self, size: int, stream: Stream) -> int: ...

    @abstractmethod
    def free(self, block: int, stream: Stream) -> None: ...

    @abstractmethod
    def clear(self, block: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def copy_in(self, block: int, host: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def copy_out(self, host: int, block: int, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def when_destroyed(self, graph: Any, function: int, argument: int) -> None:
        """Have a native function called once a graph and all its instances are gone."""
