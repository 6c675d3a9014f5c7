"""The builder's operations, spelt as calls that the interpreter answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal
from urllib.parse import quote

from llvmlite import ir

from tilewright.arrays.dtypes import e2m1x2, i32, i64
from tilewright.builder import Builder, Machine, MatrixInstruction, Pointer, Space, Value
from tilewright.builder.conversions import unpack
from tilewright.builder.fragments import VECTOR_BYTES, ScaledInstruction
from tilewright.builder.machine import BufferRange, Coordinate, Scaled
from tilewright.builder.values import llvm_type
from tilewright.targets.chips import Gpu

VOID = ir.VoidType()
NAMED_BARRIERS = 16


def call(k: Builder, result: ir.Type, *words: object, operands: tuple[Value | Pointer, ...] = ()) -> ir.Value:
    """The callee's name carries what is known while generating: sim:operation:word:word."""
    return k.call(":".join(map(str, ("sim", *words))), result, [operand.ir for operand in operands])


def gate(k: Builder, name: str, *operands: Value | Pointer) -> None:
    """Wait until an operation says yes."""
    block = k.ir.append_basic_block()
    k.ir.branch(block)
    k.ir.position_at_end(block)
    call(k, VOID, name, operands=operands)


class SimulatedMachine(Machine):
    index_type = i32
    has_checks = True

    def __init__(self, chip: Gpu) -> None:
        self.name, self.chip, self.wave_size, self.shared_bytes = (chip.name, chip, chip.wave_size, chip.shared_bytes)
        self.has_async_copy, self.has_block_loads = chip.async_copy, chip.block_loads
        self.has_direct_loads = chip.direct_loads
        self.max_cluster, self.pair_types, self.has_early_starts = chip.max_cluster, chip.pair_types, chip.hopper

    def declare(self, module: ir.Module, name: str) -> ir.Function:
        return ir.Function(module, ir.FunctionType(VOID, [ir.PointerType()]), name)

    def pointer_type(self, space: Space) -> ir.Type:
        return ir.PointerType()

    def coordinate(self, k: Builder, which: Coordinate) -> Value:
        if which.startswith("cluster"):
            self.require_clusters()
        return Value(k, call(k, llvm_type(i32), "coordinate", which), i32)

    def shared_array(self, k: Builder, name: str, offset: int, size: int) -> ir.Value:
        return call(k, ir.PointerType(), "shared_array", name.replace(":", " "), offset, size)

    def barrier(self, k: Builder) -> None:
        self._barrier(k, "workgroup")

    def _barrier(self, k: Builder, scope: str, number: int = 0, count: int = 0, *, publish: bool = True) -> None:
        """Without a number, all must meet at this very place."""
        call(k, VOID, "barrier", scope, number or NAMED_BARRIERS + len(k.function.blocks), count, int(publish))
        gate(k, "until_released")

    def estimate(self, function: Literal["exp2", "reciprocal"], value: Value) -> Value:
        def flushed(x: Value) -> Value:
            return x.k.select(abs(x) < 2.0**-126, x * 0.0, x)

        return flushed(value.k.float_intrinsic("exp2", value) if function == "exp2" else 1.0 / flushed(value))

    def exchange(self, value: Value, flip: int) -> Value:
        return value.like(call(value.k, value.ir.type, "exchange", value.dtype, flip, operands=(value,)))

    def read_lane(self, word: Value, lane: Value) -> Value:
        return word.like(call(word.k, word.ir.type, "read_lane", word.dtype, operands=(word, lane)))

    def expect(self, condition: Value, complaint: Sequence[str | Value]) -> None:
        """The words are quoted, so that none of them can be taken for the mark that stands for a number."""
        words = "".join(
            quote(part, " ',()[]", errors="replace") if isinstance(part, str) else "#" for part in complaint
        )
        numbers = [part.to(i64) for part in complaint if isinstance(part, Value)]
        call(condition.k, VOID, "expect", words, operands=(condition, *numbers))

    def uniform(self, word: Value) -> Value:
        self.expect(self.read_lane(word, word.k.index(0)) == word, ["disagrees with its warp on a uniform value"])
        return word

    def any_lane(self, condition: Value) -> Value:
        return condition.like(call(condition.k, condition.ir.type, "any_lane", operands=(condition,)))

    def mma(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        if instruction not in self.chip.instructions:
            return super().mma(instruction, a, b, c)
        return c.like(call(c.k, c.ir.type, "mma", instruction.name, operands=(a, b, c)))

    def scaled_mma(self, instruction: ScaledInstruction, a: Scaled, b: Scaled, c: Value) -> Value:
        def one_to_a_byte(codes: Value) -> Value:
            is_second = c.k.constant([0, 1] * codes.width, i32)
            return unpack(codes.repeat(2), is_second) if codes.dtype is e2m1x2 else codes

        if instruction != self.chip.scaled_instruction_for(*instruction.operands):
            return super().scaled_mma(instruction, a, b, c)
        operands = one_to_a_byte(a[0]), a[1], one_to_a_byte(b[0]), b[1], c
        return c.like(call(c.k, c.ir.type, "scaled_mma", *instruction.operands, operands=operands))

    def load_to_shared(self, target: Pointer, buffer: BufferRange, offset: Value, where: Value) -> None:
        if not self.has_direct_loads:
            super().load_to_shared(target, buffer, offset, where)
        mine = target + target.k.lane * (VECTOR_BYTES // target.dtype.size)
        call(
            target.k,
            VOID,
            "copy_async",
            VECTOR_BYTES,
            operands=(mine, buffer.origin + offset, where & (offset < buffer.size)),
        )

    def await_direct_loads(self, k: Builder) -> None:
        self.commit_copies(k)
        self.await_copies(k, in_flight=0)

    def load_blocks(self, row: Pointer, count: int, transpose: bool) -> Value:
        if not self.has_block_loads:
            return super().load_blocks(row, count, transpose)
        result = llvm_type(row.dtype, 2 * count)
        loaded = call(row.k, result, "load_blocks", count, int(transpose), operands=(row,))
        return Value(row.k, loaded, row.dtype, 2 * count)

    def load_transposed(self, run: Pointer) -> Value:
        if not self.has_direct_loads:
            return super().load_transposed(run)
        return Value(run.k, call(run.k, llvm_type(run.dtype, 4), "load_transposed", operands=(run,)), run.dtype, 4)

    def copy_async(self, target: Pointer, source: Pointer, size: int, where: Value) -> None:
        if not self.has_async_copy or size not in (4, 8, 16):
            self.refuse(f"asynchronous copies of {size} bytes")
        call(target.k, VOID, "copy_async", size, operands=(target, source, where))

    def commit_copies(self, k: Builder) -> None:
        call(k, VOID, "commit_copies")

    def await_copies(self, k: Builder, in_flight: int) -> None:
        call(k, VOID, "await_copies", in_flight)

    def cluster_barrier(self, k: Builder, *, publish: bool) -> None:
        self.require_clusters()
        self._barrier(k, "cluster", publish=publish)

    def in_peer(self, pointer: Pointer, rank: Value) -> Pointer:
        self.require_clusters()
        there = call(pointer.k, ir.PointerType(), "in_peer", operands=(pointer, rank))
        return replace(pointer, ir=there, space=Space.CLUSTER)
