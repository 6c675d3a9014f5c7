"""All that a call says apart from its pointers and scalars."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType, c64, c128, f16, f32, f64, i32
from tilewright.blas.enums import (
    DTYPES,
    BlasError,
    DataType,
    Fill,
    GemmAlgo,
    GemmFlags,
    Operation,
    Status,
    member_of,
    setting,
)
from tilewright.problem import K, N
from tilewright.products.bench_lines import Fields, type_name

COMPUTE_TYPES = (f16, f32, f64, i32, c64, c128)

_LETTERS = {Operation.N: "N", Operation.T: "T", Operation.C: "C"}
_FILLS: dict[Fill | None, str] = {Fill.upper: "U", Fill.lower: "L"}


class Operand(NamedTuple):
    """How one of A, B, C and D is stored: by columns, and counted in elements."""

    name: str
    type: DataType | None  # None if the arrays decide
    operation: Operation
    rows: int
    columns: int
    leading: int
    stride: int
    offset: int


@dataclass(frozen=True, eq=False)
class Call:
    """Equal calls are one object for as long as it is cached, so it compares by identity."""

    function: str  # without a type's letter
    operations: tuple[Any, Any]  # None for an unknown one
    m: int
    n: int
    k: int
    batch: int
    leading: tuple[int, ...]  # of A, B, C and D; a function without D writes C
    steps: tuple[int, ...]  # their strides, or the offsets of pointer arrays
    types: tuple[DataType | None, ...]  # theirs, and the compute type
    algo: int
    solution_index: int
    flags: int
    fill: Fill | None  # the triangle of C that is wanted

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.m, self.n, self.k, self.batch, *self.leading, *self.steps

    @property
    def outline(self) -> tuple[object, ...]:
        """All but its sizes."""
        return self.function, self.operations, self.types, self.algo, self.solution_index, self.flags, self.fill

    def resized(self, size: Callable[[int], int]) -> Call:
        m, n, k, batch, *rest = map(size, self.sizes)
        return replace(self, m=m, n=n, k=k, batch=batch, leading=(*rest[:4],), steps=(*rest[4:],))

    @cached_property
    def routine(self) -> str:
        """gemm, gemmt, syrk or herk. The last two have A for B, and the opposite operation."""
        return self.function.partition("_")[0]

    @cached_property
    def cut(self) -> int | None:
        """The axis that is cut into groups, in the C library's grouped product."""
        return {"gemm_grouped_n_ex": N, "gemm_grouped_k_ex": K}.get(self.function)

    @cached_property
    def is_ex(self) -> bool:
        return self.function.endswith("_ex")

    @cached_property
    def has_pointer_arrays(self) -> bool:
        return self.function.startswith(f"{self.routine}_batched")

    @cached_property
    def compute(self) -> DType | None:
        """None if the arrays decide."""
        return None if self.types[4] is None else DTYPES[self.types[4]]

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        def operand(place: int, operation: Operation, *shape: int) -> Operand:
            rows, columns = shape if operation is Operation.N else shape[::-1]
            stride, offset = (0, self.steps[place]) if self.has_pointer_arrays else (self.steps[place], 0)
            name = ("abcd" if self.is_ex else "abcc")[place]
            return Operand(name, self.types[place], operation, rows, columns, self.leading[place], stride, offset)

        results = (operand(place, Operation.N, self.m, self.n) for place in (2, 3))
        return operand(0, self.operations[0], self.m, self.k), operand(1, self.operations[1], self.k, self.n), *results

    def scalar_type(self, compute: DType) -> DType:
        """Of alpha and beta."""
        return compute.part if self.routine == "herk" else compute

    def fields(self, compute: DType) -> Fields:
        """The options of its line in a log, but for the scalars and the handle's modes."""
        fields: dict[str, object] = {"m": self.m, "n": self.n, "k": self.k, "batch_count": self.batch}
        fields |= {"algo": int(self.algo), "solution_index": self.solution_index, "flags": int(self.flags)}
        fields |= dict.fromkeys(("r", "compute_type"), type_name(compute))
        fields["uplo"] = _FILLS.get(self.fill, "invalid")
        for name, operation in zip("AB", self.operations, strict=True):
            fields[f"transpose{name}"] = _LETTERS.get(operation, "invalid")
        for name, each in zip("abcd", self.operands, strict=True):
            fields[f"{name}_type"] = each.type and each.type.name
            fields |= {f"ld{name}": each.leading, f"stride_{name}": each.stride}
        return fields


def describe(function: str, names: tuple[Any, ...], numbers: tuple[Any, ...]) -> Call:
    """`names` are the two operations, five types, algo, flags and uplo; `numbers` are the others, in `Call`'s order."""
    try:
        return _describe(function, names, tuple(map(operator.index, numbers)))
    except TypeError as error:
        wanted = "sizes must be whole numbers, and operations, types and flags must be names or numbers"
        raise BlasError(Status.invalid_value, f"{wanted}: {error}") from None


@lru_cache(1024)
def _describe(function: str, names: tuple[Any, ...], numbers: tuple[int, ...]) -> Call:
    trans_a, trans_b, *spellings, algo, flags, uplo = names
    unknown = DataType.invalid if function.endswith("_ex") else None
    types = tuple(member_of(DataType, each) or unknown for each in spellings)
    if types[4] is not None and DTYPES.get(types[4]) not in COMPUTE_TYPES:
        offered = ", ".join(map(type_name, COMPUTE_TYPES))
        raise BlasError(Status.not_implemented, f"compute_type is {spellings[4]!r}: use one of {offered}")
    operations = member_of(Operation, trans_a), member_of(Operation, trans_b)
    if function.startswith(("syrk", "herk")):
        turned = Operation.C if function.startswith("herk") else Operation.T
        operations = operations[0], turned if operations[0] is Operation.N else Operation.N
    (m, n, k, batch), leading, steps, solution_index = numbers[:4], numbers[4:8], numbers[8:12], numbers[12]
    choice = setting(GemmAlgo, algo, "algo"), solution_index, setting(GemmFlags, flags, "flags")
    return Call(function, operations, m, n, k, batch, leading, steps, types, *choice, member_of(Fill, uplo))
