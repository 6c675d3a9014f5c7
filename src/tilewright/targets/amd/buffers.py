"""CDNA's buffer loads, into registers and into LDS, and their place among a step's other instructions."""

from enum import IntFlag

from llvmlite import ir

from tilewright.arrays.dtypes import u32, u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.machine import BUFFER_BYTES, BufferRange, StepWork
from tilewright.builder.values import llvm_type

_WORD, _LDS, _RESOURCE = ir.IntType(32), ir.PointerType(addrspace=3), ir.PointerType(addrspace=8)
_RAW_WORDS = 4 << 15  # a descriptor's last word: the data format is 32 bits, since 0 would mark it as unbound
_NO_GLOBAL_ACCESSES = 0x0F70  # vmcnt(0), with the other counters at their largest
_LOAD_TO_LDS, _READ_TRANSPOSED = "llvm.amdgcn.raw.ptr.buffer.load.lds", "llvm.amdgcn.ds.read.tr16.b64.v4i16"


class _Kind(IntFlag):
    """Of instruction, as LLVM's scheduler numbers them."""

    ARITHMETIC = 0x7
    MATRIX = 0x8
    GLOBAL = 0x10
    LDS = 0x80
    LDS_READ = 0x100
    LDS_WRITE = 0x200


def _address(buffer: BufferRange, offset: Value, where: Value) -> list[ir.Value]:
    """A descriptor, and a lane's offset in bytes. A lane that must not read gets one past the end, and so zeros."""
    k, (origin, size) = offset.k, buffer
    # A descriptor lies in scalar registers. Unless LLVM sees that all lanes agree, it loops over them.
    address = k.call("llvm.amdgcn.readfirstlane.p1", origin.ir.type, [origin.ir])
    size = size.like(k.call("llvm.amdgcn.readfirstlane.i32", _WORD, [(size * origin.dtype.size).ir]))
    fields = [address, ir.IntType(16)(0), size.bitcast(u32).to(u64).ir, _WORD(_RAW_WORDS)]
    descriptor = k.call("llvm.amdgcn.make.buffer.rsrc.p8.p1", _RESOURCE, fields)
    return [descriptor, k.select(where, offset.bitcast(u32) * origin.dtype.size, BUFFER_BYTES).ir]


def load(buffer: BufferRange, offset: Value, where: Value, words: int) -> Value:
    k, name = offset.k, f"llvm.amdgcn.raw.ptr.buffer.load.{f'v{words}' * (words > 1)}i32"
    loaded = k.call(name, llvm_type(u32, words), [*_address(buffer, offset, where), _WORD(0), _WORD(0)])
    # One counter serves all loads. Only if they keep their order can a wait for the oldest leave the others in flight.
    passing = _Kind.ARITHMETIC | _Kind.MATRIX | _Kind.LDS | _Kind.LDS_READ | _Kind.LDS_WRITE
    k.call("llvm.amdgcn.sched.barrier", ir.VoidType(), [_WORD(passing.value)])
    return Value(k, loaded, u32, words)


def load_to_lds(target: Pointer, buffer: BufferRange, offset: Value, where: Value) -> None:
    descriptor, lane = _address(buffer, offset, where)
    target.k.call(_LOAD_TO_LDS, ir.VoidType(), [descriptor, target.ir, _WORD(VECTOR_BYTES), lane, *[_WORD(0)] * 3])


def read_transposed(run: Pointer) -> Value:
    return Value(run.k, run.k.call(_READ_TRANSPOSED, llvm_type(run.dtype, 4), [run.ir]), run.dtype, 4)


def await_loads(k: Builder) -> None:
    """The one wait that is not left to LLVM.

    A fence should wait for loads into LDS. But LLVM 22 decides that when it first meets the fence, and so drops the
    wait at the top of a loop if none is in flight on the way in.
    """
    k.call("llvm.amdgcn.s.waitcnt", ir.VoidType(), [_WORD(_NO_GLOBAL_ACCESSES)])


def part_reads_from_direct_loads(k: Builder) -> None:
    """Tell LLVM that no access to LDS meets a direct load before a barrier. Else the first would wait for them all."""
    if _LOAD_TO_LDS not in k.module.globals:
        return
    domain = k.module.add_metadata(["LDS"])
    direct, others = (k.module.add_metadata([k.module.add_metadata([name, domain])]) for name in ("direct", "others"))
    for instruction in (each for block in k.function.blocks for each in block.instructions):
        callee, is_access = (
            getattr(getattr(instruction, "callee", None), "name", ""),
            instruction.opname in ("load", "store"),
        )
        if callee == _LOAD_TO_LDS:
            instruction.set_metadata("alias.scope", direct)
        elif callee == _READ_TRANSPOSED or (is_access and instruction.operands[-1].type == _LDS):
            instruction.set_metadata("alias.scope", others)
            instruction.set_metadata("noalias", direct)


def interleave(k: Builder, work: StepWork) -> None:
    """Left alone, LLVM puts every copy at the top of the step, where the matrix unit then waits for all of them."""

    def then(*groups: tuple[_Kind, int]) -> None:
        for kind, count in groups:
            k.call("llvm.amdgcn.sched.group.barrier", ir.VoidType(), [_WORD(kind.value), _WORD(count), _WORD(0)])

    if work.direct_copies:  # which must land within the step, and so start early
        then((_Kind.LDS_READ, work.fragments), *[(_Kind.MATRIX, 1), (_Kind.GLOBAL, 1)] * work.direct_copies)
    between = max(work.products // (len(work.staged_copies) + 1), 1)
    for stores, loads in work.staged_copies:
        then((_Kind.MATRIX, between), (_Kind.LDS_WRITE, stores), (_Kind.GLOBAL, loads))
