"""What hipblaslt-bench makes of its options."""

import re
from collections.abc import Iterator
from functools import lru_cache
from math import inf

from tilewright.arrays.dtypes import BYTE_TYPES, u8
from tilewright.bench.logs import rocblas
from tilewright.bench.logs.call import LoggedCall, scalar, settled, stored_shapes
from tilewright.bench.logs.flags import DTYPES, OFF, Flags, Syntax, UnreadableError
from tilewright.formats.format import SCALE_TYPES
from tilewright.products.bench_lines import COMPUTE_TYPE_OF_MODE

_REFUSED_SWITCHES = """
    --scaleAlpha_vector --amaxScaleA --amaxScaleB --amaxD --use_e --gradient --swizzleA --swizzleB
"""
_REFUSED_OPTIONS = "--compute_input_typeA --compute_input_typeB --batch_mode --bias_stride"
SYNTAX = Syntax(
    valued=f"""{rocblas.SHARED_OPTIONS} {_REFUSED_OPTIONS} --transA --transB --lde --stride_e --scale_type
        --activation_type --activation_arg1 --activation_arg2 --bias_source --bias_type --scaleA? --scaleB? --scaleC?
        --scaleD? --aux_type --api_method --algo_method --requested_solution --splitk --wgm --rotating
        --skip_slow_solution_ratio""",
    switches=f"""{rocblas.SHARED_SWITCHES} {_REFUSED_SWITCHES} --verify=-v=--norm_check --bias_vector --c_equal_d
        --grouped_gemm --use_user_args --use_gpu_timer --flush --print_kernel_info --dump_matrix""",
    refused=f"{_REFUSED_SWITCHES} {_REFUSED_OPTIONS} --scaleC --scaleD",
)

ACTIVATIONS = {"none": "", "relu": "relu", "gelu": "gelu_tanh", "swish": "silu", "sigmoid": "sigmoid"}
_MX_SCALE = "1x32:e8m0"
_SCALES = {"1": "scalar", "s": "scalar", "scalar": "scalar", "true": "scalar", "3": _MX_SCALE}
_SCALES |= {"2": "vector", "v": "vector", "vector": "vector"} | dict.fromkeys(OFF, "")
_SCALE_TYPES = "|".join(each.name for each in SCALE_TYPES if each is not u8)  # which is logged as e8m0
_BLOCK = re.compile(rf"(-1|[1-9]\d{{0,8}})x(-1|[1-9]\d{{0,8}}):({_SCALE_TYPES})", re.ASCII)
_BIAS_LENGTHS = {"a": "m", "d": "m", "b": "n"}
_MODES = {name: mode for mode, name in COMPUTE_TYPE_OF_MODE.items()} | {"x": "tf32"}
_SIZE = 128
OF_EACH_GROUP = ("m", "n", "k", *(f"{x}{name}" for x in ("ld", "stride_") for name in "abcde"))


def call_of(flags: Flags, *, logged: bool, order: str = "column") -> LoggedCall:
    """With the tool's defaults. As it does, this raises leading dimensions and strides that are too small."""
    if flags.switch("grouped_gemm"):
        groups = tuple(call_of(each, logged=logged, order=order) for each in _of_each_group(flags))
        return groups[0]._replace(groups=groups)
    SYNTAX.refuse_unsupported(flags)
    flags.choice("function", {"matmul": None}, None)
    precision = flags.type_name("precision", "f16_r")
    a, b, d = (flags.type_name(name, precision) for name in ("a_type", "b_type", "d_type"))
    c, bias_type = _type_of_addend(flags, "c_type", precision, d), _type_of_addend(flags, "bias_type", d, d)
    compute, math = _compute_type(flags.get("compute_type", "f32_r"), a, b)

    m, n, k = flags.size("m", _SIZE), flags.size("n", _SIZE), flags.size("k", _SIZE)
    batch, trans_a, trans_b = flags.size("batch_count", 1), flags.operation("transa"), flags.operation("transb")
    shapes, leading, strides = stored_shapes(m, n, k, trans_a, trans_b, order), [], []
    any_stride = flags.switch("any_stride")
    for name, (length, lines) in zip("abcd", shapes, strict=True):
        leading.append(max(flags.size(f"ld{name}", 0), length, 1))
        stride = flags.size(f"stride_{name}", packed := leading[-1] * lines)
        strides.append(stride if any_stride else max(stride, packed))
    rocblas.check_results_apart(*shapes[3], leading[3], strides[3], batch)

    conjugated = [name for name, each, op in (("a", a, trans_a), ("b", b, trans_b)) if op == "C" and each[-1] == "c"]
    if conjugated and not logged:
        raise UnreadableError(f"--trans{conjugated[0].upper()} C is not supported: use N or T")
    bias = flags.choice("bias_source", _BIAS_LENGTHS, "m") if flags.switch("bias_vector") else ""
    scalars = scalar(flags, "alpha", 1.0, d, compute), scalar(flags, "beta", 0.0, d, compute)
    fields = (m, n, k, batch, trans_a, trans_b, *leading, *strides, a, b, c, d, compute, *scalars)
    epilogue = bias, bias and bias_type, _activation(flags), _scale(flags, "A", a), _scale(flags, "B", b)
    notes = " ".join(f"{name}=conjugated" for name in conjugated)
    call = LoggedCall._make((*fields, "matmul", math, *epilogue, order, notes, (), ""))
    return settled(call) if logged else call


def _of_each_group(flags: Flags) -> Iterator[Flags]:
    """There are as many as the most repeated option has values. One with fewer gives its last to every group."""
    lists = {name: flags.every(name) for name in OF_EACH_GROUP if name in flags}
    count = max(map(len, lists.values()), default=1)
    for number in range(count):
        own = {name: values[number] for name, values in lists.items() if len(values) == count}
        yield Flags(flags | own, grouped_gemm="0")


def _type_of_addend(flags: Flags, name: str, default: str, d: str) -> str:
    return d if flags.get(name) in ("default", "invalid", "non-supported type") else flags.type_name(name, default)


@lru_cache
def _compute_type(text: str, a: str, b: str) -> tuple[str, str]:
    """Its name, and the math mode that it stands for."""
    text = text.lower().removeprefix("c_")  # a profile's prefix
    if text == "f32_f16_r":
        raise UnreadableError("--compute_type f32_f16_r is not supported")
    if math := _MODES.get(text):
        return COMPUTE_TYPE_OF_MODE[math], math
    compute = Flags(compute_type=text).type_name("compute_type", "")
    rocblas.check_compute_type(a, b, compute)
    return compute, "default"


def _activation(flags: Flags) -> str:
    activation = flags.choice("activation_type", ACTIVATIONS, "")
    for name, neutral in (("activation_arg1", (0, 1) if activation == "silu" else (0,)), ("activation_arg2", (0, inf))):
        if activation and flags.real(name, 0) not in neutral:
            raise UnreadableError(f"--{name} is not supported")
    return activation


def _scale(flags: Flags, letter: str, factor: str) -> str:
    if (name := f"scale{letter.lower()}") not in flags:
        return ""
    scale = flags[name] if _BLOCK.fullmatch(flags[name]) else flags.choice(name, _SCALES, "", "0123")
    if scale and DTYPES[factor] not in BYTE_TYPES:
        raise UnreadableError(f"--scale{letter} is not supported on {factor}, only on types of 8 bits or fewer")
    return scale
