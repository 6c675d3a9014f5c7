"""`save` and `load`: safetensors files, whose metadata says which tensors make up a quantised array."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype, c128, u8
from tilewright.arrays.transfer import LIBRARIES, HostArray, from_host, on_host
from tilewright.formats.array import PARTS
from tilewright.products.weights.quantized import Quantized, portable, restored
from tilewright.targets.cache import replacing

FORMAT = 1
_KEY = "tilewright"


def save(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Write quantised and plain arrays, of any library and device, to a safetensors file that `load` reads.

    The parts of a quantised array `w` are the tensors `w.data`, `w.scale` and so on. A prepacked weight is unpacked.
    The file is replaced at once, or not at all.
    """
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise TypeError(f"arrays must be a mapping from strings to arrays, such as {{'w': q}}, not {arrays!r:.60}")
    tensors: dict[str, HostArray] = {}
    quantised: dict[str, Any] = {}
    for name, array in arrays.items():
        named = {name: array}
        if is_quantised := isinstance(array, Quantized):
            parts, facts = portable(array)
            named, quantised[name] = {f"{name}.{x}": part for x, part in parts.items()}, facts | {"parts": [*parts]}
        for key, part in named.items():
            if key in tensors or key == "__metadata__":
                raise ValueError(f"the name '{key}' is taken in the file: rename an array")
            tensors[key] = _storable(on_host(part, key), key, is_part=is_quantised)
    try:
        with replacing(Path(path), durable=True) as draft:
            save_file(tensors, draft, {_KEY: json.dumps({"format": FORMAT, "quantized": quantised})})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _storable(host: HostArray, name: str, *, is_part: bool) -> HostArray:
    """The library takes an array's memory for row-major, whatever its strides. Its fp6 and fp4 are packed."""
    dtype = as_dtype(host.dtype.name, name, ARRAY_TYPES)
    is_lacking = dtype is c128 or dtype.specials == "none"
    if is_lacking and not is_part:
        raise TypeError(f"{name} holds {dtype}, which safetensors cannot store: convert it")
    host = np.require(host, host.dtype.newbyteorder("="), "C")
    return host.view(u8.numpy) if is_lacking else host


def load(path: str | os.PathLike[str], library: str = "numpy", device: Any = None) -> dict[str, Any]:
    """The arrays that `save` wrote, by name. Weights that were prepacked are prepacked for their new device.

    Args:
        library: "numpy", "torch", "cupy" or "jax".
        device: As that library names it, or as in "cuda:0"; by default the library's own choice.
    """
    if library not in LIBRARIES:
        raise ValueError(f"unknown library {library!r}: use one of {', '.join(LIBRARIES)}")
    from_host(np.empty(0, np.uint8), library, device)  # so that no fault of these is blamed on the file
    with open(path, "rb") as file:
        entries, quantised = _header(file, path)
        start, arrays = file.tell(), {}

        def read(name: str) -> Any:
            entry = entries.pop(name)
            dtype = as_dtype(entry["dtype"].lower().removeprefix("f8_"), name, ARRAY_TYPES)
            host = np.empty(entry["shape"], dtype.numpy)
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(host.reshape(-1).view(np.uint8).data) != host.nbytes:
                raise ValueError("the file is cut off")
            return from_host(host, library, device)

        for name in [*quantised, *entries]:
            try:
                if name in quantised and name not in arrays:
                    names = (part for part in PARTS if part in quantised[name]["parts"])
                    arrays[name] = restored({part: read(f"{name}.{part}") for part in names}, quantised[name])
                elif name in entries:
                    arrays[name] = read(name)
            except (KeyError, TypeError, ValueError) as error:
                what = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"cannot load '{name}' from {path}: {what}") from error
    return arrays


def _header(file: BinaryIO, path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors' entries and the quantised arrays' facts. The library checks the file, but gives NumPy no fp8."""
    try:
        with safe_open(path, "numpy"):
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is cut off, damaged or no safetensors file ({error})") from error
    if _KEY not in (metadata := entries.pop("__metadata__", None) or {}):
        raise ValueError(f"cannot load {path}: tw.save did not write it; read it with safetensors and tw.Quantized")
    try:
        content = json.loads(metadata[_KEY])
        if (version := content["format"]) == FORMAT:
            return entries, dict(content["quantized"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: its metadata is damaged") from error
    raise ValueError(
        f"cannot load {path}: it has format {version!r}, and this version reads {FORMAT}: upgrade Tilewright"
    )
