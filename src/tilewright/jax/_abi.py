"""The structs of `xla/ffi/api/c_api.h` that we use, by its names less `XLA_FFI_`. A test holds them to that header."""

import ctypes
from ctypes import c_int32
from typing import Any

MAJOR_VERSION, MINOR_VERSION = 0, 3
METADATA_EXTENSION = 1
INTERNAL_ERROR = 13
STRUCTS: dict[str, Any] = {}


def _struct(name: str, members: str, **kinds: Any) -> Any:
    """Members are words, unless they are given another type."""
    fields = [(each, kinds.get(each, ctypes.c_int64)) for each in members.split()]
    return STRUCTS.setdefault(name, type(name, (ctypes.Structure,), {"_fields_": fields}))


def _extensible(name: str, members: str, **kinds: Any) -> Any:
    return _struct(name, f"struct_size extension_start {members}", **kinds)


EXTENSION = _struct("Extension_Base", "struct_size type next", type=c_int32)
VERSION = _extensible("Api_Version", "major_version minor_version", major_version=c_int32, minor_version=c_int32)
METADATA = _struct("Metadata", "struct_size api_version traits state_type_id", api_version=VERSION, traits=c_int32)
WITH_METADATA = _struct("Metadata_Extension", "extension_base metadata", extension_base=EXTENSION)

BUFFER = _extensible("Buffer", "dtype data rank dims", dtype=c_int32)
BYTE_SPAN = _struct("ByteSpan", "ptr len")
SCALAR = _struct("Scalar", "dtype value", dtype=c_int32)
ARGS = _extensible("Args", "size types args")
RETS = _extensible("Rets", "size types rets")
ATTRS = _extensible("Attrs", "size types names attrs")
CALL_FRAME = _extensible(
    "CallFrame", "api ctx stage args rets attrs future", stage=c_int32, args=ARGS, rets=RETS, attrs=ATTRS
)

CREATE_ERROR = _extensible("Error_Create_Args", "message errc", errc=c_int32)
DESTROY_ERROR = _extensible("Error_Destroy_Args", "error")
GET_STREAM = _extensible("Stream_Get_Args", "ctx stream")
GET_ORDINAL = _extensible("DeviceOrdinal_Get_Args", "ctx device_ordinal", device_ordinal=c_int32)
SCHEDULE = _extensible("ThreadPool_Schedule_Args", "ctx task data")

_FUNCTIONS = """
    Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register ExecutionContext_Get State_Set
    State_Get DeviceMemory_Allocate DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads Future_Create
    Future_SetAvailable Future_SetError RunId_Get DeviceOrdinal_Get
"""
API = _extensible(
    "Api", " ".join(["api_version internal_api", *(f"XLA_FFI_{x}" for x in _FUNCTIONS.split())]), api_version=VERSION
)


def size_of(struct: Any) -> int:
    """Its `struct_size`, which ends with its last member."""
    last = getattr(struct, struct._fields_[-1][0])
    return int(last.offset + last.size)
