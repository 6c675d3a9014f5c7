"""What the planner asks of every kernel family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from tilewright.problem import Gemm
from tilewright.targets.chips import Chip
from tilewright.targets.launch import Schedule

ChipType = TypeVar("ChipType", bound=Chip)


class Instance(ABC, Generic[ChipType]):
    """A family's kernel with its tile chosen. Types and layouts come from the problem."""

    can_split: ClassVar[bool] = True
    takes_domains: ClassVar[bool] = False  # groups and triangles
    gathers: ClassVar[bool] = False  # whether its loader can gather the rows of groups
    decoding_site: ClassVar[str] = "in registers"  # where codes become values, as `explain` says it

    @property
    @abstractmethod
    def name(self) -> str:
        """Stable from release to release, since programs and tuning files hold it."""

    def has_compile_penalty(self, problem: Gemm) -> bool:
        """Whether it suits only a narrow range of sizes, so that each use is likely to cost a compile."""
        return False

    @abstractmethod
    def refusal(self, problem: Gemm, chip: ChipType) -> str | None:
        """Why it cannot compute the problem, or None if it can."""

    def is_batch_invariant(self, problem: Gemm, splits: int) -> bool:
        """Whether it sums in the one order that all such instances of a chip share, whatever M and the batch."""
        return False

    def split_choices(self, problem: Gemm, chip: ChipType) -> Sequence[int]:
        """The numbers of K slices that are worth estimating."""
        return (1,)

    @abstractmethod
    def seconds(self, problem: Gemm, chip: ChipType, splits: int) -> float:
        """The model's estimate."""

    @abstractmethod
    def schedule(self, problem: Gemm, chip: ChipType, splits: int) -> Schedule:
        """Slices beyond those that K can fill are left out."""
