"""How a chip's matrix instructions are made to serve the types, scales and math mode of a product."""

from dataclasses import dataclass
from math import gcd

from tilewright.arrays.dtypes import DType, bf16, f16, f32, f64, i32, promote, tf32
from tilewright.builder import MatrixInstruction
from tilewright.builder.fragments import fma_instruction
from tilewright.kernels.gpu.pieces import PRODUCTS
from tilewright.problem import Form
from tilewright.targets.chips import Gpu

_LONGEST_RUN = 32  # the same for every tile, so that all sum in one order


@dataclass(frozen=True)
class Recipe:
    instruction: MatrixInstruction  # always a real one: a complex product is four of them
    operand: DType  # what fragments are widened to
    run: int = 0  # if any, the depth that is summed from zero before it is scaled and added to the total
    splits: bool = False

    @property
    def depth(self) -> int:
        return self.run or self.instruction.k

    @property
    def cycles(self) -> float:
        """That a unit takes over one multiply-add of the factors."""
        return (4 if self.operand.is_complex else 1) * (len(PRODUCTS) if self.splits else 1) / self.instruction.rate

    def sums(self, form: Form) -> DType:
        """The type of a wave's totals."""
        return self.operand if self.operand.part is f64 else form.accumulator


def scale_depth(form: Form) -> int:
    """Along K, scales change only at multiples of this; 0 if they never do."""
    scales = (each.scale for each in (form.a, form.b.transposed))
    return gcd(*(scale.block[1] for scale in scales if scale and scale.column_stride != 0))


def split_recipe(form: Form, chip: Gpu) -> Recipe | str:
    """The recipe that splits f32 into pieces, or why there is none."""
    if form.operand.part is not f32 or form.a.is_encoded or form.b.is_encoded:
        return "it splits plain f32 and complex64 factors"
    if form.math == "ieee":
        return "math='ieee' forbids splitting"
    instruction = chip.instruction_for(bf16)
    if instruction is None or not chip.splits_f32:
        return f"{chip.name} gains nothing from splitting"
    return Recipe(instruction, form.operand, instruction.k, splits=True)


def widened_recipe(form: Form, chip: Gpu) -> Recipe | str:
    """The recipe that multiplies and sums in f64, which holds every product of two f32."""
    instruction = chip.instruction_for(f64)
    return Recipe(instruction, promote(form.operand, f64)) if instruction else f"{chip.name} has no f64 matrix unit"


def recipe_for(form: Form, chip: Gpu) -> Recipe:
    """The types' own instruction where there is one, and else that of a type which holds them."""
    a, b, operand, run = form.a.dtype.plain, form.b.dtype.plain, form.operand, gcd(scale_depth(form), _LONGEST_RUN)
    would_flush = chip.flushes_subnormals and form.math != "fast" and form.accumulator is not i32
    if operand.part.bits <= 16 and not would_flush:
        is_fp8 = a.bits == b.bits == 8 and operand.is_float
        own = None if is_fp8 and form.math == "ieee" else chip.instruction_for(a, b)
        operand = f16 if operand.bits == 8 else operand
        for instruction in (own, chip.instruction_for(operand)):
            if instruction and run % instruction.k == 0:
                sums_coarsely = is_fp8 and instruction is own and form.math != "fast"
                return Recipe(instruction, operand, run if form.is_scaled or sums_coarsely else 0)
    if form.accumulator is i32:  # f32 would round long sums
        return Recipe(fma_instruction(i32, chip.wave_size, 4, chip.fma_rate // 4), i32)
    # Scales that change within an instruction's depth are applied to the fragments.
    operand = promote(operand, f32)
    shortened = {"tf32": tf32, "bf16": bf16}.get(form.math) if operand.part is f32 else None
    rate = chip.fma_rate if operand.part is f32 else chip.fma_rate // 32  # chips that are good at f64 have a unit
    instruction = (chip.instruction_for(shortened) if shortened else None) or chip.instruction_for(operand.part)
    return Recipe(instruction or fma_instruction(operand.part, chip.wave_size, 4, rate), operand)
