"""Reading a call's pointers and scalars: each becomes a description that can key a cache, and a value.

Nothing here raises for a bad argument, since the order of the checks decides whether it is ever looked at.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.ctypeslib import as_array

from tilewright.arrays.dtypes import RESULT_TYPES, DType, i32, i64, u64
from tilewright.arrays.libraries import DLPack, IrregularArrayError, Jax, Library, Loan, WatchedCallError
from tilewright.arrays.recognising import LIBRARY_OF_TYPE, library_of
from tilewright.arrays.view import ALIGNMENT, CPU, Device, alignment_of
from tilewright.blas.call import COMPUTE_TYPES
from tilewright.blas.enums import Status
from tilewright.float_mode import in_ieee_mode
from tilewright.planning.request import Number, kind_of
from tilewright.products.log import number_at
from tilewright.runtime.dispatch import ready, remember
from tilewright.runtime.operands import as_number


class Buffer(NamedTuple):
    """The memory behind a pointer, or what holds for all that is behind a pointer array."""

    dtype: DType | None  # None behind an array of addresses
    size: int  # in bytes
    alignment: int
    device: Device
    writable: bool
    library: Library


class Flaw(NamedTuple):
    """Why an argument cannot be used."""

    status: Status
    message: str


Pointer: TypeAlias = Buffer | Flaw | None  # None for a null one, and for a pointer array that holds a null
Scalar: TypeAlias = Pointer | Number


class Reader:
    """For one call. It holds the arrays that DLPack lends until the call is over."""

    __slots__ = ("loans", "stream")

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.loans: list[Loan] = []

    def pointer(self, array: Any, name: str) -> tuple[Pointer, int]:
        if array is None:
            return None, 0
        try:
            library = LIBRARY_OF_TYPE.get(type(array)) or library_of(array, name)
            if library.is_lent and isinstance(library, DLPack):
                self.loans.append(array := library.borrow(array, self.stream, name))
            key, (address,) = library.read((array,))
            return ready.get(key) or _examine(key, library, array, name), address
        except WatchedCallError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            return Flaw(Status.invalid_pointer, f"{name} is no pointer: {error}"), 0

    def pointer_array(self, given: Any, name: str, count: int) -> tuple[Pointer, int | list[int]]:
        """The value is the address of a table, or else the addresses to put in one."""
        if count <= 0 or not isinstance(given, Sequence):
            return self._addresses(given, name, max(count, 0))
        if len(given) < count:
            return _too_few(name, len(given), count), 0
        pointers, addresses = zip(*[self.pointer(given[index], name) for index in range(count)], strict=True)
        return _common(tuple(dict.fromkeys(pointers)), name), list(addresses)

    def _addresses(self, given: Any, name: str, count: int) -> tuple[Pointer, int]:
        table, address = self.pointer(given, name)
        if not isinstance(table, Buffer):
            return table, address
        if table.dtype not in (i64, u64):
            wanted = "a sequence of flat arrays, or an int64 array of addresses"
            return Flaw(Status.invalid_pointer, f"{name} is one array of {table.dtype}: pass {wanted}"), address
        if table.size < 8 * count:
            return _too_few(name, table.size // 8, count), address
        alignment = ALIGNMENT  # what a GPU's memory holds is taken on trust, since looking would mean waiting
        if table.device == CPU and count:
            entries = as_array((ctypes.c_uint64 * count).from_address(address))
            if not entries.min():
                return None, address
            alignment = alignment_of(int(np.bitwise_or.reduce(entries)))
        return Buffer(None, 0, alignment, table.device, True, table.library), address

    def host_scalar(self, given: Any, name: str, compute: DType) -> tuple[Scalar, complex]:
        """A number, or the first element of an array in host memory."""
        try:
            number = given if type(given) in (float, int) else as_number(given)
        except OverflowError:
            number = 1 << 1024
        if number is not None:
            return rounded(number, compute, name)
        held, address = self.pointer(given, name)
        if not isinstance(held, Buffer):
            return held, 0
        if held.device != CPU:
            mend = "pass a number, or set the handle's pointer_mode to 'device'"
            return Flaw(Status.invalid_pointer, f"{name} is on {held.device} in host pointer mode: {mend}"), 0
        if held.dtype is None or held.dtype not in (*RESULT_TYPES, i64) or not held.size:
            return Flaw(Status.invalid_value, f"{name} is an array that holds no number"), 0
        return rounded(number_at(address, held.dtype), compute, name)

    def device_scalar(self, given: Any, name: str) -> tuple[Scalar, complex]:
        """The value is its address."""
        if isinstance(given, int | float | complex | np.generic):
            mend = "pass an array on the device, or set the handle's pointer_mode to 'host'"
            return Flaw(Status.invalid_pointer, f"{name} is a number in device pointer mode: {mend}"), 0
        return self.pointer(given, name)


def _examine(key: object, library: Library, array: Any, name: str) -> Buffer | Flaw:
    try:
        view = library.view(array, name)
    except IrregularArrayError as error:
        is_misaligned = library.address(array) % array.dtype.itemsize
        return Flaw(Status.invalid_size if is_misaligned else Status.invalid_pointer, str(error))
    length = view.shape[0] if view.shape else 1
    if len(view.shape) > 1 or (length > 1 and view.strides != (1,)):
        layout = f"{name} has shape {tuple(view.shape)} and strides {tuple(view.strides)}"
        return Flaw(Status.invalid_pointer, f"{layout}: a pointer is an array with one axis and no gaps")
    if view.dtype.conjugated:
        return Flaw(Status.invalid_pointer, f"{name} is lazily conjugated: use its .resolve_conj()")
    writable = view.writable and not isinstance(library, Jax)
    return remember(key, Buffer(view.dtype, length * view.dtype.size, view.alignment, view.device, writable, library))


def _too_few(name: str, length: int, count: int) -> Flaw:
    return Flaw(Status.invalid_size, f"{name} has {length} pointers, but batch_count is {count}")


def _common(pointers: tuple[Pointer, ...], name: str) -> Pointer:
    """What holds for each of these."""
    buffers = [each for each in pointers if isinstance(each, Buffer)]
    if len(buffers) < len(pointers):
        return None if None in pointers else next(each for each in pointers if isinstance(each, Flaw))
    dtypes, sizes, alignments, devices, writable, libraries = zip(*buffers, strict=True)
    if len(set(dtypes)) > 1:
        return Flaw(Status.invalid_value, f"the arrays in {name} differ in type")
    if len({*zip(devices, libraries, strict=True)}) > 1:
        return Flaw(Status.invalid_pointer, f"the arrays in {name} differ in their device or their library")
    return Buffer(dtypes[0], min(sizes), min(alignments), devices[0], all(writable), libraries[0])


@lru_cache(1024)
@in_ieee_mode
def rounded(number: complex, compute: DType, name: str) -> tuple[Number | Flaw, complex]:
    """A scalar as the compute type holds it, so that both pointer modes see the same value."""
    try:
        kind = kind_of(complex(number))
    except OverflowError:
        return Flaw(Status.invalid_value, f"{name} is too large for a float"), 0
    if (kind is Number.COMPLEX and not compute.is_complex) or (kind is Number.REAL and compute is i32):
        return Flaw(Status.invalid_value, f"{name} is {number}, which the compute type {compute} cannot hold"), number
    number = number if kind is Number.COMPLEX else number.real
    if compute in COMPUTE_TYPES:
        with np.errstate(over="ignore", under="ignore"):
            number = complex(compute.numpy.type(number))
    return kind_of(number), number if number.imag else float(number.real)
