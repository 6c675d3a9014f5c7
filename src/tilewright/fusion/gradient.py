"""Reverse-mode differentiation of a recorded function. The gradient is again a function that can be fused.

A fused function has no reductions and no scatter. So sums are products with ones, and a slice's gradient is padded by
broadcasting it against a mask.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import prod
from typing import Any

from tilewright.arrays.dtypes import DType, f32
from tilewright.fusion.promotion import COMPLEX, REAL, kind_of
from tilewright.fusion.proxy import OPERATIONS, operation
from tilewright.fusion.recording import LEAF, Node, Recorder, ancestry
from tilewright.integers import ceil_div
from tilewright.planning.request import broadcast_shape

Shape = tuple[int, ...]
_TANH_SCALE, _TANH_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715


def _where(condition: Any, a: Any, b: Any = 0.0) -> Any:
    return (a if condition else b) if isinstance(condition, bool) else operation("where", condition, a, b)


def _logistic_slope(x: Node) -> Any:
    """With no 1 - sigmoid(x), which cancels."""
    return x.sigmoid() * (-x).sigmoid()


def _gelu_tanh_slope(x: Node) -> Any:
    inner = _TANH_SCALE * x * (1 + _TANH_CUBE * x * x)
    slope = _logistic_slope(inner)
    return inner.sigmoid() + _where(slope == 0, 0.0, slope * x * (_TANH_SCALE * (1 + 3 * _TANH_CUBE * x * x)))


def _log(x: Any) -> Any:
    return x.log() if isinstance(x, Node) else math.log(x) if x > 0 else -math.inf if x == 0 else math.nan


def _chosen(g: Node, wins: Node, ties: Node) -> Any:
    return _where(ties, g * 0.5, _where(wins, g))


def _clipped(g: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    g = g if low is None else _where(x >= low, g)
    return g if high is None else _where(x <= high, g)


# For each operand: its gradient, from that of the result, the result, and the operands.
_RULES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "subtract": (lambda g, *_: g, lambda g, *_: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "negative": (lambda g, *_: -g,),
    "square": (lambda g, y, x: 2 * g * x,),
    "abs": (lambda g, y, x: _where(x > 0, g, _where(x < 0, -g)),),
    "minimum": (lambda g, y, a, b: _chosen(g, a < b, a == b), lambda g, y, a, b: _chosen(g, b < a, a == b)),
    "maximum": (lambda g, y, a, b: _chosen(g, a > b, a == b), lambda g, y, a, b: _chosen(g, b > a, a == b)),
    "where": (None, lambda g, y, test, *_: _where(test, g), lambda g, y, test, *_: _where(test, 0.0, g)),
    "clip": (
        lambda g, y, *given: _clipped(g, *given),
        lambda g, y, x, low, high=None: _where(x < low, g if high is None else _where(low < high, g)),
        lambda g, y, x, low, high: _where(x > high if low is None else (x > high) | (high < low), g),
    ),
    "sqrt": (lambda g, y, x: 0.5 * g / y,),
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "tanh": (lambda g, y, x: g * 4 * _logistic_slope(2 * x),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-x * x).exp(),),
    "relu": (lambda g, y, x: _where(x <= 0, 0.0, g),),
    "sigmoid": (lambda g, y, x: g * _logistic_slope(x),),
    "silu": (lambda g, y, x: g * (x.sigmoid() + x * _logistic_slope(x)),),
    "gelu": (
        lambda g, y, x: g * (0.5 + 0.5 * (x * math.sqrt(0.5)).erf() + x * (-0.5 * x * x).exp() / math.sqrt(math.tau)),
    ),
    "gelu_tanh": (lambda g, y, x: g * _gelu_tanh_slope(x),),
    **dict.fromkeys(
        ("power", "float_power"),
        (
            lambda g, y, x, p: _where(p == 0, 0 * g, g * p * x ** (p - 1)),
            lambda g, y, x, p: _where((x == 0) & (p >= 0), 0.0, g * y * _log(x)),
        ),
    ),
    # A rounding passes its gradient straight through.
    **dict.fromkeys(("positive", "astype", "float", "_stored", "copy"), (lambda g, *_: g,)),
    "floor": (None,),
}


def _canonical(name: str) -> str:
    """An operation has several names."""
    function = OPERATIONS.get(name)
    return next((each for each in _RULES if function and OPERATIONS.get(each) is function), name)


class Gradient:
    """The graph that takes the gradients of a recording's float results to those of the leaves that are wanted."""

    def __init__(self, recorder: Recorder, wanted: Sequence[int]) -> None:
        forward, leaves = ancestry(recorder.results), [recorder.leaves[each] for each in wanted]
        self._anchor, self._plain = leaves[0], recorder.value_of
        self._active = {id(each) for each in leaves}
        for node in forward:
            if kind_of(node.typed.dtype) >= REAL and any(id(each) in self._active for each in node.parts):
                self._active.add(id(node))
        if any(kind_of(node.typed.dtype) == COMPLEX for node in forward if id(node) in self._active):
            raise TypeError("a fused function has no gradients of complex values")
        self._sums: dict[int, Node] = {}
        results = [each for each in recorder.results if kind_of(each.typed.dtype) >= REAL]
        self.seeds = [Node(LEAF) for _ in results]
        for result, seed in zip(results, self.seeds, strict=True):
            self._add(result, seed)
        for node in reversed(forward):
            if id(node) in self._sums and node.name != LEAF:
                self._pass_on(node, self._sums[id(node)])
        self.results = [self._of(each) for each in leaves]
        # Of the function's own products, those that the gradient reads: they are worth keeping.
        products = {id(each) for each in forward if each.name == "matmul"}
        self.kept = [x for x in ancestry(self.results, lambda each: id(each) in products) if id(x) in products]

    def _of(self, leaf: Node) -> Any:
        dtype = leaf.typed.dtype
        return self._sums[id(leaf)].astype(dtype) if id(leaf) in self._sums else self._full(leaf.sizes, False, dtype)

    def _is_active(self, operand: object) -> bool:
        return id(operand) in self._active

    def _add(self, node: Node, gradient: Node) -> None:
        if self._is_active(node):
            self._sums[id(node)] = self._sums[id(node)] + gradient if id(node) in self._sums else gradient

    def _pass_on(self, node: Node, g: Node) -> None:
        name, source = _canonical(node.name), node.parts[0]
        operands = [each if isinstance(each, Node) else self._plain(each) for each in node.operands]
        if name == "matmul":
            self._through_product(node, g, *operands)
        elif name in ("T", "mT"):
            self._add(source, _transposed(g) if name == "mT" or len(node.sizes) == 2 else g.T)
        elif name == "reshape":
            self._add(source, _held(g, node).reshape(source.sizes))
        elif name == "getitem":
            self._add(source, self._scattered(_held(g, node), source.sizes, operands[1], node))
        else:
            for operand, rule in zip(operands, _RULES[name], strict=False):
                if rule and self._is_active(operand):
                    self._add(operand, self._summed(rule(g, node, *operands), node.sizes, operand.sizes, node))

    def _through_product(self, node: Node, g: Node, a: Node, b: Node) -> None:
        """A vector is a matrix: one row if it is a, one column if it is b."""
        of_a, of_b = (1, *a.sizes)[-max(len(a.sizes), 2) :], b.sizes if len(b.sizes) > 1 else (*b.sizes, 1)
        batch = broadcast_shape(of_a[:-2], of_b[:-2]) or ()
        (m, k), n = of_a[-2:], of_b[-1]
        g = _held(g, node).reshape(*batch, m, n)
        if self._is_active(a):
            whole = g @ (b.mT if b.is_quantised else _transposed(_as_factor(b, of_b)))
            self._add(a, _reshaped(self._summed(whole, (*batch, m, k), of_a, node), of_a, a.sizes))
        if self._is_active(b):
            if len(of_b) == 2 and not a.is_quantised:  # so that the sum over the batch is part of the product's own
                of_a, g, batch = (prod(batch) * m, k), g.reshape(prod(batch) * m, n), ()
            whole = (a.mT if a.is_quantised else _transposed(_as_factor(a, of_a))) @ g
            self._add(b, _reshaped(self._summed(whole, (*batch, k, n), of_b, node), of_b, b.sizes))

    def _full(self, shape: Shape, value: bool, dtype: DType) -> Any:
        places = operation("_places", self._anchor, shape)
        return (places >= 0 if value else places < 0).astype(dtype)

    def _summed(self, g: Any, shape: Shape, wanted: Shape, node: Node) -> Any:
        """Over the axes along which an operand was broadcast."""
        sizes, padded, start = [*shape], (1,) * (len(shape) - len(wanted)) + wanted, 0
        for is_summed, run in groupby(zip(shape, padded, strict=True), lambda pair: pair[0] != pair[1]):
            end = start + len([*run])
            if is_summed:
                outer, count, inner = prod(sizes[:start]), prod(sizes[start:end]), prod(sizes[end:])
                g, ones = _held(g, node), self._full((count,), True, _gradient_type(node))
                g = g.reshape(outer, count) @ ones if inner == 1 else ones @ g.reshape(outer, count, inner)
                g, sizes[start:end] = _held(g, node), [1] * (end - start)
            start = end
        return g if shape == wanted else _held(g, node).reshape(wanted)

    def _scattered(self, g: Any, shape: Shape, index: Any, node: Node) -> Any:
        """Into zeros of that shape, an axis at a time."""
        taken = [*_ranges(shape, index)]
        sizes = [*map(len, taken)]
        if 0 in sizes:
            return self._full(shape, False, _gradient_type(node))
        for axis, (size, places) in enumerate(zip(shape, taken, strict=True)):
            if places == range(size):
                continue
            outer, inner = prod(sizes[:axis]), prod(sizes[axis + 1 :])
            g, length = g.reshape(outer, len(places), inner), len(places)
            if places.step < 0:
                g, places = g[:, ::-1], places[::-1]
            if (step := places.step if length > 1 else 1) > 1:
                g = _held(self._among(g[:, :, None], places[0] % step, step), node)
                g, length = g.reshape(outer, length * step, inner), length * step
            start = places[0] // step * step
            before, after = ceil_div(start, length), ceil_div(max(size - start - length, 0), length)
            if (copies := before + 1 + after) > 1:
                g = _held(self._among(g.reshape(outer, 1, length * inner), before, copies), node)
                g = g.reshape(outer, copies * length, inner)
            g, sizes[axis] = g[:, before * length - start :][:, :size], size
        return g.reshape(shape)

    def _among(self, g: Node, place: int, count: int) -> Any:
        """Its last axis but one, which has one element, gets so many, and is zero but in that place."""
        return _where(operation("_places", self._anchor, (count, 1)) == place, g)


def _ranges(shape: Shape, index: Any) -> Iterator[range]:
    """The places that a basic index takes along each axis."""
    parts = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - sum(each is not ... for each in parts))
    for size, part in zip(shape, parts, strict=True):
        yield range(size)[part] if isinstance(part, slice) else range(part % size, part % size + 1)


def _gradient_type(node: Node) -> DType:
    return node.typed.dtype if node.typed.dtype.bits >= 16 else f32


def _held(g: Any, node: Node) -> Any:
    return operation("_stored", g, _gradient_type(node))


def _as_factor(node: Node, shape: Shape) -> Any:
    return _reshaped(operation("_stored", node, node.typed.dtype), node.sizes, shape)


def _reshaped(g: Node, shape: Shape, wanted: Shape) -> Node:
    return g if shape == wanted else g.reshape(wanted)


def _transposed(g: Node) -> Any:
    """A product is computed the other way round instead, so that the gradient of `w` in `x @ w.T` takes no copy."""
    if g.recorder is None and g.name == "matmul":
        return g.operands[1].mT @ g.operands[0].mT
    if g.recorder is None and g.name == "add" and all(getattr(each, "name", "") == "matmul" for each in g.operands):
        return _transposed(g.operands[0]) + _transposed(g.operands[1])
    return g.mT
