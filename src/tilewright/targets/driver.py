"""What Tilewright needs of a GPU's driver, besides loading and launching. CUDA and HIP differ only in the spelling."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from functools import cache, wraps
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilewright.process import after_fork

POOL_BYTES = 256 << 20  # of the memory given back, this much is held for the next call
BROKEN_CAPTURE = "an earlier call has broken this stream's graph capture: end it, and begin again"
FORK_ADVICE = "start workers with multiprocessing's 'spawn' method, or fork before anything uses the GPU"

Stream: TypeAlias = Any  # a raw handle, or the bindings' object for one
_Made = TypeVar("_Made")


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


def reclaiming(make: Callable[[], _Made]) -> _Made:
    """If the card is full, try again without the idle blocks that torch and CuPy keep, as their own allocators do."""
    with suppress(MemoryError):
        return make()
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):  # some versions refuse during a capture
            torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    return make()


class Capture(NamedTuple):
    """A graph that a stream is recording."""

    number: int
    graph: Any


class Driver(ABC):
    """For one device, which must be current. Whatever takes a stream happens in that stream's order."""

    has_pools: bool  # a vGPU may have none, and then giving memory back waits for the device

    def allocate(self, size: int, stream: Stream) -> int:
        return reclaiming(lambda: self._allocate(size, stream))

    @abstractmethod
    def is_current(self) -> bool: ...

    @abstractmethod
    def outside_capture(self) -> AbstractContextManager[None]:
        """Make the device current, and allow set-up calls that a graph capture in progress would forbid."""

    @abstractmethod
    def capture_on(self, stream: int) -> Capture | None: ...

    @abstractmethod
    def identity(self, stream: int) -> Hashable:
        """Equal only for streams whose work runs in order."""

    @abstractmethod
    def new_stream(self) -> Stream:
        """One that never waits for the default stream."""

    @abstractmethod
    def wait_for(self, stream: Stream) -> None: ...

    @abstractmethod
    def _allocate(self, size: int, stream: Stream) -> int: ...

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
