"""Products of plain tensors that need no gradient. A model that decodes makes hundreds for each token, and waits on the
host, so all that can be is settled once for each signature: the checks, the choice, and the weight's transpose.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tilewright.arrays.libraries import Torch, instance_of
from tilewright.arrays.tensors import signature as _signature
from tilewright.products.dispatch import ON_NEW_THREAD_COUNT, Call, Key, Settings, remember
from tilewright.torch._choice import math_for, takes_product
from tilewright.torch._operator import PLAIN_KINDS, is_watched, needs_gradient

_Launch: TypeAlias = Callable[[int, int, int], Tensor]  # from the addresses of a, b and the bias

_library = instance_of(Torch)
_launches: dict[Key, _Launch | None] = {}
ON_NEW_THREAD_COUNT.append(_launches.clear)


def product(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, transpose_b: bool) -> Tensor | None:
    """None for a call that has to go the long way, which also says what is wrong with a bad one."""
    if is_compiling() or type(a) not in PLAIN_KINDS or type(b) not in PLAIN_KINDS:
        return None
    if bias is not None and type(bias) not in PLAIN_KINDS:
        return None
    if needs_gradient(a, b, bias) or is_watched() or torch._C._is_any_autocast_enabled():
        return None
    try:
        at_a, at_b, at_bias = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()
        of_bias, math = None if bias is None else _signature(bias), math_for(a)
        key = (_signature(a), at_a & 15, _signature(b), at_b & 15, of_bias, at_bias & 15, activation, transpose_b, math)
        if (launch := _launches.get(key)) is None and key not in _launches:
            launch = remember(_launches, key, _prepare(a, b.t() if transpose_b else b, bias, activation, math))
    except (RuntimeError, TypeError, ValueError):
        return None
    return None if launch is None else launch(at_a, at_b, at_bias)


def _prepare(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, math: str) -> _Launch | None:
    if not takes_product(a, b, bias) or b.dtype != a.dtype:
        return None
    if bias is not None and (bias.dtype != a.dtype or not bias.ndim):  # one without axes would be passed by value
        return None
    settings = Settings(None, activation, math, None, False, None, None)
    call = Call(_library, a, b, None, (None, bias, 1, None, None, None), settings)
    allocate, launcher, current_stream = call.allocate, call.launchers.launcher, call.current_stream

    def launch(at_a: int, at_b: int, at_bias: int) -> Tensor:
        result = allocate()
        launcher((at_a, at_b, result.data_ptr(), 0, at_bias, 1.0, 0.0, 0, 0), current_stream())  # in the order of SLOTS
        return result

    return launch
