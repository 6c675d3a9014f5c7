"""Finding the products in a line of a log, among whatever people paste with them. All text here is in lower case."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias

from tilewright.bench.logs import hipblaslt, records, rocblas, traces
from tilewright.bench.logs.call import LoggedCall
from tilewright.bench.logs.flags import Flags, UnreadableError
from tilewright.planning.options import MATH_MODES

Counted: TypeAlias = tuple[LoggedCall, int]

_BEFORE_OPTIONS = r"""(?:\.exe)?["']?[\s;]++(?=[-\u2013\u2014])"""  # a word processor's dashes too, to be reported
# The groups only name the kind. They come last because `re` skips ahead quickly to branches that start with a letter.
START = re.compile(
    rf"""rocblas-bench{_BEFORE_OPTIONS}(?P<rocblas>)
    | hipblaslt-bench{_BEFORE_OPTIONS}(?P<hipblaslt>)
    | \$\{{?(?=\w*?bench)\w++\}}?{_BEFORE_OPTIONS}(?P<variable>)
    | \{{(?=[^{{}}]*?function["'\s]*+:)(?P<record>)
    | rocblas_[hsdcz]?gemm\w{{0,32}}+["']?[,;\t]["' ]*+\w{{1,3}}["']?[,;\t](?P<trace>)
    | \[trace\]\[rocblaslt_matmul\](?P<matmul>)""",
    re.VERBOSE,
)
_COMMENT = re.compile(r"""(?:^|[\s"])(?:#|//)""")  # and not the end of a root's prompt
_COUNT = re.compile(r"""[\s"]*+(\d{1,18})[\s;](?!.*\d:\d\d)""", re.ASCII)  # and not the day of a date
_ARGUMENT = re.compile(r"""\s-[\w-]++\s++["']?$""")
_END = re.compile(r"[|;&<>`#)]")
_DESCRIPTOR = re.compile(r"\s\d$")
_ADDRESS = re.compile(r"0x0*+[0-9a-f]++")
_SIZES = frozenset({"-m", "-n", "-k", "--sizem", "--sizen", "--sizek"})
_NOT_A_RUN = frozenset({"--yaml", "--data", "--help", "-h", "--version"})
_WORDS = re.compile(r"\s[a-z]++[,.]? ++[a-z]++\b")
_NOTE = re.compile(r"\b([a-z]++)=(\S++)")
_APPROXIMATED = {"alpha", "beta", "a", "b", "c", "d", "bias"}


def repeats(start: re.Match[str]) -> int:
    """How often a line stands for its calls, by what comes before them: `uniq -c`'s count, or 0 if it is no call."""
    before = start.string[: start.start()]
    if ("#" in before or "//" in before) and _COMMENT.search(before):
        return 0
    if start.lastgroup == "variable" and _ARGUMENT.search(before[-100:]):
        return 0
    return int(count[1]) if (count := _COUNT.match(before)) else 1


def essence(start: re.Match[str]) -> str:
    """The rest of the line, without the addresses in which repeats of a call differ."""
    text = start.string[start.start() :]
    return _ADDRESS.sub("0x1", text) if start.lastgroup in ("trace", "matmul") else text


def calls_in(text: str) -> list[Counted]:
    """A line may hold several, joined by a shell's operators or written at once by two processes."""
    code, _, comment = text.partition("#")
    starts, found = list(START.finditer(code)), list[Counted]()
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), None], strict=False):
        part = code[start.start() : end]
        if start.lastgroup == "record":
            found += _from_record(part)
        elif start.lastgroup == "matmul":
            found.append((hipblaslt.call_of(traces.hipblaslt_flags(part), logged=True), 1))
        elif start.lastgroup == "trace":
            if rocblas.is_gemm((flags := traces.rocblas_flags(part))["function"]):
                found.append((rocblas.call_of(flags, tight=True, logged=True), 1))
        elif call := _from_command(start[0], code[start.end() : end], "" if end else comment, is_cut=bool(end)):
            found.append((call, 1))
    return found


def _from_record(text: str) -> Iterator[Counted]:
    if (syntax := records.syntax_of(pairs := records.pairs_in(text))) is None:
        return
    if "}" not in text:
        raise UnreadableError("the record is cut short: it has no closing brace")
    for flags in records.settings(pairs, syntax):
        count = flags.size("call_count", 1)
        if syntax is rocblas.SYNTAX:
            yield rocblas.call_of(flags, tight=True, logged=True), count
        else:
            yield hipblaslt.call_of(flags, logged=True), count


def _from_command(command: str, rest: str, comment: str, *, is_cut: bool) -> LoggedCall | None:
    rest = rest.replace(";", " ") if command.endswith(";") else rest  # a spreadsheet gave each word a cell
    if end := _END.search(rest):
        options, after = rest[: end.start()], rest[end.start() :]
        options = _DESCRIPTOR.sub("", options) if after[0] in "<>" else options  # as in 2>&1
    else:
        options, after = rest.removesuffix("./") if is_cut else rest, ""
    options = f""" {options.replace('"', " ").replace("'", " ").rstrip(", ")} """
    words = options.split()
    is_hipblaslt = "hipblaslt" in command or ("rocblas" not in command and "--transa" in words)
    function, has_sizes = "matmul" if is_hipblaslt else _function_in(words), not _SIZES.isdisjoint(words)
    if not _NOT_A_RUN.isdisjoint(words) or not (function or has_sizes):
        return None
    if has_sizes and rocblas.TRIANGULAR.fullmatch(function):
        return rocblas.triangular_call_of(rocblas.SYNTAX.parse(words))
    if function and not (is_hipblaslt or rocblas.is_gemm(function) or function.startswith("$")):
        return None
    if not has_sizes and (_WORDS.search(options) or (after.startswith("`") and _WORDS.search(after))):
        return None  # a sentence that mentions the tool
    notes = dict(_NOTE.findall(comment))
    if not is_hipblaslt:
        return _with_notes(rocblas.call_of(rocblas.SYNTAX.parse(words), tight=False, logged=True), notes)
    flags = hipblaslt.SYNTAX.parse(words)
    flags |= {name: notes[name] for name in ("scalea", "scaleb") if name in notes}
    return _with_notes(hipblaslt.call_of(flags, logged=True), notes)


def _function_in(words: list[str]) -> str:
    return next((value for word, value in pairwise(words) if word in ("-f", "--function")), "")


def _with_notes(call: LoggedCall, notes: dict[str, str]) -> LoggedCall:
    """TILEWRIGHT_LOG puts what the options cannot say in a comment."""
    if not notes:
        return call
    math = Flags(notes).choice("math", {mode: mode for mode in MATH_MODES}, call.math)
    activation = "gelu" if call.activation and notes.get("activation") == "erf" else call.activation
    rest = [f"{name}={note}" for name, note in notes.items() if name in _APPROXIMATED and note.isalpha()]
    return call._replace(math=math, activation=activation, notes=" ".join(dict.fromkeys([*call.notes.split(), *rest])))
