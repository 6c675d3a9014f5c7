"""The activations in f64, each with what it does to an error."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.check.spaces import Array, ArraySpace


@dataclass(frozen=True)
class Activation:
    function: Callable[[ArraySpace, Array], Array]
    slope: float  # the steepest, so no error in the argument grows by more
    # What the function's own error is relative to. Not its value: 1 + erf and 1 + tanh cancel in the tail.
    error_scale: Callable[[Array], Array | float]
    limits: tuple[float, ...] = ()  # the finite values that it has at infinity


def _relu(space: ArraySpace, x: Array) -> Array:
    return space.xp.clip(x, 0.0, None)


def _sigmoid(space: ArraySpace, x: Array) -> Array:
    return 1 / (1 + space.xp.exp(-x))


def _silu(space: ArraySpace, x: Array) -> Array:
    return x * _sigmoid(space, x)


def _gelu(space: ArraySpace, x: Array) -> Array:
    return x / 2 * space.erfc(-x / math.sqrt(2))


def _gelu_tanh(space: ArraySpace, x: Array) -> Array:
    return x / 2 * (1 + space.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


ACTIVATIONS = {
    "relu": Activation(_relu, 1.0, lambda x: 0.0, limits=(0.0,)),
    "gelu": Activation(_gelu, 1.13, abs),
    "gelu_tanh": Activation(_gelu_tanh, 1.13, abs),
    "silu": Activation(_silu, 1.1, abs),
    "sigmoid": Activation(_sigmoid, 0.25, lambda x: 1.0, limits=(0.0, 1.0)),
}
