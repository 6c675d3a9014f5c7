"""Whether the results behind a pointer array share memory with each other, or with the matrices that are read."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.arrays.dtypes import DType
from tilewright.blas.call import Operand
from tilewright.blas.enums import BlasError, Status


class Footprint(NamedTuple):
    """The bytes that each matrix of an operand takes, from its pointer: `runs` that start `pitch` apart."""

    name: str
    offset: int
    length: int
    pitch: int
    runs: int

    @classmethod
    def of(cls, operand: Operand, dtype: DType) -> Footprint:
        offset, length, pitch = (each * dtype.size for each in (operand.offset, operand.rows, operand.leading))
        columns = cls(operand.name, offset, length, pitch, operand.columns)
        return columns.hull if length == pitch or operand.columns == 1 else columns

    @property
    def hull(self) -> Footprint:
        """With the gaps between the columns."""
        return self._replace(length=self.pitch * (self.runs - 1) + self.length, pitch=0, runs=1)

    def starts(self, pointers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of the runs of all the matrices, in order."""
        return np.sort(pointers[:, None] + (self.offset + self.pitch * np.arange(self.runs)), axis=None)


Batch = tuple[Footprint, tuple[int, ...]]  # with the pointers


@lru_cache(16)  # programs repeat their calls, and sorting costs more than a launch
def check_apart(results: Batch, *sources: Batch) -> None:
    """Matrices may lie between each other's columns, as blocks of a larger one do; and each result may be its C."""
    result, targets = results[0], np.array(results[1], np.int64)
    if _overlap_each_other(result.hull, targets) and _overlap_each_other(result, targets):
        raise BlasError(Status.invalid_pointer, f"the matrices of {result.name} overlap: give each its own memory")
    for source, given in sources:
        pointers = np.array(given, np.int64)
        if source.name == "c" and source[2:] == result[2:]:
            pointers = pointers[pointers + source.offset != targets + result.offset]
        if _overlap(result.hull, targets, source.hull, pointers) and _overlap(result, targets, source, pointers):
            cause = (
                f"a matrix of {result.name} overlaps one of {source.name}, which it would overwrite before it is read"
            )
            raise BlasError(Status.invalid_pointer, f"{cause}: give the results their own memory")


def _overlap_each_other(footprint: Footprint, pointers: NDArray[np.int64]) -> bool:
    return bool((np.diff(footprint.starts(pointers)) < footprint.length).any())


def _overlap(first: Footprint, firsts: NDArray[np.int64], second: Footprint, seconds: NDArray[np.int64]) -> bool:
    """Whether a run of the first starts before one of the second ends, and ends after it starts."""
    starts, others = first.starts(firsts), second.starts(seconds)
    return bool(
        (starts.searchsorted(others + second.length) > starts.searchsorted(others - first.length, "right")).any()
    )
