"""The dot interaction, checked against f64 and raced against bmm, index and cat."""

from collections.abc import Iterator
from functools import partial
from math import isfinite, sqrt
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import accumulator_for
from tilewright.arrays.view import CPU
from tilewright.bench import memory, peers
from tilewright.bench.case import Case
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import forced_options
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.rig import Rig
from tilewright.bench.workload import Workload
from tilewright.planning.options import Options
from tilewright.products.interaction import InteractionOp, dot_interaction, dot_interaction_backward

_CHECKED_ELEMENTS = 1 << 22  # at a time


class InteractionWorkload(Workload):
    @staticmethod
    def plan(case: Case, rig: Rig, options: Options) -> InteractionOp:
        views = {name: each.view(rig.target.device) for name, each in case.storage.items()}
        read = {"x": views["a"]} | ({"grad": views["b"]} if case.op == "backward" else {})
        return InteractionOp(read, {}, rig.target, instance=options.instance)

    def ours(self, options: Options) -> Contender:
        forced = forced_options(self.rig, Options(instance=options.instance))
        if self.case.op == "backward":
            return lambda x: partial(dot_interaction_backward, x.a, x.b, out=(x.out, x.c), **forced)
        return lambda x: partial(dot_interaction, x.a, out=x.out, **forced)

    def offered_peers(self) -> dict[str, Contender]:
        if self.rig.target.device != CPU:
            return {"torch": self._as_in_dlrm}
        return {"torch": peers.on_tensors(self._as_in_dlrm)} if self.rig.has_torch else {"NumPy": self._as_in_dlrm}

    def _as_in_dlrm(self, x: OperandSet) -> Call:
        """But into arrays made beforehand. Backward takes one bmm, where autograd takes two."""
        library, (rows, columns), square, dim = memory.library(x.a), _pairs(x.a), _square(x.a), self.case.k

        def forward() -> None:
            library.matmul(x.a, x.a.mT, out=square)
            library.concatenate([x.a[:, 0], square[:, rows, columns]], 1, out=x.out)

        def backward() -> None:
            square[:, rows, columns] = square[:, columns, rows] = x.b[:, dim:]
            library.matmul(square, x.a, out=x.out)
            x.c[...] = x.b[:, :dim]

        return backward if self.case.op == "backward" else forward

    def compute(self, contender: Contender) -> OperandSet:
        if self.case.op == "backward":  # whose second result is c
            memory.as_bytes(self.sets[0].c)[...] = memory.POISON
        return super().compute(contender)

    def judge(self, x: OperandSet) -> None:
        """rocWMMA's error is only reported: its limit of ten epsilons fails right f32 sums of random numbers."""
        errors, wrong = [0.0], 0
        for got, expected, scale in self._beside_references(x):
            if 0 not in got.shape:
                errors.append(float((abs(got - expected) / (abs(got) + abs(expected) + 1)).max()))
                off = got != expected if scale is None else self._beyond_rounding(got, expected, scale)
                wrong += int(off.sum())
        self.error = max(errors) if all(map(isfinite, errors)) else None
        if wrong:
            raise UnmeasuredError("wrong", f"{wrong:,} elements are further from the f64 result than rounding explains")

    def _beyond_rounding(self, got: Any, expected: Any, scale: Any) -> Any:
        """An element may be off by a few roundings of its terms for each root of their number, and by one of itself."""
        dtype, terms = self.case.element, self.case.m if self.case.op == "backward" else self.case.k
        least = 2.0 ** (1 - dtype.exponent_bias - dtype.fraction_bits)
        allowed = (4 + sqrt(terms)) * 2.0 ** -accumulator_for(dtype, dtype).fraction_bits * scale + least
        return ~(abs(got - expected) <= allowed + 2.0 ** -(dtype.fraction_bits + 1) * (abs(expected) + allowed))

    def _beside_references(self, x: OperandSet) -> Iterator[tuple[Any, Any, Any]]:
        """Parts of the results in f64, what they should be, and their terms' summed magnitudes; None for a copy."""
        case, (rows, columns) = self.case, _pairs(x.a)
        step = max(_CHECKED_ELEMENTS // (case.m * max(case.m, case.k)), 1)
        for first in range(0, case.batch, step):
            part = x.map(partial(_widened, samples=slice(first, first + step)))
            if case.op == "backward":
                square = _square(part.a)
                square[:, rows, columns] = square[:, columns, rows] = part.b[:, case.k :]
                yield part.c, part.b[:, : case.k], None
                yield part.out, square @ part.a, abs(square) @ abs(part.a)
            else:
                products, scale = ((each @ each.mT)[:, rows, columns] for each in (part.a, abs(part.a)))
                yield part.out[:, : case.k], part.a[:, 0], None
                yield part.out[:, case.k :], products, scale


def _widened(array: Any, samples: slice) -> Any:
    return array[samples].astype(np.float64) if isinstance(array, np.ndarray) else array[samples].double()


def _pairs(x: Any) -> list[Any]:
    return [memory.library(x).asarray(each, device=x.device) for each in np.tril_indices(x.shape[1], -1)]


def _square(x: Any) -> Any:
    return memory.library(x).zeros((*x.shape[:2], x.shape[1]), dtype=x.dtype, device=x.device)
