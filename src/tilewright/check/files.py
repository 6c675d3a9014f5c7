"""Arrays in .npy, .npz and safetensors files. Nothing is ever unpickled."""

import io
import json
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

from tilewright.arrays.dtypes import RESULT_TYPES, DType, as_dtype

_MAX_HEADER = 100_000_000  # bytes, as the safetensors format has it
_LISTED = 8  # names in a message
_SAFETENSORS_TYPES = {
    **{name.upper(): name for name in ("f64", "f32", "f16", "bf16", "c64", "i8", "i32")},
    **{f"F8_{name.upper()}": name for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")},
}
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
    except (EOFError, OverflowError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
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
        return _safetensors(path, int.from_bytes(start[:8], "little"))
    raise ValueError("it is no .npy, .npz or safetensors file; pickles, torch.save's among them, are never loaded")


def _member(path: Path, member: str) -> Any:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        if _SAVED_E5M2 in (start := file.read(_START)):
            return _e5m2_codes(start + file.read())
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _e5m2_codes(npy: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(npy.replace(_SAVED_E5M2, _RAW_BYTES, 1)), allow_pickle=False)


def _safetensors(path: Path, header_size: int) -> _Readers:
    """Mapped here, because the format's own library gives NumPy neither bf16 nor fp8."""
    if header_size > _MAX_HEADER:
        raise ValueError(f"its header is longer than {_MAX_HEADER:,} bytes")
    data = np.memmap(path, mode="r")[8:]
    header, data = json.loads(bytes(data[:header_size])), data[header_size:]

    def tensor(entry: Any) -> Any:
        match entry:
            case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(start), int(end)]} if all(
                isinstance(size, int) and size >= 0 for size in (*shape, start)
            ):
                dtype = as_dtype(_SAFETENSORS_TYPES.get(kind, kind), "the tensor", RESULT_TYPES)
                if end <= len(data) and end - start == math.prod(shape) * dtype.size:
                    return np.asarray(data[start:end]).view(dtype.numpy).reshape(shape)
        raise ValueError("it is damaged or cut short: the header does not match the data")

    return {name: partial(tensor, entry) for name, entry in header.items() if name != "__metadata__"}


def _typed(array: Any, dtype: DType | None) -> np.ndarray[Any, Any]:
    if array.dtype.kind not in "Vu" or array.dtype.name in (each.long_name for each in RESULT_TYPES):
        return np.asarray(array)
    if dtype is None or dtype.size != array.itemsize:
        raise ValueError(
            f"it holds raw elements of {array.itemsize} bytes, as bf16 and fp8 are saved: "
            "name their type with --dtype, or with --out-dtype for the result, c and the bias"
        )
    return np.asarray(array).view(dtype.numpy)
