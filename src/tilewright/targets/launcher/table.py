"""A plan as the plain data that the native launcher reads, and the state that it shares with Python.

A table is a `Header`, its `Hazard`s, and for each launch a `Command`, its block of arguments, its `Patch`es and its
`Map`s. Nothing in it changes once it is made, so any number of threads may launch it at once.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import tf32
from tilewright.builder import Parameter
from tilewright.float_mode import in_ieee_mode
from tilewright.targets.cache import Binary
from tilewright.targets.launch import COUNTERS, WORKSPACE, Address, Argument, Hazard, Schedule, Slot, TensorMap

# A call has three words for each slot: an address or a whole number, and a number's two parts as doubles.
WHOLE, REAL, IMAGINARY, VALUE_WORDS = range(4)
MAP_RANK = 5
STREAMS = 16  # whose workspaces the launcher can find by itself
FREE, LENT, WITHDRAWN = range(3)  # the states of a lease

_ELEMENTS, _TF32 = {8: 0, 16: 1, 32: 2, 64: 4}, 11  # CUtensorMapDataType: unsigned integers by their bits
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle


class Refusal(IntEnum):
    """Why nothing was launched. A status above zero is the driver's own."""

    OVERLAP = -1  # a result lies over an array that is read
    UNREADY = -2  # the caller must provide what is missing and use `enqueue`: a context, a workspace, or threads


class Api(IntEnum):
    CPU = 0
    CUDA = 1
    HIP = 2


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


def fields_of(record: type[ctypes.Structure]) -> list[str]:
    return [field[0] for field in record._fields_]


class Station(ctypes.Structure):
    """A device, to the launcher: the functions that it calls, and what it may borrow.

    `current(&word)` gives `ours` while the device is current. The `workspaces` are indexed by their streams' ids, and
    belong to whoever holds the `lease`. A CPU has a `host_stream` instead, for brief launches.
    """

    _fields_ = (
        *_words("api start current ours encode is_capturing stream_id host_stream lease"),
        ("workspaces", ctypes.c_int64 * STREAMS),
    )


class Workspace(ctypes.Structure):
    _fields_ = _words("stream_id memory memory_bytes counters counter_bytes")


class HostStream(ctypes.Structure):
    """A CPU's stream: the job that launches are posted to, and the scratch of the thread that posts them.

    It may have a function to `start` launches with, in place of the station's.
    """

    _fields_ = _words("lease job scratch start")


class Header(NamedTuple):
    station: int
    slots: int  # of the caller's. Two more follow, for the workspace and the counters.
    workspace_bytes: int
    counter_bytes: int
    is_brief: int  # whether a CPU needs neither a workspace nor other threads for it
    hazards: int
    commands: int


class Command(NamedTuple):
    function: int
    groups: int
    threads: int
    shared_bytes: int
    cluster: int
    starts_early: int
    block_bytes: int
    patches: int
    maps: int


class Patch(NamedTuple):
    """Adds a word of the values to the argument at `offset`."""

    offset: int
    word: int
    size: int


class Map(NamedTuple):
    """What cuTensorMapEncodeTiled takes. Its four arrays follow, each of `MAP_RANK` elements."""

    offset: int
    word: int
    shift: int
    element: int
    rank: int
    swizzle: int


MAP_ARRAYS = f"{2 * MAP_RANK}Q{2 * MAP_RANK}I"  # sizes and strides; the box, and the steps within it


class Loaded(NamedTuple):
    """A kernel that can be launched."""

    function: int
    binary: Binary
    owner: object = None  # what keeps it loaded


class Contents(NamedTuple):
    """A table that has yet to be packed."""

    layout: str  # as the `struct` module spells it
    items: Sequence[Any]
    kernels: tuple[Loaded, ...]
    seconds: float  # that one thread of a CPU would take
    groups: int  # in its widest launch

    @in_ieee_mode  # Python's floats may be rounded to f32
    def packed(self) -> bytes:
        return struct.pack(self.layout, *self.items)

    @property
    def header(self) -> Header:
        return Header._make(self.items[: len(Header._fields)])


def contents_of(
    schedule: Schedule,
    slots: Sequence[str],
    hazards: Sequence[Hazard],
    kernels: Sequence[Loaded],
    station: Station,
    is_brief: bool,
) -> Contents:
    words = {WORKSPACE: VALUE_WORDS * len(slots), COUNTERS: VALUE_WORDS * (len(slots) + 1)}
    words |= {slot: VALUE_WORDS * place for place, slot in enumerate(slots)}  # a user's kernel may have those names
    borrowed, launches = (schedule.workspace_bytes, schedule.counter_bytes), schedule.launches
    items: list[Any] = [*Header(ctypes.addressof(station), len(slots), *borrowed, is_brief, len(hazards), len(kernels))]
    for read, written, *distances in hazards:
        items += words[read], words[written], *distances
    layout = f"={len(items)}q"
    for launch, (function, binary, _) in zip(launches, kernels, strict=True):
        block, constants, patches, maps = _block(binary.parameters, launch.arguments, words)
        size, shape = struct.calcsize(f"={block}"), (launch.groups, launch.kernel.threads, binary.shared_bytes)
        items += Command(function, *shape, launch.cluster, binary.starts_early, size, len(patches), len(maps))
        items += (*constants, *(item for each in (*patches, *maps) for item in each))
        layout += f"{len(Command._fields)}q{block}{-size % 8}x{len(patches) * len(Patch._fields)}q"
        layout += f"{len(Map._fields)}q{MAP_ARRAYS}" * len(maps)
    groups = launches[0].groups if len(launches) == 1 else max((each.groups for each in launches), default=1)
    return Contents(layout, items, tuple(kernels), sum(each.seconds for each in launches), groups)


def _block(
    parameters: Sequence[Parameter], arguments: Mapping[str, Argument], words: Mapping[str, int]
) -> tuple[str, list[Any], list[Patch], list[tuple[int, ...]]]:
    """The layout of a launch's arguments and what they start as, and all that each call adds to that."""
    layout, end, constants, patches, maps = "", 0, list[Any](), [], []
    for name, code, offset in parameters:
        argument, size = arguments[name], struct.calcsize(code)
        if isinstance(argument, Address):
            patches.append(Patch(offset, words[argument.slot], size))
            code, argument = "q", argument.offset
        elif isinstance(argument, Slot):
            assert code != "f", "a slot's number is passed as an f64, or as its bits"
            part = IMAGINARY if argument.part == "imag" else REAL if code == "d" else WHOLE
            patches.append(Patch(offset, words[argument.name] + part, size))
            argument = 0
        elif isinstance(argument, TensorMap):
            maps.append(_map(argument, offset, words[argument.address.slot]))
            argument = b""
        layout, end = f"{layout}{offset - end}x{code}" if offset > end else layout + code, offset + size
        constants.append(argument)
    return layout, constants, patches, maps


def _map(tensor: TensorMap, offset: int, word: int) -> tuple[int, ...]:
    element, rank = _TF32 if tensor.dtype is tf32 else _ELEMENTS[tensor.dtype.bits], len(tensor.sizes)
    fixed = Map(offset, word, tensor.address.offset, element, rank, _SWIZZLES[tensor.line_bytes])
    unused = (0,) * (MAP_RANK - rank)
    return *fixed, *tensor.sizes, *unused, *tensor.strides, 0, *unused, *tensor.box, *unused, *(1,) * MAP_RANK
