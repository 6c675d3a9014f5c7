"""The two kernels: one finds the scales of blocks, and the other converts values with scales that are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.arrays.dtypes import DType, e2m1x2, e8m0, f32, f64, i8, i16, i32, i64, u8
from tilewright.arrays.view import ALIGNMENT
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.conversions import rounded, unpack
from tilewright.formats.format import Block
from tilewright.kernels.quantize.cells import Cell, PatchRun, ThreadTile
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access

_BITS = {16: i16, 32: i32, 64: i64}


@dataclass(frozen=True)
class ScaleSearch:
    """What `find_scales` is specialised on."""

    x: Access
    scale: Access
    data: Access | None  # None if another launch writes the codes
    element: DType | None  # None if cells are parts of blocks, whose maxima are stored in place of scales
    patch: ThreadTile
    blocks: Block  # down and across one cell
    batch_rank: int


def find_scales(k: Builder, config: ScaleSearch) -> None:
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
                largest.value = k.maximum(largest.value, _load(source, run, patch).bitcast(bits) & int(bits.largest))

        cell.sweep(measure)
        own = k.vector([_fold(each.value, wide) for each in seen]).bitcast(config.x.dtype).to(dtype)
        maxima = cell.partition_maximum(own.bitcast(_BITS[dtype.bits])).bitcast(dtype)
        found = maxima if config.element is None else _scale_for(maxima, config.element, config.scale.dtype)
        by_row = [found[first : first + across] for first in range(0, found.width, across)]

        corner = scales.matrix(cell.batch).starting_at(cell.position[0] * stacked, cell.position[1] * across)
        left = k.ceil_div(cell.length, wide) if patch.ragged and across > 1 else None
        for row, each in enumerate(by_row):
            with k.when(cell.leads & (cell.height > row * tall) if row else cell.leads):
                _store(corner.at(row, 0), each, left, patch)

        if data:
            target, divisors = cell.of(data), [each.to(dtype).repeat(wide) for each in by_row]

            def encode(runs: Sequence[PatchRun]) -> None:
                values = [_load(source, run, patch).to(dtype) for run in runs]
                _encode(target, runs, values, [divisors[run.place // tall] for run in runs], found.dtype, patch)

            cell.sweep(encode)

    k.machine.await_earlier_kernels(k)
    for cell in Cell.each(k, patch, rank, parted=config.element is None):
        quantize(cell)


def recode(k: Builder, source_access: Access, target_access: Access, patch: ThreadTile, batch_rank: int) -> None:
    """Copy values from codes to plain numbers or the other way. The side that has the codes has the scales."""
    sources = Tensor.argument(k, "source", source_access, batch_rank)
    targets = Tensor.argument(k, "target", target_access, batch_rank, writable=True)
    scale_access = source_access.scale or target_access.scale
    assert scale_access
    dtype = f64 if f64 in (source_access.dtype, target_access.dtype, scale_access.dtype) else f32

    def copy(cell: Cell) -> None:
        source, target = cell.of(sources), cell.of(targets)

        def visit(runs: Sequence[PatchRun]) -> None:
            scale = source.scale or target.scale
            assert scale
            values = [_load(source, run, patch).to(dtype) for run in runs]
            scales = [scale.read(run.row, run.column, patch.width, dtype, run.left) for run in runs]
            if target.scale:
                _encode(target, runs, values, scales, scale.access.dtype, patch)
            else:
                for run, code, factor in zip(runs, values, scales, strict=True):
                    with k.when(run.exists):
                        _store(target.at(run.row, run.column), (code * factor).to(target_access.dtype), run.left, patch)

        cell.sweep(visit)

    k.machine.await_earlier_kernels(k)
    for cell in Cell.each(k, patch, batch_rank):
        copy(cell)


def _fold(magnitudes: Value, count: int) -> Value:
    """The largest of each `count` neighbours."""
    while count > 1:
        count //= 2
        halves = ([at for at in range(magnitudes.width) if at // count % 2 == half] for half in (0, 1))
        magnitudes = reduce(magnitudes.k.maximum, map(magnitudes.shuffle, halves))
    return magnitudes


def _scale_for(maxima: Value, element: DType, scale_dtype: DType) -> Value:
    """The smallest scale is the smallest normal f32, or e8m0's own, so that a block of zeros divides to zeros."""
    k, dtype = maxima.k, maxima.dtype
    if scale_dtype is e8m0:
        shift = e8m0.exponent_bias - dtype.exponent_bias - math.floor(math.log2(element.largest))
        exponent = (maxima.bitcast(_BITS[dtype.bits]) >> dtype.fraction_bits).to(i32) + shift
        code = k.minimum(k.maximum(exponent, 0), e8m0.largest_code)
        return k.select(maxima < math.inf, code, e8m0.largest_code + 1).to(u8).bitcast(e8m0)
    scale = k.maximum((maxima / element.largest).to(f32), 2.0 ** (1 - f32.exponent_bias))
    return k.select(scale < math.inf, scale, math.nan)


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
) -> None:
    """Store the codes of a patch, for scales of that `kind`. Where rows pair up in bytes, a patch is one run wide."""
    k, (tall, wide), dtype = data.origin.k, data.access.block, data.access.dtype.plain

    def codes(at: int) -> Value:
        quotient = _quotient(values[at], scales[at], kind)
        return rounded(k.maximum(quotient, -i8.largest) if dtype is i8 else quotient, dtype)

    for at in range(0, len(runs), tall):
        with k.when(runs[at].exists):
            stored, left = codes(at), runs[at].left
            if tall == 2:
                stored = _paired(stored, codes(at + 1))
            elif wide == 2:
                stored = _paired(stored[::2], stored[1::2])
            _store(data.at(runs[at].row, runs[at].column), stored, None if left is None else left // wide, patch)


def _paired(firsts: Value, seconds: Value) -> Value:
    return (firsts.bitcast(u8) | seconds.bitcast(u8) << 4).bitcast(e2m1x2)


def _load(tensor: Tensor, run: PatchRun, patch: ThreadTile) -> Value:
    """A run's values, unpacked but not scaled. Those past the end of the row are zero."""
    k, access, (tall, wide) = run.row.k, tensor.access, tensor.access.block
    count, start = patch.width // wide, tensor.at(run.row, run.column)
    exists = None if run.left is None else k.constant(range(count), i32) < (run.left // wide).to(i32)
    if access.column_stride == 1:
        elements = start.load(count, align=min(count, access.vector) * access.dtype.size, where=exists)
    else:
        wanted = [None] * count if exists is None else list(exists)
        elements = k.vector([(start + at * tensor.column_stride).load(where=each) for at, each in enumerate(wanted)])
    if access.dtype is not e2m1x2:
        return elements
    is_second = run.row.to(i32) if tall == 2 else k.constant(range(patch.width), i32)  # cells start on even rows
    return unpack(elements.repeat(wide), is_second & 1)


def _store(place: Pointer, values: Value, left: Value | None, patch: ThreadTile) -> None:
    """Into an array that was made for the result, where rows of whole runs keep every run aligned."""
    align = 0 if patch.ragged else min(values.width * values.dtype.size, ALIGNMENT)
    place.store(values, align=align) if left is None else place.store_first(values, left, align=align)
