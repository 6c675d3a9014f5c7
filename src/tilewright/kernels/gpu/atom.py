"""How a chip's matrix instructions are made to serve the types, scales and math mode of a product."""

from dataclasses import dataclass
from math import gcd

from tilewright.arrays.dtypes import DType, bf16, e8m0, f16, f32, f64, i32, promote
from tilewright.builder import MatrixInstruction
from tilewright.builder.fragments import MX_BLOCK, fma_instruction
from tilewright.kernels.gpu.pieces import PRODUCTS
from tilewright.kernels.numerics import numerics_for
from tilewright.problem import Form
from tilewright.targets.chips import Gpu

_LONGEST_RUN = 32  # the same for every tile, so that all sum in one order
_SHORTEST_LINE = 64  # bytes of K, in any tile


@dataclass(frozen=True)
class MmaAtom:
    instruction: MatrixInstruction  # always a real one: a complex product is four of them
    operand: DType  # what fragments are widened to
    run: int = 0  # if any, the depth that is summed from zero before it is scaled and added to the total
    splits: bool = False

    @property
    def depth(self) -> int:
        return self.run or self.instruction.k

    @property
    def cycles(self) -> float:
        """That an SM takes over one multiply-add of the factors."""
        return (4 if self.operand.is_complex else 1) * (len(PRODUCTS) if self.splits else 1) / self.instruction.rate

    def sums(self, form: Form) -> DType:
        """The type of a wave's totals."""
        return self.operand if self.operand.part is f64 else form.accumulator


def scale_depth(form: Form) -> int:
    """Along K, scales change only at multiples of this; 0 if they never do."""
    scales = (each.scale for each in (form.a, form.b.transposed))
    return gcd(*(scale.block[1] for scale in scales if scale and scale.column_stride != 0))


def split_atom(form: Form, chip: Gpu) -> MmaAtom | str:
    """The MMA atom that splits f32 into pieces, or why there is none."""
    if form.operand.part is not f32 or form.a.is_encoded or form.b.is_encoded:
        return "it splits plain f32 and complex64 factors"
    if not any(row.splits for row in numerics_for(*form.types)):
        return f"math='{form.math}' forbids splitting"
    instruction = chip.instruction_for(bf16)
    if instruction is None or not chip.splits_f32:
        return f"{chip.name} gains nothing from splitting"
    return MmaAtom(instruction, form.operand, instruction.k, splits=True)


def widened_atom(form: Form, chip: Gpu) -> MmaAtom | str:
    """The MMA atom that multiplies and sums in f64, which holds every product of two f32."""
    instruction = chip.instruction_for(f64)
    return MmaAtom(instruction, promote(form.operand, f64)) if instruction else f"{chip.name} has no f64 matrix unit"


def scaled_atom(form: Form, chip: Gpu) -> MmaAtom | str:
    """The MMA atom whose instruction applies MX scales itself, or why there is none."""
    factors = form.a, form.b.transposed
    instruction = chip.scaled_instruction_for(form.a.dtype.plain, form.b.dtype.plain)
    if instruction is None:
        return f"{chip.name} has no scaled matrix instruction for these types"
    if (row := numerics_for(*form.types)[0]).operands != instruction.operands:
        return f"math='{form.math}' forbids the matrix units for fp8"
    if scale_depth(form) % MX_BLOCK or any(each.qparam_types[0] not in (None, e8m0) for each in factors):
        return f"it takes e8m0 scales, for a multiple of {MX_BLOCK} values along K"
    if not all(each.row_major and each.block[0] == 1 for each in factors):
        return "it takes factors whose lines run along K"
    return MmaAtom(instruction, instruction.operands[0], instruction.k * row.promotes)


def atom_for(form: Form, chip: Gpu) -> MmaAtom:
    """The first instruction of the numerics table that the chip has, and else plain FMAs."""
    operand, run = form.operand, gcd(scale_depth(form), _LONGEST_RUN)
    would_flush = chip.flushes_subnormals and form.math != "fast" and form.accumulator is not i32
    for row in numerics_for(*form.types):
        instruction, is_narrow = (
            chip.instruction_for(*row.operands),
            operand.part.bits <= 16 and row.operands[0] is not f32,
        )
        if instruction is None or row.splits or (is_narrow and (would_flush or run % instruction.k)):
            continue
        has_runs = form.is_scaled or row.promotes
        is_plain = not has_runs and form.a.dtype.size == form.b.dtype.size == operand.part.size == row.operands[0].size
        depth = gcd(run * has_runs, _SHORTEST_LINE // operand.part.size)
        instruction = chip.widest(instruction, depth, may_repeat=is_plain)
        if is_narrow:
            return MmaAtom(instruction, f16 if operand.bits == 8 else operand, run * has_runs)
        if form.accumulator is not i32:  # whose long sums f32 would round
            return MmaAtom(instruction, promote(operand, f32))  # any scales multiply the fragments
    operand = i32 if form.accumulator is i32 else promote(operand, f32)
    rate = chip.fma_rate // {f32: 1, i32: 4, f64: 32}[operand.part]  # chips that are good at f64 have a matrix unit
    return MmaAtom(fma_instruction(operand.part, chip.wave_size, 4, rate), operand)
