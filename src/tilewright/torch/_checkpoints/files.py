"""A checkpoint's files, in a folder or on the Hub. All are opened before any weight is read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path, PurePath
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class StoredTensor:
    """One that `[...]` reads."""

    read: Callable[[], Tensor]
    dtype: torch.dtype | None  # if it is one that a model can compute in
    is_float: bool
    nbytes: int

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.dtype is None

    def __getitem__(self, _: Any) -> Tensor:
        return self.read()


@dataclass(frozen=True)
class Repository:
    name: str
    options: dict[str, Any]  # for the Hub

    def path(self, file: str) -> Path | None:
        """Downloaded if need be; None if there is no such file."""
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)
        return Path(found) if found else None

    def json(self, file: str) -> Any:
        """None if there is no such file."""
        if (path := self.path(file)) is None:
            return None
        try:
            return json.loads(path.read_text("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{path} is cut off, or is not JSON: {error}") from None

    def tensors(self, variant: str | None = None) -> dict[str, StoredTensor]:
        tag = f".{variant}" if variant else ""
        for stem, kind, opened in (("model", "safetensors", _safetensors), ("pytorch_model", "bin", _pickled)):
            if path := self.path(f"{stem}{tag}.{kind}"):
                return opened(path)
            if (index := self.json(file := f"{stem}.{kind}.index{tag}.json")) is not None:
                return self._shards(index, file, opened)
        raise FileNotFoundError(
            f"{self.name} has no model{tag}.safetensors or pytorch_model{tag}.bin, and no index of their shards"
        )

    def _shards(
        self, index: Any, file: str, opened: Callable[[Path], dict[str, StoredTensor]]
    ) -> dict[str, StoredTensor]:
        if not isinstance(index, dict) or not isinstance(places := index.get("weight_map"), dict):
            raise ValueError(f"{file} in {self.name} has no weight_map")
        shards, tensors = {}, dict[str, StoredTensor]()
        for shard in sorted(set(map(str, places.values()))):
            if PurePath(shard).is_absolute() or ".." in PurePath(shard).parts:
                raise ValueError(f"{file} in {self.name} names {shard}, which is outside the model's folder")
            if (path := self.path(shard)) is None:
                raise FileNotFoundError(f"{self.name} lacks {shard}, which its {file} lists")
            shards[shard] = opened(path)
            tensors |= shards[shard]
        for name, shard in places.items():
            if name not in shards[shard]:
                raise ValueError(f"{shard} in {self.name} lacks {name}, which {file} says that it holds")
            tensors[name] = shards[shard][name]
        return tensors


def _safetensors(path: Path) -> dict[str, StoredTensor]:
    """Not mapped, or the widened weights would count as the process's memory, and the model would live in the file."""
    try:
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged, so fetch it again: {error}") from None
    tensors = {}
    for name in file.keys():  # noqa: SIM118, as it is no mapping
        kind, shape = (view := file.get_slice(name)).get_dtype(), view.get_shape()
        bits = next((each for each in (64, 32, 16) if kind.endswith(str(each))), 8)
        read = partial(file.get_tensor, name)
        tensors[name] = StoredTensor(read, _FLOATS.get(kind), kind.startswith(("F", "BF")), prod(shape) * bits // 8)
    return tensors


def _pickled(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"  # older files cannot be mapped
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (EOFError, OSError, RuntimeError, UnpicklingError) as error:
        raise ValueError(f"{path} is cut off or damaged, so fetch it again: {error}") from None
    return {
        name: StoredTensor(x.clone, x.dtype if x.dtype in _FLOATS.values() else None, x.is_floating_point(), x.nbytes)
        for name, x in state.items()
    }
