"""What someone's kernel must get right before it is timed."""

from collections.abc import Callable
from math import nan, sqrt
from typing import Any, Literal

import numpy as np

from tilewright.arrays.dtypes import ARRAY_TYPES, DType, as_dtype, e2m1x2, f32, i4, nf4, u4, u8
from tilewright.bench.arena import Replica
from tilewright.bench.operands import Contender, OperandSet
from tilewright.bench.rig import Rig
from tilewright.check import Verdict, verify
from tilewright.check.judging import verify_whole_numbers
from tilewright.formats.array import QuantizedArray, parts_of
from tilewright.products.weights.quantized import Quantized

Data = Literal["the given data", "random data", "small integers"]
# The given data may be too kind, and rounding can hide one k among many; whole numbers hide nothing.
_TRIALS: tuple[tuple[Data, str], ...] = (
    ("the given data", ""),
    ("the given data", " when called again"),
    ("random data", ""),
    ("small integers", ""),
)
_PALETTE = 1 << 16
_ZERO = 2  # the zero point for small integers
_SIGNS = {e2m1x2: (2, 10), i4: (1, 15), nf4: (15, 0), u4: (3, 1), u8: (3, 1)}  # the codes of 1 and -1
_DEVIATIONS = 8  # times √K, beyond which no sum of random signs strays


def converted(operand: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(operand, QuantizedArray):
        return Quantized.unchecked(format=operand.format, **{name: convert(x) for name, x in parts_of(operand).items()})
    return convert(operand)


def replica_bytes(operand: Any) -> int:
    if isinstance(operand, QuantizedArray):
        return sum(map(replica_bytes, parts_of(operand).values()))
    return Replica.size_of(operand)


def _palette(dtype: DType, data: Data) -> np.ndarray[Any, Any]:
    """No small integer is zero, so that every k counts in every element."""
    random = np.random.default_rng(0)
    if signs := _SIGNS.get(dtype):
        held = [low | high << 4 for high in signs for low in signs] if dtype.is_packed else signs
        return np.array(held if data == "small integers" else range(256), np.uint8)
    if data == "small integers":
        return np.array([1, -1, 1j, -1j] if dtype.is_complex else [1, -1], dtype.numpy)
    if dtype.is_integer:
        return np.arange(-128, 128, dtype=np.int8)
    real, imaginary = random.standard_normal((2, _PALETTE))
    return np.array(real + 1j * imaginary if dtype.is_complex else real, dtype.numpy)


class Stand:
    """One set of arrays for a kernel to work on, and its trials there. The user's own are never handed over."""

    def __init__(self, rig: Rig, a: Any, b: Any, out: Any, options: dict[str, Any]) -> None:
        self._rig, self._options, self._out = rig, options, Replica(out, rig)
        self._codes = list[tuple[Replica, DType]]()
        self._others = list[tuple[Replica, np.ndarray[Any, Any] | None]]()  # each with its element for small integers
        self.operands = OperandSet(self._replicated(a), self._replicated(b), self._out.array)
        self.verdict: Verdict | None = None  # the last that failed, or that was on the given data
        self._fill("the given data")

    def fault_of(self, contender: Contender) -> str | None:
        """The first, if there is any. The stand is left with the given data."""
        call = contender(self.operands)
        fault = next(filter(None, (self.fault_in(call, data, occasion) for data, occasion in _TRIALS)), None)
        self._fill("the given data")
        return fault

    def fault_in(self, call: Callable[[], object], data: Data, occasion: str = "") -> str | None:
        x = self.operands
        self._fill(data)
        before = self._poisoned() + 0
        self._rig.wait()
        call()
        self._rig.wait()
        self._fill(data)  # again, so that a kernel gains nothing by changing its factors
        judge = verify_whole_numbers if data == "small integers" and self._sums_are_exact() else verify
        if not (verdict := judge(x.a, x.b, x.out, **self._options)) or data == "the given data":
            self.verdict = verdict
        if not verdict:
            return f"on {data}{occasion}, {verdict}"
        if (self._poisoned() != before).any():
            self.verdict = None
            return f"on {data}{occasion}, it wrote outside the elements of out"
        return None

    def _replicated(self, factor: Any) -> Any:
        if not isinstance(factor, QuantizedArray):
            self._codes.append((plain := Replica(factor, self._rig), plain.dtype))
            return plain.array
        format, parts = factor.format, {name: Replica(x, self._rig) for name, x in parts_of(factor).items()}
        self._codes.append((parts["data"], format.dtype))
        exact = {"scale": (1, format.scale_dtype), "zero": (_ZERO, format.zero_dtype), "tensor_scale": (1, f32)}
        for name, part in [*parts.items()][1:]:
            number, dtype = exact.get(name, (0, None))
            fields = np.full(part.dtype.size // dtype.size, number, dtype.numpy) if dtype else None
            self._others.append((part, None if fields is None else fields.view(part.dtype.numpy)))
        return Quantized.unchecked(format=format, **{name: part.array for name, part in parts.items()})

    def _fill(self, data: Data) -> None:
        for seed, (codes, dtype) in enumerate(self._codes, 1):
            if data == "the given data":
                codes.restore()
            else:
                codes.draw(_palette(dtype, data), seed)
        for part, element in self._others:
            if data == "small integers" and element is not None:
                part.draw(element, 0)
            else:
                part.restore()

    def _poisoned(self) -> Any:
        """Fills `out`, and returns the memory that holds it, margins and padding included."""
        dtype, out = self._out.dtype, self._out.array
        out[...] = -int(dtype.largest * 0.7) if dtype.is_integer else complex(nan, nan) if dtype.is_complex else nan
        return self._out.bytes

    def _sums_are_exact(self) -> bool:
        if (accumulate := self._options.get("accumulate")) is None:
            return True
        exact_up_to = 2 << as_dtype(accumulate, "accumulate", ARRAY_TYPES).fraction_bits
        depth = self.operands.a.shape[-1]
        return bool(min(depth, _DEVIATIONS * sqrt(depth)) <= exact_up_to)
