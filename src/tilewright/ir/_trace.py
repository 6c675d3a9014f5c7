"""One run of a kernel's function, and the blocks that are open in it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tilewright import builder
from tilewright.arrays.dtypes import DType
from tilewright.builder import KernelTypeError, MatrixInstruction
from tilewright.builder.fragments import fma_instruction
from tilewright.ir._source import refuse_jumps
from tilewright.targets.chips import Chip, Gpu


@dataclass(frozen=True, eq=False)
class Scope:
    """The kernel's body, or that of a branch or a loop. What is made in it ends with it."""

    trace: KernelTrace
    opener: str


class KernelTrace:
    def __init__(self, k: builder.Builder, chip: Chip, threads: int, spare_bytes: int) -> None:
        self._k, self._chip, self.threads = k, chip, threads
        self.is_gpu = isinstance(chip, Gpu)
        self.spare_bytes = spare_bytes  # to set aside for a shared array whose size comes with the launch
        self.has_dynamic_array = False
        self._open = [Scope(self, "kernel")]
        self._unopened: str | None = None

    @property
    def k(self) -> builder.Builder:
        if not self._open:
            raise KernelTypeError("this belongs to a kernel that has been traced already: use the present one's own")
        return self._k

    @property
    def scope(self) -> Scope:
        return self._open[-1]

    def admit(self, scope: Scope, what: object) -> None:
        """Refuse to use what some work-items may never have made."""
        if scope.trace is not self or not self._open:
            raise KernelTypeError(f"{what!r} belongs to another kernel, or to an earlier trace of this one")
        if scope not in self._open:
            raise KernelTypeError(
                f"{what!r} was made in a {scope.opener} block that has ended: "
                "make a k.variable before the block, and set its .value inside"
            )

    @contextmanager
    def nested(self, opener: str) -> Iterator[None]:
        scope = Scope(self, opener)
        self._open.append(scope)
        yield
        self.close(scope)

    def statement(self, opener: str, flow: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """A branch or a loop for a `with` statement, which must follow at once."""
        refuse_jumps(opener)
        self._require_opened()
        self._unopened = opener

        @contextmanager
        def block() -> Iterator[None]:
            self._unopened = None
            with self.nested(opener), flow:
                yield

        return block()

    def _require_opened(self) -> None:
        if self._unopened:
            raise KernelTypeError(
                f"{self._unopened} was called, but opened no block: write `with {self._unopened}(...):`"
            )

    def close(self, scope: Scope) -> None:
        self._require_opened()
        if (last := self._open.pop()) is not scope:
            raise KernelTypeError(f"Python's `break` or `return` left a {last.opener} block: use k.loop_while")

    def require_waves(self, what: str) -> None:
        machine = self.k.machine
        if not self.is_gpu:
            raise KernelTypeError(f"{what} needs a GPU's waves, which {machine.name} lacks: use target='sim:sm_80'")
        if self.threads % machine.wave_size:
            raise KernelTypeError(
                f"{what} needs whole waves: on {machine.name}, threads must be a multiple of {machine.wave_size}, "
                f"not {self.threads}"
            )

    def instruction_for(self, dtype: DType) -> MatrixInstruction | None:
        """The chip's matrix instruction; for f32 and f64, plain FMAs where it has none."""
        assert isinstance(self._chip, Gpu)
        found = self._chip.instruction_for(dtype)
        if found is None and dtype.bits >= 32:
            return fma_instruction(dtype, self._chip.wave_size, 4, self._chip.fma_rate)
        return found
