"""The builder's operations, spelt in PTX."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from llvmlite import ir

from tilewright.arrays.dtypes import DType, bf16, boolean, e4m3, e5m2, f16, f32, f64, i32, i64, u16, u32
from tilewright.builder import Builder, Machine, MatrixInstruction, Pointer, Space, Value
from tilewright.builder.machine import Coordinate, PairOperation, widen_half
from tilewright.targets.chips import Gpu
from tilewright.targets.llvm import annotate
from tilewright.targets.nvidia.ptx import operand_list, ptx

_ADDRESS_SPACES = {Space.GLOBAL: 1, Space.SHARED: 3, Space.CLUSTER: 7}
_SPECIAL_REGISTERS = {
    "thread": "tid.x",
    "group": "ctaid.x",
    "groups": "nctaid.x",
    "cluster_rank": "cluster.ctarank",
}


def _in_pairs(value: Value, dtype: DType, text: str, operands: Callable[[Value], tuple[Value, ...]]) -> Value:
    """Convert two elements with each instruction. An odd one out is paired with itself."""
    pairs = [value.shuffle([first, min(first + 1, value.width - 1)]) for first in range(0, value.width, 2)]
    word = u32 if dtype.bits == 16 else u16
    words = [ptx(value.k, text, *operands(pair), results=[word], pure=True)[0] for pair in pairs]
    return value.k.vector(words).bitcast(dtype)[: value.width]


class NvidiaMachine(Machine):
    index_type = i32
    has_async_copy = has_block_loads = True

    def __init__(self, chip: Gpu, ptx_version: int) -> None:
        self.name, self.chip, self.wave_size, self.shared_bytes = chip.name, chip, 32, chip.shared_bytes
        self.max_cluster, self._ptx_version = chip.max_cluster, ptx_version
        self.pair_types = chip.pair_types

    def declare(self, module: ir.Module, name: str) -> ir.Function:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), name)
        function.calling_convention = "ptx_kernel"
        return function

    def finish(self, k: Builder) -> None:
        # A grid constant is read where the driver put it, which is also where TMA needs its tensor maps.
        block = f"byval([{max(k.argument_bytes, 1)} x i8]) align 64"
        annotate(k.function.args[0], block, '"nvvm.grid_constant"')
        bounds = f'"nvvm.maxntid"="{k.threads}" "nvvm.minctasm"="{k.resident_groups}"'
        annotate(k.function, "convergent", "nounwind", '"no-builtins"', bounds)

    def close_loop(self, k: Builder, back_edge: ir.Instruction) -> None:
        """Stop ptxas from unrolling what the author chose to leave rolled."""
        loop = ir.MDValue(k.module, [], name=str(len(k.module.metadata)))
        loop.operands = (loop, k.module.add_metadata(["llvm.loop.unroll.disable"]))
        back_edge.set_metadata("llvm.loop", loop)

    def pointer_type(self, space: Space) -> ir.Type:
        return ir.PointerType(addrspace=_ADDRESS_SPACES[space])

    def coordinate(self, k: Builder, which: Coordinate) -> Value:
        if which.startswith("cluster"):
            self.require_clusters()
        return Value(k, k.call(f"llvm.nvvm.read.ptx.sreg.{_SPECIAL_REGISTERS[which]}", ir.IntType(32), []), i32)

    def shared_array(self, k: Builder, name: str, offset: int, size: int) -> ir.Value:
        memory = k.module.globals.get("shared_memory")
        if memory is None:
            memory = ir.GlobalVariable(k.module, ir.ArrayType(ir.IntType(8), 0), "shared_memory", addrspace=3)
            memory.linkage, memory.align, memory.type = "external", 1024, self.pointer_type(Space.SHARED)
        return k.ir.gep(memory, [k.index(offset).ir], source_etype=ir.IntType(8))

    def barrier(self, k: Builder) -> None:
        ptx(k, "bar.sync 0;")

    def convert(self, value: Value, dtype: DType) -> Value | None:
        source, fp8 = value.dtype, (e4m3, e5m2) if self.chip.converts_fp8 else ()
        if source is f16 and dtype is f32:
            return widen_half(value)
        if source is f32 and dtype in (f16, bf16, *fp8):
            text = f"cvt.rn{'.satfinite' * (dtype in fp8)}.{dtype}x2.f32 $0, $1, $2;"
            return _in_pairs(value, dtype, text, lambda pair: (pair[1], pair[0]))
        if source in fp8 and dtype in (f16, f32):
            text = f"cvt.rn.f16x2.{source}x2 $0, $1;"
            return _in_pairs(value, f16, text, lambda pair: (pair.bitcast(u16),)).to(dtype)
        return None

    def estimate(self, function: Literal["exp2", "reciprocal"], value: Value) -> Value | None:
        text = f"{'ex2' if function == 'exp2' else 'rcp'}.approx.ftz.f32 $0, $1;"
        return value.k.vector([ptx(value.k, text, x, results=[f32], pure=True)[0] for x in value])

    def on_pairs(self, operation: PairOperation, *pairs: Value) -> Value | None:
        k, dtype = pairs[0].k, pairs[0].dtype
        if dtype is bf16 and operation != "fma" and not self.chip.hopper:  # earlier chips have only the fused one
            a, b = pairs
            one, minus_one, minus_zero = (k.constant(code, u16, 2) for code in (0x3F80, 0xBF80, 0x8000))
            pairs = {"add": (a, one, b), "sub": (b, minus_one, a), "mul": (a, b, minus_zero)}[operation]
            operation = "fma"
        # Naming the rounding stops ptxas from fusing a product with the sum that follows it.
        text = f"{operation}.rn.{dtype}x2 $0, $1, $2{', $3' * (operation == 'fma')};"
        return ptx(k, text, *(pair.bitcast(u32) for pair in pairs), results=[u32], pure=True)[0].bitcast(dtype)

    def pin(self, value: Value) -> Value:
        return value.k.vector(ptx(value.k, "", updates=list(value.parts))).bitcast(value.dtype)

    def held(self, place: Pointer) -> Pointer:
        """ptxas does not look behind a shuffle."""
        k = place.k
        words = Value(k, k.ir.ptrtoint(place.ir, ir.IntType(64)), i64).bitcast(u32)
        address = k.vector([self.exchange(word, 0) for word in words]).bitcast(i64)
        return replace(place, ir=k.ir.inttoptr(address.ir, place.ir.type))

    def mask_and_flip(self, word: Value, mask: int, flip: int) -> Value:
        """Left to itself ptxas takes two instructions, so as to write both constants into them."""
        return ptx(word.k, f"lop3.b32 $0, $1, {mask}, {flip}, 0x6a;", word, results=[u32], pure=True)[0]

    def load_vector(self, place: Pointer, where: Value, hints: str = "") -> Value:
        k, text = place.k, f"@$4 ld.global{hints}.v4.b32 {operand_list(0, 4)}, [$5];"
        return k.vector(ptx(k, text, where, place, updates=[k.constant(0, u32)] * 4)).bitcast(place.dtype)

    def load_once(self, place: Pointer, where: Value) -> Value:
        return self.load_vector(place, where, ".L1::no_allocate.L2::128B")

    def atomic_add(self, pointer: Pointer, value: Value) -> Value:
        text = f"atom.acq_rel.gpu.{pointer.space.value}.add.u{value.dtype.bits} $0, [$1], $2;"
        return ptx(value.k, text, pointer, value, results=[value.dtype])[0]

    def load_acquiring(self, word: Pointer) -> Value:
        return ptx(word.k, f"ld.acquire.gpu.global.u{word.dtype.bits} $0, [$1];", word, results=[word.dtype])[0]

    def store_where(self, wanted: Value, place: Pointer, value: Value) -> None:
        bits = value.dtype.bits
        ptx(place.k, f"@$0 st.global.b{bits} [$1], $2;", wanted, place, value.bitcast(u16 if bits == 16 else u32))

    def prefetch_to_l2(self, place: Pointer) -> None:
        ptx(place.k, "prefetch.global.L2 [$0];", place)

    def exchange(self, value: Value, flip: int) -> Value:
        k, text = value.k, f"shfl.sync.bfly.b32 $0, $1, {flip}, 31, -1;"
        return k.vector([ptx(k, text, word, results=[u32])[0] for word in value.bitcast(u32)]).bitcast(value.dtype)

    def read_lane(self, word: Value, lane: Value) -> Value:
        return ptx(word.k, "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", word, lane, results=[word.dtype])[0]

    def uniform(self, word: Value) -> Value:
        return ptx(word.k, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", word, results=[word.dtype])[0]

    def any_lane(self, condition: Value) -> Value:
        return ptx(condition.k, "vote.sync.any.pred $0, $1, -1;", condition, results=[boolean])[0]

    def mma(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        if instruction not in self.chip.instructions:
            return super().mma(instruction, a, b, c)
        if instruction.operands[0] is not f64:
            a, b = a.bitcast(u32), b.bitcast(u32)
        sums = operand_list(0, c.width)
        left, right = operand_list(c.width, a.width), operand_list(c.width + a.width, b.width)
        text = f"mma.sync.aligned.{instruction.name} {sums}, {left}, {right}, {sums};"
        return c.k.vector(ptx(c.k, text, *a, *b, updates=list(c)))

    def load_blocks(self, row: Pointer, count: int, transpose: bool) -> Value:
        form = f"x{count}.trans" if transpose else f"x{count}"
        text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {operand_list(0, count)}, [${count}];"
        return row.k.vector(ptx(row.k, text, row, results=[u32] * count)).bitcast(row.dtype)

    def copy_async(self, target: Pointer, source: Pointer, size: int, where: Value) -> None:
        k, cache = target.k, "cg" if size == 16 else "ca"  # only whole 16 bytes may bypass the first level
        length = k.select(where, k.index(size), 0)
        ptx(k, f"cp.async.{cache}.shared.global.L2::128B [$0], [$1], {size}, $2;", target, source, length)

    def commit_copies(self, k: Builder) -> None:
        ptx(k, "cp.async.commit_group;")

    def await_copies(self, k: Builder, in_flight: int) -> None:
        ptx(k, f"cp.async.wait_group {in_flight};")

    def cluster_barrier(self, k: Builder, *, publish: bool) -> None:
        self.require_clusters()
        if publish:  # a fence for all of memory takes a trip to L2, which newer PTX can spare
            scope = "release.sync_restrict::shared::cta" if self._ptx_version >= 86 else "acq_rel"
            ptx(k, f"fence.{scope}.cluster;")
        ptx(k, "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")

    def in_peer(self, pointer: Pointer, rank: Value) -> Pointer:
        self.require_clusters()
        there = pointer.k.call("llvm.nvvm.mapa.shared.cluster", self.pointer_type(Space.CLUSTER), [pointer.ir, rank.ir])
        return replace(pointer, ir=there, space=Space.CLUSTER)
