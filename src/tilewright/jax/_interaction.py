"""DLRM's dot interaction and its gradient."""

from typing import Any

import jax
from jax import numpy as jnp

from tilewright.jax._calls import custom_call, promoted, varying_alike
from tilewright.planning.options import truth_value, whole_number

_Options = tuple[str, bool, int]


def dot_interaction(
    x: Any, sparse: Any = None, *, order: str = "lower", diagonal: bool = False, pad_to: int = 1
) -> Any:
    """`tw.dot_interaction` with gradients: for each sample its dense vector, then the dot product of each pair."""
    if order not in ("lower", "upper"):
        raise ValueError(f"unknown order {order!r}: use 'lower', or 'upper' as torchrec does")
    options = order, truth_value(diagonal, "diagonal"), whole_number(pad_to, "pad_to")
    return _jitted(options, *promoted(x=x, sparse=sparse))


def _launched(options: _Options, *arrays: Any) -> Any:
    """With a `grad`, it is the backward pass."""

    @jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
    def launch(x: Any, sparse: Any, grad: Any) -> Any:
        return [*custom_call("dot_interaction", {"x": x, "sparse": sparse, "grad": grad}, options)]

    @launch.def_vmap  # type: ignore[untyped-decorator]
    def _(size: int, are_mapped: list[bool], *given: Any) -> tuple[Any, list[bool]]:
        """Samples are independent, so the mapped axis joins the batch."""
        batch = given[0].shape[are_mapped[0]]

        def joined(array: Any, is_mapped: bool) -> Any:
            array = array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
            return jax.lax.collapse(array, 0, 2)

        results = launch(*(x if x is None else joined(x, mapped) for x, mapped in zip(given, are_mapped, strict=True)))
        return [each.reshape(size, batch, *each.shape[1:]) for each in results], [True] * len(results)

    return launch(*arrays)


_interaction = jax.custom_vjp(lambda options, x, sparse: _launched(options, x, sparse, None)[0], nondiff_argnums=(0,))
_jitted = jax.jit(lambda options, *given: _interaction(options, *varying_alike(*given)), static_argnums=0, inline=True)


def _backward(options: _Options, arrays: Any, grad: Any) -> tuple[Any, Any]:
    stacked, dense = _launched(options, *arrays, grad)
    return (stacked.at[:, 0].add(dense), None) if arrays[1] is None else (stacked[:, 0] + dense, stacked[:, 1:])


_interaction.defvjp(lambda options, *arrays: (_interaction(options, *arrays), arrays), _backward)
