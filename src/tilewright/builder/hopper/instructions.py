"""What a `Machine` for Hopper has besides. The card spells these in PTX, and the simulator runs them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Pointer, Value

WARP, WARPS, WARPGROUP = 32, 4, 128
WGMMA_M, WGMMA_K_BYTES = 64, 32
WGMMA_RATE = 2048  # multiply-adds of 16-bit operands that an SM finishes in a cycle


class SharedOperand(NamedTuple):
    descriptor: Value
    is_transposed: bool  # K is not contiguous, which only 16-bit types allow
    advance: int  # what a loop along K adds to the descriptor in each turn


class Wgmma(NamedTuple):
    """One instruction, which adds the product of 32 bytes along K to a block of 64 rows of sums."""

    block: int
    a: SharedOperand | Value  # or this warp's fragment
    b: SharedOperand
    is_first: bool  # so that it replaces the sums, unless its batch adds to them


class AccumulatorRegisters(ABC):
    """A warpgroup's `blocks` stacked tiles of 64 x `width` sums. Each batch starts with wgmma's fence."""

    @abstractmethod
    def issue(self, batch: Sequence[Wgmma], width: int, adds: Value | None) -> None:
        """Start a batch on the first `width` columns, and commit it as one group."""

    @abstractmethod
    def issue_looped(
        self, batch: Sequence[Wgmma], widths: Sequence[int], choice: Value, turns: int, adds: Value
    ) -> None:
        """Start a batch in each of so many turns along K, each a group of its own, at a width that it jumps to."""

    @abstractmethod
    def await_groups(self, in_flight: int) -> None: ...

    @abstractmethod
    def reclaim(self) -> None:
        """Take the registers back from the tensor cores, once no group is in flight."""

    @abstractmethod
    def fragment(self, block: int, column: int) -> Value:
        """This warp's 16x8 sums from a column on."""


class Hopper(ABC):
    """A `barrier` is the address of an mbarrier, and a `record` that of a tensor map."""

    # Warps

    @abstractmethod
    def elect_one(self, k: Builder) -> Value:
        """True in one lane of the warp. Unlike a test of the lane's number, ptxas knows that it is just one."""

    @abstractmethod
    def sync_warp(self, k: Builder) -> None: ...

    @abstractmethod
    def named_barrier(self, k: Builder, number: int, threads: int) -> None:
        """Wait until so many threads are at a barrier of this number, wherever in the kernel that is."""

    @abstractmethod
    def keep_registers(self, k: Builder, count: int, *, more: bool) -> None:
        """Have each thread of the warpgroup give registers back to the SM, or take more."""

    @abstractmethod
    def store_blocks(self, row: Pointer, pairs: Sequence[Value], *, transpose: bool) -> None:
        """stmatrix: four 8x8 blocks of 16-bit elements, a pair of each from every lane. Lane i points to row i."""

    # mbarriers

    @abstractmethod
    def initialise(self, barrier: Pointer, arrivals: int) -> None: ...

    @abstractmethod
    def publish_mbarriers(self, k: Builder) -> None:
        """A cluster barrier that publishes only new mbarriers, which spares a full fence."""

    @abstractmethod
    def await_phase(self, barrier: Pointer, parity: Value) -> None: ...

    @abstractmethod
    def arrive(self, barrier: Pointer, where: Value, rank: Value | None) -> None: ...

    @abstractmethod
    def arrive_expecting(self, barrier: Pointer, size: Value) -> None: ...

    @abstractmethod
    def arrive_after_copies(self, barrier: Pointer) -> None:
        """For a whole warp: each thread arrives once all that it has asked of `copy_async` has landed."""

    # TMA

    @abstractmethod
    def prefetch_map(self, record: Pointer) -> None: ...

    @abstractmethod
    def load_box(
        self, target: Pointer, record: Pointer, corner: Sequence[Value], barrier: Pointer, to: Value | None, once: bool
    ) -> None: ...

    @abstractmethod
    def store_box(self, source: Pointer, record: Pointer, corner: Sequence[Value]) -> None: ...

    @abstractmethod
    def await_stores(self, k: Builder, in_flight: int) -> None:
        """Wait until at most `in_flight` of this thread's TMA stores still have shared memory to read."""

    @abstractmethod
    def fence_async_proxy(self, k: Builder) -> None:
        """Order this thread's writes to shared memory before the accesses of TMA and wgmma."""

    # wgmma

    @abstractmethod
    def descriptor(self, low: Value, high: int) -> Value:
        """The 64 bits of two words, which the compiler cannot take apart again and rebuild in every step."""

    @abstractmethod
    def advanced(self, descriptor: Value, count: Value, step: Value) -> Value:
        """descriptor + count * step, unseen by the compiler, which would keep each offset of it in registers."""

    @abstractmethod
    def accumulator(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> AccumulatorRegisters:
        """It starts out holding anything."""


def hopper_of(k: Builder) -> Hopper:
    if not isinstance(k.machine, Hopper):
        k.machine.refuse("Hopper's instructions")
    return k.machine
