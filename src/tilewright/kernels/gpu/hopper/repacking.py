"""Operand repacking: getting a product's factors to where TMA reaches them, typed and turned as wgmma needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

from tilewright.arrays.dtypes import f32, tf32
from tilewright.integers import round_up
from tilewright.kernels.gpu.hopper import fallback
from tilewright.kernels.gpu.hopper.maps import can_map
from tilewright.kernels.gpu.hopper.policy import Staging, policy_of
from tilewright.kernels.gpu.repack import Copy
from tilewright.matrix import Matrix
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import COUNTERS, Address, Schedule

CHUNK_BYTES = 1 << 30  # a product that needs more copied is done in parts
_LAUNCH_SECONDS = 1.6e-6  # the device takes 1.3; the rest settles ties, since each launch costs the host too
_PASSES = 1.05
_LONG_BYTES = 14 << 20  # of a product's larger factor, from which on a copy of the other may pay

Pieces = tuple[Matrix, ...]  # the pieces of a, or of b transposed and then of its dual, as TMA finds them
Factors = tuple[Pieces, Pieces]
Product = Callable[[Gemm, Factors], Schedule]


class _Factor:
    """a, or b transposed, and the copy of it that is needed, if any."""

    def __init__(self, matrix: Matrix, staging: Staging, k_major: bool, is_moved: bool) -> None:
        self.matrix, self._k_major = matrix, k_major
        self._lines = _as_real(matrix if k_major else matrix.transposed, k_major and not staging.by_lanes)
        is_read_as_it_is = self._lines.dtype is (f32 if staging.dtype is tf32 else staging.dtype)
        in_place = is_read_as_it_is and staging.pieces == 1 and self._lines.strides[-1] == 1 and can_map(self._lines)
        in_place = in_place and not is_moved
        self.copy = None if in_place else Copy(self._lines, staging.dtype, staging.pieces)
        if in_place:  # TMA then rounds f32 to tf32, and so keeps a NaN that wgmma would cut short to Inf
            self._lines = replace(self._lines, dtype=staging.dtype)

    def pieces(self, offset: int) -> Pieces:
        pieces = self.copy.pieces(offset) if self.copy else (self._lines,)
        if len(pieces[0].shape) > len(self.matrix.shape):
            pieces = tuple(map(_rows_joined, pieces))
        return pieces if self._k_major else tuple(each.transposed for each in pieces)


def _as_real(lines: Matrix, two_lines_each: bool) -> Matrix:
    """Complex lines as real ones that are twice as long, or each as a little matrix with a line for either part."""
    if not lines.dtype.is_complex:
        return lines
    (*shape, columns), (*strides, step) = lines.shape, [2 * stride for stride in lines.strides]
    sizes, steps = ((2, columns), (1, step)) if two_lines_each else ((2 * columns,), (1,))
    return replace(lines, dtype=lines.dtype.part, shape=(*shape, *sizes), strides=(*strides, *steps))


def _rows_joined(piece: Matrix) -> Matrix:
    shape = (*piece.shape[:-3], prod(piece.shape[-3:-1]), piece.shape[-1])
    return replace(piece, shape=shape, strides=(*piece.strides[:-3], *piece.strides[-2:]))


def _worth_realigning(problem: Gemm) -> int | None:
    """The number of a short factor whose lines split sectors, which every workgroup would load at half the pace.

    With fewer rows it is too small a part of the loads, and with more, pairs of workgroups share them by multicast.
    """
    number = int(problem.n < problem.m)
    short, long = (problem.a, problem.b)[:: -1 if number else 1]
    is_plain = problem.is_dense and problem.batch == 1 and problem.form.operand.size <= 2 and not problem.is_encoded
    pays = 80 <= min(problem.m, problem.n) <= 384 and long.distinct_bytes >= _LONG_BYTES
    return number if is_plain and pays and short.splits_sectors else None


class Repacking:
    def __init__(self, problem: Gemm, left: int) -> None:
        """Of a and b, number `left` is the left operand."""
        policy = policy_of(problem.form)
        self._problem, self._left, self._policy, moved = problem, left, policy, _worth_realigning(problem)
        self._factors = [
            [
                _Factor(each, policy.staging(index, index == left), policy.is_k_major(x.access), index == moved)
                for each in x.both
            ]
            for index, x in enumerate((problem.a, problem.b.transposed))
        ]
        copied = [each for both in self._factors for each in both if each.copy]
        self._copies = [each.copy for each in copied if each.copy]
        self._bytes = sum(copy.bytes for copy in self._copies)
        self._source_bytes = sum(each.matrix.distinct_bytes for each in copied)

    def _pieces_at(self, offset: int) -> Factors:
        sides: tuple[list[Matrix], list[Matrix]] = [], []
        for side, both in zip(sides, self._factors, strict=True):
            for factor in both:
                side += factor.pieces(offset)
                offset += factor.copy.bytes if factor.copy else 0
        return tuple(sides[0]), tuple(sides[1])

    @cached_property
    def pieces(self) -> Factors:
        """For estimates: where they lie is only settled by `schedule`."""
        return self._pieces_at(0)

    @cached_property
    def refusal(self) -> str | None:
        problem, copied = self._problem, "its operands would have to be repacked"
        if self._bytes > max(2 * self._source_bytes, 32 << 20):
            return f"{copied}, to more than twice their size"
        if self._copies and problem.k > CHUNK_BYTES // 1024:
            return f"{copied}, which needs K of at most {CHUNK_BYTES // 1024}"
        if self._bytes > CHUNK_BYTES and (problem.is_encoded or not problem.is_dense):
            return f"{copied} in parts, which scales, groups and triangles do not allow"
        return None

    def seconds(self, chip: Gpu) -> float:
        launches = len(self._copies) + self._policy.splits
        return launches * _LAUNCH_SECONDS + _PASSES * (self._source_bytes + self._bytes) / chip.bandwidth

    def schedule(self, product: Product, chip: Gpu) -> Schedule:
        """The copies, each followed by the product's own schedule on them."""
        parts = [part._schedule_whole(product, chip) for part in self._parts()]
        return Schedule(
            tuple(launch for part in parts for launch in part.launches),
            max(part.workspace_bytes for part in parts),
            max(part.counter_bytes for part in parts),
        )

    def _parts(self) -> Iterator[Repacking]:
        """Halve the result, along the axis that helps most, until each part's copies fit a chunk."""
        if self._bytes <= CHUNK_BYTES:
            yield self
            return
        shape, halvings = self._problem.out.shape, []
        for axis in (*range(len(shape) - 2), -2, -1):
            middle = round_up(shape[axis] // 2, 16 if axis < 0 else 1)  # which keeps the second half aligned
            if 0 < middle < shape[axis]:
                bounds = ((0, middle), (middle, shape[axis]))
                halvings.append([Repacking(self._problem.part(axis, *each), self._left) for each in bounds])
        for half in min(halvings, key=lambda halves: max(half._bytes for half in halves)):
            yield from half._parts()

    def _schedule_whole(self, product: Product, chip: Gpu) -> Schedule:
        if not self._copies:
            return product(self._problem, self.pieces)
        spare = fallback.schedule(self._problem, chip) if self._policy.splits else Schedule(())
        own = product(self._problem, self.pieces)
        # What the product borrows for itself comes first.
        taken = offset = round_up(max(own.workspace_bytes, spare.workspace_bytes), 256)
        counter_bytes = max(own.counter_bytes, spare.counter_bytes)
        missed = Address(COUNTERS, counter_bytes, (0, fallback.FLAG_BYTES))
        copying = []
        for copy in self._copies:
            copying.append(copy.launch(offset, missed))
            offset += copy.bytes
        launches = product(self._problem, self._pieces_at(taken)).launches
        if spare.launches:
            launches = fallback.after(
                launches[0], spare.launches[0], missed, in_place=self._problem.may_update_in_place
            )
            counter_bytes += fallback.FLAG_BYTES
        return Schedule((*copying, *launches), offset, counter_bytes)
