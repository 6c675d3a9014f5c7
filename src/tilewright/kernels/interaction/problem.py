"""The dot interaction as it is asked for, and one sample of it as a kernel sees it.

A model keeps its features and their dim for life, so kernels are compiled for both. The batch is a run-time value.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Generic, TypeVar

from tilewright.arrays.dtypes import DType, accumulator_for, i64
from tilewright.builder import Value
from tilewright.integers import round_up
from tilewright.kernels.instance import ChipType
from tilewright.kernels.tensor import Index, Tensor, matrix_arguments
from tilewright.matrix import Access, Matrix
from tilewright.targets.launch import Argument, Launch

MAX_SIDE = 4096  # features, and dim: a strip along either then fits a CPU thread's scratch

RESULTS = ("out", "grad_x", "grad_dense")

_IN_RUNS = ("dense", "sparse", "grad_x")  # the arrays whose alignment a GPU's kernel relies on
_Number = TypeVar("_Number", int, Value, Index)


@dataclass(frozen=True)
class Pairs:
    """The pairs of a sample's features, packed line by line from one triangle of their square."""

    features: int
    upper: bool = False
    diagonal: bool = False

    @property
    def count(self) -> int:
        return self.features * (self.features - 1 + 2 * self.diagonal) // 2

    def partners(self, line: _Number) -> tuple[_Number | int, _Number | int]:
        """The half-open range of features that a line pairs its own with."""
        return (line + (1 - self.diagonal), self.features) if self.upper else (0, line + int(self.diagonal))

    def start(self, line: _Number) -> _Number:
        """The pair of a line and its partner `j` is number `start(line) + j`."""
        if self.upper:
            return (line * (2 * self.features - 3 + 2 * self.diagonal - line) >> 1) - (1 - self.diagonal)
        return line * (line + (2 * self.diagonal - 1)) >> 1

    def reaches(self, line: Value, partner: Value, shape: tuple[int, int]) -> Value:
        """Whether any of a block of lines and partners, from this corner on, lies on the triangle's side."""
        return line < partner + shape[1] if self.upper else partner < line + shape[0]

    def holds(self, line: Value, partner: Value) -> Value:
        low, high = (line, partner) if self.upper else (partner, line)
        return (low <= high if self.diagonal else low < high) & (high < self.features)


@dataclass(frozen=True)
class InteractionForm:
    """What a kernel is specialised on."""

    dtype: DType
    pairs: Pairs
    dim: int
    padding: int  # zeros that follow the pairs
    accesses: tuple[tuple[str, Access], ...]

    @property
    def features(self) -> int:
        return self.pairs.features

    @property
    def accumulator(self) -> DType:
        return accumulator_for(self.dtype, self.dtype)


@dataclass(frozen=True)
class Interaction:
    """Each array is a batch of matrices, most of them of one row.

    Both directions read "dense" and "sparse". Forward writes "out"; backward reads "grad", and writes "grad_x" and
    "grad_dense".
    """

    pairs: Pairs
    pad_to: int
    arrays: Mapping[str, Matrix]

    @property
    def is_backward(self) -> bool:
        return "grad" in self.arrays

    @property
    def batch(self) -> int:
        return self.arrays["dense"].shape[0]

    @property
    def bytes_moved(self) -> int:
        return sum(matrix.distinct_bytes for matrix in self.arrays.values())

    @property
    def arguments(self) -> dict[str, Argument]:
        each = (matrix_arguments(name, matrix) for name, matrix in self.arrays.items())
        return {"samples": self.batch} | {name: value for arguments in each for name, value in arguments.items()}

    def form(self, *, aligned: bool) -> InteractionForm:
        """A CPU loads as fast from any address, and so needs no kernel for each alignment."""
        dtype, dim = self.arrays["dense"].dtype, self.arrays["dense"].shape[-1]
        accesses = tuple((name, _access(each, aligned and name in _IN_RUNS)) for name, each in self.arrays.items())
        width = dim + self.pairs.count
        padding = 0 if self.is_backward else round_up(width, self.pad_to) - width
        return InteractionForm(dtype, self.pairs, dim, padding, accesses)


def _access(matrix: Matrix, aligned: bool) -> Access:
    """Rows that follow each other without a gap are reached by immediate offsets."""
    (_, rows, columns), (_, row_stride, column_stride), size = matrix.shape, matrix.strides, matrix.dtype.size
    is_contiguous = column_stride == 1 or columns < 2
    steps = [stride * size for stride in matrix.strides[:2]]
    vector = gcd(matrix.alignment, columns * size, *steps) // size if aligned and is_contiguous else 1
    known = (columns if rows < 2 or row_stride == columns else None, 1 if is_contiguous else None)
    return Access(matrix.dtype, *known, row_major=True, vector=vector)


class Sample:
    """In a kernel: one sample's part of each array."""

    def __init__(self, form: InteractionForm, number: Value) -> None:
        self._form, self._number = form, number.to(i64)

    def __getitem__(self, name: str) -> Tensor:
        access, writable = dict(self._form.accesses)[name], name in RESULTS
        return Tensor.argument(self._number.k, name, access, 1, writable=writable).matrix([self._number])


@dataclass(frozen=True)
class InteractionInstance(ABC, Generic[ChipType]):
    """An instance: both directions, with one size of tile."""

    tile: int

    @property
    def name(self) -> str:
        return f"tile_{self.tile}"

    @abstractmethod
    def refusal(self, problem: Interaction, chip: ChipType) -> str | None: ...

    @abstractmethod
    def seconds(self, problem: Interaction, chip: ChipType) -> float:
        """The model's estimate."""

    @abstractmethod
    def launch(self, problem: Interaction, chip: ChipType) -> Launch: ...
