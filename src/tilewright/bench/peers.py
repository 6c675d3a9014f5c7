"""What people would call instead, from NumPy. Each writes into `out`, so that none is charged for allocating."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench import memory
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.formats.format import WHOLE, Block

_NUMPY_ACTIVATIONS: dict[str, Callable[[Any], object]] = {
    "relu": lambda z: np.maximum(z, 0, out=z),
    "gelu_tanh": lambda z: np.multiply(z, 0.5 + 0.5 * np.tanh(0.7978845608 * z * (1 + 0.044715 * z * z)), out=z),
    "silu": lambda z: np.divide(z, 1 + np.exp(-z), out=z),
    "sigmoid": lambda z: np.divide(1, 1 + np.exp(-z), out=z),
}
_numpy_copy = partial(np.copyto, casting="unsafe")


def numpy_matmul(x: OperandSet) -> Call:
    terms = x.terms
    if not x.epilogue(x.c) and not any(terms.conjugated) and x.is_uniform:
        return partial(np.matmul, x.a, x.b, out=x.out)
    if terms.activation not in (None, *_NUMPY_ACTIVATIONS):
        raise ValueError(f"it has no {terms.activation}")
    if not x.is_uniform:
        widest = np.result_type(np.float32, *(each.dtype for each in (x.a, x.b, x.out) if each.itemsize >= 4))
        return through_casts(x, x.map(lambda array: array.astype(widest)), numpy_matmul, _numpy_copy)
    product = np.empty_like(x.out) if terms.beta else x.out

    @np.errstate(all="ignore")  # a sum in place may grow without bound as it is repeated
    def call() -> None:
        np.matmul(*x.factors(), out=product)
        if terms.alpha != 1:
            np.multiply(product, terms.alpha, out=product)
        if terms.beta:
            np.add(product, x.addend if terms.beta == 1 else terms.beta * x.addend, out=x.out)
        if x.bias is not None:
            np.add(x.out, x.bias, out=x.out)
        if terms.activation:
            _NUMPY_ACTIVATIONS[terms.activation](x.out)

    return call


def numpy_through_f32(x: OperandSet) -> Call:
    wide = x.map(lambda array: array.astype(np.float32))
    return through_casts(x, wide, numpy_matmul, _numpy_copy)


def through_casts(narrow: OperandSet, wide: OperandSet, peer: Contender, copy: Callable[[Any, Any], object]) -> Call:
    """Cast, scale, multiply and cast back. Scales are spread over their blocks beforehand."""
    multiply = peer(replace(wide, a_scale=None, b_scale=None, terms=replace(wide.terms, blocks=(None, None))))
    inputs = [(wide.a, narrow.a), (wide.b, narrow.b), (wide.addend, narrow.addend)]
    inputs = [(to, source) for to, source in inputs if to is not source]
    scaled = [
        (factor, _spread(scale, block, factor))
        for factor, scale, block in zip((wide.a, wide.b), wide.scales, wide.terms.blocks, strict=True)
        if block
    ]

    def call() -> None:
        for to, source in inputs:
            copy(to, source)
        for factor, scale in scaled:
            factor *= scale
        multiply()
        if wide.out is not narrow.out:
            copy(narrow.out, wide.out)

    return np.errstate(all="ignore")(call) if narrow.epilogue(narrow.c) else call  # scalars may overflow the result


def _spread(scale: Any, block: Block, factor: Any) -> Any:
    """So that it broadcasts to its factor."""
    sides = zip(factor.shape[-2:], block, strict=True)
    rows, columns = (np.arange(1) if side == WHOLE else np.arange(size) // side for size, side in sides)
    return (scale if isinstance(scale, np.ndarray) else scale.to(factor.dtype))[rows][:, columns]


def on_tensors(peer: Contender) -> Contender:
    """A torch peer, on the very memory of NumPy operands."""
    return lambda x: peer(x.map(memory.as_tensor))


def refusal(peer: Contender, x: OperandSet) -> str | None:
    try:
        peer(x)()
    except (RuntimeError, TypeError, ValueError) as error:
        return f"refused ({str(error).partition(chr(10))[0]})"
    return None
