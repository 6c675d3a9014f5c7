"""gemmt, syrk and herk: one triangle is right, and the other keeps its bits."""

import numpy as np
import pytest

from tilewright import blas
from tilewright.blas import BlasError, Status
from tilewright.planning import ranking
from tilewright.runtime import plan

from blas.calls import get, handle_for, put
from support import SMALL_HOPPER, TORCH_GPU, c64, c128, f16, f32, f64, on, poisoned, small_integers, widened


def flat(matrices, pad=0):
    """By columns, with NaN after each."""
    padded = poisoned((*matrices.shape[:-2], matrices.shape[-1], matrices.shape[-2] + pad), matrices.dtype)
    padded[..., : matrices.shape[-2]] = matrices.mT
    return padded.ravel()


def applied(matrix, operation):
    return matrix if operation == "N" else matrix.mT if operation == "T" else matrix.mT.conj()


def check(backend, routine, dtype, uplo, trans, n, k, *, beta=-1, batch=1, mode="host", pad=0):
    """On small integers, so that the results are exact."""
    operations = trans if routine == "gemmt" else trans + ("N" if trans != "N" else "C" if routine == "herk" else "T")
    a = small_integers((batch, n, k) if trans[0] == "N" else (batch, k, n), dtype, 1)
    b = small_integers((batch, k, n) if operations[1] == "N" else (batch, n, k), dtype, 2) if routine == "gemmt" else a
    wanted = np.broadcast_to((np.triu if uplo == "U" else np.tril)(np.ones((n, n), bool)), (batch, n, n))
    c = np.where(wanted & (beta != 0), small_integers((batch, n, n), dtype, 3), np.nan).astype(dtype)
    product = applied(widened(a), operations[0]) @ applied(widened(b), operations[1])
    expected = 2 * product + (beta * widened(c) if beta else 0)
    if routine == "herk":
        for matrix in (c, expected):
            np.einsum("bii->bi", matrix.imag)[:] = np.nan if matrix is c else 0
    expected = np.where(wanted, expected, c).astype(dtype)

    scalar = np.finfo(dtype).dtype if routine == "herk" else dtype
    alpha, beta = (put(backend, np.array([x], scalar)) if mode == "device" else x for x in (2, beta))
    factors = [(put(backend, flat(x, pad)), x.shape[1] + pad, (x.shape[1] + pad) * x.shape[2]) for x in (a, b)]
    result = put(backend, flat(c, pad))
    operands = *factors[0], *(factors[1] if routine == "gemmt" else ()), beta, result, n + pad, (n + pad) * n, batch
    getattr(blas, f"{routine}_strided_batched")(handle_for(backend, mode), uplo, *trans, n, k, alpha, *operands)
    np.testing.assert_array_equal(get(backend, result), flat(expected, pad))


@pytest.fixture
def forced(monkeypatch, afresh):
    def force(name, split_k=None):
        options = {"instance": name, "split_k": split_k}
        monkeypatch.setattr(
            plan, "choose", lambda x, target, given: ranking.choose(x, target, type(given)(given.math, **options))
        )

    return force


@on("cpu")
@pytest.mark.parametrize("uplo", "UL")
@pytest.mark.parametrize(
    ("instance", "trans", "n", "k", "split_k"),
    [("packed_3x2v", "N", 1101, 70, None), ("packed_3x2v", "N", 50, 700, 3), ("unpacked", "N", 531, 9, None),
     ("dots_2x2", "T", 23, 300, 2), ("streamed_3x2v", "N", 37, 50, None)],
)  # fmt: skip
def test_each_family_of_the_cpu(backend, forced, uplo, instance, trans, n, k, split_k):
    forced(instance, split_k)
    check(backend, "syrk", f64, uplo, trans, n, k, batch=2, pad=3)


@on(SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(
    ("instance", "dtype", "uplo", "n", "split_k"),
    [("hopper_128x64", f16, "U", 328, None), ("hopper_64x128_pingpong_pairn", f16, "L", 600, None),
     ("hopper_128x96_swapped", f32, "U", 200, None), ("hopper_128x64", f64, "L", 150, None),
     ("hopper_sliced_16x64", f16, "U", 152, 2), ("tiled_32x32x64B_w2x2x1", f16, "L", 301, 2)],
)  # fmt: skip
def test_each_family_of_a_gpu(backend, forced, instance, dtype, uplo, n, split_k):
    forced(instance, split_k)
    check(backend, "gemmt", dtype, uplo, "TN", n, 72, batch=1 + (n < 160))


@on("cpu", SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(("trans", "uplo", "mode"), [("N", "U", "host"), ("C", "L", "device")])
def test_herk_neither_reads_nor_leaves_imaginary_parts_on_the_diagonal(backend, trans, uplo, mode):
    check(backend, "herk", c64, uplo, trans, 70, 20, mode=mode)


@on("cpu", "sim:gfx942", TORCH_GPU)
@pytest.mark.parametrize(("n", "k", "beta"), [(1, 3, 0), (45, 0, 3), (45, 17, 0)])
def test_the_edges_of_the_contract(backend, n, k, beta):
    check(backend, "syrk", f32, "L", "N", n, k, beta=beta, pad=1)


@on("cpu")
def test_complex_syrk_and_gemmt_conjugate_only_what_is_asked(backend):
    check(backend, "syrk", c128, "U", "T", 19, 5)
    check(backend, "gemmt", c128, "L", "CC", 19, 5)


def test_the_plain_and_batched_forms_take_rocblas_arguments():
    a, handle, results = np.arange(6.0), blas.Handle(), [poisoned(4, f64) for _ in range(4)]
    blas.dsyrk(handle, "upper", "N", 2, 3, 1, a, 2, 0, results[0], 2)
    blas.dsyrk_batched(handle, 121, "N", 2, 3, 1, [a], 2, 0, results[1:2], 2, 1)
    blas.dgemmt(handle, "U", "N", "T", 2, 3, 1, a, 2, a, 2, 0, results[2], 2)
    blas.gemmt_batched(handle, "rocblas_fill_upper", "N", "C", 2, 3, 1, [a], 2, [a], 2, 0, results[3:], 2, 1)
    np.testing.assert_array_equal(results, [[20, np.nan, 26, 35]] * 4)


@pytest.mark.parametrize(
    ("function", "changed", "status", "cause"),
    [
        (blas.zsyrk, {"uplo": 123}, Status.invalid_value, "uplo"),
        (blas.zsyrk, {"trans_a": "C"}, Status.invalid_value, "syrk takes 'T'"),
        (blas.zherk, {"trans_a": "T"}, Status.invalid_value, "herk takes 'C'"),
        (blas.zherk, {"alpha": 1j}, Status.invalid_value, "alpha"),
        (blas.zherk, {"n": -1}, Status.invalid_size, "n is -1"),
        (blas.zherk, {"trans_a": "C"}, Status.invalid_size, "lda is 2"),
        (blas.zsyrk, {"a": None}, Status.invalid_pointer, "a is needed"),
    ],
)
def test_bad_arguments_get_rocblas_statuses(function, changed, status, cause):
    c = poisoned(4, c128)
    given = {"uplo": "U", "trans_a": "N", "n": 2, "k": 3, "alpha": 1, "a": np.ones(6, c128), "lda": 2, "beta": 0}
    with pytest.raises(BlasError, match=cause) as caught:
        function(blas.Handle(), **given | changed, c=c, ldc=2)
    assert caught.value.status is status
    assert np.isnan(c).all()
