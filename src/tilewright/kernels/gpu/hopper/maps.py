"""Which matrices TMA can reach, and the tensor maps and coordinates by which it does."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.builder import Value
from tilewright.kernels.tensor import Tensor, address_of
from tilewright.matrix import Matrix
from tilewright.targets.launch import TensorMap

MAX_BATCH_RANK = 3  # a tensor map has five dimensions
MAX_RAGGED_LINES = 1 << 30
_MAX_STRIDE_BYTES = 1 << 40


def can_map(matrix: Matrix) -> bool:
    """Lines must be contiguous, 16-byte aligned and in ascending order. Only whole matrices may repeat."""
    *batch, line_stride, _ = matrix.by_lines.strides
    in_range = all(0 <= stride * matrix.dtype.size < _MAX_STRIDE_BYTES for stride in (*batch, line_stride))
    return matrix.line_alignment == 16 and line_stride > 0 and in_range


def tensor_map(matrix: Matrix, box_length: int, box_lines: int, pitch: int = 0) -> TensorMap:
    """In shared memory a box's lines lie `pitch` elements apart, or else side by side.

    A repeated batch dimension is mapped as one of size 1, since a map's strides cannot be zero.
    """
    lines = matrix.by_lines
    sizes = [size if stride else 1 for size, stride in zip(lines.elements, lines.strides, strict=True)]
    strides = [stride * matrix.dtype.size or 16 for stride in lines.strides[:-1]]
    box = (box_length, box_lines) + (1,) * (len(sizes) - 2)
    line_bytes = (pitch or box_length) * matrix.dtype.size
    return TensorMap(address_of(matrix), matrix.dtype, tuple(sizes[::-1]), tuple(strides[::-1]), box, line_bytes)


def ragged(plain: TensorMap) -> TensorMap:
    """For a matrix that the batch repeats: a map in which a box ends at any line that its corner says.

    Its third dimension goes by lines too, and names the end. The second counts up to that end from far before it, so
    that lines from the end on are outside. The fourth steps that far back, by an offset that wraps around in 64 bits.
    The map itself cannot start there, since TMA reads its first bytes for each line that is outside.
    """
    (length, lines, _), (step, _), far = plain.sizes, plain.strides, MAX_RAGGED_LINES
    sizes, strides = (length, far, lines + 1, far + 1), (step, step, -step % ((1 << 64) // far))
    return replace(plain, sizes=sizes, strides=strides, box=(*plain.box, 1), is_ragged=True)


def box_corner(tensor: Tensor, batch: Sequence[Value], place: Value, line: Value, *, is_ragged: bool) -> list[Value]:
    """In its map, given the corner in the tensor. Unless the map `is_ragged`, a box runs on into the next group."""
    if tensor.window is None:
        return [place, line, *_batch_coordinates(tensor, batch)]
    (start, size), far = tensor.window, place.k.index(MAX_RAGGED_LINES)
    return [place, far - size + line, start + size, far] if is_ragged else [place, line + start, place.k.index(0)]


def _batch_coordinates(tensor: Tensor, batch: Sequence[Value]) -> list[Value]:
    """The batch coordinates for a tensor's map, innermost first."""
    pairs = zip(reversed(batch), reversed(tensor.batch_strides), strict=True)
    return [coordinate.k.select(stride == 0, 0, coordinate) for coordinate, stride in pairs]
