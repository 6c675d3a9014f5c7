"""Profile lines, which are also what the tools take as YAML.

Real ones are not always valid YAML, so this only looks for keys and values.
"""

import re
from collections.abc import Iterator
from itertools import product
from math import prod

from tilewright.bench.logs import hipblaslt, rocblas
from tilewright.bench.logs.flags import OFF, Flags, Syntax, UnreadableError, quoted

_MAX_EXPANSION = 4096  # problems that the lists and ranges of one line may stand for

_QUOTES = "\"' \t"
_PAIR = re.compile(r"""\b(\w++)["'\s]*+:\s*+(\[[^\[\]]*+\]|[^,;}]*+)""")
_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})(?:\.\.([1-9]\d{0,17}))?", re.ASCII)
_OTHER_KEYS = {"rocblas_function": "function"} | {
    key: key for key in ("call_count", "atomics_mode", "solution_name", "kernel_name", "name", "category", "timing")
}


def syntax_of(pairs: dict[str, str]) -> Syntax | None:
    """None if the record is of no GEMM."""
    function = pairs.get("rocblas_function") or pairs.get("function", "")
    if "rocblas_function" not in pairs and "m" not in pairs:
        return None
    return hipblaslt.SYNTAX if function == "matmul" else rocblas.SYNTAX if rocblas.is_gemm(function) else None


def pairs_in(text: str) -> dict[str, str]:
    """Of the record that `text` starts with."""
    return {key: value.strip(_QUOTES) for key, value in _PAIR.findall(text.partition("}")[0])}


def settings(pairs: dict[str, str], syntax: Syntax) -> Iterator[Flags]:
    """One for each combination of the values in lists, and in ranges such as `64..256..64`."""
    flags, choices = Flags(), {}
    for key, value in pairs.items():
        if name := syntax.names.get(key) or _OTHER_KEYS.get(key):
            flags[name] = value
            if value.startswith("[") or ".." in value:
                choices[name] = _values(value)
        elif value not in OFF:  # new releases add keys, which are harmless while they are off
            raise UnreadableError(f"unknown key {quoted(key)}")
    if flags.get("grouped_gemm", "") not in OFF:  # here a list means several problems, and not a size for each group
        raise UnreadableError("grouped_gemm is supported only on a command line")
    if syntax is rocblas.SYNTAX and not flags.keys() >= {"transa", "transb"}:
        raise UnreadableError("transA and transB must both be given")
    _limit(prod(map(len, choices.values())))
    for values in product(*choices.values()):
        yield Flags(flags | dict(zip(choices, values, strict=True))) if choices else flags


def in_yaml(line: str, syntax: Syntax) -> Iterator[Flags]:
    """For a tool that reads only its own records. Those of functions that are no GEMM give nothing."""
    text = line.partition("#")[0].strip()
    if text in ("", "---", "..."):
        return
    if not re.fullmatch(r"(?:-\s*+)?\{[^{}]*+\}", text):
        raise UnreadableError("this is no record of the form - { key: value, ... }, and other YAML is not supported")
    pairs = pairs_in(text)
    if not (function := pairs.get("rocblas_function") or pairs.get("function")):
        raise UnreadableError("the record names no function")
    if rocblas.is_gemm(function) if syntax is rocblas.SYNTAX else function == "matmul":
        yield from settings(pairs, syntax)


def _values(text: str) -> list[str]:
    values: list[str] = []
    for item in re.split("[,;]", text.strip("[]")):
        span = _RANGE.fullmatch(item := item.strip(_QUOTES))
        steps = range(int(span[1]), int(span[2]) + 1, int(span[3] or 1)) if span else ()
        _limit(len(values) + len(steps))
        values += map(str, steps or [item])
    return values


def _limit(count: int) -> None:
    if count > _MAX_EXPANSION:
        raise UnreadableError(f"its lists and ranges make more problems than the limit of {_MAX_EXPANSION:,} a line")
