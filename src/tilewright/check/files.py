"""Arrays in .npy, .npz and safetensors files. Nothing is ever unpickled."""

import io
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from tilewright.arrays.dtypes import RESULT_TYPES, DType, as_dtype

_LISTED = 8  # names in a message
# NumPy saves e5m2 under a type that it cannot load, and the other narrow types as raw bytes.
_SAVED_E5M2, _RAW_BYTES = b"{'descr': '<f1'", b"{'descr': '|V1'"
_START = 32  # bytes, within which a .npy file names its type
_Readers = Mapping[str, Callable[[], Any]]  # by name; a .npy file's only array has an empty one


def load(reference: str, default_name: str, dtype: DType | None = None) -> np.ndarray[Any, Any]:
    """The array that `FILE` or `FILE:NAME` stands for. Without a name it is the only one, or the `default_name`.

    A .npy or .npz file does not record which of ml_dtypes' types it holds, so `dtype` says what raw bytes mean.
    """
    path, name = Path(reference), ""
    if not os.path.exists(path) and (named := re.fullmatch(r"(.+?\.\w+):(.+)", reference)):
        path, name = Path(named[1]), named[2]
    with _reading(path):
        readers = _open(path)
        name = name or (next(iter(readers)) if len(readers) == 1 else default_name)
        if name not in readers:
            names = ", ".join(list(readers)[:_LISTED]) + ", ..." * (len(readers) > _LISTED)
            advice = f"name one of its own ({names}) as {path}:NAME" if names else "it holds one array, without a name"
            raise ValueError(f"it has no array '{name}': {advice}" if readers else "it holds no arrays")
        return _typed(readers[name](), dtype)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, TypeError, MemoryError, RuntimeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    except (EOFError, OverflowError, SafetensorError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path}: it is damaged ({error})") from error


def _open(path: Path) -> _Readers:
    """The kind of file is told from its first bytes."""
    if path.exists() and not path.is_file():  # a pipe cannot be mapped, and might never end
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(_START)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        if _SAVED_E5M2 in start:
            return {"": lambda: _e5m2_codes(path.read_bytes())}
        return {"": partial(np.load, path, mmap_mode="r", allow_pickle=False)}
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
        if members:
            return {member.removesuffix(".npy"): partial(_member, path, member) for member in members}
    elif start[8:9] == b"{":
        tensors = safe_open(path, "numpy")
        return {name: partial(_tensor, path, tensors, name) for name in tensors.offset_keys()}
    raise ValueError("it is no .npy, .npz or safetensors file; pickles, torch.save's among them, are never loaded")


def _member(path: Path, member: str) -> Any:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        if _SAVED_E5M2 in (start := file.read(_START)):
            return _e5m2_codes(start + file.read())
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _e5m2_codes(npy: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(npy.replace(_SAVED_E5M2, _RAW_BYTES, 1)), allow_pickle=False)


def _tensor(path: Path, file: safe_open, name: str) -> Any:
    """The library cannot give NumPy fp8, so the bytes are mapped. The format puts tensors end to end, and last."""
    names = file.offset_keys()
    parts = [file.get_slice(each) for each in names[names.index(name) :]]
    kind, shape = parts[0].get_dtype(), parts[0].get_shape()
    dtype = as_dtype(kind.lower().removeprefix("f8_"), "the tensor", RESULT_TYPES)
    sizes = [math.prod(part.get_shape()) * _bits(part.get_dtype()) // 8 for part in parts]
    data = np.asarray(np.memmap(path, mode="r"))
    return data[len(data) - sum(sizes) :][: sizes[0]].view(dtype.numpy).reshape(shape)


def _bits(kind: str) -> int:
    """The first number in a type's name; BOOL has none."""
    return int(found[0]) if (found := re.search(r"\d+", kind)) else 8


def _typed(array: Any, dtype: DType | None) -> np.ndarray[Any, Any]:
    if array.dtype.kind not in "Vu" or array.dtype.name in (each.long_name for each in RESULT_TYPES):
        return np.asarray(array)
    if dtype is None or dtype.size != array.itemsize:
        raise ValueError(
            f"it holds raw elements of {array.itemsize} bytes, as bf16 and fp8 are saved: "
            "name their type with --dtype, or with --out-dtype for the result, c and the bias"
        )
    return np.asarray(array).view(dtype.numpy)
