"""From codes to f32 in vector registers, for a quantised factor whose lines are contiguous along K.

The values are those of `Tensor.read`, bit for bit: `(code - zero) * scale`, with each step rounded to f32.
"""

from collections.abc import Iterator, Sequence
from math import gcd

from tilewright.arrays.dtypes import DType, e4m3, f16, f32, i4, i8, i16, nf4, u4, u8, u16, u32, u64
from tilewright.builder import Builder, Pointer, Value
from tilewright.formats.decoding import code_values, field_of
from tilewright.formats.format import CHUNK
from tilewright.kernels.cpu.qparams import LEAST_BLOCK, WideQparams, block_length
from tilewright.kernels.cpu.runs import interleave
from tilewright.matrix import Access
from tilewright.targets.chips import Cpu
from tilewright.targets.host.lookups import look_up_bytes, look_up_floats


class VectorDecoder:
    """It works on any instruction set, and its subclasses do better for packed codes on theirs."""

    order: tuple[int, ...] = ()  # of the values in each vector that `along` gives, if it is not that of k

    def __init__(self, lines: Access, lanes: int) -> None:
        self._lines, self._codes, self.lanes = lines, lines.dtype, lanes
        self.in_byte = lines.block[1]
        # So many codes of a chunk share a scale and a zero point.
        self.group = gcd(CHUNK, *(map(block_length, lines.qparams)))

    @property
    def cycles(self) -> float:
        """For one vector of values. A core starts two instructions a cycle on AVX-512's vectors, and else three."""
        codes = self._codes
        widening = 6 if codes in (i4, u4) else 30 if codes.is_packed else 2 if codes.is_integer else 9
        return (widening + len(self._lines.qparams)) / (2 if self.lanes == 16 else 3)

    @property
    def registers(self) -> int:
        """That each line holds while `along` is at work on it."""
        return 1 + len(self._lines.qparams) + (self._codes is nf4)

    def along(self, place: Pointer, groups: Sequence[WideQparams]) -> Iterator[Value]:
        """The vectors of a chunk of one line."""
        for first, levels in zip(range(0, CHUNK, self.lanes), self._levels_along(place), strict=True):
            yield groups[first // self.group].applied(levels)

    def _levels_along(self, place: Pointer) -> Iterator[Value]:
        for first in range(0, CHUNK, self.lanes):
            codes = (place + first // self.in_byte).load(self.lanes // self.in_byte)
            if self._codes.is_packed:
                codes = field_of(codes.repeat(2), place.k.constant([0, 1] * codes.width, u32), None)
            yield code_values(codes, f32)

    def across(self, words: Value) -> list[Value]:
        """Each lane has a word of its own line. For each place in the words, the levels of their codes."""
        bits = 8 // self.in_byte
        codes = ((words >> shift & (1 << bits) - 1).to(u8) for shift in range(0, 32, bits))
        return [code_values(each.bitcast(self._codes), f32) for each in codes]

    def _table(self, k: Builder) -> Value:
        return code_values(k.constant(range(16), u8).bitcast(self._codes), f32)


class FloatTableDecoder(VectorDecoder):
    """For AVX-512, where one vector holds the values of all 16 codes."""

    order = tuple(lane // 2 + lane % 2 * 8 for lane in range(16))

    @property
    def cycles(self) -> float:
        return (2 + len(self._lines.qparams) * self.lanes / self.group) / 2

    def along(self, place: Pointer, groups: Sequence[WideQparams]) -> Iterator[Value]:
        """Two words are broadcast, which takes a load alone. It is the table that is scaled, once for a group."""
        k = place.k
        for first in range(0, CHUNK, 16):
            words = (place + first // 2).cast(u64).load(align=1).splat(8).bitcast(u32)
            codes = words >> k.constant([each % 8 * 4 for each in self.order], u32)
            yield look_up_floats(groups[first // self.group].applied(self._table(k)), codes)

    def across(self, words: Value) -> list[Value]:
        return [look_up_floats(self._table(words.k), words >> shift) for shift in range(0, 32, 4)]


class ByteTableDecoder(VectorDecoder):
    """For AVX2. It looks up each byte of 32 values at once, and only nf4's have more than the two of a bf16."""

    order = (0, 2, 4, 6, 1, 3, 5, 7)

    @property
    def cycles(self) -> float:
        return (2.5 + (self._codes is nf4) + len(self._lines.qparams)) / 3

    def _levels_along(self, place: Pointer) -> Iterator[Value]:
        k, words = place.k, place.cast(u32).load(4, align=1)
        yield from self._look_up(k.vector([words, words]) >> k.constant([0] * 4 + [4] * 4, u32))

    def across(self, words: Value) -> list[Value]:
        turned = [half + 4 * word + byte for half in (0, 16) for byte in range(4) for word in range(4)]
        words = words.bitcast(u8).shuffle(turned).bitcast(u32)
        return [each for pair in zip(self._look_up(words), self._look_up(words >> 4), strict=True) for each in pair]

    def _look_up(self, words: Value) -> list[Value]:
        """By each byte's low four bits. Vector i has the values for word i of each half."""
        k, codes = words.k, words.bitcast(u8) & 15
        table, nothing = self._table(k).bitcast(u8), k.constant(0, u8, 32)
        planes = [look_up_bytes(table[i::4], codes) if i > 1 or self._codes is nf4 else nothing for i in range(4)]
        low, high = ([interleave(a, b, 16, i).bitcast(u16) for i in (0, 8)] for a, b in (planes[:2], planes[2:]))
        return [interleave(*pair, 8, start).bitcast(f32) for pair in zip(low, high, strict=True) for start in (0, 4)]


class E4m3Decoder(VectorDecoder):
    """It moves the codes' bits into f16s, which fill a vector twice as densely as f32s, and which the chip converts."""

    @property
    def cycles(self) -> float:
        return (5 + len(self._lines.qparams)) / 2

    def _levels_along(self, place: Pointer) -> Iterator[Value]:
        for first in range(0, CHUNK, 2 * self.lanes):
            yield from self._widened((place + first).load(2 * self.lanes))

    def across(self, words: Value) -> list[Value]:
        codes = words.bitcast(u8).shuffle([4 * word + byte for byte in range(4) for word in range(self.lanes)])
        return [*self._widened(codes[: 2 * self.lanes]), *self._widened(codes[2 * self.lanes :])]

    def _widened(self, codes: Value) -> Iterator[Value]:
        """The top bit of the exponent starts as a copy of the sign. Only NaN, being all ones, carries into it."""
        bits = codes.bitcast(i8).to(i16).bitcast(u16) << 7
        halves = (bits ^ (bits + 0x80 & 0x4000)).bitcast(f16)
        for half in (halves[: self.lanes], halves[self.lanes :]):
            yield half.to(f32) * 2.0 ** (f16.exponent_bias - e4m3.exponent_bias)


def decoder_for(b: Access, sums: DType, chip: Cpu) -> VectorDecoder | None:
    """None for a plain factor, and for one that is left to `Tensor.read`."""
    lines = b.transposed
    is_contiguous = lines.column_stride == 1 and lines.block[0] == 1 and not lines.is_interleaved
    if not (lines.is_encoded and is_contiguous and sums is f32) or any(each.field for each in lines.qparams):
        return None
    kind = VectorDecoder
    if lines.dtype.is_packed and "avx2" in chip.needs:
        kind = FloatTableDecoder if "avx512f" in chip.needs else ByteTableDecoder
    elif lines.dtype is e4m3 and chip.converts_f16:
        kind = E4m3Decoder
    decoder = kind(lines, chip.lanes(f32))
    return decoder if decoder.group >= LEAST_BLOCK else None
