"""What a fused function can call. Operators, and NumPy's and torch's functions of these names, work too."""

from typing import Any

import tilewright.fusion.operations  # noqa: F401, which fills the table that `operation` looks in
from tilewright.fusion.proxy import operation

__all__ = [
    "abs", "astype", "clip", "erf", "exp", "floor", "gelu", "gelu_tanh", "isnan", "log", "max", "maximum", "min",
    "minimum", "power", "relu", "sigmoid", "silu", "sqrt", "tanh", "where",
]  # fmt: skip


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and `b` elsewhere. Both are computed."""
    return operation("where", condition, a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """x held between two bounds, of which either may be left out."""
    return operation("clip", x, min, max)


def astype(x: Any, dtype: Any, *, seed: Any = None) -> Any:
    """x rounded to another type: with a `seed`, to a narrow float at random."""
    return operation("astype", x, dtype, seed=seed)


def power(x: Any, y: Any) -> Any:
    """x to the power y. That of two integers is an integer, unless y is written out and negative."""
    return operation("power", x, y)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two values, or NaN if either is."""
    return operation("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two values, or NaN if either is."""
    return operation("maximum", a, b)


min, max = minimum, maximum


def abs(x: Any) -> Any:
    """The magnitude of a real number."""
    return operation("abs", x)


def floor(x: Any) -> Any:
    """The largest whole number that is not above x."""
    return operation("floor", x)


def isnan(x: Any) -> Any:
    """Whether x is NaN."""
    return operation("isnan", x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return operation("sqrt", x)


def exp(x: Any) -> Any:
    """e to the power x."""
    return operation("exp", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return operation("log", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return operation("tanh", x)


def erf(x: Any) -> Any:
    """The error function."""
    return operation("erf", x)


def relu(x: Any) -> Any:
    """The larger of x and zero."""
    return operation("relu", x)


def gelu(x: Any) -> Any:
    """x times the normal distribution function of x."""
    return operation("gelu", x)


def gelu_tanh(x: Any) -> Any:
    """gelu's approximation through tanh."""
    return operation("gelu_tanh", x)


def silu(x: Any) -> Any:
    """x times sigmoid(x)."""
    return operation("silu", x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return operation("sigmoid", x)
