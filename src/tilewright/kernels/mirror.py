"""Copying the lower triangle of a symmetric result onto the upper one, on any device."""

from math import prod

from tilewright.builder import Builder
from tilewright.integers import ceil_div
from tilewright.kernels.operands import batch_arguments, batch_coordinates
from tilewright.kernels.tensor import Tensor, matrix_arguments
from tilewright.matrix import Access, Matrix
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import KernelSpec, Launch, Schedule

_SIDE, _THREADS = 32, 128
_CPU_ELEMENTS_A_SECOND = 1e9


def mirror(k: Builder, access: Access, batch_rank: int) -> None:
    """A workgroup turns one tile in shared memory, so that it both reads and writes along rows."""
    size, tiles = k.argument("size"), k.ceil_div(k.argument("size"), _SIDE)
    rest, across = divmod(k.group, tiles)
    number, down = divmod(rest, tiles)
    pitch = _SIDE + max(4 // access.dtype.size, 1)  # which spreads a column over the banks
    turned, top, left = k.shared("tile", access.dtype, _SIDE * pitch), down * _SIDE, across * _SIDE
    out = Tensor.argument(k, "out", access, batch_rank, writable=True).matrix(batch_coordinates(number, batch_rank))
    k.machine.await_earlier_kernels(k)
    # A GPU's work-item asks for all its elements before it waits for one.
    at_once = min(_SIDE * _SIDE // k.threads, _SIDE)
    with k.when(across <= down):
        for first in k.range(k.thread, _SIDE * _SIDE, at_once * k.threads):
            places = [divmod(first + turn * k.threads, _SIDE) for turn in range(at_once)]
            below = [out.at(top + i, left + j).load(where=(top + i < size) & (left + j < top + i)) for i, j in places]
            for (i, j), element in zip(places, below, strict=True):
                (turned + (j * pitch + i)).store(element)
        k.barrier()
        for place in k.range(k.thread, _SIDE * _SIDE, k.threads):
            i, j = divmod(place, _SIDE)
            element = (turned + (i * pitch + j)).load()
            out.at(left + i, top + j).store(element, where=(top + j < size) & (left + i < top + j))


def mirroring(out: Matrix, chip: Chip) -> Schedule:
    *batch, size, _ = out.shape
    count, threads = prod(batch), 1 if isinstance(chip, Cpu) else _THREADS
    kernel = KernelSpec(mirror, (out.access.unaligned, len(batch)), threads)
    arguments = {"size": size, **matrix_arguments("out", out), **batch_arguments(batch)}
    seconds = count * size * size / _CPU_ELEMENTS_A_SECOND
    return Schedule((Launch(kernel, count * ceil_div(size, _SIDE) ** 2, arguments, seconds=seconds),))
