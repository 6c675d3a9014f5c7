"""A `torch.library` operator, and the short way round it for calls that nothing is watching."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey, _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

Formula: TypeAlias = Callable[..., Tensor]

PLAIN_KINDS = (Tensor, Parameter)
_LIBRARY = torch.library.Library("tilewright", "DEF")
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


class Operator:
    """Its arguments are positional: some tensors, of which all but the first may be None, and then options.

    Args:
        schema: As for `torch.library.define`, without the namespace.
        kernel: Computes the result from plain tensors.
        fake: Checks the arguments, and makes an empty result.
        composite: The same function in torch's own operators, which every transform knows.
        differentiate: Computes the result and records its gradient, given a function that computes it and
            the arguments. It must refuse tangents, as an `autograd.Function` without `jvp` does.
    """

    def __init__(
        self, schema: str, *, kernel: Formula, fake: Formula, composite: Formula, differentiate: Formula
    ) -> None:
        self._kernel, self._composite, self._differentiate = kernel, composite, differentiate
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.tilewright, name).default
        torch.library.register_fake(self.overload, fake, lib=_LIBRARY)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        # Not register_autograd, which drops tangents without a word and fails under torch.func.grad.
        _LIBRARY.impl(name, self._on_autograd, "Autograd")
        _LIBRARY.impl(name, composite, "FuncTorchBatched")
        for device, key in _AUTOCAST_KEYS.items():
            _LIBRARY.impl(name, partial(self._on_autocast, device), key.name)

    def __call__(self, tensors: tuple[Any, ...], *options: Any) -> Tensor:
        """The boundary costs more than a small kernel does, so it is crossed only if something there needs to see."""
        if forward_ad._current_level >= 0:  # asked here too, since a compiled graph enters its level without telling
            return self._composite(*tensors, *options)
        if is_compiling() or is_watched():
            return self.overload(*tensors, *options)
        for each in tensors:
            # Some gradients are zeros without memory, which the dispatcher fills in.
            if each is not None and (type(each) not in PLAIN_KINDS or not _has_storage(each) or each._is_zerotensor()):
                return self.overload(*tensors, *options)
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := tensors[0].device.type):
            tensors = _autocast(device, tensors)
        if needs_gradient(*tensors):
            return self._differentiate(self._kernel, *tensors, *options)
        return self._kernel(*tensors, *options)

    def _on_autocast(self, device: str, *arguments: Any) -> Tensor:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_KEYS[device])):
            return self.overload(*_autocast(device, arguments))

    def _on_autograd(self, *arguments: Any) -> Tensor:
        if _is_transformed():
            return self._composite(*arguments)
        return self._differentiate(self._below_autograd, *arguments)

    def _below_autograd(self, *arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def _is_transformed() -> bool:
    """Whether forward-mode differentiation or one of torch.func's transforms is under way."""
    return bool(forward_ad._current_level >= 0 or _are_functorch_transforms_active())


def is_watched() -> bool:
    """By a transform, a dispatch mode, the JIT's tracer or the profiler."""
    return bool(
        _is_transformed() or _len_torch_dispatch_stack() or _is_tracing() or torch._C._autograd._profiler_enabled()
    )


def _autocast(device: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """As torch casts the arguments of its own products: to the region's type, unless they are f64."""
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        each.to(dtype) if isinstance(each, Tensor) and each.is_floating_point() and each.itemsize < 8 else each
        for each in arguments
    )


def check_tensor(given: object, name: str, *, optional: bool = False) -> None:
    if not isinstance(given, Tensor) and not (optional and given is None):
        raise TypeError(f"{name} must be a torch tensor, not {type(given).__name__}")


def check_alike(first: Tensor, name: str, **others: Tensor | None) -> None:
    """As in torch, and unlike in `tw.matmul`, types do not mix."""
    for other, each in others.items():
        if each is not None and each.dtype != first.dtype:
            raise TypeError(f"{other} is {each.dtype} but {name} is {first.dtype}: convert one, or use torch.autocast")
        if each is not None and each.device != first.device:
            raise ValueError(f"{other} is on {each.device} but {name} is on {first.device}: move one of them")
