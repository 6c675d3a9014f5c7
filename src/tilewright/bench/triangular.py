"""A logged syrk, herk or gemmt. The peers compute the whole square, unless they find the symmetry themselves."""

from dataclasses import replace
from functools import partial

import numpy as np

from tilewright import blas
from tilewright.bench import memory
from tilewright.bench.logs.call import LoggedCase
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import through_blas
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.workload import Fill, Workload
from tilewright.planning.options import Options


class TriangularWorkload(Workload):
    case: LoggedCase

    def allocate(self, count: int | None, fill: Fill) -> list[OperandSet]:
        sets, routine, diagonal = super().allocate(count, fill), self.case.call.function, np.arange(self.case.n)
        for x in sets if routine == "herk" and self.case.terms.beta else ():
            x.c.imag[..., diagonal, diagonal] = 0
        if routine == "gemmt":
            return sets
        return [replace(x, b=x.a.mT, memory={**x.memory, "b": x.memory["a"]}) for x in sets]

    def ours(self, options: Options) -> Contender:
        """In column-major terms the factors trade places, and so do the triangles."""
        case, call, terms = self.case, self.case.call, self.case.terms
        handle = blas.Handle(self.rig.target.device, target=self.rig.target_option)
        handle.math_mode = "xf32" if options.math == "tf32" else "default"
        function, count = getattr(blas, f"{call.function}_strided_batched"), 1 + (call.function == "gemmt")

        def contender(x: OperandSet) -> Call:
            b, a, out = (
                (x.memory[name], (lying := case.storage[name]).leading, lying.step) for name in ("b", "a", "out")
            )
            head = handle, "L" if call.uplo == "U" else "U", *(call.trans_b, call.trans_a)[:count], case.n, case.k
            return partial(function, *head, terms.alpha, *(*b, *a)[: 3 * count], terms.beta, *out, case.batch)

        return contender

    def compute(self, contender: Contender) -> OperandSet:
        """The other triangle must be left as it was. It is then filled from a whole product, to judge the square."""
        size, is_upper = self.case.n, self.case.call.uplo == "U"
        other = (..., *(np.tril_indices(size, -1) if is_upper else np.triu_indices(size, 1)))
        rest = super().compute(through_blas(self.case, self.rig, Options(self.math))).out[other]
        self.poison()
        before = memory.as_bytes((x := self.sets[0]).out[other].reshape(-1))
        contender(x)()
        if (memory.as_bytes(x.out[other].reshape(-1)) != before).any():
            raise UnmeasuredError("wrong", "the other triangle of out was written")
        x.out[other] = rest
        return x
