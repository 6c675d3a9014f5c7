"""The state of one mbarrier."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.targets.simulator.interpreter import Array


class BoxInFlight(NamedTuple):
    positions: Array  # of its elements in shared memory
    content: Array
    granules: Array


@dataclass
class Mbarrier:
    """A phase with copies ends only when it is waited for, and that is when they land."""

    name: str
    arrivals: int
    made: tuple[int, int]  # by which warp, and at what time
    released: Array  # the clocks of all that have arrived
    phase: int = 0
    arrived: int = 0
    expected_bytes: int = 0
    boxes: list[BoxInFlight] = field(default_factory=list)
    last_phase_with_peers: int = -1
    last_phase_seen: int = -1
    ended: tuple[Array, list[Array]] | None = None  # the last phase's clocks, and the granules that it filled

    @property
    def missing_bytes(self) -> int:
        return self.expected_bytes - sum(box.content.nbytes for box in self.boxes)

    def lets_pass(self, parity: int) -> bool:
        return self.phase % 2 != parity or (self.arrived == self.arrivals and self.missing_bytes == 0)

    def end_phase(self, memory: Array) -> None:
        for box in self.boxes:
            memory.view(box.content.dtype)[box.positions // box.content.itemsize] = box.content
        self.ended = np.copy(self.released), [box.granules for box in self.boxes]
        self.phase, self.arrived, self.expected_bytes, self.boxes = self.phase + 1, 0, 0, []
