"""The innermost loop of both directions on a CPU."""

from collections.abc import Callable

from tilewright.arrays.dtypes import DType
from tilewright.builder import Builder, Value


class RegisterSums:
    """`rows` x `vectors` vectors that stay in registers."""

    def __init__(self, k: Builder, dtype: DType, lanes: int, rows: int, vectors: int) -> None:
        self._rows = [[k.variable(k.constant(0, dtype, lanes)) for _ in range(vectors)] for _ in range(rows)]

    @staticmethod
    def most_rows(vectors: int, registers: int) -> int:
        """Beside the sums, the registers hold all the factors of the shorter side and one of the other."""
        return max((registers - 1 - vectors) // vectors, (registers - 1) // (vectors + 1), 1)

    def add_outer_product(self, left: Callable[[int], Value], right: Callable[[int], Value]) -> None:
        """Of the factor of each row with that of each vector. The longer side's are fetched just before their use."""
        lines, passing, staying = self._rows, left, right
        if len(lines) < len(lines[0]):
            lines, passing, staying = [list(column) for column in zip(*lines, strict=True)], right, left
        held = [staying(index) for index in range(len(lines[0]))]
        for index, line in enumerate(lines):
            factor = passing(index)
            for other, total in zip(held, line, strict=True):
                total.value = factor.k.fma(factor, other, total.value)

    def totals(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self._rows]
