"""A fused function as a graph of the operations that it names, to be differentiated and then replayed into a trace."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tilewright.arrays.dtypes import u8
from tilewright.fusion.promotion import Typed
from tilewright.fusion.proxy import OPERATIONS, Proxy, operation
from tilewright.fusion.traced import Traced, TracedQuantized, check_current

LEAF = "leaf"
VIEWS: dict[str, Callable[..., Any]] = {
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "reshape": lambda x, shape: x.reshape(shape),
    "getitem": lambda x, index: x[index],
}


@dataclass(eq=False, repr=False)
class Node(Proxy):
    """While the function runs, each has the traced `value` that checks it. Those made later have only names."""

    name: str
    operands: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    is_in_place: bool = False
    recorder: Recorder | None = None
    value: Any = None
    shape: tuple[Any, ...] = ()  # as the function sees it: a compiler's sizes may be symbols
    sizes: tuple[int, ...] = ()  # as in the call that is recorded
    typed: Typed = field(default=Typed(u8))

    intercept: ClassVar[Callable[..., Any]]

    def copied(self) -> Node:
        return self if self.is_quantised else _node("copy", (self,))

    def updated(self, name: str, other: object) -> Node:
        return _node(name, (self, other), is_in_place=True)

    @property
    def T(self) -> Node:  # noqa: N802
        return _node("T", (self,))

    @property
    def mT(self) -> Node:  # noqa: N802
        return _node("mT", (self,))

    def __getitem__(self, index: object) -> Node:
        return _node("getitem", (self, index))

    def reshape(self, *shape: Any) -> Node:
        return _node("reshape", (self, (*shape[0],) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"

    @property
    def is_quantised(self) -> bool:
        return isinstance(self.value, TracedQuantized)

    @property
    def parts(self) -> list[Node]:
        return [each for each in (*self.operands, *self.options.values()) if isinstance(each, Node)]

    def evaluated(self, value_of: Callable[[Any], Any], *, copies: bool) -> Any:
        operands, options = [*map(value_of, self.operands)], {name: value_of(x) for name, x in self.options.items()}
        if self.name in VIEWS:
            return VIEWS[self.name](*operands)
        if self.name == "copy":
            return operands[0].copied()
        if self.is_in_place:
            return (operands[0].copied() if copies else operands[0]).updated(self.name, operands[1])
        return operation(self.name, *operands, **options)


def _node(name: str, operands: tuple[Any, ...], options: Any = None, is_in_place: bool = False) -> Node:
    node = Node(name, operands, options or {}, is_in_place)
    if (recorder := node.parts[0].recorder) and recorder.is_open:
        recorder.add(node, node.evaluated(recorder.value_of, copies=False))
    elif any(each.value is not None and not each.value.trace.is_open for each in node.parts):
        node.parts[0].value.trace.count_operation()  # which refuses a value that has outlived its call
    return node


def _intercept(name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Node:
    if options and name not in ("astype", "to", "float"):  # so that the rules find all operands in their places
        bound = inspect.signature(OPERATIONS[name]).bind(*operands, **options)
        bound.apply_defaults()
        operands, options = bound.args, bound.kwargs
    return _node(name, operands, options)


Node.intercept = staticmethod(_intercept)


class Recorder:
    """Runs a function once. A subclass may give its values the shapes that a compiler knows."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """The arguments are traced values, or the nodes of an outer recording."""
        self.is_open, self.leaves = True, list[Node]()
        for each in arguments:
            value = each.value if isinstance(each, Node) else each
            self.leaves.append(self.add(Node(LEAF), value.copied() if isinstance(value, Traced) else value))
        try:
            self.returned = function(*self.leaves)
        finally:
            self.is_open = False
        self.results: list[Any] = [*self.returned] if isinstance(self.returned, tuple | list) else [self.returned]
        for each in self.results:
            if not isinstance(each, Node) or each.recorder is not self or each.is_quantised:
                kind = type(each).__name__
                raise TypeError(f"a fused function returns what it computed from its arguments, not a {kind}")
            check_current(each.value)

    def add(self, node: Node, value: Any) -> Node:
        node.recorder, node.value, node.sizes = self, value, value.shape
        node.shape, node.typed = self.shape_of(node), getattr(value, "typed", node.typed)
        return node

    def shape_of(self, node: Node) -> tuple[Any, ...]:
        return node.sizes

    def value_of(self, operand: Any) -> Any:
        return operand.value if isinstance(operand, Node) else operand


def ancestry(roots: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all that they are made of, each after its parts. It goes no further than a node that `stops` it."""
    ordered: dict[int, Node] = {}
    pending = [*roots][::-1]
    while pending:
        node = pending[-1]
        if missing := [] if stops(node) else [each for each in node.parts if id(each) not in ordered]:
            pending += missing[::-1]
        else:
            ordered[id(node)] = pending.pop()
    return [*ordered.values()]


def replayed(roots: Sequence[Node], known: Iterable[tuple[Node, Any]]) -> list[Any]:
    """Their values, given those of the leaves, and of any others that need not be computed again."""
    values = {id(node): value for node, value in known}
    for node in ancestry(roots, lambda each: id(each) in values):
        if id(node) not in values:
            values[id(node)] = node.evaluated(lambda x: values[id(x)] if isinstance(x, Node) else x, copies=True)
    return [values[id(each)] for each in roots]
