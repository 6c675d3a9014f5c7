"""What rocblas-bench makes of its options."""

import re
from functools import cache

from tilewright.arrays.dtypes import accumulator_for
from tilewright.bench.logs.call import LoggedCall, results_overlap, scalar, settled, stored_shapes
from tilewright.bench.logs.flags import DTYPES, Flags, Syntax, UnreadableError, quoted
from tilewright.blas.call import describe
from tilewright.blas.checks import types_of
from tilewright.blas.enums import BlasError
from tilewright.products.bench_lines import type_name

SHARED_OPTIONS = """
    --function=-f -m=--sizem -n=--sizen -k=--sizek --lda --ldb --ldc --ldd --stride_a --stride_b --stride_c --stride_d
    --batch_count=--batch --alpha --alphai --beta --betai --precision=-r --a_type --b_type --c_type --d_type
    --compute_type --initialization=--init --iters=-i --cold_iters=-j --solution_index --device --workspace --yaml
    --data --function_filter --name_filter --target
"""
SHARED_SWITCHES = "--any_stride --HMM --log_function_name --help=-h --version"
SYNTAX = Syntax(
    valued=f"""{SHARED_OPTIONS} --transA=--transposeA --transB=--transposeB --verify=-v=--norm_check
        --test=-t=--unit_check --algo --flags --math_mode --flush_batch_count --flush_memory_size --parallel_devices
        --api --workspace_size --kl --ku --incx --incy --stride_x --stride_y --side --uplo --diag --geam_ex_op
        --composite_compute_type""",
    switches=f"""{SHARED_SWITCHES} --atomics_allowed --atomics_not_allowed --outofplace=--c_noalias_d --fortran
        --log_datatype -z""",
    refused="",
)

_FUNCTION = re.compile(r"(?:testing_|rocblas_)?([hsdcz]?)(gemm(?:_batched|_strided_batched)?)(_ex3?)?(?:_64)?")
TRIANGULAR = re.compile(r"(?:gemmt|syrk|herk)(?:_batched|_strided_batched)?")
FUNCTIONS = {
    f"gemm{form}{ex}": f"gemm{form}{ex}" for ex in ("", "_ex") for form in ("", "_batched", "_strided_batched")
}
_ARITHMETIC_FLAGS = {1: "pack_int8x4", 4: "fp16_alt_impl", 16: "fp16_alt_impl_round", 32: "stochastic_rounding"}
_HARMLESS_FLAGS = ("none", "use_cu_efficiency", "check_solution_index")
_TYPE_OPTIONS = ("a_type", "b_type", "c_type", "d_type", "compute_type")
_NO_EPILOGUE = ("",) * 5
_MATH_MODES = {"0": "default", "1": "tf32"}
_SIZE, _STRIDE = 128, 16384  # the defaults, whatever the other sizes are


def is_gemm(function: str) -> bool:
    return _FUNCTION.fullmatch(function.lower()) is not None


def call_of(flags: Flags, *, tight: bool, logged: bool, raised: list[tuple[str, int]] | None = None) -> LoggedCall:
    """With the tool's defaults and fix-ups, which are added to `raised` for it to announce.

    Args:
        tight: Whether a missing leading dimension or stride is the least, as in YAML, or else the command line's.
        logged: Whether a program made this call. Its D is then as stated, and its results may lie side by side.
    """
    if "function" not in flags:
        raise UnreadableError(f"the function is missing: give -f with one of {', '.join(FUNCTIONS)}")
    parts = _FUNCTION.fullmatch(flags["function"].lower())
    if parts is None or parts[3] == "_ex3":
        raise UnreadableError(f"function {quoted(flags['function'])} is not supported: use {', '.join(FUNCTIONS)}")
    letter, form, ex = parts.groups("")
    precision = Flags(letter=letter).type_name("letter", "") if letter else flags.type_name("precision", "f32_r")
    a, b, c, d, compute = (flags.type_name(name, precision) for name in _TYPE_OPTIONS) if ex else [precision] * 5
    has_d = ex and (logged or flags.switch("outofplace"))
    d = d if has_d and (not logged or "d_type" in flags) else c
    check_compute_type(a, b, compute)

    m, n, k = flags.size("m", _SIZE), flags.size("n", _SIZE), flags.size("k", _SIZE)
    batch = 1 if form == "gemm" else flags.size("batch_count", 1)
    trans_a, trans_b = flags.operation("transa"), flags.operation("transb")
    leading, strides, raised = list[int](), list[int](), [] if raised is None else raised
    for name, (rows, columns) in zip("abcd", stored_shapes(m, n, k, trans_a, trans_b, "column"), strict=True):
        follows_c = name == "d" and (logged or not ex)
        step = flags.size(f"ld{name}", leading[2] if follows_c else max(rows, 1) if tight else _SIZE)
        if step < rows:
            raised.append((f"ld{name}", step := rows))
        leading.append(step := step or 1)
        usual = strides[2] if follows_c and step == leading[2] else step * columns if tight else _STRIDE
        stride = flags.size(f"stride_{name}", usual) if "strided" in form else 0
        is_short = name in "cd" and "strided" in form and stride < step * columns and not flags.switch("any_stride")
        if is_short and (not logged or results_overlap(rows, columns, step, stride, batch)):
            raised.append((f"stride_{name}", stride := step * columns))
        strides.append(stride)
        if name == "c" and not ex:
            break
    if not has_d:
        leading[3:], strides[3:] = leading[2:3], strides[2:3]
    if "strided" in form:
        check_results_apart(m, n, leading[3], strides[3], batch)

    unsupported = _arithmetic_flags(flags) if ex else ""
    if unsupported and not logged:
        raise UnreadableError(f"--flags {unsupported} is not supported")
    scalars = scalar(flags, "alpha", 1.0, d, compute), scalar(flags, "beta", 0.0, d, compute)
    math = flags.choice("math_mode", _MATH_MODES, "default") if a == "f32_r" else "default"
    fields = (m, n, k, batch, trans_a, trans_b, *leading, *strides, a, b, c, d, compute, *scalars)
    notes = unsupported and f"flags={unsupported}"
    call = LoggedCall._make((*fields, FUNCTIONS[form + ex], math, *_NO_EPILOGUE, "column", notes, (), ""))
    return settled(call) if logged else call


def triangular_call_of(flags: Flags) -> LoggedCall:
    """A program's syrk, herk or gemmt, as the square product that it is half of. A batch is taken to be strided."""
    routine, _, form = flags["function"].lower().partition("_")
    square = Flags(flags | {"function": "gemm_strided_batched" if form else "gemm", "m": flags.get("n", str(_SIZE))})
    if routine != "gemmt":
        turned = "n" if flags.operation("transa") != "N" else "c" if routine == "herk" else "t"
        square |= {"transb": turned} | {f"{x}b": flags[f"{x}a"] for x in ("ld", "stride_") if f"{x}a" in flags}
    call = call_of(square, tight=True, logged=True)
    return call._replace(function=routine, uplo=flags.choice("uplo", {"u": "U", "l": "L"}, "U"))


@cache
def check_compute_type(a: str, b: str, compute: str) -> None:
    """Sums are kept in one type for each pair of factors, which is also good enough where f16 is asked for."""
    ours = type_name(accumulator_for(DTYPES[a], DTYPES[b]))
    if compute != ours and (a, b, compute) not in (("f16_r",) * 3, ("i8_r", "i8_r", "f32_r")):
        raise UnreadableError(f"compute_type {compute} is not supported for {a} by {b}: it must be {ours}")


def check_types(call: LoggedCall) -> None:
    """That rocBLAS has this mix of them. A log's line need not: what matters there is that we can run it."""
    types = (call.a_type, call.b_type, call.c_type, call.d_type, call.compute_type)
    names = (call.trans_a, call.trans_b, *types, 0, 0, None)
    try:
        types_of(describe("gemm_ex", names, (0,) * 13), DTYPES[call.compute_type])
    except BlasError as error:
        raise UnreadableError(error.args[1]) from None


def check_results_apart(length: int, lines: int, leading: int, stride: int, batch: int) -> None:
    if results_overlap(length, lines, leading, stride, batch):
        raise UnreadableError(f"with a stride of {stride} the batch's results overlap: use {leading * lines} or more")


def _arithmetic_flags(flags: Flags) -> str:
    """Those of gemm_ex's flags that would change the result. Profiles give them by name."""
    if (text := flags.get("flags", "0").lower()) in _HARMLESS_FLAGS:
        return ""
    if text in (*_ARITHMETIC_FLAGS.values(), "invalid"):  # which is how a profile writes several at once
        return text
    return "+".join(name for bit, name in _ARITHMETIC_FLAGS.items() if flags.size("flags", 0) & bit)
