"""Two kernels: one takes scales from the largest magnitudes of blocks, and one encodes values under known scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.arrays.dtypes import DType, e4m3, e8m0, f16, f32, f64, i8, i16, i32, i64, u8
from tilewright.arrays.view import ALIGNMENT
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.conversions import rounded
from tilewright.formats.format import Block
from tilewright.kernels.quantize.cells import Cell, PatchRun, ThreadTile
from tilewright.kernels.quantize.levels import nearest_code
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access

_BITS = {16: i16, 32: i32, 64: i64}


@dataclass(frozen=True)
class ScaleFinding:
    """What `find_scales` is specialised on."""

    x: Access
    scale: Access
    data: Access | None  # None if another launch writes the codes
    largest: float | None  # of the codes. None if cells are parts of blocks, whose maxima are stored in place of scales
    patch: ThreadTile
    blocks: Block  # down and across one cell
    batch_rank: int


def find_scales(k: Builder, config: ScaleFinding) -> None:
    """A partition finds the largest magnitude of each block in its cell, and then encodes the cell out of the cache.

    Magnitudes are compared as integers, which puts Inf above every number and NaN above that.
    """
    patch, (stacked, across), rank = config.patch, config.blocks, config.batch_rank
    x, scales = Tensor.argument(k, "x", config.x, rank), Tensor.argument(k, "scale", config.scale, rank, writable=True)
    data = config.data and Tensor.argument(k, "data", config.data, rank, writable=True)
    dtype, bits = f64 if config.x.dtype is f64 else f32, _BITS[config.x.dtype.bits]
    tall, wide = patch.rows // stacked, patch.width // across  # how much of a patch lies in one block

    def quantize(cell: Cell) -> None:
        source, seen = cell.of(x), [k.variable(k.constant(0, bits, patch.width)) for _ in range(stacked)]

        def measure(runs: Sequence[PatchRun]) -> None:
            for run in runs:
                largest = seen[run.place // tall]
                largest.value = k.maximum(largest.value, load_run(source, run, patch).bitcast(bits) & int(bits.largest))

        cell.sweep(measure)
        own = k.vector([_fold(each.value, wide) for each in seen]).bitcast(config.x.dtype).to(dtype)
        maxima = cell.partition_maximum(own.bitcast(_BITS[dtype.bits])).bitcast(dtype)
        found = maxima if config.largest is None else scale_for(maxima, config.largest, config.scale.dtype)
        by_row = [found[first : first + across] for first in range(0, found.width, across)]

        corner = scales.matrix(cell.batch).starting_at(cell.position[0] * stacked, cell.position[1] * across)
        left = k.ceil_div(cell.length, wide) if patch.ragged and across > 1 else None
        for row, each in enumerate(by_row):
            with k.when(cell.leads & (cell.height > row * tall) if row else cell.leads):
                _store(corner.at(row, 0), each, left, patch)

        if data:
            target, divisors = cell.of(data), [each.to(dtype).repeat(wide) for each in by_row]

            def encode(runs: Sequence[PatchRun]) -> None:
                values = [load_run(source, run, patch).to(dtype) for run in runs]
                _encode(target, runs, values, [divisors[run.place // tall] for run in runs], found.dtype, patch)

            cell.sweep(encode)

    k.machine.await_earlier_kernels(k)
    for cell in Cell.each(k, patch, rank, parted=config.largest is None):
        quantize(cell)


def encode_values(k: Builder, x_access: Access, data_access: Access, patch: ThreadTile, batch_rank: int) -> None:
    """With scales and zero points that an earlier launch has found. e4m3 scales come with one for the tensor."""
    x = Tensor.argument(k, "x", x_access, batch_rank)
    data = Tensor.argument(k, "data", data_access, batch_rank, writable=True)
    assert data_access.scale
    dtype, kind = f64 if x_access.dtype is f64 else f32, data_access.scale.dtype

    def encode(cell: Cell) -> None:
        source, target = cell.of(x), cell.of(data)

        def visit(runs: Sequence[PatchRun]) -> None:
            values = [load_run(source, run, patch).to(dtype) for run in runs]
            scales, *zeros = (
                [each.read(run.row, run.column, patch.width, dtype, run.left) for run in runs]
                for each in target.qparams
            )
            if kind is e4m3:
                scales = [each * k.pointer("tensor_scale", f32).load().to(dtype) for each in scales]
            _encode(target, runs, values, scales, kind, patch, *zeros)

        cell.sweep(visit)

    k.machine.await_earlier_kernels(k)
    for cell in Cell.each(k, patch, batch_rank):
        encode(cell)


def _fold(magnitudes: Value, count: int) -> Value:
    """The largest of each `count` neighbours."""
    while count > 1:
        count //= 2
        halves = ([at for at in range(magnitudes.width) if at // count % 2 == half] for half in (0, 1))
        magnitudes = reduce(magnitudes.k.maximum, map(magnitudes.shuffle, halves))
    return magnitudes


def smallest_scale(dtype: DType) -> float:
    """So that a block of zeros divides to zeros. Its reciprocal is a finite f32."""
    return {e8m0: 2.0**-127, f16: 2.0**-24}.get(dtype, 2.0**-126)


def scale_for(maxima: Value, largest: float, scale_dtype: DType) -> Value:
    k, dtype = maxima.k, maxima.dtype
    if scale_dtype is e8m0:
        shift = e8m0.exponent_bias - dtype.exponent_bias - math.floor(math.log2(largest))
        exponent = (maxima.bitcast(_BITS[dtype.bits]) >> dtype.fraction_bits).to(i32) + shift
        code = k.minimum(k.maximum(exponent, 0), e8m0.largest_code)
        return k.select(maxima < math.inf, code, e8m0.largest_code + 1).to(u8).bitcast(e8m0)
    scale = k.maximum((maxima / largest).to(f32), smallest_scale(scale_dtype))
    return k.select(scale <= scale_dtype.largest, scale, math.nan).to(scale_dtype)


def _quotient(values: Value, scales: Value, scale_dtype: DType) -> Value:
    """As IEEE division gives it, wherever that is large enough for a code other than zero."""
    k = values.k
    if scale_dtype is e8m0:  # a power of two has an exact reciprocal
        return values * (1 / scales)
    if k.threads == 1 or values.dtype is f64:
        return values / scales
    # A GPU divides with a reciprocal, a correction and a branch for each value, and is then slower than its memory.
    # Here values share the reciprocal, and tiny ones are lifted so that the remainder does not underflow.
    lift = k.select(scales < 2.0**-64, k.constant(2.0**64, f32), 1.0)
    values, scales = values * lift, scales * lift
    reciprocal = 1 / scales
    estimate = values * reciprocal
    return k.fma(-k.fma(estimate, scales, -values), reciprocal, estimate)


def _encode(
    data: Tensor,
    runs: Sequence[PatchRun],
    values: Sequence[Value],
    scales: Sequence[Value],
    kind: DType,
    patch: ThreadTile,
    zeros: Sequence[Value] = (),
) -> None:
    """Store the codes of a patch, for scales of that `kind`. Where rows pair up in bytes, a patch is one run wide."""
    k, (tall, wide), dtype = data.origin.k, data.access.block, data.access.dtype.plain

    def codes(at: int) -> Value:
        if data.access.needs_decoder:
            return nearest_code(values[at] / scales[at], data.access.dtype, zeros[at] if zeros else 0)
        quotient = _quotient(values[at], scales[at], kind)
        return rounded(k.maximum(quotient, -i8.largest) if dtype is i8 else quotient, dtype)

    for at in range(0, len(runs), tall):
        with k.when(runs[at].exists):
            stored, left = codes(at), runs[at].left
            if tall == 2:
                stored = _paired(stored, codes(at + 1)).bitcast(data.access.dtype)
            elif wide == 2:
                stored = _paired(stored[::2], stored[1::2]).bitcast(data.access.dtype)
            _store(data.at(runs[at].row, runs[at].column), stored, None if left is None else left // wide, patch)


def _paired(firsts: Value, seconds: Value) -> Value:
    return firsts.bitcast(u8) | seconds.bitcast(u8) << 4


def load_run(tensor: Tensor, run: PatchRun, patch: ThreadTile) -> Value:
    """Values past the end of the row are zero."""
    k, access, count, start = run.row.k, tensor.access, patch.width, tensor.at(run.row, run.column)
    exists = None if run.left is None else k.constant(range(count), i32) < run.left.to(i32)
    if access.column_stride == 1 and (exists is None or k.threads == 1):  # a GPU has no masked vector loads
        return start.load(count, align=min(count, access.vector) * access.dtype.size, where=exists)
    wanted = [None] * count if exists is None else list(exists)
    return k.vector([(start + at * tensor.column_stride).load(where=each) for at, each in enumerate(wanted)])


def _store(place: Pointer, values: Value, left: Value | None, patch: ThreadTile) -> None:
    """Into an array that was made for the result, where rows of whole runs keep every run aligned."""
    align = 0 if patch.ragged else min(values.width * values.dtype.size, ALIGNMENT)
    place.store(values, align=align) if left is None else place.store_first(values, left, align=align)
