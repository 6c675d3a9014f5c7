"""What a fused function can call. Operators, and NumPy's and torch's functions of these names, work too."""

from typing import Any

from tilewright.fusion.operations import astype, clip, power, where
from tilewright.fusion.traced import Traced, operation

__all__ = [
    "abs", "astype", "clip", "erf", "exp", "floor", "gelu", "gelu_tanh", "isnan", "log", "max", "maximum", "min",
    "minimum", "power", "relu", "sigmoid", "silu", "sqrt", "tanh", "where",
]  # fmt: skip


def minimum(a: Any, b: Any) -> Traced:
    """The smaller of two values, or NaN if either is."""
    return operation("minimum", a, b)


def maximum(a: Any, b: Any) -> Traced:
    """The larger of two values, or NaN if either is."""
    return operation("maximum", a, b)


min, max = minimum, maximum


def abs(x: Any) -> Traced:
    """The magnitude of a real number."""
    return operation("abs", x)


def floor(x: Any) -> Traced:
    """The largest whole number that is not above x."""
    return operation("floor", x)


def isnan(x: Any) -> Traced:
    """Whether x is NaN."""
    return operation("isnan", x)


def sqrt(x: Any) -> Traced:
    """The square root."""
    return operation("sqrt", x)


def exp(x: Any) -> Traced:
    """e to the power x."""
    return operation("exp", x)


def log(x: Any) -> Traced:
    """The natural logarithm."""
    return operation("log", x)


def tanh(x: Any) -> Traced:
    """The hyperbolic tangent."""
    return operation("tanh", x)


def erf(x: Any) -> Traced:
    """The error function."""
    return operation("erf", x)


def relu(x: Any) -> Traced:
    """The larger of x and zero."""
    return operation("relu", x)


def gelu(x: Any) -> Traced:
    """x times the normal distribution function of x."""
    return operation("gelu", x)


def gelu_tanh(x: Any) -> Traced:
    """gelu's approximation through tanh."""
    return operation("gelu_tanh", x)


def silu(x: Any) -> Traced:
    """x times sigmoid(x)."""
    return operation("silu", x)


def sigmoid(x: Any) -> Traced:
    """1 / (1 + exp(-x))."""
    return operation("sigmoid", x)
