"""Inputs that broke other GEMM libraries."""

import hashlib

import numpy as np
import pytest

import tilewright as tw

from support import (
    LAYOUTS,
    TORCH_GPU,
    Backend,
    bf16,
    e4m3,
    f16,
    f32,
    factors,
    normal,
    on,
    poisoned,
    run_python,
)

REAL = on("cpu", TORCH_GPU)


@pytest.mark.gpu
def test_offsets_past_32_bits_in_a_batch():
    import torch

    levels = (torch.arange(8209, device="cuda") % 7 + 1).to(torch.bfloat16)[:, None, None]
    a, b = (levels.expand(8209, 512, 1).contiguous(), torch.ones(8209, 1, 512, dtype=torch.bfloat16, device="cuda"))
    out = torch.empty(8209, 512, 512, dtype=torch.bfloat16, device="cuda")
    families = {each.name.split("x")[0].rstrip("0123456789"): each for each in reversed(tw.instances(a, b))}
    for instance in (None, *families.values()):
        assert (tw.matmul(a, b, out=out.fill_(torch.nan), instance=instance) == levels).all()


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offsets_past_32_bits_in_a_row_stride(target):
    torch = pytest.importorskip("torch")
    device = "cuda" if target == "cuda" else "cpu"
    a = torch.empty(2 * 2**30 + 16, dtype=torch.bfloat16, device=device).as_strided((3, 16), (2**30, 1)).fill_(1)
    b = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
    for instance in tw.instances(a, b, target=target)[:: 1 if target == "cpu" else 4]:
        assert (tw.matmul(a, b, target=target, instance=instance) == 16).all()


@REAL
@pytest.mark.parametrize(("batch", "split_k"), [(65536, None), (20000, 4)])
def test_a_batch_past_the_grid_limit(backend, batch, split_k):
    a, b = np.ones((batch, 8, 64), f16), np.ones((batch, 64, 8), f16)
    assert (backend.matmul(a, b, out=poisoned((batch, 8, 8), f16), split_k=split_k) == 64).all()


@pytest.mark.parametrize(("k", "split_k"), [(2, None), (4096, 8)])
@pytest.mark.parametrize("zero", [0, np.zeros(1, f32)], ids=["host", "device"])
def test_a_zero_beta_does_not_read_c(backend, k, split_k, zero):
    a, b, c = np.ones((3, 2, k), f32), np.ones((3, k, 2), f32), poisoned((3, 2, 2), f32)
    assert (backend.matmul(a, b, c=c, beta=zero, out=c, split_k=split_k) == k).all()


def test_the_epilogue_runs_when_k_is_zero(backend):
    n = 300 if backend.name.startswith("sim") else 43200
    a, b = np.ones((10, 1, 0), f32), np.ones((10, 0, n), f32)
    assert (backend.matmul(a, b, out=poisoned((10, 1, n), f32)) == 0).all()
    for c, bias in ((3, -1), (np.full((10, 1, n), 3, f32), np.full(n, -1, f32))):
        out = backend.matmul(a, b, out=poisoned((10, 1, n), f32), c=c, beta=2, bias=bias, activation="relu")
        assert (out == 5).all()


@pytest.mark.parametrize(("left", "right"), [((0, 4), (4, 3)), ((3, 4), (4, 0)), ((0, 2, 4), (0, 4, 3))])
def test_empty_results(backend, left, right):
    a, b = np.ones(left, f32), np.ones(right, f32)
    assert backend.matmul(a, b).shape == (a @ b).shape


def test_f32_times_a_small_identity_is_exact(backend):
    values = np.arange(2116, dtype=f32).reshape(46, 46)
    np.testing.assert_array_equal(backend.matmul(np.eye(46, dtype=f32), values), values)


@REAL
def test_f32_times_a_large_identity_is_exact(backend):
    values, eye = normal((2048, 2048), f32), np.eye(2048, dtype=f32)
    for planted in ([], [np.finfo(f32).max, 1e-34]):
        values[5, 7 : 7 + len(planted)] = planted
        assert backend.matmul(eye, values).tobytes() == values.tobytes()
        assert backend.matmul(values, eye).tobytes() == values.tobytes()


@REAL
@pytest.mark.parametrize(("dtype", "level"), [(bf16, 1), (f16, 16)])
def test_partial_sums_are_wider_than_16_bits(backend, dtype, level):
    n = 4096 if backend.is_gpu else 256
    a, b = np.full((64, 14336), level, dtype), np.ones((14336, n), dtype)
    b[7168:], b[0] = -1, 2
    for split_k in (1, 2, 4, 7):
        assert (backend.matmul(a, b, out=poisoned((64, n), dtype), split_k=split_k) == level).all()


@on("cpu", "sim:sm_89", "sim:gfx942", TORCH_GPU)
def test_fp8_sums_move_into_f32(backend):
    side, line = 16 if backend.name.startswith("sim") else 128, np.ones(4096, e4m3)
    line[0], line[1:128] = 256, 0
    a = np.tile(line, (side, 1))
    for instance in backend.instances(a, a.T, out_dtype=f32)[: None if backend.is_gpu else 1]:
        assert (backend.matmul(a, a.T, out=poisoned((side, side), f32), instance=instance, split_k=1) == 69504).all()
    assert (backend.matmul(a, a.T, out=poisoned((side, side), f32)) == 69504).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_has_no_hidden_layout_rules(device, layout):
    torch = pytest.importorskip("torch")
    m, n, k = (8352, 1536, 4096) if device == "cuda" else (87, 48, 4096)

    def ones(rows, columns, letter):
        plain = torch.ones((rows, columns) if letter == "N" else (columns, rows), device=device)
        return plain.to(torch.float8_e4m3fn) if letter == "N" else plain.to(torch.float8_e4m3fn).T

    of_rows, of_columns = (torch.arange(size, device=device) % period + 1.0 for size, period in ((m, 4), (n, 2)))
    a = tw.Quantized(ones(m, k, layout[0]), of_rows[:, None], (1, -1))
    b = tw.Quantized(ones(k, n, layout[1]), of_columns[None], (-1, 1))
    out = tw.matmul(a, b, out=torch.full((m, n), torch.nan, device=device))
    assert torch.equal(out, k * torch.outer(of_rows, of_columns))


def bit_patterns(name, split_k):
    backend, (a, b) = Backend(name), factors(16, 32, 4096, bf16)
    results = (backend.matmul(a, b, out=poisoned((16, 32), f32), split_k=split_k) for _ in range(200))
    return {hashlib.sha256(result.tobytes()).hexdigest() for result in results}


@REAL
@pytest.mark.parametrize("split_k", [None, 64])
def test_results_repeat_bit_for_bit_across_calls_and_processes(backend, split_k):
    script = f"import runpy; print(*runpy.run_path({__file__!r})['bit_patterns']({backend.name!r}, {split_k}))"
    (elsewhere,) = run_python(script).split()
    assert bit_patterns(backend.name, split_k) == {elsewhere}


@REAL
@pytest.mark.parametrize("dtype", [bf16, f32])
def test_a_rows_bits_do_not_depend_on_its_batch(backend, dtype):
    n = 4096 if backend.is_gpu else 512
    others, weights = factors(2048, n, 4096, dtype, "NT")
    row, patterns = normal((4096,), dtype, 3), set()
    for m in (1, 2, 17, 256, 2048):
        a = others[:m].copy()
        a[0] = a[-1] = row
        out = backend.matmul(a, weights, out=poisoned((m, n), f32), batch_invariant=True)
        patterns |= {out[0].tobytes(), out[-1].tobytes()}
    assert len(patterns) == 1
    assert np.isfinite(out).all()


def test_more_splits_than_k_fills(backend):
    a, b = np.ones((5, 33), f32), np.ones((33, 6), f32)
    out = backend.matmul(a, b, out=poisoned((5, 6), f32), split_k=64, bias=np.full(6, -30, f32), activation="relu")
    assert (out == 3).all()


@pytest.mark.parametrize(
    ("activation", "expected"), [("gelu", -0.0040497), ("gelu_tanh", -0.0036374), ("silu", -0.1422776)]
)
def test_the_two_gelus_differ_and_neither_overflows(backend, activation, expected):
    def of(x):
        return backend.matmul(np.ones((1, 1), f32), np.full((1, 1), x, f32), activation=activation).item()

    assert of(-3) == pytest.approx(expected, abs=1e-7)
    assert abs(of(-100)) < 1e-30
    assert of(100) == 100
