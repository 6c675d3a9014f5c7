"""Reading DLPack capsules."""

import ctypes
from typing import Any

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype
from tilewright.arrays.view import CPU, Device, View, alignment_of, contiguous_strides

_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BYTE_CODES = {10: "e4m3", 11: "e4m3fnuz", 12: "e5m2", 13: "e5m2fnuz", 14: "e8m0", 17: "e2m1"}
_HOST = (1, 3, 11)  # device types: plain, and pinned by CUDA or by ROCm
_GPUS = {2: "cuda", 13: "cuda", 10: "hip"}  # CUDA's plain and managed, and ROCm's
_READ_ONLY, _IS_COPY = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any, argument: str) -> Device:
    kind, number = array.__dlpack_device__()
    if kind not in (*_HOST, *_GPUS):
        raise TypeError(f"{argument} is on a device of DLPack type {int(kind)}: move it to the CPU or to a GPU")
    return CPU if kind in _HOST else Device(_GPUS[kind], number)


def export(array: Any, device: Device, stream: int) -> object:
    """A capsule, which keeps the memory alive. The array's library orders its own work ahead of `stream`."""
    handshake = None if device == CPU else stream or int(device.kind == "cuda")  # CUDA's default stream is 1 here
    try:
        return array.__dlpack__(stream=handshake, max_version=(1, 0))
    except TypeError:  # the standard's own way to meet a producer from before version 1
        return array.__dlpack__(stream=handshake)


def read(capsule: object, device: Device, argument: str, *, is_fresh: bool = False) -> tuple[View, int]:
    """The view and the address in a capsule. An immutable array may be written while it `is_fresh`."""
    name = _name_of(capsule)
    pointer, flags = _pointer_of(capsule, name), 0
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(pointer)
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor = _Tensor.from_address(pointer)
    kind = _TYPE_CODES.get(tensor.code, f"code {tensor.code} of bits ") + str(tensor.bits)
    if tensor.bits * tensor.lanes == 8:  # narrower elements are packed, and so have no strides in bytes
        kind = _BYTE_CODES.get(tensor.code, kind)
    dtype = as_dtype(kind + (f"x{tensor.lanes}" if tensor.lanes > 1 else ""), argument, ARRAY_TYPES)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    if not tensor.data and 0 not in shape:
        raise ValueError(f"{argument} has no memory behind it: pass an array that holds data")
    is_writable = not flags & (_IS_COPY if is_fresh else _IS_COPY | _READ_ONLY)
    return View(dtype, shape, strides, device, alignment_of(address), is_writable), address
