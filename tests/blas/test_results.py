"""What the functions compute. Every check also holds that padding and inputs keep their bits."""

import itertools
from math import nan

import numpy as np
import pytest

from tilewright import blas

from blas.calls import FUNCTIONS, MIXES, MODES, Call, c64, c128, get, handle_for, i32, put, sampled
from support import CUPY_GPU, TORCH_GPU, assert_product, f16, f32, f64, normal, on

SMALL_TILES = pytest.mark.usefixtures("small_tiles")
EVERYWHERE = on("cpu", TORCH_GPU, CUPY_GPU)


def scalars(compute):
    return {"alpha": 1.5 - 0.5j, "beta": 0.25 + 2j} if compute in (c64, c128) else {"alpha": 3, "beta": -2}


@EVERYWHERE
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_computes_and_repeats_its_bits(backend, function, mode):
    call = Call(backend, function, mode=mode).run().check()
    first = call.d.now.tobytes()
    call.handle.atomics_mode = "allowed"
    assert call.reset().run().d.now.tobytes() == first


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("function", ["gemm", "gemm_batched"])
def test_a_deep_product_repeats_its_bits(backend, function):
    call = Call(backend, function, (19, 13, 8001), 2).run().check()
    assert len({call.reset().run().d.now.tobytes() for _ in range(20)}) == 1


@EVERYWHERE
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("alpha", "beta"), [(nan, -0.75), (1.5, nan), (nan, nan)])
@pytest.mark.parametrize("function", ["gemm", "gemm_batched_ex"])
@SMALL_TILES
def test_a_zero_scalar_keeps_nan_out(backend, function, alpha, beta, mode):
    Call(backend, function, mode=mode, alpha=alpha, beta=beta).run().check()


@sampled("dtype", [f16, f64, c64, c128], cpu=[f16, c64], simulated=[f32])
@SMALL_TILES
def test_zeros_on_the_device_keep_nan_out_in_every_type(backend, dtype):
    for alpha, beta in ((nan, 2), (2, nan), (nan, nan)):
        Call(backend, "gemm", mode="device", types=[dtype] * 3, alpha=alpha, beta=beta).run().check()


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("mode", MODES)
@SMALL_TILES
def test_nan_gets_through_any_other_scalar(backend, mode):
    for alpha, beta in ((nan, 2), (2, nan)):
        call = Call(backend, "gemm", mode=mode, alpha=alpha, beta=beta)
        call.run(alpha=call.scalar(2), beta=call.scalar(2))
        assert np.isnan(call.d.within(call.d.now)).all()


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("types", MIXES, ids=lambda types: "-".join(each.__name__ for each in types))
@SMALL_TILES
def test_each_mix_of_types(backend, types, mode):
    Call(backend, "gemm_strided_batched_ex", mode=mode, types=types, **scalars(types[2])).run().check()


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize(("letter", "dtype"), list(zip("hsdcz", (f16, f32, f64, c64, c128), strict=True)))
@SMALL_TILES
def test_a_function_names_its_type_or_takes_it_from_the_arrays(backend, letter, dtype):
    for function, prefix in itertools.product(("gemm", "gemm_strided_batched"), (letter, "")):
        Call(backend, function, letter=prefix, types=[dtype] * 3, **scalars(dtype)).run().check()


@sampled("trans", list(map("".join, itertools.product("NTC", repeat=2))), cpu=["CT"], simulated=["NC"])
@SMALL_TILES
def test_each_pair_of_operations(backend, trans):
    Call(backend, "gemm", trans=trans, types=[c64] * 3, **scalars(c64)).run().check()


@on("cpu", TORCH_GPU)
@SMALL_TILES
def test_operations_may_be_numbers_or_names_and_conjugating_a_real_type_does_nothing(backend):
    call = Call(backend, "gemm", trans="TT")
    for spelling in ("t", 112, "C", 113, blas.Operation.transpose, "rocblas_operation_conjugate_transpose"):
        call.reset().run(trans_a=spelling, trans_b=spelling).check()


@sampled("sizes", [(1, 1, 1), (1, 9, 5), (9, 1, 5), (9, 5, 1)], simulated=[(1, 9, 5)])
@pytest.mark.parametrize("function", ["gemm_strided_batched", "gemm_batched"])
def test_sides_of_one(backend, function, sizes):
    Call(backend, function, sizes, trans="NT").run().check()


@on(TORCH_GPU)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("trans", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("function", ["gemm", "gemm_strided_batched_ex", "gemm_batched"])
def test_large_aligned_products(backend, function, trans, mode):
    call = Call(backend, function, (520, 392, 264), 2, mode=mode, trans=trans, types=[f16] * 3, padding=0, skew=0)
    call.run().check()


@EVERYWHERE
@pytest.mark.parametrize("function", ["gemm_ex", "gemm_batched_ex", "gemm_strided_batched_ex"])
def test_d_may_be_c(backend, function):
    Call(backend, function, in_place=True).run().check()


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("name", "ab")
def test_a_stride_of_zero_shares_a_factor(backend, name):
    call = Call(backend, "gemm_strided_batched")
    getattr(call, name).starts = [0, 0, 0]
    call.run(**{f"stride_{name}": 0}).check()


@on("cpu", TORCH_GPU)
@SMALL_TILES
def test_c_may_overlap_a_factor(backend):
    square = normal((20, 20), f32)
    memory = put(backend, square.ravel())
    blas.gemm(handle_for(backend), "N", "N", 20, 20, 20, 1, memory, 20, memory, 20, 0, memory, 20)
    assert_product(get(backend, memory).reshape(20, 20), square, square)


@on("cpu", TORCH_GPU)
def test_ex_functions_take_raw_bytes(backend):
    call = Call(backend, "gemm_ex")
    uint8 = put(backend, np.zeros(1, np.uint8)).dtype
    call.run(**{name: call[name].view(uint8) for name in "abcd"}).check()


@on("cpu", TORCH_GPU)
@SMALL_TILES
def test_a_scalar_is_rounded_to_the_compute_type(backend):
    call = Call(backend, "gemm_strided_batched", types=[f16] * 3, alpha=float(f16(0.1)), beta=-2)
    assert call.run(alpha=0.1).check().d.now.tobytes() == call.reset().run().d.now.tobytes()


@on("cpu", TORCH_GPU)
def test_integer_sums_wrap_around(backend):
    a, d = put(backend, np.full(21, 127, np.int8)), put(backend, np.zeros(1, i32))
    arguments = (a, "i8_r", 1, a, "i8_r", 21, 0, None, "i32_r", 1, d, "i32_r", 1, "i32_r")
    blas.gemm_ex(handle_for(backend), "N", "N", 1, 1, 21, 2**30 + 1, *arguments)
    assert get(backend, d)[0] % np.int64(2**32) == 21 * 127**2 * (2**30 + 1) % 2**32


def test_leading_dimensions_and_strides_have_64_bits(tmp_path):
    far = 2**31 + 5
    sparse = np.memmap(tmp_path / "sparse", f32, "w+", shape=2 * far + 4)
    a, b = normal((2, 3, 2), f32), normal((2, 2, 3), f32)
    for column in range(3):
        sparse[column * far :][:4] = a[:, column].ravel()
    c = np.full(8, nan, f32)
    blas.sgemm_strided_batched(blas.Handle(), "N", "N", 2, 2, 3, 1.5, sparse, far, 2, b.ravel(), 3, 6, 0, c, 2, 4, 2)
    assert_product(c.reshape(2, 2, 2), b, a, alpha=1.5)


@on("cpu", TORCH_GPU)
def test_a_solution_index_picks_its_instance(backend, launched):
    call = Call(backend, "gemm_ex")
    solutions = list(call.solutions())
    call.assert_untouched(call.d)
    for index in solutions[: 6 if backend.is_gpu else 2]:
        call.reset().run(algo="solution_index", solution_index=index).check()
    assert len(set(launched)) == len(launched) > 1
    call.reset().run(algo="solution_index", solution_index=0).check()
    assert launched[-1] == launched[0]


@on("cpu")
def test_a_solution_index_depends_on_nothing_but_the_instance_s_name(backend):
    assert Call(backend, "gemm_strided_batched_ex", (4, 4, 4), 16).solutions()[677137380] == "tiny"
