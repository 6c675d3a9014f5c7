"""`TILEWRIGHT_LOG`: a line for each product, in the form of the vendor's benchmark that would repeat it.

Where the options only come near the product, notes follow a `#`:

    alpha=device        the scalar is on a GPU, and is logged as 2
    a=strided           no leading dimension and batch stride describe the matrix
    a=conjugated        it is conjugated, but not transposed
    c=number            that argument is no matrix; likewise bias=number and bias=matrix
    activation=erf      the GELU is the exact one, where hipBLASLt's is gelu_tanh
    scaleA=1x32:e8m0    a scale's block, as across K by along K, and its type
    math=ieee           a math mode that has no option
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tilewright.arrays.dtypes import DType, bf16, c64, c128, f16, f32, f64, i8, i32
from tilewright.arrays.view import CPU, Device
from tilewright.formats.format import WHOLE
from tilewright.matrix import Matrix
from tilewright.planning.request import Number, Request, Scaling
from tilewright.products.bench_lines import COMPUTE_TYPE_OF_MODE, Fields, hipblaslt_line, rocblas_line, type_name
from tilewright.targets.launch import Launcher, Values, plain

PATH = os.path.abspath(_setting) if (_setting := os.environ.get("TILEWRIGHT_LOG")) else None

# The types of the factors and of the result that rocBLAS takes
_BY_PRECISION = {(dtype, dtype) for dtype in (f32, f64, c64, c128)}
_BY_EX = {(f16, f16), (f16, f32), (bf16, bf16), (bf16, f32), (i8, i32)}
_ACTIVATIONS = {None: "none", "gelu_tanh": "gelu", "silu": "swish"}  # where hipBLASLt has another name
_ANY_OTHER = 2.0  # how rocBLAS's profiles write a scalar that is none of 0, 1 and -1


@cache
def _descriptor(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)


def write(line: str) -> None:
    """One appending write, which those of other threads and processes do not cut into."""
    try:
        os.write(_descriptor(PATH), f"{line}\n".encode())
    except OSError as error:
        mend = "name a file that can be written, or unset it"
        raise OSError(error.errno, f"cannot append to TILEWRIGHT_LOG={PATH} ({error.strerror}): {mend}") from None


def number_at(address: int, dtype: DType) -> complex:
    """In host memory."""
    number = complex(np.frombuffer(ctypes.string_at(address, dtype.size), dtype.plain.numpy)[0])
    return number.conjugate() if dtype.conjugated else number


def scalar_in(device: Device, address: int, dtype: DType) -> tuple[complex, str | None]:
    """A scalar's value, or a stand-in and a note: reading a GPU's would make the logged program wait."""
    return (number_at(address, dtype), None) if device == CPU else (_ANY_OTHER, "device")


def line_of(request: Request, math: str) -> str:
    """For a product without alpha or c."""
    line = _Line(request, math)
    return line.format({**line.fields, "alpha": 1.0, "beta": 0.0}, line.notes)


def logged(launcher: Launcher, request: Request, math: str, slots: Sequence[str]) -> Launcher:
    """One that first writes its line."""
    line = _Line(request, math)

    def run(values: Values, stream: int) -> None:
        fields, notes, at = dict(line.fields), dict(line.notes), dict(zip(slots, plain(values), strict=True))
        for name, default in (("alpha", 1.0), ("beta", float(request.c is not None))):
            if view := request.terms.get(name):
                fields[name], notes[name] = scalar_in(view.device, at[name], view.dtype)
            else:
                fields[name] = complex(at.get(name, default))
        write(line.format(fields, notes))
        launcher(values, stream)

    return run


class _Line:
    """All of a line but alpha and beta. The notes say where the options only come near what was asked."""

    def __init__(self, request: Request, math: str) -> None:
        problem = replace(request, alpha=Number.ONE, beta=None).problem  # a zero would drop its term's matrices
        self._swapped = problem.n <= 1 or problem.out.row_major  # then the vendor's D is outᵀ = bᵀ @ aᵀ
        problem = problem.transposed if self._swapped else problem
        inputs = {each.slot: each for each in problem.inputs}
        a, b, c, d = matrices = problem.a, problem.b, inputs.get("c", problem.out), problem.out
        mode = COMPUTE_TYPE_OF_MODE.get(math) if problem.form.operand.part is f32 else None

        self.fields: dict[str, object] = {"m": problem.m, "n": problem.n, "k": problem.k, "batch_count": problem.batch}
        self.notes: dict[str, object] = {"math": None if mode or math == "default" else math}
        for name, matrix in zip("abcd", matrices, strict=True):
            operation, leading, stride, self.notes[name] = _stored(matrix, may_transpose=name in "ab")
            self.fields |= {f"{name}_type": type_name(matrix.dtype), f"ld{name}": leading, f"stride_{name}": stride}
            self.fields |= dict.fromkeys((f"trans{name.upper()}", f"transpose{name.upper()}"), operation)
        if "c" not in inputs:
            self.notes["c"] = None if request.c is None else "number"

        types, compute = (a.dtype.plain, d.dtype.plain), type_name(problem.form.accumulator)
        is_fused = request.bias is not None or request.activation or any(request.scalings)
        is_uniform = types == (b.dtype.plain, c.dtype.plain) and types in _BY_PRECISION | _BY_EX
        self.format: Callable[[Fields, Fields], str] = hipblaslt_line
        if is_uniform and not is_fused and mode != COMPUTE_TYPE_OF_MODE["bf16"]:
            is_ex = types in _BY_EX or any(self.fields[f"{x}c"] != self.fields[f"{x}d"] for x in ("ld", "stride_"))
            self.format = partial(rocblas_line, "gemm" + "_strided_batched" * (problem.batch != 1) + "_ex" * is_ex)
            self.fields |= {"r": compute, "compute_type": compute, "algo": 0, "solution_index": 0, "flags": 0}
            self.fields |= {"math_mode": mode and 1, "atomics_not_allowed": True}
            if mode and a.dtype.is_complex:  # to which rocBLAS's math mode does not apply
                self.notes["math"] = math
        else:
            self.fields |= dict.fromkeys(("scale_type", "bias_type"), type_name(problem.form.epilogue_type))
            self.fields["compute_type"] = mode or compute
            self._add_epilogue(request, inputs.get("bias"))

    def _add_epilogue(self, request: Request, bias: Matrix | None) -> None:
        self.fields["activation_type"] = _ACTIVATIONS.get(request.activation, request.activation)
        self.notes["activation"] = "erf" if request.activation == "gelu" else None
        if request.bias is not None:
            self.fields["bias_vector"] = True
            self.fields["bias_source"], self.notes["bias"] = _bias_source(bias)
        if bias is not None:
            self.fields["bias_type"] = type_name(bias.dtype)
        options = ("scaleB", "scaleA") if self._swapped else ("scaleA", "scaleB")
        for option, scaling, depth_axis in zip(options, request.scalings, (-1, -2), strict=True):
            if scaling is not None:
                self.fields[option], self.notes[option] = _scale_mode(scaling, depth_axis)


class _Stored(NamedTuple):
    operation: str
    leading: int
    stride: int
    note: str | None


def _stored(matrix: Matrix, *, may_transpose: bool) -> _Stored:
    """The column-major storage that comes nearest. The vendors count values, also where two share a byte."""
    is_transposed = may_transpose and matrix.row_major and matrix.strides[-2] != 1
    operation = "N" if not is_transposed else "C" if matrix.dtype.conjugated else "T"
    stored = matrix.transposed if is_transposed else matrix
    (*batch, rows, columns), (*steps, down, across) = stored.shape, stored.strides
    packing, is_packed_across = stored.block[0], stored.block[1] > 1
    leading = across * packing if columns > 1 and across * packing >= rows else max(rows, 1)
    axes = [(size, step * packing) for size, step in zip(batch[::-1], steps[::-1], strict=True) if size > 1]
    stride = reach = axes[0][1] if axes else 0
    is_exact = (rows <= 1 or down == 1) and (columns <= 1 or across * packing == leading) and stride >= 0
    for size, step in axes:
        is_exact, reach = is_exact and step == reach, reach * size
    if (is_packed_across or not is_exact) and 0 not in stored.shape:
        return _Stored(operation, leading, leading * columns if axes else 0, "strided")
    return _Stored(operation, leading, stride, "conjugated" if matrix.dtype.conjugated and operation == "N" else None)


def _bias_source(bias: Matrix | None) -> tuple[str, str | None]:
    """A vendor's bias has an element for each row of D, or else for each column; and a note if this one has not."""
    if bias is None:
        return "d", "number"
    *batch, down, across = bias.strides
    return "b" if across and not down else "d", "matrix" if any(batch) or (down and across) else None


def _scale_mode(scaling: Scaling, depth_axis: int) -> tuple[int, str | None]:
    """hipBLASLt's number for one scale, a vector of them or blocks; and the block, as across K by along K."""
    block = scaling.format.block or (WHOLE, WHOLE)
    across, along = block[-3 - depth_axis], block[depth_axis]
    if along == WHOLE and across in (WHOLE, 1):
        return 1 if across == WHOLE else 2, None
    return 3, f"{across}x{along}:{scaling.format.scale_dtype}"
