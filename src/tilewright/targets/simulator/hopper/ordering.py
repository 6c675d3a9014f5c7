"""Which accesses to shared memory are ordered, whatever order the simulator happened to run them in.

Each warp counts the times that its lanes have synchronised, and an access is stamped with that count. A vector clock
says what a warp knows of the others: an access by warp w at time t is behind it once its clock for w has passed t.
"""

import numpy as np

from tilewright.targets.simulator.interpreter import Array

GRANULE = 128  # bytes that are tracked as one, and that every box starts on
_NEVER, _PENDING = -1, 1 << 30


def _is_ahead(stamps: Array, known: Array) -> Array:
    return np.asarray((stamps >= known).any(axis=1))


class Ordering:
    """Between lanes, and the asynchronous proxy through which TMA and wgmma go. Races among lanes are found elsewhere.

    Methods take the numbers of warps and of granules among all that are resident. Checks say why an access is unsafe.
    """

    def __init__(self, groups: int, warps: int, shared_bytes: int) -> None:
        self._warps, self._granules = warps, shared_bytes // GRANULE
        self.clocks = np.zeros((groups * warps, groups * warps + 1), np.int32)  # the last: earlier kernels have ended
        # For each granule and each warp of its workgroup: when the warp saw the last copy land, when its lanes last
        # touched the granule, when it fenced their last write, and when it saw its last asynchronous read end.
        self._landed, self._touched, self._fenced, self._read = np.full(
            (4, groups * self._granules, warps), _NEVER, np.int32
        )

    def now(self, warps: Array | int) -> Array:
        return np.asarray(self.clocks[warps, warps])

    def tick(self, warps: Array | int) -> None:
        self.clocks[warps, warps] += 1

    def meet(self, warps: Array) -> None:
        self.tick(warps)
        self.clocks[warps] = self.clocks[warps].max(axis=0)

    def _known(self, warps: Array | int, granules: Array) -> Array:
        """What each warp knows of those that own each granule."""
        owners = granules[:, None] // self._granules * self._warps + np.arange(self._warps)
        return np.asarray(self.clocks[np.reshape(warps, (-1, 1)), owners])

    def _is_unawaited(self, warps: Array | int, granules: Array, known: Array) -> Array:
        is_mine = np.reshape(warps, (-1, 1)) % self._warps == np.arange(self._warps)
        return np.asarray((self._landed[granules] >= known + is_mine).all(axis=1))

    def by_lanes(self, warps: Array, granules: Array, *, writes: bool) -> dict[str, Array]:
        known, mine = self._known(warps, granules), (granules, warps % self._warps)
        faults = {"before it has waited for the copy that fills it": self._is_unawaited(warps, granules, known)}
        self._touched[mine] = self.now(warps)
        if writes:
            faults["that TMA or wgmma may still be reading"] = _is_ahead(self._read[granules], known)
            self._fenced[mine] = _PENDING
        return faults

    def fence(self, warp: int) -> None:
        first = warp // self._warps * self._granules
        mine = self._fenced[first : first + self._granules, warp % self._warps]
        mine[mine == _PENDING] = self.now(warp)

    def start_reading(self, warp: int, granules: Array) -> dict[str, Array]:
        known = self._known(warp, granules[:1])
        self.keep_reading(warp, granules)
        return {
            "before it has waited for the copy that fills it": self._is_unawaited(warp, granules, known),
            "that lanes wrote, with no proxy fence and barrier since": _is_ahead(self._fenced[granules], known),
        }

    def keep_reading(self, warp: int, granules: Array) -> None:
        self._read[granules, warp % self._warps] = _PENDING

    def stop_reading(self, warp: int, granules: Array) -> None:
        self._read[granules, warp % self._warps] = self.now(warp)

    def start_filling(self, warp: int, granules: Array) -> dict[str, Array]:
        known = self._known(warp, granules[:1])
        faults = {
            "that an earlier copy has yet to fill": (self._landed[granules] == _PENDING).all(axis=1),
            "that is still in use": _is_ahead(np.maximum(self._touched[granules], self._read[granules]), known),
        }
        self._landed[granules] = _PENDING
        return faults

    def see_filled(self, warp: int, granules: Array) -> None:
        self._landed[granules, warp % self._warps] = self.now(warp)
