"""From a checked call to the routine that computes it."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, f32
from tilewright.arrays.view import ALIGNMENT, View
from tilewright.blas.call import Call, Operand
from tilewright.blas.checks import Given, has_work, types_of
from tilewright.blas.enums import BlasError, GemmAlgo, MathMode, Operation, Status
from tilewright.blas.overlap import Footprint
from tilewright.blas.pointers import Buffer, Pointer
from tilewright.graph.expression import Input, Product
from tilewright.kernels import instances_for
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.planning.request import SLOTS, Number, scaled_sum
from tilewright.planning.routine import Routine
from tilewright.problem import Gemm
from tilewright.products.dispatch import MAX_SIGNATURES, ON_NEW_THREAD_COUNT
from tilewright.targets.target import Target

_OPERAND_SLOTS = ("a", "b", "c", "out")


class Work(NamedTuple):
    """What calls with one signature share."""

    routine: Routine
    tables: dict[int, Footprint]  # by the slots whose pointer arrays the kernel reads
    current_streams: tuple[Callable[[], int], ...]  # of each library that the arrays come from


def index_of(instance: str) -> int:
    """A positive 32-bit number that stays with an instance's name, whatever others are added."""
    return zlib.crc32(instance.encode()) >> 1 or 1


@lru_cache(MAX_SIGNATURES)
def work_for(call: Call, given: Given, target: Target, math_mode: int) -> Work | None:
    """None for a quick return."""
    if not has_work(call, given, target.device):
        return None
    problem = _problem(call, given)
    math = "tf32" if math_mode == MathMode.xf32 and problem.a.dtype is f32 else "default"
    instance = _instance(call, target)
    # Without a product there is nothing to choose, and in device mode the same call would pass.
    routine = _routine(problem, Options(math, instance=instance if problem.k else None), target)
    operands = dict(zip(_OPERAND_SLOTS, call.operands, strict=True))
    tables = {SLOTS.index(x.slot): Footprint.of(operands[x.slot], x.dtype) for x in problem.matrices if x.indirect}
    libraries = dict.fromkeys(
        each.library for each in given if isinstance(each, Buffer) and each.device == target.device
    )
    return Work(routine, tables, tuple(library.current_stream(target.device) for library in libraries))


@lru_cache(MAX_SIGNATURES)
def _routine(problem: Gemm, options: Options, target: Target) -> Routine:
    """Shared by calls that differ only in the lengths of their arrays, as slices of one buffer do."""
    routine = Routine(problem, options, target)
    try:
        _ = routine.choice
    except ValueError as error:
        is_possible = routine.candidates[0].supported
        raise BlasError(Status.invalid_value if is_possible else Status.invalid_size, str(error)) from None
    return routine


ON_NEW_THREAD_COUNT.extend((work_for.cache_clear, _routine.cache_clear))


def _instance(call: Call, target: Target) -> str | None:
    if call.algo != GemmAlgo.solution_index or call.solution_index <= 0:
        return None
    for instance in instances_for(target.chip):
        if index_of(instance.name) == call.solution_index:
            return instance.name
    unknown = f"{target.chip.name} has no solution_index {call.solution_index}"
    raise BlasError(Status.invalid_value, f"{unknown}: tw.blas.solutions lists those that it has")


def _problem(call: Call, given: Given) -> Gemm:
    described = zip(_OPERAND_SLOTS, call.operands, given[:4], types_of(call, given.compute), strict=True)
    a, b, c, out = (_matrix(call, *each) for each in described)
    scalars = [Matrix(slot, given.compute, out.shape, (0, 0, 0)) for slot in ("alpha", "beta")]
    alpha, beta = (each if isinstance(each, Number) else View(given.compute, (), ()) for each in given[4:6])
    epilogue = scaled_sum([("alpha", alpha if call.k else Number.ZERO, Product()), ("beta", beta, Input("c"))])
    in_memory = [matrix for matrix, each in zip(scalars, (alpha, beta), strict=True) if isinstance(each, View)]
    return Gemm.reading(a, b, out, epilogue, (c, *in_memory))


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
