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
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import forced_options
from tilewright.bench.peers import on_tensors
from tilewright.bench.workload import Fill, Workload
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
