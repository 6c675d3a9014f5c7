"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from tilewright.cli import app, terminal, vendor

from support import f32, factors

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMAND = re.compile(r"^    (?:.*\| )?tilewright (.*)", re.M)
EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_checks_its_own_result(code):
    assert "assert " in code
    try:
        exec(code, {})
    except OSError as error:
        if "HuggingFaceTB/" not in code or isinstance(error, FileNotFoundError):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_each_link_has_its_file_and_its_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


@pytest.fixture
def log_among_files(tmp_path, monkeypatch):
    """A folder with the files that the commands name, and the log's text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    a, b = factors(3, 4, 5, f32)
    for name, array in (arrays := {"a": a, "b": b, "result": a @ b}).items():
        np.save(name, array)
    np.savez("dump", **arrays)
    save_file({"x": a, "y": a @ b}, "io.safetensors")
    save_file({"up.weight": b.T.copy()}, "model.safetensors")
    Path("app.log").write_text(log := "./rocblas-bench -f gemm -r f32_r -m 7 -n 8 -k 9\n")
    return log


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if COMMAND.search(text)])
def test_a_pages_commands_run_up_to_their_first_measurement(page, log_among_files, monkeypatch):
    def ctrl_c(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(terminal.Progress, "add_task", ctrl_c)
    monkeypatch.setattr(vendor, "_run", ctrl_c)
    for line in COMMAND.findall(PAGES[page]):
        result = CliRunner().invoke(app, shlex.split(line, comments=True), log_among_files, catch_exceptions=False)
        assert result.exit_code == (130 if "Interrupted:" in result.stderr else 0), f"{line}: {result.output}"
