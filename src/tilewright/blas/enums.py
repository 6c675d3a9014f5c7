"""rocBLAS's enumerations, with its numbers, and the error that carries a status."""

import re
from enum import IntEnum, IntFlag
from typing import Any, Self

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.products.bench_lines import TYPE_NAMES

_PREFIX = re.compile("^rocblas_(status_|operation_|fill_|datatype_|pointer_mode_|atomics_|gemm_algo_|gemm_flags_)?")


class _Named(IntEnum):
    """Calling one takes a number or a name, in any case, with or without rocBLAS's prefix."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        name = _PREFIX.sub("", value.lower()) if isinstance(value, str) else None
        return next((member for each, member in cls.__members__.items() if each.lower().rstrip("_") == name), None)


class Status(_Named):
    success = 0
    invalid_handle = 1
    not_implemented = 2
    invalid_pointer = 3
    invalid_size = 4
    memory_error = 5
    internal_error = 6
    perf_degraded = 7
    size_query_mismatch = 8
    size_increased = 9
    size_unchanged = 10
    invalid_value = 11
    continue_ = 12
    check_numerics_fail = 13
    excluded_from_build = 14
    arch_mismatch = 15


class BlasError(RuntimeError):
    """A call failed. `status` is what rocBLAS would return."""

    status: Status

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return f"{self.status.name}: {self.args[1]}"


class Operation(_Named):
    none = N = 111
    transpose = T = 112
    conjugate_transpose = C = 113


class Fill(_Named):
    upper = U = 121
    lower = L = 122


class DataType(_Named):
    f16_r = h = 150
    f32_r = s = 151
    f64_r = d = 152
    f16_c = 153
    f32_c = c = 154
    f64_c = z = 155
    i8_r = 160
    u8_r = 161
    i32_r = 162
    u32_r = 163
    i8_c = 164
    u8_c = 165
    i32_c = 166
    u32_c = 167
    bf16_r = 168
    bf16_c = 169
    f8_r = 170
    bf8_r = 171
    invalid = 255

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """Also takes what `out_dtype` does: "bf16", or a type of NumPy's or torch's."""
        try:
            return super()._missing_(value) or super()._missing_(TYPE_NAMES[as_dtype(value, "", tuple(TYPE_NAMES))])
        except TypeError:
            return None


DTYPES: dict[DataType, DType] = {DataType[name]: each for each, name in TYPE_NAMES.items() if hasattr(DataType, name)}


class PointerMode(_Named):
    host = 0
    device = 1


class MathMode(_Named):
    default = default_math = 0
    xf32 = xf32_xdl_math_op = tf32 = 1


class AtomicsMode(_Named):
    not_allowed = 0
    allowed = 1


class GemmAlgo(_Named):
    standard = 0
    solution_index = 1


class GemmFlags(IntFlag):
    """Only `check_solution_index` has an effect here."""

    none = 0
    use_cu_efficiency = 2
    fp16_alt_impl = 4
    check_solution_index = 8
    fp16_alt_impl_rnz = 16
    stochastic_rounding = 32

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if isinstance(value, str):
            return cls.__members__.get(_PREFIX.sub("", value.lower()))
        return super()._missing_(value)


def member_of(kind: type[IntEnum] | type[IntFlag], given: Any) -> Any:
    """The member that a name or a number stands for, or None."""
    try:
        return kind(given)
    except (TypeError, ValueError):
        return None


def setting(kind: type[IntEnum] | type[IntFlag], given: Any, name: str) -> int:
    """A value that rocBLAS does not validate: any number passes, but a name must be known."""
    if (member := member_of(kind, given)) is None and not hasattr(given, "__index__"):
        raise BlasError(Status.invalid_value, f"{name} is {given!r}: use {', '.join(kind.__members__)} or a number")
    return int(given) if member is None else member
