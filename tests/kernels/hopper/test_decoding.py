"""Hopper's instances for quantised weights, in the simulator and on a card. Both must be exact, and so agree."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels.gpu.hopper.weights import INSTANCES, DecodingSliced

from exact_weights import SCHEMES, exact_product, exact_weight, placed
from support import SMALL_HOPPER, TORCH_GPU, bf16, f32, f64, normal, on, small_integers, supported_or_skip

HOPPERS = on(SMALL_HOPPER, TORCH_GPU)
NAMES = list(SCHEMES)


@pytest.fixture(autouse=True)
def _only_on_hopper(backend):
    supported_or_skip(backend, "hopper_128x128", *[np.zeros((8, 8), bf16)] * 2)


@HOPPERS
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda each: each.name)
def test_every_instance_over_ragged_tiles_and_several_laps_of_its_pipeline(backend, instance):
    """The instances take turns at the schemes. A card has time for three each."""
    tokens, rows, _ = instance.stage_shape
    for turn in range(3 if backend.is_gpu else 1):
        name = NAMES[(INSTANCES.index(instance) + 4 * turn) % len(NAMES)]
        depth = (1408 if isinstance(instance, DecodingSliced) else 640) - 32 * (SCHEMES[name].zero is None)
        exact_product(backend, name, tokens + 3, rows + 22, depth, instance=instance.name, split_k=1)


@HOPPERS
@pytest.mark.parametrize("name", ["uint4", "nf4", "mxfp4", "int8"])
def test_weights_that_are_not_prepacked_have_their_scales_read_from_memory(backend, name):
    exact_product(backend, name, 5, 70, 640, (2,), prepacked=False, instance="hopper_decoding_sliced_16x64")


@on("sim:sm_90", TORCH_GPU)
@pytest.mark.parametrize(("name", "splits"), [("uint4", 3), ("nvfp4", 11)])
def test_split_k_in_clusters_and_through_memory(backend, name, splits):
    exact_product(backend, name, 20, 130, 2944, instance="hopper_decoding_sliced_32x128", split_k=splits)


@HOPPERS
def test_weights_may_be_the_left_factor(backend):
    x, (q, values) = small_integers((40, 256), bf16), exact_weight("int4", (150, 256))
    there, q = placed(backend, x, q)
    out = tw.matmul(q, there.T, out_dtype="f32", instance="hopper_decoding_128x128", target=backend.target)
    np.testing.assert_array_equal(backend._get(out) if backend.is_gpu else out, values @ x.astype(f64).T)


@HOPPERS
def test_two_weights_share_a_tile(backend):
    x, weights = small_integers((3, 256), bf16), [exact_weight("int4", (72, 256), seed) for seed in (0, 1)]
    (there, gate), (_, up) = (placed(backend, x, q) for q, _ in weights)
    options = {"instance": "hopper_decoding_sliced_16x128", "target": backend.target}
    dual = tw.fuse(lambda x, g, u: ((x @ g) * 3 - x @ u).astype(f32), **options)
    out, expected = dual(there, gate.T, up.T), x.astype(f64) @ (3 * weights[0][1] - weights[1][1]).T
    assert dual.explain().startswith("1 kernel")
    np.testing.assert_array_equal(backend._get(out) if backend.is_gpu else out, expected)


@HOPPERS
def test_codes_without_scales_that_tma_cannot_reach_are_repacked(backend):
    x, codes = small_integers((5, 333), bf16), small_integers((70, 333), np.int8)
    out = backend.matmul(x, codes.T, out_dtype="f32", instance="hopper_decoding_sliced_16x64")
    np.testing.assert_array_equal(out, x.astype(f64) @ codes.astype(f64).T)


@on("sim:sm_90", TORCH_GPU)
def test_all_batch_invariant_instances_agree_bit_for_bit(backend):
    x = normal((3, 1024 if backend.is_gpu else 128), bf16)
    q = tw.Quantized(small_integers((24, x.shape[1]), np.int8), normal((24, x.shape[1] // 64), f32), (1, 64))
    (there, q), options = placed(backend, x, q), {"batch_invariant": True, "out_dtype": "f32", "target": backend.target}
    chosen = tw.instances(there, q.T, **options)[:: 1 if backend.is_gpu else 5]
    results = [tw.matmul(there, q.T, instance=each, **options) for each in chosen]
    assert {each.name.split("_")[0] for each in chosen} == {"hopper", "tiled"}
    assert len({(backend._get(each) if backend.is_gpu else each).tobytes() for each in results}) == 1
