"""The activations, as expressions."""

import math
from collections.abc import Callable

from tilewright.graph.expression import Expression, apply


def relu(x: Expression) -> Expression:
    return apply("maximum", x, 0.0)


def _logistic(root: Expression) -> Expression:
    """1 / (1 + root²), down to the smallest subnormal.

    Where that is tiny the plain denominator overflows, and a GPU's reciprocal flushes. A scaled one stays in range, and
    costs two multiplications and no test.
    """
    scale = 2.0**-64
    return apply("fast_reciprocal", apply("fma", root * scale, root, scale)) * scale


def sigmoid(x: Expression) -> Expression:
    return _logistic(apply("fast_exp_minus_half", x))


def silu(x: Expression) -> Expression:
    return x * sigmoid(x)


def gelu(x: Expression) -> Expression:
    # Through erfc, since 1 + erf cancels for negative x.
    return x * 0.5 * apply("erfc", x * -math.sqrt(0.5))


def gelu_tanh(x: Expression) -> Expression:
    # (1 + tanh u) / 2 is sigmoid(2u), which neither cancels nor overflows.
    scale = -math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * _logistic(apply("fast_exp2", x * apply("fma", x * x, 0.044715 * scale, scale)))


ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    function.__name__: function for function in (relu, gelu, gelu_tanh, silu, sigmoid)
}
