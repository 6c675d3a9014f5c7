"""The grouped product and its gradient. `vmap` runs it in a loop, since each element may have groups of its own."""

from functools import partial
from typing import Any

import jax
from jax import numpy as jnp

from tilewright.jax._calls import custom_call, promoted, varying_alike


def grouped_matmul(a: Any, b: Any, *, sizes: Any = None, ends: Any = None) -> Any:
    """`tw.grouped_matmul`, with gradients: [T, K] by [G, K, N] gives [T, N], and [M, T] by [T, N] gives [G, M, N].

    Exactly one of `sizes` and `ends` says where the groups lie. The first is `jax.lax.ragged_dot`'s `group_sizes`.
    """
    if (sizes is None) == (ends is None):
        raise TypeError("pass exactly one of sizes and ends, to say where the groups lie")
    name, table = ("sizes", sizes) if ends is None else ("ends", ends)
    return _jitted(name, *promoted(a=a, b=b), jnp.asarray(table))


def _launched(name: str, transposed: str, *arrays: Any) -> Any:
    @jax.custom_batching.sequential_vmap  # type: ignore[untyped-decorator]
    def launch(a: Any, b: Any, table: Any) -> Any:
        return custom_call("grouped_matmul", {"a": a, "b": b, name: table}, [None], (*transposed,))[0]

    return launch(*arrays)


_product = jax.custom_vjp(_launched, nondiff_argnums=(0, 1))
_jitted = jax.jit(lambda name, *given: _product(name, "", *varying_alike(*given)), static_argnums=0, inline=True)


def _forward(name: str, transposed: str, *arrays: Any) -> tuple[Any, Any]:
    return _product(name, transposed, *arrays), arrays


def _backward(name: str, transposed: str, arrays: Any, grad: Any) -> tuple[Any, Any, None]:
    """Each gradient is found with the cut axis first, and then turned if its factor does not lie so."""
    (a, b, table), product = arrays, partial(_product, name)
    turns_a, turns_b = "a" in transposed, "b" in transposed
    if b.ndim == 2:  # K was cut
        grad_a = product("a" * turns_b + "b", b, grad, table)
        grad_b = product("a" * (not turns_a), a, grad, table)
        return grad_a if turns_a else grad_a.T, grad_b.T if turns_b else grad_b, None
    grad_a = product("b" * (not turns_b), grad, b, table)
    grad_b = product("a" + "b" * turns_a, grad, a, table) if turns_b else product("a" * (not turns_a), a, grad, table)
    return grad_a.T if turns_a else grad_a, grad_b, None


_product.defvjp(_forward, _backward)
