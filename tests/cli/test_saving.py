"""Saved results: JSON that opens again, CSV and the HTML report."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest

from tilewright.planning.tuning import path_for
from tilewright.targets import running_target

from commands import run, run_json

SMALL = "-m 24 -n 40 -k 96 --target cpu --rounds 1"
LABELS = ['=HYPERLINK("x")', "<script>alert(1)</script> & größer"]
SHAPES = 'name,m,n,k,count\n"=HYPERLINK(""x"")",24,40,96,5\n<script>alert(1)</script> & größer,30,40,96,2\n'


@pytest.fixture
def saved(tmp_path):
    """A replay's files by their endings, and what it printed."""
    paths = {kind: tmp_path / f"run.{kind}" for kind in ("json", "csv", "html")}
    saves = " ".join(f"--save {path}" for path in paths.values())
    return paths, run(f"replay --target cpu --rounds 1 {saves}", stdin=SHAPES).stdout


def charts_in(path):
    return [ElementTree.fromstring(each) for each in re.findall("<svg.*?</svg>", path.read_text("utf-8"), re.S)]


def test_saved_json_opens_again_as_it_was(saved, tmp_path):
    paths, printed = saved
    assert run(f"report {paths['json']} --save {tmp_path}/again.html --save {tmp_path}/again.csv").stdout == printed
    assert all((tmp_path / f"again.{kind}").read_bytes() == paths[kind].read_bytes() for kind in ("html", "csv"))
    paths["json"].write_text(text := paths["json"].read_text(), "utf-16")
    assert run_json(f"report {paths['json']}") == json.loads(text)


def test_users_text_stays_text_in_the_csv_which_replays_as_the_same_problems(saved):
    paths, _ = saved
    rows = list(csv.DictReader(paths["csv"].read_text("utf-8-sig").splitlines()))
    results = json.loads(paths["json"].read_text())["results"]
    assert {row["origin"] for row in rows} == {f"'{LABELS[0]}", LABELS[1]}
    assert [float(row["saved_seconds"]) for row in rows] == [row["saved_seconds"] for row in results]
    for listed, result in zip(run_json(f"replay {paths['csv']} --list"), results, strict=True):
        assert {key for key in listed if listed[key] != result[key]} <= {"origin", "file", "line"}


def test_the_report_needs_nothing_else_and_escapes_users_text(saved):
    page = saved[0]["html"].read_text("utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt; &amp; größer" in page
    assert not re.search(r"<script|<link|\bsrc=|\bhref=|url\(|@import", page)


def test_the_charts_put_each_problem_where_its_figures_say(saved, tmp_path):
    document = json.loads(saved[0]["json"].read_text())
    for row, speed_up, tflops, traffic in zip(document["results"], (4, 0.5), (1, 0.1), (62.5, 100), strict=True):
        row |= {"speed_up": speed_up, "tflops": tflops, "gigabytes_per_second": traffic}
    (path := tmp_path / "edited.json").write_text(json.dumps(document))
    run(f"report {path} --save {tmp_path}/edited.html")
    bars, roofline = charts_in(tmp_path / "edited.html")
    (start, width), (other_start, other_width) = (
        (float(each.get("x")), float(each.get("width"))) for each in bars.iter("rect")
    )
    assert (width, start) == pytest.approx((2 * other_width, other_start + other_width), abs=0.3)
    across = {each.text: each.get("x") for each in roofline.iter("text") if each.get("text-anchor") == "middle"}
    up = {each.text: float(each.get("y")) - 4 for each in roofline.iter("text") if each.get("text-anchor") == "end"}
    dots = [(each.get("cx"), float(each.get("cy"))) for each in roofline.findall("g/g/circle[@opacity]")]
    assert dots == [(across["16"], pytest.approx(up["1"])), (across["1"], pytest.approx(up["0.1"]))]


def test_the_svg_has_a_dot_for_each_speed_up_and_owns_up_to_the_rest(saved, tmp_path):
    document = json.loads(saved[0]["json"].read_text())
    rows = [("a<b", 4), ("a<b", 1), ("c", 0.5), ("c", None)]
    document["results"] = [document["results"][0] | {"group": group, "speed_up": ratio} for group, ratio in rows]
    (path := tmp_path / "edited.json").write_text(json.dumps(document))
    run(f"report {path} --save {tmp_path}/chart.svg")
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    parity = float(chart.find("{*}path[@id='parity']").get("d")[1:].split()[0])
    dots = {each.get("class"): float(each.get("cx")) - parity for each in chart.findall("{*}g/{*}circle")}
    assert dots == pytest.approx({"faster": -2 * dots["slower"], "level": 0, "slower": dots["slower"]}, abs=0.3)
    text = " ".join(" ".join(chart.itertext()).split())
    assert all(each in text for each in (document["machine"]["device"], "a<b 2.00", "c 0.50", "1 problem not timed"))


@pytest.mark.parametrize("flags", ["", "--all-instances"])
def test_bench_saves_too(flags, two_instances, tmp_path):
    printed = run(f"bench {SMALL} {flags} --save {tmp_path}/b.json --save {tmp_path}/b.HTML --save {tmp_path}/b.csv")
    assert run(f"report {tmp_path}/b.json").stdout == printed.stdout
    assert len(charts_in(tmp_path / "b.HTML")) == 2
    assert [(row["m"], row["order"]) for row in run_json(f"replay {tmp_path}/b.csv --list")] == [(24, "row")]


def test_a_report_without_a_timed_row_says_why(last_k_dropped, tmp_path):
    run(f"bench {SMALL} --save {tmp_path}/b.html", 1)
    assert "1 result wrong or failed" in (tmp_path / "b.html").read_text("utf-8")
    assert not charts_in(tmp_path / "b.html")


@pytest.mark.parametrize(("name", "message"), [("b.xlsx", "end its name in .json"), ("no/b.csv", "is not a folder")])
def test_a_destination_is_checked_before_the_run(name, message, tmp_path):
    result = run(f"bench {SMALL} --save {tmp_path}/fine.json --save {tmp_path}/{name}", 2)
    assert message in result.stderr
    assert not result.stdout
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_not_a_saved_run_is_refused_by_its_fault(saved, tmp_path):
    good = saved[0]["json"].read_text()
    faults = {
        "it is not JSON": good[:-9],
        "it has no 'format'": "[]",
        "it has format '2', and this version reads format 1": good.replace('"format": 1', '"format": 2'),
        "not saved by bench or replay": good.replace('"replay"', '"info"'),
        "its results[0].status is missing": good.replace('"status"', '"state"'),
        "its results[0].tflops is 'fast'": re.sub('"tflops": [^,]*', '"tflops": "fast"', good),
        "its results[0].speed_up is '-1'": re.sub('"speed_up": [^,\n]*', '"speed_up": -1', good),
    }
    for message, text in faults.items():
        (path := tmp_path / "bad.json").write_text(text)
        assert message in run(f"report {path} --save {tmp_path}/bad.html", 1).stderr
    assert not (tmp_path / "bad.html").exists()


def test_a_file_name_reaches_no_file_and_no_terminal_with_its_control_bytes(tmp_path):
    (log := tmp_path / "a\x1b]0;title\x07.csv").write_text("m,n,k\n24,40,96\n1,x,3\n")
    saves = [tmp_path / f"run.{kind}" for kind in ("csv", "html", "svg")]
    shown = run(f"replay {log} --target cpu --rounds 1 --block 1 " + " ".join(f"--save {x}" for x in saves), 1).output
    refusals = [run(f"{command} {log}.absent", 2).output for command in ("replay", "report", "check")]
    assert "a ]0;title .csv" in saves[0].read_text("utf-8")
    assert not re.search("[\x1b\x07]", "".join([shown, *refusals, *(each.read_text("utf-8") for each in saves)]))


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_files_that_are_replaced_keep_their_mode(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    tuning, results = path_for(running_target("cpu")), tmp_path / "run.csv"
    for path in (tuning, results):
        path.write_text('{"format": 1, "entries": []}')
        path.chmod(mode)
    run(f"tune {SMALL}")
    run(f"bench {SMALL} --save {results}")
    assert all("96" in path.read_text() and path.stat().st_mode & 0o777 == mode for path in (tuning, results))
