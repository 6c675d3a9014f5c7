"""What a tile scheduler hands to the other parts of a kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.builder import Value
from tilewright.builder.fragments import Place
from tilewright.integers import round_up
from tilewright.kernels.operands import Operands
from tilewright.problem import Gemm, K
from tilewright.targets.launch import Argument

Corner = tuple[Value, Value]


@dataclass(frozen=True, eq=False)
class Tile:
    """Some results of one product, and the steps along K that are to be summed for them."""

    operands: Operands
    corner: Corner
    shape: tuple[int, Value | int]
    first: Value
    steps: Value
    owned: Corner  # what lies above or to the left of this is another tile's to store

    def moved_back(self) -> Tile:
        """So that the last of a row or a column ends at the edge, where `edge_arguments` says."""
        k, (row, column) = self.first.k, self.corner
        return replace(
            self, corner=(k.minimum(row, k.argument("last_row")), k.minimum(column, k.argument("last_column")))
        )

    def rows(self, first: Value | int, count: int) -> Tile:
        return replace(self, corner=(self.corner[0] + first, self.corner[1]), shape=(count, self.shape[1]))

    @property
    def has_results(self) -> Value:
        k, top = self.first.k, self.corner[0]
        has_rows = k.maximum(top, self.owned[0]) < k.minimum(top + self.shape[0], self.operands.m)
        return has_rows & (self.owned[1] < self.operands.n)


def edge_arguments(problem: Gemm, shape: Place, grain: Place) -> dict[str, Argument]:
    """TMA takes three times as long over a line outside its tensor, so the last tiles move back, by whole grains."""
    lasts = [
        max(size + (round_up(size, side) - size) % step - side, 0)
        for size, side, step in zip((problem.m, problem.n), shape, grain, strict=True)
    ]
    if problem.groups and problem.groups.axis != K:  # whose ends are elsewhere
        lasts[problem.groups.axis] = 2**31 - 1
    return {"last_row": lasts[0], "last_column": lasts[1]}
