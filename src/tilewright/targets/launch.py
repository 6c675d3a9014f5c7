"""What kernel families hand to a target: kernels, and launches of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Machine, Program
from tilewright.float_mode import in_ieee_mode

# Slots that the target fills. Counters are zero when a launch starts, and the kernel leaves them so.
WORKSPACE, COUNTERS = "workspace", "counters"

# What one call puts in the slots: addresses and numbers. A plain NumPy array stands for its address.
Values: TypeAlias = tuple[Any, ...]
Launcher: TypeAlias = Callable[[Values, int], None]  # takes a call's values and its stream


@dataclass(frozen=True)
class KernelSpec:
    """A body, and all that it is specialised on: `body(builder, *facts)` emits it."""

    body: Callable[..., None]
    facts: tuple[Hashable, ...]  # frozen records whose repr tells them apart, since it keys the disk cache
    threads: int = 1

    @property
    def name(self) -> str:
        return self.body.__name__

    def __repr__(self) -> str:
        """It keys the disk cache, also where one kernel is a fact of another."""
        return f"{self.body.__module__}.{self.body.__qualname__}{self.facts!r} x{self.threads}"

    @in_ieee_mode
    def generate(self, machine: Machine) -> Program:
        k = Builder(machine, self.name, self.threads)
        self.body(k, *self.facts)
        return k.finish()


@dataclass(frozen=True)
class Slot:
    """An argument that is a number which each call supplies."""

    name: str
    part: Literal["real", "imag"] | None = None  # of a number that may be complex


class Table(NamedTuple):
    """Addresses in memory. The kernel adds `shift` bytes to each, and may touch the `span` around that."""

    entries: int
    shift: int
    span: tuple[int, int]


@dataclass(frozen=True)
class Address:
    """An argument that points `offset` bytes past the address which each call supplies in `slot`."""

    slot: str
    offset: int
    span: tuple[int, int]  # the bytes around it that the kernel may touch, as a half-open range
    table: Table | None = None  # if it points to addresses


@dataclass(frozen=True)
class TensorMap:
    """An argument that describes a tensor to Hopper's copy engine. Innermost dimension first."""

    address: Address
    dtype: DType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the innermost dimension
    box: tuple[int, ...]  # what one copy moves
    line_bytes: int  # that each of its lines takes in shared memory, which sets the swizzle; 0 for none
    is_ragged: bool = False  # its sizes reach past its array, and the corners of its boxes keep them inside


Argument: TypeAlias = int | float | bytes | Slot | Address | TensorMap


@dataclass(frozen=True)
class Launch:
    kernel: KernelSpec
    groups: int
    arguments: Mapping[str, Argument]  # may hold more than the kernel asks for
    cluster: int = 1
    seconds: float = math.inf  # that one thread of a CPU would take, if it is known: it decides whether others help


@dataclass(frozen=True)
class Schedule:
    """Launches that run one after another, and the memory that they borrow."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    counter_bytes: int = 0

    @classmethod
    def of(cls, *parts: Schedule) -> Schedule:
        """One after another, all borrowing the same memory."""
        workspace = max((part.workspace_bytes for part in parts), default=0)
        counters = max((part.counter_bytes for part in parts), default=0)
        return cls(tuple(launch for part in parts for launch in part.launches), workspace, counters)

    def moved(self, places: Mapping[str, tuple[str, int]]) -> Schedule:
        """With each of these slots as another, from so many bytes on."""

        def move(argument: Any) -> Any:
            match argument:
                case TensorMap(address):
                    return replace(argument, address=move(address))
                case Address(slot, offset) if slot in places:
                    return replace(argument, slot=places[slot][0], offset=offset + places[slot][1])
            return argument

        launches = (replace(x, arguments={name: move(y) for name, y in x.arguments.items()}) for x in self.launches)
        return replace(self, launches=(*launches,))


class Hazard(NamedTuple):
    """The open range of distances, from a slot that is written to another, at which their arrays overlap."""

    read: str
    written: str
    low: int
    high: int
    harmless: int  # a distance at which each element is read before it is written; `low` if there is none

    @classmethod
    def between(
        cls, read: str, its_span: tuple[int, int], written: str, span: tuple[int, int], *, in_step: bool = False
    ) -> Hazard:
        low = span[0] - its_span[1]
        return cls(read, written, low, span[1] - its_span[0], 0 if in_step else low)


def plain(values: Values) -> Values:
    """With nothing but addresses and numbers."""
    return tuple(each.ctypes.data if isinstance(each, np.ndarray) else each for each in values)
