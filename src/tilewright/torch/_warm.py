"""Eager products of plain tensors. A model makes hundreds in a step and waits on the host, so each is decided once.

A warm call is a look-up, one of torch's own guards, and then the native launcher or torch's product. The guard compares
the tensors' classes, types, devices, sizes, strides and dispatch keys, with those that modes and autocast add.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled
from torch._C._autograd import _profiler_enabled, _top_saved_tensors_default_hooks
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import functional

from tilewright.arrays.view import ALIGNMENT, View, contiguous_strides
from tilewright.products.matmul import Matmul
from tilewright.runtime.dispatch import UNREADABLE, find, ready, remember
from tilewright.torch import _autocast
from tilewright.torch._activations import TOLD_BY_RESULT, activate, code_of, gradient_before
from tilewright.torch._choice import math_for, ruling
from tilewright.torch._matmul import by_torch, through_operator
from tilewright.torch._operator import PLAIN_KINDS, is_watched, needs_gradient

_Way: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
_VARIANTS = 16  # of strides, types and dispatch keys that are kept for one pair of shapes
_LOW = 1 << 40  # no offset in a storage is larger


class _Options(NamedTuple):
    activation: str | None
    is_linear: bool  # whether b is passed as a weight is kept, [N, K]
    batch_invariant: bool
    is_selective: bool  # whether torch gets the products on which we gain nothing


def matmul(a: Tensor, b: Tensor, *, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(a @ b + bias)`, with gradients. Shapes follow `torch.matmul`, and `bias` broadcasts to the result.

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "sigmoid".
    """
    return product(a, b, bias, activation, False, False, False)


def product(a: Tensor, b: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """The options are those of `_Options`, which takes too long to make."""
    if is_compiling() or type(a) not in PLAIN_KINDS:
        return through_operator(a, b, bias, *options[:3])
    try:
        key = a.shape, b.shape, bias is None, options, is_grad_enabled(), get_num_threads()
        known = ready.get(key, ())
    except UNREADABLE:
        return through_operator(a, b, bias, *options[:3])
    for matches, way in known:
        if matches(a, b) if bias is None else matches(a, b, bias):
            return way(a, b, bias)
    tensors = (a, b) if bias is None else (a, b, bias)
    if torch._C._is_tracing() or not all(type(x) in PLAIN_KINDS and x.layout is torch.strided for x in tensors):
        return through_operator(a, b, bias, *options[:3])
    way = _chosen(a, b, bias, _Options(*options))
    if not is_watched():
        remember(key, ((_guard(*tensors), way), *known[: _VARIANTS - 1]))
    return way(a, b, bias)


def _guard(a: Tensor, *others: Tensor) -> Any:
    """torch's sees whether autocast is on, but not its type, nor whether tf32 is allowed. Only some calls must ask."""
    check = TensorGuards(a, *others, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if not (_autocast.region(a) or (a.is_cuda and a.dtype is torch.float32)):
        return check
    dtype, math = _autocast.dtype_for(a), math_for(a)
    return lambda a, *others: check(a, *others) and _autocast.dtype_for(a) is dtype and math_for(a) == math


def _chosen(a: Tensor, b: Tensor, bias: Tensor | None, options: _Options) -> _Way:
    activation, is_linear, batch_invariant, _ = options
    code_of(activation)
    if not ruling(a, b, bias, *options).is_ours:
        is_bare = is_linear and activation is None
        return functional.linear if is_bare else partial(by_torch, activation=activation, is_linear=is_linear)
    long_way = partial(through_operator, activation=activation, is_linear=is_linear, batch_invariant=batch_invariant)
    if is_watched():
        return long_way
    tensors = [x for x in (a, b, bias) if x is not None]
    if any(_autocast.dtype_for(x) not in (None, x.dtype) for x in tensors):
        return partial(_cast, _autocast.region(a), options)
    if any(x.dtype is not a.dtype for x in tensors):
        return long_way
    if trains := needs_gradient(a, b, bias):
        if a.ndim < 2 or b.ndim != 2:
            return long_way
        if activation not in (None, *TOLD_BY_RESULT):
            return lambda *given: activate(product(*given, None, *options[1:]), activation)
    try:
        return _Prepared(a, b, bias, options, long_way).way(trains)
    except (RuntimeError, TypeError, ValueError):
        return long_way  # which copies an irregular tensor, and says what is wrong with a bad one


def _cast(device: Any, options: _Options, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    cast = _autocast.cached_cast
    return product(cast(a, device), cast(b, device), cast(bias, device), *options[:3], False)


class _Linear(Matmul):
    """b is passed as a weight is kept, which spares each call its transpose."""

    def __init__(self, views: dict[str, View], *rest: Any) -> None:
        if len((weight := views["b"]).shape) > 2:
            raise ValueError("a weight has at most two axes")
        super().__init__(views | {"b": replace(weight, shape=weight.shape[::-1], strides=weight.strides[::-1])}, *rest)


class _Prepared:
    """Our kernel, for the tensors that pass one guard."""

    def __init__(self, a: Tensor, b: Tensor, bias: Tensor | None, options: _Options, long_way: _Way) -> None:
        arrays = {"a": a, "b": b} if bias is None else {"a": a, "b": b, "bias": bias}
        settings = ((), None, None, options.activation, math_for(a), None, options.batch_invariant, None)
        with torch.no_grad():
            prepared, used, addresses = find(_Linear if options.is_linear else Matmul, arrays, settings, None)
        if any(used[name] is not given for name, given in arrays.items()):
            raise ValueError("a tensor has to be copied")
        self.launcher, self.stream, (self.allocate,) = prepared.compiled(), prepared.current_stream, prepared.allocators
        self.options, self.long_way = options, long_way
        if a.is_cpu:  # Inductor's way. A product that streams its weight leaves the code of `torch.empty` cold.
            shape = self.allocate().shape
            self.allocate = partial(_empty_strided_cpu, (*shape,), contiguous_strides(shape), a.dtype)
        self.skews = tuple(each % ALIGNMENT for each in (*addresses, 0)[:3])
        self.is_along_k = b.ndim == 2 and (b.stride(0) == 1) != options.is_linear

    def way(self, trains: bool) -> _Way:
        return self.train if trains else self.launch

    def train(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if is_watched() or _top_saved_tensors_default_hooks(False) is not None:  # as a checkpoint has
            return self.long_way(a, b, bias)
        return _apply(a, b, bias, self)

    def launch(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        """It asks what the guard does not. After a weight has streamed through the caches, each question costs 1 µs."""
        if (
            forward_ad._current_level >= 0
            or _profiler_enabled()
            or (_is_torch_function_mode_enabled() and is_watched())
        ):
            return self.long_way(a, b, bias)
        at_a, at_b, at_bias = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()
        if (at_a % ALIGNMENT, at_b % ALIGNMENT, at_bias % ALIGNMENT) != self.skews or (
            (at_a < _LOW or at_b < _LOW or (bias is not None and at_bias < _LOW)) and _lack_memory(a, b, bias)
        ):
            return self.long_way(a, b, bias)
        at_out = (out := self.allocate()).data_ptr()
        self.launcher((at_a, at_b, at_out) if bias is None else (at_a, at_b, at_bias, at_out), self.stream())
        return out


def _lack_memory(*tensors: Tensor | None) -> bool:
    """As after FSDP has freed it. An address is then only an offset."""
    return any(each is not None and each.data_ptr() <= 16 * each.storage_offset() for each in tensors)


class _Dense(torch.autograd.Function):  # type: ignore[misc]
    """Rows by one matrix. It is one node, where torch's own layer records up to four."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, prepared: _Prepared) -> Tensor:
        result, (for_a, for_b, for_bias, _) = prepared.launch(a, b, bias), ctx.needs_input_grad
        ctx.save_for_backward(a if for_b else None, b if for_a else None, prepared.options.activation and result)
        ctx.facts = prepared, bias.shape if for_bias else None  # type: ignore[union-attr]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, result), (prepared, bias_shape) = ctx.saved_tensors, ctx.facts
        activation, is_linear, _, _ = prepared.options
        if activation:
            grad = gradient_before(activation, grad, result)
        grad_a = None if b is None else product(grad, b, None, None, not is_linear, False, False)
        grad_b, grad_bias = None, None if bias_shape is None else grad.sum_to_size(bias_shape)
        if a is not None:
            if a.ndim > 2:
                rows = prod(a.shape[:-1])
                a, grad = a.reshape(rows, a.shape[-1]), grad.reshape(rows, grad.shape[-1])
            # autograd would copy a weight's gradient if it did not lie as the weight does
            left, right = (grad, a) if prepared.is_along_k else (a, grad)
            grad_b = product(left.t(), right, None, None, False, False, False)
            grad_b = grad_b if prepared.is_along_k == is_linear else grad_b.t()
        return grad_a, grad_b, grad_bias, None


# Past the Python that serves torch.func, which the guard excludes.
_apply = super(torch.autograd.Function, _Dense).apply
