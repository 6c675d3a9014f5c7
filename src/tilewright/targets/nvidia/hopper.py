"""Hopper's own instructions, spelt in PTX."""

from collections.abc import Sequence

from tilewright.arrays.dtypes import DType, boolean, u16, u32, u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.hopper.instructions import AccumulatorRegisters, Hopper
from tilewright.targets.nvidia.machine import NvidiaMachine
from tilewright.targets.nvidia.ptx import operand_list, ptx
from tilewright.targets.nvidia.wgmma import PtxAccumulator


class HopperMachine(NvidiaMachine, Hopper):
    has_early_starts = True

    def prefetch_bytes(self, place: Pointer, size: Value) -> None:
        ptx(place.k, "cp.async.bulk.prefetch.L2.global [$0], $1;", place, size)

    def await_earlier_kernels(self, k: Builder) -> None:
        ptx(k, "griddepcontrol.wait; griddepcontrol.launch_dependents;")
        k.starts_early = True

    def elect_one(self, k: Builder) -> Value:
        return ptx(k, "elect.sync _|$0, -1;", results=[boolean])[0]

    def sync_warp(self, k: Builder) -> None:
        ptx(k, "bar.warp.sync -1;")

    def named_barrier(self, k: Builder, number: int, threads: int) -> None:
        ptx(k, f"bar.sync {number};" if threads == k.threads else f"bar.sync {number}, {threads};")

    def keep_registers(self, k: Builder, count: int, *, more: bool) -> None:
        ptx(k, f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")

    def store_blocks(self, row: Pointer, pairs: Sequence[Value], *, transpose: bool) -> None:
        words, form = [pair.bitcast(u32) for pair in pairs], "x4.trans" if transpose else "x4"
        ptx(row.k, f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$0], {operand_list(1, 4)};", row, *words)

    def initialise(self, barrier: Pointer, arrivals: int) -> None:
        ptx(barrier.k, f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)

    def publish_mbarriers(self, k: Builder) -> None:
        ptx(k, "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def await_phase(self, barrier: Pointer, parity: Value) -> None:
        text = """{ .reg .pred ended;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; @!ended bra WAIT; }"""
        ptx(barrier.k, text, barrier, parity)

    def arrive(self, barrier: Pointer, where: Value, rank: Value | None) -> None:
        if rank is None:
            ptx(barrier.k, "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, where)
        else:
            text = """{ .reg .b32 there; @$1 mapa.shared::cluster.u32 there, $0, $2;
                @$1 mbarrier.arrive.shared::cluster.b64 _, [there]; }"""
            ptx(barrier.k, text, barrier, where, rank)

    def arrive_expecting(self, barrier: Pointer, size: Value) -> None:
        ptx(barrier.k, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, size)

    def arrive_after_copies(self, barrier: Pointer) -> None:
        ptx(barrier.k, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

    def prefetch_map(self, record: Pointer) -> None:
        ptx(record.k, "prefetch.tensormap [$0];", record)

    def load_box(
        self, target: Pointer, record: Pointer, corner: Sequence[Value], barrier: Pointer, to: Value | None, once: bool
    ) -> None:
        k, rank, extras = target.k, len(corner), list[Value]()
        text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        if to is not None:
            text += ".multicast::cluster"
            extras.append(to.to(u16))
        if once:
            text += ".L2::cache_hint"
            extras += ptx(k, "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", results=[u64], pure=True)
        rest = "".join(f", ${3 + rank + index}" for index in range(len(extras)))
        text += f" [$0], [$1, {operand_list(3, rank)}], [$2]{rest};"
        ptx(k, text, target, record, barrier, *corner, *extras)

    def store_box(self, source: Pointer, record: Pointer, corner: Sequence[Value]) -> None:
        text = f"""cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group
            [$0, {operand_list(2, len(corner))}], [$1]; cp.async.bulk.commit_group;"""
        ptx(source.k, text, record, source, *corner)

    def await_stores(self, k: Builder, in_flight: int) -> None:
        ptx(k, f"cp.async.bulk.wait_group.read {in_flight};")

    def fence_async_proxy(self, k: Builder) -> None:
        ptx(k, "fence.proxy.async.shared::cta;")

    def descriptor(self, low: Value, high: int) -> Value:
        return ptx(low.k, f"mov.b64 $0, {{$1, {high}}};", low, results=[u64], pure=True)[0]

    def advanced(self, descriptor: Value, count: Value, step: Value) -> Value:
        return ptx(count.k, "mad.wide.u32 $0, $1, $2, $3;", count, step, descriptor, results=[u64], pure=True)[0]

    def accumulator(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> AccumulatorRegisters:
        return PtxAccumulator(k, types, blocks, width)
