"""What every call asks of torch. These are plain functions over its C bindings, since each look-up shows."""

from collections.abc import Sequence

from torch import Tensor, complex32, complex64, complex128, get_num_threads, is_grad_enabled
from torch._C import (
    _has_torch_function,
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
_COMPLEX = {complex32, complex64, complex128}


def read(tensors: Sequence[Tensor]) -> tuple[tuple[object, ...], tuple[int, ...]]:
    signature: tuple[object, ...] = (get_num_threads(),)
    addresses: tuple[int, ...] = ()
    for tensor in tensors:
        address, shape, dtype = _address(tensor), tensor.shape, tensor.dtype
        addresses += (address,)
        # Without memory, as on "meta" or after FSDP has freed its storage, a tensor's address is only its offset.
        signature += (
            type(tensor), shape, _strides(tensor), dtype, _device(tensor), address & 15, address > 16 * _offset(tensor),
            tensor.requires_grad and is_grad_enabled(), _is_neg(tensor), dtype in _COMPLEX and tensor.is_conj(),
            # Under jit.trace sizes are tensors, which equal no earlier ones, so only a shape without any has to ask.
            not shape and watcher(),
        )  # fmt: skip
    if _len_torch_dispatch_stack() or _has_torch_function(tensors):
        signature += (watcher(),)
    if forward_ad._current_level >= 0:  # asking for a tangent takes microseconds
        signature += (*map(has_tangent, tensors),)
    return signature, addresses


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
