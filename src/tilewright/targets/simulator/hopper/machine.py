"""Hopper's operations, spelt as calls that `SimulatedHopper` answers. Each carries its place in the generator."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from tilewright.arrays.dtypes import DType, accumulator_for, boolean, i64, u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.hopper.instructions import AccumulatorRegisters, Hopper, SharedOperand, Wgmma
from tilewright.builder.values import llvm_type
from tilewright.targets.simulator.machine import VOID, SimulatedMachine, call, gate

_PLUMBING = ("tilewright.builder", "tilewright.targets")


def _placed(name: str) -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals["__name__"].startswith(_PLUMBING):
        frame = frame.f_back
    assert frame
    return f"{name}@{quote(f'{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}', ' ')}"


def _run(k: Builder, name: str, *operands: Value | Pointer, words: Sequence[object] = ()) -> None:
    call(k, VOID, _placed(name), *words, operands=operands)


class SimulatedHopperMachine(SimulatedMachine, Hopper):
    def await_earlier_kernels(self, k: Builder) -> None:
        _run(k, "await_earlier_kernels")
        k.starts_early = True

    def elect_one(self, k: Builder) -> Value:
        return k.lane == 0

    def sync_warp(self, k: Builder) -> None:
        _run(k, "sync_warp")

    def named_barrier(self, k: Builder, number: int, threads: int) -> None:
        self._barrier(k, "workgroup", 1 + number, threads)

    def keep_registers(self, k: Builder, count: int, *, more: bool) -> None:
        """Registers are ptxas's to check."""

    def store_blocks(self, row: Pointer, pairs: Sequence[Value], *, transpose: bool) -> None:
        _run(row.k, "store_blocks", row, row.k.vector(pairs), words=[int(transpose)])

    def initialise(self, barrier: Pointer, arrivals: int) -> None:
        _run(barrier.k, "initialise", barrier, words=[arrivals])

    def publish_mbarriers(self, k: Builder) -> None:
        self._barrier(k, "cluster", publish=False)

    def await_phase(self, barrier: Pointer, parity: Value) -> None:
        gate(barrier.k, _placed("until_phase_ends"), barrier, parity)
        _run(barrier.k, "acquire", barrier, parity)

    def arrive(self, barrier: Pointer, where: Value, rank: Value | None) -> None:
        with barrier.k.when(where):
            _run(barrier.k, "arrive", barrier if rank is None else self.in_peer(barrier, rank), barrier.k.index(0))

    def arrive_expecting(self, barrier: Pointer, size: Value) -> None:
        _run(barrier.k, "arrive", barrier, size)

    def arrive_after_copies(self, barrier: Pointer) -> None:
        """The copies land at once, which no reader can tell: it is ordered behind them by the mbarrier alone."""
        k = barrier.k
        self.commit_copies(k)
        self.await_copies(k, in_flight=0)
        self.fence_async_proxy(k)
        self.sync_warp(k)
        _run(k, "arrive", barrier, k.index(0))

    def prefetch_bytes(self, place: Pointer, size: Value) -> None:
        is_aligned = (place.address(i64) | size.to(i64)) & 15 == 0
        self.expect(is_aligned & (size > 0), ["prefetches ", size, " bytes that are no aligned pieces of 16"])

    def prefetch_map(self, record: Pointer) -> None:
        """It has no effect but on time."""

    def load_box(
        self, target: Pointer, record: Pointer, corner: Sequence[Value], barrier: Pointer, to: Value | None, once: bool
    ) -> None:
        _run(target.k, "load_box", target, record, barrier, target.k.index(0 if to is None else to), *corner)

    def store_box(self, source: Pointer, record: Pointer, corner: Sequence[Value]) -> None:
        _run(source.k, "store_box", source, record, *corner)

    def await_stores(self, k: Builder, in_flight: int) -> None:
        _run(k, "await_stores", words=[in_flight])

    def fence_async_proxy(self, k: Builder) -> None:
        _run(k, "fence_async_proxy")

    def descriptor(self, low: Value, high: int) -> Value:
        return low.to(u64) | high << 32

    def advanced(self, descriptor: Value, count: Value, step: Value) -> Value:
        return descriptor + count.to(u64) * step.to(u64)

    def accumulator(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> AccumulatorRegisters:
        return _HeldByTheSimulator(k, types, blocks, width)


class _HeldByTheSimulator(AccumulatorRegisters):
    """So that it knows when the sums are touched."""

    def __init__(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> None:
        self._k, self._dtype, self._number = k, accumulator_for(*types), len(k.ir.function.blocks)
        self._number = self._number << 16 | len(k.ir.block.instructions)  # of this place, which is its own
        _run(k, "new_accumulator", words=[self._number, *types, blocks, width])

    def issue(self, batch: Sequence[Wgmma], width: int, adds: Value | None) -> None:
        self._issue(batch, self._k.index(width), adds)

    def issue_looped(
        self, batch: Sequence[Wgmma], widths: Sequence[int], choice: Value, turns: int, adds: Value
    ) -> None:
        self._k.machine.expect((choice >= 0) & (choice < len(widths)), ["jumps to a width that it does not have"])
        width = sum((choice == index).to(choice.dtype) * each for index, each in enumerate(widths))
        for turn in range(turns):
            self._issue(batch, self._k.index(width), adds, turn)

    def _issue(self, batch: Sequence[Wgmma], width: Value, adds: Value | None, turn: int = 0) -> None:
        k = self._k
        for block, a, b, is_first in batch:
            keeps = adds if is_first and turn == 0 else k.constant(1, boolean)
            ways = [
                ("turned" if x.is_transposed else "plain") if isinstance(x, SharedOperand) else "held" for x in (a, b)
            ]
            sides = [x.descriptor + turn * x.advance if isinstance(x, SharedOperand) else x for x in (a, b)]
            keeps = k.constant(0, boolean) if keeps is None else keeps
            _run(k, "wgmma", *sides, width, keeps, words=[self._number, block, *ways])
        _run(k, "commit_group")

    def await_groups(self, in_flight: int) -> None:
        _run(self._k, "await_groups", words=[in_flight])

    def reclaim(self) -> None:
        """Only a compiler needs telling."""

    def fragment(self, block: int, column: int) -> Value:
        sums = call(self._k, llvm_type(self._dtype, 4), _placed("read_sums"), self._number, block, column)
        return Value(self._k, sums, self._dtype, 4)
