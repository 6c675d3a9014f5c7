"""wgmma, spelt in PTX. A batch is one piece of text, so that nothing can come between its fence and its commit."""

from collections.abc import Sequence

from tilewright.arrays.dtypes import DType, accumulator_for, boolean, u32
from tilewright.builder import Builder, Value
from tilewright.builder.hopper.instructions import WGMMA_K_BYTES, AccumulatorRegisters, SharedOperand, Wgmma
from tilewright.targets.nvidia.chips import ptx_type
from tilewright.targets.nvidia.ptx import operand_list, ptx, switch


def _group(instructions: Sequence[str]) -> str:
    return f"wgmma.fence.sync.aligned; {' '.join(instructions)} wgmma.commit_group.sync.aligned;"


class PtxAccumulator(AccumulatorRegisters):
    """In its text the sums are the first operands, and the next says whether the batch adds to them."""

    def __init__(self, k: Builder, types: tuple[DType, DType], blocks: int, width: int) -> None:
        self._k, self._types, self._dtype = k, types, accumulator_for(*types)
        self._each, self._count = width // 2, blocks * width // 2
        self._sums = [k.variable(each) for each in ptx(k, "", results=[self._dtype] * self._count)]

    def issue(self, batch: Sequence[Wgmma], width: int, adds: Value | None) -> None:
        operands = [self._k.constant(0, boolean) if adds is None else adds]

        def named(operand: SharedOperand | Value) -> str:
            first = self._count + len(operands)
            operands.extend(operand.bitcast(u32) if isinstance(operand, Value) else [operand.descriptor])
            return operand_list(first, 4) if isinstance(operand, Value) else f"${first}"

        lines = [
            self._text(each, width, named(each.a), named(each.b), f"${self._count}" if each.is_first else "1")
            for each in batch
        ]
        self._start(_group(lines), operands, keeps_sums=adds is not None)

    def issue_looped(
        self, batch: Sequence[Wgmma], widths: Sequence[int], choice: Value, turns: int, adds: Value
    ) -> None:
        sides = {"b": batch[0].b, **{f"a{each.block}": each.a for each in batch if not isinstance(each.a, Value)}}
        declared = f".reg .b64 {', '.join(sides)}; .reg .b32 turn; .reg .pred adds, again;"
        setup = "".join(f"mov.b64 {name}, ${self._count + 2 + i};" for i, name in enumerate(sides))
        setup += f"mov.pred adds, ${self._count}; mov.b32 turn, 1;"
        onward = "".join(f"add.s64 {name}, {name}, {side.advance};" for name, side in sides.items())
        onward += f"mov.pred adds, -1; setp.lt.s32 again, turn, {turns}; add.s32 turn, turn, 1;"

        def loop(width: int) -> str:
            group = _group([self._text(each, width, f"a{each.block}", "b", "adds") for each in batch])
            return f'{{ TURN: .pragma "nounroll"; {group} {onward} @again bra.uni TURN; }}'

        text = f"{{ {declared} {setup} {switch(f'${self._count + 1}', [*map(loop, widths)])} }}"
        self._start(text, [adds, choice, *(side.descriptor for side in sides.values())], keeps_sums=True)

    def _text(self, wgmma: Wgmma, width: int, a: str, b: str, adds: str) -> str:
        types, size = ".".join(map(ptx_type, (self._dtype, *self._types))), self._types[1].size
        turned = [int(each.is_transposed) for each in (wgmma.a, wgmma.b) if not isinstance(each, Value) and size == 2]
        options = ", 1, 1" * self._dtype.is_float + "".join(f", {each}" for each in turned)
        shape, sums = f"m64n{width}k{WGMMA_K_BYTES // size}", operand_list(wgmma.block * self._each, width // 2)
        return f"wgmma.mma_async.sync.aligned.{shape}.{types} {sums}, {a}, {b}, {adds}{options};"

    def _start(self, text: str, operands: Sequence[Value], *, keeps_sums: bool) -> None:
        if keeps_sums:
            sums = ptx(self._k, text, *operands, updates=[register.value for register in self._sums])
        else:  # with no old sums as operands, their registers were free until now
            sums = ptx(self._k, text, *operands, results=[self._dtype] * self._count)
        for register, value in zip(self._sums, sums, strict=True):
            register.value = value

    def await_groups(self, in_flight: int) -> None:
        ptx(self._k, f"wgmma.wait_group.sync.aligned {in_flight};")

    def reclaim(self) -> None:
        """Passing the registers through empty text stops LLVM from reading them ahead of the wait."""
        for first in range(0, self._count, self._each):
            block = self._sums[first : first + self._each]
            for register, value in zip(block, ptx(self._k, "", updates=[each.value for each in block]), strict=True):
                register.value = value

    def fragment(self, block: int, column: int) -> Value:
        first = block * self._each + column // 2
        return self._k.vector([register.value for register in self._sums[first : first + 4]])
