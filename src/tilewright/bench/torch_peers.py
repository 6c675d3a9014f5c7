"""What people would call instead, from torch. Importing this imports torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from tilewright.arrays.dtypes import i8
from tilewright.bench.case import Case
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.peers import on_tensors, through_casts

_compiled = cache(lambda function: torch.compile(function, dynamic=False))


def on_gpu(case: Case, math: str, vendor: Callable[[Contender, str], dict[str, Contender]]) -> dict[str, Contender]:
    """`vendor` is `Rig.vendor_peers`."""
    if case.element is i8:
        return {"_int_mm": int_mm, **vendor(through_f32, " f32")}
    if case.element.size == 1:
        return {"_scaled_mm": partial(scaled_mm, fast=math == "fast"), **vendor(through_bf16, " bf16")}
    found = vendor(matmul, "")
    if case.op == "swiglu":
        found = {"eager": lambda x: partial(_swiglu, x.a, x.b, x.up)}
    elif case.op == "bias_gelu":
        found = {"eager": matmul_then_gelu, **vendor(matmul_with_gelu, "Lt")}
    if case.op != "matmul" and case.group == "fused":  # it takes seconds over each problem
        function = _compiled(_swiglu if case.op == "swiglu" else _bias_gelu)
        found["torch.compile"] = lambda x: partial(function, x.a, x.b, x.bias if x.up is None else x.up)
    return {name: in_mode(math, peer) for name, peer in found.items()}


def on_cpu(case: Case, math: str) -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    if case.element is i8:
        found["_int_mm"] = int_mm
    elif case.element.size > 1:
        found["torch"] = in_mode(math, matmul)
    if case.element.size < 4:
        found["torch f32"] = through_f32
    has_types = all(hasattr(torch, each.dtype.long_name) for each in case.storage.values())
    return {name: on_tensors(peer) for name, peer in found.items() if has_types}


def matmul(x: OperandSet) -> Call:
    """One call of the BLAS behind torch takes all that it can, and eager operations do the rest."""
    terms, types, halves = x.terms, (x.a.dtype, x.b.dtype, x.out.dtype), (torch.float16, torch.bfloat16)
    widens = x.a.is_cuda and types in [(half, half, torch.float32) for half in halves] and not any(terms.blocks)
    if not x.is_uniform and not widens:
        widest = reduce(torch.promote_types, (each for each in types if each.itemsize >= 4), torch.float32)
        return through_casts(x, x.map(lambda array: array.to(widest)), matmul, torch.Tensor.copy_)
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


def scaled_mm(x: OperandSet, *, fast: bool) -> Call:
    _refuse(x, *("bias",) if x.bias is None or x.bias.ndim == 1 else ())
    one = torch.ones((), dtype=torch.float32, device=x.a.device)
    scales = (one if each is None else each for each in x.scales)
    options = {"bias": x.bias, "out_dtype": x.out.dtype, "use_fast_accum": fast}
    return partial(torch._scaled_mm, x.a, x.b, *scales, **options, out=x.out)


def int_mm(x: OperandSet) -> Call:
    _refuse(x)
    return partial(torch._int_mm, x.a, x.b, out=x.out)


def _refuse(x: OperandSet, *apart_from: str) -> None:
    if extras := [name for name in x.epilogue(x.c) if name not in apart_from]:
        raise ValueError(f"it takes no {extras[0]}")


def in_mode(math: str, peer: Contender) -> Contender:
    """A torch peer that may shorten f32 operands as far as a math mode allows."""
    precision = {"tf32": "high", "bf16": "medium"}.get(math)

    def relaxed(call: Call) -> None:
        usual = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            call()
        finally:
            torch.set_float32_matmul_precision(usual)

    return (lambda x: partial(relaxed, peer(x))) if precision else peer


def through_f32(x: OperandSet) -> Call:
    return through_casts(x, x.map(lambda array: array.float()), matmul, torch.Tensor.copy_)


def through_bf16(x: OperandSet) -> Call:
    """For fp8, which bf16 holds exactly, and whose result is usually bf16 already."""
    return through_casts(x, replace(x, a=x.a.bfloat16(), b=x.b.bfloat16()), matmul, torch.Tensor.copy_)


def matmul_then_gelu(x: OperandSet) -> Call:
    in_place = torch.ops.aten.gelu_.default
    return lambda: in_place(torch.addmm(x.bias, x.a, x.b, out=x.out), approximate="tanh")


def matmul_with_gelu(x: OperandSet) -> Call:
    return partial(torch._addmm_activation, x.bias, x.a, x.b, use_gelu=True, out=x.out)


def _bias_gelu(x: Any, weight: Any, bias: Any) -> Any:
    return gelu(torch.addmm(bias, x, weight), approximate="tanh")


def _swiglu(x: Any, gate: Any, up: Any) -> Any:
    return silu(x @ gate) * (x @ up)
