"""What a measurement gives."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Self

from tilewright.bench.case import Case
from tilewright.bench.timing import Race
from tilewright.planning.ranking import Candidate


class UnmeasuredError(Exception):
    """Why a problem gets no speed."""

    def __init__(self, status: Literal["skipped", "wrong"], note: str) -> None:
        super().__init__(note)
        self.status = status


@dataclass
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
    peer_seconds: dict[str, float] = field(default_factory=dict)  # of every peer
    error: float | None = None  # of an interaction, as rocWMMA has it: the largest |a - b| / (|a| + |b| + 1)

    @property
    def is_tuned(self) -> bool:
        return self.kernel is not None and self.kernel.origin not in ("the model", "the caller")

    @contextmanager
    def attempt(self) -> Iterator[Self]:
        """Records whatever becomes of the measurement in the block: one problem must not cost a run the others."""
        try:
            yield self
        except UnmeasuredError as error:
            self.status, self.note = error.status, str(error)
        except Exception as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's
                self.status, self.note = "skipped", "ran out of memory"
            else:
                logging.getLogger(__name__).exception("%s failed", self.case)
                self.status, self.note = "failed", f"{type(error).__name__}: {error}"
