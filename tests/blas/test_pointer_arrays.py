"""Batches whose matrices lie anywhere."""

from math import nan

import numpy as np
import pytest

from tilewright import blas

from blas.calls import MODES, Call, c64, get, handle_for, put, sampled
from support import CUPY_GPU, TORCH_GPU, assert_product, bf16, f16, f32, f64, normal, on


def run_on(family, call):
    """With the family's best instance, and on a real GPU with the next two as well."""
    indices = [index for index, name in call.solutions().items() if name.startswith(family)]
    assert indices
    for index in indices[: 3 if call.backend.is_gpu else 1]:
        call.reset().run(algo=1, solution_index=index).check()


@on("cpu", TORCH_GPU, CUPY_GPU)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", ["gemm_batched", "gemm_batched_ex"])
@pytest.mark.parametrize(("tables", "offsets"), [("sequence", (5, 0, 16, 1)), ("addresses", (-7, 2**40, -(2**33), 3))])
def test_one_launch_finds_each_matrix_at_its_offset(backend, function, tables, offsets, mode, launched):
    letter = "s" * (function == "gemm_batched")
    Call(backend, function, mode=mode, tables=tables, offsets=offsets, letter=letter).run().check()
    assert list(map(len, launched)) == [1]


@on("cpu", TORCH_GPU)
def test_matrices_may_be_separate_arrays_and_factors_may_repeat(backend):
    a, b = normal((3, 21, 19), f32), normal((13, 21), f32)
    results = [put(backend, np.full(13 * 19, nan, f32)) for _ in a]
    lefts, rights = tuple(put(backend, each.ravel()) for each in a), [put(backend, b.ravel())] * 3
    blas.gemm_batched(handle_for(backend), "N", "N", 19, 13, 21, 1.5, lefts, 19, rights, 21, 0, results, 19, 3)
    assert_product(np.array([get(backend, each) for each in results]).reshape(3, 13, 19), b, a, alpha=1.5)


@on("cpu", "sim:sm_80", TORCH_GPU)
def test_results_in_a_sequence_are_right_or_refused_exactly_when_they_share_an_element(backend):
    rng, handle, refusals, t = np.random.default_rng(0), handle_for(backend), 0, "f32_r"
    for turn in range(120):
        before = rng.integers(-3, 4, 200).astype(f32)
        starts, leading = (
            rng.integers(0, 45, (4, 2)) * 4 + np.array([[0], [0], [0], [1]]),
            (3, 7, 2 + 3 * (turn % 2), 5),
        )
        starts[2] = starts[3] if turn % 4 == 1 else starts[2]  # in place
        # The places of the elements of A, B, C and D, as [matrix, row, column]
        a, b, c, d = (
            x[:, None, None] + np.arange(2)[:, None] + ld * np.arange(2) for x, ld in zip(starts, leading, strict=True)
        )
        read = [a, b, *(theirs for theirs, own in zip(c, d, strict=True) if not np.array_equal(theirs, own))]
        memory, expected = put(backend, before.copy()), before.copy()
        arrays = [([memory[start : start + 20] for start in x], t, ld) for x, ld in zip(starts, leading, strict=True)]
        call = (handle, "N", "N", 2, 2, 2, 1, *arrays[0], *arrays[1], 1, *arrays[2], *arrays[3], 2, t)
        if len(np.unique(d)) < d.size or any(np.isin(each, d).any() for each in read):
            with pytest.raises(blas.BlasError, match="overlap") as raised:
                blas.gemm_batched_ex(*call)
            refusals += raised.value.status == blas.Status.invalid_pointer
        else:
            blas.gemm_batched_ex(*call)
            expected[d] = before[a] @ before[b] + before[c]
        np.testing.assert_array_equal(get(backend, memory), expected)
    assert 20 < refusals < 100


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("tables", ["sequence", "addresses"])
def test_pointers_past_the_batch_are_left_alone(backend, tables):
    call = Call(backend, "gemm_batched", tables=tables, letter="s").run(batch_count=2)
    for operand in (call.a, call.b, call.c):
        operand.starts.pop()
    call.check()


@on("sim:sm_80", "sim:gfx942", TORCH_GPU)
@pytest.mark.parametrize("tables", ["sequence", "addresses"])
def test_the_tiled_family(backend, tables):
    options = {"mode": "device", "types": (f16, f32, f32), "tables": tables, "offsets": (3, 1, 0, 2)}
    run_on("tiled", Call(backend, "gemm_batched_ex", (35, 19, 41), 2, **options))


@on("sim:sm_80", TORCH_GPU)
@pytest.mark.parametrize("skew", [0, 1])
def test_the_tiled_family_tests_each_address_for_alignment(backend, skew):
    options = {"types": (f16, f32, f32), "tables": "addresses", "padding": 0, "skew": skew}
    run_on("tiled", Call(backend, "gemm_batched_ex", (40, 24, 72), 3, **options))


@on("cpu", "sim:sm_80", "sim:gfx942", TORCH_GPU)
@pytest.mark.parametrize(("skew", "alpha", "beta"), [(0, 2, 3), (1, 2, 3), (0, nan, 3), (0, 2, nan)])
def test_the_tiny_family_takes_dense_matrices_aligned_or_not(backend, skew, alpha, beta):
    options = {"mode": "device", "tables": "addresses", "offsets": (-3, 1, 0, 2), "alpha": alpha, "beta": beta}
    run_on("tiny", Call(backend, "gemm_batched_ex", (8, 4, 6), 37, padding=0, skew=skew, **options))


TINY = {
    "odd": ((3, 5, 7), "TN", (f16, f16, f32), 0),
    "padded": ((4, 4, 4), "NT", (f32, f32, f32), 1),
    "pairs": ((6, 3, 5), "NN", (bf16, f32, f32), 0),
    "double": ((13, 5, 13), "TT", (f64, f64, f64), 0),
    "complex": ((2, 3, 4), "CN", (c64, c64, c64), 0),
    "vectors": ((1, 1, 16), "TN", (f32, f32, f32), 0),
    "square": ((32, 32, 32), "NN", (f16, f16, f32), 0),
}


@sampled("kind", TINY, simulated=["odd", "padded"])
def test_the_tiny_family_takes_any_layout(backend, kind):
    sizes, trans, types, padding = TINY[kind]
    options = {"trans": trans, "types": types, "padding": padding, "in_place": True}
    for skew in (0, 1):
        run_on("tiny", Call(backend, "gemm_batched_ex", sizes, 1501 if backend.is_gpu else 150, skew=skew, **options))


@on("sim:gfx942", TORCH_GPU)
def test_the_tiny_family_shares_a_factor_of_a_strided_batch(backend):
    call = Call(backend, "gemm_strided_batched_ex", (3, 4, 5), 150)
    call.a.starts, call.arguments["stride_a"] = [0] * 150, 0
    run_on("tiny", call)
