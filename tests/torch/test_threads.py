"""Calls on tensors run on torch's threads. The scenario needs a process that is no fork, and has not used threads."""

import os
import sys

import pytest

from support import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_tensors_share_torchs_threads_and_stay_safe_in_forks_under_ctrl_c_and_at_exit(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # it has more threads than a busy machine has cores
    folder = os.path.dirname(__file__)
    printed = run_python(f"import sys; sys.path.append({folder!r}); import beside_torch; beside_torch.scenario()")
    assert printed.split() == ["passed", "exited"]
