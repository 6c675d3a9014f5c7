"""What an epilogue reads beside the sums. It comes last in a kernel, so nothing else hides its latency."""

from tilewright.builder import Value
from tilewright.kernels.gpu.tile import Corner
from tilewright.kernels.operands import Operands

_FETCHED_BYTES = 64  # what L2 takes from memory at a time


def prefetch_inputs(operands: Operands, corner: Corner, shape: tuple[int, int], thread: Value, threads: int) -> None:
    """So many work-items ask early for a block's inputs, and its epilogue then waits for L2 and not for memory."""
    k, (rows, columns) = thread.k, shape
    for tensor in operands.epilogue_inputs.values():
        access, run = tensor.access, _FETCHED_BYTES // tensor.access.dtype.size
        # If its rows are not known to be contiguous, its columns most likely are.
        down = range(0, rows, rows if access.row_stride == 0 else 1 if access.column_stride == 1 else run)
        across = range(0, columns, {0: columns, 1: run, None: 1}[access.column_stride])
        for number in k.range(thread, len(down) * len(across), threads):
            line, place = divmod(number, len(across))
            row, column = corner[0] + line * down.step, corner[1] + place * across.step
            row, column = k.minimum(row, operands.m - 1), k.minimum(column, operands.n - 1)
            k.machine.prefetch_to_l2(tensor.at(row, column))
