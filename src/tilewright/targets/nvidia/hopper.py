"""Hopper's own instructions: transaction barriers and the tensor copy engine (TMA)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.arrays.dtypes import boolean, u16, u32, u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.targets.nvidia.ptx import operand_list, ptx

WARP, WARPGROUP = 32, 128


def uniform(value: Value) -> Value:
    """Lane 0's value. This tells ptxas that the warp agrees, so that it can use the uniform registers."""
    return ptx(value.k, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", value, results=[value.dtype])[0]


def elect_one(k: Builder) -> Value:
    """True in one lane of the warp. Unlike a test of the lane's number, ptxas knows that it is just one."""
    return ptx(k, "elect.sync _|$0, -1;", results=[boolean])[0]


def sync_warp(k: Builder) -> None:
    ptx(k, "bar.warp.sync -1;")


def sync_first(k: Builder, threads: int) -> None:
    """A barrier for the first warps of a workgroup."""
    ptx(k, f"bar.sync 1, {threads};")


def sync_cluster_after_setup(k: Builder) -> None:
    """A cluster barrier that publishes only newly made transaction barriers, which spares a full fence."""
    ptx(k, "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


def keep_registers(k: Builder, count: int, *, more: bool) -> None:
    """Have each thread of the warpgroup give registers back to the multiprocessor, or take more."""
    ptx(k, f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")


def publish_to_copy_engine(k: Builder) -> None:
    """Order this thread's writes to shared memory before TMA's accesses."""
    ptx(k, "fence.proxy.async.shared::cta;")


def prefetch(place: Pointer) -> None:
    """Start bringing what lies around an address into L2."""
    ptx(place.k, "prefetch.global.L2 [$0];", place)


def load_acquiring(word: Pointer) -> Value:
    """What a word of global memory holds now. Later reads see all that its writers had written before it."""
    return ptx(word.k, f"ld.acquire.gpu.global.u{word.dtype.bits} $0, [$1];", word, results=[word.dtype])[0]


def store_where(wanted: Value, place: Pointer, value: Value) -> None:
    """Store 16 or 32 bits to global memory under a predicate, which compiles sooner than a branch around the store."""
    bits = value.dtype.bits
    ptx(place.k, f"@$0 st.global.b{bits} [$1], $2;", wanted, place, value.bitcast(u16 if bits == 16 else u32))


def store_blocks(row: Pointer, pairs: Sequence[Value], *, transpose: bool) -> None:
    """Store four 8x8 blocks of 16-bit elements, a pair of each from every lane. Lane i points to row i."""
    words, form = [pair.bitcast(u32) for pair in pairs], "x4.trans" if transpose else "x4"
    ptx(row.k, f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$0], {operand_list(1, 4)};", row, *words)


@dataclass(frozen=True)
class Barriers:
    """Transaction barriers. A phase ends when all arrivals, and all the bytes that they announced, are in."""

    first: Pointer
    count: int
    arrivals: int

    @classmethod
    def allocate(cls, k: Builder, name: str, count: int, arrivals: int) -> Barriers:
        return cls(k.shared(name, u64, count, align=8), count, arrivals)

    def initialise(self) -> None:
        """For one thread to call. Lanes could not share it out: the instruction takes one address a warp."""
        for index in range(self.count):
            ptx(self.first.k, f"mbarrier.init.shared::cta.b64 [$0], {self.arrivals};", self.first + index)

    def wait(self, index: Value, parity: Value) -> None:
        """Wait for the phase of this parity to end. On a new barrier, parity 1 has just ended."""
        text = """{ .reg .pred ended;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1; @!ended bra WAIT; }"""
        ptx(index.k, text, self.first + index, parity)

    def arrive(self, index: Value, *, where: Value, rank: Value | None = None) -> None:
        """Arrive here, or at the same barrier of the cluster's workgroup `rank`."""
        if rank is None:
            ptx(index.k, "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.first + index, where)
        else:
            text = """{ .reg .b32 there; @$1 mapa.shared::cluster.u32 there, $0, $2;
                @$1 mbarrier.arrive.shared::cluster.b64 _, [there]; }"""
            ptx(index.k, text, self.first + index, where, rank)

    def arrive_expecting(self, index: Value, size: Value) -> None:
        ptx(index.k, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.first + index, size)


@dataclass(frozen=True)
class MappedTensor:
    """A tensor that TMA moves boxes of. Reads past its edges give zeros, and writes there are dropped."""

    record: Pointer

    @classmethod
    def argument(cls, k: Builder, name: str) -> MappedTensor:
        return cls(k.record(name, size=128, align=64))

    def prefetch_map(self) -> None:
        ptx(self.record.k, "prefetch.tensormap [$0];", self.record)

    def load(
        self, target: Pointer, corner: Sequence[Value], landed: Pointer, *, to: Value | None = None, once: bool = False
    ) -> None:
        """Start copying the box at `corner` to this workgroup, or to those whose ranks are the bits of `to`.

        Lines that are read only `once` are the first to leave L2.
        """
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
        ptx(k, text, target, self.record, landed, *corner, *extras)

    def store(self, source: Pointer, corner: Sequence[Value]) -> None:
        text = f"""cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group
            [$0, {operand_list(2, len(corner))}], [$1]; cp.async.bulk.commit_group;"""
        ptx(source.k, text, self.record, source, *corner)


def await_stores(k: Builder, in_flight: int) -> None:
    """Wait until at most `in_flight` of this thread's TMA stores still have shared memory to read."""
    ptx(k, f"cp.async.bulk.wait_group.read {in_flight};")
