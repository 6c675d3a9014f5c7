"""hipBLASLt's norm check: one relative error for a result, and a fixed tolerance for each type."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import RESULT_TYPES, as_dtype, f32
from tilewright.check.blocks import Block, blocks
from tilewright.check.precision import checked_mode
from tilewright.check.spaces import Array, ArraySpace, dtype_of, space_for
from tilewright.check.values import Values
from tilewright.float_mode import in_ieee_mode

_NORMS = {"F": "sum", "O": "max", "1": "max", "I": "max"}  # each with the way that it takes a batch
_NEGLIGIBLE = 2.0**-52
_BF16_MATH_TOLERANCE = 0.5
_TOLERANCES = {
    **dict.fromkeys(("f64", "c128"), 1e-12),
    **dict.fromkeys(("f32", "c64"), 1e-5),
    **dict.fromkeys(("f16", "i8"), 0.01),
    **dict.fromkeys(("e4m3", "e4m3fnuz"), 0.125),
    **dict.fromkeys(("e5m2", "e5m2fnuz"), 0.25),
    **dict.fromkeys(("e2m3", "e3m2"), 0.5),
    "bf16": 0.1,
    "e2m1": 0.3,
    "i32": 1e-4,
}


@in_ieee_mode
def norm_error(reference: Any, result: Any, norm: str = "F", *, reduce: str | None = None) -> float:
    """‖result - reference‖ / ‖reference‖, in f64. A NaN anywhere gives NaN.

    It is 0 for an empty matrix, and where both norms are at most 2^-52. Otherwise a reference of zeros gives Inf.

    Args:
        reference, result: Arrays of one shape and of any types, or lists of them. Axes before the last two are
            the batch, and a vector is a column.
        norm: "F" for Frobenius, "O" or "1" for the largest column sum, "I" for the largest row sum; in either case.
        reduce: "sum" or "max" of a batch's errors. By default F errors are summed and the others take the
            maximum, as in hipBLASLt. The sum fails right results in large batches.
    """
    if not isinstance(norm, str) or (letter := norm.upper()) not in _NORMS:
        raise ValueError(f"unknown norm {norm!r}: use 'F' (Frobenius), 'O' (one) or 'I' (infinity)")
    if reduce not in (None, "sum", "max"):
        raise ValueError(f"unknown reduce {reduce!r}: use 'sum' or 'max'")
    with np.errstate(all="ignore"):
        errors = np.concatenate([[0.0], *(_errors(*pair, letter) for pair in _pairs(reference, result))])
        return float(errors.sum() if (reduce or _NORMS[letter]) == "sum" else errors.max())


def norm_tolerance(out_dtype: Any, *input_dtypes: Any, math: str = "default") -> float:
    """hipBLASLt's tolerance: the largest of those of the types, and 0.5 or more for f32 from `math="bf16"`."""
    out = as_dtype(out_dtype, "out_dtype", RESULT_TYPES)
    inputs = [as_dtype(each, "an input", RESULT_TYPES) for each in input_dtypes]
    least = _BF16_MATH_TOLERANCE if checked_mode(math) == "bf16" and out is f32 else 0.0
    return max(least, *(_TOLERANCES[each.name] for each in (out, *inputs)))


def norm_check(error: float, out_dtype: Any, *input_dtypes: Any, math: str = "default") -> bool:
    """Whether an error from `norm_error` is under `norm_tolerance`. NaN never is."""
    tolerance = norm_tolerance(out_dtype, *input_dtypes, math=math)
    if isinstance(error, str | bytes) or not hasattr(error, "__float__"):
        raise TypeError(f"error must be a number, as norm_error gives it, not {type(error).__name__}")
    if float(error) < 0:
        raise ValueError(f"error is {error}, but no norm is negative")
    return float(error) < tolerance


def _pairs(reference: Any, result: Any) -> Iterator[tuple[Values, Values]]:
    if not any(isinstance(each, list | tuple) for each in (reference, result)):
        yield _stacks({"reference": reference, "result": result})
        return
    for name, each in (("reference", reference), ("result", result)):
        if not isinstance(each, list | tuple) and getattr(each, "ndim", 0) < 3:
            raise TypeError(f"{name} must be a list or a stack of matrices, since the other is a list")
    if len(reference) != len(result):
        raise ValueError(f"reference holds {len(reference)} matrices and result holds {len(result)}: pass as many")
    for index in range(len(reference)):
        yield _stacks({f"reference[{index}]": reference[index], f"result[{index}]": result[index]})


def _stacks(named: dict[str, Any]) -> tuple[Values, Values]:
    space = space_for(named.items())
    arrays = {name: space.adopt(each, name) for name, each in named.items()}
    if len({tuple(each.shape) for each in arrays.values()}) > 1:
        shapes = " and ".join(f"{name} has shape {tuple(each.shape)}" for name, each in arrays.items())
        raise ValueError(f"{shapes}: slice off any padding, so that they match")
    reference, result = (
        Values.of(space, each[(..., *[None] * (2 - each.ndim))], dtype_of(each, name, RESULT_TYPES))
        for name, each in arrays.items()
    )
    return reference, result


def _errors(reference: Values, result: Values, letter: str) -> Array:
    """One for each matrix of a stack."""
    space, (*batch, m, n) = reference.space, reference.array.shape
    if 0 in (shape := (*batch, m, n)):
        return np.zeros(0)
    # For the difference and for the reference: the sums of each line, or one Frobenius norm.
    totals = np.zeros((2, *batch, {"F": 1, "I": m}.get(letter, n)))
    for block in blocks(shape, 0, space.block_elements):
        expected = reference[block]
        for total, part in zip(totals, (result[block] - expected, expected), strict=True):
            _add(total, block, abs(part), letter, space)
    difference, size = totals.max(-1).reshape(2, -1)
    return np.where((difference <= _NEGLIGIBLE) & (size <= _NEGLIGIBLE), 0.0, difference / size)


def _add(total: Array, block: Block, sizes: Array, letter: str, space: ArraySpace) -> None:
    *batch, rows, columns = block
    if letter == "I":
        total[*batch, rows] += space.host(sizes.sum(-1))
    elif letter != "F":
        total[*batch, columns] += space.host(sizes.sum(-2))
    else:
        largest = space.xp.amax(sizes, (-2, -1))  # divided out, so that no square overflows
        scale = space.xp.where((largest > 0) & (largest < math.inf), largest, 1.0)
        norms = space.host(scale * ((sizes / scale[..., None, None]) ** 2).sum((-2, -1)) ** 0.5)
        so_far = total[*batch, 0]
        total[*batch, 0] = np.where(np.isnan(so_far + norms), math.nan, np.hypot(so_far, norms))  # hypot prefers Inf
