"""The standard symbols, under Netlib's testers and on sizes that those do not reach."""

import ctypes
import itertools
import re
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from export.libraries import run
from support import c64, c128, f32, f64, small_integers

NETLIB = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "blas")
TYPES = {"s": f32, "d": f64, "c": c64, "z": c128}


@pytest.mark.skipif(not (NETLIB / "xblat3d").exists(), reason="there is no libblas-test")
@pytest.mark.parametrize("language", ["Fortran", "C"])
@pytest.mark.parametrize("letter", TYPES)
def test_netlibs_level_3_testers_pass_with_their_error_exits(prefix, letter, language, tmp_path):
    """The library is preloaded, and the routines that it lacks stay with the testers' own BLAS."""
    program, given = (
        (f"x{letter}cblat3", f"{letter}in3") if language == "C" else (f"xblat3{letter}", f"{letter}blat3.in")
    )
    ours = {"LD_PRELOAD": prefix / "lib" / "libtilewright.so", "TILEWRIGHT_LOG": tmp_path / "log"}
    text = run(NETLIB / program, given=(NETLIB / given).read_text(), folder=tmp_path, LD_LIBRARY_PATH=NETLIB, **ours)
    text = (text if language == "C" else (tmp_path / f"{letter}blat3.out").read_text()).lower()
    assert "***" not in text
    assert f"{letter}trsm  passed" in text
    for routine in ("gemm", "syrk", "herk")[: 2 + (letter in "cz")]:
        assert f"{letter}{routine}  passed the tests of error-exits" in text
        calls = re.findall(rf"{letter}{routine}  passed the .*computational tests \( *(\d+) calls", text)
        assert len(calls) == 1 + (language == "C")
        assert (tmp_path / "log").read_text().count(f"-f {routine} ") == sum(map(int, calls))


def applied(matrix, letter):
    return matrix if letter == "N" else matrix.T if letter == "T" else matrix.T.conj()


def stored(matrix, order):
    """Padded with NaN, and aligned only as its parts are. Gives the matrix and its leading dimension."""
    lines, length = matrix.shape if order == "C" else matrix.shape[::-1]
    memory = np.full(2 * lines * (length + 2) + 1, np.nan, matrix.real.dtype)[1:].view(matrix.dtype)
    view = memory[: lines * (length + 2)].reshape(lines, -1)[:, :length]
    (view := view if order == "C" else view.T)[...] = matrix
    return view, length + 2


def call(library, symbol, letters, sizes, scalars, matrices, order):
    is_fortran, integer = "cblas" not in symbol, ctypes.c_int64 if "64" in symbol else ctypes.c_int
    numbers = {"N": 111, "T": 112, "C": 113, "U": 121, "L": 122}

    def whole(number):
        return ctypes.byref(integer(number)) if is_fortran else integer(number)

    def scalar(array):
        is_pointer = is_fortran or array.dtype.kind == "c"
        return ctypes.c_void_p(array.ctypes.data) if is_pointer else np.ctypeslib.as_ctypes_type(array.dtype)(array[0])

    first = (
        [each.lower().encode() for each in letters]
        if is_fortran
        else [101 + (order == "F"), *map(numbers.get, letters)]
    )
    *factors, result = [(ctypes.c_void_p(each.ctypes.data), whole(leading)) for each, leading in matrices]
    function = getattr(library.native, symbol)
    function(*first, *map(whole, sizes), scalar(scalars[0]), *itertools.chain(*factors), scalar(scalars[1]), *result)


@pytest.mark.parametrize("letter", TYPES)
@pytest.mark.parametrize("routine", ["gemm", "gemmt", "gemmtr", "syrk", "herk"])
def test_every_symbol_on_larger_sizes(library, letter, routine):
    dtype, rng = TYPES[letter], np.random.default_rng(list(f"{letter}{routine}".encode()))
    routine = "syrk" if routine == "herk" and letter in "sd" else routine
    name, turned = letter + routine, "C" if routine == "herk" else "T"
    symbols = f"{name}_", f"{name}_64_", f"cblas_{name}", f"cblas_{name}_64", f"cblas_{name}64_"
    for turn, (m, n, k) in enumerate(
        [(7, 7, 3), (128, 127, 90), (300, 1100, 70), (9, 9, 9000), (520, 90, 600), (2, 90, 1)]
    ):
        symbol, uplo, beta = symbols[turn % 5], rng.choice([*"UL"]), rng.choice([0, 1, -2])
        order, n = rng.choice([*"CF"]) if "cblas" in symbol else "F", n if routine == "gemm" else m
        trans = rng.choice([*"NTC"], 2) if "gemm" in routine else rng.permutation(["N", turned])
        a = small_integers((m, k) if trans[0] == "N" else (k, m), dtype, 1)
        b = small_integers((k, n) if trans[1] == "N" else (n, k), dtype, 2) if "gemm" in routine else a
        wanted = (
            np.ones((m, n), bool) if routine == "gemm" else (np.triu if uplo == "U" else np.tril)(np.ones((n, n), bool))
        )
        c = np.where(wanted & (beta != 0), small_integers((m, n), dtype, 3), np.nan).astype(dtype)
        expected = 2 * applied(a.astype(c128), trans[0]) @ applied(b.astype(c128), trans[1]) + (beta * c if beta else 0)
        if routine == "herk":
            np.fill_diagonal(expected.imag, 0)

        matrices = [stored(each, order) for each in ((a, b, c) if "gemm" in routine else (a, c))]
        scalars = [np.array([each], c.real.dtype if routine == "herk" else dtype) for each in (2, beta)]
        letters = [uplo] * (routine != "gemm") + [*trans[: 1 + ("gemm" in routine)]]
        call(library, symbol, letters, (m, n, k)[routine != "gemm" :], scalars, matrices, order)
        np.testing.assert_array_equal(matrices[-1][0], np.where(wanted, expected, c), f"{symbol} {letters} {m} {n} {k}")
