"""How a kernel finds its tile without dividing."""

import numpy as np
import pytest

from tilewright.arrays.dtypes import i32
from tilewright.kernels.gpu.raster import Divisor, Raster, locate_tile

from support import launch


def dividing(k):
    row = k.pointer("rows", i32, writable=True) + 2 * k.group
    row.store(k.vector(Divisor.argument(k, "by").divide(row.load())))


def locating(k):
    (k.pointer("rows", i32, writable=True) + 3 * k.group).store(k.vector(locate_tile(k.group)))


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 132, 641, 65537, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_up_to_the_largest_number(divisor):
    last = (2**31 - 1) // divisor * divisor
    numbers = [0, divisor - 1, divisor, last - 1, last, 2**31 - 1, *np.random.default_rng(0).integers(2**31, size=20)]
    rows = np.array([[each, -1] for each in numbers], np.int32)
    launch("sim:sm_80", dividing, 1, len(rows), rows=rows, **Divisor.arguments("by", divisor))
    assert rows.tolist() == [list(divmod(each, divisor)) for each in numbers]


@pytest.mark.parametrize(("down", "across", "band"), [(1, 1, 8), (5, 3, 1), (5, 3, 2), (6, 4, 3), (3, 7, 16)])
def test_tiles_go_down_each_band_and_turn_back_in_the_next(down, across, band):
    expected = [
        [product, row, column]
        for product in range(2)
        for number, top in enumerate(range(0, down, band))
        for column in range(across)[:: -1 if number % 2 else 1]
        for row in range(top, min(top + band, down))
    ]
    rows = np.full((len(expected), 3), -1, np.int32)
    launch("sim:sm_80", locating, 1, len(rows), rows=rows, **Raster((1, 1), down, across, 1, min(band, down)).arguments)
    assert rows.tolist() == expected
