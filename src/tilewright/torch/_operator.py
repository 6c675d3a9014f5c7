"""A `torch.library` operator, and the short way round it for calls that nothing is watching."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey, _are_functorch_transforms_active, _has_storage
from torch._C._autograd import _profiler_enabled, _top_saved_tensors_default_hooks
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tilewright.arrays.tensors import watcher
from tilewright.torch import _autocast

Formula: TypeAlias = Callable[..., Tensor]
Shape: TypeAlias = Callable[..., tuple[int, ...]]

PLAIN_KINDS = (Tensor, Parameter)
_LIBRARY = torch.library.Library("tilewright", "DEF")
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


class Operator:
    """Its arguments are positional: some tensors, of which all but the first may be None, and then options.

    Args:
        schema: As for `torch.library.define`, without the namespace.
        kernel: Computes the result from plain tensors.
        shape: Checks the arguments, and gives the result's shape. Its type and device are the first argument's.
        flops: What `FlopCounterMode` counts for `composite`.
        composite: The same function in torch's own operators, which every transform knows.
        differentiate: Computes the result and records its gradient, given a function that computes it and
            the arguments. It must refuse tangents, as an `autograd.Function` without `jvp` does.
        casts: How many of the first arguments autocast may cast; by default all.
    """

    def __init__(
        self,
        schema: str,
        *,
        kernel: Formula,
        shape: Shape,
        flops: Callable[..., int],
        composite: Formula,
        differentiate: Formula,
        casts: int = 1 << 8,
    ) -> None:
        self._casts = casts
        self._kernel, self._composite, self._differentiate = kernel, composite, differentiate
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.tilewright, name).default
        torch.library.register_fake(self.overload, lambda *given: given[0].new_empty(shape(*given)), lib=_LIBRARY)
        register_flops(self.overload.overloadpacket, lambda *given, out_val: flops(*given))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        # Not register_autograd, which drops tangents without a word and fails under torch.func.grad.
        _LIBRARY.impl(name, self._on_autograd, "Autograd", with_keyset=True)
        _LIBRARY.impl(name, composite, "FuncTorchBatched")
        for device, key in _AUTOCAST_KEYS.items():
            _LIBRARY.impl(name, partial(self._on_autocast, device), key.name)

    def __call__(self, tensors: tuple[Any, ...], *options: Any) -> Tensor:
        """The boundary costs more than a small kernel does, so it is crossed only if something there needs to see."""
        if forward_ad._current_level >= 0:  # asked here too, since a compiled graph enters its level without telling
            return self._composite(*tensors, *options)
        if is_compiling():
            return self.overload(*tensors, *options)
        if device := _autocast.region(tensors[0]):
            tensors = (*[_autocast.cached_cast(x, device) for x in tensors[: self._casts]], *tensors[self._casts :])
        if is_watched() or not are_plain(tensors):
            return self._already_cast(device, *tensors, *options)
        if needs_gradient(*tensors):
            return self._differentiate(self._kernel, *tensors, *options)
        return self._kernel(*tensors, *options)

    def _on_autocast(self, device: str, *arguments: Any) -> Tensor:
        cast = (_autocast.cast(each, device) for each in arguments[: self._casts])
        return self._already_cast(device, *cast, *arguments[self._casts :])

    def _already_cast(self, device: str | None, *arguments: Any) -> Tensor:
        if device is None:
            return self.overload(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_KEYS[device])):
            return self.overload(*arguments)

    def _on_autograd(self, keys: Any, *arguments: Any) -> Tensor:
        if is_transformed():
            return self._composite(*arguments)
        return self._differentiate(partial(self._below_autograd, keys), *arguments)

    def _below_autograd(self, keys: Any, *arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():  # the profiler would count a new call as a second one
            return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def register_flops(operator: Any, formula: Callable[..., int]) -> None:
    flop_counter.register_flop_formula(operator, get_raw=True)(formula)
    # A counter copies the formulas when it is made, and `tw.torch` may first be named inside one.
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
            counter.flop_registry.setdefault(operator, formula)


def apply_saving_first(function: Any, shape: Shape, compute: Formula, *arguments: Any) -> Tensor:
    """`function.apply(compute, *arguments)`, for an `autograd.Function` that saves only its inputs.

    A checkpoint stops recomputing at the last tensor that is saved. torch's operators save before they compute, so
    the last is skipped, but a Function saves afterwards. So where hooks see the saving, it runs on a stand-in.
    """
    if _top_saved_tensors_default_hooks(False) is None:
        return function.apply(compute, *arguments)

    def stand_in(*given: Any) -> Tensor:
        sizes, like = shape(*given), given[0]
        return torch.empty_strided(sizes, [0] * len(sizes), dtype=like.dtype, device=like.device)

    return _Computed.apply(function.apply(stand_in, *arguments), partial(compute, *arguments))


class _Computed(torch.autograd.Function):  # type: ignore[misc]
    """A result, whose gradient goes to its stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, compute: Formula) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def are_plain(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a kernel can read them. Some gradients are zeros without memory, which the dispatcher fills in."""
    for each in tensors:
        if each is not None and (type(each) not in PLAIN_KINDS or not _has_storage(each) or each._is_zerotensor()):
            return False
    return True


def needs_gradient(*tensors: Tensor | None) -> bool:
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def is_transformed() -> bool:
    """Whether forward-mode differentiation or one of torch.func's transforms is under way."""
    return bool(forward_ad._current_level >= 0 or _are_functorch_transforms_active())


def is_watched() -> bool:
    """By a transform, a mode, the JIT's tracer or the profiler."""
    return bool(
        forward_ad._current_level >= 0 or _are_functorch_transforms_active() or watcher() or _profiler_enabled()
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
