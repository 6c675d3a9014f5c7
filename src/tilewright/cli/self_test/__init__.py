"""`tilewright info --self-test`: every kernel family, run on one device and compared with NumPy."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from rich.text import Text

from tilewright.cli.self_test.checks import Check, checks_for
from tilewright.cli.self_test.comparing import NotHereError
from tilewright.cli.self_test.site import Site
from tilewright.cli.terminal import console, work_through
from tilewright.targets.target import Target


def self_test(target: Target) -> tuple[dict[str, Any], bool]:
    """Its record, and whether Ctrl-C cut it short."""
    site, checks = Site(target), list(checks_for(target))

    def attempt(check: Check) -> dict[str, str]:
        status, note = "ok", ""
        try:
            check.run(site)
        except NotHereError as reason:
            status, note = "skipped", str(reason)
        except Exception as error:  # whatever goes wrong belongs in the report
            status, note = "failed", f"{type(error).__name__}: {error}"
        return {"family": check.family, "name": check.name, "status": status, "note": note}

    outcomes = work_through(checks, attempt)
    failures = sum(each["status"] == "failed" for each in outcomes)
    return {"target": target.name, "failures": failures, "checks": outcomes}, len(outcomes) < len(checks)


def show(record: dict[str, Any]) -> None:
    """A line for each family, and one for each check that did not pass."""
    screen = console()
    screen.print(f"\nSelf-test on {record['target']}", style="bold")
    for family, group in groupby(record["checks"], itemgetter("family")):
        outcomes = list(group)
        statuses = [each["status"] for each in outcomes]
        ran = len(statuses) - statuses.count("skipped")
        tally = f"{statuses.count('ok')} of {ran} right" if ran else "not run"
        screen.print(Text.assemble((f"{family:18}", "bold"), (tally, "red" if "failed" in statuses else "")))
        for each in outcomes:
            if each["status"] != "ok":
                screen.print("  {status}: {name}: {note}".format(**each), soft_wrap=True)
    screen.print(f"{record['failures'] or 'None'} failed.")
