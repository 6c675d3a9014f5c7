"""A warpgroup's part of a tile of f64. wgmma has none, so each warp reads fragments and multiplies them itself."""

from tilewright.arrays.dtypes import f64
from tilewright.builder import Pointer, Value
from tilewright.builder.hopper import WARPGROUP, WGMMA_M
from tilewright.kernels.gpu.hopper.ring import Blocks, Side, TensorRing
from tilewright.targets.nvidia.chips import HOPPER_F64 as MMA

_SPARE = 64  # registers for a thread's fragments and addresses


def refusal(rows: int, columns: int, registers: int) -> str | None:
    return "it has no registers for sums of f64" if 2 * rows * columns // WARPGROUP + _SPARE > registers else None


class DoubleConsumer:
    """Its warp sums 16 rows, from `row` on, of every 64 of the left tiles, times all the columns of the right ones."""

    def __init__(self, ring: TensorRing, row: Value, rows: int) -> None:
        self._k, self._ring, self._row, self._tops = ring.k, ring, row, range(0, rows, WGMMA_M)

    def multiply(self, steps: Value) -> Blocks:
        k, ring, (left, right) = self._k, self._ring, self._ring.sides
        columns = range(0, right.outer, MMA.n)
        sums = [[k.variable(k.constant(0, f64, 4)) for _ in columns] for _ in self._tops]
        for _ in k.range(0, steps):
            stage = ring.await_stage()
            a, b = ring.tile(0, stage), ring.tile(1, stage)
            for turn in range(left.method.depth // MMA.k):
                halves = [[self._pair(left, a, self._row, top + more, turn) for more in (0, 8)] for top in self._tops]
                lefts = [upper.shuffle([0, 2, 1, 3], lower) for upper, lower in halves]
                for index, column in enumerate(columns):
                    fragment = self._pair(right, b, k.index(0), column, turn)
                    for block, each in zip(sums, lefts, strict=True):
                        block[index].value = MMA(each, fragment, block[index].value)
            ring.release(stage)
        return [[each.value for each in block] for block in sums]

    def _pair(self, side: Side, tile: Pointer, first: Value, more: int, turn: int) -> Value:
        """This lane's two values of k, in its one of the eight rows from `first + more` on.

        k may be renumbered as long as both operands agree. These orders meet no bank twice, however a tile lies.
        The two are not neighbours: ptxas would copy what one 16-byte load brought before every product.
        """
        k, quarter = self._k, self._k.lane % 4
        row, place = first + k.lane // 4, side.tile.place
        if side.method.parts == 1:
            depths = [quarter % 2 + 2 * (quarter ^ (2 * turn + step)) + quarter // 2 * 8 for step in (0, 1)]
            return k.vector([(tile + place(row, depth, more, 0)).load() for depth in depths])
        depth = 2 * quarter
        if side.fold > 1:  # the two rows of a complex number take turns along one line
            row, depth, more = row // 2, 2 * depth + row % 2, more // 2
        return k.vector([(tile + place(row, depth, more, side.fold * step)).load() for step in (0, 1)])
