"""Where the reference is computed: by torch where its tensors live, or else by NumPy on the host."""

import ctypes
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.arrays.dtypes import ARRAY_TYPES, DType, as_dtype
from tilewright.arrays.libraries import CuPy, Jax, Loan, NumPy, Torch
from tilewright.arrays.recognising import library_of
from tilewright.arrays.view import CPU, span

Array: TypeAlias = Any  # of the space in use


class NumPySpace:
    """`xp` serves all that NumPy and torch spell alike, and the methods serve the rest."""

    xp: Any = np
    block_elements = 1 << 20  # in one f64 temporary, of which about a dozen are alive at a time
    large_product = 1 << 31  # multiply-adds, from which recomputing all of them is worth avoiding

    def adopt(self, array: Any, argument: str) -> Array:
        """A user's array as one of this space, in its own type."""
        library = library_of(array, argument)
        if isinstance(library, NumPy | Jax):
            return np.asarray(array)
        if isinstance(library, CuPy):
            return array.get()
        if isinstance(library, Torch):
            array = _plain_tensor(array, argument).cpu().resolve_conj()
            if array.itemsize == 1:  # older versions do not export fp8
                return array.view(sys.modules["torch"].uint8).numpy().view(dtype_of(array, argument).numpy)
        loan = Loan(array, 0, argument)
        return _copy_of(loan) if loan.view.device == CPU else np.from_dlpack(array, device="cpu")

    def widen(self, values: Any) -> Array:
        """An array of this space, or numbers of the host, in f64: both parts, if they are complex."""
        return np.asarray(values, np.complex128 if np.iscomplexobj(values) else np.float64)

    def integers(self, values: Any) -> Array:
        return np.asarray(values, np.int64)

    def host(self, x: Array) -> Array:
        """A wide or boolean array of this space, as NumPy's."""
        return np.asarray(x)

    def erfc(self, x: Array) -> Array:
        return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)

    def largest(self, x: Array, count: int) -> list[int]:
        """The flat positions of the largest elements."""
        return [int(position) for position in np.argpartition(x.ravel(), -count)[-count:]]


class TorchSpace:
    def __init__(self, device: Any) -> None:
        import torch

        self.xp, self._device = torch, device
        # On a GPU, a block must outlast the launches and the waits that it costs.
        self.block_elements = NumPySpace.block_elements if device.type == "cpu" else 1 << 24
        self.large_product = NumPySpace.large_product if device.type == "cpu" else 1 << 38

    def adopt(self, array: Any, argument: str) -> Array:
        return _plain_tensor(array, argument)

    def widen(self, values: Any) -> Array:
        torch = self.xp
        is_complex = values.is_complex() if torch.is_tensor(values) else np.iscomplexobj(values)
        return torch.as_tensor(values, dtype=torch.complex128 if is_complex else torch.float64, device=self._device)

    def integers(self, values: Any) -> Array:
        return self.xp.as_tensor(values, dtype=self.xp.int64, device=self._device)

    def host(self, x: Array) -> Array:
        return x.resolve_conj().cpu().numpy()

    def erfc(self, x: Array) -> Array:
        return x.erfc()

    def largest(self, x: Array, count: int) -> list[int]:
        return list(x.ravel().topk(count).indices.tolist())


ArraySpace: TypeAlias = NumPySpace | TorchSpace


def space_for(arrays: Iterable[tuple[str, Any]]) -> ArraySpace:
    """The space for these named arrays. A mixture of libraries or devices meets on the host."""
    devices = {each.device if isinstance(library_of(each, name), Torch) else None for name, each in arrays}
    return NumPySpace() if None in devices or len(devices) > 1 else TorchSpace(*devices)


def dtype_of(array: Array, argument: str, among: Sequence[DType] = ARRAY_TYPES) -> DType:
    return as_dtype(getattr(array.dtype, "name", array.dtype), argument, among)  # a name leaves out the byte order


def _plain_tensor(tensor: Any, argument: str) -> Any:
    tensor = tensor.detach().resolve_neg()
    library_of(tensor, argument).view(tensor, argument)  # refuses sparse tensors, and those without data
    return tensor


def _copy_of(loan: Loan) -> Array:
    """Read host memory directly, since `numpy.from_dlpack` does not know bf16."""
    view = loan.view
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype.numpy)
    start, end = span(view.shape, view.strides, view.dtype.size)
    memory = bytes((ctypes.c_char * (end - start)).from_address(loan.address + start))
    strides = [stride * view.dtype.size for stride in view.strides]
    return np.ndarray(view.shape, view.dtype.numpy, memory, -start, strides)
