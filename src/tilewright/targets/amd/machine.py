"""The builder's operations, spelt for amdgcn."""

from typing import Literal

from llvmlite import ir

from tilewright.arrays.dtypes import DType, bf16, boolean, f16, f32, i32, u32, u64
from tilewright.builder import Builder, Machine, MatrixInstruction, Pointer, Space, Value
from tilewright.builder.fragments import ScaledInstruction
from tilewright.builder.machine import BufferRange, Coordinate, PairOperation, Scaled, StepWork, narrow_half, widen_half
from tilewright.builder.values import llvm_type
from tilewright.integers import ceil_div, next_power_of_two
from tilewright.targets.amd import buffers, entry, matrix_units
from tilewright.targets.amd.chips import AmdGpu

_ADDRESS_SPACES = {Space.GLOBAL: 1, Space.SHARED: 3}
_BYTE = ir.IntType(8)


def _intrinsic(k: Builder, name: str, dtype: DType, *operands: Value, width: int = 1) -> Value:
    called = k.call(f"llvm.amdgcn.{name}", llvm_type(dtype, width), [each.ir for each in operands])
    return Value(k, called, dtype, width)


class AmdMachine(Machine):
    index_type = i32

    def __init__(self, chip: AmdGpu) -> None:
        self.name, self.chip, self.wave_size, self.shared_bytes = chip.name, chip, chip.wave_size, chip.shared_bytes
        self.pair_types, self.has_direct_loads = chip.pair_types, chip.direct_loads

    def declare(self, module: ir.Module, name: str) -> ir.Function:
        return entry.declare_body(module, name)

    def finish(self, k: Builder) -> None:
        entry.finish_body(k)
        buffers.part_reads_from_direct_loads(k)

    def pointer_type(self, space: Space) -> ir.Type:
        if space is Space.CLUSTER:
            self.require_clusters()
        return ir.PointerType(addrspace=_ADDRESS_SPACES[space])

    def coordinate(self, k: Builder, which: Coordinate) -> Value:
        if which.startswith("cluster"):
            self.require_clusters()
        if which == "groups":
            return entry.group_count(k)
        return _intrinsic(k, "workgroup.id.x", i32) if which == "group" else self._thread(k)

    def _thread(self, k: Builder) -> Value:
        """Put together so that LLVM sees that the wave's number is the same in all lanes.

        What follows from it then stays in scalar registers, and a branch on it jumps. Otherwise it would only mask
        the lanes, and matrix instructions pay no heed to the mask.
        """
        if known := next((each for each in k.prologue.block.instructions if each.name == "thread"), None):
            return Value(k, known, i32)
        body, k.ir = k.ir, k.prologue
        wave, lane = divmod(_intrinsic(k, "workitem.id.x", i32), self.wave_size)
        wave = self.uniform(wave) & next_power_of_two(ceil_div(k.threads, self.wave_size)) - 1
        thread = wave * self.wave_size | lane
        thread.ir.name, k.ir = "thread", body
        return thread

    def shared_array(self, k: Builder, name: str, offset: int, size: int) -> ir.Value:
        """LDS is one array of a fixed size, from which LLVM knows how many waves share a CU's registers."""
        memory = k.module.globals.get("lds")
        if memory is None:
            memory = ir.GlobalVariable(k.module, ir.ArrayType(_BYTE, 0), "lds", addrspace=_ADDRESS_SPACES[Space.SHARED])
            memory.linkage, memory.align, memory.type = "internal", 16, self.pointer_type(Space.SHARED)
        memory.value_type = ir.ArrayType(_BYTE, max(memory.value_type.count, offset + size))
        return k.ir.gep(memory, [k.index(offset).ir], source_etype=_BYTE)

    def barrier(self, k: Builder) -> None:
        """s_barrier only makes waves wait for each other. The fences make it wait for their accesses too."""
        k.ir.fence("release", "workgroup")
        k.call("llvm.amdgcn.s.barrier", ir.VoidType(), [])
        k.ir.fence("acquire", "workgroup")

    def convert(self, value: Value, dtype: DType) -> Value | None:
        source = value.dtype
        if source is f16 and dtype is f32:
            return widen_half(value)
        if source is f32 and dtype is f16:
            return narrow_half(value)
        if source is f32 and dtype is bf16 and self.chip.rounds_to_bf16:
            return _round_to_bf16(value)
        if source in self.chip.fp8 and dtype is f32:
            return _widen_fp8(value)
        return None

    def estimate(self, function: Literal["exp2", "reciprocal"], value: Value) -> Value | None:
        name = "exp2.f32" if function == "exp2" else "rcp.f32"
        return value.k.vector([_intrinsic(value.k, name, f32, x) for x in value])

    def on_pairs(self, operation: PairOperation, *pairs: Value) -> Value | None:
        """Every chip has v_pk_add_f16 and its kin."""
        if pairs[0].dtype is not f16:
            return None
        k, halves = pairs[0].k, ir.VectorType(ir.HalfType(), 2)
        operands = [k.ir.bitcast(pair.ir, halves) for pair in pairs]
        if operation == "fma":
            result = k.call("llvm.fma.v2f16", halves, operands)
        else:
            result = getattr(k.ir, f"f{operation}")(*operands)
        return pairs[0].like(k.ir.bitcast(result, pairs[0].ir.type))

    def pin(self, value: Value) -> Value:
        """Each word passes through assembly that is empty, but that LLVM may not move."""
        k, word = value.k, llvm_type(u32)
        if value.dtype.bits * value.width % 32:
            return value
        nothing = ir.InlineAsm(ir.FunctionType(word, [word]), "", "=v,0", side_effect=True)
        words = [each.like(k.ir.call(nothing, [each.ir])) for each in value.parts.bitcast(u32)]
        return k.vector(words).bitcast(value.dtype)

    def load_from_buffer(self, buffer: BufferRange, offset: Value, where: Value, words: int) -> Value:
        return (buffers.load if self.chip.buffer_loads else super().load_from_buffer)(buffer, offset, where, words)

    def load_to_shared(self, target: Pointer, buffer: BufferRange, offset: Value, where: Value) -> None:
        (buffers.load_to_lds if self.has_direct_loads else super().load_to_shared)(target, buffer, offset, where)

    def await_direct_loads(self, k: Builder) -> None:
        buffers.await_loads(k)

    def load_transposed(self, run: Pointer) -> Value:
        return buffers.read_transposed(run) if self.has_direct_loads else super().load_transposed(run)

    def join_halves(self, first: Value, second: Value, are_high: Value) -> Value:
        """v_perm_b32 picks any four of eight bytes, and each lane may pick its own."""
        k = first.k
        return _intrinsic(k, "perm", u32, second, first, k.select(are_high, k.constant(0x07060302, u32), 0x05040100))

    def interleave(self, k: Builder, work: StepWork) -> None:
        buffers.interleave(k, work)

    def atomic_add(self, pointer: Pointer, value: Value) -> Value:
        """At the scope of the whole device, so that LLVM writes back and invalidates a chiplet's own L2."""
        scope = "agent" if pointer.space is Space.GLOBAL else "workgroup"
        return value.like(value.k.ir.atomic_rmw("add", pointer.ir, value.ir, f'syncscope("{scope}") acq_rel'))

    def exchange(self, value: Value, flip: int) -> Value:
        k = value.k

        def swap(word: Value) -> Value:
            if flip < 32:  # the pattern has five bits each to and, or and xor the lane's number with
                return _intrinsic(k, "ds.swizzle", u32, word, k.index(flip << 10 | 31))
            return self.read_lane(word, k.lane ^ flip)

        return k.vector([swap(word) for word in value.bitcast(u32)]).bitcast(value.dtype)

    def read_lane(self, word: Value, lane: Value) -> Value:
        """It goes through LDS's crossbar, so lanes are named by addresses of words."""
        return _intrinsic(word.k, "ds.bpermute", u32, lane.bitcast(u32) * 4, word.bitcast(u32)).bitcast(word.dtype)

    def uniform(self, word: Value) -> Value:
        return _intrinsic(word.k, "readfirstlane.i32", word.dtype, word)

    def any_lane(self, condition: Value) -> Value:
        mask = u64 if self.wave_size == 64 else u32
        return _intrinsic(condition.k, f"ballot.i{self.wave_size}", mask, condition) != 0

    def mma(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        if instruction not in self.chip.instructions:  # LLVM would end the process
            return super().mma(instruction, a, b, c)
        return matrix_units.multiply_add(instruction, a, b, c)

    def scaled_mma(self, instruction: ScaledInstruction, a: Scaled, b: Scaled, c: Value) -> Value:
        if not self.chip.has_scaled_mfma:
            return super().scaled_mma(instruction, a, b, c)
        return matrix_units.scaled_multiply_add(a, b, c)


def _round_to_bf16(value: Value) -> Value:
    emit, element = value.k.ir, matrix_units.BFLOAT
    narrow = element if value.width == 1 else ir.VectorType(element, value.width)
    return Value(value.k, emit.bitcast(emit.fptrunc(value.ir, narrow), llvm_type(bf16, value.width)), bf16, value.width)


def _widen_fp8(value: Value) -> Value:
    """One instruction converts the low or the high two bytes of a word."""
    k, name = value.k, f"cvt.pk.f32.{'fp8' if value.dtype.exponent_bits == 4 else 'bf8'}"
    pairs = []
    for first in range(0, value.width, 4):
        word = value.shuffle([min(first + more, value.width - 1) for more in range(4)]).bitcast(u32)
        pairs += [_intrinsic(k, name, f32, word, k.constant(half, boolean), width=2) for half in (0, 1)]
    return k.vector(pairs)[: value.width]
