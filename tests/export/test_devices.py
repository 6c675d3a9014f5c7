"""Handles whose calls Python plans: in the simulator, on the stand-in for AMD's runtime, and on a card."""

import os
from unittest import mock

import numpy as np
import pytest

from tilewright import blas
from tilewright.export import server

from export.libraries import PROGRAMS, CallFromC, Library, built, exported, run
from export.test_handles import CPU, check_groups
from support import f32


@pytest.fixture(scope="session")
def simulated():
    return exported("sim:sm_80")


def test_a_c_program_starts_python_for_its_plans(simulated, tmp_path):
    assert run(built(PROGRAMS / "device.c", simulated, tmp_path), PYTHONHOME=os.devnull) == "right\n"


@pytest.mark.gpu
def test_a_c_program_on_a_card_and_in_a_graph(tmp_path):
    assert run(built(PROGRAMS / "device.c", exported("cuda"), tmp_path, "-DCUDA")) == "right\n"


def test_a_process_that_runs_python_lends_its_own(simulated):
    check_groups(Library(simulated), "TN", f32, sizes=(5, 0, 41))


def test_a_warm_call_needs_no_python(simulated, install):
    runtime, library = install(), Library(simulated)
    with (
        mock.patch.object(server, "_handle", return_value=blas.Handle("hip:0")),
        mock.patch.object(server, "_serve", side_effect=server._serve) as planning,
    ):
        for alpha, beta, plans in ((1.5, 2, 1), (-3, 0.5, 1), (1, np.nan, 2), (7, 7, 2)):
            CallFromC(library, CPU, "gemm", letter="s", alpha=alpha, beta=beta).run().check()
            assert planning.call_count == plans
        call = CallFromC(library, CPU, "gemm", letter="s")
        assert call.status(lda=1) == "invalid_size"
        runtime.refusals["hipModuleLaunchKernel"] = 98
        assert call.status() == "internal_error"
