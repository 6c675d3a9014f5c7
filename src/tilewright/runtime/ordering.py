"""A product whose weight has its K in another order: the activations are gathered into the workspace first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

from tilewright.arrays.view import ALIGNMENT
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.weights.gather import gathering
from tilewright.matrix import Matrix
from tilewright.problem import Gemm
from tilewright.targets.chips import Chip
from tilewright.targets.launch import WORKSPACE, Schedule

GATHERED_BYTES = 32 << 20  # at a time, which leaves as much again for partial sums
_TILE_ROWS = 256  # a part is made of whole tiles


def _activations(problem: Gemm) -> Matrix:
    """With K last. A matrix that the batch repeats is there once."""
    x = problem.b.transposed if problem.a.order else problem.a
    batch = (size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides, strict=False))
    return replace(x, shape=(*batch, *x.shape[-2:]))


def _copy(x: Matrix, offset: int = 0) -> Matrix:
    return Matrix.padded(WORKSPACE, x.dtype, x.shape, ALIGNMENT, offset)


def _bytes(copy: Matrix) -> int:
    return prod(copy.shape[:-1]) * copy.strides[-2] * copy.dtype.size


def parts(problem: Gemm) -> Iterator[Gemm]:
    """Cut along the activations' outermost axes until each part's fit the workspace, or are a single row."""
    x = _activations(problem)
    size, axes = _bytes(_copy(x)), (axis for axis, count in enumerate(x.shape[:-1]) if count > 1)
    if size <= GATHERED_BYTES or (axis := next(axes, None)) is None:
        yield problem
        return
    count = x.shape[axis]
    most = max(GATHERED_BYTES // (size // count), 1)
    grain = _TILE_ROWS if axis == len(x.shape) - 2 and most >= _TILE_ROWS else 1
    pieces = ceil_div(count, most - most % grain)
    step = round_up(ceil_div(count, pieces), grain)
    axis = axis if axis < len(x.shape) - 2 else -1 if problem.a.order else -2
    for piece in range(pieces):
        yield from parts(problem.part(axis, piece * step, min((piece + 1) * step, count)))


def gathered(part: Gemm, offset: int = 0) -> Gemm:
    """The product of the copy, which lies from `offset` on in the workspace."""
    copy = _copy(_activations(part), offset)
    copy = copy.broadcast((*part.batch_shape, *copy.shape[-2:])).settled()
    if part.a.order:
        return replace(part, a=replace(part.a, order=None), b=copy.transposed)
    return replace(part, a=copy, b=replace(part.b, order=None))


def schedule(problem: Gemm, product: Callable[[Gemm], Schedule], chip: Chip) -> Schedule:
    """Each part's copy, followed by the product's own schedule on it."""
    order, schedules = problem.a.order or problem.b.order, list[Schedule]()
    assert order is not None
    for part in parts(problem):
        offset = round_up(product(gathered(part)).workspace_bytes, 256)  # what it borrows for itself comes first
        copy = _copy(x := _activations(part), offset)
        schedules += (
            Schedule((gathering(x, order, copy, chip),), offset + _bytes(copy)),
            product(gathered(part, offset)),
        )
    return Schedule.of(*schedules)
