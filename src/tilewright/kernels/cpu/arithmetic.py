"""How a microkernel multiplies: with FMAs on widened values, or with the chip's dot-product instruction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.arrays.dtypes import DType, bf16, f32, i32, u16, u32
from tilewright.builder import Value
from tilewright.kernels.numerics import Numerics, numerics_for
from tilewright.problem import Form
from tilewright.targets.chips import Cpu
from tilewright.targets.host.dot_products import DotInstruction, multiply_add_keeping_subnormals

_SIGNS = 0x8080_8080  # flipping them adds 128 to each int8 of a word, read as unsigned


@dataclass(frozen=True)
class Words:
    """What a factor is packed into. A word meets one lane of sums, and holds values that are neighbours along k."""

    value: DType
    dtype: DType
    lanes: int
    flipped: int = 0  # bits of each word
    may_flush: bool = False
    order: tuple[int, ...] = ()  # of the values in a vector, if it is not that of k

    @property
    def depth(self) -> int:
        return self.dtype.size // self.value.size

    def of(self, values: Value) -> Value:
        words = (values.shuffle(self.order) if self.order else values).bitcast(self.dtype)
        return words ^ self.flipped if self.flipped else words

    def joined(self, places: Sequence[Value]) -> Value:
        """From a vector of values for each place in the words: one of f32, or two of bf16."""
        if self.depth == 1:
            return places[0]
        low, high = (each.bitcast(u16).to(u32) for each in places)
        return low | high << 16


@dataclass(frozen=True)
class Arithmetic:
    sums: DType
    chip: Cpu
    dot: DotInstruction | None = None
    may_flush: bool = False  # whether the factors' types reach down to where `dot` takes subnormals as zero
    is_emulated: bool = False  # whether FMAs stand in for `dot`, which keeps them

    @classmethod
    def widening(cls, form: Form, chip: Cpu) -> "Arithmetic":
        return cls(form.accumulator, chip)

    @classmethod
    def fastest(cls, form: Form, chip: Cpu, *, signed: bool = False) -> "Arithmetic":
        """No size has a say in it, so all the instances of a family still share one order of summation."""
        plain = form.decoded  # quantised weights may be rounded to the other factor's bf16, as on a GPU
        usable = (dot for dot in chip.dots if _takes(dot, plain) and not (signed and dot.unsigned_left))
        dot, in_bytes = next(usable, None), plain.a.dtype.size == plain.b.dtype.size == 1
        return cls(form.accumulator, chip, dot, may_flush=dot is not None and dot.operand is bf16 and not in_bytes)

    @property
    def emulated(self) -> "Arithmetic":
        return replace(self, is_emulated=True)

    @property
    def lanes(self) -> int:
        return self.chip.lanes(self.sums)

    @property
    def depth(self) -> int:
        """Of k in one step."""
        return self.sums.size // self.dot.operand.size if self.dot else 1

    @property
    def left(self) -> Words:
        return replace(self.right, flipped=_SIGNS if self.dot and self.dot.unsigned_left else 0)

    @property
    def right(self) -> Words:
        if self.dot:
            return Words(self.dot.operand, u32, self.lanes, may_flush=self.may_flush)
        return Words(self.sums, self.sums, self.lanes)

    @property
    def parts(self) -> int:
        """A left factor's real and imaginary parts have sums of their own, so the inner loop needs no shuffle."""
        return 2 if self.sums.is_complex else 1

    @property
    def slots(self) -> int:
        """The time of a multiply-add, over an FMA's. Multiplying 32-bit integers takes two alone."""
        if self.dot:
            return 1 if self.dot.accumulates else 2
        return 3 if self.sums is i32 else 1 if self.chip.fma else 2

    @property
    def unroll(self) -> int:
        """LLVM regroups a chain of integer additions, and would keep more products alive than there are registers."""
        return 1 if self.is_emulated or (self.sums is i32 and self.slots > 1) else 4

    def multiply_add(self, left: Value, right: Value, sums: Value) -> Value:
        if self.is_emulated:
            return multiply_add_keeping_subnormals(left.splat(sums.width), right, sums)
        if self.dot:
            return self.dot.multiply_add(left.splat(sums.width), right, sums)
        return sums.k.fma(left, right, sums)

    def register_refusal(self, mr: int, vectors: int) -> str | None:
        """The right factors stay in registers while each left one passes, unless there is only one of those."""
        held = vectors + 1 if mr > 1 else self.parts + 1
        needed, chip = mr * self.parts * vectors + held + (self.slots > 1), self.chip
        if needed > chip.registers:
            return f"it needs {needed} vector registers, and {chip.name} has {chip.registers}"
        return None

    def step_cycles(self, mr: int, vectors: int) -> float:
        """A core starts two FMAs and two loads a cycle, and an FMA's result takes four."""
        loads, products = mr * self.parts + vectors, mr * self.parts * vectors
        return max(products * self.slots / 2, 4) + 0.1 * loads + max(loads - 0.8 * products, 0) / 2


def _takes(dot: DotInstruction, form: Form) -> bool:
    if form.a.is_encoded or form.b.is_encoded:
        return False
    if dot.operand is not bf16:
        return form.accumulator is i32
    return Numerics((bf16, bf16)) in numerics_for(*form.types) and form.accumulator is f32
