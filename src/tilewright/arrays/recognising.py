"""Which library an array is from, and the arrays that are refused since they carry more than their values."""

import sys
from collections.abc import Mapping
from inspect import getattr_static
from typing import Any

import numpy as np

from tilewright.arrays.libraries import CuPy, DLPack, Jax, Library, Loan, NumPy, Torch

LIBRARY_OF_TYPE: dict[type, Library] = {}
_instances: dict[type[Library], Library] = {}


def instance_of(kind: type[Library]) -> Library:
    return _instances.get(kind) or _instances.setdefault(kind, kind())


LIBRARY_OF_TYPE[Loan] = instance_of(DLPack)


def library_of(array: object, argument: str) -> Library:
    if type(array) not in LIBRARY_OF_TYPE:
        LIBRARY_OF_TYPE[type(array)] = instance_of(_classify(array, argument))
    return LIBRARY_OF_TYPE[type(array)]


def common_library(arrays: Mapping[str, Any]) -> Library:
    """That of the first of some named arrays, which the others must share."""
    (first, library), *others = ((name, library_of(array, name)) for name, array in arrays.items())
    for name, other in others:
        if other is not library:
            raise TypeError(f"{name} is a {other.name} array but {first} is a {library.name} one: convert one of them")
    return library


def _classify(array: object, argument: str) -> type[Library]:
    torch, cupy, jax, masked = map(sys.modules.get, ("torch", "cupy", "jax", "numpy.ma"))
    if masked and isinstance(array, masked.MaskedArray):
        raise TypeError(f"{argument} is a masked array, whose mask would be ignored: use its .filled(...)")
    if isinstance(array, np.ndarray):
        _refuse_override(array, argument, "__array_ufunc__", np.ndarray)
        return NumPy
    if torch and isinstance(array, torch.Tensor):
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            name = type(array).__name__
            raise TypeError(f"{argument} is a {name}, which wraps its data: pass a plain tensor, or use tw.torch")
        _refuse_override(array, argument, "__torch_function__", torch.Tensor, torch.nn.Parameter)
        return Torch
    if cupy and isinstance(array, cupy.ndarray):
        _refuse_override(array, argument, "__array_ufunc__", cupy.ndarray)
        return CuPy
    if jax and isinstance(array, jax.core.Tracer):
        raise TypeError(f"{argument} is a JAX tracer: under jit, grad and vmap, use tw.jax")
    if jax and isinstance(array, jax.Array):
        return Jax
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        if not hasattr(type(array), "__dlpack__"):  # torch.fx's proxies and pint's quantities forward any attribute
            _refuse_override(array, argument, "__torch_function__", object)
            _refuse_override(array, argument, "__array_ufunc__", object)
        return DLPack
    raise TypeError(f"{argument} must be a NumPy, torch, CuPy, JAX or DLPack array, not {type(array).__name__}")


def _refuse_override(array: object, argument: str, protocol: str, *plain: type) -> None:
    """An array that redefines arithmetic carries more than its values: units, a mask, or a trace."""
    if all(getattr_static(type(array), protocol, 0) is not getattr_static(each, protocol, 0) for each in plain):
        raise TypeError(
            f"{argument} is a {type(array).__name__}, whose {protocol} would be skipped: "
            "pass a plain array, or use tw.torch for a tensor"
        )
