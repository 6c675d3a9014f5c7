"""Packing a launch's block of arguments."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

from tilewright.builder import Parameter
from tilewright.float_mode import in_ieee_mode
from tilewright.targets.launch import Address, Argument, Slot, TensorMap

Values: TypeAlias = tuple[Any, ...]  # what one call puts in the slots: addresses and numbers


class _MinusZero(float):
    __eq__, __hash__ = object.__eq__, object.__hash__


_MINUS_ZERO = _MinusZero(-0.0)


def with_its_sign(number: Any) -> Any:
    """A number for a call's values. Launches are remembered by those, where a plain -0.0 would pass for 0.0."""
    return _MINUS_ZERO if not number and type(number) is float and math.copysign(1, number) < 0 else number


def packer(
    parameters: Sequence[Parameter],
    arguments: Mapping[str, Argument],
    slots: Sequence[str],
    encoder: Callable[[TensorMap], Callable[[int], bytes]] | None = None,
) -> Callable[[Values], bytes]:
    """A function from a call's values to the bytes that the kernel reads. All else is settled here, once."""
    layout, picks = "=", []
    constants: list[object] = []
    derived: list[tuple[int, int, Callable[[int], object]]] = []
    for name, code, offset in parameters:
        layout += f"{offset - struct.calcsize(layout)}x{code}"
        match arguments[name]:
            case Slot(slot, str(part)):
                derived.append((slots.index(slot), 0, attrgetter(part)))
                picks.append(-len(derived))
            case Slot(slot) | Address(slot, 0):
                picks.append(slots.index(slot))
            case Address(slot, shift):
                derived.append((slots.index(slot), shift, int))
                picks.append(-len(derived))
            case TensorMap(Address(slot, shift)) as tensor if encoder is not None:
                derived.append((slots.index(slot), shift, encoder(tensor)))
                picks.append(-len(derived))
            case constant:
                picks.append(len(slots) + len(constants))
                constants.append(constant)
    pack, fixed = struct.Struct(layout).pack, tuple(constants)
    if "f" in layout:  # Python's floats are rounded to f32
        pack = in_ieee_mode(pack)
    pick = itemgetter(*picks) if len(picks) > 1 else lambda row: [row[index] for index in picks]
    if not derived:
        return lambda values: pack(*pick(values + fixed))
    derived.reverse()
    return lambda values: pack(*pick((*values, *fixed, *[make(values[at] + by) for at, by, make in derived])))
