"""`tilewright diagnose`."""

import json
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

from typer import Argument

from tilewright.bench.logs.flags import printable
from tilewright.cli import flags, records
from tilewright.cli.saving import check_destinations
from tilewright.cli.terminal import FAULT, console, fail, finish, reading_the_call, remark, work_through
from tilewright.targets.cache import write_atomically

COMMAND = (sys.executable, "-m", "tilewright")
_LAST_LINES = 30


def diagnose(
    file: Annotated[Path, Argument(metavar="FILE", help="The .json file to write.")],
    suite: flags.Suite = None,
    target: flags.Target = None,
) -> None:
    """Run the self-test and a benchmark, and save both as one report to send us."""
    with reading_the_call():
        if file.suffix.lower() != ".json":
            raise ValueError(f"the report is JSON: end the name of {file} in .json")
        check_destinations([file])
    on_target = ["--target", target] if target else []
    steps = {"self_test": ["info", "--self-test"], "bench": ["bench", "--suite", suite or "quick"]}
    done = work_through(list(steps), lambda name: _part([*steps[name], *on_target, "--json"]))
    parts = dict(zip(steps, done, strict=False))
    interrupted = len(parts) < len(steps)
    report = records.document("diagnose", versions=records.versions(), **parts, interrupted=interrupted)
    try:
        write_atomically(file.resolve(), f"{records.text(report)}\n".encode())
    except OSError as error:
        fail(f"cannot save to {file} ({error.strerror})", FAULT)
    for line in (*(line for each in parts.values() for line in _summary(each)), f"The report is in {file}."):
        console().print(printable(line), soft_wrap=True)
    finish(faulty=any(each["status"] for each in parts.values()), interrupted=interrupted)


def _part(words: list[str]) -> dict[str, Any]:
    """In a process of its own, which a kernel's fault may end. Its last lines then name the kernel."""
    last, document = deque[str](maxlen=_LAST_LINES), None
    with TemporaryFile() as output:
        with subprocess.Popen([*COMMAND, *words], stdout=output, stderr=subprocess.PIPE, errors="replace") as process:
            for line in process.stderr or ():
                last.append(line.rstrip())
                remark(last[-1])
        output.seek(0)
        printed = output.read().decode(errors="replace")
    with suppress(ValueError):  # a driver may print ahead of it
        document = json.loads(printed[printed.index('{\n  "format"') :])
    return {"words": words, "status": process.returncode, "last_lines": list(last), "document": document}


def _summary(part: dict[str, Any]) -> list[str]:
    if (document := part["document"]) is None:
        return [f"{part['words'][0]} ended with status {part['status']}.", *part["last_lines"][-2:]]
    if checked := document.get("self_test"):
        return [f"Self-test on {checked['target']}: {checked['failures']} of {len(checked['checks'])} checks failed."]
    statuses = [row["status"] for row in document["results"]]
    tally = ", ".join(f"{statuses.count(each)} {each}" for each in dict.fromkeys(statuses))
    means = (f"  {name}: {group['geometric_mean']:.2f}" for name, group in document["groups"].items())
    return [f"Benchmark on {document['machine']['target']}: {tally}. Speed-up over the fastest peer:", *means]
