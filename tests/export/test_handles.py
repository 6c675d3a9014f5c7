"""The handle API on the CPU gives the results and the statuses of `tw.blas`."""

import ctypes
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright import blas

from blas.calls import FUNCTIONS, MIXES, Call, c64, c128, i32
from export.libraries import ENTRIES, CallFromC
from support import Backend, f32, f64, poisoned, small_integers

CPU = Backend("cpu")
# Sizes for each of the library's kernels
SIZES = [(19, 13, 21), (150, 141, 9), (3, 300, 530), (301, 5, 530), (70, 45, 600), (430, 300, 70)]


def scalars(compute):
    return {"alpha": 2, "beta": -3} if compute is i32 else {"alpha": 1.5 - 2j} if compute in (c64, c128) else {}


def test_it_has_every_function_that_names_its_types():
    typed = {name for name in blas.__all__ if name.endswith("_ex") or name[1:] in blas.__all__}
    assert typed | {f"{name}_64" for name in typed} <= set(ENTRIES)


@pytest.mark.parametrize("types", MIXES, ids=lambda types: "-".join(np.dtype(each).name for each in types))
def test_every_mix_of_types_under_every_operation_on_every_kernel(library, types):
    letters = "NTC" if types[0] in (c64, c128) else "NT"
    for trans, sizes in itertools.product(itertools.product(letters, repeat=2), SIZES):
        sizes = sizes if np.dtype(types[0]).itemsize < 8 else (*sizes[:2], min(sizes[2], 260))  # the reference is slow
        CallFromC(library, CPU, "gemm_ex", sizes, trans=trans, types=types, **scalars(types[2])).run().check()


@pytest.mark.parametrize("suffix", ["", "_64"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_form(library, function, suffix):
    letter = "" if function.endswith("_ex") else "s"
    for options in ({}, {"beta": np.nan}, {"alpha": np.nan}, {"mode": "device", "in_place": True}):
        CallFromC(library, CPU, function, letter=letter, suffix=suffix, **options).run().check()
    CallFromC(library, CPU, function, (60, 50, 40), 70, letter=letter, suffix=suffix).run().check()


CHANGES = {
    **dict.fromkeys(("a", "b", "c", "d", "alpha", "beta"), (None,)),
    **dict.fromkeys(("m", "n", "k", "batch_count"), (-1, 0)),
    **dict.fromkeys(("lda", "ldb", "ldc", "ldd", "stride_c", "stride_d"), (1,)),
    **dict.fromkeys(("trans_a", "trans_b"), (143,)),
    **dict.fromkeys(("a_type", "c_type", "compute_type"), ("u8_r",)),
}


@settings(max_examples=150)
@given(data=st.data())
def test_bad_arguments_get_the_statuses_that_python_gives(library, data):
    function, names = data.draw(st.sampled_from(FUNCTIONS)), data.draw(st.sets(st.sampled_from([*CHANGES]), max_size=3))
    options = {"alpha": data.draw(st.sampled_from([0, 2])), "beta": data.draw(st.sampled_from([0, 1, 2]))}
    options |= {"letter": "" if function.endswith("_ex") else "s", "in_place": data.draw(st.booleans())}
    changes = {name: data.draw(st.sampled_from(CHANGES[name])) for name in sorted(names)}

    def status(call):
        try:
            call.run(**changes)
        except blas.BlasError as error:
            call.assert_untouched(call.c, call.d)
            return error.status
        return blas.Status.success

    with mock.patch.object(blas.dispatch, "_launch"):  # which would compile
        in_python = status(Call(CPU, function, (3, 4, 5), tables="addresses", **options))
    assert status(CallFromC(library, CPU, function, (3, 4, 5), **options)) == in_python


def test_a_failure_names_its_cause(library):
    call = CallFromC(library, CPU, "gemm_batched", letter="s")
    assert (call.status(lda=2), call.message) == (
        "invalid_size",
        "invalid_size: lda is 2, but a is stored with 19 rows",
    )
    assert call.status(handle=None) == "invalid_handle"
    call["b"][1] = 0
    assert call.status() == "invalid_pointer"
    assert "matrix 1 of a batch" in call.message


def test_each_listed_solution_runs_and_no_other(library):
    call, indices, count = CallFromC(library, CPU, "gemm_ex"), np.zeros(8, np.int32), np.array([8], np.int32)
    asked = [call[name] for name in call.order if name != "solution_index"]
    library.call("gemm_ex_get_solutions", *asked, indices, count)
    call.assert_untouched(call.d)
    assert count == len(set(indices) - {0}) == 3
    for index in indices[:3].tolist():
        call.reset().run(algo=1, solution_index=index).check()
    assert call.reset().status(algo=1, solution_index=5) == "invalid_value"


def test_modes_are_kept_but_for_one_that_the_device_lacks(library):
    handle, mode = library.handle(), ctypes.c_int()
    for name, kept in (("pointer_mode", 1), ("atomics_mode", 1), ("math_mode", 0)):
        library.check(getattr(library.native, f"tilewright_set_{name}")(handle, 1))
        library.check(getattr(library.native, f"tilewright_get_{name}")(handle, ctypes.byref(mode)))
        assert mode.value == kept


def grouped(library, trans, cut, a, b, out, sizes):
    """Takes matrices as the operations leave them."""
    a, b = (np.ascontiguousarray(x.mT if letter == "N" else x) for x, letter in zip((a, b), trans, strict=True))
    m, n, k = out.shape[-1], out.shape[-2], a.shape[-2 if trans[0] == "N" else -1]
    operands = [(x, x.dtype, x.shape[-1], x.shape[-1] * x.shape[-2]) for x in (a, b, out)]
    alpha, beta, sizes = np.ones(1, out.dtype), np.zeros(1, out.dtype), np.int32(sizes)
    rest = len(sizes), cut, sizes, out.dtype, 0, 0, 0
    arguments = *trans, m, n, k, alpha, *operands[0], *operands[1], beta, *operands[2], *operands[2], *rest
    library.call("gemm_grouped_ex", library.handle(), *arguments)
    return out.mT


def check_groups(library, trans, dtype, sizes=(5, 0, 131, 1, 40)):
    ends, m, k = np.cumsum(sizes), 70, 90
    parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    a, b = small_integers((len(sizes), m, k), dtype), small_integers((k, ends[-1] + 3), dtype)
    b[:, -3:] = np.nan
    expected = np.hstack([*(each @ b[:, part] for each, part in zip(a, parts, strict=True)), np.zeros((m, 3))])
    np.testing.assert_array_equal(
        grouped(library, trans, 1, a, b, poisoned(expected.shape[::-1], dtype), sizes), expected
    )
    expected = np.stack([b[:m, part] @ b[:, part].T for part in parts])
    out = poisoned((len(sizes), k, m), dtype)
    np.testing.assert_array_equal(grouped(library, trans, 2, b[:m], b.T, out, sizes), expected)


@pytest.mark.parametrize("trans", ["NN", "NT", "TN", "TT"])
def test_groups_of_columns_and_of_k(library, trans):
    check_groups(library, trans, f64)


@pytest.mark.parametrize(("cut", "sizes"), [(1, (2, -1)), (1, (2, 3)), (3, (1, 1))])
def test_bad_groups_are_refused(library, cut, sizes):
    out = poisoned((4, 2), f32)
    with pytest.raises(blas.BlasError, match=r"sizes\[1\]|cut is neither"):
        grouped(library, "NN", cut, np.ones((2, 2, 3), f32), np.ones((3, 4), f32), out, sizes)
    assert np.isnan(out).all()
