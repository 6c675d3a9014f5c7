"""The simulator's memory, where every address remembers the array that it was derived from."""

import ctypes
from dataclasses import dataclass, field

import numpy as np
from numpy.ctypeslib import as_array
from numpy.lib.stride_tricks import as_strided

from tilewright.targets.simulator.interpreter import Array

# An address is a region's number, a peer in the cluster (0 for the workgroup itself), and a biased offset.
REGION_SHIFT, PEER_SHIFT, BIAS = 52, 48, 1 << 47
NOBODY, SEVERAL, IN_FLIGHT = -1, -2, -3
ITEM_BITS = 16  # of a stamp. Those above count how often the work-item's wave had synchronised its lanes
WITH_LANES = 1 << ITEM_BITS - 1  # in a reader's stamp: other lanes of its warp have read too


class SimulationError(RuntimeError):
    """A kernel did something that real hardware would punish."""


@dataclass
class Region:
    """An array of the kernel's. Offsets from `span[0]` up to `span[1]` are valid, and 0 is at byte `origin`."""

    name: str
    memory: Array
    origin: int
    span: tuple[int, int]
    is_shared: bool = False
    skew: int = 0  # the low bits of its real address, which kernels may test
    pieces: tuple[Array, int] | None = None  # if only parts are valid: their sorted starts, and their one size
    _windows: dict[int, Array] = field(default_factory=dict)

    @classmethod
    def of_host(cls, name: str, address: int, span: tuple[int, int]) -> "Region":
        content = (ctypes.c_uint8 * (span[1] - span[0])).from_address(address + span[0])
        return cls(name, as_array(content), -span[0], span, skew=address % 256)

    def in_gaps(self, offsets: Array, size: int) -> Array:
        if self.pieces is None:
            return np.zeros(1, bool)
        starts, length = self.pieces
        return np.asarray(offsets + size > starts[np.searchsorted(starts, offsets, "right") - 1] + length)

    def windows(self, size: int) -> Array:
        """Row i is the `size` bytes from byte i on."""
        if size not in self._windows:
            self._windows[size] = as_strided(self.memory, (max(len(self.memory) - size + 1, 0), size), (1, 1))
        return self._windows[size]


def _is_my_warp(stamps: Array, me: Array) -> Array:
    return np.asarray((stamps >= 0) & ((stamps ^ me) & WITH_LANES - 32 == 0))


def _are_rivals(stamps: Array, me: Array) -> Array:
    rivals: Array = (stamps != NOBODY) & (stamps != me)
    if rivals.any():
        rivals &= ~(_is_my_warp(stamps, me) & (stamps >> ITEM_BITS < me >> ITEM_BITS))
    return rivals


class RaceDetector:
    """The stamps of who has written, and who has read, each part of shared memory since the last barrier."""

    def __init__(self, groups: int, size: int) -> None:
        self._groups, self._grain = groups, 2  # bytes; the finest is only paid for by kernels that need it
        self._writer = np.full(groups * size // self._grain, NOBODY, np.int32)
        self._reader = self._writer.copy()
        self._in_flight = np.zeros(len(self._writer), bool)

    def _cells(self, positions: Array, size: int) -> Array:
        if size < self._grain:
            records = (self._writer, self._reader, self._in_flight)
            self._writer, self._reader, self._in_flight = (each.repeat(self._grain) for each in records)
            self._grain = 1
        return np.asarray((positions // self._grain)[:, None] + np.arange(size // self._grain))

    def read(self, positions: Array, size: int, readers: Array) -> Array:
        """Record a read, and return for each reader whom it races with."""
        cells, me = self._cells(positions, size), readers[:, None].astype(np.int32)
        before = self._reader[cells]
        self._reader[cells] = me
        if (is_shared := _are_rivals(before, me) | ((after := self._reader[cells]) != me)).any():
            self._reader[cells[is_shared]] |= WITH_LANES
            self._reader[cells[(before != NOBODY) & ~_is_my_warp(before, me) | ~_is_my_warp(after, me)]] = SEVERAL
        return self._rivals(cells, me, self._writer[cells])

    def write(self, positions: Array, size: int, writers: Array) -> Array:
        cells, me = self._cells(positions, size), writers[:, None].astype(np.int32)
        before = self._writer[cells]
        self._writer[cells] = me
        return self._rivals(cells, me, np.hstack([before, self._reader[cells], self._writer[cells]]))

    def _rivals(self, cells: Array, me: Array, others: Array) -> Array:
        racing, flying = _are_rivals(others, me), self._in_flight[cells]
        if not racing.any() and not flying.any():
            return np.full(1, NOBODY)
        rivals = np.where(racing.any(axis=1), others[np.arange(len(me)), racing.argmax(axis=1)], NOBODY)
        return np.where(flying.any(axis=1), IN_FLIGHT, rivals)

    def mark_in_flight(self, positions: Array, size: int, flying: bool) -> None:
        cells = self._cells(positions, size)
        self._in_flight[cells] = flying

    def barrier(self, groups: Array, *, publish: bool) -> None:
        if publish:
            self._writer.reshape(self._groups, -1)[groups] = NOBODY
        self._reader.reshape(self._groups, -1)[groups] = NOBODY
