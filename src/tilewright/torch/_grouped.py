"""The grouped product as an operator, and its gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.planning.grouped import MAX_GROUPS
from tilewright.products.grouped import GroupedMatmul
from tilewright.runtime.dispatch import run
from tilewright.torch._choice import math_for
from tilewright.torch._operator import Formula, Operator, apply_saving_first, check_alike, check_tensor
from tilewright.torch._weights import flattened, restored

_ARGUMENTS = (
    "Tensor a, Tensor? b, Tensor? bias, Tensor table, Tensor[] parts, str format, bool transposes, str holds, "
    "bool batch_invariant"
)


class _Arguments(NamedTuple):
    """Those of the operator."""

    a: Tensor
    b: Any  # a tensor, or None if it is quantised
    bias: Tensor | None  # a row for each group
    table: Tensor
    parts: list[Tensor]  # of a quantised b
    format: str
    transposes: bool  # b, which spares a weight a view that autocast's cache would not know again
    holds: str  # the table: "sizes" or "ends"
    batch_invariant: bool

    @property
    def factor(self) -> Any:
        return restored(self.b, self.parts, self.format, self.transposes)


def grouped_matmul(a: Tensor, b: Any, *, sizes: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
    """`tw.grouped_matmul`, with gradients: [T, K] by [G, K, N] gives [T, N], and [M, T] by [T, N] gives [G, M, N].

    Args:
        a, b: Tensors of one type. A `b` of three axes may be a `tw.Quantized`, which is frozen.
        sizes, ends: One of the two: int32 or int64 lengths of the groups, or where each ends, on the device of `a`.
    """
    if (sizes is None) == (ends is None):
        raise TypeError("pass exactly one of sizes and ends, to say where the groups lie")
    holds, table = ("sizes", sizes) if ends is None else ("ends", ends)
    check_tensor(a, "a")
    check_tensor(table, holds)
    plain, parts, format = flattened(b, "b")
    return GROUPED((a, plain, None, table), parts, format, False, holds, False)


def _kernel(*arguments: Any) -> Tensor:
    _check_types(given := _Arguments(*arguments))
    arrays = {"a": given.a, "b": given.factor, given.holds: given.table}
    options = (), None, given.a.dtype, None, math_for(given.a), None, given.batch_invariant, None
    return run(GroupedMatmul, arrays if given.bias is None else arrays | {"bias": given.bias}, (), options)


def _check_types(given: _Arguments) -> None:
    check_alike(given.a, "a", b=given.b, bias=given.bias)
    if not given.a.is_floating_point() or given.a.itemsize < 2:
        raise TypeError(f"a is {given.a.dtype}, but this product takes f16, bf16, f32 or f64")
    if given.parts and given.parts[0].ndim != 3:
        raise ValueError("a quantised b needs a matrix for each group, as [G, K, N]")


def _shape_of(*arguments: Any) -> tuple[int, ...]:
    given = _Arguments(*arguments)
    _check_types(given)
    a, b, table, name = tuple(given.a.shape), tuple(given.factor.shape), given.table, given.holds
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {table.dtype}: use int32 or int64")
    if len(a) != 2 or len(b) not in (2, 3) or a[1] != b[-2]:
        wanted = "[T, K] by [G, K, N], or [M, T] by [T, N]"
        raise ValueError(f"a has shape {a} and b has shape {b}, but a grouped product takes {wanted}")
    if table.ndim != 1 or (len(b) == 3 and table.shape[0] != b[0]) or not 0 < table.shape[0] <= MAX_GROUPS:
        raise ValueError(f"{name} has shape {tuple(table.shape)}, and needs one element for each group of b, {b}")
    return (a[0], b[2]) if len(b) == 3 else (table.shape[0], a[0], b[1])


def _flops_of(*arguments: Any) -> int:
    """As if the groups filled their axis, since the table is not read."""
    elements: int = arguments[0].numel()
    return 2 * elements * _shape_of(*arguments)[-1]


def _composite(*arguments: Any) -> Tensor:
    """Every group meets every row, under a mask: slices would need the table on the host."""
    given = _Arguments(*arguments)
    _shape_of(*given)
    if given.parts and torch._C._are_functorch_transforms_active():
        raise TypeError("a transform of torch.func cannot read a quantised weight: dequantize it beforehand")
    a, b = given.a, given.factor.dequantize(given.a.dtype) if given.parts else given.factor
    ends = given.table.cummax(0).values if given.holds == "ends" else given.table.clamp(min=0).cumsum(0)
    groups = (torch.arange(a.shape[b.ndim == 2], device=a.device)[:, None] >= ends).sum(1, keepdim=True)
    masks = [groups == number for number in range(ends.shape[0])]
    if b.ndim == 2:
        return torch.stack([a.where(mask.T, 0) @ b.where(mask, 0) for mask in masks])
    result = a.new_zeros(())
    for number, mask in enumerate(masks):
        product = a.where(mask, 0) @ b[number]
        result = torch.where(mask, product if given.bias is None else product + given.bias[number], result)
    return result


class _Grouped(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Formula, *arguments: Any) -> Tensor:
        result, (a, b, _, table, parts, *ctx.options) = compute(*arguments), arguments
        _, for_a, for_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None, table, *parts)
        ctx.b_is_by_columns = bool(for_b and b.stride(-2) == 1)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, table, *parts), (format, transposes, holds, batch_invariant) = ctx.saved_tensors, ctx.options
        _, for_a, for_b, for_bias, *_ = ctx.needs_input_grad

        def product(left: Tensor, right: Tensor) -> Tensor:
            return GROUPED((left, right, None, table), [], "", False, holds, False)

        grad_a = grad_b = grad_bias = None
        if grad.ndim == 3:  # K was cut
            grad_a = product(b, grad.mT).mT if for_a else None
            grad_b = product(a.mT, grad) if for_b else None
        else:
            if for_a:
                grad_a = GROUPED((grad, b, None, table), parts, format, not transposes, holds, batch_invariant)
            if for_b:  # autograd would copy a weight's gradient if it did not lie as the weight does
                grad_b = product(grad.mT, a) if transposes != ctx.b_is_by_columns else product(a.mT, grad)
                grad_b = grad_b.mT if ctx.b_is_by_columns else grad_b
            if for_bias:  # a sum over each group, with no atomics
                grad_bias = product(grad.new_ones(1, grad.shape[0]), grad).squeeze(1)
        return None, grad_a, grad_b, grad_bias, *[None] * 6


def _differentiate(compute: Formula, *arguments: Any) -> Tensor:
    return apply_saving_first(_Grouped, _shape_of, compute, *arguments)


GROUPED = Operator(
    f"grouped_matmul({_ARGUMENTS}) -> Tensor",
    kernel=_kernel,
    shape=_shape_of,
    flops=_flops_of,
    composite=_composite,
    differentiate=_differentiate,
)
