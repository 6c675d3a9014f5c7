"""Packing a launch's block of arguments."""

import struct
from collections.abc import Callable, Mapping, Sequence

from tilewright.builder import Parameter
from tilewright.targets.launch import Argument, Slot, Values


def packer(
    parameters: Sequence[Parameter], arguments: Mapping[str, Argument], slots: Sequence[str]
) -> Callable[[Values], bytes]:
    def pack(values: Values) -> bytes:
        block = b""
        for name, code, offset in parameters:
            if isinstance(given := arguments[name], Slot):
                given = getattr(values[slots.index(given.name)], given.part or "real")
            block = block.ljust(offset, b"\0") + struct.pack(code, given)
        return block

    return pack
