"""Handing out the runs of a batch of matrices' rows: one to each work-item of a GPU, and a tile to a CPU's thread."""

from collections.abc import Callable, Hashable, Iterator
from math import prod

from tilewright.arrays.dtypes import i64
from tilewright.builder import Builder, Value
from tilewright.integers import ceil_div
from tilewright.kernels.operands import batch_arguments, batch_coordinates
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import Argument, KernelSpec, Launch

_THREADS, _CPU_RUNS, _CPU_SECONDS_A_RUN = 256, 4096, 1e-8


def each_run(k: Builder, batch_rank: int) -> Iterator[tuple[list[Value], Value, Value]]:
    """A matrix, a line of it, and a place in that. Neighbouring work-items have neighbouring places."""
    rest, across = divmod(k.group, k.argument("across"))
    matrix, down = divmod(rest, k.argument("down"))
    batch, lines, places = batch_coordinates(matrix, batch_rank), k.argument("lines", i64), k.argument("places", i64)
    tall, wide = k.argument("tall"), k.argument("wide")
    top, left = down.to(i64) * tall.to(i64), across.to(i64) * wide.to(i64)
    k.machine.await_earlier_kernels(k)
    if k.threads == 1:
        for line in k.range(top, k.minimum(top + tall, lines)):
            for place in k.range(left, k.minimum(left + wide, places)):
                yield batch, line, place
        return
    row, column = divmod(k.thread, wide)
    line, place = top + row.to(i64), left + column.to(i64)
    with k.when((row < tall) & (line < lines) & (place < places)):
        yield batch, line, place


def run_launch(
    body: Callable[..., None],
    facts: tuple[Hashable, ...],
    shape: tuple[int, ...],
    arguments: dict[str, Argument],
    chip: Chip,
) -> Launch:
    """`shape` has the batch, the lines and the places. The batch's rank is the body's last fact."""
    (*batch, lines, places), is_cpu = shape, isinstance(chip, Cpu)
    wide = min(places, _THREADS)
    tall = (_CPU_RUNS if is_cpu else _THREADS) // wide
    down, across = ceil_div(lines, tall), ceil_div(places, wide)
    sizes = {"lines": lines, "places": places, "tall": tall, "wide": wide, "down": down, "across": across}
    kernel = KernelSpec(body, (*facts, len(batch)), 1 if is_cpu else _THREADS)
    seconds = prod(shape) * _CPU_SECONDS_A_RUN
    return Launch(kernel, prod(batch) * down * across, arguments | sizes | batch_arguments(batch), seconds=seconds)
