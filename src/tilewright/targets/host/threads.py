"""How many threads a CPU launch may use."""

import operator
import os

_limit: int | None = None


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def set_thread_limit(count: int | None) -> None:
    global _limit
    if count is not None and operator.index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    _limit = count


def thread_count() -> int:
    """One for each core of the affinity mask, up to the setting."""
    cores = len(allowed_cores())
    setting = str(_limit or os.environ.get("TILEWRIGHT_NUM_THREADS") or cores).strip()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"TILEWRIGHT_NUM_THREADS must be a whole number of at least 1, not '{setting}'")
    return min(cores, int(setting))
