"""`tilewright bench --op interaction`."""

from dataclasses import replace

import pytest

import tilewright as tw
from tilewright.bench import interaction, suites

from commands import run, run_json

SMALL = "bench --op interaction -m 27 -k 128 --batch 5 --rounds 1"


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_directions_get_rocwmmas_figures(target, tmp_path):
    rows = run_json(f"{SMALL} --target {target} --save {tmp_path / 'run.json'}")["results"]
    assert [(row["op"], row["verdict"]) for row in rows] == [("forward", "passed"), ("backward", "passed")]
    for row in rows:
        assert row["gflop"] == pytest.approx(2 * 27 * 27 * 128 * 5 / 1e9)
        assert row["tflops"] == pytest.approx(row["gflop"] / row["seconds"] / 1e3)
        assert 0 < row["max_relative_error"] < 2e-5
        assert min(row["roofline_share"], row["speed_up"]) > 0
    text = run(f"report {tmp_path / 'run.json'}").stdout
    assert all(word in text for word in ("backward", "tile_", "GFLOP", "roofline", "passed"))


def test_a_wrong_result_fails_and_gets_no_speed(monkeypatch):
    monkeypatch.setattr(interaction, "dot_interaction", lambda x, out, **_: tw.dot_interaction(x[::-1], out=out))
    monkeypatch.setattr(interaction, "dot_interaction_backward", lambda *_, **__: None)
    rows = run_json(f"{SMALL} --target cpu --all-instances", status=1)["results"]
    assert [(row["instance"], row["verdict"], row["seconds"]) for row in rows] == 2 * [
        ("tile_16", "failed", None),
        ("tile_32", "failed", None),
    ]


def test_what_does_not_fit_is_skipped_with_the_reason():
    assert "skipped: too large" in run(f"bench --op interaction -m 1024 -k 1024 --batch {1 << 30} --target cpu").stdout


def test_a_suite_times_its_interaction_rows(monkeypatch):
    first = replace(next(case for case in suites.SUITES["full"]("cpu") if case.is_interaction), batch=5)
    monkeypatch.setitem(suites.SUITES, "full", lambda kind: [first])
    assert run_json("bench --group interaction --target cpu --rounds 1")["groups"]["interaction"]["rows"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--op conv", "unknown --op"),
        ("--op interaction -m 27", "needs both -m"),
        ("--op interaction -m 27 -k 8 --dtype i8", "unsupported type"),
        ("--op interaction -m 27 -k 8 --split-k 2", "none of a product's options"),
        ("--op interaction --seed 3", "a seed is for the random suite"),
        ("--op interaction -m 9000 -k 8", "at most 4096"),
        ("--op interaction --instance tile_8", "tile_16 or tile_32"),
    ],
)
def test_a_wrong_call_gets_one_line(flags, message):
    assert message in run(f"bench {flags} --target cpu", status=2).stderr
