"""The mainloop for a matrix instruction that applies MX scales itself."""

from tilewright.arrays.dtypes import e8m0
from tilewright.builder import Value
from tilewright.builder.fragments import Place, ScaledInstruction
from tilewright.kernels.gpu.atom import MmaAtom
from tilewright.kernels.gpu.mainloop import WaveMainloop
from tilewright.kernels.gpu.pipeline import Stage
from tilewright.kernels.gpu.tile import Tile


class ScaledMainloop(WaveMainloop):
    """Scales come straight from global memory, a step ahead: waiting for them would mean waiting for the next tiles."""

    _mma: ScaledInstruction

    def __init__(self, tile: Tile, shape: tuple[int, int, int], waves: Place, atom: MmaAtom) -> None:
        """Its waves do not share K."""
        super().__init__(tile, shape, waves, atom)
        self._depths = range(0, self._depth, self._mma.k)
        self._scales = [self._k.variable(each) for each in self._read_scales(tile.first * self._depth)]

    def _read_scales(self, start: Value) -> list[Value]:
        """For each instruction along K, those of a's fragments and then those of b's."""
        sides, layout = (self._a, self._b), self._mma.scales
        return [each for depth in self._depths for side in sides for each in side.scale_codes(layout, start + depth)]

    def multiply_add(self, step: Stage) -> None:
        k, mma, scales = self._k, self._mma, iter([each.value for each in self._scales])
        for held, later in zip(self._scales, self._read_scales(step.start + self._depth), strict=True):
            held.value = later
        step.refill()
        for depth in self._depths:
            lefts, rights = (
                [
                    (each, next(scales).bitcast(e8m0))
                    for each in side.stored(side.within(tile, k.index(0)), layout, depth)
                ]
                for side, tile, layout in ((self._a, step.a, mma.a), (self._b, step.b.transposed, mma.b.transposed))
            )
            for i, j in self._order():
                total = self._sums[self._a.rows[i], self._b.rows[j]]
                addend = k.constant(0, self._dtype, total.value.width) if self._atom.run else total.value
                sums = k.machine.scaled_mma(mma, lefts[i], rights[j], addend)
                total.value = total.value + sums if self._atom.run else sums
