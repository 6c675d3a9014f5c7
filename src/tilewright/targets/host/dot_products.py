"""Dot-product instructions. Each 32-bit lane multiplies a few neighbours and adds the products to its sum."""

from dataclasses import dataclass

from llvmlite import ir

from tilewright.arrays.dtypes import DType, bf16, f32, i8, i16
from tilewright.builder import Value
from tilewright.builder.values import add, llvm_type


@dataclass(frozen=True)
class DotInstruction:
    name: str
    operand: DType
    intrinsic: str
    accumulates: bool = True  # if not, an addition follows it
    unsigned_left: bool = False

    def multiply_add(self, left: Value, right: Value, sums: Value) -> Value:
        """The factors are vectors of words, with a lane for each sum."""
        k, factors = sums.k, [operand_vector(each, self.operand) for each in (left, right)]
        if self.accumulates:
            return sums.like(k.call(self.intrinsic, sums.ir.type, [sums.ir, *factors]))
        return add(sums, sums.like(k.call(self.intrinsic, sums.ir.type, factors)))


def operand_vector(words: Value, operand: DType) -> ir.Value:
    """As an intrinsic takes it."""
    count = words.width * words.dtype.size // operand.size
    return words.k.ir.bitcast(words.ir, ir.VectorType(_BFLOAT if operand is bf16 else llvm_type(operand), count))


def multiply_add_keeping_subnormals(left: Value, right: Value, sums: Value) -> Value:
    """What vdpbf16ps does, in its order, but for the flushing."""
    sums = sums.k.fma((left & 0xFFFF_0000).bitcast(f32), (right & 0xFFFF_0000).bitcast(f32), sums)
    return sums.k.fma((left << 16).bitcast(f32), (right << 16).bitcast(f32), sums)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()

BF16_512 = DotInstruction("vdpbf16ps", bf16, "llvm.x86.avx512bf16.dpbf16ps.512")
VNNI_512 = DotInstruction("vpdpbusd", i8, "llvm.x86.avx512.vpdpbusd.512", unsigned_left=True)
VNNI_256 = DotInstruction("vpdpbusd", i8, "llvm.x86.avx512.vpdpbusd.256", unsigned_left=True)
SDOT = DotInstruction("sdot", i8, "llvm.aarch64.neon.sdot.v4i32.v16i8")
PAIRS_512 = DotInstruction("vpmaddwd", i16, "llvm.x86.avx512.pmaddw.d.512", accumulates=False)
PAIRS_256 = DotInstruction("vpmaddwd", i16, "llvm.x86.avx2.pmadd.wd", accumulates=False)
PAIRS_128 = DotInstruction("pmaddwd", i16, "llvm.x86.sse2.pmadd.wd", accumulates=False)
