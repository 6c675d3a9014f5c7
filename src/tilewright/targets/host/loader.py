"""Loading object code into the process."""

import itertools
import sys
import weakref
from functools import lru_cache

from llvmlite import binding

from tilewright.process import immortal
from tilewright.targets import llvm

_LIBRARIES_PER_JIT = 32  # a JIT takes 100 kB, and keeps 8 kB of each library that it has ever loaded

_numbers = itertools.count()
_linked: dict[int, tuple[binding.LLJIT, binding.ResourceTracker]] = immortal({})
_unused: list[int] = []  # the collector leaves these to the next load


@lru_cache(1)
def _jit(generation: int) -> binding.LLJIT:
    """ORC rather than MCJIT, which takes the process down on a symbol that it cannot resolve.

    JITLink, where there is one, keeps a library in one piece. The older linker may put its constants out of the
    code's reach, beyond a large array, and then aborts.
    """
    return binding.create_lljit_compiler(use_jit_link=sys.platform != "win32")


class LoadedObject:
    """Object code, which stays loaded as long as this lives."""

    def __init__(self, code: bytes, *symbols: str) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        with llvm.in_use():
            while _unused:
                _linked[_unused[0]][1].close()  # while its JIT still lives
                del _linked[_unused.pop(0)]
            number = next(_numbers)
            jit = _jit(number // _LIBRARIES_PER_JIT)
            tracker = builder.link(jit, f"tilewright{number}")
            _linked[number] = jit, tracker
            weakref.finalize(self, _unused.append, number).atexit = False
        self.addresses: list[int] = [tracker[symbol] for symbol in symbols]


def load(code: bytes, *symbols: str) -> list[int]:
    """The addresses of `symbols`, which stay valid for the life of the process."""
    return immortal(LoadedObject(code, *symbols)).addresses
