"""Hopper's tiles at their edges: narrowed, moved back, sat out, and stored in every way."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels import instances_for
from tilewright.kernels.gpu.hopper import repacking
from tilewright.kernels.gpu.hopper.epilogue import buffer_bytes
from tilewright.kernels.gpu.hopper.persistent import Persistent
from tilewright.kernels.gpu.hopper.scheduler import PersistentGrid
from tilewright.targets import GPUS

from support import (
    SMALL_HOPPER,
    TORCH_GPU,
    assert_product,
    bf16,
    e4m3,
    f16,
    f32,
    f64,
    factors,
    i8,
    i32,
    normal,
    on,
    plan_for,
    poisoned,
    small_integers,
    supported_or_skip,
    widened,
)

WAYS_TO_STORE = [
    "hopper_128x128",
    "hopper_128x192_pairn_swapped",
    "hopper_192x64",
    "hopper_128x128_pingpong_pairn",
    "hopper_sliced_32x64",
]


def in_turn(names, cases):
    """A GPU runs each instance on each case, and in the simulator they take turns."""
    simulated = [(SMALL_HOPPER, name, cases[turn % len(cases)]) for turn, name in enumerate(names)]
    real = [pytest.param("torch", name, case, marks=pytest.mark.gpu) for name in names for case in cases]
    return pytest.mark.parametrize(("backend", "name", "case"), simulated + real, indirect=["backend"], ids=str)


def scaled_to(backend, *sizes):
    """The simulator takes smaller sizes with the same edges."""
    return sizes if backend.is_gpu else [size % 128 + 128 for size in sizes]


@in_turn(WAYS_TO_STORE, [(bf16, 1000), (f16, 999), (f32, 999), (f32, 1000)])
def test_hopper_epilogues_and_unaligned_results(backend, name, case):
    out_type, (m, n) = case[0], scaled_to(backend, 777, case[1])
    a, b = factors(m, n, 200, bf16, "NT", (2,))
    terms = {"alpha": np.array([0.25], f32), "bias": normal((n,), f32), "activation": "silu"}
    supported_or_skip(backend, name, a, b, out_dtype=out_type, **terms)
    out = backend.matmul(a, b, out=poisoned((2, m, n), out_type), instance=name, **terms)
    assert_product(out, a, b, **terms)
    terms["alpha"][...] = 0
    out = backend.matmul(poisoned(a.shape, bf16), b, out=out, instance=name, **terms)
    assert_product(out, a, b, **terms)


@in_turn(
    ["hopper_128x256_pairm", "hopper_128x128_pingpong", "hopper_sliced_64x64"],
    [(f32, 777, 1016), (bf16, 1000, 1000), (f16, 1001, 999)],
)
def test_tiles_that_overlap_at_the_edge_update_c_in_place_once(backend, name, case):
    out_type, (m, n) = case[0], scaled_to(backend, *case[1:])
    a, b = factors(m, n, 72, bf16, "NT", fill=small_integers)
    c = small_integers((m, n), out_type, 3)
    expected = (a.astype(f64) @ b.astype(f64) + 2 * c.astype(f64)).astype(out_type)
    supported_or_skip(backend, name, a, b, c=c, beta=2, out=c)
    assert backend.matmul(a, b, c=c, beta=2, out=c, instance=name).tobytes() == expected.tobytes()


@in_turn(["hopper_128x96", "hopper_128x128_pingpong", "hopper_192x64"], [(bf16, 200, 8), (f16, 197, 2), (f32, 148, 4)])
def test_a_residual_passes_through_the_buffers_whatever_its_pitch(backend, name, case):
    (dtype, n, gap), (a, b) = case, factors(150, case[1], 64, bf16, "NT", (), small_integers)
    (c := poisoned((150, n + gap), dtype)[:, :n])[...] = small_integers((150, n), dtype)
    out = backend.matmul(a, b, c=c, out=poisoned((150, n), dtype), instance=name)
    np.testing.assert_array_equal(widened(out), widened((widened(a) @ widened(b) + widened(c)).astype(dtype)))


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.usefixtures("afresh")
def test_a_short_factor_off_the_sectors_is_copied_first(backend, monkeypatch):
    monkeypatch.setattr(repacking, "_LONG_BYTES", 0)
    a, b = factors(81, 136, 264, bf16, "NT", (), small_integers)
    launches = plan_for("sm_90", 81, 136, 264, bf16, "NT", instance="hopper_128x64").schedule.launches
    assert [each.kernel.name for each in launches] == ["repack", "persistent_gemm"]
    out = backend.matmul(a, b, out=poisoned((81, 136), f32), instance="hopper_128x64")
    np.testing.assert_array_equal(out, widened(a) @ widened(b))


@pytest.mark.parametrize("sizes", [(2 * 128 + 8, 128), (128, 2 * 128 + 8)], ids=["rows", "columns"])
def test_a_tile_that_is_moved_back_leaves_alone_what_an_earlier_wave_stored(sizes):
    """Tiles of one wave would both read c before either stores, and so agree. Here the third follows the second."""
    (a, b), c = factors(*sizes, 72, bf16, "NN", fill=small_integers), small_integers(sizes, f32, 3)
    expected = widened(a) @ widened(b) + 2 * widened(c)
    tw.matmul(a, b, c=c, beta=2, out=c, instance="hopper_128x128", target=SMALL_HOPPER)
    np.testing.assert_array_equal(c, expected)


def test_results_wait_for_the_last_reader_of_a_stage_that_lies_in_their_buffers():
    def told(k):
        problem = plan_for("sm_90", 128, 128, k, "bf16", "NN").problem
        return named("hopper_128x128").schedule(problem, GPUS["sm_90"], 1).launches[0].arguments

    k = 64 * told(64)["stages"]  # so that the last step is in the last stage
    assert told(k)["stages_in_buffers"]
    a, b = factors(128, 128, k, bf16, "NN", fill=small_integers)
    out = tw.matmul(a, b, out=poisoned((128, 128), f32), instance="hopper_128x128", target="sim:sm_90")
    np.testing.assert_array_equal(out, widened(a) @ widened(b))


def named(name):
    return next(each for each in instances_for(GPUS["sm_90"]) if each.name == name)


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(
    ("name", "dtype", "out_type", "in_place"),
    [
        ("hopper_128x256_pairm", bf16, bf16, False),
        ("hopper_128x192", f16, f32, True),
        ("hopper_128x192_pingpong_swapped", bf16, f32, False),
        ("hopper_128x192_pairn_swapped", bf16, bf16, True),
        ("hopper_128x128_pingpong_pairn", i8, i32, False),
        ("hopper_192x192_swapped", bf16, bf16, False),
        ("hopper_256x192", bf16, bf16, False),
        ("hopper_128x64", bf16, bf16, True),
        ("hopper_64x128_pingpong", bf16, e4m3, False),
    ],
)
def test_one_kernel_serves_every_width(backend, monkeypatch, name, dtype, out_type, in_place):
    """Over one wave and several, with a last tile that is moved back, and with rows that TMA cannot store."""
    tile, fill = named(name), lambda shape, dtype, *seed: np.sign(small_integers(shape, f32, *seed)).astype(dtype)
    widths = tile.widths(plan_for("sm_90", 512, 512, 512, np.dtype(dtype).name, "NT").problem.form)
    assert len(widths) >= 4
    for turn, width in enumerate(widths if backend.is_gpu else widths[-1:0:-4]):
        monkeypatch.setattr(
            Persistent, "grid", lambda _, p, chip, w=width: PersistentGrid.of(p, chip, (tile.m, w), tile.parts)
        )
        sizes = (328, 8 * width - 72 - turn % 4 // 3) if backend.is_gpu else (72, 2 * width - 8 - turn)
        sizes, batch = sizes[:: -1 if tile.swapped else 1], (19 if backend.is_gpu else 2,) * (turn % 2)
        a, b = factors(*sizes, 592 if backend.is_gpu else 144, dtype, "NT", batch, fill)
        c = fill((*batch, *sizes), out_type, 3) if in_place else poisoned((*batch, *sizes), out_type)
        expected = a.astype(f32) @ b.astype(f32) + (2 * c.astype(f32) if in_place else 0)
        terms = {"c": c, "beta": 2} if in_place else {}
        supported_or_skip(backend, name, a, b, out=c, **terms)
        out = backend.matmul(a, b, out=c, instance=name, **terms)
        assert np.array_equal(widened(out), widened(expected.astype(out_type))), width


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(
    "name", ["hopper_128x256_pairm", "hopper_128x192_pingpong_pairm", "hopper_192x192_swapped", "hopper_128x128"]
)
def test_consumers_past_an_edge_sit_their_tiles_out_and_come_back(backend, name):
    batch, k = (70, 712) if backend.is_gpu else (3, 136)
    for m, n in [(136, 200), (328, 72), *[(264, 520), (456, 392)] * backend.is_gpu]:
        a, b = factors(m, n, k, bf16, "NT", (batch,), small_integers)
        supported_or_skip(backend, name, a, b, out_dtype=f32)
        out = backend.matmul(a, b, out=poisoned((batch, m, n), f32), instance=name)
        assert np.array_equal(out, a.astype(f32) @ b.astype(f32))


@pytest.mark.parametrize("seed", range(4))
def test_a_launch_covers_its_product_with_clusters_that_all_run_at_once(seed):
    chip, draw = GPUS["sm_90"], np.random.default_rng(seed)
    for m, n in np.exp(draw.uniform(4, 9, (8, 2))).astype(int).tolist():
        problem = plan_for("sm_90", m, 8 * (n // 8), 512, "bf16", "NT").problem
        for tile in (each for each in instances_for(chip) if isinstance(each, Persistent)):
            (launch,), oriented = tile.schedule(problem, chip, 1).launches, tile.oriented(problem)
            told, size = launch.arguments, tile.parts[0] * tile.parts[1]
            assert told["order.across"] * told["width"] * tile.parts[1] >= oriented.n
            assert told["tiles"] // told["order.across"] * tile.m * tile.parts[0] >= oriented.m
            assert launch.groups % launch.cluster == launch.cluster % size == 0
            assert launch.groups <= chip.sms_for(launch.cluster)
            spare = 0 if told["stages_in_buffers"] else buffer_bytes(tile.roles.consumers)
            assert 2 * told["stage_pitch"] <= told["stages"] * told["stage_pitch"] < chip.shared_bytes - spare
            assert not told["stages_in_buffers"] or told["tiles"] * size <= launch.groups


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(
    "name", ["hopper_sliced_64x128", "hopper_sliced_32x64", "hopper_64x128_pingpong_pairn", "hopper_128x96_swapped"]
)
def test_lines_that_are_shorter_than_a_box_are_loaded_alone(backend, name):
    """On a card, the first product leaves NaN in the part of the pipeline that the others do not load."""
    supported_or_skip(backend, name, *factors(40, 392, 200, bf16, "TN"), out_dtype=f32)
    if backend.is_gpu:
        backend.matmul(poisoned((200, 2048), bf16).T, poisoned((200, 2048), bf16), out_dtype=f32, instance=name)
    for m, n in [(8, 392), (40, 392), (37, 56), (392, 24), (24, 13)]:
        a, b = factors(m, n, 200, bf16, "TN", fill=small_integers)
        out = backend.matmul(a, b, out=poisoned((m, n), f32), instance=name)
        assert np.array_equal(out, a.astype(f32) @ b.astype(f32)), (m, n)
