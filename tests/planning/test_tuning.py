"""Tuning files."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as tw
from tilewright.planning import tuning
from tilewright.targets import running_target

from support import assert_product, f32, factors, plan_for

# Format 1, as released. Every later version must read it.
FORMAT_1 = """{"format": 1, "device": "any", "entries": [
  {"a": "f32", "b": "f32", "out": "f32", "m": 40, "n": 48, "k": 640, "batch": 1, "layout": "NT", "aligned": true,\
 "instance": "packed_8x1v", "split_k": 3, "microseconds": 21.5}
]}
"""
A, B = factors(40, 48, 640, f32, "NT")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    return tuning.path_for(running_target("cpu"))


def picked(a=A, b=B, **options):
    choice = tw.plan(a, b, **options).instance
    return choice.name, choice.split_k


def store(m, instance="packed_8x1v"):
    problem = plan_for("cpu", m, 48, 640, "f32", "NT").problem
    tuning.store(problem, running_target("cpu"), tuning.Winner(instance, 3), 21.5e-6)


@pytest.mark.parametrize(
    "content",
    [
        FORMAT_1.encode(),
        FORMAT_1.replace("\n", "\r\n").encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
        FORMAT_1.replace('"f32"', '"F32"').replace('"NT"', '" nt "').replace("packed_8x1v", "Packed_8x1V ").encode(),
        json.dumps(json.loads(FORMAT_1), indent=4, sort_keys=True).encode(),
    ],
    ids=["as written", "from Windows", "utf-16", "retyped", "reformatted"],
)
def test_later_calls_use_the_stored_winner(path, content):
    assert picked() != ("packed_8x1v", 3)
    path.write_bytes(content)
    assert picked() == ("packed_8x1v", 3)
    assert str(path) in tw.plan(A, B).explain()
    assert_product(tw.plan(A, B)(A, B), A, B)


def test_what_is_written_is_format_1(path):
    store(40)
    assert json.loads(path.read_text()) == json.loads(FORMAT_1) | {"device": running_target("cpu").title}


def test_an_entry_yields_to_the_caller_and_to_batch_invariance_and_serves_only_its_problem(path):
    before = [picked(split_k=2), picked(batch_invariant=True), picked(A[:39]), picked(instance="packed_6x2v")]
    path.write_text(FORMAT_1)
    assert [picked(split_k=2), picked(batch_invariant=True), picked(A[:39]), picked(instance="packed_6x2v")] == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("packed_8x1v", "packed_99x1v", "no such instance"),
        ("packed_8x1v", "tiny", "ignoring the entry for 'tiny' .* it takes M and N up to"),
        ('"split_k": 3', '"split_k": 0', "entry 1 .* a split_k of at least 1"),
        ('"format": 1', '"format": 2', "has format 2, and this version reads format 1"),
        pytest.param("640", "6" * 5000, "cannot be read as JSON", id="a number that Python refuses"),
        ("]}", "", "cannot be read as JSON"),
        (FORMAT_1, "[]", "is not a tuning file"),
    ],
)
def test_what_does_not_apply_is_ignored_with_a_warning(path, old, new, message):
    by_the_model = picked()
    path.write_text(FORMAT_1.replace(old, new))
    with pytest.warns(tuning.TuningWarning, match=message):
        assert picked() == by_the_model


def test_storing_replaces_one_entry_and_loses_no_other(path):
    path.write_text(FORMAT_1.replace("[\n", '[{"from": "a later version"},\n'))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(store, range(1, 21)))
    store(40, "packed_6x2v")
    entries = tuning.read_entries(path)
    assert {"from": "a later version"} in entries
    assert sorted(entry.get("m", 0) for entry in entries) == [*range(21), 40]
    with pytest.warns(tuning.TuningWarning, match="entry 1"):
        assert picked() == ("packed_6x2v", 3)


def test_a_file_that_cannot_be_read_is_not_overwritten(path):
    path.write_text(FORMAT_1[:-9])
    with pytest.raises(tuning.TuningFileError, match="cannot be read as JSON"):
        store(8)
    assert path.read_text() == FORMAT_1[:-9]


def test_a_link_to_a_shared_file_stays_a_link(path):
    (shared := path.with_name("shared.json")).write_text(FORMAT_1)
    path.symlink_to(shared)
    store(8)
    assert path.is_symlink()
    assert len(tuning.read_entries(shared)) == 2
