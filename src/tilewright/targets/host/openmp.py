"""Running a launch's workgroups on torch's OpenMP threads.

Those spin between torch's operators, so workers of our own would have to fight them for the cores.
"""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright.builder import Value
from tilewright.process import after_fork
from tilewright.targets.host import functions
from tilewright.targets.host.functions import WORD, Function
from tilewright.targets.host.jobs import JOB_BYTES, runtime
from tilewright.targets.host.machine import SCRATCH_BYTES

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a task's flags
_LAUNCH = ("team", "scratch", "kernel", "arguments", "groups")
_CLAIMED = 16 * WORD  # where a launch counts its claims, clear of the cache line that is only read


class Team(NamedTuple):
    """What stands for the job in a `HostStream` that runs on OpenMP. Each seat has its own scratch."""

    seats: int
    parallel: int
    thread_number: int
    run: int
    member: int
    drain: int


def share(k: Function, of_team: Value, scratch: Value, kernel: Value, arguments: Value, groups: Value) -> Value:
    """Takes the place of `jobs.runtime().run`. It asks for no number of threads, since GNU's would end the others."""
    team, launch = k.row(of_team, Team._fields), k.stack(_CLAIMED + WORD)
    for place, word in enumerate((of_team, scratch, kernel, arguments, groups)):
        k.at(launch + place * WORD).store(word)
    k.at(launch + _CLAIMED).store(0)
    k.branch(
        groups > 1,
        lambda: k.invoke(team.parallel, team.member, launch, 0, 0),
        lambda: _take_seat(k, launch, k.index(0)),
    )
    return k.index(0)


def member(k: Function, launch: Value) -> Value:
    team = k.row(k.row(launch, _LAUNCH).team, Team._fields)
    with k.when((seat := k.invoke(team.thread_number)) < team.seats):
        _take_seat(k, launch, seat)
    return k.index(0)


def _take_seat(k: Function, of_launch: Value, seat: Value) -> None:
    """`drain` runs as the one group of a job of its own, which sets the processor's mode and gives it back."""
    launch, job = k.row(of_launch, _LAUNCH), k.stack(JOB_BYTES)
    team = k.row(launch.team, Team._fields)
    for offset in range(0, JOB_BYTES, WORD):
        k.at(job + offset).store(0)
    k.invoke(team.run, job, launch.scratch + seat * SCRATCH_BYTES, team.drain, of_launch, 1)


def drain(k: Function, of_launch: Value, scratch: Value, _group: Value, _groups: Value, cancelled: Value) -> Value:
    launch, claimed = k.row(of_launch, _LAUNCH), k.at(of_launch + _CLAIMED)
    group = k.variable(claimed.atomic_add(1))
    with k.loop_while(lambda: group.value < launch.groups):
        k.invoke(launch.kernel, launch.arguments, scratch, group.value, launch.groups, cancelled)
        group.value = claimed.atomic_add(1)
    return k.index(0)


@cache
def entry_points() -> tuple[int, Team] | None:
    """`share`, and a team without seats. None if torch has no OpenMP, or this process is a fork.

    A fork leaves OpenMP's threads behind, and the child's first parallel region would wait for them for ever.
    """
    torch = sys.modules["torch"]
    with suppress(OSError, AttributeError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])  # for a fork before the import
        if not (_forks or flags & _FORKED_WITHOUT_EXEC) and torch.backends.openmp.is_available():
            library = ctypes.CDLL(torch._C.__file__)  # which finds symbols in all that it depends on
            parallel, thread_number = map(functions.address_of, (library.GOMP_parallel, library.omp_get_thread_num))
            of_share, of_member, of_drain = functions.load(share, member, drain)
            return of_share, Team(0, parallel, thread_number, runtime().run, of_member, of_drain)
    return None


def _note_fork() -> None:
    _forks.append(True)
    entry_points.cache_clear()


_forks: list[bool] = []
after_fork(_note_fork)
