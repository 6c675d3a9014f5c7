"""Our own public calls as contenders, and the check of the one that `verify` cannot judge."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from math import sqrt
from typing import Any

from tilewright import blas, ops
from tilewright.arrays.dtypes import accumulator_for
from tilewright.bench import memory
from tilewright.bench.case import Case
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.rig import Rig
from tilewright.blas.planning import index_of
from tilewright.planning.options import Options
from tilewright.products.bench_lines import type_name

_CHECKED_ROWS = 1024  # at a time


def forced_options(rig: Rig, options: Options) -> dict[str, Any]:
    """Only those arguments of `matmul` that a user would have to pass."""
    changed = {name: value for name, value in asdict(options).items() if value != getattr(Options, name)}
    return changed | ({"target": rig.target_option} if rig.target_option else {})


def through_blas(case: Case, rig: Rig, options: Options) -> Contender:
    """In column-major terms the product is outᵀ = bᵀ @ aᵀ, so the factors trade places."""
    handle = blas.Handle(rig.target.device, target=rig.target_option)
    handle.math_mode = "xf32" if options.math == "tf32" else "default"
    storage, terms = case.storage, case.terms
    trans_b, trans_a = ("C" if flag else letter for letter, flag in zip(case.layout, terms.conjugated, strict=True))
    function: Callable[..., None] = blas.gemm_batched_ex if terms.pointer_arrays else blas.gemm_strided_batched_ex
    compute = type_name(accumulator_for(storage["a"].dtype, storage["b"].dtype))
    choice = ("solution_index", index_of(options.instance)) if options.instance else ()

    def matrices(x: OperandSet, name: str) -> tuple[object, ...]:
        stored = storage[name]
        if terms.pointer_arrays:
            return memory.addresses(getattr(x, name)), type_name(stored.dtype), stored.leading
        return x.memory[name], type_name(stored.dtype), stored.leading, stored.step

    def contender(x: OperandSet) -> Call:
        factors, d = (*matrices(x, "b"), *matrices(x, "a")), matrices(x, "out")
        c = matrices(x, "c") if terms.beta and not terms.in_place else d
        head = (handle, trans_a, trans_b, case.n, case.m, case.k, terms.alpha)
        return partial(function, *head, *factors, terms.beta, *c, *d, case.batch, compute, *choice)

    return contender


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    return ops.silu(x @ gate) * (x @ up)


def swiglu_fault(x: OperandSet, result: Any) -> str | None:
    """Against f64, allowing a few roundings of f32 sums for each root of K, and one of the result."""
    import torch

    gate, up, rounding = x.b.double(), x.up.double(), torch.finfo(result.dtype).eps / 2
    slack = (4 + sqrt(x.a.shape[-1])) * torch.finfo(torch.float32).eps
    for rows, got in zip(x.a.double().split(_CHECKED_ROWS, -2), result.split(_CHECKED_ROWS, -2), strict=True):
        opened, passed = torch.nn.functional.silu(rows @ gate), rows @ up
        inherited = 1.1 * (rows.abs() @ gate.abs()) * passed.abs() + (rows.abs() @ up.abs()) * opened.abs()
        allowed = 2 * slack * inherited + rounding * (opened * passed).abs() + torch.finfo(result.dtype).tiny
        if wrong := int((~((got - opened * passed).abs() <= allowed)).sum()):
            return f"wrong: at least {wrong} elements are not silu(x @ gate) * (x @ up)"
    return None
