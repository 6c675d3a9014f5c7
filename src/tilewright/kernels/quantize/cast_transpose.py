"""The cast for training in fp8: one pass over a matrix gives its codes, those of its transpose, and their scales.

wgmma reads fp8 only along K, and a layer's three products sum each tensor along both of its axes. Scales are those
of `quantize`. Powers of two would be cheaper, but round a block's outlier, and that shows in a language model's loss.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.arrays.dtypes import DType, e4m3, f32, i32, i64
from tilewright.arrays.view import ALIGNMENT
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.conversions import rounded
from tilewright.formats.format import Block
from tilewright.integers import ceil_div
from tilewright.kernels.quantize.bodies import scale_for
from tilewright.kernels.tensor import address_of
from tilewright.matrix import Matrix
from tilewright.targets.chips import Chip, Cpu
from tilewright.targets.launch import Argument, KernelSpec, Launch

TILE, PATCH = 128, 8  # a workgroup's square, and a work-item's
BY_ROW, BY_TILE = (1, TILE), (TILE, TILE)
SIDES = ("straight", "turned")
_ACROSS = TILE // PATCH  # patches
_THREADS = _ACROSS * _ACROSS
_PITCH = TILE + 4  # of the tables of maxima, whose rows then start in different banks
_SECONDS_A_VALUE = 1e-9  # on a CPU


@dataclass(frozen=True)
class Casting:
    dtype: DType
    blocks: tuple[Block | None, Block | None]  # that share a scale in each of the `SIDES`; None if it is not wanted


def casting(x: Matrix, config: Casting, results: Sequence[Matrix], chip: Chip) -> Launch:
    """`x` has aligned rows of whole patches. The results' rows are padded to whole tiles, with zeros."""
    (rows, columns), threads = x.shape, 1 if isinstance(chip, Cpu) else _THREADS
    arguments: dict[str, Argument] = {each.slot: address_of(each) for each in (x, *results)}
    arguments |= {"rows": rows, "columns": columns, "pitch": x.strides[0]}
    tiles, seconds = ceil_div(rows, TILE) * ceil_div(columns, TILE), rows * columns * _SECONDS_A_VALUE
    return Launch(KernelSpec(cast_transpose, (config,), threads), tiles, arguments, seconds=seconds)


class _Patch:
    """A warp's patches lie 4 down and 8 across, so that its stores fill 32-byte sectors along either axis."""

    def __init__(self, k: Builder, member: Value, dtype: DType) -> None:
        self.k, self.sizes = k, (k.argument("rows", i64), k.argument("columns", i64))
        self.tiles = [k.ceil_div(size, TILE) for size in self.sizes]
        self.tile = divmod(k.group.to(i64), self.tiles[1])
        warp, lane = divmod(member, 32)
        self.member, self.place = member, (warp // 2 * 4 + lane // 8, warp % 2 * 8 + lane % 8)
        self.corner = [tile * TILE + (place * PATCH).to(i64) for tile, place in zip(self.tile, self.place, strict=True)]
        self.rows = [self._load(k.pointer("x", dtype), self.corner[0] + row) for row in range(PATCH)]

    def _load(self, x: Pointer, row: Value) -> Value:
        """One that would lie outside reads the first, so that loads need no branch and overlap."""
        k, exists = self.k, (row < self.sizes[0]) & (self.corner[1] < self.sizes[1])
        offset = k.select(exists, row * k.argument("pitch", i64) + self.corner[1], 0)
        words = (x + offset).load(PATCH, align=ALIGNMENT).bitcast(i32)
        return (words & k.select(exists, k.constant(-1, i32), 0)).bitcast(x.dtype)

    def lines(self, side: int) -> list[Value]:
        """Its rows or its columns, in f32."""
        rows = [each.to(f32) for each in self.rows]
        return [self.k.vector([row[at] for row in rows]) for at in range(PATCH)] if side else rows


def cast_transpose(k: Builder, config: Casting) -> None:
    """Patches pool their largest magnitudes in shared memory, as integers: Inf is above every number, and NaN above it.

    On a CPU one thread takes the patches in turn, and reads each again out of the cache.
    """
    partial = [k.shared(f"maxima of {side} lines", i32, _ACROSS * _PITCH) for side in SIDES]
    of_lines = [k.shared(name, f32, 2 * TILE) for name in ("scales", "reciprocals")]
    of_patches, of_strips = k.shared("maxima of patches", i32, _THREADS), k.shared("maxima of strips", i32, _ACROSS)
    k.machine.await_earlier_kernels(k)
    held = _Patch(k, k.thread, config.dtype) if k.threads > 1 else None

    def members() -> Iterable[Value]:
        return (k.thread,) if held else k.range(0, _THREADS)

    def largest(values: Iterable[Value]) -> Value:
        return reduce(k.maximum, values)

    for member in members():
        patch = held or _Patch(k, member, config.dtype)
        magnitudes = [row.bitcast(i32) & int(i32.largest) for row in patch.lines(0)]
        maxima = k.vector([largest(row) for row in magnitudes]), largest(magnitudes)
        for side, block in enumerate(config.blocks):
            if block == BY_ROW:
                place = patch.place[1 - side] * _PITCH + patch.place[side] * PATCH
                (partial[side] + place).store(maxima[side], align=ALIGNMENT)
        if BY_TILE in config.blocks:
            (of_patches + member).store(largest(maxima[1]))
    k.barrier()
    for member in members():
        for side, block in enumerate(config.blocks):
            if block == BY_ROW:
                with k.when(member // TILE == side):
                    line = partial[side] + member % TILE
                    found = _scaling(largest((line + each * _PITCH).load() for each in range(_ACROSS)))
                    for table, value in zip(of_lines, found, strict=True):
                        (table + member).store(value)
        if BY_TILE in config.blocks:
            with k.when(member < _ACROSS):
                (of_strips + member).store(
                    largest((of_patches + member + at * _ACROSS).load() for at in range(_ACROSS))
                )
    k.barrier()
    for member in members():
        patch = held or _Patch(k, member, config.dtype)
        for side, block in enumerate(config.blocks):
            if block == BY_ROW:
                first = side * TILE + patch.place[side] * PATCH
                _encode(patch, side, block, *((table + first).load(PATCH, align=ALIGNMENT) for table in of_lines))
            elif block == BY_TILE:
                _encode(patch, side, block, *_scaling(largest(of_strips.load(_ACROSS, align=ALIGNMENT))))


def _scaling(maximum: Value) -> tuple[Value, Value]:
    scale = scale_for(maximum.bitcast(f32), e4m3.largest, f32)
    return scale, 1 / scale


def _encode(patch: _Patch, side: int, block: Block, scales: Value, reciprocals: Value) -> None:
    k = patch.k
    codes, of_scales = (
        k.pointer(SIDES[side], e4m3, writable=True),
        k.pointer(f"{SIDES[side]}.scale", f32, writable=True),
    )
    steps, step, leads = patch.tiles[1 - side], patch.tile[1 - side], patch.place[1 - side] == 0
    for at, values in enumerate(patch.lines(side)):
        with k.when((line := patch.corner[side] + at) < patch.sizes[side]):
            scaled = values * (reciprocals[at] if block == BY_ROW else reciprocals)
            (codes + line * steps * TILE + patch.corner[1 - side]).store(rounded(scaled, e4m3), align=PATCH)
            if block == BY_ROW:
                (of_scales + line * steps + step).store(scales[at], where=leads)
    if block == BY_TILE:
        (of_scales + patch.tile[side] * steps + step).store(scales, where=patch.member == 0)
