"""Autocast's casts, made and cached as torch does for its own products."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor


def region(tensor: Tensor) -> str | None:
    """The kind of device that a tensor is on, if autocast is enabled for it."""
    if not torch._C._is_any_autocast_enabled():
        return None
    device = "cuda" if tensor.is_cuda else "cpu"  # others are left to torch
    return device if torch.is_autocast_enabled(device) else None


def dtype_for(tensor: Tensor) -> Any:
    """The type that a region gives a tensor of floats, or None."""
    return torch.get_autocast_dtype(device) if (device := region(tensor)) and tensor.itemsize < 8 else None


def cast(given: Any, device: str) -> Any:
    """To the region's type, unless it is f64 or no tensor of floats."""
    is_eligible = isinstance(given, Tensor) and given.is_floating_point() and given.itemsize < 8
    return given.to(dtype=torch.get_autocast_dtype(device)) if is_eligible else given


def cached_cast(tensor: Tensor | None, device: str) -> Any:
    """A weight is cast once in a region, so that a layer that is called often keeps one copy for its gradient."""
    if tensor is None or tensor.dtype is (dtype := torch.get_autocast_dtype(device)):
        return tensor
    if not _is_weight(tensor) or not torch.is_autocast_cache_enabled() or _is_recorded():
        return cast(tensor, device)
    casts, key = _casts(), (id(tensor), dtype, torch.is_grad_enabled())
    if (entry := casts.get(key)) is None or entry[1] != tensor._version:
        entry = casts[key] = tensor, tensor._version, tensor.to(dtype=dtype)
    return entry[2]


def _is_weight(tensor: Tensor) -> bool:
    is_trained = tensor.requires_grad and tensor.is_leaf and not tensor.is_inference()
    return bool(is_trained and tensor.dtype is torch.float32 and not tensor._is_view())


def _is_recorded() -> bool:
    """A trace would take an earlier cast for a constant, and a transform's tensors must not outlive it."""
    return bool(torch._C._is_tracing() or torch._C._are_functorch_transforms_active())


class _Casts(dict[tuple[object, ...], tuple[Tensor, int, Tensor]]):
    """Each weight with its version and its cast. A plain dict could not be referred to weakly."""


_thread = threading.local()


def _casts() -> _Casts:
    """Our cache, which lives exactly as long as the entries of torch's.

    Python cannot reach that one, nor learn when a region ends. So ours hangs on a leaf that torch is made to cast:
    the cached cast's graph then holds the only reference to it.
    """
    casts: _Casts | None = _thread.casts() if hasattr(_thread, "casts") else None
    if casts is None:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(id, id),  # a checkpoint must not count what is saved here
            torch.autocast("cpu", torch.bfloat16),
        ):
            leaf = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
            leaf.casts = casts = _Casts()
            torch.prelu(leaf, leaf)  # autocast narrows it, and a profile will not count it as a product
        _thread.casts = weakref.ref(casts)
    return casts
