"""Carrying NumPy's arrays to a device and back through its driver alone, so that no GPU library need be installed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilewright.arrays.libraries import Library
from tilewright.arrays.recognising import LIBRARY_OF_TYPE, library_of
from tilewright.arrays.view import View
from tilewright.targets.device import GpuDevice
from tilewright.targets.target import Target

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class _DeviceArray:
    """Dense, in either order. It is small, and lasts as long as the process."""

    target: GpuDevice
    view: View
    address: int

    @classmethod
    def empty(cls, target: GpuDevice, view: View) -> "_DeviceArray":
        with target.driver.outside_capture():
            return cls(target, view, target.driver.allocate(prod(view.shape) * view.dtype.size, 0))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> str:
        return self.view.dtype.name

    @property
    def mT(self) -> "_DeviceArray":  # noqa: N802
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.view.shape, self.view.strides))
        return replace(self, view=replace(self.view, shape=shape, strides=strides))


class _DeviceArrays(Library):
    name = "self-test"

    def layout(self, array: _DeviceArray) -> tuple[object, ...]:
        return array.view, array.target

    def address(self, array: _DeviceArray) -> int:
        return array.address

    def view(self, array: _DeviceArray, argument: str) -> View:
        return array.view

    def allocator(self, view: View, like: _DeviceArray) -> Callable[[], _DeviceArray]:
        return lambda: _DeviceArray.empty(like.target, view)


LIBRARY_OF_TYPE[_DeviceArray] = _DeviceArrays()


@dataclass(frozen=True)
class Site:
    target: Target

    def put(self, array: Array) -> Any:
        if not isinstance(self.target, GpuDevice):
            return array
        view, driver = library_of(array, "array").view(array, "array"), self.target.driver
        moved = _DeviceArray.empty(self.target, replace(view, device=self.target.device))
        with driver.outside_capture():
            driver.copy_in(moved.address, array.ctypes.data, array.nbytes, 0)
            driver.wait_for(0)
        return moved

    def get(self, array: Any) -> Array:
        """A result, which is row-major."""
        if not isinstance(array, _DeviceArray):
            return np.asarray(array)
        content = self.target.read_back(array.address, prod(array.shape) * array.view.dtype.size, 0)
        return np.frombuffer(content or b"", array.view.dtype.numpy).reshape(array.shape)
