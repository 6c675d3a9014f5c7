"""The reference sums, with a bound that holds for any order of summation."""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.check.blocks import Block, cut
from tilewright.check.claim import Claim
from tilewright.check.spaces import Array


@dataclass(frozen=True)
class Sums:
    """For each of some elements, in f64."""

    total: Array  # of a[i, k] * b[k, j]
    reach: Array  # no partial sum is larger, nor a part of a complex one
    loss: Array  # how far an honest kernel's total may lie from this one


def wrapped(integers: Array) -> Array:
    """What an i32 keeps of whole numbers."""
    return (integers + 2**31) % 2**32 - 2**31


def runs(claim: Claim, block: Block) -> Iterator[tuple[Array, Array]]:
    """The rows of a and the columns of b that meet in a block of the result, a run of K at a time."""
    *batch, m, n = block
    sides = (claim.rows, (*batch, m)), (claim.columns, (*batch, n))
    step = max(1, claim.space.block_elements // max(factor.line_count(where) for factor, where in sides))
    for run in cut(max(claim.depth, 1), step):  # an empty run still gives zeros of the right shape
        a, b = (factor.read(where, run) for factor, where in sides)
        yield (a + 0j, b + 0j) if claim.is_complex and a.dtype != b.dtype else (a, b)


def of_block(claim: Claim, block: Block) -> Sums:
    total: Array = 0.0
    magnitude: Array = 0.0
    for a, b in runs(claim, block):
        total += a @ b.mT
        rows, columns = claim.precision.magnitudes(a, b)
        magnitude += rows @ columns.mT
    return in_any_order(claim, total, magnitude)


def in_any_order(claim: Claim, total: Array, magnitude: Array) -> Sums:
    """`magnitude` is the total of the terms' absolute values."""
    if claim.precision.wraps:
        return Sums(total := wrapped(total), abs(total), 0.0)
    reach = magnitude / 2 + abs(total) / 2  # the worst order takes all the terms of one sign first
    return Sums(total, reach, claim.precision.worst_loss(claim.depth, magnitude, reach, magnitude))
