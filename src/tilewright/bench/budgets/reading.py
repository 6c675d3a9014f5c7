"""One cost beside its budget."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reading:
    cost: str
    problem: str
    measured: float | None  # None if the measurement failed
    budget: float | None  # None if the figure is only for information
    unit: Literal["ratio", "seconds", "bytes", "count"] = "ratio"
    note: str = ""

    @property
    def holds(self) -> bool | None:
        return None if self.measured is None or self.budget is None else self.measured <= self.budget
