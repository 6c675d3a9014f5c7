"""f32 on the tensor cores keeps its promise, and the other modes take only what they are given."""

import numpy as np
import pytest

import tilewright as tw

from support import TORCH_GPU, assert_product, bf16, c64, e4m3, f32, factors, normal, on, poisoned, widened

SPLITTING = ("sim:sm_80", "sim:sm_90", TORCH_GPU)


def splitting_instances(backend, a, b, **options):
    """All of them on a GPU, and the best in the simulator, which is slow."""
    names = [each.name for each in backend.instances(a, b, **options)]
    names = [name for name in names if name.startswith("hopper") or name.endswith("_split")]
    families = {name.split("_")[0] + "sliced" * ("sliced" in name): name for name in reversed(names)}
    if not names:
        pytest.skip("this GPU does not split f32")
    return list(families.values())


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["centred", "positive", "wide", "wide positive", "scattered"])
def test_default_f32_has_at_most_twice_the_error_of_sgemm(kind):
    import torch

    torch.set_float32_matmul_precision("highest")
    source = {"device": "cuda", "generator": torch.Generator("cuda").manual_seed(0)}
    draw, ratios = torch.rand if "positive" in kind else torch.randn, {}
    for side, k in [(64, 16), (512, 64), (512, 1024), (512, 4096), (2048, 512), (2048, 4096)] + [
        (side, 65536) for side in (16, 256, 2048)
    ]:
        a, b = draw(side, k, **source), draw(k, side, **source)
        if kind.startswith("wide"):  # every product is near 1
            scale = 10.0 ** (72 * torch.rand(k, dtype=torch.float64, **source) - 36)
            a, b = (a * scale).float(), (b / scale[:, None]).float()
        if kind == "scattered":
            a, b = a * 10.0 ** (72 * torch.rand(a.shape, **source) - 36), b / k
        exact = a.double() @ b.double()
        ours = tw.matmul(a, b, out=torch.full((side, side), torch.nan, device="cuda"))
        ratios[side, k] = error(ours, exact) / error(a @ b, exact)
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


@on(*SPLITTING)
@pytest.mark.parametrize("dtype", [f32, c64])
def test_a_split_product_keeps_every_bit_of_its_factors(backend, dtype):
    side = 300 if backend.is_gpu else 24
    values, eye = normal((side, side), dtype), np.eye(side, dtype=dtype)
    for instance in splitting_instances(backend, eye, values):
        for planted in ([], [np.finfo(f32).max, 1e-34, -3e-42, 2.0**-126 * (1 + 2.0**-23)], []):
            mine = values.copy()
            mine[5, 7 : 7 + len(planted)] = planted
            for a, b in ((eye, mine), (mine, eye)):
                np.testing.assert_array_equal(
                    backend.matmul(a, b, out=poisoned(eye.shape, dtype), instance=instance), mine
                )


@on("cpu", *SPLITTING)
def test_inf_and_nan_come_out_where_f64_has_them(backend):
    m, n, k = (700, 900, 1100) if backend.is_gpu else (24, 20, 70)
    a, b = factors(m, n, k, f32)
    a[1, 3], a[2, 40], a[9, k - 1], a[4, 5] = np.inf, -np.inf, np.nan, 0
    b[5, 6], b[40, 2], b[66, n - 1] = np.inf, 0, np.nan
    with np.errstate(invalid="ignore"):
        exact = (widened(a)[:, :, None] * widened(b)).sum(1) if m < 100 else widened(a) @ widened(b)
    for instance in [None] if backend.name == "cpu" else [None, *splitting_instances(backend, a, b)]:
        out = backend.matmul(a, b, out=np.zeros((m, n), f32), instance=instance)
        np.testing.assert_allclose(out, exact, rtol=0, atol=1e-6 * k, equal_nan=True)


@on("sim:sm_90", TORCH_GPU)
def test_values_that_do_not_split_update_c_in_place_once(backend):
    m, n, k = (600, 640, 200) if backend.is_gpu else (40, 48, 40)
    (a, b), c = factors(m, n, k, f32, "TN"), normal((m, n), f32, 3)
    a[0, 0] = 1e-40
    for instance in splitting_instances(backend, a, b, c=c, out=c):
        out = c.copy()
        assert_product(backend.matmul(a, b, c=out, beta=2, out=out, instance=instance), a, b, c=c, beta=2)


@on("sim:sm_80", "sim:gfx942", TORCH_GPU)
@pytest.mark.parametrize(("math", "bits"), [("tf32", 10), ("bf16", 7)])
@pytest.mark.parametrize(("dtype", "layout"), [(f32, "TN"), (c64, "NN")])
def test_shortened_factors_are_used_when_asked_for(backend, math, bits, dtype, layout):
    a, b = factors(*((1000, 1100, 300) if backend.is_gpu else (32, 40, 48)), dtype, layout)
    out, exact = backend.matmul(a, b, math=math), widened(a) @ widened(b)
    assert tw.check.verify(a, b, out, math=math)
    assert 2.0 ** (-bits - 4) < np.linalg.norm(out - exact) / np.linalg.norm(exact) < 2.0**-bits


@on("sim:sm_90", TORCH_GPU)
@pytest.mark.parametrize("dtype", [f32, e4m3])
def test_ieee_neither_splits_nor_cuts_sums_short(backend, dtype):
    a, b = factors(*((1024, 1024, 512) if backend.is_gpu else (32, 32, 64)), dtype, "NT")
    names = [each.name for each in backend.instances(a, b, math="ieee")]
    assert dtype is e4m3 or not any(name.endswith("_split") or name.startswith("hopper") for name in names)
    assert_product(backend.matmul(a, b, math="ieee", out_dtype=f32), a, b)


@on("sim:sm_89", TORCH_GPU)
@pytest.mark.parametrize("math", ["default", "fast"])
@pytest.mark.parametrize("m", [8, 1000])
def test_fp8_sums_stay_within_their_modes_bound(backend, math, m):
    a, b = factors(*((m, 1100, 2048) if backend.is_gpu else (8, m // 8, 128)), e4m3, "NT")
    for left, right in ((a, b), (abs(a), abs(b))):
        assert tw.check.verify(left, right, backend.matmul(left, right, math=math, out_dtype=bf16), math=math)
