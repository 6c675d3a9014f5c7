"""What an index into a quantised array's values takes of each of its parts."""

import operator
from typing import Any

from tilewright.arrays.view import ALIGNMENT
from tilewright.formats.format import WHOLE, Format
from tilewright.integers import ceil_div, round_up

_ALL = slice(None)
_AXES = ("rows", "columns")


def indexed(parts: dict[str, Any], format: Format, shape: tuple[int, ...], index: Any) -> dict[str, Any]:
    """`parts` has the arrays by their fields' names."""
    items = _for_each_axis(index, shape)
    batch, sides = items[:-2], [*map(_bounds, items[-2:], shape[-2:])]
    names = _AXES[-len(sides) :]
    block, packing = (format.block or (WHOLE, WHOLE))[-len(sides) :], format.packing[-len(sides) :]
    if prepacking := format.prepacking:
        along = int(not prepacking.is_transposed)
        if sides[along] != (0, shape[along - 2]):
            raise IndexError("a prepacked weight cannot be sliced along K: slice it before it is prepacked")
        pairs = 2 if prepacking.packed_axis == -2 else 1  # so that it can still be unpacked
        packing = (pairs, 1) if along else (1, pairs)
    for name, (start, stop), size, side, pair in zip(names, sides, shape[-2:], block, packing, strict=True):
        for unit, what in ((side, f"a block of {side}"), (pair, "a byte of two codes")):
            if unit != WHOLE and start < stop and (start % unit or (stop % unit and stop != size)):
                raise IndexError(f"the {name} from {start} to {stop} would cut {what}: slice at multiples of {unit}")
    of_data, of_qparams = ([*map(_covering, sides, units)] for units in (packing, block))
    if prepacking:
        (start, stop), of_qparams = sides[1 - along], [of_qparams[1 - along], _ALL]
        of_data = [slice(start, stop), _ALL]
        if format.turns_qparams:  # with what follows them as their padding, for libraries whose slices are copies
            of_qparams = [_ALL, slice(start, start + round_up(stop - start, ALIGNMENT))]
    taken = dict(parts)
    for name, last in (("data", of_data), ("scale", of_qparams), ("zero", of_qparams), ("tensor_scale", [_ALL] * 2)):
        if name in parts and len(parts[name].shape):
            taken[name] = parts[name][*_of_batch(batch, shape[:-2], parts[name].shape[:-2]), *last]
    return taken


def _for_each_axis(index: Any, shape: tuple[int, ...]) -> list[int | slice]:
    items = [*index] if isinstance(index, tuple) else [index]
    at = next((place for place, item in enumerate(items) if item is ...), len(items))
    given = items[:at] + items[at + 1 :]
    if len(given) > len(shape):
        raise IndexError(f"{len(given)} indices are too many for the shape {shape}")
    return [*map(_checked, given[:at] + [_ALL] * (len(shape) - len(given)) + given[at:], shape)]


def _checked(item: Any, size: int) -> int | slice:
    if isinstance(item, slice):
        return item
    try:
        if isinstance(item, bool) or getattr(item, "ndim", 0) > 0:
            raise TypeError
        number = operator.index(item)
    except TypeError:
        raise IndexError(f"a quantised array takes integers, slices and '...', not {type(item).__name__}") from None
    if not -size <= number < size:
        raise IndexError(f"index {number} is out of range for an axis of size {size}")
    return number


def _bounds(item: int | slice, size: int) -> tuple[int, int]:
    if not isinstance(item, slice) or item.step not in (None, 1):
        raise IndexError(f"the last two axes of a quantised array take slices without a step, such as 0:1, not {item}")
    start, stop, _ = item.indices(size)
    return (start, stop) if start < stop else (0, 0)


def _covering(bounds: tuple[int, int], unit: int) -> slice:
    return _ALL if unit == WHOLE else slice(bounds[0] // unit, ceil_div(bounds[1], unit))


def _of_batch(items: list[int | slice], batch: tuple[int, ...], own: tuple[int, ...]) -> list[int | slice]:
    """For a part whose batch axes may be missing, or broadcast."""
    axes = zip(items[::-1], batch[::-1], own[::-1], strict=False)
    return [item if size == full else _ALL if isinstance(item, slice) else 0 for item, full, size in axes][::-1]
