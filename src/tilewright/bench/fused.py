"""The suite's fused rows: a product with a bias and GELU, and SwiGLU."""

from collections.abc import Callable
from functools import cache, partial
from math import sqrt
from typing import Any

from tilewright import ops
from tilewright.bench import peers
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.fusion.fused import fuse

_CHECKED_ROWS = 1024  # at a time


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    return ops.silu(x @ gate) * (x @ up)


def our_swiglu(**options: Any) -> Contender:
    fused = fuse(swiglu, **options)
    return lambda x: partial(fused, x.a, x.b, x.up)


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


def _torch_swiglu(x: Any, gate: Any, up: Any) -> Any:
    import torch

    return torch.nn.functional.silu(x @ gate) * (x @ up)


def _torch_bias_gelu(x: Any, weight: Any, bias: Any) -> Any:
    import torch

    return torch.nn.functional.gelu(torch.addmm(bias, x, weight), approximate="tanh")


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    import torch

    return torch.compile(function, dynamic=False)


def _on_three(function: Callable[..., Any], x: OperandSet) -> Call:
    return partial(function, x.a, x.b, x.bias if x.up is None else x.up)


def torch_peers(op: str, *, compiled: bool) -> dict[str, Contender]:
    """torch.compile takes seconds over each problem, so it is only asked where it is the point."""
    function = _torch_swiglu if op == "swiglu" else _torch_bias_gelu
    found: dict[str, Contender] = {"eager": partial(_on_three, function)}
    if op == "bias_gelu":
        found = {"eager": peers.eager_bias_gelu, "cuBLASLt": peers.cublaslt_bias_gelu}
    return found | ({"torch.compile": partial(_on_three, _compiled(function))} if compiled else {})
