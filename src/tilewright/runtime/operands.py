"""A call's arrays, by their names: what tells one signature from another, and what an `Op` gets to see of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Complex, Real
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from tilewright.arrays.libraries import DLPack, IrregularArrayError, Library, stream_handle
from tilewright.arrays.recognising import LIBRARY_OF_TYPE, common_library, library_of
from tilewright.arrays.view import View
from tilewright.formats.array import PARTS, QuantizedArray, parts_of
from tilewright.formats.format import Format
from tilewright.process import delaying_forks
from tilewright.targets.launch import Values

Arrays: TypeAlias = Mapping[str, Any]

_parts_of = attrgetter(*PARTS)


@delaying_forks()
def of_plain_numpy(arrays: Values) -> bytes | None:
    """The native function takes this one's place in the first call, since LLVM takes a while to load."""
    from tilewright.targets.launcher.builtin import builtins

    globals()["of_plain_numpy"] = native = builtins().signature
    return native(arrays)


def read(arrays: Values) -> tuple[object, Values]:
    """Their signature and their addresses. It raises whatever it meets, for an array that needs a closer look."""
    if (packed := of_plain_numpy(arrays)) is not None:
        return packed, arrays
    for array in arrays:
        if type(array) not in LIBRARY_OF_TYPE:
            return _read_in_parts(arrays)
    return LIBRARY_OF_TYPE[type(arrays[0])].read(arrays)


def _read_in_parts(arrays: Values) -> tuple[object, Values]:
    outline: Values = ()
    parts: Values = ()
    for array in arrays:
        if not isinstance(array, QuantizedArray):
            outline += (None,)
            parts += (array,)
            continue
        data, scale, zero, tensor_scale, order = _parts_of(array)
        outline += array.format, tensor_scale is None, order is None  # the format says whether there is a zero
        parts += data, scale
        if not (zero is tensor_scale is order is None):
            parts += (*[part for part in (zero, tensor_scale, order) if part is not None],)
    if (packed := of_plain_numpy(parts)) is not None:
        return (outline, packed), parts
    signature, addresses = LIBRARY_OF_TYPE[type(parts[0])].read(parts)
    return (outline, signature), addresses


def _named_parts(name: str, array: QuantizedArray) -> Iterator[tuple[str, str, Any]]:
    """The data goes by the operand's own name."""
    for field, part in parts_of(array).items():
        yield field, name if field == "data" else f"{name}.{field}", part


def in_parts(arrays: Arrays) -> Arrays:
    """In the order of their addresses."""
    parts: dict[str, Any] = {}
    for name, array in arrays.items():
        if isinstance(array, QuantizedArray):
            parts |= {its_name: part for _, its_name, part in _named_parts(name, array)}
        else:
            parts[name] = array
    return parts


def described(library: Library, arrays: Arrays) -> tuple[dict[str, View], dict[str, Format]]:
    views = {name: library.view(part, name) for name, part in in_parts(arrays).items()}
    return views, {name: array.format for name, array in arrays.items() if isinstance(array, QuantizedArray)}


def usable(arrays: Arrays, written: Iterable[str], stream: Any, *, copies: bool) -> tuple[Library, Arrays]:
    """As their library's methods take them: loans of DLPack's, and with `copies` regular copies of irregular ones."""
    library = common_library(in_parts(arrays))

    def regular(array: Any, name: str) -> Any:
        try:
            library.view(array, name)
        except IrregularArrayError as error:
            if name in written and error.footprint:  # which the copy would hide
                error.footprint.check_as_result(name)
            if stream is not None:  # the copy would be made on the current one
                raise
            return library.regular_copy(array)
        return array

    if isinstance(library, DLPack):
        handle, borrow = 0 if stream is None else stream_handle(stream), library.borrow
        return library, _converted(arrays, lambda array, name: borrow(array, handle, name, writes=name in written))
    return library, _converted(arrays, regular) if copies else arrays


def _converted(arrays: Arrays, convert: Callable[[Any, str], Any]) -> Arrays:
    def one(name: str, array: Any) -> Any:
        if not isinstance(array, QuantizedArray):
            return convert(array, name)
        parts = {field: convert(part, its_name) for field, its_name, part in _named_parts(name, array)}
        return array.unchecked(format=array.format, **parts)

    return {name: one(name, array) for name, array in arrays.items()}


def as_number(given: Any) -> complex | None:
    """The value of a number, or of an array without dimensions in host memory; None for anything else."""
    if type(given) in LIBRARY_OF_TYPE and getattr(given, "ndim", None):  # the usual case; the rest is slow
        return None
    on_host = type(given) is np.ndarray or (getattr(given, "is_cpu", False) and not given.requires_grad)
    is_single = on_host and given.ndim == 0 and not library_of(given, "a scalar").loss_in_reading(given)
    if isinstance(given, np.generic) or is_single:
        given = given.item()
    if not isinstance(given, Complex):
        return None
    return float(given.real) if isinstance(given, Real) or not given.imag else complex(given)
