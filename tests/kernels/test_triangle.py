import numpy as np
import pytest

from tilewright.arrays.dtypes import i32
from tilewright.kernels.triangle import TriangleCursor, count_tiles

from support import launch


def walk(k, is_upper):
    """Each workgroup takes every so many tiles, as a persistent one does."""
    cursor = TriangleCursor(k.argument("size"), (k.argument("rows"), k.argument("columns")), is_upper)
    for tile in k.range(k.group, k.argument("tiles"), k.groups):
        (k.pointer("out", i32, writable=True) + 3 * tile).store(k.vector(cursor.locate(tile)).to(i32))


@pytest.mark.parametrize("is_upper", [False, True])
@pytest.mark.parametrize(("size", "rows", "columns"), [(1, 4, 4), (100, 4, 4), (97, 3, 8), (131, 7, 2), (40, 2, 64)])
def test_the_cursor_finds_each_tile_that_holds_some_of_the_triangle_once(is_upper, size, rows, columns):
    wanted = np.argwhere((np.triu if is_upper else np.tril)(np.ones((2, size, size)))) // (1, rows, columns)
    tiles = 2 * count_tiles(size, (rows, columns), is_upper)
    out = np.full((tiles, 3), -1, np.int32)
    launch("cpu", lambda k: walk(k, is_upper), 1, 5, out=out, size=size, rows=rows, columns=columns, tiles=tiles)
    assert sorted(out.tolist()) == np.unique(wanted, axis=0).tolist()
