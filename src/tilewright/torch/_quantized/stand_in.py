"""What code gets that reads a quantised layer's `weight`."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_READ_ONLY = (
    "a quantised weight cannot be written to. To merge an adapter, merge it into the model before that is quantised, "
    "or call a transformers model's dequantize() first"
)


class StandIn(Tensor):  # type: ignore[misc]
    """It has the weight's shape, type and device, and no memory. An operation on it reads dequantised values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _is_hf_initialized = True  # or transformers would draw random values for it
    source: Any  # which has a `shape`, a `device` and `values(dtype)`

    def __new__(cls, source: Any, dtype: torch.dtype) -> Self:
        made: Self = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=source.device)
        made.source = source
        return made

    def dequantize(self) -> Tensor:
        return self.source.values(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default:  # so that a write to `weight.data` is refused too
            return cls(args[0].source, args[0].dtype)
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | (kwargs or {})
        for each in operator._schema.arguments:
            if each.alias_info and each.alias_info.is_write and isinstance(given.get(each.name), StandIn):
                raise TypeError(_READ_ONLY)
        args, kwargs = tree_map_only(StandIn, lambda each: each.dequantize(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise TypeError(_READ_ONLY)

    def __setitem__(self, *_: Any) -> None:
        raise TypeError(_READ_ONLY)

    def __repr__(self) -> str:
        return f"<quantised weight of shape {tuple(self.shape)}, read as {self.dtype} on {self.device}>"
