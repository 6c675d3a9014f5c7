"""The DLRM follows its twin, and an accelerated language model says what the plain one does."""

import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, arguments):
    with torch.random.fork_rng(devices=[]):
        return runpy.run_path(EXAMPLES / name)["main"](arguments.split())


@pytest.mark.usefixtures("small_tiles")
def test_the_dlrm_learns_as_its_twin_does():
    curves = run("dlrm.py", "--batch 128 --dim 32 --width 64 --rounds 5")
    assert curves["tilewright"] == pytest.approx(curves["torch"], abs=2e-3)
    assert sum(curves["tilewright"][-5:]) < 0.9 * sum(curves["tilewright"][:5])


def test_smollm2_with_its_real_weights_generates_the_same_tokens(capsys):
    pytest.importorskip("transformers")
    try:
        tokens = run("generate.py", "--tokens 3 --rounds 1")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    printed = capsys.readouterr().out
    assert tokens["tilewright"] == tokens["torch"]
    assert "211 of 211 projections" in printed
    assert "Matrix multiplication" in printed
