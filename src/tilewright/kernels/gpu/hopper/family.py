"""What Hopper's families share: a mainloop policy for the types, and factors repacked where TMA cannot reach them."""

from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, TypeVar, cast

from tilewright.kernels.gpu.hopper.maps import MAX_BATCH_RANK, MAX_RAGGED_LINES
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy, policy_for, policy_of
from tilewright.kernels.gpu.hopper.repacking import Factors, Repacking
from tilewright.kernels.instance import Instance
from tilewright.problem import Form, Gemm, K
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Schedule

_Method = TypeVar("_Method", bound=Callable[..., Any])


def for_each_form(method: _Method) -> _Method:
    """An instance's parts do not depend on the sizes, so each new size finds them made."""
    return cast(_Method, lru_cache(4096)(method))


def bytes_moved(problem: Gemm, factors: Factors) -> int:
    return sum(each.distinct_bytes for each in (*factors[0], *factors[1], problem.out, *problem.inputs))


@lru_cache(16)
def repacking_for(problem: Gemm, swapped: bool) -> Repacking:
    return Repacking(problem, left=int(swapped))


def _grouping_refusal(problem: Gemm, policy: MainloopPolicy) -> str | None:
    form = problem.form
    assert form.groups is not None
    if (problem.m, problem.n, problem.k)[form.groups.axis] > MAX_RAGGED_LINES:
        return f"TMA follows groups through at most {MAX_RAGGED_LINES} lines"
    if policy.parts > 1:
        return "it takes groups of real factors"
    lie_right = [policy.is_k_major(each) == (form.groups.axis != K) for each in (form.a, form.b.transposed)]
    if not all(lie_right if form.groups.axis == K else [lie_right[form.groups.axis]]):
        return "TMA cannot start a group inside a line"
    return None


class HopperInstance(Instance[Gpu]):
    decodes: ClassVar[bool] = False
    takes_domains = True

    @property
    @abstractmethod
    def is_swapped(self) -> bool:
        """Whether b is the left operand."""

    @abstractmethod
    def tile_refusal(self, problem: Gemm, policy: MainloopPolicy) -> str | None: ...

    @abstractmethod
    def mapped_seconds(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> float: ...

    @abstractmethod
    def mapped_schedule(self, problem: Gemm, factors: Factors, chip: Gpu, splits: int) -> Schedule: ...

    def policy(self, form: Form) -> MainloopPolicy:
        return policy_of(form)

    def refusal(self, problem: Gemm, chip: Gpu) -> str | None:
        policy = policy_for(problem.form)
        if isinstance(policy, str):
            return policy
        if policy.decodes != self.decodes:
            return "it is for quantised weights by f16 or bf16" if self.decodes else "it does not decode weights"
        if problem.k == 0:
            return "there is nothing to multiply"
        if len(problem.batch_shape) > MAX_BATCH_RANK:
            return f"TMA follows at most {MAX_BATCH_RANK} batch dimensions that cannot be merged"
        if problem.is_indirect:
            return "TMA cannot follow a table of addresses"
        if problem.groups and (reason := _grouping_refusal(problem, policy)):
            return reason
        return self.tile_refusal(problem, policy) or repacking_for(problem, self.is_swapped).refusal

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        """wgmma adds up 16 products of 16 bits at a time, exactly as mma.sync does. Integers add in any order."""
        policy = policy_of(problem.form)
        return splits == 1 and not policy.promotes and (policy.size == 2 or problem.form.accumulator.is_integer)

    def seconds(self, problem: Gemm, chip: Gpu, splits: int) -> float:
        repacking = repacking_for(problem, self.is_swapped)
        return repacking.seconds(chip) + self.mapped_seconds(problem, repacking.pieces, chip, splits)

    def schedule(self, problem: Gemm, chip: Gpu, splits: int) -> Schedule:
        repacking = repacking_for(problem, self.is_swapped)
        return repacking.schedule(lambda part, factors: self.mapped_schedule(part, factors, chip, splits), chip)
