"""Undoing the layout of a prepacked weight, with none of the kernels that made it."""

from tilewright.arrays.dtypes import DType
from tilewright.check.spaces import Array, ArraySpace
from tilewright.formats.format import Format


def plain_codes(space: ArraySpace, held: Array, format: Format) -> Array:
    """Codes of four bits come with their neighbours along K in a byte. Rows keep their padding."""
    if format.is_prepacked and format.dtype.is_packed:
        # Nibble j of half h of word q of a chunk is its code 8j + 2q + h.
        halves = held.reshape(*held.shape[:-1], held.shape[-1] // 16, 4, 2, 2)
        firsts, seconds = halves[..., 0, :], halves[..., 1, :]
        pairs = space.xp.stack([firsts & 15 | seconds << 4, firsts >> 4 | seconds & 240], -1)
        held = pairs.reshape(*pairs.shape[:-2], 4).mT.reshape(held.shape)
    return _as_given(held, format)


def plain_qparams(space: ArraySpace, held: Array, dtype: DType, format: Format) -> Array:
    """One to an element. Both axes keep their padding."""
    if not format.turns_qparams:
        return _as_given(held, format) if held.ndim else held
    *batch, lines, n = held.shape
    own = getattr(space.xp, "uint8" if dtype.is_float and dtype.size == 1 else dtype.long_name, None) or dtype.numpy
    fields = held[..., None].view(own)
    return _as_given(fields.swapaxes(-3, -2).reshape(*batch, n, lines * fields.shape[-1]), format)


def _as_given(upright: Array, format: Format) -> Array:
    return upright.mT if format.prepacking and format.prepacking.is_transposed else upright
