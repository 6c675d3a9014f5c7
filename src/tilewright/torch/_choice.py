"""Which calls our kernels take, and which are left to torch. It is a fixed rule, since timing would vary the bits."""

from math import prod

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Parameter

from tilewright.targets.amd.chips import AMD_CHIPS, AMD_RELATIVES
from tilewright.torch._sharding import SHARDED_KINDS

TUNED, UNTUNED, UNSUPPORTED = "tuned", "untuned", "unsupported"

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Other subclasses, such as quantised weights, have rules for torch's operators and none for ours.
_KINDS = (Tensor, Parameter, FakeTensor, FunctionalTensor, *SHARDED_KINDS)
# Vendor libraries pad such matrices to a large tile, and ours are bound by memory on any chip.
_SMALL_SIDE, _LARGE_BATCH = 32, 1024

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


def takes_product(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    if not _are_readable((a, b, bias)):
        return False
    found = standing(a.device)
    return found == TUNED or (found == UNTUNED and _is_many_small(a, b))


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
