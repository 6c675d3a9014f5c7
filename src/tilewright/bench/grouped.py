"""Grouped products, checked group by group, and raced against torch's grouped product or a loop of products."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import i32
from tilewright.arrays.view import CPU
from tilewright.bench import memory
from tilewright.bench.case import GROUPED
from tilewright.bench.logs.call import LoggedCase
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import forced_options
from tilewright.bench.peers import on_tensors
from tilewright.bench.workload import Fill, Workload, plan_for
from tilewright.planning.options import Options
from tilewright.products.grouped import grouped_matmul


def looped(contender: Contender) -> Contender:
    def over_the_groups(x: OperandSet) -> Call:
        calls = [*map(contender, x.groups)]
        return lambda: [call() for call in calls]

    return over_the_groups


class GroupedWorkload(Workload):
    """Rows or K are cut by a table on the device, which all the sets share."""

    def allocate(self, count: int | None, fill: Fill) -> list[OperandSet]:
        case, rig = self.case, self.rig
        self.ends, ends = rig.random(case.batch, i32), [*accumulate(case.sizes)]
        memory.write(self.ends, np.array(ends, np.int32))
        cuts = [*enumerate(map(slice, [0, *ends], ends))]

        def groups(x: OperandSet) -> list[OperandSet]:
            if case.op == GROUPED:
                return [OperandSet(x.a[rows], x.b[g], x.out[rows]) for g, rows in cuts if case.sizes[g]]
            return [OperandSet(x.a[:, rows], x.b[rows], x.out[g]) for g, rows in cuts]

        # Only the matrices of groups that have rows pass through the cache.
        return [replace(x, groups=groups(x)) for x in super().allocate(count or rig.set_count(case.traffic), fill)]

    def ours(self, options: Options) -> Contender:
        forced = forced_options(self.rig, options)
        return lambda x: partial(grouped_matmul, x.a, x.b, ends=self.ends, out=x.out, **forced)

    def offered_peers(self) -> dict[str, Contender]:
        if self.rig.target.device != CPU:
            return {"_grouped_mm": self._grouped_mm}
        loops = super().offered_peers() | {"ours": super().ours(Options(self.math))}
        found = {f"{name} loop": looped(each) for name, each in loops.items()}
        return found | ({"_grouped_mm": on_tensors(self._grouped_mm)} if self.rig.has_torch else {})

    def _grouped_mm(self, x: OperandSet) -> Call:
        torch: Any = memory.library(x.a)
        return partial(torch._grouped_mm, x.a, x.b, offs=torch.as_tensor(self.ends))

    def judge(self, x: OperandSet) -> None:
        for group in x.groups:
            super().judge(group)


class ListWorkload(Workload):
    """A logged call whose groups each have their own sizes and arrays."""

    case: LoggedCase

    def allocate(self, count: int | None, fill: Fill) -> list[OperandSet]:
        count = count or self.rig.set_count(self.case.traffic)
        for each in self.case.groups:
            plan_for(each, self.rig, Options(self.math))  # which refuses sizes that no memory holds
        self.parts = [Workload(each, self.rig, self.math, count, fill) for each in self.case.groups]
        return [replace(groups[0], groups=groups) for groups in zip(*(each.sets for each in self.parts), strict=True)]

    def ours(self, options: Options) -> Contender:
        forced = forced_options(self.rig, options)

        def contender(x: OperandSet) -> Call:
            a, b = zip(*(each.factors() for each in x.groups), strict=True)
            terms = [each.epilogue(each.addend) for each in x.groups]
            lists: dict[str, Any] = {name: [each[name] for each in terms] for name in terms[0].keys() & {"c", "bias"}}
            return partial(grouped_matmul, a, b, out=[each.out for each in x.groups], **terms[0] | lists, **forced)

        return contender

    def offered_peers(self) -> dict[str, Contender]:
        return {f"{name} loop": looped(each) for name, each in super().offered_peers().items()}

    def poison(self) -> None:
        for part in self.parts:
            part.poison()

    def judge(self, x: OperandSet) -> None:
        for part, group in zip(self.parts, x.groups, strict=True):
            part.judge(group)
