"""The functions of the C library, as data. Those of the handle API take their arguments from `tw.blas`'s own."""

import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple

from tilewright import blas
from tilewright.blas.enums import DataType

ROUTINES = ("gemm", "gemmt", "syrk", "herk")
BATCHINGS = ("", "_batched", "_strided_batched", "_grouped")
ELEMENTS = {
    "h": "tilewright_half",
    "s": "float",
    "d": "double",
    "c": "tilewright_float_complex",
    "z": "tilewright_double_complex",
}
_TYPES = ("a_type", "b_type", "c_type", "d_type", "compute_type")
# A call as the library passes it round: these whole numbers of 64 bits, and then these pointers.
WORDS = (
    *("routine", "batching", "is_ex", "uplo", "trans_a", "trans_b", "m", "n", "k", "batch_count"),
    *(f"{kind}{name}" for kind in ("ld", "stride_") for name in "abcd"),
    *_TYPES,
    *("algo", "solution_index", "flags", "cut"),
)
POINTERS = ("a", "b", "c", "d", "alpha", "beta", "sizes")

_NAME = re.compile(rf"([hsdcz]?)({'|'.join(ROUTINES)})({'|'.join(BATCHINGS)})(_ex)?")
_OF_NAMES = {
    "handle": "tilewright_handle",
    "uplo": "tilewright_fill",
    "cut": "tilewright_cut",
    "algo": "tilewright_gemm_algo",
    "solution_index": "int32_t",
    "flags": "uint32_t",
    "sizes": "const int32_t *",
    "list_array": "tilewright_int *",
    "list_size": "tilewright_int *",
}
_OF_PARTS = {"trans": "tilewright_operation", "stride": "tilewright_stride", "type": "tilewright_datatype"}
_LETTERS = {"uplo": "fill_of", "trans_a": "operation_of", "trans_b": "operation_of"}  # and what reads each in Fortran


class Argument(NamedTuple):
    name: str
    type: str  # in C

    @property
    def declaration(self) -> str:
        return f"{self.type}{' ' * (not self.type.endswith('*'))}{self.name}"

    @property
    def in_fortran(self) -> str:
        if "*" in self.type or self.name == "handle":
            return "type(c_ptr)"
        return "integer(c_int64_t)" if self.type in ("int64_t", "tilewright_stride") else "integer(c_int)"


class EntryPoint(NamedTuple):
    """A function of the handle API."""

    letter: str  # none for the _ex forms
    routine: str
    batching: str
    names: tuple[str, ...]
    suffix: str = ""  # "_64" or "_get_solutions"

    @property
    def name(self) -> str:
        return f"tilewright_{self.letter}{self.routine}{self.batching}{'' if self.letter else '_ex'}{self.suffix}"

    @property
    def arguments(self) -> list[Argument]:
        return [Argument(name, self._type_of(name)) for name in self.names]

    def _type_of(self, name: str) -> str:
        element = ELEMENTS.get(self.letter, "void")
        if name in ("alpha", "beta"):
            return f"const {ELEMENTS['s' if self.letter == 'c' else 'd'] if self.routine == 'herk' else element} *"
        if name in ("a", "b", "c", "d"):
            is_table = self.letter and self.batching == "_batched"
            return f"{'' if name == ('c' if self.letter else 'd') else 'const '}{element} *{'const *' * bool(is_table)}"
        kinds = (_OF_PARTS[part] for part in name.split("_") if part in _OF_PARTS)
        return _OF_NAMES.get(name) or next(kinds, "int64_t" if self.suffix == "_64" else "tilewright_int")

    @property
    def in_fortran(self) -> list[tuple[str, str]]:
        return [(each.name, each.in_fortran) for each in self.arguments]

    @property
    def fields(self) -> dict[str, str]:
        """Those of the call that it makes, as C expressions. An argument that it lacks follows from those it has."""
        fields = {"routine": self.routine.upper(), "batching": self.batching[1:].upper() or "SINGLE"}
        fields |= {"is_ex": "1"} if not self.letter else dict.fromkeys(_TYPES, str(DataType[self.letter].value))
        fields |= {"batch_count": "1"} | {name: name for name in self.names if name in (*WORDS, *POINTERS)}
        likes = {
            "m": "n",
            "b": "a",
            "ldb": "lda",
            "stride_b": "stride_a",
            "d": "c",
            "ldd": "ldc",
            "stride_d": "stride_c",
        }
        return {name: fields[like] for name, like in likes.items() if like in fields} | fields


def entries() -> Iterator[EntryPoint]:
    for name in blas.__all__:
        if (parts := _NAME.fullmatch(name)) and (parts[1] or parts[4]):
            parameters = inspect.signature(getattr(blas, name)).parameters.values()
            names = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
            yield from _with_twin(entry := EntryPoint(parts[1], parts[2], parts[3], names))
            if parts[4]:
                asked = (*(each for each in names if each != "solution_index"), "list_array", "list_size")
                yield entry._replace(names=asked, suffix="_get_solutions")
            if name == "gemm_strided_batched_ex":
                place = names.index("compute_type")
                yield from _with_twin(
                    EntryPoint("", "gemm", "_grouped", (*names[:place], "cut", "sizes", *names[place:]))
                )


def _with_twin(entry: EntryPoint) -> tuple[EntryPoint, EntryPoint]:
    return entry, entry._replace(suffix="_64")


class Standard(NamedTuple):
    """A routine of the standard BLAS, which has a Fortran and a C symbol for each width of integer."""

    entry: EntryPoint
    alias: str = ""  # LAPACK 3.12.1 calls gemmt gemmtr

    @property
    def name(self) -> str:
        return f"{self.entry.letter}{self.alias or self.entry.routine}"

    @property
    def _part(self) -> str:
        return "float" if self.entry.letter in "sc" else "double"

    @property
    def _has_complex_scalars(self) -> bool:
        return self.entry.letter in "cz" and self.entry.routine != "herk"

    def parameters(self, integer: str, is_fortran: bool) -> dict[str, str]:
        """Each one's declaration in C. Fortran passes all by reference, and CBLAS starts with the order."""
        declared = {} if is_fortran else {"order": "int order"}
        for name in self.entry.names[1:]:
            kind = "void" if name in ("a", "b", "c") else self._part if name in ("alpha", "beta") else integer
            kind = ("char" if is_fortran else "int") if name in _LETTERS else kind
            is_pointer = is_fortran or kind == "void" or (kind == self._part and self._has_complex_scalars)
            declared[name] = f"const {kind} *{name}" if is_pointer else f"{kind} {name}"
        return declared

    def values(self, is_fortran: bool) -> Iterator[str]:
        """The members of standard.h's `Arguments`."""
        fields, star = self.entry.fields, "*" * is_fortran
        for name in _LETTERS:
            yield "0" if name not in fields else f"{_LETTERS[name]}({name})" if is_fortran else name
        yield from (star + fields[name] for name in ("m", "n", "k", "lda", "ldb", "ldc"))
        yield from (fields[name] for name in "abc")
        for name in ("alpha", "beta"):
            yield f"{{{name}[0], {name}[1]}}" if self._has_complex_scalars else f"{{{star}{name}, 0}}"


def standards() -> Iterator[Standard]:
    for entry in entries():
        if entry.letter in ("s", "d", "c", "z") and not (entry.batching or entry.suffix):
            yield Standard(entry)
            if entry.routine == "gemmt":
                yield Standard(entry, "gemmtr")
