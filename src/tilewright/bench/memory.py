"""What NumPy and torch spell differently about the memory of an array."""

from typing import Any

import numpy as np

from tilewright.arrays.dtypes import ARRAY_TYPES, DType, as_dtype

HEADROOM = 3  # times the operands' size, for the checker, workspaces and the peers' wider copies
POISON = 0xFF  # bytes of which make a NaN in any IEEE format


def _on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray)


def _torch() -> Any:
    import torch

    return torch


def library(array: Any) -> Any:
    return np if _on_host(array) else _torch()


def as_tensor(array: Any) -> Any:
    """On the same memory, and by way of integers, since torch does not know ml_dtypes' types."""
    if array.dtype.kind == "c":
        return _torch().from_numpy(array)
    return _torch().from_numpy(array.view(f"i{array.itemsize}")).view(getattr(_torch(), array.dtype.name))


def from_tensor(tensor: Any) -> Any:
    tensor = tensor.detach().resolve_conj()
    if tensor.is_complex():
        return tensor.numpy()
    integers = tensor.view(getattr(_torch(), f"int{8 * tensor.itemsize}"))
    return integers.numpy().view(as_dtype(tensor.dtype, "a tensor", ARRAY_TYPES).numpy)


def as_bytes(array: Any) -> Any:
    """A view of an array whose last axis has no gaps."""
    return array.view(library(array).uint8)


def typed(flat: Any, dtype: DType) -> Any:
    return flat.view(dtype.numpy if _on_host(flat) else getattr(_torch(), dtype.long_name))


def as_f64(array: Any) -> Any:
    return array.astype(np.float64) if _on_host(array) else array.float().double()


def copied(array: Any) -> Any:
    """In the same order."""
    return array.copy("K") if _on_host(array) else array.clone()


def strided(flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if not _on_host(flat):
        return flat.as_strided(shape, strides)
    return np.ndarray(shape, flat.dtype, as_bytes(flat), strides=[stride * flat.itemsize for stride in strides])


def write(flat: Any, host: np.ndarray[Any, Any]) -> None:
    """By way of bytes, since torch does not know ml_dtypes' types."""
    content = as_bytes(host)
    as_bytes(flat)[: content.size] = content if _on_host(flat) else _torch().from_numpy(content)


def read(flat: Any, dtype: np.dtype[Any]) -> Any:
    return flat if _on_host(flat) else as_bytes(flat).cpu().numpy().view(dtype)


def addresses(matrices: Any) -> Any:
    """Where each matrix of a batch starts, as an int64 array on the same device."""
    if _on_host(matrices):
        return matrices.ctypes.data + matrices.strides[0] * np.arange(len(matrices), dtype=np.int64)
    steps = _torch().arange(len(matrices), device=matrices.device)
    return matrices.data_ptr() + matrices.stride(0) * matrices.itemsize * steps
