"""Programs in C and Fortran, built as the manual says."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tilewright.cli import app
from tilewright.export.library import _c_string

from export.libraries import PROGRAMS, built, needs, run

EXAMPLES = Path(__file__).parents[2] / "examples" / "c"


def test_the_c_example_builds_through_pkg_config(prefix, tmp_path):
    needs("pkg-config")
    flags = run("pkg-config", "--cflags", "--libs", "tilewright", PKG_CONFIG_PATH=prefix / "lib" / "pkgconfig")
    run("cc", "-std=c99", "-Wall", "-pedantic", "-Werror", EXAMPLES / "gemm.c", *shlex.split(flags), folder=tmp_path)
    assert run(tmp_path / "a.out").splitlines() == ["35 44 44 56", "7 10 15 22"]


def test_the_fortran_example_builds_through_cmake(prefix, tmp_path):
    needs("cmake", "gfortran", "make")
    run("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", FFLAGS="-std=f2008")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "gram").split() == ["35", "44", "0", "56", "35", "44", "44", "56"]


@pytest.mark.parametrize(("threads", "bind"), [(1, "false"), (2, "false"), (2, "true")])
def test_threads_openmp_forks_and_exits(prefix, tmp_path, threads, bind):
    """It starts no thread inside a parallel region, and then as many as OMP_NUM_THREADS allows."""
    program = built(PROGRAMS / "processes.c", prefix, tmp_path, "-fopenmp")
    workers = min(threads, len(os.sched_getaffinity(0))) - 1
    assert run(program, OMP_NUM_THREADS=threads, OMP_PROC_BIND=bind).split() == ["2", str(2 + workers), "exit"]


LOGGED = """
import sys, numpy as np
from pathlib import Path
from tilewright import blas
from export.libraries import Library
blas.dispatch._launch = lambda *given: None  # which would compile
library = Library(Path(sys.argv[1]))
x, z, w = np.ones(64, "f4"), np.ones(64, "c8"), np.zeros(64, "c8")
s, t = np.float32([0.25]), np.complex64([2 - 1j])
for function, *arguments in [
    ("cgemm", "C", "N", 2, 3, 4, t, z, 4, z, 5, t, w, 2),
    ("sgemm_strided_batched", "N", "T", 2, 3, 4, s, x, 2, 8, x, 3, 0, s, x.copy(), 2, 6, 2),
    ("gemm_ex", "N", "N", 2, 3, 4, s, x, 151, 2, x, 151, 4, s, x, 151, 2, x.copy(), 151, 3, 151, 0, 0, 0),
    ("cherk", "U", "C", 3, 4, s, z, 4, s, w, 3),
    ("sgemmt", "L", "N", "T", 3, 4, s, x, 3, x, 3, s, x.copy(), 3),
]:
    library.call(function, library.handle(), *arguments)
    getattr(blas, function)(blas.Handle(), *arguments)
"""


def test_its_log_is_pythons(prefix, tmp_path):
    run(sys.executable, "-c", LOGGED, prefix, TILEWRIGHT_LOG=tmp_path / "log", PYTHONPATH=os.pathsep.join(sys.path))
    lines = (tmp_path / "log").read_text().splitlines()
    assert (len(lines), lines[::2]) == (10, lines[1::2])


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [("new --target tpu", {}, "unknown target 'tpu'"), ("new", {"CC": "no-cc"}, "needs a C compiler"),
     ("file/new", {}, "is not a folder")],
)  # fmt: skip
def test_export_says_what_is_wrong_and_writes_nothing(arguments, environment, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    result = CliRunner().invoke(app, ["export", *arguments.split()], env=environment)
    assert (result.exit_code, cause in result.stderr, os.listdir()) == (2, True, ["file"])


def test_a_path_stays_text_in_the_source(tmp_path):
    needs("cc")
    text = 'a "b"\\0 ??/ é\n1'
    (tmp_path / "a.c").write_text(f"int puts(const char *); int main(void) {{ puts({_c_string(text)}); }}")
    run("cc", "-std=c99", "a.c", folder=tmp_path)
    assert run(tmp_path / "a.out") == text + "\n"
