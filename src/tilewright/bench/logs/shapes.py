"""Tables of shapes: CSV with the columns m, n and k, as spreadsheets and people write it."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from math import isnan

from tilewright.arrays.dtypes import accumulator_for, result_type
from tilewright.bench.case import LAYOUTS
from tilewright.bench.logs import hipblaslt, rocblas
from tilewright.bench.logs.call import SUITE_OPS, LoggedCall
from tilewright.bench.logs.flags import DTYPES, OFF, Flags, UnreadableError, quoted
from tilewright.graph.activations import ACTIVATIONS
from tilewright.planning.options import MATH_MODES
from tilewright.products.bench_lines import type_name

_DELIMITERS = ",;\t|"
_MAYBE_HEADER = re.compile(r"""(?:^|[,;\t|#])["' ]*+k["' ]*+(?:[,;\t|]|$)""")
_SIZES = ("m", "n", "k", "batch_count", "call_count", *(f"{x}{name}" for x in ("ld", "stride_") for name in "abcd"))
_SCALARS = ("alpha", "alphai", "beta", "betai")
_OTHERS = "a_type b_type c_type d_type compute_type layout order function op math bias bias_type activation label"
_ALIASES = {
    "batch_count": "batch batches batch_size",
    "call_count": "count calls",
    "dtype": "type precision data_type",
    "d_type": "out_dtype",
    "transa": "transpose_a",
    "transb": "transpose_b",
    "scalea": "",
    "scaleb": "",
    "label": "name origin layer",
}
_COLUMNS = {
    spelling.replace("_", ""): name
    for name in (*_SIZES, *_SCALARS, *_OTHERS.split(), *_ALIASES)
    for spelling in (name, *_ALIASES.get(name, "").split())
} | {"dtype": "dtype", "d_type": "d_type"}  # which only the underscore tells apart
_GROUPED = re.compile(r"\d{1,3}(?:[,'_\s]\d{3})+")  # not with points: 1.000 may as well be one
_TOTAL = re.compile(r"(?:grand |sub-?)?totals?:?", re.IGNORECASE)
_PADDING = re.compile(r'" ++(?=[,;\t|])')
_BIAS_SOURCES = {"m": "d", "n": "b", "1": "", "true": "", "yes": ""}


@dataclass(frozen=True)
class ShapeTable:
    delimiter: str
    columns: tuple[str | None, ...]  # None for one that is not read
    ignored: tuple[str, ...]

    @classmethod
    def headed_by(cls, line: str) -> "ShapeTable | None":
        """If a line, in lower case, is a header. The vendors' tools print one too, over what their command repeats."""
        if not _MAYBE_HEADER.search(line) or "-gflops" in line:
            return None
        for delimiter in _DELIMITERS:
            titles = [title.strip("\"' #") for title in line.split(delimiter)]
            names = [_COLUMNS.get(title) or _COLUMNS.get(re.sub(r"[\s_-]", "", title)) for title in titles]
            if {"m", "n", "k"} <= set(names):
                if twice := [name for name in set(names) - {None, "label"} if names.count(name) > 1]:
                    raise UnreadableError(f"two columns give {min(map(str, twice))}: remove one")
                ignored = (title for title, name in zip(titles, names, strict=True) if title and not name)
                return cls(delimiter, tuple(names), tuple(ignored))
        return None

    def cells(self, line: str, rest: Iterable[str]) -> list[str]:
        """Of one row, which takes from the `rest` of the lines only while a quoted cell is open."""
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.delimiter)]
        lines = (_PADDING.sub('"', each) + "\n" for each in chain([line], rest))
        try:
            cells = next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise UnreadableError(f"the quotes of this row do not pair up ({error})") from None
        return [cell.strip() for cell in cells]

    def row(self, cells: list[str]) -> tuple[LoggedCall, int, str] | None:
        """The call, its count and its label; None for a rule, a total or a remark."""
        given = {name: cell for name, cell in zip(self.columns, cells, strict=False) if name and cell}
        sizes = [given[name] for name in "mnk" if given.get(name, "").strip("-:= ")]
        if not sizes or (len(sizes) == 1 and not sizes[0].isdecimal()) or _TOTAL.fullmatch(cells[0]):
            return None
        if any(cells[len(self.columns) :]):
            raise UnreadableError(f"this row has {len(cells)} cells, but the header has {len(self.columns)}")
        if missing := [name for name in "mnk" if name not in given]:
            raise UnreadableError(f"{missing[0]} is missing")
        flags = Flags({name: _plain(name, cell.lower()) for name, cell in given.items()})
        return _call(flags), flags.size("call_count", 1), given.get("label", "")


def _plain(name: str, cell: str) -> str:
    if name in _SCALARS:
        return cell.replace(",", ".")
    return re.sub(r"\D", "", cell) if name in _SIZES and _GROUPED.fullmatch(cell) else cell


def _among(flags: Flags, name: str, words: Iterable[str], default: str) -> str:
    return flags.choice(name, {word.lower(): word for word in words}, default)


def _call(row: Flags) -> LoggedCall:
    """Shapes are row-major like `bench`'s, unless the table has the vendors' transA and transB."""
    has_operations = "transa" in row or "transb" in row
    order = _among(row, "order", ("row", "column"), "column" if has_operations else "row")
    if has_operations and "layout" in row:
        raise UnreadableError("give either a layout, which is row-major, or transA and transB, which are column-major")
    for name in _SCALARS:
        if isnan(row.real(name, 0)):  # which means zero to the tools, but in a table is a missing value
            raise row.refusal(name, "a number")
    a = row.type_name("a_type", row.type_name("dtype", "f32_r"))
    b = row.type_name("b_type", a)
    d = row.type_name("d_type", row.type_name("c_type", type_name(result_type(DTYPES[a], DTYPES[b]))))
    op = _among(row, "op", ("matmul", "bias_gelu", *SUITE_OPS), "matmul")
    function = row.pop("function", op if op in SUITE_OPS else "matmul")

    flags = Flags(zip(("transa", "transb"), _among(row, "layout", LAYOUTS, "NN"), strict=True))
    flags |= {"a_type": a, "b_type": b, "c_type": d, "d_type": d, "any_stride": "1"}
    flags |= {"compute_type": type_name(accumulator_for(DTYPES[a], DTYPES[b]))}
    flags |= {f"{name}d": row[f"{name}c"] for name in ("ld", "stride_") if f"{name}c" in row}
    flags |= row
    if row.get("bias", "") not in OFF or op == "bias_gelu":
        source = row.choice("bias", _BIAS_SOURCES, "") or ("b" if order == "row" else "d")
        flags |= {"bias_vector": "1", "bias_source": source}
    call = hipblaslt.call_of(flags, logged=True, order=order)
    for name in ("lda", "ldb", "ldc", "ldd"):
        if row.size(name, least := getattr(call, name)) < least:
            raise UnreadableError(f"{name} is {row[name]}, but each stored {order} has {least} elements")

    activation = _among(row, "activation", ("none", *ACTIVATIONS), "gelu_tanh" if op == "bias_gelu" else "none")
    call = call._replace(activation="" if activation == "none" else activation)
    call = call._replace(math=_among(row, "math", MATH_MODES, call.math))
    if function == "matmul":
        return call
    if call.bias or call.activation or call.scale_a or call.scale_b:
        raise UnreadableError(f"{quoted(function)} takes no bias, activation or scales")
    if function in SUITE_OPS and (call.alpha, call.beta, call.b_type, call.d_type) != (1, 0, a, a):
        raise UnreadableError(f"{function} takes no alpha or beta, and has one type")
    function = _among(Flags(function=function), "function", ("matmul", *SUITE_OPS, *rocblas.FUNCTIONS), "")
    return call._replace(function=function, notes="")
