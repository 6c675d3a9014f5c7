"""What the checks multiply, and how they judge it."""

import numpy as np

from tilewright.arrays.dtypes import DType
from tilewright.cli.self_test.site import Array


class NotHereError(Exception):
    """A check does not apply to this machine."""


class WrongResultError(Exception):
    pass


def whole_numbers(shape: tuple[int, ...], dtype: DType, seed: int = 0) -> Array:
    real, imaginary = np.random.default_rng(seed).integers(-2, 3, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.is_complex else real.astype(float)).astype(dtype.numpy)


def normal(shape: tuple[int, ...], dtype: DType, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype.numpy)


def wide(array: Array) -> Array:
    return array.astype(complex if array.dtype.kind == "c" else float)


def compare(got: Array, expected: Array, tolerance: float = 0) -> None:
    got, expected = wide(got), wide(expected)
    if (wrong := ~np.isclose(got, expected, tolerance, tolerance, equal_nan=True)).any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise WrongResultError(
            f"{wrong.sum()} of {wrong.size} are wrong; {list(first)} is {got[first]}, not {expected[first]}"
        )


def factors(sizes: tuple[int, ...], dtype: DType, layout: str = "NT") -> tuple[Array, Array]:
    *batch, m, n, k = sizes
    a, b = whole_numbers((*batch, m, k), dtype, 1), whole_numbers((*batch, k, n), dtype, 2)
    return a if layout[0] == "N" else a.mT.copy().mT, b if layout[1] == "N" else b.mT.copy().mT
