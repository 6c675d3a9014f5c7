"""The tools that refit the GPU's model, on a survey whose times are the model's own estimates."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from tilewright.kernels.gpu import cost
from tilewright.targets import assembling_target


@pytest.fixture(scope="module")
def tools():
    pytest.importorskip("scipy")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "tools")
        return tuple(map(importlib.import_module, ("fit", "survey", "shapes")))


@pytest.fixture(scope="module")
def contests(tools, tmp_path_factory):
    (fit, survey, shapes), target = tools, assembling_target("sm_90")
    lines = [{"format": survey.FORMAT, "bandwidth": target.chip.bandwidth}]
    for case in shapes.draw(on_gpu=True, seed=0, count=len(shapes.GPU_KINDS)):
        times = {}
        for trial in survey.trials(case, target):
            times.setdefault(trial.instance, {})[trial.split] = trial.estimate * 1e6
        problem = [getattr(case, name) for name in survey.PROBLEM_FIELDS]
        lines.append({"problem": problem, "suite": False, "sustained": times})
    path = tmp_path_factory.mktemp("survey") / "survey.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return fit.Contests(fit.read(path))


def test_the_fit_sees_the_estimates_and_the_picks_that_the_planner_does(tools, contests):
    shipped = tools[0].SHIPPED
    np.testing.assert_allclose(contests.estimates(shipped), contests.seconds, rtol=0.01)
    np.testing.assert_allclose(contests.pick_losses(shipped), contests.losses[contests.starts], atol=1e-3)


def test_a_fit_mends_rates_that_are_off_and_revives_none(tools, contests):
    shipped = tools[0].SHIPPED
    spoilt = shipped * np.random.default_rng(0).lognormal(0, 0.3, shipped.shape)
    mended = contests.fit(spoilt)
    before, after = (np.log(contests.estimates(table) / contests.seconds).std() for table in (spoilt, mended))
    assert after < before / 2
    assert ((mended == 0) == (shipped == 0)).all()


def test_the_rates_are_written_as_the_package_reads_them(tools):
    assert tools[0].as_csv(tools[0].SHIPPED) == cost.RATES_FILE.read_text()
