"""From the arguments of `verify` to the claim that they make. Bad arguments stop here."""

from dataclasses import dataclass
from numbers import Complex
from operator import itemgetter
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import RESULT_TYPES, DType, as_dtype, bf16, c64, c128, f16, f32, f64, i32, i64
from tilewright.check.activations import ACTIVATIONS, Activation
from tilewright.check.precision import ErrorModel, checked_mode
from tilewright.check.spaces import ArraySpace, NumPySpace, dtype_of, space_for
from tilewright.check.values import FactorValues, Values
from tilewright.formats.array import QuantizedArray

# Options of matmul that choose how and where it runs. Every choice is held to the same bounds.
_IGNORED = frozenset({"split_k", "batch_invariant", "instance", "target", "stream", "out"})
_SUM_TYPES = (f16, bf16, f32, f64, c64, c128)
_ADDEND_TYPES = (*RESULT_TYPES, i64)


@dataclass(frozen=True)
class Claim:
    """result = activation(alpha * a @ b + the scaled addends), on views that share one batch shape."""

    space: ArraySpace
    rows: FactorValues  # a, as [*batch, M, K]; K is 0 when alpha is
    columns: FactorValues  # b, as [*batch, N, K]
    result: Values  # [*batch, M, N]
    alpha: complex
    addends: tuple[tuple[complex, Values], ...]  # (beta, c) and (1, bias) where they count, each like result
    activation: Activation | None
    precision: ErrorModel
    given_shape: tuple[int, ...]  # the result's, which lacks the dimension of a factor that is a vector

    @property
    def depth(self) -> int:
        return self.rows.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.array.shape)

    @property
    def gain(self) -> float:
        """What alpha does to the error of a sum. A complex one mixes the errors of both parts."""
        return abs(self.alpha.real) + abs(self.alpha.imag)

    @property
    def is_complex(self) -> bool:
        """Whether the sums are."""
        return self.rows.dtype.is_complex or self.columns.dtype.is_complex


def read_claim(
    a: Any,
    b: Any,
    result: Any,
    *,
    accumulate: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    math: str = "default",
    out_dtype: Any = None,
    **others: Any,
) -> Claim:
    if unknown := sorted(others.keys() - _IGNORED):
        raise TypeError(f"unknown option '{unknown[0]}': the options are accumulate and those of tw.matmul")
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"unknown activation {activation!r}: use one of {', '.join(ACTIVATIONS)}")
    math = checked_mode(math)
    alpha, beta = _scalar(alpha, "alpha"), float(c is not None) if beta is None else _scalar(beta, "beta")
    if beta and c is None:
        raise ValueError("beta scales c, which is missing: pass c as it was before the product")

    result = np.asarray(result) if isinstance(result, np.generic) else result  # that of two vectors
    extras = {name: each for name, each in (("c", c), ("bias", bias)) if each is not None}
    arrays = [(name, each.data if isinstance(each, QuantizedArray) else each) for name, each in (("a", a), ("b", b))]
    space = space_for([*arrays, ("result", result), *(pair for pair in extras.items() if not _is_number(pair[1]))])
    a, b, result = FactorValues.of(space, a, "a"), FactorValues.of(space, b, "b"), space.adopt(result, "result")
    out = dtype_of(result, "result", RESULT_TYPES)
    if out_dtype is not None and (asked := as_dtype(out_dtype, "out_dtype", RESULT_TYPES)) is not out:
        raise TypeError(f"result holds {out} but out_dtype is {asked}: pass the result as it was stored")
    sums = None if accumulate is None else as_dtype(accumulate, "accumulate", _SUM_TYPES)
    precision = ErrorModel.of(a, b, out, math, sums)

    shape = _product_shape(a.shape, b.shape)
    if tuple(result.shape) != shape:
        raise ValueError(f"result has shape {tuple(result.shape)}, but the product's is {shape}")
    # Indexing with this gives a vector's dimension back to anything shaped like the result.
    as_matrices = itemgetter((..., *(None if len(factor.shape) == 1 else slice(None) for factor in (a, b))))
    result, scales = Values.of(space, as_matrices(result), out), {"c": beta, "bias": 1.0}
    addends = {name: _addend(space, each, name, shape).viewed(as_matrices) for name, each in extras.items()}
    types = {"a": a.dtype, "b": b.dtype, "alpha": _type_of(alpha), "beta": _type_of(beta)}
    _check_types(types | {name: each.dtype for name, each in addends.items()}, activation, precision)
    (*batch, m, n), depth = result.array.shape, a.shape[-1] if alpha else 0
    return Claim(
        space=space,
        rows=a.as_lines((*batch, m, depth)),
        columns=b.as_lines((*batch, n, depth), transposed=len(b.shape) > 1),
        result=result,
        alpha=alpha if depth else 0.0,
        addends=tuple((scales[name], addend) for name, addend in addends.items() if scales[name]),
        activation=ACTIVATIONS[activation] if activation else None,
        precision=precision,
        given_shape=shape,
    )


def _check_types(types: dict[str, DType], activation: str | None, precision: ErrorModel) -> None:
    out = precision.out
    if out is i32 and not precision.wraps:
        raise TypeError("result holds i32, which only a product of two plain int8 arrays gives")
    if activation and (out.is_complex or (out is i32 and activation != "relu")):
        raise TypeError(f"activation '{activation}' is not defined on {out}, which result holds")
    for name, dtype in types.items():
        if dtype.is_complex and not out.is_complex:
            raise TypeError(f"{name} is complex but result holds {out}: pass the result as it was stored")
        if out is i32 and not dtype.is_integer:
            raise TypeError(f"{name} is no int32 but result is: pass whole numbers")


def _is_number(given: Any) -> bool:
    return isinstance(given, Complex | np.generic)


def _type_of(number: complex) -> DType:
    return c128 if number.imag else f64 if number.real % 1 or not -(2**31) <= number.real < 2**31 else i32


def _scalar(given: Any, argument: str) -> complex:
    """A float, unless it has an imaginary part."""
    if not _is_number(given):
        array = NumPySpace().adopt(given, argument)
        dtype_of(array, argument, _ADDEND_TYPES)
        if array.size != 1:
            raise ValueError(f"{argument} must be a single number, not an array of shape {array.shape}")
        given = array.item()
    number = complex(given)
    return number if number.imag else number.real


def _addend(space: ArraySpace, given: Any, argument: str, shape: tuple[int, ...]) -> Values:
    if _is_number(given):
        array, dtype = space.widen(number := _scalar(given, argument)), _type_of(number)
    else:
        dtype = dtype_of(array := space.adopt(given, argument), argument, _ADDEND_TYPES)
    if _broadcast(tuple(array.shape), shape) != shape:
        raise ValueError(f"{argument} has shape {tuple(array.shape)}, which does not broadcast to the result's {shape}")
    return Values.of(space, array, dtype).viewed(lambda each: space.xp.broadcast_to(each, shape))


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError(f"{'b' if a else 'a'} is a scalar, and a product needs at least a vector")
    if a[-1] != b[-2:][0]:
        raise ValueError(f"a has shape {a} and b has shape {b}, so a's columns do not match b's rows")
    batch = _broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(f"the batch dimensions of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast together")
    return (*batch, *a[-2:-1], *b[1:][-1:])


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        return None
