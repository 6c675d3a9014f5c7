"""Which calls our kernels take, and which are left to torch. It is a fixed rule, since timing would vary the bits."""

import platform
from functools import cache
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Parameter

from tilewright.targets.amd.chips import AMD_CHIPS, AMD_RELATIVES
from tilewright.torch import _autocast
from tilewright.torch._operator import needs_gradient
from tilewright.torch._sharding import SHARDED_KINDS

TUNED, UNTUNED, UNSUPPORTED = "tuned", "untuned", "unsupported"

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_HALVES = (torch.bfloat16, torch.float16)
# Other subclasses, such as quantised weights, have rules for torch's operators and none for ours.
LOCAL_KINDS = (Tensor, Parameter, FakeTensor, FunctionalTensor)
_KINDS = (*LOCAL_KINDS, *SHARDED_KINDS)
# Vendor libraries pad such matrices to a large tile, and ours are bound by memory on any chip.
_SMALL_SIDE, _LARGE_BATCH = 32, 1024
# Up to so many rows a product is bound by reading its weight. Beyond them, vendors' libraries are near the peak.
_FEW_ROWS = {"cpu": 16, "cuda": 128}
# With gradients a layer's time on the host is about torch's, or a little over. So many flops outlast it severalfold.
_FLOPS_TO_TRAIN = {"cpu": 1 << 24, "cuda": 1 << 33}
_SHALLOW = 128  # under this K, splitting f32 for the tensor cores costs what it gains

_standings: dict[torch.device, str] = {}


def standing(device: torch.device) -> str:
    """Whether we have kernels for a device, and whether they have been tuned on its kind."""
    return _standings.get(device) or _standings.setdefault(device, _examine(device))


# What torch.compiler.assume_constant_result does, without its import of the whole compiler.
standing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _examine(device: torch.device) -> str:
    if device.type != "cuda":
        return TUNED if device.type == "cpu" else UNSUPPORTED
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return UNTUNED if gpu.gcnArchName.partition(":")[0] in AMD_CHIPS | AMD_RELATIVES else UNSUPPORTED
    return TUNED if gpu.major == 9 else UNTUNED if gpu.major >= 8 else UNSUPPORTED


def _are_readable(tensors: tuple[Tensor | None, ...]) -> bool:
    for each in tensors:
        if each is not None and (
            type(each) not in _KINDS or each.dtype not in TYPES or each.layout != torch.strided or each.is_nested
        ):
            return False
    return True


def takes_product(a: Tensor, b: Tensor, bias: Tensor | None, batch_invariant: bool = False) -> bool:
    if not _are_readable((a, b, bias)):
        return False
    found = standing(a.device)
    return found == TUNED or (found == UNTUNED and (batch_invariant or _is_many_small(a, b)))


class Ruling(NamedTuple):
    is_ours: bool
    why: str


def ruling(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    is_linear: bool,
    batch_invariant: bool,
    is_selective: bool,
) -> Ruling:
    """Who runs an eager product. One that `is_selective` is ours only where docs/performance.md shows a gain."""
    if not _are_readable((a, b, bias)):
        return Ruling(False, "we have no kernel for such tensors")
    if not takes_product(a, b, bias, batch_invariant):
        return Ruling(False, f"this device is {standing(a.device)}")
    if batch_invariant or not is_selective:
        return Ruling(True, "batch_invariant=True" if batch_invariant else "it was asked for")
    if b.ndim != 2 or not a.ndim:
        return Ruling(False, "it is not a product of rows by a matrix")
    rows, (n, k) = prod(a.shape[:-1]), b.shape if is_linear else b.shape[::-1]
    trains, size = needs_gradient(a, b, bias), (_autocast.dtype_for(a) or a.dtype).itemsize
    if trains and 2 * rows * n * k < _FLOPS_TO_TRAIN[a.device.type]:
        return Ruling(False, "it is small, and needs gradients")
    if a.is_cpu and size == 2:
        return Ruling(False, "this processor has matrix units") if _has_matrix_units() else Ruling(True, "16 bits")
    if a.is_cuda and size < 8 and (n * size % 16 or k * size % 16):
        return Ruling(True, "unaligned rows")
    if a.is_cuda and size == 4 and k >= _SHALLOW and math_for(a) != "tf32":
        return Ruling(True, "f32 on the tensor cores")
    if rows <= _FEW_ROWS[a.device.type] and not trains:
        return Ruling(True, "few rows")
    return Ruling(False, "torch is as fast in training" if trains else "torch is as fast with many rows")


def trains_as_fast_on_torch(weight: Tensor) -> bool:
    """A short cut to what `ruling` says of an aligned 16-bit layer on a GPU. A small model's step waits on the host."""
    is_half = weight.is_cuda and weight.dtype in _HALVES and weight.requires_grad
    return bool(is_half and torch.is_grad_enabled() and gcd(*weight.shape) % 8 == 0)


@cache
def _has_matrix_units() -> bool:
    """AMX, or what Arm's processors may have. torch uses them for 16 bits, and we are not ahead of it there."""
    return platform.machine().lower() not in ("x86_64", "amd64") or bool(torch.cpu._is_amx_tile_supported())


def _is_many_small(a: Tensor, b: Tensor) -> bool:
    if min(a.ndim, b.ndim) < 3:
        return False
    is_small = all(side <= _SMALL_SIDE for side in (*a.shape[-2:], b.shape[-1]))
    return is_small and all(prod(each.shape[:-2]) >= _LARGE_BATCH for each in (a, b))


def math_for(a: Tensor) -> str:
    """tf32 where the user has allowed it to torch."""
    if not a.is_cuda or a.dtype is not torch.float32:
        return "default"
    # Where torch has the newer setting, the older one feeds it, and may raise if it is read.
    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None) or ("tf32" if settings.allow_tf32 else "ieee")
    return "tf32" if precision == "tf32" else "default"


def takes_interaction(x: Tensor, sparse: Tensor | None) -> bool:
    """It needs no tuning to gain: it is one pass over memory, where torch makes several."""
    return _are_readable((x, sparse)) and standing(x.device) != UNSUPPORTED
