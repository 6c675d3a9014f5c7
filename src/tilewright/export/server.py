"""Python's side of the C library's GPU calls. It runs those that are new to the library, and hands it their plans."""

import ctypes
from functools import cache

from tilewright import __version__
from tilewright.arrays.dtypes import DType
from tilewright.arrays.libraries import NumPy
from tilewright.arrays.view import ALIGNMENT, GPU_KINDS, alignment_of
from tilewright.blas.call import Call, describe
from tilewright.blas.checks import Given, ScalarsNeeded
from tilewright.blas.dispatch import read_back
from tilewright.blas.enums import DTYPES, BlasError, DataType, GemmFlags, MathMode, PointerMode, Status
from tilewright.blas.handle import Handle
from tilewright.blas.planning import BlasOp, index_of, work_for
from tilewright.blas.pointers import Buffer, Pointer, Scalar, rounded
from tilewright.export.signatures import BATCHINGS, POINTERS, ROUTINES, WORDS
from tilewright.process import immortal
from tilewright.runtime.dispatch import ready, remember
from tilewright.targets import current_device
from tilewright.targets.launcher.builtin import builtins
from tilewright.targets.launcher.target import table_of

OPEN, RUN, SURVEY = range(3)
MOST_SOLUTIONS, CAUSE_BYTES = 256, 512
_BOUNDLESS = 1 << 62  # the size of what lies behind a bare pointer
_LIBRARY = NumPy()  # which knows no streams, and leaves that to the handle


class _Request(ctypes.Structure):
    """As in internal.h. Python fills in the fields from `table` on, and for OPEN the device and the math mode."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (*WORDS, *POINTERS, "wish", "device", "pointer_mode", "math_mode")),
        ("stream", ctypes.c_uint64),
        ("scalars", ctypes.c_double * 4),
        ("target", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("table", "table_bytes", "launch", "solution_count")),
        ("solutions", ctypes.c_int32 * MOST_SOLUTIONS),
        ("cause", ctypes.c_char * CAUSE_BYTES),
    )


class _BareOp(BlasOp):
    """As in rocBLAS, results are taken to lie apart from the factors. Blocks of one matrix would seem not to."""

    hazards = ()
    slots = (*BlasOp.slots, "sizes")


def address(version: str) -> int | None:
    """Of the function that the library calls."""
    if version != __version__:
        raise ImportError(f"this library is from Tilewright {version}, and Python has {__version__}: export it again")
    return ctypes.cast(_CALLBACK, ctypes.c_void_p).value


def _answer(pointer: "ctypes._Pointer[_Request]") -> int:
    request = pointer.contents
    try:
        (_open if request.wish == OPEN else _serve)(request)
    except BaseException as error:  # which cannot pass through C
        cause = error.args[1] if isinstance(error, BlasError) else f"{type(error).__name__}: {error}"
        request.cause = cause.encode(errors="replace")[: CAUSE_BYTES - 1]
        if isinstance(error, BlasError):
            return error.status
        return Status.memory_error if isinstance(error, MemoryError) else Status.internal_error
    return Status.success


_CALLBACK = immortal(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Request))(_answer))


def _handle(request: _Request) -> Handle:
    target = request.target.decode()
    return Handle(f"{target}:{request.device}") if target in GPU_KINDS else Handle(target=target)


def _open(request: _Request) -> None:
    """As in rocBLAS, a handle belongs to the device that is current when it is made."""
    if (target := request.target.decode()) in GPU_KINDS:
        request.device = current_device(target)
    (handle := _handle(request)).math_mode = MathMode.xf32
    request.math_mode = handle.math_mode


def _serve(request: _Request) -> None:
    handle, call = _handle(request), _call(request)
    handle.stream, target = request.stream, handle._target
    given, values = _read(request, call, handle)

    def work_of(given: Given) -> BlasOp | None:
        key = call, given, target, request.math_mode, _BareOp
        return ready.get(key) or remember(key, work_for(*key))

    try:
        work, can_repeat = work_of(given), True
    except ScalarsNeeded:
        work, can_repeat = work_of(given := read_back(handle, call, given, values)), False
    if work and request.wish == SURVEY:
        candidates = BlasOp(call, given, target, request.math_mode).plan.candidates
        indices = [index_of(each.name) for each in candidates if each.supported][:MOST_SOLUTIONS]
        request.solution_count, request.solutions[: len(indices)] = len(indices), indices
    elif work and not call.flags & GemmFlags.check_solution_index:
        work.launcher((*values,), request.stream)
        if can_repeat and (table := table_of(work.launcher)):
            # The library takes over the copy.
            request.table = ctypes.memmove(_libc().malloc(len(table)), table, len(table))
            request.table_bytes, request.launch = len(table), builtins().addresses["launch"]


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    return libc


def _call(request: _Request) -> Call:
    batching = BATCHINGS[request.batching] + ("", "_n", "_k")[request.cut]
    types = (getattr(request, f"{name}_type") for name in ("a", "b", "c", "d", "compute"))
    names = request.trans_a, request.trans_b, *types, request.algo, request.flags, request.uplo
    sizes = (*WORDS[WORDS.index("m") : WORDS.index("a_type")], "solution_index")
    function = ROUTINES[request.routine] + batching + "_ex" * request.is_ex
    return describe(function, names, (*(getattr(request, name) for name in sizes),))


def _read(request: _Request, call: Call, handle: Handle) -> tuple[Given, list[complex]]:
    compute, values = DTYPES[DataType(request.compute_type)], [getattr(request, name) for name in POINTERS]

    def buffer(address: int, dtype: DType | None) -> Pointer:
        alignment = alignment_of(address) if dtype else ALIGNMENT  # what a table holds is taken on trust
        return (
            Buffer(dtype, _BOUNDLESS * bool(dtype), alignment, handle._target.device, True, _LIBRARY)
            if address
            else None
        )

    def scalar(place: int) -> Scalar:
        if request.pointer_mode == PointerMode.device or not values[place]:
            return buffer(values[place], call.scalar_type(compute))
        number = complex(*request.scalars[2 * (place - 4) :][:2])
        kind, values[place] = rounded(number, call.scalar_type(compute), POINTERS[place])
        return kind

    dtypes = (None if call.has_pointer_arrays else DTYPES.get(each or DataType.invalid) for each in call.types[:4])
    a, b, c, d = map(buffer, values[:4], dtypes)
    return Given(a, b, c, d, scalar(4), scalar(5), compute, bool(request.c) and request.c == request.d), values
