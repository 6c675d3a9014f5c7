"""`Quantized` and `prepack`."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np

from tilewright.arrays.transfer import beside, on_device
from tilewright.formats.array import QuantizedArray, parts_of
from tilewright.formats.parts import checked_order, checked_parts
from tilewright.products.matmul import matmul
from tilewright.products.weights.ops import DequantizeOp, PrepackOp, UnpackOp
from tilewright.runtime.dispatch import describe, run
from tilewright.targets.chips import Cpu


class Quantized(QuantizedArray):
    """Narrow codes that stand for `(code - zero) * scale * tensor_scale`. An operand of `matmul`.

    Args:
        data: An array of int8, fp8, fp6 or fp4 codes; or of uint8, which holds those that `dtype` names.
        scale: An array of the same library, with an element for each block. uint8 holds e8m0.
        block: The rows and columns that share a scale, with -1 for a whole axis; None if there is a single scale.
        dtype: The codes in uint8 data. "i4", "u4", "nf4" and "e2m1x2" are two to a byte, the first in its low bits,
            and "u8" and the others one. Under e8m0 or e4m3 scales it may be left out for "e2m1x2".
        packed_axis: The axis along which codes of four bits pair up: -1 or -2.
        zero: Zero points for integer codes, shaped like `scale`. Unsigned codes need them.
        tensor_scale: A number, or an array with one for the whole or for each matrix of a batch.
    """

    def dequantize(self, dtype: Any = "f32", *, target: str | None = None, stream: Any = None) -> Any:
        """The values, as a new array of f16, bf16, f32 or f64. `target` and `stream` are as for `matmul`."""
        return run(DequantizeOp, {"q": self}, (), (target, dtype), stream)

    def unpack(self, *, target: str | None = None, stream: Any = None) -> Quantized:
        """The weight that was prepacked, bit for bit, and so without the `order`. Any other array is its own."""
        if (prepacking := self.format.prepacking) is None:
            return self
        if prepacking.is_transposed:
            return self.T.unpack(target=target, stream=stream).T
        return self.unchecked(**run(UnpackOp, {"q": self}, (), (target,), stream), tensor_scale=self.tensor_scale)

    def to(self, device: Any) -> Quantized:
        """On a device that its library names so; itself if it is there. A prepacked weight is laid out anew."""
        if on_device(self.scale, device) is self.scale:
            return self
        parts, facts = portable(self)
        return restored({name: on_device(part, device) for name, part in parts.items()}, facts)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Without it, a tensor's `@` takes 20 µs to raise an error before it leaves the product to `__rmatmul__`."""
        return matmul(*args) if function.__name__ in ("matmul", "__matmul__") and not kwargs else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, portable(self)

    def __copy__(self) -> Quantized:
        return self.unchecked(format=self.format, **parts_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Quantized:
        return self.unchecked(format=self.format, **deepcopy(parts_of(self), memo))


def prepack(q: Quantized, *, order: Any = None, target: str | None = None, stream: Any = None) -> Quantized:
    """A copy of the weight `q` [..., N, K] that is laid out for the kernels of its device, for `matmul(x, p.T)`.

    Args:
        q: A `Quantized` with any strides. One that is already prepacked for the target is returned as it is.
        order: A permutation of K, as an array or a list: column j of `q` meets column `order[j]` of `x`.
        target, stream: As for `matmul`.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"prepack takes a tw.Quantized, not {type(q).__name__}: make one with tw.quantize")
    if q.ndim < 2:
        raise ValueError(f"prepack takes a weight of shape [..., N, K], not {q.shape}")
    if prepacking := q.format.prepacking:
        if order is not None and (q.order is not None or prepacking.is_transposed):
            raise ValueError("this weight is already prepacked: for another order, prepack its unpack()")
        if prepacking.is_transposed:
            return q if (upright := prepack(turned := q.T, target=target, stream=stream)) is turned else upright.T
        if order is None and (target is None or _is_laid_out_for(q, target, stream)):
            return q
        q, order = q.unpack(target=target, stream=stream), q.order if order is None else order
    if order is not None:
        order = checked_order(order, q.shape[-1])
        order = None if np.array_equal(order, np.arange(order.size)) else beside(order, q.data)
    return q.unchecked(**run(PrepackOp, {"q": q}, (), (target,), stream), tensor_scale=q.tensor_scale, order=order)


def _is_laid_out_for(q: Quantized, target: str, stream: Any) -> bool:
    return q.format.is_prepacked != isinstance(describe(UnpackOp, {"q": q}, (target,), stream).target.chip, Cpu)


def portable(q: Quantized) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its arrays as the constructor takes them, and all else as JSON holds it. Neither depends on the version."""
    prepacking = q.format.prepacking
    is_transposed = bool(prepacking and prepacking.is_transposed)
    plain = (q.T if is_transposed else q).unpack()
    facts = {"dtype": plain.dtype, "block": plain.block, "packed_axis": plain.packed_axis}
    facts |= {"scale_dtype": q.format.scale_dtype.name, "prepack": q.is_prepacked, "transpose": is_transposed}
    return parts_of(plain) | ({} if q.order is None else {"order": q.order}), facts


def restored(parts: dict[str, Any], facts: dict[str, Any]) -> Quantized:
    """From what `portable` gives. Pickles name this function."""
    layout = facts["block"], facts["dtype"], facts["packed_axis"], parts.get("zero"), parts.get("tensor_scale")
    q = Quantized.unchecked(**checked_parts(parts["data"], parts["scale"], *layout, facts["scale_dtype"]))
    q = prepack(q, order=parts.get("order")) if facts["prepack"] or "order" in parts else q
    return q.T if facts["transpose"] else q
