"""`tilewright info --self-test`: every kernel family, run on one device and compared with NumPy."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from rich.text import Text

from tilewright.cli.self_test.checks import Check, NotHereError, checks_for
from tilewright.cli.self_test.site import Site
from tilewright.cli.terminal import console, work_through
from tilewright.targets.device import GpuDevice
from tilewright.targets.target import Target


@dataclass(frozen=True)
class CheckResult:
    family: str
    name: str
    status: str  # "ok", "failed" or "skipped"
    note: str = ""


@dataclass(frozen=True)
class Report:
    target: str
    outcomes: Sequence[CheckResult]
    interrupted: bool

    @property
    def failures(self) -> int:
        return sum(each.status == "failed" for each in self.outcomes)

    def record(self) -> dict[str, Any]:
        return {"target": self.target, "failures": self.failures, "checks": [asdict(each) for each in self.outcomes]}

    def show(self) -> None:
        """A line for each family, and one for each check that did not pass."""
        screen = console()
        screen.print(f"\nSelf-test on {self.target}", style="bold")
        for family, group in groupby(self.outcomes, lambda each: each.family):
            outcomes = list(group)
            statuses = [each.status for each in outcomes]
            ran = len(statuses) - statuses.count("skipped")
            tally = f"{statuses.count('ok')} of {ran} right" if ran else "not run"
            screen.print(Text.assemble((f"{family:18}", "bold"), (tally, "red" if "failed" in statuses else "")))
            for each in outcomes:
                if each.status != "ok":
                    screen.print(f"  {each.status}: {each.name}: {each.note}", soft_wrap=True)
        screen.print(f"{self.failures} failed." if self.failures else "None failed.")


def self_test(target: Target) -> Report:
    site, checks = Site(target, is_quick=isinstance(target, GpuDevice)), checks_for(target)

    def attempt(check: Check) -> CheckResult:
        try:
            check.run(site)
        except NotHereError as reason:
            return CheckResult(check.family, check.name, "skipped", str(reason))
        except Exception as error:  # whatever goes wrong belongs in the report
            return CheckResult(check.family, check.name, "failed", f"{type(error).__name__}: {error}")
        return CheckResult(check.family, check.name, "ok")

    outcomes = work_through(checks, attempt)
    return Report(target.name, outcomes, len(outcomes) < len(checks))
