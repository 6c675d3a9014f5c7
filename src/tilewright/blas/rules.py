"""rocBLAS's rules for a call's arguments, in its order. `tw.blas` evaluates them, and the C library is made from them.

A condition is an expression that means the same in both languages, once `and`, `or` and `not` are spelt as in C. Its
names are those of rocBLAS's arguments, where a pointer is true unless it is null, and these:

    is_ex, is_triangular,
    is_grouped                  the kind of function
    banned                      an operation that the function does not take, or 0
    rows_a, rows_b              as those matrices are stored
    multiplies                  k > 0, and alpha is not known to be zero
    beta_is_zero, beta_is_one   false for a scalar on the device
    in_place                    whether c and d are one pointer
"""

from collections.abc import Iterable, Mapping
from functools import cache
from types import CodeType
from typing import NamedTuple

from tilewright.arrays.dtypes import bf16, c64, c128, f16, f32, f64, i8, i32
from tilewright.blas.enums import BlasError, Status
from tilewright.planning.grouped import MAX_GROUPS

PRECISIONS = (f16, f32, f64, c64, c128)
# The types of A and B, of C and D, and of alpha and beta
MIXES = (
    *((dtype, dtype, dtype) for dtype in PRECISIONS),
    *((narrow, result, f32) for narrow in (f16, bf16) for result in (narrow, f32)),
    (i8, i32, i32),
)


class Rule(NamedTuple):
    condition: str
    status: Status
    cause: str = ""  # whose fields are names, as in a condition


_VALUE, _SIZE, _POINTER = Status.invalid_value, Status.invalid_size, Status.invalid_pointer
_NULL, _IN_PLACE = "is needed, but is None or holds a null pointer", "c and d are the same pointer, so"

OF_SIZES = (
    Rule("is_triangular and uplo != 121 and uplo != 122", _VALUE, "uplo is no triangle: use 'U', 'L' or 121, 122"),
    *(
        Rule(f"{name} < 111 or {name} > 113", _VALUE, f"{name} is no operation: use 'N', 'T', 'C' or 111, 112, 113")
        for name in ("trans_a", "trans_b")
    ),
    Rule("trans_a == banned", _VALUE, "trans_a is wrong for complex numbers: syrk takes 'T', and herk takes 'C'"),
    *(Rule(f"{x} < 0", _SIZE, f"{x} is {{{x}}}, and cannot be negative") for x in ("n", "m", "k", "batch_count")),
    *(
        Rule(f"ld{name} < {rows}", _SIZE, f"ld{name} is {{ld{name}}}, but {name} is stored with {{{rows}}} rows")
        for name, rows in zip("abcd", ("rows_a", "rows_b", "m", "m"), strict=True)
    ),
    Rule("m == 0 or n == 0 or batch_count == 0", Status.success),
    Rule("not beta", _POINTER, f"beta {_NULL}"),
    Rule("k > 0 and not alpha", _POINTER, f"alpha {_NULL}"),
    Rule("is_ex and not d", _POINTER, f"d {_NULL}"),
)
# Only the C library has groups.
OF_GROUPS = (
    Rule("is_grouped and cut != 1 and cut != 2", _VALUE, "cut is neither tilewright_cut_n nor tilewright_cut_k"),
    Rule(f"is_grouped and batch_count > {MAX_GROUPS}", _SIZE, f"a product takes at most {MAX_GROUPS} groups"),
    Rule("is_grouped and not sizes", _POINTER, f"sizes {_NULL}"),
)
# These depend on the values of the scalars.
OF_OPERANDS = (
    Rule("not is_ex and beta_is_one and not multiplies", Status.success),
    Rule("not c and not (is_ex and beta_is_zero)", _POINTER, f"c {_NULL}"),
    *(Rule(f"multiplies and not {name}", _POINTER, f"{name} {_NULL}") for name in "ab"),
    Rule("in_place and ldc != ldd", _SIZE, f"{_IN_PLACE} ldc and ldd must be equal"),
    Rule("in_place and c_type != d_type", _VALUE, f"{_IN_PLACE} c_type and d_type must be equal"),
    Rule("in_place and stride_c != stride_d", _SIZE, f"{_IN_PLACE} stride_c and stride_d must be equal"),
)


@cache
def _compiled(condition: str) -> CodeType:
    return compile(condition, "<rule>", "eval")


def passes(rules: Iterable[Rule], names: Mapping[str, object]) -> bool:
    """False for a quick return. Raises for a call that fails."""
    for condition, status, cause in rules:
        if eval(_compiled(condition), {}, names):
            if status is Status.success:
                return False
            raise BlasError(status, cause.format_map(names))
    return True
