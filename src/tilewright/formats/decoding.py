"""From codes to values, in a kernel. `code_values` serves any code anywhere, and a `Decoder` a GPU's inner loops."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, bf16, e2m1, e2m1x2, e4m3, e8m0, f16, f32, i4, i8, i32, nf4, u4, u8, u16, u32
from tilewright.builder import Builder, Value, halves
from tilewright.formats.format import CHUNK, NF4_LEVELS, interleaved_place

_BOTH = 0x0001_0001  # times 16 bits, it gives them in each half of a word
_UNSIGNED = {1: u8, 2: u16, 4: u32}


def field_of(elements: Value, places: Value, field: DType | None) -> Value:
    """What each element holds in a place, counted from its low end. Without a `field` type it holds packed codes."""
    bits = 4 if field is None else field.bits
    words = elements.bitcast(_UNSIGNED[elements.dtype.size]).to(u32) >> places.to(u32) * bits
    if field is None:
        return (words & 15).to(u8).bitcast(elements.dtype)
    return words.to(_UNSIGNED[field.size]).bitcast(field)


def code_values(codes: Value, dtype: DType) -> Value:
    """Of codes that are one to an element. One of a packed type lies in the low bits of its byte."""
    if not codes.dtype.is_packed:
        return codes.to(dtype)
    if codes.dtype is e2m1x2:
        return codes.bitcast(e2m1).to(dtype)
    k, numbers = codes.k, codes.bitcast(u8).to(i32)
    if codes.dtype is not nf4:
        return ((numbers ^ 8) - 8 if codes.dtype is i4 else numbers).to(dtype)
    levels = [k.constant(level, f32) for level in NF4_LEVELS]
    for bit in (1, 2, 4, 8):
        is_set = numbers & bit != 0
        levels = [k.select(is_set, odd, even) for even, odd in zip(levels[::2], levels[1::2], strict=True)]
    return levels[0].to(dtype)


class Qparams(NamedTuple):
    """One block's scale and zero point, as its `Decoder` applies them."""

    scale: Sequence[Value]  # a sum of pieces, the largest last; none if there is no scale
    zero: Value | None


class Decoder:
    """It gives `(code - zero) * scale`, rounded once to f16 or bf16, for two codes at a time.

    A code becomes an exact number by having its bits moved into a float's. The zero point comes off before the scale is
    applied, which keeps that step exact too. All the lanes of a wave must decode together.
    """

    def __init__(self, k: Builder, codes: DType, scale: DType | None, zero: DType | None, dtype: DType) -> None:
        self._k, self._codes, self._dtype = k, codes, dtype
        # bf16 holds whole numbers up to 256, and so the difference of two bytes of one type.
        is_whole = codes in (i4, u4) or (codes in (i8, u8) and (dtype is f16 or zero in (None, codes)))
        self._has_whole_zero = codes.plain.is_integer and codes is not nf4 and zero in (u8, i8)
        # An f16 scale is the sum of two bf16, and the smaller one's product with four bits is exact.
        self._splits_scale = (scale, dtype) == (f16, bf16) and codes in (i4, u4) and zero in (None, u8, i8)
        scale_fits = scale in (None, dtype, e4m3) or (scale, dtype) == (e8m0, bf16) or self._splits_scale
        self._stays_in_pairs = (
            (is_whole or codes is e2m1x2)
            and scale_fits
            and (zero is None or self._has_whole_zero)
            and dtype in k.machine.pair_types
        )
        self._exact = dtype if self._stays_in_pairs else f16
        if codes is nf4:  # each lane holds one entry of the table
            self._level = k.machine.pin(code_values((k.lane & 15).to(u8).bitcast(nf4), f32))

    def prepare(self, scales: Value | None, zeros: Value | None, blocks: int) -> list[Qparams]:
        """For so many blocks. Converting their scales together halves the instructions."""
        pieces = [] if scales is None else self._scale_pieces(scales)
        if zeros is not None:
            zeros = self._whole_numbers(zeros) if self._has_whole_zero else zeros.to(f32)
        return [
            Qparams([each[i].splat(2) for each in pieces], None if zeros is None else zeros[i].splat(2))
            for i in range(blocks)
        ]

    def _scale_pieces(self, scales: Value) -> list[Value]:
        k = self._k
        if not self._stays_in_pairs:
            return [scales.to(f32)]
        if scales.dtype is e8m0:  # whose least value is a subnormal. Its greatest code gives Inf, and Inf * 0 is NaN.
            powers = k.maximum(scales.bitcast(u8).to(u16) << 7, 1 << 6).bitcast(bf16)
            return [halves.compute("fma", powers, k.constant(0, bf16, powers.width), powers)]
        high = scales.to(self._dtype)
        if not self._splits_scale:
            return [high]
        rest = scales.to(f32) - high.to(f32)
        return [k.select(rest == rest, rest, 0).to(bf16), high]

    def _whole_numbers(self, zeros: Value) -> Value:
        """Zero points as what `_less_zero` subtracts."""
        if self._exact is f16:
            return (zeros.to(i32) + self._offset_bits).to(u16).bitcast(f16)
        return (zeros.to(f32) - 128 if self._codes is u8 else zeros.to(f32)).to(bf16)

    @property
    def _offset_bits(self) -> int:
        """Those of the float that code 0 becomes, whose last place is worth 1. Signed codes become unsigned."""
        exact = self._exact
        first = exact.exponent_bias + exact.fraction_bits << exact.fraction_bits
        # In f16 there is room below it for negative zero points.
        return first + (256 if exact is f16 else 0) + {i4: 8, i8: 128}.get(self._codes, 0)

    def _less_zero(self, word: Value, qparams: Qparams, *, is_high: bool = False) -> Value:
        """For a word with a whole code in the low bits of each half, or in f16 in the four bits above those."""
        k, exact, zero = self._k, self._exact, qparams.zero if self._has_whole_zero else None

        def number(mask: int, bits: int) -> Value:
            return k.machine.mask_and_flip(word, mask * _BOTH, bits * _BOTH).bitcast(exact)

        if exact is bf16 and not self._codes.is_packed:  # seven bits fill its fraction, and the eighth doubles 128
            numbers, offset = number(0x7F, 0x4300), number(0x80, 0x4380 if self._codes is u8 else 0x4300)
            zero = k.constant(-128, bf16, 2) if zero is None and self._codes is u8 else zero
        else:
            numbers = number(15 if self._codes.is_packed else 255, self._offset_bits)
            offset = k.constant(self._offset_bits * _BOTH, u32).bitcast(exact)
            if zero is not None and exact is f16:  # which holds the sum of the offset and the zero point
                offset, zero = zero, None
            if is_high:  # from 64 to 128, the fifth last place is worth 1
                numbers = number(0xF0, 0x5400 + (self._offset_bits & 15) * 16)
                offset = halves.compute("sub", offset, k.constant(1280 - 64, f16, 2))
        numbers = halves.compute("sub", numbers, offset)
        return numbers if zero is None else halves.compute("sub", numbers, zero)

    def nibbles(self, word: Value, place: int, qparams: Qparams) -> Value:
        """The values of the packed codes that lie `place` bits up in each half of a word."""
        k, exact = self._k, self._exact
        if self._codes is nf4:
            values = k.vector([k.machine.read_lane(self._level, (word >> place + up).to(i32)) for up in (0, 16)])
        elif self._codes is e2m1x2:  # as the low exponent bits and top fraction bit, they only lack the bias
            low = exact.fraction_bits - 1
            magnitudes = word << low - place if low >= place else word >> place - low
            bits = magnitudes & (7 << low) * _BOTH | word << 12 - place & 0x8000 * _BOTH
            bias = k.constant((2 * exact.exponent_bias - 1 << exact.fraction_bits) * _BOTH, u32)
            values = halves.compute("mul", bits.bitcast(exact), bias.bitcast(exact))
        else:
            is_high = exact is f16 and place % 8 == 4
            values = self._less_zero(word >> place - 4 * is_high, qparams, is_high=is_high)
        return self._scaled(values, qparams)

    def byte(self, byte: Value, qparams: Qparams) -> Value:
        """The values of the two packed codes in a byte, which comes as a word."""
        return self.nibbles(byte * 0x1001, 0, qparams)

    def bytes(self, word: Value, first: int, qparams: Qparams) -> Value:
        """The values of two neighbouring codes of a byte each."""
        codes = word.bitcast(self._codes)
        if codes.dtype.is_integer:
            spread = codes.shuffle([first, first, first + 1, first + 1]).bitcast(u32)
            return self._scaled(self._less_zero(spread, qparams), qparams)
        return self._scaled(codes[first : first + 2], qparams)

    def _scaled(self, values: Value, qparams: Qparams) -> Value:
        if self._stays_in_pairs:
            if not qparams.scale:
                return values
            product = halves.compute("mul", values, qparams.scale[0])
            return halves.compute("fma", values, qparams.scale[1], product) if self._splits_scale else product
        if qparams.zero is not None and not self._has_whole_zero:
            values = values.to(f32) - qparams.zero
        return (values.to(f32) * qparams.scale[0] if qparams.scale else values).to(self._dtype)

    def chunk(self, words: Value, blocks: Sequence[Qparams], *, is_interleaved: bool) -> list[Value]:
        """The pairs of values of 16 bytes of codes, in their order. The blocks share them out evenly."""
        count, pairs = CHUNK if self._codes.is_packed else CHUNK // 2, []
        for first in range(0, count, 2):
            qparams = blocks[first * len(blocks) // count]
            if is_interleaved:
                word, nibble = divmod(interleaved_place(first), 8)
                pairs.append(self.nibbles(words[word], 4 * nibble, qparams))
            elif self._codes.is_packed:
                pairs.append(self.byte(words.bitcast(u8)[first // 2].to(u32), qparams))
            else:
                pairs.append(self.bytes(words[first // 4], first % 4, qparams))
        return pairs
