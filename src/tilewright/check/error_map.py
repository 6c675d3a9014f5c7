"""Where in a result the errors lie, in a fixed amount of memory."""

from math import prod

import numpy as np

from tilewright.check.blocks import Block
from tilewright.check.spaces import Array, ArraySpace
from tilewright.integers import ceil_div

LARGEST_TILE = 256
_PANELS = 12  # that the matrices of a batch share
_SIDE, _PANEL_SIDE = 256, 128  # cells, for one matrix and for several


class ErrorMap:
    """The worst severity in each cell of a coarse grid over [batch, M, N], and the outline of what is wrong."""

    def __init__(self, shape: tuple[int, ...], grain: int = 1) -> None:
        """Severities will come for `grain` neighbours in a row at a time."""
        self.batch_shape, self.grain = shape[:-2], grain
        self.shape = count, m, n = prod(shape[:-2]), shape[-2], shape[-1]
        side = _SIDE if count == 1 else _PANEL_SIDE
        self.cell = ceil_div(count, _PANELS), ceil_div(m, side), ceil_div(n, side * grain) * grain  # in elements
        self.grid = np.zeros([ceil_div(size, step) for size, step in zip(self.shape, self.cell, strict=True)])
        self.wrong_matrices = count, -1  # the first and the last
        # The first wrong column of each row, from the last row up. Rows too far up to be in an edge tile share one.
        self.first_wrong_columns = np.full(LARGEST_TILE + 1, n)

    def add(self, space: ArraySpace, block: Block, severity: Array) -> None:
        """The block's columns count in grains."""
        *batch, rows, columns = block
        first = np.ravel_multi_index([part.start for part in batch], self.batch_shape) if batch else 0
        starts, steps = (first, rows.start, columns.start), (*self.cell[:2], self.cell[2] // self.grain)
        pooled = severity = severity.reshape(-1, *severity.shape[-2:])  # a block's matrices are consecutive
        for axis in (1, 2, 0):
            pooled = _pooled(space, pooled, axis, starts[axis], steps[axis])
        pooled = space.host(pooled)
        corner = (start // step for start, step in zip(starts, steps, strict=True))
        cells = self.grid[*(slice(at, at + size) for at, size in zip(corner, pooled.shape, strict=True))]
        np.maximum(cells, pooled, out=cells)
        if pooled.max() > 1:
            wrong = space.host(severity > 1)
            matrices, i = np.nonzero(wrong.any(-1))
            self._outline(first + matrices, rows.start + i, columns.start + wrong.argmax(-1)[matrices, i])

    def mark(self, positions: Array, severity: Array) -> None:
        """Elements of the flattened result that a closer look has shown to be wrong."""
        matrices, i, j = np.unravel_index(positions, self.shape)
        np.maximum.at(self.grid, (matrices // self.cell[0], i // self.cell[1], j // self.cell[2]), severity)
        self._outline(matrices, i, j // self.grain)

    def scale(self, factor: float, *, ceiling: float) -> None:
        np.minimum(self.grid * factor, ceiling, out=self.grid)

    def _outline(self, matrices: Array, rows: Array, grains: Array) -> None:
        first, last = self.wrong_matrices
        self.wrong_matrices = min(first, int(matrices.min())), max(last, int(matrices.max()))
        from_the_end = np.minimum(self.shape[1] - 1 - rows, LARGEST_TILE)
        np.minimum.at(self.first_wrong_columns, from_the_end, grains * self.grain)


def _pooled(space: ArraySpace, values: Array, axis: int, start: int, step: int) -> Array:
    """The largest in each cell along an axis. The values begin at `start`, which need not be a cell's edge."""
    if step == 1:
        return values
    size, before = values.shape[axis], (slice(None),) * axis
    head = min(-start % step, size)
    tail = size - (size - head) % step
    parts = [
        values[*before, low:high].reshape(*values.shape[:axis], -1, min(step, high - low), *values.shape[axis + 1 :])
        for low, high in ((0, head), (head, tail), (tail, size))
        if low < high
    ]
    return space.xp.concatenate([space.xp.amax(part, axis + 1) for part in parts], axis)
