"""The command lines of rocblas-bench and hipblaslt-bench, as those libraries write them into their logs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from tilewright.arrays import dtypes

Fields: TypeAlias = Mapping[str, object]  # by the names of the options; None leaves one out, and True is a switch

TYPE_NAMES = {
    dtypes.f16: "f16_r",
    dtypes.bf16: "bf16_r",
    dtypes.f32: "f32_r",
    dtypes.f64: "f64_r",
    dtypes.c64: "f32_c",
    dtypes.c128: "f64_c",
    dtypes.i8: "i8_r",
    dtypes.i32: "i32_r",
    dtypes.e4m3: "f8_r",
    dtypes.e5m2: "bf8_r",
    dtypes.e4m3fnuz: "f8_fnuz_r",
    dtypes.e5m2fnuz: "bf8_fnuz_r",
    dtypes.e2m3: "f6_r",
    dtypes.e3m2: "bf6_r",
    dtypes.e2m1: "f4_r",
}
COMPUTE_TYPE_OF_MODE = {"tf32": "xf32_r", "bf16": "f32_bf16_r"}  # how hipBLASLt asks for these math modes

_ROCBLAS = (
    "api f r uplo transposeA transposeB m n k alpha a_type lda stride_a b_type ldb stride_b beta c_type ldc stride_c "
    "d_type ldd stride_d batch_count compute_type algo solution_index flags math_mode "
    "atomics_allowed atomics_not_allowed"
)
_ONLY_EX = "a_type b_type c_type d d_type ldd stride_d compute_type algo solution_index flags"
_HIPBLASLT = (
    "api_method m n k lda ldb ldc ldd stride_a stride_b stride_c stride_d alpha beta transA transB batch_count "
    "scaleA scaleB bias_vector bias_source a_type b_type c_type d_type scale_type bias_type compute_type "
    "activation_type any_stride"
)


def type_name(dtype: dtypes.DType) -> str:
    return TYPE_NAMES.get(dtype.plain, "invalid")


def lacking_in(function: str) -> list[str]:
    """The arguments of the other functions that one of rocBLAS's does not have."""
    is_rank_k = function.startswith(("syrk", "herk"))
    lacking = ["m" if is_rank_k or function.startswith("gemmt") else "uplo"]
    lacking += ["transposeB", "ldb", "stride_b"] * is_rank_k + ([] if "_ex" in function else _ONLY_EX.split())
    lacking += [] if "strided" in function else [f"stride_{name}" for name in "abcd"]
    return lacking + ([] if "batched" in function else ["batch_count"])


def rocblas_line(function: str, fields: Fields, notes: Fields) -> str:
    """Takes the fields of the widest function, and leaves out those that this one lacks."""
    lacking = lacking_in(function) + (["r"] if function.endswith("_ex") else [])
    sizes = (fields[name] for name in ("m", "n", "k", "lda", "ldb", "ldc", "ldd", "batch_count"))
    is_wide = any(isinstance(size, int) and abs(size) >= 1 << 31 for size in sizes)
    fields = {**fields, **dict.fromkeys(lacking), "f": function, "api": 1 if is_wide else None}
    return _line("./rocblas-bench", _options(_ROCBLAS, fields, "g"), notes)


def hipblaslt_line(fields: Fields, notes: Fields) -> str:
    # Without --any_stride the tool would raise a stride of 0, which shares an operand, to a packed one.
    fields = {**fields, "api_method": "c", "any_stride": True}
    return _line("hipblaslt-bench", _options(_HIPBLASLT, fields, "f"), notes)


def _options(order: str, fields: Fields, style: str) -> Iterator[str]:
    def number(value: float) -> str:
        return format(value, style if not value or abs(value) >= 1e-3 else "g")  # six decimals would lose the rest

    for name in order.split():
        option, value = "-" * min(len(name), 2) + name, fields.get(name)
        if isinstance(value, float | complex):
            yield f"{option} {number(value.real)}" + (f" {option}i {number(value.imag)}" if value.imag else "")
        elif value is not None:
            yield option if value is True else f"{option} {value}"


def _line(command: str, options: Iterable[str], notes: Fields) -> str:
    """What the options cannot say follows in a comment, so that the line still runs in a shell."""
    comment = [f"{name}={note}" for name, note in notes.items() if note is not None]
    return " ".join([command, *options, *(["#", *comment] if comment else [])])
