"""Conversions between number types.

A target converts narrow floats with its own instructions where it has them. Elsewhere integer operations
do it, since LLVM would call a run-time library that generated code is not linked against.
"""

from tilewright.arrays.dtypes import DType, e2m1, e8m0, f16, f32, f64, i32, tf32, u8, u16, u32, u64
from tilewright.builder.complex_numbers import convert as convert_complex
from tilewright.builder.values import KernelTypeError, Value, llvm_type

_F32_MAGNITUDE = 0x7FFF_FFFF
_F32_INFINITY = 0x7F80_0000
_F32_NAN = 0x7FC0_0000


def convert(value: Value, dtype: DType) -> Value:
    if value.dtype.is_complex or dtype.is_complex:
        return convert_complex(value, dtype)
    if (native := value.k.machine.convert(value, dtype)) is not None:
        return native
    if value.dtype.is_narrow:
        return _widen(value) if dtype is f32 else value.to(f32).to(dtype)
    if dtype.is_narrow:
        if value.dtype is f32:
            return _narrow(value, dtype)
        return (_round_to_odd(value) if value.dtype is f64 else value.to(f32)).to(dtype)
    if dtype.kind == "bool":
        return value != 0
    cast = getattr(value.k.ir, _cast_name(value.dtype, dtype))
    return Value(value.k, cast(value.ir, llvm_type(dtype, value.width)), dtype, value.width)


def rounded(value: Value, dtype: DType) -> Value:
    """As a result is stored: like `to`, but a float goes to the nearest small integer in range, and NaN to 0."""
    if not (value.dtype.is_float and dtype.is_integer):
        return value.to(dtype)
    k, rounder = value.k, 1.5 * 2.0**value.dtype.fraction_bits  # adding it leaves no place for a fraction
    clamped = k.minimum(k.maximum(k.select(value == value, value, 0), -dtype.largest - 1), dtype.largest)
    return (clamped + rounder - rounder).to(i32).to(dtype)


def saturated(value: Value, dtype: DType) -> Value:
    """Like `to`, but a float beyond an integer type's range becomes its nearest end, and NaN becomes 0."""
    if not (value.dtype.is_float and dtype.is_integer):
        return value.to(dtype)
    k, highest = value.k, int(dtype.largest)
    lowest = -highest - 1 if dtype.kind == "int" else 0
    is_over = value >= highest + 1.0
    inside = k.select((value == value) & ~is_over, k.maximum(value, lowest), 0)
    return k.select(is_over, highest, inside.to(dtype))


def rounded_at_random(value: Value, noise: Value, dtype: DType) -> Value:
    """One of the two neighbours in a narrow float type, each as often as it is near. `noise` is 64 random bits."""
    k, wide, word = value.k, value.dtype, u32 if value.dtype is f32 else u64
    exponent = value.bitcast(word) & ((1 << wide.exponent_bits) - 1) << wide.fraction_bits
    spacing = k.maximum(exponent.bitcast(wide), 2.0 ** (1 - dtype.exponent_bias)) * 2.0**-dtype.fraction_bits
    is_finite = abs(value) <= wide.largest
    steps = k.select(is_finite, abs(value) / spacing, 0)
    below = steps.to(i32).to(wide)
    goes_up = (noise >> 40).to(u32).to(wide) * 2.0**-24 < steps - below
    magnitude = k.select(goes_up, below + 1.0, below) * spacing
    return k.select(is_finite & (value != 0), k.select(value < 0, -magnitude, magnitude), value).to(dtype)


def unpack(pairs: Value, is_second: Value) -> Value:
    """Of each byte that holds two fp4 values, the one that `is_second` (0 or 1) names."""
    return ((pairs.bitcast(u8).to(u32) >> is_second.to(u32) * 4) & 15).to(u8).bitcast(e2m1)


def _cast_name(source: DType, target: DType) -> str:
    if source.is_float and target.is_float:
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if target.kind == "int" else "fptoui"
    if target.is_float:
        return "sitofp" if source.kind == "int" else "uitofp"
    if target.bits <= source.bits:
        return "trunc" if target.bits < source.bits else "bitcast"
    return "sext" if source.kind == "int" else "zext"


def _codes(dtype: DType) -> DType:
    return u8 if dtype.bits == 8 else u16


def _widen(value: Value) -> Value:
    """A narrow float as f32, exactly."""
    k, source = value.k, value.dtype
    if source is tf32:
        return value.bitcast(f32)
    bits, sign_place = value.bitcast(_codes(source)).to(u32), source.exponent_bits + source.fraction_bits
    shift, rebias = f32.fraction_bits - source.fraction_bits, f32.exponent_bias - source.exponent_bias
    if source is e8m0:  # its smallest value is a subnormal f32
        return k.select(bits == 0xFF, _F32_NAN, k.maximum(bits << shift, 1 << 22)).bitcast(f32)
    if rebias == 0:
        return (bits << shift).bitcast(f32)
    if source.bits == 8 and (source.exponent_bits < 5 or source.specials == "ieee"):
        return _widen_through_half(value)
    magnitude = bits & ((1 << sign_place) - 1)
    subnormal = magnitude.to(f32) * 2.0 ** (1 - source.exponent_bias - source.fraction_bits)
    result = (magnitude << shift) + (rebias << 23)
    result = k.select(magnitude >> source.fraction_bits == 0, subnormal.bitcast(u32), result)
    if source.specials == "ieee":
        result = k.select(magnitude > source.largest_code, result | _F32_INFINITY, result)
    else:
        result = k.select(bits == 1 << sign_place, _F32_NAN, result)
    return (result | ((bits >> sign_place) << 31)).bitcast(f32)


def _widen_through_half(value: Value) -> Value:
    """With its fields moved into an f16's, a small float is right but for its bias: subnormals too."""
    k, source = value.k, value.dtype
    code, sign_place = value.bitcast(u8).to(u16), source.exponent_bits + source.fraction_bits
    magnitude = code & ((1 << sign_place) - 1)
    half = magnitude << (f16.fraction_bits - source.fraction_bits) | (code >> sign_place) << 15
    if source.specials in ("fn", "fnuz"):
        half = k.select(magnitude > source.largest_code if source.specials == "fn" else code == 0x80, 0x7E00, half)
    return half.bitcast(f16).to(f32) * 2.0 ** (f16.exponent_bias - source.exponent_bias)


def _narrow(value: Value, target: DType) -> Value:
    """An f32 rounded to nearest with ties to even. Types of a byte saturate, and wider ones overflow to Inf."""
    if target is tf32:  # whose low bits are ignored, and may be all that tells a NaN from Inf
        return value.k.select(value == value, value.bitcast(u32), _F32_NAN).bitcast(tf32)
    if target is e8m0:
        raise KernelTypeError("an e8m0 scale is an exponent, which is not reached by rounding: bitcast a u8")
    k, bits, sign_place = value.k, value.bitcast(u32), target.exponent_bits + target.fraction_bits
    magnitude, sign = bits & _F32_MAGNITUDE, (bits >> 31) << sign_place
    code = _nearest_code(magnitude, target)
    signed = k.select(code == 0, 0, code | sign) if target.specials == "fnuz" else code | sign
    return k.select(magnitude > _F32_INFINITY, _nan(target, sign), signed).to(_codes(target)).bitcast(target)


def _nearest_code(magnitude: Value, target: DType) -> Value:
    """For the bits of an f32 without its sign."""
    k, shift, rebias = magnitude.k, f32.fraction_bits - target.fraction_bits, f32.exponent_bias - target.exponent_bias
    if rebias == 0:
        return (magnitude + ((magnitude >> shift) & 1) + ((1 << (shift - 1)) - 1)) >> shift
    limit, smallest_normal = target.largest_code + (target.bits > 8), (rebias + 1) << 23
    magnitude = k.minimum(magnitude, (limit << shift) + (rebias << 23))
    exponent = k.maximum(magnitude & _F32_INFINITY, smallest_normal)
    # Adding a number whose last place is the target's makes the adder round for us, subnormals too. That number's low
    # bits count the codes below this exponent, so those of the sum are the code.
    anchor = exponent + (exponent >> shift) + ((shift << 23) - (smallest_normal >> shift))
    return (magnitude.bitcast(f32) + anchor.bitcast(f32)).bitcast(u32) & ((1 << target.bits) - 1)


def _nan(dtype: DType, sign: Value) -> Value | int:
    """Types without a NaN get a zero of the other sign, as ml_dtypes gives them."""
    sign_bit = 1 << (dtype.exponent_bits + dtype.fraction_bits)
    if dtype.specials in ("fnuz", "none"):
        return sign_bit if dtype.specials == "fnuz" else sign ^ sign_bit
    return sign | (dtype.largest_code + 1) | 1 << (dtype.fraction_bits - 1)


def _round_to_odd(value: Value) -> Value:
    """An f64 as the f32 that rounds on to a narrower type just as the f64 itself would."""
    nearest = value.to(f32)
    restored = nearest.to(f64)
    truncated = nearest.bitcast(u32) - (abs(restored) > abs(value)).to(u32)
    return (truncated | (restored.bitcast(u64) != value.bitcast(u64)).to(u32)).bitcast(f32)
