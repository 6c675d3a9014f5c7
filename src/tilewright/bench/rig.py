"""What the benchmark needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tilewright.arrays.dtypes import DType
from tilewright.bench.case import Case
from tilewright.bench.operands import Contender, OperandSet
from tilewright.bench.timing import Timer
from tilewright.targets.target import Target


class Rig(ABC):
    """A device, with the arrays, the peers and the clock that go with it."""

    target: Target
    target_option: str | None = None  # what `matmul` must be told, where the arrays do not imply the target
    block_seconds: float | None = None  # of each block of a race, where it is not the usual
    has_torch = True  # among its peers
    graphs = False  # whether timers replay CUDA graphs, which leave out the host's time
    alignment: ClassVar[int]  # bytes, of a fresh allocation

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware, and the versions of the peers."""

    def caveat(self) -> str | None:
        """What a reader must know of the peers."""
        return None

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def random(self, count: int, dtype: DType) -> Any:
        """A flat, aligned array of standard normal numbers, or of integers from all of i8, the same every run."""

    def wait(self) -> None:  # noqa: B027
        """For the whole device, since a kernel may go to any stream."""

    def lacks(self, dtype: DType) -> str | None:
        """Why there can be no arrays of a type, if so."""
        return None

    def set_count(self, set_bytes: int) -> int:
        """How many sets of operands the timed calls take in turn."""
        return 1

    @abstractmethod
    def peers(self, case: Case, math: str = "default") -> dict[str, Contender]:
        """The most direct first. Those for 8-bit types may refuse a layout or a size when they are called."""

    def vendor_peers(self, peer: Contender, suffix: str = "") -> dict[str, Contender]:
        """A call of torch, once for each of the vendor's libraries that may lie behind it, and named for that."""
        return {f"torch{suffix}": peer}

    @abstractmethod
    def timers(self, contenders: Sequence[Contender], sets: Sequence[OperandSet]) -> list[Timer]:
        """One for each contender, warmed up, and all on the same terms."""
