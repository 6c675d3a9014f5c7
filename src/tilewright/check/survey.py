"""The first pass over a result: every element against the bound for any order of summation."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from tilewright.check.blocks import Block, blocks
from tilewright.check.bounds import Deviations, compare
from tilewright.check.claim import Claim
from tilewright.check.error_map import ErrorMap
from tilewright.check.spaces import Array
from tilewright.check.sums import of_block

SUSPECTS = 16


@dataclass
class Survey:
    claim: Claim
    error_map: ErrorMap
    wrong: int = 0
    suspects: list[tuple[float, int]] = field(default_factory=list)  # severity and position, the worst first
    squared_error: float = 0.0
    squared_size: float = 0.0  # of the reference
    blind_spot: float = 0.0  # the largest fault in a typical element that might not have made it a suspect

    @property
    def error(self) -> float:
        if not self.squared_error:
            return 0.0
        return math.sqrt(self.squared_error / self.squared_size) if self.squared_size else math.inf

    def examine(self, block: Block) -> Deviations:
        """Recompute a block, count what is wrong in it, and keep its worst elements."""
        found = compare(self.claim, block, of_block(self.claim, block))
        self.wrong += int((found.severity > 1).sum())
        worst = leaders(self.claim, self.claim.shape, block, found.severity, SUSPECTS)
        self.suspects = heapq.nlargest(SUSPECTS, self.suspects + worst)
        return found

    def weigh(self, got: Array, expected: Array) -> None:
        """Add to the norms, leaving out the NaN and Inf that belong in the result."""
        xp = self.claim.space.xp
        counts = xp.isfinite(expected)
        self.squared_error += float((xp.where(counts, abs(got - expected), 0.0) ** 2).sum())
        self.squared_size += float((xp.where(counts, abs(expected), 0.0) ** 2).sum())


def leaders(claim: Claim, shape: tuple[int, ...], block: Block, scores: Array, count: int) -> list[tuple[float, int]]:
    """The highest scores in a block of `shape`, each with its position in all of that, flattened."""
    flat = claim.space.largest(scores, min(count, math.prod(scores.shape)))
    in_block = np.unravel_index(flat, tuple(scores.shape))
    positions = np.ravel_multi_index([index + part.start for index, part in zip(in_block, block, strict=True)], shape)
    return list(zip(scores[in_block].tolist(), positions.tolist(), strict=True))


def of_every_element(claim: Claim) -> Survey:
    survey = Survey(claim, ErrorMap(claim.shape))
    for block in blocks(claim.shape, claim.depth, claim.space.block_elements):
        found = survey.examine(block)
        survey.error_map.add(claim.space, block, found.severity)
        survey.weigh(found.got, found.expected)
        del found  # before the next block needs the room
    return survey
