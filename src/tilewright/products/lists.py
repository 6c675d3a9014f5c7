"""Lists of unequal matrices. On a GPU the small pairs share one launch, which reads their sizes from a table.

A large pair fills the device by itself, and gets the kernel that suits it. So does every pair on a CPU.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any, NamedTuple, cast

import numpy as np

from tilewright.integers import round_up
from tilewright.kernels.operands import listed_words
from tilewright.matrix import Matrix
from tilewright.problem import IN_PLACE_SLOT, LISTED_SLOT, Gemm
from tilewright.products import log
from tilewright.products.matmul import Matmul, translated
from tilewright.runtime.dispatch import Found, find, ready, remember, run, run_jointly
from tilewright.runtime.plan import Plan
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Values, plain

_SHARED = "alpha", "beta"  # the slots that hold the same for every pair
_MOST_WORK, _LONGEST_SIDE = 1 << 31, 4096  # of a small pair. Work is M x N x K, times the square of an element's size.
_GRAIN = 64  # by which the largest sizes are rounded up, so that lists which change find their launcher made

_Launch = Callable[[list[Values], int], None]  # takes each pair's values, and a stream


class _Pair(Matmul):
    """It is never compiled, and so never stands for a pair of other sizes."""

    @cached_property
    def kind(self) -> Hashable:
        """What pairs must have in common to share a launch. None if it is better off alone."""
        problem = self.plan.whole
        if not (problem and isinstance(self.target.chip, Gpu)) or log.PATH or set(self.numbers) - {*_SHARED}:
            return None
        work = problem.m * problem.n * problem.k * problem.form.operand.size**2
        is_small = problem.batch == 1 and work <= _MOST_WORK and max(problem.m, problem.n) <= _LONGEST_SIDE
        is_plain = not (problem.is_encoded or problem.a.order or problem.b.order) and min(self.words) >= 0
        matrices = *((each.slot, each.offset) for each in problem.matrices), *self.slots
        return (self.target, problem.form, self.plan.options, matrices) if is_small and is_plain else None

    @cached_property
    def words(self) -> tuple[int, ...]:
        return listed_words(cast(Gemm, self.plan.whole))

    def spans(self, addresses: Values) -> Iterator[tuple[int, int, bool]]:
        """Where each array starts and ends, and whether it is written. `c` may be `out` itself."""
        places, out = dict(zip(self.views, plain(addresses), strict=True)), self.views.get("out")
        if out and self.views.get(IN_PLACE_SLOT) == out and places[IN_PLACE_SLOT] == places["out"]:
            del places[IN_PLACE_SLOT]
        for name, address in places.items():
            low, high = self.views[name].span
            yield address + low, address + high, name == "out"


class _Call(NamedTuple):
    found: Found
    arrays: dict[str, Any]
    numbers: Values

    @property
    def pair(self) -> _Pair:
        return cast(_Pair, self.found.prepared.op)


def listed_matmul(a: Any, b: Any, others: dict[str, Any], scales: Values, options: Values, stream: Any) -> list[Any]:
    """All pairs are checked before the first launch."""
    lists = {"a": a, "b": b} | {name: each for name, each in others.items() if each is not None}
    for name, each in lists.items():
        if not isinstance(each, list | tuple) or not isinstance(a, list | tuple) or len(each) != len(a):
            raise TypeError(f"with lists of matrices, {name} must be a list too, and all must be equally long")
    calls, settings = [], []
    for number, given in enumerate(
        zip(*(lists.get(x, [None] * len(a)) for x in ("a", "b", "out", "c", "bias")), strict=True)
    ):
        with _naming(number):
            arrays, numbers, kinds = translated(*given, *scales)
            settings.append((kinds, *options))
            calls.append(_Call(find(_Pair, arrays, settings[-1], stream), arrays, numbers))
    together = [] if others["out"] is not None and _overlap(calls) else [*_sharing(calls)]
    alone = sorted({*range(len(calls))}.difference(*(members for members, _ in together)))
    for number in alone:
        with _naming(number):
            find(Matmul, calls[number].arrays, settings[number], stream).prepared.compiled()
    results = {x: run(Matmul, calls[x].arrays, calls[x].numbers, settings[x], stream) for x in alone}
    for members, launch in together:
        results.update(zip(members, run_jointly([calls[each] for each in members], launch, stream), strict=True))
    return [results[number] for number in range(len(calls))]


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"in pair {number}: {error}") from None


def _overlap(calls: Sequence[_Call]) -> bool:
    """Whether a result lies over any other array. The pairs then run one after another."""
    read = written = -inf  # how far those so far reach
    for start, end, is_written in sorted(span for each in calls for span in each.pair.spans(each.found.addresses)):
        if start < written or (is_written and start < read):
            return True
        read, written = max(read, end), max(written, end) if is_written else written
    return False


def _sharing(calls: Sequence[_Call]) -> Iterator[tuple[list[int], _Launch]]:
    """The numbers of pairs that share a launch, and what makes it."""
    by_kind = defaultdict(list)
    for number, each in enumerate(calls):
        if each.pair.kind:
            by_kind[each.pair.kind, each.found.prepared.library].append(number)
    for members in by_kind.values():
        if len(members) > 1 and (launch := _launch_of([calls[number].pair for number in members])):
            yield members, launch


def _launch_of(pairs: Sequence[_Pair]) -> _Launch | None:
    """None if the caller has named an instance that takes no lists."""
    first, words = pairs[0], np.array([each.words for each in pairs], np.int64).T
    largest = words.max(1).tolist()
    envelope = len(pairs), *(round_up(size, _GRAIN) for size in largest[:3]), *largest[3:]
    if (launcher := ready.get(key := (first.kind, envelope))) is None:
        plan = Plan(_enveloping(cast(Gemm, first.plan.whole), *envelope), first.plan.options, first.target)
        if plan.seconds == inf:
            return None
        launcher = remember(key, first.target.prepare(plan.schedule, (*first.slots, LISTED_SLOT)))
    listed = [place for place, slot in enumerate(first.slots) if slot not in _SHARED]

    def launch(values: list[Values], stream: int) -> None:
        table = np.array([plain(tuple(each[place] for each in values)) for place in listed] + [*words], np.int64)
        with first.target.uploaded(table, stream) as address:
            rows = {place: address + row * table.strides[0] for row, place in enumerate((*listed, len(first.slots)))}
            launcher((*(rows.get(place, x) for place, x in enumerate((*values[0], 0))),), stream)

    return launch


def _enveloping(like: Gemm, count: int, m: int, n: int, k: int, *strides: int) -> Gemm:
    """A batch of products that is large enough for each pair, and only as aligned as they all are."""

    def listed(number: int, matrix: Matrix) -> Matrix:
        shape, is_own = (count, *{0: (m, k), 1: (k, n)}.get(number, (m, n))), matrix.slot not in _SHARED
        steps, alignment = (int(is_own), *strides[2 * number :][:2]), matrix.access.vector * matrix.dtype.size
        return replace(matrix, shape=shape, strides=steps, alignment=alignment, indirect=is_own)

    a, b, out, *inputs = (listed(*each) for each in enumerate(like.matrices))
    return replace(like, a=a, b=b, out=out, inputs=(*inputs,), is_listed=True)
