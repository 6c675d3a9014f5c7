"""The dot interaction, checked against f64 and raced against bmm, index and cat."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from math import isfinite, sqrt
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import accumulator_for
from tilewright.arrays.view import CPU
from tilewright.bench import memory, peers
from tilewright.bench.case import Case, Storage
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import forced_options
from tilewright.bench.results import Result, UnmeasuredError, attempt
from tilewright.bench.rig import Rig
from tilewright.bench.timing import ROUNDS, race
from tilewright.bench.workload import Workload
from tilewright.planning.options import Options
from tilewright.products.interaction import InteractionOp, dot_interaction, dot_interaction_backward

_CHECKED_ELEMENTS = 1 << 22  # at a time


@dataclass(frozen=True)
class InteractionCase(Case):
    """`batch` samples of m features of dim k. Its flops are those of the whole square, as rocWMMA counts them."""

    @property
    def pairs(self) -> int:
        return self.m * (self.m - 1) // 2

    @property
    def storage(self) -> dict[str, Storage]:
        """x is a. Backward, the result's gradient is b, grad_x is out, and grad_dense is c."""
        width = self.k + self.pairs
        x = Storage(self.element, (self.batch, self.m), self.k, self.k)
        flat, dense = (Storage(self.element, (self.batch,), length, length) for length in (width, self.k))
        if self.op == "backward":
            return {"a": x, "b": flat, "out": x, "c": dense}
        return {"a": x, "b": Storage(self.element, (), 0, 0), "out": flat}

    @property
    def needed_flops(self) -> int:
        return 2 * self.batch * self.pairs * self.k * (2 if self.op == "backward" else 1)


def plan_for(case: Case, rig: Rig, instance: str | None) -> InteractionOp:
    """What the public call would do, found without allocating."""
    views = {name: each.view(rig.target.device) for name, each in InteractionCase(**asdict(case)).storage.items()}
    read = {"x": views["a"]} | ({"grad": views["b"]} if case.op == "backward" else {})
    return InteractionOp(read, {}, rig.target, instance=instance)


def measure(asked: Case, rig: Rig, options: Options, rounds: int = ROUNDS) -> Result:
    case = InteractionCase(**asdict(asked))

    def run() -> Result:
        try:
            kernel = plan_for(case, rig, options.instance).choice
        except ValueError as refusal:
            raise UnmeasuredError("skipped", str(refusal)) from refusal
        sets, ours = Workload(case, rig).sets, _ours(case, forced_options(rig, Options(instance=options.instance)))
        for name in {"out", "c"} & set(case.storage):
            memory.as_bytes(sets[0].memory[name])[...] = memory.POISON
        ours(sets[0])()
        error, wrong = _judge(case, sets[0])
        if wrong:
            note = f"{wrong:,} elements are further from the f64 result than rounding explains"
            return Result(case, kernel, "wrong", note, error=error if isfinite(error) else None)
        peer, rival = _peer(case, rig)
        timers = rig.timers((ours, rival), sets)
        for timer in timers:
            timer.settled_block()
        outcome = race(timers[0], timers[1], rounds)
        times = {peer: outcome.rival_seconds}
        return Result(case, kernel, "ok", "", outcome.seconds, peer, outcome, times, error=error)

    return attempt(run, case)


def _ours(case: Case, options: dict[str, Any]) -> Contender:
    if case.op == "backward":
        return lambda x: partial(dot_interaction_backward, x.a, x.b, out=(x.out, x.c), **options)
    return lambda x: partial(dot_interaction, x.a, out=x.out, **options)


def _indices(features: int, like: Any) -> list[Any]:
    return [memory.library(like).asarray(each, device=like.device) for each in np.tril_indices(features, -1)]


def _square(x: Any) -> Any:
    return memory.library(x).zeros((*x.shape[:2], x.shape[1]), dtype=x.dtype, device=x.device)


def _peer(case: Case, rig: Rig) -> tuple[str, Contender]:
    """As DLRM spells it, but into arrays made beforehand. Backward takes one bmm, where autograd takes two."""

    def contender(x: OperandSet) -> Call:
        library, (rows, columns), square = memory.library(x.a), _indices(case.m, x.a), _square(x.a)

        def forward() -> None:
            library.matmul(x.a, x.a.mT, out=square)
            library.concatenate([x.a[:, 0], square[:, rows, columns]], 1, out=x.out)

        def backward() -> None:
            square[:, rows, columns] = square[:, columns, rows] = x.b[:, case.k :]
            library.matmul(square, x.a, out=x.out)
            x.c[...] = x.b[:, : case.k]

        return backward if case.op == "backward" else forward

    if rig.target.device != CPU:
        return "torch", contender
    return ("torch", peers.on_tensors(contender)) if rig.has_torch else ("NumPy", contender)


def _judge(case: Case, x: OperandSet) -> tuple[float, int]:
    """rocWMMA's error, and the number of elements that are wrong.

    Its limit of ten epsilons suits its own whole numbers, and fails right f32 sums of random ones. So an element may
    be off by a few roundings of its terms for each root of their number, and by one rounding of itself.
    """
    dtype, terms = case.element, case.m if case.op == "backward" else case.k
    slack = (4 + sqrt(terms)) * 2.0 ** -accumulator_for(dtype, dtype).fraction_bits
    rounding, least = 2.0 ** -(dtype.fraction_bits + 1), 2.0 ** (1 - dtype.exponent_bias - dtype.fraction_bits)
    errors, wrong = [0.0], 0
    for got, expected, scale in _beside_references(case, x):
        if 0 not in got.shape:
            distance, allowed = abs(got - expected), 0 if scale is None else slack * scale + least
            errors.append(float((distance / (abs(got) + abs(expected) + 1)).max()))
            wrong += int((~(distance <= allowed + (scale is not None) * rounding * (abs(expected) + allowed))).sum())
    return float(np.max(errors)), wrong


def _beside_references(case: Case, x: OperandSet) -> Iterator[tuple[Any, Any, Any]]:
    """Parts of the results in f64, what they should be, and the summed magnitudes of their terms; None for a copy."""
    (rows, columns), step = _indices(case.m, x.a), max(_CHECKED_ELEMENTS // (case.m * max(case.m, case.k)), 1)

    def widened(array: Any, first: int) -> Any:
        part = array[first : first + step]
        return part.astype(np.float64) if isinstance(part, np.ndarray) else part.double()

    for first in range(0, case.batch, step):
        features, out = widened(x.a, first), widened(x.out, first)
        if case.op == "backward":
            grad, square = widened(x.b, first), _square(features)
            square[:, rows, columns] = square[:, columns, rows] = grad[:, case.k :]
            yield widened(x.c, first), grad[:, : case.k], None
            yield out, square @ features, abs(square) @ abs(features)
        else:
            products, scale = ((each @ each.mT)[:, rows, columns] for each in (features, abs(features)))
            yield out[:, : case.k], features[:, 0], None
            yield out[:, case.k :], products, scale
