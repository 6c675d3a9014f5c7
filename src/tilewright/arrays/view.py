"""Where an array's elements lie, whatever library it comes from."""

from dataclasses import dataclass, replace
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tilewright.arrays.dtypes import DType

ALIGNMENT = 16  # bytes; no kernel gains from more
GPU_KINDS = ("cuda", "hip")  # NVIDIA's and AMD's


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.number}"


CPU = Device("cpu")


@dataclass(frozen=True)
class View:
    """All about an array but its address."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: Device = CPU
    alignment: int = ALIGNMENT  # of the first element's address
    writable: bool = True

    @classmethod
    def contiguous(cls, dtype: DType, shape: tuple[int, ...], device: Device = CPU) -> "View":
        return cls(dtype, shape, contiguous_strides(shape), device)

    @property
    def transposed(self) -> "View":
        """With its last two axes swapped, if it has two."""
        shape, strides = ((*each[:-2], *each[-2:][::-1]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def lies_as(self, other: "View") -> bool:
        """Whether a kernel made for the other view can write this one."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        alike = (self.dtype, self.shape, self.device) == (other.dtype, other.shape, other.device)
        fit = self.writable and self.alignment >= other.alignment
        return alike and fit and all(mine == theirs for size, mine, theirs in steps if size > 1)

    @property
    def may_overlap_itself(self) -> bool:
        """False when each dimension steps over all the finer ones, as in any slice or transpose."""
        reach = 0
        for stride, size in sorted((abs(stride), size) for stride, size in zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False

    @property
    def span(self) -> tuple[int, int]:
        return span(self.shape, self.strides, self.dtype.size)

    def check_as_result(self, argument: str) -> None:
        if not self.writable:
            raise ValueError(f"{argument} is read-only: pass a writable array")
        if self.may_overlap_itself:
            raise ValueError(
                f"{argument} has elements that may share memory, as in a broadcast view: pass a plain array"
            )

    def shares_memory(self, address: int, other: "View", other_address: int) -> bool:
        """Exactly, so that slices which interleave do not. No element is read."""

        def array(view: View, start: int) -> np.ndarray[tuple[int, ...], np.dtype[np.void]]:
            strides = tuple(stride * view.dtype.size for stride in view.strides)
            layout = {"shape": view.shape, "strides": strides, "typestr": f"|V{view.dtype.size}", "version": 3}
            return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (start, True)}))

        return np.shares_memory(array(self, address), array(other, other_address))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int) -> tuple[int, int]:
    """The half-open range of bytes, from the first element, that holds all the elements."""
    if 0 in shape:
        return 0, 0
    ends = [0, 1]
    for axis, stride in enumerate(strides):
        ends[stride >= 0] += (shape[axis] - 1) * stride
    return ends[0] * element_bytes, ends[1] * element_bytes


def alignment_of(address: int) -> int:
    address |= ALIGNMENT
    return address & -address
