"""How Python's operators, and NumPy's and torch's functions, reach the operations of a fused function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np

from tilewright.fusion.promotion import Typed
from tilewright.fusion.trace import TraceError

OPERATIONS: dict[str, Callable[..., Any]] = {}  # by their names in `tw.ops`, NumPy and torch


def operation(name: str, *operands: object, **options: object) -> Any:
    if name not in OPERATIONS:
        raise TraceError(f"tw.fuse has no operation '{name}': see tw.ops for those that it has")
    for each in (*operands, *options.values()):
        if isinstance(each, Proxy) and each.intercept:
            return each.intercept(name, operands, options)
    return OPERATIONS[name](*operands, **options)


def operator_for(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: operation(name, *(operands[::-1] if reflected else operands))


def _in_place(name: str) -> Callable[[Proxy, object], Any]:
    return lambda self, other: self.updated(name, other)


class Proxy(ABC):
    """A value inside a fused function."""

    shape: tuple[int, ...]
    typed: Typed
    intercept: ClassVar[Callable[..., Any] | None] = None  # takes the place of each operation that it is part of

    @abstractmethod
    def copied(self) -> Proxy:
        """One that `+=` may change, and leave this alone."""

    @abstractmethod
    def updated(self, name: str, other: object) -> Proxy:
        """`y += x` gives y a new value of its old type."""

    __add__, __radd__ = operator_for("add"), operator_for("add", reflected=True)
    __sub__, __rsub__ = operator_for("subtract"), operator_for("subtract", reflected=True)
    __mul__, __rmul__ = operator_for("multiply"), operator_for("multiply", reflected=True)
    __truediv__, __rtruediv__ = operator_for("divide"), operator_for("divide", reflected=True)
    __floordiv__, __rfloordiv__ = operator_for("floor_divide"), operator_for("floor_divide", reflected=True)
    __mod__, __rmod__ = operator_for("remainder"), operator_for("remainder", reflected=True)
    __pow__, __rpow__ = operator_for("power"), operator_for("power", reflected=True)
    __lshift__, __rlshift__ = operator_for("left_shift"), operator_for("left_shift", reflected=True)
    __rshift__, __rrshift__ = operator_for("right_shift"), operator_for("right_shift", reflected=True)
    __and__ = __rand__ = operator_for("bitwise_and")
    __or__ = __ror__ = operator_for("bitwise_or")
    __xor__ = __rxor__ = operator_for("bitwise_xor")
    __matmul__, __rmatmul__ = operator_for("matmul"), operator_for("matmul", reflected=True)
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "subtract", "multiply", "divide"))
    __ifloordiv__, __imod__, __ipow__, __imatmul__ = map(_in_place, ("floor_divide", "remainder", "power", "matmul"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __ilshift__, __irshift__ = map(_in_place, ("left_shift", "right_shift"))
    __neg__, __pos__, __abs__, __invert__ = map(operator_for, ("negative", "positive", "abs", "invert"))
    __lt__, __le__, __gt__, __ge__ = map(operator_for, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(operator_for, ("equal", "not_equal"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Any:
        return operation(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *operands, **options)

    def __array_function__(self, function: Any, types: object, operands: Any, options: Any) -> Any:
        return operation(function.__name__, *operands, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, operands: Any = (), options: Any = None) -> Any:
        return operation(function.__name__.removeprefix("__").removesuffix("__"), *operands, **options or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPERATIONS:
            raise AttributeError(f"tw.fuse has no operation '{name}': see tw.ops for those that it has")
        return lambda *operands, **options: operation(name, self, *operands, **options)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a traced value is only known when the kernel runs, so Python cannot branch on it: "
            "use tw.ops.where, minimum or maximum, and '&', '|' and '~' for 'and', 'or' and 'not'"
        )

    def _no_number(self, *_: object, **__: object) -> NoReturn:
        raise TraceError("a traced value is only known when the kernel runs, so Python cannot use it: see tw.ops")

    __index__ = __int__ = __float__ = __complex__ = __iter__ = __array__ = _no_number

    def __setitem__(self, *_: object) -> NoReturn:
        raise TraceError("a fused function cannot change an array: return a new one, made with tw.ops.where")

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.typed.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)
