"""The portable families on quantised weights: `direct` for a few rows, and `tiled` for any."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels.gpu.direct import INSTANCES

from exact_weights import SCHEMES, exact_product, placed
from support import SIMULATORS, TORCH_GPU, bf16, f32, on

NAMES = list(SCHEMES)


@on("sim:sm_90", TORCH_GPU)
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda each: each.name)
def test_every_instance_over_ragged_tiles_and_several_steps_of_each_wave(backend, instance):
    """The instances take turns at the schemes. A card has time for three each."""
    for turn in range(3 if backend.is_gpu else 1):
        name = NAMES[(INSTANCES.index(instance) + 4 * turn) % len(NAMES)]
        name = "int4" if name == "nf4" and instance.n * instance.waves > 256 else name  # it needs more registers
        depth = 128 * (2 * instance.waves + 1) - 32 * (SCHEMES[name].zero is None)
        exact_product(backend, name, instance.m + 3, instance.n + 5, depth, instance=instance.name, split_k=1 + turn)


@on("sim:sm_80", "sim:gfx942", "sim:gfx1201", TORCH_GPU)
@pytest.mark.parametrize(("name", "prepacked"), [("uint4", True), ("mxfp4", False), ("fp8", True)])
def test_few_rows_on_each_kind_of_matrix_unit(backend, name, prepacked):
    exact_product(backend, name, 5, 37, 640, (2,), prepacked=prepacked, instance="direct_16x32_w4", split_k=2)


@on(*SIMULATORS, TORCH_GPU)
@pytest.mark.parametrize("name", NAMES)
def test_the_tiled_family_decodes_on_the_way_to_shared_memory(backend, name):
    depth, prepacked = 208 if name == "nvfp4" else 256, NAMES.index(name) % 3 != 1
    exact_product(backend, name, 21, 70, depth, prepacked=prepacked, instance="tiled_64x64x64B_w2x2x1")


@on("sim:sm_80", TORCH_GPU)
def test_sums_that_overflow_ahead_of_their_scale_are_summed_again(backend):
    q = tw.Quantized(np.full((3, 128), 0x77, np.uint8), np.full((3, 2), 2.0**-20, f32), (1, 128), dtype="i4")
    x, q = placed(backend, np.full((2, 256), 2.0**126, bf16), q)
    out = tw.matmul(x, q.T, out_dtype="f32", instance="direct_8x32_w4", target=backend.target)
    np.testing.assert_array_equal(backend._get(out) if backend.is_gpu else out, np.full((2, 3), 7 * 2.0**114))
