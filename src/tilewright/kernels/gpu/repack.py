"""Copying a matrix into aligned, padded workspace: perhaps turned, converted, or split into pieces."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilewright.arrays.dtypes import DType, f32, i32
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.gpu.pieces import split
from tilewright.kernels.operands import batch_arguments, batch_coordinates
from tilewright.kernels.tensor import Tensor, matrix_arguments
from tilewright.matrix import Access, Matrix
from tilewright.targets.launch import WORKSPACE, Address, Argument, KernelSpec, Launch

_THREADS, _RUNS = 256, 2


def _run(source: DType, target: DType) -> int:
    return VECTOR_BYTES // max(source.size, target.size)


def repack(k: Builder, source_access: Access, batch_rank: int, dtype: DType, splits: bool) -> None:
    """Each work-item gathers a few runs of a row. The copy is row-major, with zeros in its padding."""
    source, run = Tensor.argument(k, "source", source_access, batch_rank), _run(source_access.dtype, dtype)
    copy, rows, pitch = k.pointer("copy", dtype, writable=True), k.argument("rows"), k.argument("pitch")

    def place(turn: int) -> tuple[Value, Value]:
        """A line of the copy, and a column. Neighbouring lanes read neighbours in the source."""
        if source_access.row_major:
            return divmod(((k.group * _RUNS + turn) * k.threads + k.thread) * run, pitch)
        rest, row = divmod(k.group * k.threads + k.thread, rows)
        matrix, stretch = divmod(rest, k.ceil_div(pitch, _RUNS * run))
        return matrix * rows + row, (stretch * _RUNS + turn) * run

    k.machine.await_earlier_kernels(k)
    gathered = []
    for line, column in map(place, range(_RUNS)):
        exists = (line < k.argument("lines")) & (column < pitch)
        matrix, row = divmod(k.select(exists, line, 0), rows)
        start = source.matrix(batch_coordinates(matrix, batch_rank)).starting_at(row, column)
        left = k.select(exists, k.argument("columns") - column, 0)
        if source_access.vector == run > 1:
            values = k.machine.load_vector(start.origin, left > 0)
        else:
            values = k.vector([start.at(0, step).load(where=left > step) for step in range(run)])
        gathered.append((copy + (line * pitch + column), exists, values))
    for target, exists, values in gathered:
        pieces, misses = split(values.to(f32)) if splits else ([values.to(dtype)], None)
        for index, piece in enumerate(pieces):
            (target + k.argument("piece") * index).store(piece, align=run * dtype.size, where=exists)
        if misses is not None:
            k.pointer("missed", i32, writable=True).store(1, where=misses)


@dataclass(frozen=True)
class Copy:
    """A row-major copy of a real matrix, for each of its pieces. One that the batch repeats is copied once."""

    matrix: Matrix
    dtype: DType
    count: int = 1  # of pieces

    @cached_property
    def _source(self) -> Matrix:
        matrix = self.matrix
        batch = [size if stride else 1 for size, stride in zip(matrix.shape[:-2], matrix.strides, strict=False)]
        return replace(matrix, shape=(*batch, *matrix.shape[-2:]), scale=None)

    @cached_property
    def _piece(self) -> Matrix:
        *batch, rows, columns = self._source.shape
        # Long lines start on a cache line. Short ones would grow too much, and only start on 16 bytes.
        boundary = 128 if columns * self.dtype.size >= 512 else VECTOR_BYTES
        return Matrix.padded(WORKSPACE, self.dtype, (*batch, rows, columns), boundary)

    @cached_property
    def _piece_bytes(self) -> int:
        return round_up(prod(self._piece.shape[:-1]) * self._piece.strides[-2] * self.dtype.size, 256)

    @property
    def bytes(self) -> int:
        return self.count * self._piece_bytes

    def pieces(self, offset: int) -> tuple[Matrix, ...]:
        """The pieces, as they lie from `offset` on in the workspace."""
        piece = self._piece
        batch = [stride if size > 1 else 0 for size, stride in zip(piece.shape[:-2], piece.strides, strict=False)]
        piece = replace(piece, shape=self.matrix.shape, strides=(*batch, *piece.strides[-2:]))
        return tuple(replace(piece, offset=offset + index * self._piece_bytes) for index in range(self.count))

    def launch(self, offset: int, missed: Argument) -> Launch:
        """The word at `missed` is set if any value is not the sum of its pieces."""
        source, pitch = self._source, self._piece.strides[-2]
        *batch, rows, columns = source.shape
        lines, stretch = prod(batch) * rows, _RUNS * _run(source.dtype, self.dtype)
        is_only_moved = (
            source.row_major and source.dtype is self.dtype and source.access.vector * self.dtype.size == VECTOR_BYTES
        )
        access = source.access if is_only_moved else source.access.unaligned
        return Launch(
            KernelSpec(repack, (access, len(batch), self.dtype, self.count > 1), _THREADS),
            ceil_div(lines * (pitch if source.row_major else round_up(pitch, stretch)), _THREADS * stretch),
            {
                **matrix_arguments("source", source),
                **batch_arguments(batch),
                "copy": Address(WORKSPACE, offset, (0, self.bytes)),
                "piece": self._piece_bytes // self.dtype.size,
                "missed": missed,
                "lines": lines,
                "pitch": pitch,
                "rows": rows,
                "columns": columns,
            },
        )
