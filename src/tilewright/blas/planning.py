"""From a checked call to the plan that computes it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import gcd
from typing import cast

from tilewright.arrays.dtypes import DType, f32, i32
from tilewright.arrays.view import ALIGNMENT, View
from tilewright.blas.call import Call, Operand
from tilewright.blas.checks import Given, has_work, types_of
from tilewright.blas.enums import BlasError, Fill, GemmAlgo, MathMode, Operation, Status
from tilewright.blas.overlap import Footprint
from tilewright.blas.pointers import Buffer, Pointer
from tilewright.graph.expression import Input, Product
from tilewright.kernels import instances_for
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.planning.request import Number, scaled_sum
from tilewright.problem import Gemm, Groups, Triangle
from tilewright.runtime.op import GemmOp
from tilewright.runtime.plan import Plan
from tilewright.runtime.resizing import DynamicCall
from tilewright.targets.launch import Launcher
from tilewright.targets.target import Target

SLOTS = ("a", "b", "c", "out", "alpha", "beta")  # as `Given` has them


def index_of(instance: str) -> int:
    """A positive 32-bit number that stays with an instance's name, whatever others are added."""
    return zlib.crc32(instance.encode()) >> 1 or 1


class BlasOp(GemmOp):
    """For a call that has passed the checks, and has something to compute."""

    slots: Sequence[str] = SLOTS
    dynamic: DynamicCall

    def __init__(self, call: Call, given: Given, target: Target, math_mode: int) -> None:
        super().__init__({"out": View(given.compute, (), (), target.device)}, {}, target)
        problem, instance = _problem(call, given), _instance(call, target)
        math = "tf32" if math_mode == MathMode.xf32 and problem.a.dtype is f32 else "default"
        # Without a product there is nothing to choose, and in device mode the same call would pass.
        self.plan = Plan(problem, Options(math, instance=instance if problem.k else None), target)
        try:
            _ = self.plan.choice
        except ValueError as error:
            is_possible = self.plan.candidates[0].supported
            raise BlasError(Status.invalid_value if is_possible else Status.invalid_size, str(error)) from None
        indirect = {SLOTS.index(each.slot): each.dtype for each in problem.matrices if each.indirect}
        self.tables = {place: Footprint.of(call.operands[place], dtype) for place, dtype in indirect.items()}
        self.is_resizable = not self.tables
        buffers = (each for each in given if isinstance(each, Buffer) and each.device == target.device)
        self.current_streams = [x.current_stream(target.device) for x in dict.fromkeys(x.library for x in buffers)]

    @cached_property
    def launcher(self) -> Launcher:
        return self.dynamic.compile(self)


def work_for(call: Call, given: Given, target: Target, math_mode: int, kind: type[BlasOp] = BlasOp) -> BlasOp | None:
    """Check a call. None for a quick return. Where its launcher has been replayed, its plan is that of other sizes."""

    def resized(size: Callable[[int], int]) -> Given:
        return Given._make(Buffer(x[0], size(x.size), *x[2:]) if type(x) is Buffer else x for x in given)

    def make(size: Callable[[int], int]) -> BlasOp:
        has_work(new := call.resized(size), pointers := resized(size), target.device)
        return kind(new, pointers, target, math_mode)

    sizes = *call.sizes, *(each.size for each in given if type(each) is Buffer)
    dynamic = DynamicCall((call.outline, resized(lambda _: 0), target, math_mode, kind), sizes, make)
    if replayed := dynamic.replayed():
        (work := cast(BlasOp, copy(replayed[0]))).launcher = replayed[1]
    elif has_work(call, given, target.device):
        (work := kind(call, given, target, math_mode)).dynamic = dynamic
    else:
        return None
    return work


def _instance(call: Call, target: Target) -> str | None:
    if call.algo != GemmAlgo.solution_index or call.solution_index <= 0:
        return None
    for instance in instances_for(target.chip):
        if index_of(instance.name) == call.solution_index:
            return instance.name
    unknown = f"{target.chip.name} has no solution_index {call.solution_index}"
    raise BlasError(Status.invalid_value, f"{unknown}: tw.blas.solutions lists those that it has")


def _problem(call: Call, given: Given) -> Gemm:
    described = zip(SLOTS[:4], call.operands, given[:4], types_of(call, given.compute), strict=True)
    a, b, c, out = (_matrix(call, *each) for each in described)
    scalars = [Matrix(slot, call.scalar_type(given.compute), out.shape, (0, 0, 0)) for slot in ("alpha", "beta")]
    alpha, beta = (each if isinstance(each, Number) else View(given.compute, (), ()) for each in given[4:6])
    epilogue = scaled_sum([("alpha", alpha if call.k else Number.ZERO, Product()), ("beta", beta, Input("c"))])
    in_memory = [matrix for matrix, each in zip(scalars, (alpha, beta), strict=True) if isinstance(each, View)]
    problem = Gemm.reading(a, b, out, epilogue, (c, *in_memory))
    if call.cut:
        table = Matrix("sizes", i32, (1, call.batch), (0, 1), i32.size)
        return replace(problem, groups=Groups(call.cut, "sizes", i32), table=table)
    triangle = None if call.routine == "gemm" else Triangle(call.fill is Fill.upper, call.routine == "herk")
    return replace(problem, triangle=triangle)


def _matrix(call: Call, slot: str, operand: Operand, pointer: Pointer, dtype: DType) -> Matrix:
    """With its operation applied."""
    shape, shift = (call.batch, operand.rows, operand.columns), operand.offset * dtype.size
    if not isinstance(pointer, Buffer) or 0 in shape:  # it is not read, so its strides have not been checked
        stored = Matrix(slot, dtype, shape, (0, 1, ALIGNMENT))
    elif call.has_pointer_arrays:
        alignment = gcd(pointer.alignment, shift) if pointer.dtype else dtype.size
        stored = Matrix(slot, dtype, shape, (1, 1, operand.leading), alignment, shift, indirect=True)
    else:
        stored = Matrix(slot, dtype, shape, (operand.stride, 1, operand.leading), pointer.alignment)
    if operand.operation is Operation.N:
        return stored
    return replace(stored.transposed, dtype=dtype.conjugate if operand.operation is Operation.C else dtype)
