"""The kernels around the products of a layer of experts, against NumPy."""

import numpy as np
import pytest

from tilewright.products.routing import MoveRows, Route
from tilewright.runtime.dispatch import run

from quantized import to_device
from support import TORCH_GPU, bf16, f32, f64, on, small_integers, widened

EVERYWHERE = on("cpu", "sim:sm_80", "sim:gfx942", TORCH_GPU)


def ran(backend, kind, setting, **arrays):
    result = run(kind, {name: to_device(backend, x) for name, x in arrays.items()}, (), (backend.target, setting))
    return backend._get(result) if backend.is_gpu else result


def routed(backend, tokens, top, experts, dtype=np.int32):
    ids = np.random.default_rng(0).integers(-1, experts + 2, (tokens, top)).astype(dtype)
    ids[ids == 1] = np.iinfo(dtype).max - 1  # so that one expert is left out
    table = ran(backend, Route, experts, ids=ids)
    return ids, *table[: 2 * ids.size].reshape(2, tokens, top), table[2 * ids.size :]


@pytest.mark.every_simulator
@EVERYWHERE
@pytest.mark.parametrize(("tokens", "top", "experts", "dtype"), [(1, 1, 1, "i4"), (0, 2, 3, "i8"), (1500, 3, 4, "i8")])
def test_routing_sorts_the_slots_that_have_an_expert(backend, tokens, top, experts, dtype):
    ids, slots, places, ends = (each.ravel() for each in routed(backend, tokens, top, experts, dtype))
    is_used = (ids >= 0) & (ids < experts)
    used = is_used.sum()
    assert ends.tolist() == np.bincount(ids[is_used], minlength=experts).cumsum().tolist()
    assert ids[slots[:used]].tolist() == sorted(ids[is_used])
    assert places[slots[:used]].tolist() == list(range(used))
    assert (slots[used:] == -1).all()
    assert (places[~is_used] == -1).all()


@EVERYWHERE
@pytest.mark.parametrize(("dtype", "width", "top"), [(bf16, 328, 5), (f64, 7, 2)])
def test_gathering_combining_and_dot_products_leave_out_slots_without_an_expert(backend, dtype, width, top):
    _, slots, places, _ = routed(backend, 11, top, 4)
    x, rows = small_integers((11, width), dtype), small_integers((11 * top, width), dtype)
    weights = small_integers((11, top), f32)
    picked, is_row = np.where((places >= 0)[..., None], widened(rows)[places], 0), slots.reshape(-1, 1) >= 0
    tokens, scales = widened(x)[slots.ravel() // top], weights.ravel()[slots.ravel(), None]
    gathered, combined = np.where(is_row, tokens * scales, 0), (picked * weights[..., None]).sum(1)
    weights[places < 0], rows[~is_row[:, 0]] = np.nan, np.nan
    for kind, table, arrays, expected in (
        ("gather", slots, {"source": x}, np.where(is_row, tokens, 0)),
        ("gather", slots, {"source": x, "weights": weights}, gathered),
        ("combine", places, {"source": rows, "weights": weights}, combined),
        ("dot", places, {"source": rows, "tokens": x, "weights": weights}, (picked * widened(x)[:, None]).sum(2)),
    ):
        np.testing.assert_array_equal(widened(ran(backend, MoveRows, kind, table=table, **arrays)), expected, kind)
