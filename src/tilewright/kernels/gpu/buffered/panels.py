"""A tile of 16-bit values that lie across K, for a chip that can transpose as it reads shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.builder import LaneLayout, Value
from tilewright.builder.fragments import Place, weigh_bits
from tilewright.builder.shared_matrix import SwizzledMatrix

PANEL = 32  # rows, which lie side by side in a line of 64 bytes


def line_of(depth: Value) -> Value:
    """In a panel, and also the other way round. Half a wave reads k = 0 to 3 and 8 to 11, so those are neighbours."""
    return depth & ~12 | depth >> 1 & 4 | depth << 1 & 8


@dataclass(frozen=True, kw_only=True)
class Panels(SwizzledMatrix):
    """Each panel has a line for each k, and is swizzled. Fragments then differ in little but a constant offset."""

    depth: int

    def at(self, row: Value | int, column: Value | int) -> Panels:
        """At multiples of a fragment's sides."""
        return replace(self, start=self.start + (row // PANEL * self.depth + column) * PANEL + row % PANEL)

    def load(self, layout: LaneLayout, corners: Sequence[Place]) -> list[Value]:
        """A lane needs eight neighbours along K, which take two reads."""
        k = self.origin.k
        mine = weigh_bits(k.lane, [4, 8, PANEL, 2 * PANEL, 4 * PANEL, 16 * PANEL])
        starts = [(row // PANEL * self.depth + column) * PANEL + row % PANEL for row, column in corners]
        reads = ([self.pointer(start + more, mine) for more in (0, 8 * PANEL)] for start in starts)
        return [k.vector([k.machine.load_transposed(each) for each in both]) for both in reads]
