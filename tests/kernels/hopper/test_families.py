"""Each of Hopper's instances and mainloops, in the simulator. On a card, the two must agree bit for bit."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels import instances_for
from tilewright.targets import GPUS

from quantized import scale_shape, to_device, to_host, values_of
from support import (
    FOR_WEIGHTS,
    LAYOUTS,
    SMALL_HOPPER,
    TORCH_GPU,
    assert_product,
    bf16,
    c64,
    c128,
    e4m3,
    e5m2,
    f16,
    f32,
    f64,
    factors,
    i8,
    i32,
    on,
    poisoned,
    small_integers,
    widened,
)

ALL = [each.name for each in instances_for(GPUS["sm_90"])]
NAMES = [name for name in ALL if not name.startswith(FOR_WEIGHTS)]
KINDS = [(bf16, bf16), (f16, f32), (e4m3, bf16), (i8, i32), (f32, f32), (f64, f64), (c64, c64), (c128, c128)]


def tile_of(name):
    return next(each for each in instances_for(GPUS["sm_90"]) if each.name == name)


def ragged(name, dtype, layout):
    """Integers that overhang two tiles each way, and on a small chip take each pipeline round more than twice."""
    if name.startswith("tiny"):
        return factors(5, 7, 9, dtype, layout, (50,), small_integers)
    tile, size = tile_of(name), np.dtype(dtype).itemsize
    rows, columns = (tile.n, tile.m) if getattr(tile, "swapped", False) else (tile.m, tile.n)
    parts, steps = 1 + (dtype in (c64, c128)), 19 if "sliced" in name and size < 4 else 5
    sizes = rows // parts + 24, columns // parts + 40, (steps * 128 - 32) // size
    sizes = [each + ("shifting" in name) for each in sizes]
    return factors(*sizes, dtype, layout, (2,) * (size < 4 and "sliced" not in name), small_integers)


def cases(name, target):
    """The types that an instance supports. Instances take turns at which comes first, and at the layouts."""
    turn = NAMES.index(name)
    for number, (dtype, out_type) in enumerate(KINDS[turn % 8 :] + KINDS[: turn % 8]):
        a, b = ragged(name, dtype, LAYOUTS[(turn // 2 + number) % 4])
        if name in [each.name for each in tw.instances(a, b, out_dtype=out_type, target=target)]:
            yield a, b, (widened(a) @ widened(b)).astype(out_type)


def assert_exact(a, b, expected, target=SMALL_HOPPER, **options):
    out = tw.matmul(a, b, out=poisoned(expected.shape, expected.dtype.type), target=target, **options)
    np.testing.assert_array_equal(widened(out), widened(expected))
    return out


def test_the_simulator_lists_the_cards_instances():
    a = np.zeros((64, 64), bf16)
    assert sorted(each.name for each in tw.instances(a, a, all=True, target="sim:sm_90")) == sorted(ALL)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("hopper")])
def test_every_instance_over_several_waves(name):
    assert_exact(*next(cases(name, SMALL_HOPPER)), instance=name)


@on(TORCH_GPU)
@pytest.mark.parametrize("name", NAMES)
def test_the_simulator_and_the_card_agree_bit_for_bit(backend, name):
    if name not in [each.name for each in backend.instances(*factors(8, 8, 8, bf16), all=True)]:
        pytest.skip("this GPU is no Hopper")
    found = list(cases(name, "sim:sm_90"))
    assert found
    for a, b, expected in found:
        simulated = assert_exact(a, b, expected, "sim:sm_90", instance=name)
        real = backend.matmul(a, b, out=poisoned(expected.shape, expected.dtype.type), instance=name)
        assert real.tobytes() == simulated.tobytes(), expected.dtype


@pytest.mark.parametrize(
    ("name", "dtype", "out_type", "layout", "math"),
    [
        ("hopper_128x128", bf16, bf16, "NT", "default"),
        ("hopper_128x256_pairm", f16, f32, "TN", "default"),
        ("hopper_64x128_pingpong_pairn", bf16, f16, "NT", "default"),
        ("hopper_128x256", e4m3, bf16, "NT", "default"),
        ("hopper_128x128_swapped", e5m2, f32, "NT", "fast"),
        ("hopper_128x64", f32, f32, "NT", "tf32"),
        ("hopper_128x64", f32, f32, "TN", "default"),
        ("hopper_128x64", f64, f64, "TN", "default"),
        ("hopper_128x64", c64, c64, "NN", "default"),
        ("hopper_128x64", c128, c128, "NT", "default"),
    ],
)
def test_each_mainloop(name, dtype, out_type, layout, math):
    a, b = ragged(name, dtype, layout)
    assert_exact(a, b, (widened(a) @ widened(b)).astype(out_type), instance=name, math=math)


@pytest.mark.parametrize("name", ["hopper_128x64", "hopper_sliced_64x32"])
def test_f32_in_pieces_is_as_accurate_as_f32(name):
    a, b = factors(72, 40, 100, f32, "NT")
    assert_product(tw.matmul(a, b, out=poisoned((72, 40), f32), instance=name, target=SMALL_HOPPER), a, b)


@pytest.mark.parametrize(
    ("name", "splits", "dtype"),
    [("hopper_sliced_16x64", 4, bf16), ("hopper_sliced_64x128", 6, e4m3), ("hopper_sliced_64x16", 11, f16)],
)
def test_split_k_in_clusters_and_through_memory(name, splits, dtype):
    a, b = factors(56, 72, 1424, dtype, "NT", fill=small_integers)
    assert_exact(a, b, (widened(a) @ widened(b)).astype(f32), "sim:sm_90", instance=name, split_k=splits)


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize("name", ["hopper_128x128", "hopper_128x64", "hopper_sliced_32x64"])
def test_block_scales_multiply_each_steps_sums(backend, name):
    """Scales are loaded four steps at a time and as many ahead, so one instance takes ten steps."""
    a, b = factors(*((72, 40, 1168) if "sliced" in name else (152, 200, 400)), e4m3, "NT", fill=small_integers)
    draw, of_b = np.random.default_rng(0), (128, 1) if name == "hopper_128x64" else (128, 128)
    a, b = (
        tw.Quantized(codes, (2.0 ** draw.integers(-2, 3, scale_shape(codes.shape, block))).astype(f32), block)
        for codes, block in ((a, (1, 128)), (b, of_b))
    )
    out = tw.matmul(to_device(backend, a), to_device(backend, b), out_dtype="f32", instance=name, target=backend.target)
    np.testing.assert_array_equal(to_host(out, f32), values_of(a) @ values_of(b))


@pytest.mark.parametrize(
    ("name", "layout"), [("hopper_128x256", "NT"), ("hopper_64x128_pingpong", "NN"), ("hopper_sliced_32x128", "NT")]
)
def test_a_dual_product(name, layout):
    x, gate = factors(136, 152, 136, bf16, layout, fill=small_integers)
    up = np.empty_like(gate)
    up[...] = small_integers(gate.shape, bf16, 3)
    dual = tw.fuse(lambda x, g, u: ((x @ g) * 3 - x @ u).astype(f32), instance=name, target=SMALL_HOPPER)
    np.testing.assert_array_equal(dual(x, gate, up), widened(x) @ (3 * widened(gate) - widened(up)))


@pytest.mark.parametrize("dtype", [f16, f32])
def test_the_interaction_and_its_gradient(dtype):
    x = small_integers((3, 27, 32), dtype)
    below, grad = np.tril_indices(27, -1), small_integers((3, 32 + 351), dtype, 1)
    dots, spread = widened(x) @ widened(x).mT, np.zeros((3, 27, 27))
    spread[:, *below] = grad[:, 32:]
    np.testing.assert_array_equal(tw.dot_interaction(x, target="sim:sm_90"), np.hstack([x[:, 0], dots[:, *below]]))
    grad_x, _ = tw.dot_interaction_backward(x, grad, target="sim:sm_90")
    np.testing.assert_array_equal(grad_x, (spread + spread.mT) @ widened(x))
