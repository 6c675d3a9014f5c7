"""What both directions do on a CPU besides multiplying: copying lines, and fetching the next sample meanwhile."""

from collections.abc import Iterable, Mapping

from tilewright.arrays.dtypes import DType, u8
from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.cpu.runs import CACHE_LINE, sweep
from tilewright.kernels.interaction.problem import InteractionForm, Sample
from tilewright.kernels.tensor import Index, Tensor
from tilewright.matrix import Access

_AHEAD_BYTES = 4096  # at least, so that small samples too are asked for a memory latency before their use
_FETCHED_BYTES = 256 << 10  # at most: a larger sample would leave the cache again, and is bound by arithmetic anyway


def scratch(k: Builder, name: str, dtype: DType, rows: int, pitch: int) -> Tensor:
    """A matrix of zeros. Tiles overhang what is copied into it, and stray subnormals there would slow them down."""
    origin = k.shared(name, dtype, round_up(rows * pitch, CACHE_LINE), align=CACHE_LINE)
    for first in k.range(0, rows * pitch, CACHE_LINE // dtype.size):
        (origin + first).store(k.constant(0, dtype, CACHE_LINE // dtype.size))
    return Tensor(origin, Access(dtype, pitch, 1, row_major=True), pitch, 1)


def my_share(k: Builder, places: int) -> Iterable[Value]:
    """This workgroup's run of the batch, which is counted in `places` for each sample."""
    share = k.argument("share")
    return k.range(k.group * share, k.minimum((k.group + 1) * share, k.argument("samples") * places))


def read(source: Tensor, column: Index, width: int, dtype: DType, left: Value | None) -> Value:
    """Neighbours in the first row. If only `left` of them exist, the others are zero."""
    k = source.origin.k
    if source.access.column_stride == 1:
        return source.read(0, column, width, dtype, left)
    gathered = k.shared("gathered", source.access.dtype, width)
    gathered.store(k.constant(0, gathered.dtype, width))
    for step in k.range(0, width if left is None else k.minimum(left, width)):
        (gathered + step).store(source.at(0, column + step).load())
    return gathered.load(width).to(dtype)


def write(target: Tensor, column: Index, values: Value, left: Value | None) -> None:
    """Round and store neighbours in the first row, or only the first `left` of them."""
    k, rounded = values.k, values.to(target.access.dtype)
    if target.access.column_stride != 1:
        (scattered := k.shared("scattered", rounded.dtype, rounded.width)).store(rounded)
        for step in k.range(0, rounded.width if left is None else left):
            target.at(0, column + step).store((scattered + step).load())
    elif left is None:
        target.at(0, column).store(rounded)
    else:
        target.at(0, column).store_first(rounded, left)


def copy(target: Tensor, source: Tensor, count: Index, width: int) -> None:
    """From one first row to another."""
    k, dtype = source.origin.k, source.access.dtype
    sweep(k, count, width, lambda first, left: write(target, first, read(source, first, width, dtype, left), left))


class Lookahead:
    """Asks for a later sample's memory in many small steps, so that its misses hide behind this one's arithmetic."""

    def __init__(self, form: InteractionForm, number: Value, counts: Mapping[str, int], steps: int) -> None:
        """`counts` are the elements of each array in one sample."""
        k, total = number.k, max(sum(counts.values()) * form.dtype.size, 1)
        later = Sample(form, number + ceil_div(_AHEAD_BYTES, total))
        self._step = k.variable(k.index(0))
        self._streams = [
            (later[name].origin.cast(u8), ceil_div(count * form.dtype.size, max(steps, 1)))
            for name, count in counts.items()
            if total <= _FETCHED_BYTES and _has_no_gaps(later[name].access)
        ]

    def step(self) -> None:
        for start, stride in self._streams:
            for offset in range(0, stride, CACHE_LINE):
                (start + self._step.value * stride + offset).prefetch(level=2)
        self._step.value += 1


def _has_no_gaps(access: Access) -> bool:
    return access.column_stride == 1 and access.row_stride is not None
