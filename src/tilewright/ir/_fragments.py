"""Matrices that a wave holds in its registers, of any multiple of the chip's matrix instruction."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Literal

from tilewright import builder
from tilewright.arrays.dtypes import BYTE_TYPES, DType, bf16, boolean, f16, f32, f64, i32
from tilewright.builder import KernelTypeError, MatrixInstruction
from tilewright.builder.strided import Index
from tilewright.ir import _arithmetic
from tilewright.ir._arrays import Array, Indices
from tilewright.ir._source import location
from tilewright.ir._static import as_count
from tilewright.ir._trace import KernelTrace
from tilewright.ir._values import Operand, Value, operand

_FACTOR_TYPES = (f16, bf16, f32, f64, *BYTE_TYPES)
_SIDE = 16  # every chip's instructions divide it, but for the depth of those on bytes, which is twice that
_MAX_ELEMENTS = 8192  # 256 to a lane

Role = Literal["a", "b", "sums"]


class Fragment:
    """A matrix spread over the lanes of a wave, which must all use it together. It starts as zeros."""

    __slots__ = ("_dtype", "_instruction", "_layout", "_role", "_scope", "_shape", "_tiles")

    def __init__(
        self, trace: KernelTrace, instruction: MatrixInstruction, role: Role, dtype: DType, shape: tuple[int, int]
    ) -> None:
        self._scope, self._instruction, self._role = trace.scope, instruction, role
        self._dtype, self._shape = dtype, shape
        self._layout = {"a": instruction.a, "b": instruction.b, "sums": instruction.c}[role]
        zeros = trace.k.constant(0, self._held_type, len(self._layout.registers))
        corners = product(*(range(0, side, step) for side, step in zip(shape, self._layout.shape, strict=True)))
        self._tiles = {(row, column): trace.k.variable(zeros) for row, column in corners}

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def value(self) -> Value:
        """This lane's elements as a vector, for element-wise work. Which ones they are depends on the chip."""
        trace = self._trace
        return Value(trace, trace.k.vector([tile.value for tile in self._tiles.values()]).to(self.dtype))

    @value.setter
    def value(self, new: Operand) -> None:
        held, each = operand(self._trace, new, self.dtype), len(self._layout.registers)
        if held.dtype is not self.dtype or held.width not in (1, each * len(self._tiles)):
            raise KernelTypeError(f"{self!r} takes one {self.dtype}, or a vector like its .value, not {held.type_name}")
        held = held.to(self._held_type)
        firsts = range(0, each * len(self._tiles), each)
        self._assign(held.splat(each) if held.width == 1 else held[first : first + each] for first in firsts)

    def fill(self, value: Operand) -> None:
        """Set every element to one scalar."""
        self.value = value

    def load(self, array: Array, corner: Indices) -> None:
        """Read the block of an array's last two axes that starts at `corner`. Sums convert from any type."""
        place = self._reach("reads", array, corner)
        if array.dtype is not self.dtype and self._role != "sums":
            raise KernelTypeError(f"{self!r} cannot be loaded from {array!r}, whose type differs")
        loaded = array._memory.load_fragments(place, self._layout, list(self._tiles))
        self._assign(_arithmetic.convert(each, self._held_type) for each in loaded)

    def store(self, array: Array, corner: Indices) -> None:
        """Write sums, converted to the array's type, to the block that starts at `corner`."""
        self._require_sums("stored")
        place = self._reach("writes", array, corner)
        converted = {at: _arithmetic.convert(tile.value, array.dtype) for at, tile in self._tiles.items()}
        array._memory.store_fragments(place, self._layout, converted)

    def mma(self, a: Fragment, b: Fragment) -> None:
        """Add the matrix product of `a` and `b` to these sums."""
        self._require_sums("added to")
        instruction = self._instruction
        for factor, role in ((a, "a"), (b, "b")):
            if not isinstance(factor, Fragment) or factor._role != role:
                raise KernelTypeError(f"mma takes the fragments a and b in that order, and got {factor!r} for {role}")
            self._trace.admit(factor._scope, factor)
        if not a._instruction == b._instruction == instruction:
            raise KernelTypeError(f"{a!r}, {b!r} and {self!r} come from k.fragments of different types")
        if (a.shape[0], b.shape[1]) != self.shape or a.shape[1] != b.shape[0]:
            raise KernelTypeError(f"the product of {a!r} and {b!r} does not fit {self!r}")
        for depth, ((row, column), tile) in product(range(0, a.shape[1], instruction.k), self._tiles.items()):
            tile.value = instruction(a._tiles[row, depth].value, b._tiles[depth, column].value, tile.value)

    def __repr__(self) -> str:
        return f"<{self.shape[0]} x {self.shape[1]} {self.dtype} fragment {self._role}>"

    @property
    def _trace(self) -> KernelTrace:
        self._scope.trace.admit(self._scope, self)
        return self._scope.trace

    @property
    def _held_type(self) -> DType:
        return self._instruction.accumulator if self._role == "sums" else self._instruction.operands[0]

    def _assign(self, values: Iterable[builder.Value]) -> None:
        for tile, value in zip(self._tiles.values(), values, strict=True):
            tile.value = value

    def _require_sums(self, done: str) -> None:
        if self._role != "sums":
            raise KernelTypeError(f"only sums are {done}, and {self!r} is a factor")

    def _reach(self, verb: Literal["reads", "writes"], array: Array, corner: Indices) -> list[Index]:
        if not isinstance(array, Array) or array.ndim < 2 or array.dtype is boolean:
            raise KernelTypeError(f"a fragment lies in an array of numbers with two or more axes, not in {array!r}")
        self._trace.admit(array._scope, array)
        place, k = array._reach(verb, corner, self.shape), self._trace.k
        if k.machine.has_checks:
            for index in place:
                mine = index.value.to(i32)
                first = k.machine.read_lane(mine, k.constant(0, i32))
                complaint = "starts a fragment at ", mine, ", but its wave's first lane at ", first
                k.machine.expect(mine == first, [*complaint, f" ({location()})"])
        return place


def make_fragments(trace: KernelTrace, dtype: DType, m: int, n: int, depth: int) -> tuple[Fragment, Fragment, Fragment]:
    trace.require_waves("k.fragments")
    if dtype not in _FACTOR_TYPES:
        raise KernelTypeError(f"there are no fragments of {dtype}: use {', '.join(map(str, _FACTOR_TYPES))}")
    for name, side, step in (("m", m, _SIDE), ("n", n, _SIDE), ("depth", depth, _SIDE << (dtype.bits == 8))):
        if as_count(side, name, step, _MAX_ELEMENTS // _SIDE) % step:
            raise KernelTypeError(f"{name} must be a multiple of {step} for fragments of {dtype}, not {side}")
    if max(m * n, m * depth, depth * n) > _MAX_ELEMENTS:
        raise KernelTypeError(f"a wave's registers cannot hold a fragment of more than {_MAX_ELEMENTS} elements")
    instruction = trace.instruction_for(dtype) or trace.instruction_for(f16)  # which holds every float of a byte
    assert instruction is not None
    return (
        Fragment(trace, instruction, "a", dtype, (m, depth)),
        Fragment(trace, instruction, "b", dtype, (depth, n)),
        Fragment(trace, instruction, "sums", instruction.accumulator, (m, n)),
    )
