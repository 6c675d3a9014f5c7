"""Tensors that TMA copies boxes of, and the mbarriers at which the copies are awaited."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.arrays.dtypes import u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.hopper.instructions import hopper_of


@dataclass(frozen=True)
class Mbarriers:
    """A phase ends when all arrivals, and all the bytes that they announced, are in."""

    first: Pointer
    count: int
    arrivals: int

    @classmethod
    def allocate(cls, k: Builder, name: str, count: int, arrivals: int) -> Mbarriers:
        return cls(k.shared(name, u64, count, align=8), count, arrivals)

    def initialise(self) -> None:
        """For one thread to call. Lanes could not share it out: the instruction takes one address a warp."""
        for index in range(self.count):
            hopper_of(self.first.k).initialise(self.first + index, self.arrivals)

    def wait(self, index: Value, parity: Value) -> None:
        """Wait for the phase of this parity to end. On a new barrier, parity 1 has just ended."""
        hopper_of(index.k).await_phase(self.first + index, parity)

    def arrive(self, index: Value, *, where: Value, rank: Value | None = None) -> None:
        """Arrive here, or at the same barrier of the cluster's workgroup `rank`."""
        hopper_of(index.k).arrive(self.first + index, where, rank)

    def arrive_expecting(self, index: Value, size: Value) -> None:
        hopper_of(index.k).arrive_expecting(self.first + index, size)


@dataclass(frozen=True)
class MappedTensor:
    """Reads past its edges give zeros, and writes there are dropped. A corner's innermost coordinate comes first."""

    record: Pointer

    @classmethod
    def argument(cls, k: Builder, name: str) -> MappedTensor:
        return cls(k.record(name, size=128, align=64))

    def prefetch_map(self) -> None:
        hopper_of(self.record.k).prefetch_map(self.record)

    def load(
        self, target: Pointer, corner: Sequence[Value], barrier: Pointer, *, to: Value | None = None, once: bool = False
    ) -> None:
        """Start copying a box to this workgroup, or by multicast to those whose ranks are the bits of `to`.

        Lines that are read only `once` are the first to leave L2.
        """
        hopper_of(target.k).load_box(target, self.record, corner, barrier, to, once)

    def store(self, source: Pointer, corner: Sequence[Value]) -> None:
        hopper_of(source.k).store_box(source, self.record, corner)
