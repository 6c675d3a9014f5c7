"""Handles, enumerations, and the mistakes that arrays allow us to catch where bare pointers would crash."""

import itertools
import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tilewright import blas
from tilewright.arrays.libraries import NumPy
from tilewright.blas import dispatch

from blas.calls import FUNCTIONS, MODES, Call, put
from support import TORCH_GPU, Backend, bf16, f32, f64, on

CPU = Backend("cpu")


def test_the_enumerations_have_rocblas_s_numbers():
    statuses = "success invalid_handle not_implemented invalid_pointer invalid_size memory_error internal_error"
    assert [blas.Status(name) for name in [*statuses.split(), "rocblas_status_invalid_value"]] == [*range(7), 11]
    assert [blas.Operation(name) for name in "NTC"] == [111, 112, 113]
    assert [blas.DataType(name) for name in ("h", "F32_R", f64, "f32_c", "complex128")] == [150, 151, 152, 154, 155]
    assert [blas.DataType(name) for name in ("i8_r", np.dtype("i4"), "bf16")] == [160, 162, 168]
    assert tw.blas is blas


def test_an_error_names_its_status_and_survives_pickling():
    with pytest.raises(blas.BlasError) as caught:
        Call(CPU, "gemm").run(lda=18)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.status is blas.Status.invalid_size
    assert str(error) == "invalid_size: lda is 18, but a is stored with 19 rows"


def test_a_handle_s_modes_read_back():
    handle = blas.Handle()
    assert (handle.pointer_mode, handle.math_mode, handle.atomics_mode, handle.stream) == (0, 0, 0, None)
    handle.pointer_mode, handle.atomics_mode = "device", 1
    assert (handle.pointer_mode, handle.atomics_mode) == (blas.PointerMode.device, blas.AtomicsMode.allowed)
    handle.pointer_mode = 7
    assert handle.pointer_mode == 7


@pytest.mark.parametrize(("target", "has_xf32"), [("cpu", 0), ("sim:gfx1100", 0), ("sim:gfx942", 1), ("sim:sm_80", 1)])
def test_a_math_mode_that_the_device_lacks_changes_nothing(target, has_xf32):
    handle = blas.Handle(target=target)
    for mode in ("xf32", 7, "no such mode"):
        handle.math_mode = mode
        assert handle.math_mode == has_xf32
    handle.math_mode = "default"
    assert handle.math_mode == 0


@on("sim:gfx942", TORCH_GPU)
def test_xf32_shortens_f32_factors(backend):
    call = Call(backend, "gemm", (256, 256, 256) if backend.is_gpu else (64, 64, 32), padding=0)
    call.handle.math_mode = "xf32"
    call.run().check(factor_error=2**-10)
    with pytest.raises(AssertionError, match="are wrong"):
        call.check()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: blas.Handle("tpu"),
        lambda: blas.Handle("cuda:x"),
        lambda: blas.Handle(target="sim:nothing"),
        lambda: blas.Handle("cuda:0", target="sim:sm_80"),
        lambda: setattr(blas.Handle(), "pointer_mode", "gpu"),
        lambda: setattr(blas.Handle(), "atomics_mode", None),
        lambda: setattr(blas.Handle(), "stream", 1234),
        lambda: setattr(blas.Handle(), "stream", "default"),
    ],
)
def test_a_bad_setting_is_an_invalid_value(mistake):
    with pytest.raises(blas.BlasError, match=r"^invalid_value"):
        mistake()


@on("cpu", TORCH_GPU)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_array_that_is_one_element_short_is_an_invalid_size(backend, function, mode):
    call = Call(backend, function, mode=mode, padding=0)
    for name in set("abcd") & set(call.order):
        given = call[name]
        short = [*given[:-1], given[-1][:-1]] if isinstance(given, list) else given[:-1]
        assert call.status(**{name: short}) == "invalid_size"
        assert f"of {name}, which has" in call.message


def read_only(array):
    view = array[:]
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    ("name", "mistake", "status", "words"),
    [
        ("handle", lambda _: "cpu", "invalid_handle", "must be a tw.blas.Handle"),
        ("trans_a", lambda _: None, "invalid_value", "trans_a is no operation"),
        ("trans_a", lambda _: ["N"], "invalid_value", "names or numbers"),
        ("m", float, "invalid_value", "whole numbers"),
        ("k", lambda _: None, "invalid_value", "whole numbers"),
        ("lda", lambda _: 2**63, "invalid_size", "64 bits"),
        ("lda", lambda _: 2**62, "invalid_size", "the sizes reach"),
        ("stride_b", lambda stride: -stride, "invalid_size", "from element -"),
        ("stride_c", lambda stride: stride // 2, "invalid_size", "the matrices of c overlap"),
        ("stride_c", lambda _: 0, "invalid_size", "the matrices of c overlap"),
        ("batch_count", lambda _: 2**63 - 1, "invalid_size", "the sizes reach"),
        ("c", np.ma.array, "invalid_pointer", "masked"),
        ("c", lambda c: c.view(">f4"), "invalid_pointer", "byte-swapped"),
        ("a", lambda a: a.astype(f64), "invalid_value", "a holds f64 where f32 is needed"),
        ("a", lambda a: a.astype(np.longdouble), "invalid_pointer", "unsupported type"),
        ("a", lambda a: a.astype(">f4"), "invalid_pointer", "byte-swapped"),
        ("a", lambda a: np.tile(a.view(np.uint8), 2)[1:-3].view(f32), "invalid_size", "not aligned"),
        ("a", lambda a: a.repeat(2)[::2], "invalid_pointer", "no gaps"),
        ("a", lambda a: a.reshape(3, -1), "invalid_pointer", "one axis"),
        ("a", lambda a: a.ctypes.data, "invalid_pointer", "not int"),
        ("b", list, "invalid_pointer", "not list"),
        ("c", read_only, "invalid_pointer", "read-only"),
        ("c", lambda c: c.view(bf16), "not_implemented", "an _ex function"),
        ("alpha", lambda _: 1j, "invalid_value", "cannot hold"),
        ("alpha", lambda _: 10**400, "invalid_value", "too large"),
        ("beta", lambda _: "1", "invalid_pointer", "not str"),
        ("beta", lambda _: np.empty(0, f32), "invalid_value", "no number"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(name, mistake, status, words):
    call = Call(CPU, "gemm_strided_batched")
    assert call.status(**{name: mistake(call[name])}) == status
    assert words in call.message


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        (lambda a: {"a": a.sequence()[:2]}, "invalid_size", "a has 2 pointers, but batch_count is 3"),
        (lambda a: {"a": a.addresses()[:2]}, "invalid_size", "a has 2 pointers, but batch_count is 3"),
        (lambda a: {"a": [*a.sequence()[:2], None]}, "invalid_pointer", "null pointer"),
        (lambda a: {"a": a.addresses() * [1, 0, 1]}, "invalid_pointer", "null pointer"),
        (lambda a: {"a": a.addresses() + np.array([0, 2, 0])}, "invalid_size", "not aligned"),
        (lambda a: {"a": [*a.sequence()[:2], np.ones(999)]}, "invalid_value", "differ in type"),
        (lambda a: {"a": a.addresses().tolist()}, "invalid_pointer", "not int"),
        (lambda a: {"a": a.memory}, "invalid_pointer", "a sequence of flat arrays"),
        (lambda a: {"offset_a": -1}, "invalid_size", "from element -1"),
        (lambda a: {"offset_a": 4}, "invalid_size", "the sizes reach"),
        (lambda a: {"a": a.addresses(), "offset_a": 2**61}, "invalid_size", "no memory holds"),
        (lambda a: {"c": [np.zeros(999, f32)] * 3}, "invalid_pointer", "matrices of c overlap"),
    ],
)
def test_a_bad_pointer_array(mistake, status, words):
    call = Call(CPU, "gemm_batched", letter="s")
    assert call.status(**mistake(call.a)) == status
    assert words in call.message


def test_strided_results_are_refused_exactly_where_they_share_an_element():
    handle, one, c = blas.Handle(), np.ones(4, f32), np.zeros(64, f32)
    for m, n, ldc, stride in itertools.product((1, 2), (1, 3), (2, 5, 6), range(14)):
        places = [matrix * stride + i + j * ldc for matrix in range(3) for i in range(m) for j in range(n)]
        factors, result = (1, one, "s", 2, 0, one, "s", 1, 0), (c, "s", ldc, stride)
        call = partial(blas.gemm_strided_batched_ex, handle, "N", "N", m, n, 1, *factors, 0, *result, *result, 3, "s")
        with pytest.raises(blas.BlasError, match="overlap") if len(set(places)) < len(places) else nullcontext():
            call(flags="check_solution_index")


@pytest.mark.parametrize("far", [2**31, 2**62, 2**63 - 1])
def test_a_step_that_is_never_taken_may_have_any_size(far):
    handle, a, c = blas.Handle(), np.arange(4, dtype=f32), np.zeros(4, f32)
    blas.sgemm_strided_batched(handle, "N", "N", 4, 1, 1, 1, a, far, far, a[2:], far, -far, 0, c, far, far, 1)
    assert c.tolist() == [0, 2, 4, 6]


def test_a_handle_s_own_stream_keeps_every_array_on_its_device(monkeypatch):
    """Host arrays play a GPU's."""
    call, kept = Call(CPU, "gemm_batched", mode="device"), []
    monkeypatch.setattr(dispatch, "CPU", None)
    monkeypatch.setattr(NumPy, "keep_for", lambda _, stream, device, arrays: kept.extend(arrays))
    call.run()
    assert not kept
    call.handle.stream = 0
    call.reset().run().check()
    assert set(map(id, kept)) == set(map(id, (call["alpha"], call["beta"], *call["a"], *call["b"], *call["c"])))


def test_addresses_need_a_function_that_names_the_type():
    call = Call(CPU, "gemm_batched", tables="addresses")
    assert call.status() == "invalid_value"
    assert "sgemm_batched" in call.message


def test_a_function_that_names_a_type_takes_no_other():
    assert Call(CPU, "gemm", letter="d").status() == "invalid_value"


def test_integer_sums_take_whole_scalars():
    call = Call(CPU, "gemm_ex", types=(np.int8, np.int32, np.int32), alpha=1, beta=1)
    assert call.status(alpha=0.5) == call.status(beta=2**31) == "invalid_value"


@on("cpu", TORCH_GPU)
def test_a_device_scalar_is_an_array_of_the_compute_type(backend):
    call = Call(backend, "gemm", mode="device")
    assert call.status(alpha=1.5) == "invalid_pointer"
    assert call.status(beta=put(backend, np.ones(1, f64))) == "invalid_value"
    assert call.status(beta=call["beta"][:0]) == "invalid_size"


def test_a_host_scalar_may_be_any_number_or_an_array_that_holds_one():
    call = Call(CPU, "gemm")
    for alpha in (f32(1.5), 1.5 + 0j, np.array(1.5), np.array([1.5], bf16)):
        call.reset().run(alpha=alpha, m=np.int64(19)).check()


def test_torch_tensors_are_pointers_and_know_that_they_were_written():
    torch = pytest.importorskip("torch")
    call = Call(CPU, "gemm_batched")
    tensors = {name: list(map(torch.from_numpy, call[name])) for name in "abc"}
    assert (
        call.status(**{**tensors, "a": [each.clone().requires_grad_() for each in tensors["a"]]}) == "invalid_pointer"
    )
    call.run(**tensors).check()
    assert all(each._version for each in tensors["c"])
    tensors["a"][1] = tensors["a"][1].clone()
    tensors["a"][1].untyped_storage().resize_(0)
    assert call.reset().status(**tensors) == "invalid_pointer"


def test_other_libraries_lend_their_arrays():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    call = Call(CPU, "gemm")
    call.run(**{name: Foreign(call[name]) for name in "abc"}).check()
