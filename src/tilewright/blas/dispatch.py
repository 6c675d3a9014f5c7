"""From any of the functions to a launch, with rocBLAS's statuses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np

from tilewright.arrays.dtypes import DType, f32
from tilewright.arrays.libraries import Library
from tilewright.arrays.view import CPU
from tilewright.blas.call import Call, describe
from tilewright.blas.checks import Given, ScalarsNeeded
from tilewright.blas.enums import BlasError, GemmFlags, PointerMode, Status
from tilewright.blas.handle import Handle
from tilewright.blas.overlap import check_apart
from tilewright.blas.planning import SLOTS, BlasOp, index_of, work_for
from tilewright.blas.pointers import Buffer, Reader, Scalar, rounded
from tilewright.planning.request import Number
from tilewright.products import log
from tilewright.products.bench_lines import rocblas_line
from tilewright.runtime.dispatch import UNREADABLE, ready, remember
from tilewright.runtime.operands import read
from tilewright.targets.driver import DriverError
from tilewright.targets.target import Target

_SCALARS = {name: SLOTS.index(name) for name in ("alpha", "beta")}
_OUT = SLOTS.index("out")
_NULL_SCALAR = float("nan")  # in a log
_CHECK_ONLY, _ON_DEVICE = GemmFlags.check_solution_index.value, PointerMode.device.value


class _Survey(NamedTuple):
    """Stands in for a handle, to have a call list its solutions instead of running."""

    handle: Any
    found: dict[int, str]


def solutions(function: Callable[..., None], handle: Handle, *arguments: Any, **offsets: Any) -> dict[int, str]:
    """The values of `solution_index` that `function(handle, *arguments)` can use, best first, with their names.

    The call is checked, but nothing is computed or logged.
    """
    function(survey := _Survey(handle, {}), *arguments, **offsets)
    return survey.found


def run(handle: Any, function: str, pointers: tuple[Any, ...], names: tuple[Any, ...], *numbers: Any) -> None:
    """`pointers` are alpha, beta, a, b, c and d. The rest is as `describe` takes it."""
    key: Hashable
    try:
        alpha, beta, a, b, c, d = pointers
        signature, addresses = read((a, b, c, d) if d is not c else (a, b, c))
        modes = handle._target, handle._math_mode, handle._pointer_mode, handle._stream is None
        key = (function, names, *map(index, numbers), *modes, signature, type(alpha), type(beta))
        known = ready.get(key)
    except UNREADABLE:
        key = known = None
    try:
        if known is not None:
            compute, works = known
            (of_alpha, alpha), (of_beta, beta) = rounded(alpha, compute, "alpha"), rounded(beta, compute, "beta")
            if found := works.get((of_alpha, of_beta)):
                work, note_write = found
                at_d = addresses[2:] * (d is c)
                work.launcher((*addresses, *at_d, alpha, beta), _stream(handle, work.current_streams))
                return note_write(d)  # type: ignore[no-any-return]
        return _run_with_care(handle, function, pointers, names, numbers, key)
    except MemoryError as error:
        raise BlasError(Status.memory_error, str(error)) from error
    except DriverError as error:
        raise BlasError(Status.internal_error, str(error)) from error


def _run_with_care(
    handle: Any,
    function: str,
    pointers: tuple[Any, ...],
    names: tuple[Any, ...],
    numbers: tuple[Any, ...],
    key: Hashable,
) -> None:
    handle, found = handle if type(handle) is _Survey else (handle, None)
    if not isinstance(handle, Handle):
        raise BlasError(Status.invalid_handle, f"handle must be a tw.blas.Handle, not {type(handle).__name__}")
    call, target, reader = describe(function, names, numbers), handle._target, Reader(handle._raw_stream or 0)
    given, values = _read(reader, call, handle._pointer_mode == _ON_DEVICE, *pointers)
    if log.PATH and found is None:
        log.write(_line(handle, call, given, values))
    try:
        work = _work_for(call, given, handle)
    except ScalarsNeeded:
        work = _work_for(call, given := read_back(handle, call, given, values), handle)
    if work and found is not None:
        candidates = BlasOp(call, given, target, handle._math_mode).plan.candidates
        found |= {index_of(each.name): each.name for each in candidates if each.supported}
    if not work or found is not None or int(call.flags) & _CHECK_ONLY:
        return
    _launch(target, work, values, stream := _stream(handle, work.current_streams))
    if reader.loans:  # the lender cannot tell when we are done with its memory
        target.synchronize(stream)
    if handle._stream is not None and target.device != CPU:
        _keep(handle, call, given, pointers)
    if isinstance(given.d, Buffer) and given.d.dtype:
        for array in _arrays(call, pointers[-1]):
            given.d.library.note_write(array)
        if key and _is_usual(handle, call, given, pointers):
            works = (ready.get(key) or remember(key, (call.scalar_type(given.compute), dict[object, object]())))[1]
            works[given.alpha, given.beta] = work, given.d.library.note_write


def _is_usual(handle: Handle, call: Call, given: Given, pointers: tuple[Any, ...]) -> bool:
    """Whether a call of the same signature, with scalars of the same kinds, needs nothing but the launch."""
    c, d = call.operands[2:]
    by_value = all(type(each) in (int, float, complex) for each in pointers[:2])
    may_alias = pointers[4] is pointers[5] or c[1:] == d[1:]  # else the status depends on their addresses
    is_plain = all(isinstance(each, Buffer) for each in given[:4]) and all(isinstance(x, Number) for x in given[4:6])
    is_plain = is_plain and len({each.library for each in given[:4] if isinstance(each, Buffer)}) == 1
    return by_value and may_alias and is_plain and not (call.has_pointer_arrays or log.PATH) and handle._stream is None


def _work_for(call: Call, given: Given, handle: Handle) -> BlasOp | None:
    """None for a quick return."""
    key = call, given, handle._target, handle._math_mode
    return ready.get(key) or remember(key, work_for(*key))


def _read(
    reader: Reader, call: Call, on_device: bool, alpha: Any, beta: Any, a: Any, b: Any, c: Any, d: Any
) -> tuple[Given, list[Any]]:
    """The descriptions of the arguments, and their values by slot."""
    read: Any = reader.pointer_array if call.has_pointer_arrays else reader.pointer
    count = (call.batch,) * call.has_pointer_arrays
    is_one = d is c
    (a, at_a), (b, at_b), (c, at_c) = read(a, "a", *count), read(b, "b", *count), read(c, "c", *count)
    d, at_d = (c, at_c) if is_one else read(d, "d", *count)
    if on_device:
        alpha, alpha_value = reader.device_scalar(alpha, "alpha")
        beta, beta_value = reader.device_scalar(beta, "beta")
        compute = call.compute or _type_in(c, a, b, beta)
    else:
        compute = call.compute or _type_in(c, a, b)
        alpha, alpha_value = reader.host_scalar(alpha, "alpha", call.scalar_type(compute))
        beta, beta_value = reader.host_scalar(beta, "beta", call.scalar_type(compute))
    in_place = bool(at_c) and at_c == at_d and call.operands[2].offset == call.operands[3].offset
    return Given(a, b, c, d, alpha, beta, compute, in_place), [at_a, at_b, at_c, at_d, alpha_value, beta_value]


def _type_in(*pointers: Scalar) -> DType:
    """The first type among them. Without any there is nothing to compute, and f32 serves for the log."""
    for each in pointers:
        if isinstance(each, Buffer) and each.dtype:
            return each.dtype
    return f32


def _stream(handle: Handle, currents: Sequence[Callable[[], int]]) -> int:
    if handle._raw_stream is not None:
        return handle._raw_stream
    stream = currents[0]()
    if len(currents) > 1 and any(current() != stream for current in currents):
        raise BlasError(Status.invalid_value, "the arrays' libraries are on different streams: set the handle's stream")
    return stream


def read_back(handle: Handle, call: Call, given: Given, values: list[Any]) -> Given:
    """Wait for the device's scalars, and go on as if the host had passed them."""
    target, compute = handle._target, call.scalar_type(given.compute)
    scalars: dict[str, Any] = {name: getattr(given, name) for name in ("alpha", "beta")[call.k == 0 :]}
    stream = _stream(handle, [each.library.current_stream(target.device) for each in scalars.values()])
    for name in scalars:
        content = target.read_back(values[_SCALARS[name]], compute.size, stream)
        if content is None:
            cause = f"an operand is None, so {name} must be read back, which a graph's capture does not allow"
            raise BlasError(Status.invalid_pointer, f"{cause}: pass every operand, or use host pointer mode")
        number = complex(np.frombuffer(content, compute.numpy)[0])
        scalars[name], values[_SCALARS[name]] = rounded(number, compute, name)
    return given._replace(**scalars)


def _launch(target: Target, work: BlasOp, values: list[Any], stream: int) -> None:
    """Pointer arrays that came as sequences are still lists of addresses, which go to the device in one piece."""
    if not work.tables:
        return work.launcher(tuple(values), stream)
    launcher = work.launcher
    listed = [slot for slot in work.tables if type(values[slot]) is list]
    if _OUT in listed:
        batches = {slot: (work.tables[slot], tuple(values[slot])) for slot in listed}
        check_apart(batches.pop(_OUT), *batches.values())
    settled = [0 if type(each) is list else each for each in values]
    if not listed:
        return launcher(tuple(settled), stream)
    tables = np.array([values[slot] for slot in listed], np.uint64)
    with target.uploaded(tables, stream) as address:
        for row, slot in enumerate(listed):
            settled[slot] = address + row * tables.strides[0]
        return launcher(tuple(settled), stream)


def _arrays(call: Call, pointer: Any) -> list[Any]:
    """Those of a pointer that has passed the checks."""
    is_listed = call.has_pointer_arrays and isinstance(pointer, Sequence)
    return [pointer[index] for index in range(call.batch)] if is_listed else [pointer]


def _keep(handle: Handle, call: Call, given: Given, pointers: tuple[Any, ...]) -> None:
    """An array that is dropped must not have its memory reused before the handle's stream is done with it."""
    arrays: dict[Library, list[Any]] = {}
    for buffer, pointer in zip((given.alpha, given.beta, *given[:4]), pointers, strict=True):
        if isinstance(buffer, Buffer) and buffer.device == handle._target.device:
            arrays.setdefault(buffer.library, []).extend(_arrays(call, pointer))
    for library, its_own in arrays.items():
        library.keep_for(handle._stream, handle._target.device, its_own)


def _line(handle: Handle, call: Call, given: Given, values: list[Any]) -> str:
    fields, notes, dtype = dict(call.fields(given.compute)), {}, call.scalar_type(given.compute)
    for name, slot in _SCALARS.items():
        scalar = getattr(given, name)
        if isinstance(scalar, Buffer) and scalar.size >= dtype.size:
            fields[name], notes[name] = log.scalar_in(scalar.device, values[slot], dtype)
        else:
            fields[name] = values[slot] if isinstance(scalar, Number) else _NULL_SCALAR
    fields["math_mode"] = int(handle.math_mode) or None
    fields["atomics_allowed" if handle.atomics_mode else "atomics_not_allowed"] = True
    return rocblas_line(call.function, fields, notes)
