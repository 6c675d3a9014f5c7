"""The product, its gradient, and its rule for `vmap`."""

from functools import partial
from math import prod
from typing import Any

import jax
from jax import numpy as jnp

from tilewright.jax._calls import custom_call, promoted, varying_alike
from tilewright.planning.request import broadcast_shape

_ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
}


def matmul(a: Any, b: Any, *, bias: Any = None, activation: str | None = None) -> Any:
    """`activation(a @ b + bias)`. Shapes and types follow `jax.numpy.matmul`, and `bias` broadcasts to the result.

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "sigmoid".
    """
    if activation not in (None, *_ACTIVATIONS):
        raise ValueError(f"unknown activation {activation!r}: use one of {', '.join(_ACTIVATIONS)}")
    return _matmul(*promoted(a=a, b=b, bias=bias), activation)


@partial(jax.jit, static_argnums=3, inline=True)
def _matmul(a: Any, b: Any, bias: Any, activation: str | None) -> Any:
    a, b, bias = varying_alike(a, b, bias)
    if min(a.ndim, b.ndim) != 1:
        return _product("", activation, a, b, bias)
    # A vector is a matrix: one row if it is a, one column if it is b.
    dropped = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    shape = (*a.shape[:-1], *b.shape[:-2], *b.shape[1:][-1:])
    if bias is not None and broadcast_shape(bias.shape, shape) != shape:
        raise ValueError(f"bias has shape {bias.shape}, which does not broadcast to the result's {shape}")
    bias = bias if bias is None else jnp.expand_dims(jnp.broadcast_to(bias, shape), dropped)
    return _product("", activation, jnp.atleast_2d(a), b[:, None] if b.ndim == 1 else b, bias).squeeze(dropped)


def _launched(transposed: str, activation: str | None, *arrays: Any) -> Any:
    """`transposed` has the letters of the factors that are, so that XLA copies none of them."""

    @jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
    def launch(a: Any, b: Any, bias: Any) -> Any:
        return custom_call("matmul", {"a": a, "b": b, "bias": bias}, [activation], (*transposed,))[0]

    @launch.def_vmap  # type: ignore[untyped-decorator]
    def _(size: int, are_mapped: list[bool], a: Any, b: Any, bias: Any) -> tuple[Any, bool]:
        """The mapped axis becomes the first of the batch."""
        if not (are_mapped[0] or are_mapped[1]):
            a, are_mapped = jnp.broadcast_to(a, (size, *a.shape)), [True, *are_mapped[1:]]
        rank = max(a.ndim - are_mapped[0], b.ndim - are_mapped[1])
        pairs = zip((a, b, bias), are_mapped, strict=True)
        return launch(*(jnp.expand_dims(x, range(1, rank + 2 - x.ndim)) if mapped else x for x, mapped in pairs)), True

    return launch(*arrays)


_product = jax.custom_vjp(_launched, nondiff_argnums=(0, 1))


def _forward(transposed: str, activation: str | None, a: Any, b: Any, bias: Any) -> tuple[Any, Any]:
    """An activation's gradient needs its input, so here it is XLA's."""
    result = _product(transposed, None, a, b, bias)
    result, before = jax.vjp(_ACTIVATIONS[activation], result) if activation else (result, None)
    return result, (a, b, bias, before)


def _backward(transposed: str, activation: str | None, kept: Any, grad: Any) -> tuple[Any, Any, Any]:
    a, b, bias, before = kept
    grad = before(grad)[0] if activation else grad
    grad_bias = None if bias is None else _summed_to(grad, bias.shape)
    turns_a, turns_b = "a" in transposed, "b" in transposed
    if turns_a:
        grad_a = _product("a" * turns_b + "b", None, b, grad, None)
    else:
        grad_a = _product("b" * (not turns_b), None, grad, b, None)
    grad_a = _summed_to(grad_a, a.shape)
    if b.ndim == 2 and not turns_a:  # so that the sum over the batch is part of the product's own
        a, grad = (x.reshape(prod(x.shape[:-1]), x.shape[-1]) for x in (a, grad))
    if turns_b:
        grad_b = _product("a" + "b" * turns_a, None, grad, a, None)
    else:
        grad_b = _product("a" * (not turns_a), None, a, grad, None)
    return grad_a, _summed_to(grad_b, b.shape), grad_bias


_product.defvjp(_forward, _backward)


def _summed_to(grad: Any, shape: tuple[int, ...]) -> Any:
    padded = (1,) * (grad.ndim - len(shape)) + shape
    return grad.sum([axis for axis, size in enumerate(padded) if size != grad.shape[axis]]).reshape(shape)
