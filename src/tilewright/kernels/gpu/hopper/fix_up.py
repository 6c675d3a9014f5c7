"""The cooperative split-K fix-up: workgroups wait for each other, and each adds up a share of a tile's slices.

Nothing promises that all run at once, so one that reaches its spin limit leaves its share to the last to arrive.
One word settles that: its top byte counts the arrivals, and each bit below it is a share that was left.
"""

from collections.abc import Iterator

from tilewright.arrays.dtypes import i64
from tilewright.builder import Builder, Value
from tilewright.kernels.gpu.epilogue import COOPERATIVE_LOADS, Share, StagedEpilogue
from tilewright.kernels.gpu.scheduler import MOST_COOPERATING, SplitKScheduler
from tilewright.problem import Form


class CooperativeFixUp(StagedEpilogue):
    """With a spin limit of zero, the last to arrive adds up everything."""

    def __init__(self, k: Builder, form: Form, rows: int, columns: int) -> None:
        super().__init__(k, form, rows, columns)
        self._shares = k.shared("shares", i64, 1)

    def _totals(self, mine: Share, work: SplitKScheduler, number: Value, loads: int) -> Iterator[Share]:
        k, waits = self._k, self._k.argument("spin_limit") > 0
        shares = k.variable(k.constant(1, i64))

        def wait() -> None:
            arrivals = _Arrivals(k, number * work.cluster_splits + work.rank, work.part, work.global_splits)
            with k.when(k.thread == 0):
                self._shares.store(arrivals.arrive())
            k.barrier()
            shares.value = self._shares.load()
            with k.when(k.thread == k.threads - 1):  # whose warp has the least to add up
                arrivals.depart()

        def leave_to_the_last() -> None:
            shares.value = self._gather_if_last(mine, work, number, loads).to(i64)

        with k.when(work.global_splits > 1):
            self._leave(mine, work, number)
            k.branch(waits, wait, leave_to_the_last)
        count, index = k.select(waits, work.global_splits, 1), k.variable(k.select(waits, work.part, 0))
        with k.loop_while(lambda: shares.value != 0):
            bit = k.constant(1, i64) << index.value.to(i64)
            with k.when(shares.value & bit != 0):
                share = self._share(
                    mine.extent, index.value * work.cluster_splits + work.rank, count * work.cluster_splits
                )
                with k.when(waits):
                    self._gather(share, count, self._partials(share, work, number), (1, COOPERATIVE_LOADS))
                yield share
            shares.value &= ~bit
            index.value = k.select(index.value == count - 1, 0, index.value + 1)


class _Arrivals:
    def __init__(self, k: Builder, number: Value, part: Value, parts: Value) -> None:
        self._word = k.pointer("counters", i64, writable=True) + 2 * number  # the next counts the departures
        self._k, self._mine, self._parts = k, k.constant(1, i64) << part.to(i64), parts.to(i64)

    def arrive(self) -> Value:
        """For one work-item, once its group's sums are written: the shares that the group is to add up, as bits."""
        k, arrival = self._k, 1 << MOST_COOPERATING

        def is_early(word: Value) -> Value:
            return word >> MOST_COOPERATING < self._parts

        word = k.variable(self._word.atomic_add(arrival) + arrival)
        shares = k.variable(self._mine | k.select(is_early(word.value), 0, word.value & (arrival - 1)))
        looks = k.variable(k.argument("spin_limit"))
        with k.loop_while(lambda: is_early(word.value) & (looks.value > 0)):
            word.value, looks.value = k.machine.load_acquiring(self._word), looks.value - 1
        with k.when(is_early(word.value)), k.when(is_early(self._word.atomic_add(self._mine))):
            shares.value = 0
        return shares.value

    def depart(self) -> None:
        """For one work-item, once its group has arrived. The last one clears the counters again."""
        is_last = (self._word + 1).atomic_add(1) == self._parts - 1
        self._word.store(self._k.constant(0, i64, 2), where=is_last)
