"""IEEE arithmetic for Python, NumPy and LLVM, whatever mode another library has left the thread in.

`torch.set_flush_denormal` and libraries built with -ffast-math flush subnormals, and `fesetround` changes the rounding.
Either would reach a kernel through its constants and arguments, and stay in the disk cache.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

(_SUBNORMAL,), _SLIVER = struct.unpack("d", struct.pack("q", 1)), 2.0**-60


def is_ieee() -> bool:
    """Whether this thread keeps subnormals and rounds to nearest. Trying it is quicker than a call of C."""
    return _SUBNORMAL + _SUBNORMAL > 0.0 and 1.0 + _SLIVER == 1.0 - _SLIVER


@cache
def _libm() -> tuple[ctypes.CDLL, object]:
    """The library that has <fenv.h>, and its FE_DFL_ENV."""
    if sys.platform == "win32":
        return ctypes.CDLL("ucrtbase"), (ctypes.c_uint32 * 2)(0x3F00_003F, 0)
    libm = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return libm, ctypes.byref(ctypes.c_char.in_dll(libm, "_FE_DFL_ENV"))
    return libm, ctypes.c_void_p(-1)


@contextmanager
def ieee_mode() -> Iterator[None]:
    (libm, default), callers = _libm(), ctypes.create_string_buffer(64)
    libm.fegetenv(callers)
    try:
        libm.fesetenv(default)
        yield
    finally:
        libm.fesetenv(callers)


def in_ieee_mode(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For functions that are called often: it costs next to nothing where the mode is right already."""

    @wraps(function)
    def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if is_ieee():
            return function(*arguments, **options)
        with ieee_mode():
            return function(*arguments, **options)

    return guarded
