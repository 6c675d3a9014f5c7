"""MFMA and WMMA, as LLVM's intrinsics spell them."""

from llvmlite import ir

from tilewright.arrays.dtypes import bf16, e2m1, e2m3, e3m2, e4m3, e4m3fnuz, f16, f32, f64, i8, i32, i64, tf32, u8, u32
from tilewright.builder import MatrixInstruction, Value
from tilewright.builder.machine import Scaled
from tilewright.targets.amd.chips import SCALED_FORMATS

# By the operands' type and the depth. An intrinsic keeps the name that it had on the first chip with the instruction.
_MFMA = {
    (f16, 16): "f32.16x16x16f16",
    (f16, 32): "f32.16x16x32.f16",
    (bf16, 8): "f32.16x16x8bf16",
    (bf16, 16): "f32.16x16x16bf16.1k",
    (bf16, 32): "f32.16x16x32.bf16",
    (f32, 4): "f32.16x16x4f32",
    (tf32, 8): "f32.16x16x8.xf32",
    (f64, 4): "f64.16x16x4f64",
    (e4m3, 32): "f32.16x16x32.fp8.fp8",
    (e4m3fnuz, 32): "f32.16x16x32.fp8.fp8",
    (i8, 16): "i32.16x16x16i8",
    (i8, 32): "i32.16x16x32.i8",
    (i8, 64): "i32.16x16x64.i8",
}
_NO_BROADCAST = [ir.IntType(32)(0)] * 3  # cbsz, abid and blgp, which would let lanes read their neighbours' operands
_SIGNED, _WRAPPING = ir.IntType(1)(1), ir.IntType(1)(0)


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()


def multiply_add(instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
    return (_mfma if instruction.name.startswith("v_mfma") else _wmma)(instruction, a, b, c)


def _mfma(instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
    name = _MFMA[a.dtype, instruction.k]
    if a.dtype.size == 1:  # a lane's bytes travel as words, or eight of them as one integer
        a, b = (each.bitcast(i64 if each.width == 8 else i32) for each in (a, b))
    operands = [_typed(a), _typed(b)]
    if (a.dtype, instruction.k) == (bf16, 32):  # the one intrinsic that is newer than LLVM's own bfloat
        operands = [c.k.ir.bitcast(each, ir.VectorType(BFLOAT, a.width)) for each in operands]
    return c.like(c.k.call(f"llvm.amdgcn.mfma.{name}", c.ir.type, [*operands, c.ir, *_NO_BROADCAST]))


def scaled_multiply_add(a: Scaled, b: Scaled, c: Value) -> Value:
    word, (left, right) = ir.IntType(32), (_packed(codes) for codes, _ in (a, b))
    formats = [word(SCALED_FORMATS.index(codes.dtype.plain)) for codes, _ in (a, b)]
    scales = [each for _, scale in (a, b) for each in (word(0), scale.bitcast(u8).to(u32).ir)]  # in the lowest byte
    name = f"llvm.amdgcn.mfma.scale.f32.16x16x128.f8f6f4.v{left.width}i32.v{right.width}i32"
    return c.like(c.k.call(name, c.ir.type, [left.ir, right.ir, c.ir, *formats, *scales]))


def _packed(codes: Value) -> Value:
    """Words without a gap between the codes, the first lowest. Arrays give fp6, and some fp4, a byte for each."""
    words, bits = codes.bitcast(u32), {e2m1: 4, e2m3: 6, e3m2: 6}.get(codes.dtype)
    if bits is None:
        return words
    low = 0x00010001 * ((1 << bits) - 1)
    pairs = words & low | words >> 8 - bits & low << bits
    packed = [codes.k.constant(0, u32)] * bits
    for number, four in enumerate(pairs & 0xFFFF | pairs >> 16 << 2 * bits):
        index, shift = divmod(4 * bits * number, 32)
        packed[index] |= four << shift
        if shift + 4 * bits > 32:
            packed[index + 1] |= four >> 32 - shift
    return codes.k.vector(packed)


def _wmma(instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
    left, right = (_typed(each.bitcast(i32) if each.dtype.size == 1 else each) for each in (a, b))
    operands = [_SIGNED, left, _SIGNED, right, c.ir, _WRAPPING] if a.dtype is i8 else [left, right, c.ir]
    name = instruction.name.removeprefix("v_").replace("_", ".")
    overloads = ".".join(f"v{each.type.count}{each.type.element.intrinsic_name}" for each in (c.ir, left))
    return c.like(c.k.call(f"llvm.amdgcn.{name}.{overloads}", c.ir.type, operands))


def _typed(fragment: Value) -> ir.Value:
    """The builder holds narrow floats as integers, and so do the intrinsics, but for these two."""
    element = {f16: ir.HalfType(), tf32: ir.FloatType()}.get(fragment.dtype)
    return fragment.k.ir.bitcast(fragment.ir, ir.VectorType(element, fragment.width)) if element else fragment.ir
