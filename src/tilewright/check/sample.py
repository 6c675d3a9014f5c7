"""Single elements of a product, brought to the host with all K of their terms."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tilewright.arrays.dtypes import c128, f64
from tilewright.check.bounds import Deviations, compare
from tilewright.check.claim import Claim
from tilewright.check.honest import in_kernel_order
from tilewright.check.spaces import Array, NumPySpace
from tilewright.check.sums import Sums
from tilewright.check.values import FactorValues, Values

_HOST = NumPySpace()


def affordable(claim: Claim, wanted: int, *, thorough: bool = False) -> int:
    """How many elements a sample can have: within the memory of a block if thorough, and else in milliseconds."""
    terms = _HOST.block_elements // (4 if thorough else 32)
    return max(1, min(wanted, terms // max(claim.depth * (8 if claim.is_complex else 1), 1)))


@dataclass(frozen=True)
class ElementSample:
    positions: Array  # in the flattened result
    claim: Claim  # about these alone: its result is [elements], and its factors are [elements, K]

    @classmethod
    def of(cls, claim: Claim, positions: Array) -> Self:
        def on_host(wide: Array) -> Values:
            array = claim.space.host(wide)
            return Values(_HOST, array, c128 if np.iscomplexobj(array) else f64)

        *batch, i, j = where = np.unravel_index(positions, claim.shape)
        a, b = on_host(claim.rows.read((*batch, i))), on_host(claim.columns.read((*batch, j)))
        own = replace(
            claim,
            space=_HOST,
            rows=FactorValues(a, a.array.shape),
            columns=FactorValues(b, b.array.shape),
            result=on_host(claim.result[where]),
            addends=tuple((scale, on_host(addend[where])) for scale, addend in claim.addends),
        )
        return cls(positions, own)

    @property
    def factors(self) -> tuple[Array, Array]:
        return self.claim.rows.data.array, self.claim.columns.data.array

    def supposing(self, **changes: Any) -> Self:
        return replace(self, claim=replace(self.claim, **changes))

    def sums(self, *, outliers: bool = True) -> Sums:
        return in_kernel_order(self.claim, *self.factors, outliers=outliers)

    def compared(self, sums: Sums | None = None) -> Deviations:
        return compare(self.claim, (...,), sums or self.sums())
