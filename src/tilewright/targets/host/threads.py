"""How many threads a CPU launch may use."""

import ctypes
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import lru_cache
from typing import TypeVar

from tilewright.process import loaded_libraries

_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

_Planned = TypeVar("_Planned")

_limit: int | None = None
_of_torch = ContextVar("threads of torch", default=0)


def beside_torch(threads: int, plan: Callable[[], _Planned]) -> _Planned:
    """Plan a call on tensors, while torch has so many threads. Other libraries' arrays come with none."""
    (context := copy_context()).run(_of_torch.set, threads)
    return context.run(plan)


def runs_on_torchs() -> bool:
    """Whether the call that is being planned is torch's, and torch has all the threads that it may use."""
    return bool(threads := _of_torch.get()) and thread_count() <= threads


def allowed_cores() -> frozenset[int]:
    """The calling thread's affinity mask, or the process's if it is OpenMP that has narrowed the thread's."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    return _before_openmp(frozenset(os.sched_getaffinity(0)))


@lru_cache(256)
def _before_openmp(mask: frozenset[int]) -> frozenset[int]:
    """OpenMP cuts the process's mask into places, and binds the main thread to the first: GNU's as soon as it loads."""
    places = list(_openmp_places()) if any(map(os.environ.get, _OPENMP_BINDING)) else []
    return mask.union(*places) if mask in places else mask


def _openmp_places() -> Iterator[frozenset[int]]:
    for path in loaded_libraries("libgomp", "libomp", "libiomp"):
        with suppress(OSError, AttributeError):  # its file is gone, or it has no places
            openmp = ctypes.CDLL(path)
            for place in range(openmp.omp_get_num_places()):
                cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, cores)
                yield frozenset(cores)


def set_thread_limit(count: int | None) -> None:
    global _limit
    if count is not None and operator.index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    _limit = count


def thread_count() -> int:
    """One for each core that is allowed, up to our setting, or without one up to torch's for its tensors."""
    cores = len(allowed_cores())
    setting = str(_limit or os.environ.get("TILEWRIGHT_NUM_THREADS") or _of_torch.get() or cores).strip()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"TILEWRIGHT_NUM_THREADS must be a whole number of at least 1, not '{setting}'")
    return min(cores, int(setting))
