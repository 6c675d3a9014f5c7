"""Finding out whether an instruction for bf16, which takes subnormal factors and sums as zero, would meet any.

If the last places of any two factors multiply to 2^-126 or more, every product and every rounded sum is a multiple of
2^-126, and so is zero or normal. vdpbf16ps then gives the bits of two FMAs, so a tile may take either way.
"""

from functools import reduce

from tilewright.arrays.dtypes import bf16, i32, u16
from tilewright.builder import Builder, Value
from tilewright.kernels.cpu.arithmetic import Words

_LEAST_EXPONENT_SUM = 2 * (bf16.exponent_bias + bf16.fraction_bits) - 126


class LeastExponent:
    """Of the nonzero values in the words that pass by, `width` at a time. It emits nothing unless they `may_flush`."""

    def __init__(self, k: Builder, words: Words, width: int) -> None:
        self._k, self._least = k, k.variable(k.constant(0xFFFF, u16, words.depth * width)) if words.may_flush else None

    def watch(self, words: Value) -> Value:
        """Doubling drops the sign, and taking one off makes zero the largest."""
        if self._least is not None:
            self._least.value = self._k.minimum(self._least.value, (words.bitcast(u16) << 1) + 0xFFFF)
        return words

    def biased(self) -> Value:
        """A power of two counts as the exponent below it."""
        assert self._least is not None
        least = self._least.value
        while least.width % 2 == 0:
            least = self._k.minimum(least[: least.width // 2], least[least.width // 2 :])
        return (reduce(self._k.minimum, least) >> 8).to(i32)


def would_flush(a: Value, b: Value) -> Value:
    """Given the least biased exponent of each factor."""
    return (a == 0) | (b == 0) | (a + b < _LEAST_EXPONENT_SUM)
