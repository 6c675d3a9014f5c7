"""What a product may cost besides its kernel's time, and what it does cost on a rig."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from tilewright.bench.budgets import calls, planned, starting
from tilewright.bench.budgets.reading import Reading
from tilewright.bench.rig import Rig

Measure: TypeAlias = Callable[[], Iterable[Reading]]


def measures(rig: Rig, rounds: int) -> dict[str, Measure]:
    return {
        "host time": partial(calls.host_times, rig),
        "import and first calls": partial(starting.start_up, rig),
        "compiles": partial(planned.sweeps, rig.target),
        "extra memory": partial(planned.memory, rig.target),
        "batch_invariant": partial(calls.invariance, rig, rounds),
    }


def take(name: str, measure: Measure) -> list[Reading]:
    """Its readings, the last without a figure if it fails: that must not cost a run the other measures."""
    readings = list[Reading]()
    try:
        readings += measure()
    except Exception as error:
        logging.getLogger(__name__).exception("%s failed", name)
        readings.append(Reading(name, "", None, None, note=f"{type(error).__name__}: {error}"))
    return readings
