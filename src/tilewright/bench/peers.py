"""What people would call instead. Each writes into `out`, so that none is charged for allocating."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import DType
from tilewright.arrays.scaled import WHOLE, Block
from tilewright.bench import memory
from tilewright.bench.operands import Call, Contender, OperandSet

_NUMPY_ACTIVATIONS: dict[str, Callable[[Any], object]] = {
    "relu": lambda z: np.maximum(z, 0, out=z),
    "gelu_tanh": lambda z: np.multiply(z, 0.5 + 0.5 * np.tanh(0.7978845608 * z * (1 + 0.044715 * z * z)), out=z),
    "silu": lambda z: np.divide(z, 1 + np.exp(-z), out=z),
    "sigmoid": lambda z: np.divide(1, 1 + np.exp(-z), out=z),
}
_numpy_copy = partial(np.copyto, casting="unsafe")


def numpy_matmul(x: OperandSet) -> Call:
    terms = x.terms
    if not x.epilogue(x.c) and not any(terms.conjugated) and _is_uniform(x):
        return partial(np.matmul, x.a, x.b, out=x.out)
    if terms.activation not in (None, *_NUMPY_ACTIVATIONS):
        raise ValueError(f"it has no {terms.activation}")
    if not _is_uniform(x):
        widest = np.result_type(np.float32, *(each.dtype for each in (x.a, x.b, x.out) if each.itemsize >= 4))
        return _through(x, x.map(lambda array: array.astype(widest)), numpy_matmul, _numpy_copy)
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


def torch_matmul(x: OperandSet) -> Call:
    """One call of the BLAS behind torch takes all that it can, and eager operations do the rest."""
    import torch

    terms, types, halves = x.terms, (x.a.dtype, x.b.dtype, x.out.dtype), (torch.float16, torch.bfloat16)
    widens = x.a.is_cuda and types in [(half, half, torch.float32) for half in halves] and not any(terms.blocks)
    if not _is_uniform(x) and not widens:
        widest = reduce(torch.promote_types, (each for each in types if each.itemsize >= 4), torch.float32)
        return _through(x, x.map(lambda array: array.to(widest)), torch_matmul, torch.Tensor.copy_)
    a, b = x.factors()
    if not x.epilogue(x.c) and not widens:
        return partial(torch.matmul, a, b, out=x.out)
    bias = None if x.bias is None else x.bias.to(x.out.dtype)
    if terms.beta or bias is None:
        addend, beta = x.addend if terms.beta else x.out, terms.beta
    else:
        addend, beta, bias = bias, 1, None
    multiply, wider = torch.baddbmm if a.ndim > 2 else torch.addmm, (x.out.dtype,) * widens
    steps: list[Call] = [partial(multiply, addend, a, b, *wider, alpha=terms.alpha, beta=beta, out=x.out)]
    if bias is not None:
        steps.append(partial(x.out.add_, bias))
    if terms.activation:
        name, _, form = terms.activation.partition("_")
        steps.append(partial(getattr(torch.ops.aten, f"{name}_"), x.out, **({"approximate": form} if form else {})))
    return lambda: [step() for step in steps]


def _is_uniform(x: OperandSet) -> bool:
    """Whether the matrices are of one type, and have no scales."""
    return not any(x.terms.blocks) and len({each.dtype for each in (x.a, x.b, x.c, x.out) if each is not None}) == 1


def eager_bias_gelu(x: OperandSet) -> Call:
    import torch

    gelu = torch.ops.aten.gelu_.default
    return lambda: gelu(torch.addmm(x.bias, x.a, x.b, out=x.out), approximate="tanh")


def cublaslt_bias_gelu(x: OperandSet) -> Call:
    import torch

    return partial(torch._addmm_activation, x.bias, x.a, x.b, use_gelu=True, out=x.out)


def scaled_mm(x: OperandSet, *, fast: bool) -> Call:
    import torch

    _refuse(x, *("bias",) if x.bias is None or x.bias.ndim == 1 else ())
    one = torch.ones((), dtype=torch.float32, device=x.a.device)
    scales = (one if each is None else each for each in x.scales)
    options = {"bias": x.bias, "out_dtype": x.out.dtype, "use_fast_accum": fast}
    return partial(torch._scaled_mm, x.a, x.b, *scales, **options, out=x.out)


def int_mm(x: OperandSet) -> Call:
    import torch

    _refuse(x)
    return partial(torch._int_mm, x.a, x.b, out=x.out)


def _refuse(x: OperandSet, *apart_from: str) -> None:
    if extras := [name for name in x.epilogue(x.c) if name not in apart_from]:
        raise ValueError(f"it takes no {extras[0]}")


def in_mode(math: str, peer: Contender) -> Contender:
    """A torch peer that may shorten f32 operands as far as a math mode allows."""
    import torch

    precision = {"tf32": "high", "bf16": "medium"}.get(math)

    def relaxed(call: Call) -> None:
        usual = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            call()
        finally:
            torch.set_float32_matmul_precision(usual)

    return (lambda x: partial(relaxed, peer(x))) if precision else peer


def numpy_through_f32(x: OperandSet) -> Call:
    wide = x.map(lambda array: array.astype(np.float32))
    return _through(x, wide, numpy_matmul, _numpy_copy)


def torch_through_f32(x: OperandSet) -> Call:
    return _through(x, x.map(lambda array: array.float()), torch_matmul, type(x.a).copy_)


def torch_through_bf16(x: OperandSet) -> Call:
    """For fp8, which bf16 holds exactly, and whose result is usually bf16 already."""
    return _through(x, replace(x, a=x.a.bfloat16(), b=x.b.bfloat16()), torch_matmul, type(x.a).copy_)


def _through(narrow: OperandSet, wide: OperandSet, peer: Contender, copy: Callable[[Any, Any], object]) -> Call:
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


def torch_has(dtype: DType) -> bool:
    import torch

    return hasattr(torch, dtype.long_name)


def on_tensors(peer: Contender) -> Contender:
    """A torch peer, on the very memory of NumPy operands."""
    return lambda x: peer(x.map(memory.as_tensor))
