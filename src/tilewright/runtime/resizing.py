"""Launchers for new sizes, from recordings of how other sizes were planned. `symbolic.py` says why that is sound."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from tilewright.planning import tuning
from tilewright.runtime.op import Op
from tilewright.symbolic import Recording, Replay
from tilewright.targets.launch import Launcher, Values
from tilewright.targets.launcher.table import Contents

if TYPE_CHECKING:  # it loads LLVM
    from tilewright.targets.launcher.target import NativeTarget

MAX_RECORDINGS = 4096

# Checks a call and makes its op, after it has passed each of its sizes and strides through the given function.
Maker: TypeAlias = Callable[[Callable[[int], int]], Op]


class _Recorded(NamedTuple):
    replay: Replay  # gives a table's items, its time and its groups, and then the sizes of the results
    op: Op
    contents: Contents
    tuning_file: Path
    version: object  # of that file


# A tree. A call's first recording is under its outline, and each other under the guard that failed before it.
# None marks a place that one call has come to: a recording costs several plans, so it waits for the second.
_recordings: dict[Hashable, _Recorded | None] = {}
forget = _recordings.clear


def launcher_of(op: Op) -> Launcher:
    detour: Launcher = lambda values, stream: op.detour(values, stream)  # noqa: E731, as most are never needed
    return op.around(op.target.prepare(op.schedule, op.slots, op.hazards, detour))


class DynamicCall:
    """A call, as one of all that differ only in their sizes and strides, and have the same ones equal.

    The outline has all else that `make` depends on. Sizes below two join it, since planning treats them apart.
    """

    def __init__(self, outline: Hashable, sizes: Sequence[int], make: Maker) -> None:
        places: dict[int, int] = {}
        self._key: Hashable = outline, *[x if x < 2 else places.setdefault(x, len(places) + 2) for x in sizes]
        self._sizes, self._make = [*places], make

    def replayed(self) -> tuple[Op, Launcher, list[tuple[int, ...]]] | None:
        """An op of other sizes, with this call's launcher and its results' shapes. None if it would fail a check."""
        while recorded := _recordings.get(self._key):
            replay, op, (layout, items, kernels, _, _), tuning_file, version = recorded
            if isinstance(outputs := replay(*self._sizes), list):
                if tuning.version_of(tuning_file) != version:
                    return forget()
                rest = iter(outputs[len(items) :])
                contents = Contents(layout, outputs[: len(items)], kernels, next(rest), next(rest))
                launcher = cast("NativeTarget", op.target).bind(contents, partial(_detour, self._make, []))
                return op, launcher, [(*islice(rest, len(view.shape)),) for view in op.results.values()]
            self._key = replay, outputs
        return None

    def compile(self, op: Op) -> Launcher:
        """The launcher of a call that could not be replayed."""
        launcher = launcher_of(op)
        if op.is_resizable and op.target.runs_tables:
            if len(_recordings) >= MAX_RECORDINGS:
                forget()
            if self._key not in _recordings:
                _recordings[self._key] = None
            elif not _recordings.get(self._key):
                with suppress(Exception):  # code that needs true ints is only slower for it
                    self._record(op)
        return launcher

    def _record(self, op: Op) -> None:
        """Plan the call once more, on sizes that record."""
        recording, (contents, outputs) = Recording(self._sizes), _outputs(op)
        version = tuning.version_of(tuning_file := tuning.path_for(op.target))
        inputs = dict(zip(self._sizes, recording.inputs, strict=True))
        replay = recording.finish(_outputs(self._make(lambda size: inputs.get(size, size)))[1])
        if replay(*self._sizes) == outputs:
            _recordings[self._key] = _Recorded(replay, op, contents, tuning_file, version)


def _outputs(op: Op) -> tuple[Contents, list[object]]:
    contents = cast("NativeTarget", op.target).contents(op.schedule, op.slots, op.hazards)
    shapes = (size for view in op.results.values() for size in view.shape)
    return contents, [*contents.items, contents.seconds, contents.groups, *shapes]


def _detour(make: Maker, made: list[Op], values: Values, stream: int) -> None:
    """Few calls need one, so the op of their own sizes is only made now."""
    if not made:
        made.append(make(int))
    made[0].detour(values, stream)
