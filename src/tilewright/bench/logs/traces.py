"""Trace lines, as the options of the tool that would repeat them."""

import re

from tilewright.bench.logs.flags import OFF, Flags, UnreadableError, quoted
from tilewright.bench.logs.hipblaslt import ACTIVATIONS
from tilewright.products.bench_lines import lacking_in

_CELL = re.compile(r"\([^()]*+\)|[^,;\t]++")  # a complex number is one, whatever stands between its parts
_ARGUMENTS = """function transa transb m n k alpha a a_type lda stride_a b b_type ldb stride_b beta c c_type ldc
    stride_c d d_type ldd stride_d batch_count compute_type algo solution_index flags"""

_DESCRIPTOR = re.compile(r"\b([abcd])(?:desc)?=\[([^\[\]]*+)\]")
_SETTING = re.compile(r"\b(\w++)=([^\s\[\]\";]++)")
_TYPES = {"16f": "f16_r", "16bf": "bf16_r", "32f": "f32_r", "64f": "f64_r", "8i": "i8_r", "32i": "i32_r"}
_TYPES |= {"8f_e4m3": "f8_r", "8f_e5m2": "bf8_r", "8f_e4m3_fnuz": "f8_fnuz_r", "8f_e5m2_fnuz": "bf8_fnuz_r"}
_TYPES |= {"6f_e2m3": "f6_r", "6f_e3m2": "bf6_r", "4f_e2m1": "f4_r"}
_TYPES |= {"32xf": "xf32_r", "32f_fast_xf32": "xf32_r", "32f_fast_16bf": "f32_bf16_r", "32f_16bf": "f32_bf16_r"}
_ACTIVATIONS = ACTIVATIONS.keys() - {"none"}


def rocblas_flags(text: str) -> Flags:
    """The function and its arguments in order, with commas between."""
    cells = [cell.strip("\"' ") for cell in _CELL.findall(text)]
    lacking = lacking_in(function := cells[0])
    names = [name for name in _ARGUMENTS.split() if name not in lacking]
    if len(cells) < len(names) or any(cell and "atomics" not in cell for cell in cells[len(names) :]):
        raise UnreadableError(
            f"{quoted(function)} has {len(names) - 1} arguments, but this has {len(cells) - 1} values"
        )
    flags = Flags(zip(names, cells, strict=False))
    for name in ("alpha", "beta"):
        if len(parts := re.split("[,;:]", flags[name].strip("()"))) == 2:
            flags[name], flags[name + "i"] = parts
    return flags


def hipblaslt_flags(text: str) -> Flags:
    """Each matrix has a descriptor such as `Adesc=[type=R_16F rows=8 cols=4 ld=8]`."""
    matrices = {name: dict(_SETTING.findall(content)) for name, content in _DESCRIPTOR.findall(text)}
    rest = dict(_SETTING.findall(text))
    try:
        flags = Flags(transa=rest["transa"].removeprefix("op_"), transb=rest["transb"].removeprefix("op_"))
        flags |= {"m": matrices["d"]["rows"], "n": matrices["d"]["cols"], "any_stride": "1"}
        flags |= {"k": matrices["a"]["cols" if flags["transa"] == "n" else "rows"]}
        flags |= {"batch_count": matrices["d"].get("batch_count", "1"), "alpha": rest["alpha"], "beta": rest["beta"]}
        for name in "abcd":
            matrix = matrices[name]
            flags |= {f"{name}_type": _type(matrix["type"]), f"ld{name}": matrix["ld"]}
            flags |= {f"stride_{name}": matrix.get("batch_stride", "0")}
        flags |= {"compute_type": _type(rest["computetype"]), "bias_type": _type(rest.get("biastype", "default"))}
        words = set(rest["epilogue"].split("_")) - {"rocblaslt", "epilogue", "default", "ext"}
    except KeyError as missing:
        raise UnreadableError(f"the trace is incomplete: it lacks {missing}") from None
    if words - {"bias", *_ACTIVATIONS} or len(words - {"bias"}) > 1:
        raise UnreadableError(f"{quoted(rest['epilogue'].upper())} is not supported")
    flags |= {"bias_vector": str("bias" in words), "activation_type": next(iter(words - {"bias"}), "none")}
    flags["scalealpha_vector"] = str(rest.get("alphavector", "0").removeprefix("0x") not in OFF)
    return flags


def _type(name: str) -> str:
    return _TYPES.get(name.partition("_")[2], name)
