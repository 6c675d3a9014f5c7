"""The module that holds one quantised weight: prepacked while it runs, and portable wherever it is saved."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tilewright.formats.array import parts_of
from tilewright.products.weights.quantized import Quantized, prepack
from tilewright.torch._quantized.operators import dequantize
from tilewright.torch._quantized.portable import NAMES, PortableWeight, in_order
from tilewright.torch._quantized.stand_in import StandIn
from tilewright.torch._weights import flattened


class FrozenWeight(nn.Module):  # type: ignore[misc]
    """Its buffers are the parts of a `Quantized`, and `order`. `dtype` is the type that the weight is read in."""

    def __init__(self, weight: PortableWeight, dtype: torch.dtype, *, prepacks: bool = True) -> None:
        super().__init__()
        self.dtype, self.shape, self.is_transposed = dtype, weight.shape, weight.is_transposed
        self._hold(weight, prepacks)

    def _hold(self, weight: PortableWeight, prepacks: bool = True) -> None:
        q = prepack(weight.q) if prepacks else weight.q
        self._buffers.clear()
        self._buffers.update(parts_of(q), order=weight.order)
        self._names, self._format, self.format = (*parts_of(q),), q.format, flattened(q, "the weight")[2]
        self._factor = q.T

    def prepack(self) -> None:
        self._hold(self.portable())

    @property
    def device(self) -> torch.device:
        return self._buffers["data"].device

    def parts(self) -> list[Tensor]:
        return [self._buffers[name] for name in self._names]

    def quantized(self) -> Quantized:
        """[..., N, K], without the order."""
        return Quantized.unchecked(format=self._format, **{name: self._buffers[name] for name in self._names})

    def factor(self) -> Quantized:
        """[..., K, N], which is kept between calls. Offloading hooks and `functional_call` replace buffers unasked."""
        factor, buffers = self._factor, self._buffers
        for name in self._names:
            if getattr(factor, name) is not buffers[name]:
                self._factor = factor = self.quantized().T
                break
        return factor

    def portable(self) -> PortableWeight:
        return PortableWeight(self.quantized().unpack(), self.order, self.is_transposed)

    def values(self, dtype: torch.dtype) -> Tensor:
        return in_order(dequantize(self.parts(), self.format, dtype), self.order, self.is_transposed)

    def as_tensor(self) -> Tensor:
        """A compiler drops the values if only their type is asked for."""
        return self.values(self.dtype) if is_compiling() else StandIn(self, self.dtype)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast must not reach the scales, and another device has another layout."""
        like = function(torch.empty(0, dtype=self.dtype, device=self.device))
        if like.device != self.device and "meta" not in (like.device.type, self.device.type):
            self._hold(self.portable().to(like.device))
        else:
            for name, part in self._buffers.items():
                if part is not None:
                    made = function(part.detach())
                    self._buffers[name] = made if made.dtype is part.dtype else part.to(like.device)
            self._factor = self.quantized().T
        self.dtype = like.dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Tracers ask with `keep_vars` which tensors are the buffers. Those come without a format, so cannot load."""
        if keep_vars or self.device.type == "meta":
            super()._save_to_state_dict(destination, prefix, keep_vars)
        else:
            destination.update({prefix + name: each for name, each in self.portable().tensors().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, _: bool, *lists: Any) -> None:
        """It takes on the format of what it is given."""
        (missing, unexpected, errors), tensors = lists, {}
        for key in filter(lambda key: key.startswith(prefix), state):
            if (name := key.removeprefix(prefix)) in NAMES:
                tensors[name] = state[key]
            else:
                unexpected.append(key)
        try:
            weight = PortableWeight.from_tensors(tensors)
        except KeyError as error:
            (errors if tensors else missing).append(f"{prefix}{error.args[0]}" + " is missing" * bool(tensors))
            return
        except (TypeError, ValueError) as error:
            errors.append(f"{prefix[:-1]} cannot be read: {error}")
            return
        if (weight.shape, weight.is_transposed) != (self.shape, self.is_transposed):
            errors.append(f"{prefix[:-1]} has shape {weight.shape} in the state dict, and {self.shape} in the model")
        elif metadata.get("assign_to_params_buffers"):
            self._hold(weight)
        else:
            self._copy(weight)

    def _copy(self, weight: PortableWeight) -> None:
        """Into the same memory if the format is the same, so that a captured CUDA graph sees it."""
        old, format = dict(self.named_buffers()), self.format
        self._hold(weight.with_parts({name: each.to(self.device, copy=True) for name, each in weight.parts.items()}))
        new = dict(self.named_buffers())
        if format == self.format and [x.shape for x in old.values()] == [x.shape for x in new.values()]:
            self._buffers.update({name: each.copy_(new[name]) for name, each in old.items()})
            self._factor = self.quantized().T

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unpickled, (self.portable().tensors(), self.dtype), {"training": self.training}

    def extra_repr(self) -> str:
        return f"{self._format.dtype}, block={self._format.block}, scales={self._format.scale_dtype}"


def unpickled(tensors: dict[str, Tensor], dtype: torch.dtype) -> FrozenWeight:
    """Pickles name this function."""
    return FrozenWeight(PortableWeight.from_tensors(tensors), dtype)
