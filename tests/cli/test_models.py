"""`bench --suite models`, on models that are cut down to nothing."""

import pytest

from commands import run, run_json

pytestmark = pytest.mark.usefixtures("small_tiles")
SUITE = "bench --suite models --target cpu --rounds 1"


@pytest.fixture
def models(monkeypatch):
    pytest.importorskip("transformers")
    from tilewright.bench import models

    few = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 4}
    for name, (kind, sizes, others) in models.MODELS.items():
        width = 144 if name == "smollm2" else 384
        others = {key: few.get(key, value) for key, value in others.items()}
        monkeypatch.setitem(models.MODELS, name, (kind, (50, width - width % (2 * sizes[4]), 128, 1, sizes[4]), others))
    monkeypatch.setattr(models, "_NEW_TOKENS", 2)
    monkeypatch.setattr(models, "_BLOCK_SECONDS", 1e-6)
    monkeypatch.setattr(models, "ON_CPU", models.ON_CPU[:1])
    return models


def test_a_model_is_checked_and_then_timed(models, monkeypatch):
    (row,) = run_json(f"{SUITE} --group SmolLM2")["results"]
    assert (row["model"], row["job"], row["call"], row["note"]) == ("smollm2", "generate", "accelerate", "")
    assert row["speed_up"] == pytest.approx(row["torch_seconds"] / row["seconds"])

    def spoilt(model, fp8):
        model.model.layers[0].mlp.down_proj.weight.detach()[:, -1] = 0
        return model

    monkeypatch.setattr(models, "accelerate", spoilt)
    assert "FAILED its results are off by" in run(SUITE, status=1).stdout
    assert "has no group 'gpt'" in run(f"{SUITE} --group gpt", status=2).stderr
    assert "takes only --group" in run(f"{SUITE} -m 4", status=2).stderr


@pytest.mark.sampled(8)
@pytest.mark.parametrize("number", range(8))
def test_a_job_for_the_gpu_runs(models, monkeypatch, number):
    monkeypatch.setattr(models, "ON_CPU", [models.ON_GPU[number]._replace(shape=(2, 13))])
    assert run_json(SUITE)["results"][0]["speed_up"] > 0
