"""Where TMA and wgmma find elements, by the rules of the PTX manual alone."""

from functools import lru_cache

import numpy as np

from tilewright.builder.hopper.instructions import WGMMA_K_BYTES
from tilewright.targets.launch import TensorMap
from tilewright.targets.simulator.interpreter import Array

_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}


def swizzled(addresses: Array, line_bytes: int) -> Array:
    """The number of a 16-byte piece within its line is XORed with the address's bits from the seventh up."""
    return np.asarray(addresses ^ (addresses >> 7 & line_bytes // 16 - 1) << 4)


def map_refusal(tensor: TensorMap, address: int) -> str | None:
    """Why the driver would not encode a tensor map, or why it reaches outside its array."""
    size = tensor.dtype.size
    end = size * tensor.sizes[0] + sum((n - 1) * step for n, step in zip(tensor.sizes[1:], tensor.strides, strict=True))
    rules = {
        "does not start on 16 bytes": address % 16 == 0,
        "has a stride that is no multiple of 16 bytes": all(
            0 <= each < 1 << 40 and each % 16 == 0 for each in tensor.strides
        ),
        "has more than 5 dimensions, or an empty one": len(tensor.sizes) <= 5 and min(tensor.sizes) > 0,
        "has a box that is not 1 to 256 long": all(0 < each <= 256 for each in tensor.box),
        "has a box whose lines are no multiple of 16 bytes": tensor.box[0] * size % 16 == 0,
        "has lines that its swizzle cannot hold": not tensor.line_bytes
        or (tensor.line_bytes in _SWIZZLE_BYTES.values() and tensor.box[0] * size <= tensor.line_bytes),
        "reaches outside its array": tensor.is_ragged or end <= tensor.address.span[1],
    }
    return next((why for why, holds in rules.items() if not holds), None)


def box_in_tensor(tensor: TensorMap, corner: list[int]) -> tuple[Array, Array]:
    """For each element of a box, by line: its offset in bytes, which wraps around, and whether the tensor has it."""
    offsets, inside = np.zeros((), np.int64), np.ones((), bool)
    for start, length, size, stride in zip(
        corner, tensor.box, tensor.sizes, (tensor.dtype.size, *tensor.strides), strict=True
    ):
        along = np.arange(start, start + length)
        offsets = np.add.outer(along * stride, offsets)
        inside = np.logical_and.outer((along >= 0) & (along < size), inside)
    return offsets.reshape(-1, tensor.box[0]), inside.reshape(-1, tensor.box[0])


@lru_cache(1024)
def box_in_shared(start: int, lines: int, length: int, size: int, line_bytes: int) -> Array:
    """The address of each element of a box. Under a swizzle, a short line still takes a whole one."""
    places = start + np.add.outer(np.arange(lines) * (line_bytes or length * size), np.arange(length) * size)
    return swizzled(places, line_bytes) if line_bytes else places


@lru_cache(1024)
def described(descriptor: int, rows: int, size: int, is_transposed: bool) -> Array:
    """The address of each element of a wgmma operand, by row and k."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    line_bytes = _SWIZZLE_BYTES[descriptor >> 62]
    row, depth = np.ogrid[:rows, : WGMMA_K_BYTES // size]
    line, along = (depth, row * size) if is_transposed else (row, depth * size)
    panel, along = np.divmod(along, line_bytes)
    return swizzled(start + panel * leading + line // 8 * stride + line % 8 * line_bytes + along, line_bytes)
