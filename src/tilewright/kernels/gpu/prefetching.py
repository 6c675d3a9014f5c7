"""Asking L2 for a workgroup's weights while the kernel before it still runs.

That is safe even if that kernel writes them, since L2 is where its writes go. A product with few rows is over in a few
microseconds, so memory would otherwise idle for a good part of it, between one kernel's last load and the next's first.
"""

from tilewright.arrays.dtypes import i32, i64
from tilewright.kernels.gpu.cost import LINE_BYTES
from tilewright.kernels.gpu.tile import Tile
from tilewright.kernels.operands import Operands
from tilewright.matrix import Matrix
from tilewright.targets.launch import WORKSPACE, Argument

_AHEAD_BYTES = 8 << 20  # about two microseconds' worth. More holds up the first loads that are waited for.
_WHOLE = 1 << 10


def prefetching_arguments(weights: Matrix) -> dict[str, Argument]:
    """The share of each slice that is asked for: none of weights that had to be copied, and so are in L2."""
    share = _WHOLE * _AHEAD_BYTES // max(weights.distinct_bytes, _AHEAD_BYTES)
    return {"prefetched": 0 if weights.slot == WORKSPACE else share}


def prefetch_weights(tile: Tile, depth: int) -> None:
    """For all the workgroup's threads, which each take rows of b transposed."""
    k, operands = tile.first.k, tile.operands
    if not k.machine.has_early_starts:
        return
    start, codes_each = tile.first * depth, operands.b.access.block[0]
    length = k.minimum(tile.steps * depth, operands.k - start) // codes_each
    size = (length.to(i64) * k.argument("prefetched") // _WHOLE).to(i32) & -LINE_BYTES
    end = k.select((length > 0) & (size > 0), k.minimum(tile.corner[1] + tile.shape[1], operands.n), 0)
    for row in k.range(tile.corner[1] + k.thread, end, k.threads):
        for each in operands.bs:
            k.machine.prefetch_bytes(each.at(start, row), size)


def prefetch_activations(operands: Operands) -> None:
    """For a kernel that waits for each load of them. The threads of the first workgroups each ask for one line."""
    k, line = operands.k.k, LINE_BYTES // operands.a.access.dtype.size
    number = k.minimum(k.group, k.threads) * k.threads + k.thread
    row, place = divmod(number, k.maximum(k.ceil_div(operands.k, line), 1))
    with k.when((row < operands.m) & (k.group < k.threads) & (operands.k > 0)):
        k.machine.prefetch_to_l2(operands.a.at(row, place * line))
