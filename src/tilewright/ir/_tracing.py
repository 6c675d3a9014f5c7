"""From a user's function to a kernel that targets take."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright import builder
from tilewright.builder import KernelTypeError, Machine, Program
from tilewright.ir._builder import Builder
from tilewright.ir._parameters import ArrayForm, ArrayParameter, ScalarParameter
from tilewright.ir._trace import KernelTrace
from tilewright.targets import launch
from tilewright.targets.simulator.target import Simulator
from tilewright.targets.target import CompiledTarget, Target

_MAX_ARGUMENT_BYTES = 4096  # that every GPU's launch takes


@dataclass(frozen=True, repr=False, kw_only=True)
class TracedKernel(launch.KernelSpec):
    """A kernel that is known by what it emitted.

    A function's name says nothing of its closure, or of what its source was in an earlier run. So a digest of the
    program is the only fact, and keys every cache.
    """

    label: str
    program: Program = field(compare=False)
    has_dynamic_array: bool

    @property
    def name(self) -> str:
        return self.label

    def generate(self, machine: Machine) -> Program:
        return self.program


def trace(
    function: Callable[..., Any],
    threads: int,
    parameters: Sequence[ArrayParameter | ScalarParameter],
    forms: Sequence[ArrayForm],
    target: Target,
    spare_bytes: int,
) -> TracedKernel:
    assert isinstance(target, CompiledTarget | Simulator)
    # Assemblers take few characters in a symbol, and keep some words for themselves.
    symbol = "tw_" + re.sub(r"\W", "_", function.__name__[:64], flags=re.ASCII)
    k = builder.Builder(target.machine, symbol, threads)
    state, remaining = KernelTrace(k, target.chip, threads, spare_bytes), iter(forms)
    body = state.scope
    arguments = [
        each.declare(state, next(remaining)) if isinstance(each, ArrayParameter) else each.declare(state)
        for each in parameters
    ]
    for thread in [k.thread] if state.is_gpu else k.range(0, threads):  # a CPU's work-items take turns
        if function(Builder(state, thread), *arguments) is not None:
            raise KernelTypeError(f"{function.__name__} returns something, but a kernel can only store to its arrays")
        state.close(body)
    if k.argument_bytes > _MAX_ARGUMENT_BYTES:
        raise KernelTypeError(f"the arguments of {function.__name__} take more than {_MAX_ARGUMENT_BYTES} bytes")
    program = k.finish()
    digest = hashlib.sha256(f"{program.module} {program.parameters} {program.shared_bytes}".encode()).hexdigest()
    label = function.__name__ if isinstance(target, Simulator) else symbol  # which only puts it in messages
    return TracedKernel(
        _emitted, (digest,), threads, label=label, program=program, has_dynamic_array=state.has_dynamic_array
    )


def _emitted() -> None:
    """Stands for the body of a kernel whose program exists already."""
