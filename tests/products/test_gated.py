"""The gate as the epilogue of a grouped product, against a loop in f64."""

import numpy as np
import pytest

from tilewright.products.gated import Gate, GatedMatmul
from tilewright.runtime.dispatch import describe, run
from tilewright.runtime.plan import Plan

from exact_weights import SCHEMES, exact_weight, placed
from quantized import to_device
from support import SMALL_HOPPER, TORCH_GPU, bf16, f32, normal, on, widened

pytestmark = pytest.mark.usefixtures("afresh")
SIZES, SILU = np.int32([5, 0, 70]), Gate("silu")


@pytest.fixture
def wherever_possible(monkeypatch):
    monkeypatch.setattr(Plan, "seconds_to_pass", lambda *_: 1e9)


def gated(backend, x, w, gate, bias=None, instance=None):
    arrays = {"a": x, "b": w, "sizes": to_device(backend, SIZES)}
    arrays |= {} if bias is None else {"bias": to_device(backend, bias)}
    settings = gate, (), backend.target, "f32", None, "default", None, False, instance
    if not describe(GatedMatmul, arrays, settings).results:
        return None
    out = run(GatedMatmul, arrays, (), settings)
    return backend._get(out) if backend.is_gpu else out


def assert_gated(found, x, w, gate, bias=None):
    """w is [G, 2N, K]."""
    groups = np.repeat(np.arange(len(SIZES)), SIZES)
    both = np.einsum("tk,tnk->tn", widened(x[: len(groups)]), widened(w)[groups]) + (
        0 if bias is None else bias[groups]
    )
    gates, ups = (both[:, ::2], both[:, 1::2]) if gate.is_interleaved else np.split(both, 2, 1)
    gates, ups = gates.clip(max=gate.limit), ups.clip(-gate.limit, gate.limit)
    slope, shift = (1.702, 1) if gate.activation == "gpt_oss" else (1, 0)
    expected = gates * (1 + np.tanh(slope * gates / 2)) / 2 * (ups + shift)
    np.testing.assert_allclose(found[: len(groups)], expected, rtol=0, atol=1e-4 * abs(expected).max())
    assert not found[len(groups) :].any()


@on("cpu", "sim:sm_80", SMALL_HOPPER, TORCH_GPU)
@pytest.mark.every_simulator
@pytest.mark.usefixtures("wherever_possible")
@pytest.mark.parametrize("gate", [SILU, Gate("gpt_oss", 7.0, True)], ids=["halves", "interleaved"])
def test_plain_weights_with_a_bias(backend, gate):
    x, w, bias = normal((80, 72), bf16), normal((3, 80, 72), bf16), normal((3, 80), f32)
    x[75:] = np.nan
    instance = "hopper_128x128" if backend.name == SMALL_HOPPER else None
    found = gated(backend, to_device(backend, x), to_device(backend, w.mT), gate, bias, instance)
    assert_gated(found, x, w, gate, bias)


@pytest.mark.usefixtures("wherever_possible")
@pytest.mark.parametrize(
    ("backend", "name"),
    [("cpu", "int8"), (SMALL_HOPPER, "nvfp4"), pytest.param("torch", "nvfp4", marks=pytest.mark.gpu)],
    indirect=["backend"],
)
def test_prepacked_weights(backend, name):
    (q, values), x = exact_weight(name, (3, 64, 128)), normal((80, 128), SCHEMES[name].activations)
    there, q = placed(backend, x, q)
    assert_gated(gated(backend, there, q.T, SILU), x, values, SILU)


@on(SMALL_HOPPER)
@pytest.mark.usefixtures("wherever_possible")
@pytest.mark.parametrize(
    ("rows", "gate", "prepacked"),
    [(192, SILU, True), (256, SILU._replace(is_interleaved=True), True), (256, SILU, False)],
    ids=["halves share a scale", "neighbours share a scale", "scales multiply the sums"],
)
def test_it_declines_block_scales_that_a_pair_cannot_have(backend, rows, gate, prepacked):
    x, q = placed(backend, normal((80, 128), bf16), exact_weight("fp8", (3, rows, 128))[0], prepacked=prepacked)
    assert gated(backend, x, q.T, gate) is None
