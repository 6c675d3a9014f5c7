"""Kernels on a CPU: a workgroup is one work-item, and its shared memory is its thread's scratch."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from tilewright.arrays.dtypes import DType, f16, f32, i32, i64
from tilewright.builder import Builder, Machine, Space, Value
from tilewright.builder.machine import Coordinate, narrow_half, widen_half
from tilewright.targets.chips import Cpu
from tilewright.targets.llvm import annotate

SCRATCH_BYTES = 4 << 20


def return_if_cancelled(k: Builder) -> None:
    """For loops that may run long: Ctrl-C waits for every workgroup that has started."""
    flag = k.ir.load_atomic(k.function.args[4], "monotonic", 4, typ=ir.IntType(32))
    return_if(Value(k, flag, i32) != 0)


def return_if(condition: Value) -> None:
    """End this workgroup."""
    with (k := condition.k).when(condition):
        k.ir.ret_void()
        k.ir.position_at_end(k.function.append_basic_block())


@contextmanager
def rereading_arguments(k: Builder) -> Iterator[None]:
    """Arguments that the block asks for are read there. LLVM would hoist all that follows from them out of the loops,
    for every branch at once, and spill sums to keep it."""
    block, kind = k.argument_block, ir.FunctionType(ir.PointerType(), [ir.PointerType()])
    k.argument_block = k.ir.asm(kind, "", "=r,0", [block], side_effect=True)
    yield
    k.argument_block = block


class HostMachine(Machine):
    """Functions have the signature (arguments, scratch, group, groups, cancelled)."""

    wave_size, shared_bytes, index_type = 1, SCRATCH_BYTES, i64

    def __init__(self, chip: Cpu) -> None:
        self.name, self.chip = chip.name, chip

    def declare(self, module: ir.Module, name: str) -> ir.Function:
        pointer, count = ir.PointerType(), ir.IntType(64)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, pointer, count, count, pointer]), name)
        annotate(function.args[0], "noalias", "readonly")
        annotate(function.args[1], "noalias")
        bits = 8 * self.chip.vector_bytes
        # Without no-builtins LLVM turns loops into calls of memcpy and memset, which nothing links.
        annotate(function, "nounwind", '"no-builtins"', f'"prefer-vector-width"="{bits}"')
        return function

    def pointer_type(self, space: Space) -> ir.Type:
        return ir.PointerType()

    def coordinate(self, k: Builder, which: Coordinate) -> Value:
        if which in ("group", "groups"):
            return Value(k, k.function.args[2 if which == "group" else 3], i64)
        return k.index(0)

    def shared_array(self, k: Builder, name: str, offset: int, size: int) -> ir.Value:
        return k.ir.gep(k.function.args[1], [k.index(offset).ir], source_etype=ir.IntType(8))

    def barrier(self, k: Builder) -> None:
        """One work-item has nobody to wait for."""

    def convert(self, value: Value, dtype: DType) -> Value | None:
        if not self.chip.converts_f16 or {value.dtype, dtype} != {f16, f32}:
            return None
        return widen_half(value) if dtype is f32 else narrow_half(value)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return super().multiply_add(a, b, c) if self.chip.fma else a * b + c
