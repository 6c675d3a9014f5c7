"""What a measurement gives."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tilewright.bench.case import Case
from tilewright.bench.timing import Race
from tilewright.planning.ranking import Candidate


class UnmeasuredError(Exception):
    """Why a problem gets no speed."""

    def __init__(self, status: Literal["skipped", "wrong"], note: str) -> None:
        super().__init__(note)
        self.status = status


@dataclass(frozen=True)
class Result:
    """One kernel on one problem. It has a time only if it is "ok", and otherwise a note that says why not.

    Beside a time, the note names the peers that refused the problem.
    """

    case: Case
    kernel: Candidate | None = None
    status: Literal["ok", "skipped", "wrong", "failed"] = "ok"
    note: str = ""
    seconds: float | None = None
    peer: str | None = None  # the fastest
    race: Race | None = None  # against it
    peer_seconds: Mapping[str, float] = field(default_factory=dict)  # of every peer
    error: float | None = None  # of an interaction, as rocWMMA has it: the largest |a - b| / (|a| + |b| + 1)

    @property
    def is_fault(self) -> bool:
        return self.status in ("wrong", "failed")

    @property
    def is_tuned(self) -> bool:
        return self.kernel is not None and self.kernel.origin not in ("the model", "the caller")


def attempt(measure: Callable[[], Result], case: Case, kernel: Candidate | None = None) -> Result:
    """The result of a measurement, whatever becomes of it: one problem must not cost a run the others."""
    try:
        return measure()
    except UnmeasuredError as error:
        return Result(case, kernel, error.status, str(error))
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's
            return Result(case, kernel, "skipped", "ran out of memory")
        logging.getLogger(__name__).exception("%s failed", case)
        return Result(case, kernel, "failed", f"{type(error).__name__}: {error}")
