"""What every call asks of torch. These are plain functions over its C bindings, since each look-up shows."""

from torch import Tensor, is_grad_enabled
from torch._C import (
    _has_torch_function_unary,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_address, _strides, _offset = Tensor.data_ptr, Tensor.stride, Tensor.storage_offset
_device, _is_neg = Tensor.get_device, Tensor.is_neg


def signature(tensor: Tensor) -> tuple[object, ...]:
    shape, dtype, tracked = tensor.shape, tensor.dtype, tensor.requires_grad and is_grad_enabled()
    if forward_ad._current_level >= 0:  # asking for a tangent takes microseconds
        tracked = tracked or has_tangent(tensor)
    # Under jit.trace sizes are tensors, which equal no earlier ones, so only a shape without any has to ask.
    if _len_torch_dispatch_stack() or _has_torch_function_unary(tensor) or not shape:
        tracked = tracked or watcher() is not None
    # Without memory, as on "meta" or after FSDP has freed its storage, a tensor's address is only its offset.
    has_memory, is_conj = _address(tensor) > 16 * _offset(tensor), dtype.is_complex and tensor.is_conj()
    return shape, _strides(tensor), dtype, _device(tensor), tracked, has_memory, _is_neg(tensor), is_conj


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def watcher() -> str | None:
    """The name of a tracer or a mode that is active. Inside an operator's kernel there is none: they have seen it."""
    if _is_tracing():
        return "torch.jit.trace"
    if _len_torch_dispatch_stack():
        return type(_get_current_dispatch_mode_stack()[-1]).__name__
    if _is_torch_function_mode_enabled():
        for mode in _get_current_function_mode_stack():
            if type(mode) is not DeviceContext:  # which only gives factories their default device
                return type(mode).__name__
    return None
