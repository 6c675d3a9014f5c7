"""What every operation does with its arguments, off the path of a warm call."""

from typing import Any

from tilewright.arrays.libraries import IrregularArrayError, Library, stream_handle
from tilewright.arrays.view import CPU, Device


def regular(library: Library, array: Any, name: str, stream: Any, *, is_result: bool = False) -> Any:
    """An array that kernels can use: itself, or a copy if it is byte-swapped, misaligned or lazily negated."""
    try:
        library.view(array, name)
    except IrregularArrayError as error:
        if is_result and error.footprint:  # which the copy would hide
            error.footprint.check_as_result(name)
        if stream is not None:  # the copy would be made on the current one
            raise
        return library.regular_copy(array)
    return array


def stream_for(stream: Any, device: Device) -> int:
    """The handle of a stream that the caller names."""
    if device == CPU:
        raise ValueError("stream is for arrays on a GPU, and these are on the CPU: leave it out")
    return stream_handle(stream)
