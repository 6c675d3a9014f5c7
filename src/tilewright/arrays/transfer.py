"""Copies between the host and the arrays of each library. They wait for the device, so no product makes one."""

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype, u8
from tilewright.arrays.libraries import device_named
from tilewright.arrays.recognising import library_of
from tilewright.arrays.view import CPU

LIBRARIES = ("numpy", "torch", "cupy", "jax")

HostArray: TypeAlias = np.ndarray[Any, Any]


def on_host(array: Any, argument: str) -> HostArray:
    """It may share the array's memory. Packed codes come as bytes."""
    library = library_of(array, argument).name
    if library in ("NumPy", "JAX"):
        return np.asarray(array)
    if library == "DLPack":
        return np.from_dlpack(array, device="cpu")
    if library == "CuPy":
        return np.asarray(array.get())
    import torch

    dtype, array = as_dtype(array.dtype, argument, ARRAY_TYPES), array.detach().resolve_conj().resolve_neg()
    bits = array if dtype.is_complex else array.view(getattr(torch, f"int{dtype.bits}"))
    return np.asarray(bits.cpu().numpy()).view(dtype.numpy)


def from_host(host: HostArray, library: str, device: Any = None) -> Any:
    """An array of one of `LIBRARIES`, on its default device unless one is named. A byte type that it lacks is uint8."""
    if library == "numpy":
        if device is not None and device_named(device) != CPU:
            raise ValueError(f"NumPy has no arrays on {device}: use torch, CuPy or JAX")
        return host
    module, dtype = import_module(library), as_dtype(host.dtype.name, "the array", ARRAY_TYPES)
    host = np.require(host, requirements=["C", "W"])
    if library == "torch":
        bits = module.from_numpy(host if dtype.is_complex else host.view(f"i{dtype.size}"))
        return bits.view(getattr(module, dtype.long_name, module.uint8)).to(device)
    if library == "jax":
        if module.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
            raise TypeError(f"JAX has no {dtype} arrays unless jax_enable_x64 is set")
        is_lacking = dtype.is_float and dtype.specials == "none"  # DLPack would pack them
        return module.device_put(host.view(u8.numpy) if is_lacking else host, _jax_device(device))
    if device is not None and not isinstance(device, module.cuda.Device) and device_named(device) == CPU:
        raise ValueError("CuPy has no arrays on the CPU: use NumPy")
    number = device if device is None else getattr(device, "id", None)
    with module.cuda.Device(device_named(device).number if number is None and device is not None else number):
        return module.asarray(host.view(u8.numpy) if dtype.is_float and dtype.size == 1 else host, blocking=True)


def beside(host: HostArray, like: Any) -> Any:
    """In the library of another array, and on its device."""
    if (library := library_of(like, "the array").name.lower()) in LIBRARIES:
        return from_host(host, library, like.device)
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().asarray(host, device=like.device)
    raise TypeError(f"cannot make a {type(like).__name__}, which has no array namespace: use NumPy, torch, CuPy or JAX")


def on_device(array: Any, device: Any) -> Any:
    """The array itself if it is there. NumPy's and CuPy's become each other's."""
    library = library_of(array, "the array").name
    if library == "torch":
        import torch

        return array.to(torch.device(device))
    if library == "JAX":
        import jax

        return array if array.device == (device := _jax_device(device)) else jax.device_put(array, device)
    if library == "DLPack":
        return array if array.device == device else array.to_device(device)
    there = f"cuda:{device.id}" if hasattr(device, "id") else device
    here = "cpu" if library == "NumPy" else f"cuda:{array.device.id}"
    if (named := device_named(there))[1:] == device_named(here)[1:] and (named == CPU) == (library == "NumPy"):
        return array
    try:
        return from_host(on_host(array, "the array"), "numpy" if named == CPU else "cupy", there)
    except ImportError:
        raise ValueError(f"NumPy's arrays go to {device} as CuPy's, which is not installed: use it, or torch") from None


def _jax_device(device: Any) -> Any:
    import jax

    if not isinstance(device, str):
        return device
    kind, number = device_named(device)
    return jax.devices("cpu" if kind == "cpu" else "gpu")[number]
