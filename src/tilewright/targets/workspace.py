"""Device memory that launches borrow.

Launches on one stream run in order, so they can share a workspace. A captured graph may later be replayed on
any stream, beside anything, so each stream of each capture gets a workspace that lives as long as its graph.
Nothing here waits for the caller's work, except to give memory back on a device without pools.
"""

import ctypes
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property

from tilewright.integers import next_power_of_two, round_up
from tilewright.process import immortal
from tilewright.targets.driver import POOL_BYTES, Capture, Driver, Stream
from tilewright.targets.host import loader
from tilewright.targets.host.chips import HOST_TRIPLE
from tilewright.targets.launch import Launcher, Schedule, Values
from tilewright.targets.launcher.builtin import builtins
from tilewright.targets.launcher.table import FREE, STREAMS, Station, Workspace
from tilewright.targets.llvm import Backend

_KEPT_BYTES = POOL_BYTES  # by all streams together, as the pool would hold so much anyway. Past it, one is given back
_INLINE_BYTES = 32 << 10  # a copy this small travels with its command; a large one from pageable memory may wait


class _Owned(Workspace):
    """With what only Python needs to know of it."""

    def __init__(self, graph_gone: ctypes.c_bool | None = None) -> None:
        self.graph_gone = graph_gone  # for a graph's workspace: set by the driver
        self.outgrown: list[int] = []  # blocks that earlier launches may still use

    def holds(self, schedule: Schedule) -> bool:
        return bool(self.memory_bytes >= schedule.workspace_bytes and self.counter_bytes >= schedule.counter_bytes)

    def lend(self, launcher: Launcher, values: Values, stream: int) -> None:
        try:
            launcher((*values, self.memory, self.counters), stream)
        except BaseException:  # Ctrl-C too: a launch may have set a counter for one that now never comes to clear it
            self.counter_bytes = 0
            raise


class Workspaces:
    def __init__(self, driver: Driver, station: Station) -> None:
        self._driver, self._station = driver, station
        self._of_streams: dict[Hashable, _Owned] = immortal({})  # the launcher reads them
        self._of_graphs: dict[tuple[int, int], _Owned] = {}
        self._lock = threading.Lock()  # so that threads on one stream do not interleave their launches

    def run(self, schedule: Schedule, enqueue: Launcher, values: Values, stream: int) -> None:
        """For a call that the launcher is not ready for. It finds the stream's workspace by itself from then on."""
        driver, station = self._driver, self._station
        if not driver.is_current():
            with driver.outside_capture():
                return self.run(schedule, enqueue, values, stream)
        if not (schedule.workspace_bytes or schedule.counter_bytes):
            return enqueue(values, stream)
        with self._lock:
            if capture := driver.capture_on(stream):
                return self._for_graph(schedule, capture, stream).lend(enqueue, values, stream)
            identity = driver.identity(stream)
            while not builtins().withdraw(ctypes.addressof(station) + Station.lease.offset):
                time.sleep(0)
            if isinstance(identity, int):
                station.workspaces[identity % STREAMS] = 0
            self._lend(self._of_streams.setdefault(identity, _Owned()), identity, schedule, enqueue, values, stream)
            if isinstance(identity, int) and (space := self._of_streams.get(identity)) is not None:
                space.stream_id, station.workspaces[identity % STREAMS] = identity, ctypes.addressof(space)
            station.lease = FREE  # after a failure it stays withdrawn, and so the next call comes here too
        return None

    def _lend(
        self, space: _Owned, identity: Hashable, schedule: Schedule, enqueue: Launcher, values: Values, stream: int
    ) -> None:
        if space.holds(schedule):
            return space.lend(enqueue, values, stream)
        with self._driver.outside_capture():
            self._free_finished_graphs()
            self._grow(space, schedule, stream)
            try:
                return space.lend(enqueue, values, stream)
            finally:
                self._free(space.outgrown, stream)
                if sum(each.memory_bytes + each.counter_bytes for each in self._of_streams.values()) > _KEPT_BYTES:
                    del self._of_streams[identity]
                    self._free([space.memory, space.counters], stream)

    @contextmanager
    def uploaded(self, source: int, size: int, stream: int) -> Iterator[int]:
        """A copy of host memory for the launches inside the block. A graph keeps its own, made outside the capture."""
        borrowed: list[int] = []
        with self._driver.outside_capture():
            try:
                with self._lock:
                    if capture := self._driver.capture_on(stream):
                        owned = self._for_graph(Schedule(()), capture, stream).outgrown
                        block = self._upload(source, size, self._side_stream, owned)
                        self._driver.wait_for(self._side_stream)
                    else:
                        block = self._upload(source, size, stream, borrowed)
                yield block
            finally:
                self._free(borrowed, stream)

    def _upload(self, source: int, size: int, stream: Stream, owner: list[int]) -> int:
        owner.append(block := self._driver.allocate(size, stream))
        for start in range(0, size, _INLINE_BYTES):
            self._driver.copy_in(block + start, source + start, min(size - start, _INLINE_BYTES), stream)
        return block

    def _for_graph(self, schedule: Schedule, capture: Capture, stream: int) -> _Owned:
        with self._driver.outside_capture():
            space = self._of_graphs.get((capture.number, stream))
            if space is None:
                if self._driver.has_pools:  # else it would wait for the device, which breaks a capture
                    self._free_finished_graphs()
                gone = ctypes.c_bool()
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(gone))  # a graph can outlive the interpreter
                self._driver.when_destroyed(capture.graph, _set_flag(), ctypes.addressof(gone))
                space = self._of_graphs[capture.number, stream] = _Owned(graph_gone=gone)
            if not space.holds(schedule):
                self._grow(space, schedule, self._side_stream)
                self._driver.wait_for(self._side_stream)
        return space

    def _grow(self, space: _Owned, schedule: Schedule, stream: Stream) -> None:
        if space.counter_bytes < schedule.counter_bytes:
            size = next_power_of_two(max(schedule.counter_bytes, 4096))
            counters = self._driver.allocate(size, stream)
            self._driver.clear(counters, size, stream)
            space.outgrown.append(space.counters)
            space.counters, space.counter_bytes = counters, size
        if space.memory_bytes < schedule.workspace_bytes:
            size = min(next_power_of_two(schedule.workspace_bytes), round_up(schedule.workspace_bytes, 2 << 20))
            memory = self._driver.allocate(size, stream)
            space.outgrown.append(space.memory)
            space.memory, space.memory_bytes = memory, size

    def _free(self, blocks: list[int], stream: Stream) -> None:
        while blocks:
            if block := blocks.pop():
                self._driver.free(block, stream)

    def _free_finished_graphs(self) -> None:
        for key, space in list(self._of_graphs.items()):
            if space.graph_gone:
                del self._of_graphs[key]
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(space.graph_gone))
                self._free([space.memory, space.counters, *space.outgrown], self._side_stream)

    @cached_property
    def _side_stream(self) -> Stream:
        return self._driver.new_stream()


@cache
def _set_flag() -> int:
    """A native function for the driver to call from its own thread, where Python could deadlock."""
    source = "define void @set_flag(ptr %flag) { store atomic i8 1, ptr %flag release, align 1  ret void }"
    return loader.load(Backend(HOST_TRIPLE, "").object_code(source), "set_flag")[0]
