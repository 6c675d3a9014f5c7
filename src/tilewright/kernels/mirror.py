"""Copying the lower triangle of a symmetric result onto the upper one, on any device."""

from functools import partial
from math import prod

from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.integers import ceil_div
from tilewright.kernels.operands import batch_arguments, batch_coordinates
from tilewright.kernels.tensor import Tensor, matrix_arguments, vector_alignment
from tilewright.matrix import Access, Matrix
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import KernelSpec, Launch, Schedule

_SIDE, _MOST_THREADS = 64, 256
_ACROSS = 8  # neighbouring blocks make a cache line of each row that is read
_CPU_ELEMENTS_A_SECOND = 1e9


def mirror(k: Builder, access: Access, batch_rank: int) -> None:
    """A workgroup has a tile, and a work-item turns square blocks of it in its registers, with 16 bytes to a row."""
    size, tiles, side = k.argument("size"), k.ceil_div(k.argument("size"), _SIDE), VECTOR_BYTES // access.dtype.size
    rest, across = divmod(k.group, tiles)
    number, down = divmod(rest, tiles)
    out = Tensor.argument(k, "out", access, batch_rank, writable=True).matrix(batch_coordinates(number, batch_rank))
    align = vector_alignment(k, access.dtype, side)
    takes_vectors = (out.origin.address() | out.at(1, 0).address()) % align == 0
    k.machine.await_earlier_kernels(k)

    def by_vectors(top: Value, left: Value) -> None:
        rows = [out.at(top + i, left).load(side, align=align) for i in range(side)]
        for j in range(side):
            out.at(left + j, top).store(k.vector([row[j] for row in rows]), align=align)

    def by_elements(top: Value, left: Value) -> None:
        for j in k.range(left, k.minimum(left + side, size)):
            column = [out.at(k.minimum(top + i, size - 1), j).load() for i in range(side)]
            for i, element in enumerate(column):
                out.at(j, top + i).store(element, where=(top + i < size) & (j < top + i))

    for block in k.range(k.thread, k.select(across <= down, k.index((_SIDE // side) ** 2), 0), k.threads):
        rest, near = divmod(block, _ACROSS)
        far, row = divmod(rest, _SIDE // side)
        top, left = down * _SIDE + row * side, across * _SIDE + (far * _ACROSS + near) * side
        is_whole = takes_vectors & (left < top) & (top + side <= size)
        with k.when((left <= top) & (top < size)):
            if access.column_stride == 1:
                k.branch(is_whole, partial(by_vectors, top, left), partial(by_elements, top, left))
            else:
                by_elements(top, left)


def mirroring(out: Matrix, chip: Chip) -> Schedule:
    *batch, size, _ = out.shape
    blocks = (_SIDE * out.dtype.size // VECTOR_BYTES) ** 2
    count, threads = prod(batch), 1 if isinstance(chip, Cpu) else min(blocks, _MOST_THREADS)
    kernel = KernelSpec(mirror, (out.access.unaligned, len(batch)), threads)
    arguments = {"size": size, **matrix_arguments("out", out), **batch_arguments(batch)}
    seconds = count * size * size / _CPU_ELEMENTS_A_SECOND
    return Schedule((Launch(kernel, count * ceil_div(size, _SIDE) ** 2, arguments, seconds=seconds),))
