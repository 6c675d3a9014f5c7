"""Where someone's own arrays are multiplied: the rig that goes with them, and new arrays that lie as they do."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.arrays.dtypes import i8
from tilewright.arrays.libraries import CuPy, NumPy, Torch, gpu_kind
from tilewright.arrays.recognising import library_of
from tilewright.bench import memory
from tilewright.bench.cpu import CpuRig
from tilewright.bench.cuda import CudaRig
from tilewright.bench.hip import HipRig
from tilewright.bench.rig import Rig

_MARGIN = 4096  # bytes on either side of an array, in which stray writes show


def _same(array: Any) -> Any:
    return array


@dataclass(frozen=True)
class Arena:
    """Rigs work on NumPy arrays or on torch's CUDA tensors. Others are seen as those, without a copy."""

    rig: Rig
    adopt: Callable[[Any], Any] = _same  # a user's array as the rig's
    present: Callable[[Any], Any] = _same  # and back


@contextmanager
def arena_for(array: Any, *, graphs: bool) -> Iterator[Arena]:
    library = library_of(array, "a")
    if not isinstance(library, NumPy | Torch | CuPy):
        raise TypeError(f"a is a {library.name} array, but out must be writable: use NumPy, torch or CuPy")
    if graphs and not getattr(array, "is_cuda", False):
        raise ValueError("graphs=True needs torch tensors on a GPU: leave it out")
    if isinstance(library, NumPy):
        yield Arena(CpuRig())
        return
    try:
        import torch
    except ImportError as error:
        raise ValueError("timing on a GPU needs a CUDA or ROCm build of torch: install one") from error
    if isinstance(library, Torch) and not array.is_cuda:
        yield Arena(CpuRig(), memory.from_tensor, memory.as_tensor)
        return
    number = array.device.id if isinstance(library, CuPy) else array.device.index
    kind = gpu_kind(torch)
    with torch.cuda.device(number):  # tf32 stays allowed, since the kernel under test may want it
        rig = (HipRig if kind == "hip" else CudaRig)(f"{kind}:{number}", forbid_tf32=False, graphs=graphs)
        if isinstance(library, CuPy):
            yield Arena(rig, torch.from_dlpack, sys.modules["cupy"].from_dlpack)
        else:
            yield Arena(rig, lambda tensor: tensor.detach().resolve_conj())


class Replica:
    """New memory for an array of the rig's, with its shape, strides and alignment: a kernel may count on all three."""

    def __init__(self, original: Any, rig: Rig) -> None:
        library = library_of(original, "an array")
        self._original, view = original, library.view(original, "an array")
        self.dtype, (start, end) = view.dtype, view.span
        lead = _MARGIN + (library.address(original) + start) % rig.alignment
        self.bytes = rig.random(lead + end - start + _MARGIN, i8)
        self._flat = self.bytes[lead:-_MARGIN].view(original.dtype)
        if isinstance(original, np.ndarray):
            first = self._flat[-start // view.dtype.size :].view(f"V{view.dtype.size}")  # as_strided loses ml_dtypes
            self.array = as_strided(first, original.shape, original.strides).view(original.dtype)
        else:
            self.array = self._flat.as_strided(view.shape, view.strides)

    @staticmethod
    def size_of(original: Any) -> int:
        start, end = library_of(original, "an array").view(original, "an array").span
        return end - start + 2 * _MARGIN

    def restore(self) -> None:
        """Take the original's values."""
        if isinstance(self._original, np.ndarray):
            self.array[...] = self._original
        else:  # torch will not copy into a tensor whose elements overlap
            self._flat.copy_(self._original.as_strided(self._flat.shape, (1,)))

    def draw(self, palette: np.ndarray[Any, Any], seed: int) -> None:
        picks = np.random.default_rng(seed).integers(len(palette), size=len(self._flat), dtype=np.uint16)
        memory.write(self._flat, palette[picks])
