"""Products with prepacked weights: matmul's options, an order of K, fused pairs, and the checker."""

import numpy as np
import pytest
from weights import SCHEMES, allowance, assert_close, assert_weighted, prepacked, put, weight

import tilewright as tw
from tilewright.products import log
from tilewright.runtime import ordering

from quantized import in_turns, to_host
from support import ACTIVATIONS, TORCH_GPU, bf16, capturing, f16, f32, f64, normal, on, poisoned


def ordered(backend, name, shape):
    """A weight with an order, and its values in the order of the activations."""
    (q, values), order = weight(name, shape), np.random.default_rng(0).permutation(shape[-1])
    return prepacked(backend, q, order=order), values[..., np.argsort(order)]


@in_turns("name", ["nvfp4", "uint4"], hosts=("sim:sm_90", "cpu"))
def test_the_epilogue_follows_the_weights(backend, name):
    (p, values), x = ordered(backend, name, (37, 256)), normal((5, 256), f16)
    c, bias = normal((5, 37), f32), normal((37,), f32)
    expected, out = ACTIVATIONS["silu"](2 * x.astype(f64) @ values.T - c + bias), put(backend, c.copy())
    options = {"alpha": 2, "beta": -1, "bias": put(backend, bias), "activation": "silu", "target": backend.target}
    assert tw.matmul(put(backend, x), p.T, c=out, out=out, **options) is out
    assert_close(out, expected, 2.2 * allowance(x, values) + 1e-5)
    assert tw.check.verify(put(backend, x), p.T, out, c=put(backend, c), **options)


@on("sim:sm_90", TORCH_GPU)
def test_activations_are_gathered_in_parts(backend, monkeypatch, afresh):
    monkeypatch.setattr(ordering, "GATHERED_BYTES", 3 * 256)
    (p, values), x = ordered(backend, "int4", (2, 9, 128)), normal((2, 5, 128), bf16)
    plan = tw.plan(put(backend, x), p.T, out_dtype="f32", target=backend.target)
    assert plan.explain().count("gather x") == 4
    assert_weighted(plan(put(backend, x), p.T, out=put(backend, poisoned((2, 5, 9), f32))), x, values)


def test_the_gathered_activations_stay_within_64_mib():
    p, x = tw.prepack(weight("int4", (2, 8192))[0], order=range(8191, -1, -1)), np.empty((20_000, 8192), bf16)
    assert 16 << 20 < tw.plan(x, p.T)._plan.schedule.workspace_bytes <= 64 << 20


@on("cpu", TORCH_GPU)
def test_new_sizes_and_a_result_over_the_activations_keep_the_order(backend):
    p, values = ordered(backend, "int4", (128, 128))
    for m in (200, 201, 202, 203):  # the last ones are replayed
        own = put(backend, (x := normal((m, 128), f32)).copy())
        assert_weighted(own @ p.T, x, values)
    assert_weighted(tw.matmul(own, p.T, out=own), x, values)


@on(TORCH_GPU)
def test_a_graph_replays_the_gathering(backend):
    import torch

    (p, values), x = ordered(backend, "uint4", (64, 256)), normal((4, 256), f16)
    own, out, graph = put(backend, np.zeros_like(x)), put(backend, poisoned((4, 64), f32)), torch.cuda.CUDAGraph()
    tw.matmul(own, p.T, out=out)
    with capturing(graph):
        tw.matmul(own, p.T, out=out)
    own.copy_(put(backend, x))
    graph.replay()
    assert_weighted(out, x, values)


@in_turns("name", ["int4", "nf4"], hosts=("cpu", "sim:sm_90"))
def test_a_rows_bits_do_not_depend_on_the_other_rows(backend, name):
    (q, values), x = weight(name, (40, 256)), normal((300 if backend.is_gpu else 70, 256), bf16)
    p, options = prepacked(backend, q), {"out_dtype": "f32", "batch_invariant": True, "target": backend.target}
    assert_weighted(whole := tw.matmul(put(backend, x), p.T, **options), x, values)
    for m in (1, 9):
        few = tw.matmul(put(backend, x[:m].copy()), p.T, **options)
        np.testing.assert_array_equal(to_host(few, np.uint32), to_host(whole, np.uint32)[:m])


def swiglu(x, gate, up):
    return (tw.ops.silu(x @ gate.T) * (x @ up.T)).astype("f32")


DUAL_CASES = [
    ("cpu", None, "uint4"),
    ("sim:sm_90", "direct_8x32_w4", "nvfp4"),
    ("sim:sm_90", "hopper_decoding_sliced_16x128", "uint4"),
    ("sim:sm_90", "hopper_decoding_sliced_16x128", "fp8"),  # whose scales do not come through the pipeline
    ("sim:gfx942", "tiled_64x64x64B_w2x2x1", "nf4"),
]
GPU_DUAL_CASES = [pytest.param("torch", *case[1:], marks=pytest.mark.gpu) for case in DUAL_CASES if case[0] != "cpu"]


@pytest.mark.parametrize(("backend", "instance", "name"), DUAL_CASES + GPU_DUAL_CASES, indirect=["backend"])
def test_swiglu_of_two_weights_is_one_launch(backend, instance, name):
    x, ((gate, of_gate), (up, of_up)) = normal((3, 256), f16), (weight(name, (72, 256), seed) for seed in (0, 1))
    arguments = put(backend, x), prepacked(backend, gate), prepacked(backend, up)
    if backend.is_gpu and instance not in map(
        str, tw.instances(arguments[0], arguments[1].T, all=True, target=backend.target)
    ):
        pytest.skip("this GPU is no Hopper")
    fused = tw.fuse(swiglu, target=backend.target, instance=instance)
    result, gates, ups = fused(*arguments), ACTIVATIONS["silu"](x.astype(f64) @ of_gate.T), x.astype(f64) @ of_up.T
    assert fused.explain().startswith("1 kernel") or backend.name == "cpu"
    allowed = 1.2 * allowance(x, of_gate) * abs(ups) + allowance(x, of_up) * abs(gates) + 2e-3 * abs(gates * ups) + 1e-3
    assert_close(result, gates * ups, allowed)


def test_a_pair_takes_two_launches_where_those_are_faster_or_must_not_follow_m():
    pair = [tw.prepack(weight("int4", (256, 128), seed)[0], target="sim:sm_90") for seed in (0, 1)]

    def kernels(m, **options):
        return tw.fuse(swiglu, target="sim:sm_90", **options).explain(np.empty((m, 128), bf16), *pair)[0]

    assert (kernels(1), kernels(1, batch_invariant=True), kernels(1, instance="hopper_decoding_128x128")) == (*"122",)


def test_a_fused_function_takes_an_order():
    (q, values), x = weight("uint4", (5, 256)), normal((2, 256), f32)
    p = tw.prepack(q, order=np.roll(np.arange(256), 1))
    result = tw.fuse(lambda x, p: (2 * x) @ p.T)(x, p)
    assert_weighted(result, 2 * x, np.roll(values, -1, 1))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_plan_names_the_scheme_and_the_log_takes_it(name):
    p, x = tw.prepack(weight(name, (16, 128))[0]), np.ones((1, 128), bf16)
    op = tw.products.matmul._describe(x, p.T, target="sim:sm_90")[0]
    line = tw.runtime.explain.explain(op.plan, op.request.scalings).splitlines()[1]
    assert line.startswith(f"b           {name} (")
    assert "prepacked), " in line
    assert "-k 128" in log.line_of(op.request, "default")


@pytest.mark.parametrize("name", SCHEMES)
def test_verify_allows_one_rounding_of_the_weights_and_no_dropped_k(name):
    """The results are NumPy's, and the layout a GPU's, which the checker undoes by itself."""
    dtype, k = (f16 if name in ("uint4", "nf4") else bf16), 4096 if name == "int8" else 384
    (q, values), x = weight(name, (24, k)), normal((8, k), dtype)
    p, wide, rounded = tw.prepack(q, target="sim:sm_80"), x.astype(f32), values.astype(dtype).astype(f32)
    for honest in (values.astype(f32), rounded):
        assert tw.check.verify(x, p.T, wide @ honest.T)
        assert tw.check.verify(q, x.T, (honest @ wide.T).astype(dtype))
        assert not tw.check.verify(x, p.T, (wide[:, 1:] @ honest[:, 1:].T).astype(dtype))
    assert bool(tw.check.verify(x, p.T, wide @ rounded.T, math="ieee")) == (name == "mxfp4")


def test_verify_allows_for_weights_that_round_alike_or_to_subnormals():
    x = np.ones((2, 1024), f16)
    for scale in (1 + 2.0**-11, 1.3 * 2.0**-24):
        q = tw.Quantized(np.full((3, 512), 0x11, np.uint8), np.full((3, 8), scale, f32), (1, 128), dtype="i4")
        assert tw.check.verify(x, q.T, np.full((2, 3), 1024 * f32(f16(scale))))
        assert not tw.check.verify(x, q.T, np.full((2, 3), 1024 * f32(f16(scale)) * 1.9, f32))
