"""DLRM's dot interaction as an operator, and its gradient as another."""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.products import interaction as products
from tilewright.torch import _sharding
from tilewright.torch._choice import takes_interaction
from tilewright.torch._operator import Formula, Operator, apply_saving_first, check_alike, check_tensor, needs_gradient

# The integer comes first, since DTensor's cache of shardings ignores the options that stand before one.
_OPTIONS = "int pad_to, str order, bool diagonal"


def dot_interaction(
    x: Tensor, sparse: Tensor | None = None, *, order: str = "lower", diagonal: bool = False, pad_to: int = 1
) -> Tensor:
    """`tw.dot_interaction` with gradients: for each sample its dense vector, then the dot product of each pair."""
    check_tensor(x, "x")
    check_tensor(sparse, "sparse", optional=True)
    options = checked_options(pad_to, order, diagonal)
    if not takes_interaction(x, sparse):
        return _composite(x, sparse, *options)
    if _sharding.splits_dim_alike(x, sparse):
        width = _width(x, sparse, *options)
        return _sharding.sum_over_dim(lambda *local: _FORWARD(local, 1, *options[1:]), x, sparse, width)
    return _FORWARD((x, sparse), *options)


def checked_options(pad_to: int, order: str, diagonal: bool) -> tuple[int, str, bool]:
    if order not in ("lower", "upper"):
        raise ValueError(f"unknown order {order!r}: use 'lower', or 'upper' as torchrec does")
    if diagonal not in (False, True):
        raise TypeError(f"diagonal must be True or False, not {diagonal!r}")
    if not isinstance(pad_to, int):
        raise TypeError(f"pad_to must be an int, not {pad_to!r}")
    if pad_to < 1:
        raise ValueError(f"pad_to must be at least 1, which is no padding, not {pad_to}")
    return operator.index(pad_to), order, bool(diagonal)


def _features(x: Tensor, sparse: Tensor | None) -> int:
    """How many there are, the dense one included."""
    if sparse is None and (x.ndim != 3 or x.shape[1] == 0):
        raise ValueError(f"x has the shape {tuple(x.shape)}: pass [batch, features, dim], or [batch, dim] with sparse")
    if sparse is not None and (x.ndim != 2 or sparse.ndim != 3 or sparse.shape[::2] != x.shape):
        raise ValueError(
            f"x has the shape {tuple(x.shape)} and sparse {tuple(sparse.shape)}: "
            "pass [batch, dim] and [batch, features, dim]"
        )
    count: int = x.shape[1] if sparse is None else sparse.shape[1] + 1
    return count


def _width(x: Tensor, sparse: Tensor | None, pad_to: int, order: str, diagonal: bool) -> int:
    features = _features(x, sparse)
    filled: int = x.shape[-1] + features * (features + (1 if diagonal else -1)) // 2
    return (filled + pad_to - 1) // pad_to * pad_to


def _stacked(x: Tensor, sparse: Tensor | None) -> Tensor:
    return x if sparse is None else torch.cat([x.unsqueeze(1), sparse], 1)


def _places(features: int, order: str, diagonal: bool, device: torch.device) -> Tensor:
    """Where each pair stands in the flattened square of all products."""
    if order == "lower":
        pairs = torch.tril_indices(features, features, 0 if diagonal else -1, device=device)
    else:
        pairs = torch.triu_indices(features, features, 0 if diagonal else 1, device=device)
    return pairs[0] * features + pairs[1]


def _kernel(x: Tensor, sparse: Tensor | None, pad_to: int, order: str, diagonal: bool) -> Tensor:
    return products.dot_interaction(x, sparse, order=order, diagonal=diagonal, pad_to=pad_to)


def _shape(x: Tensor, sparse: Tensor | None, *options: Any) -> tuple[int, ...]:
    check_alike(x, "x", sparse=sparse)
    width = _width(x, sparse, *options)
    return x.shape[0], width


def _flops(x: Tensor, sparse: Tensor | None, *others: Any) -> int:
    """Either pass is one product of the whole square, as in torch."""
    flops: int = 2 * x.shape[0] * _features(x, sparse) ** 2 * x.shape[-1]
    return flops


def _composite(x: Tensor, sparse: Tensor | None, pad_to: int, order: str, diagonal: bool) -> Tensor:
    places, stacked = _places(_features(x, sparse), order, diagonal, x.device), _stacked(x, sparse)
    pairs = (stacked @ stacked.mT).flatten(1).index_select(1, places)
    filled = torch.cat([stacked[:, 0].to(pairs.dtype), pairs], 1)
    return functional.pad(filled, (0, -filled.shape[1] % pad_to))


class _Interaction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Formula, x: Tensor, sparse: Tensor | None, *options: Any) -> Tensor:
        ctx.save_for_backward(x, sparse)
        ctx.options = options
        return compute(x, sparse, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, sparse = ctx.saved_tensors
        stacked = _BACKWARD((x, sparse, grad), *ctx.options)
        grad_x, grad_sparse = (stacked, None) if sparse is None else (stacked[:, 0], stacked[:, 1:])
        return None, grad_x, grad_sparse, None, None, None


def _backward_kernel(x: Tensor, sparse: Tensor | None, grad: Tensor, pad_to: int, order: str, diagonal: bool) -> Tensor:
    """The whole gradient of the stacked features."""
    stacked, dense = products.dot_interaction_backward(x, grad, sparse, order=order, diagonal=diagonal, pad_to=pad_to)
    stacked.select(1, 0).add_(dense)
    return stacked


def _backward_shape(x: Tensor, sparse: Tensor | None, grad: Tensor, *options: Any) -> tuple[int, ...]:
    check_alike(x, "x", sparse=sparse, grad=grad)
    return x.shape[0], _features(x, sparse), x.shape[-1]


def _backward_composite(
    x: Tensor, sparse: Tensor | None, grad: Tensor, pad_to: int, order: str, diagonal: bool
) -> Tensor:
    batch, features, dim = x.shape[0], _features(x, sparse), x.shape[-1]
    places = _places(features, order, diagonal, x.device)
    triangle = grad.new_zeros((batch, features * features)).index_add(1, places, grad[:, dim : dim + len(places)])
    triangle = triangle.unflatten(1, (features, features))
    through_dense = functional.pad(grad[:, None, :dim], (0, 0, 0, features - 1))
    return torch.baddbmm(through_dense, triangle + triangle.mT, _stacked(x, sparse))


def _differentiate_backward(compute: Formula, x: Tensor, sparse: Tensor | None, grad: Tensor, *options: Any) -> Tensor:
    """Second derivatives are rare, and are left to torch."""
    return (_backward_composite if needs_gradient(x, sparse, grad) else compute)(x, sparse, grad, *options)


_FORWARD = Operator(
    f"dot_interaction(Tensor x, Tensor? sparse, {_OPTIONS}) -> Tensor",
    kernel=_kernel,
    shape=_shape,
    flops=_flops,
    composite=_composite,
    differentiate=partial(apply_saving_first, _Interaction, _shape),
)
_BACKWARD = Operator(
    f"dot_interaction_backward(Tensor x, Tensor? sparse, Tensor grad, {_OPTIONS}) -> Tensor",
    kernel=_backward_kernel,
    shape=_backward_shape,
    flops=_flops,
    composite=_backward_composite,
    differentiate=_differentiate_backward,
)
_sharding.register(_FORWARD.overload, _sharding.sample_rules)
_sharding.register(_BACKWARD.overload, _sharding.sample_rules)
