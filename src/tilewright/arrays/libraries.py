"""The array libraries. None is imported until one of its arrays has been seen."""

from __future__ import annotations

import ctypes
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilewright.arrays import dlpack
from tilewright.arrays.dtypes import ARRAY_TYPES, DType, as_dtype, i8, u8
from tilewright.arrays.in_flight import InFlight
from tilewright.arrays.view import CPU, GPU_KINDS, Device, View, alignment_of


class IrregularArrayError(ValueError):
    """An array's elements are not plain numbers at whole-element strides, but a copy's would be."""

    def __init__(self, message: str, footprint: View | None = None) -> None:
        super().__init__(message)
        self.footprint = footprint  # the memory that it takes up


class WatchedCallError(TypeError):
    """A tracer or a mode is following the program, and would miss the call."""


class Library(ABC):
    name: str
    is_lent = False  # whether arrays must be borrowed for each call, which is then complete on return
    moves_arrays = False  # whether an array that is pinned can still be given other memory

    def read(self, arrays: Sequence[Any]) -> tuple[tuple[object, ...], tuple[int, ...]]:
        """A signature that is equal for arrays with the same views, and their addresses. Every call asks for these."""
        signature: tuple[object, ...] = ()
        addresses: tuple[int, ...] = ()
        for array in arrays:  # a layout comes before its address, and fails for what is no array
            signature += (type(array), self.layout(array), (address := self.address(array)) & 15)
            addresses += (address,)
        return signature, addresses

    def layout(self, array: Any) -> tuple[object, ...]:
        """Equal for arrays that have the same view, alignment aside."""
        raise NotImplementedError

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def view(self, array: Any, argument: str) -> View:
        """Raises for an array that cannot be used."""

    @abstractmethod
    def allocator(self, view: View, like: Any) -> Callable[[], Any]:
        """Makes new contiguous arrays, on the current stream."""

    def as_result(self, array: Any) -> Any:
        """A new array, as the library's own functions would return it."""
        return array

    def holds(self, dtype: DType, like: Any) -> bool:
        """Whether it has arrays of a narrow type, with a byte for each element."""
        return not dtype.is_packed

    def loss_in_reading(self, array: Any) -> str | None:
        """What the library is following through an array, and would lose if we took only its values."""
        return None

    def watcher(self) -> str | None:
        """The name of a tracer or a mode that would miss a launch. Under one, `view` raises for every signature."""
        return None

    def threads(self) -> int:
        """How many threads it has on the CPU, if ours should be those. The signature holds the number."""
        return 0

    def regular_copy(self, array: Any) -> Any:
        raise TypeError(f"cannot read a {self.name} array whose elements are not aligned: copy it first")

    def current_stream(self, device: Device) -> Callable[[], int]:
        return int  # the default stream is 0

    def allocate_on(self, stream: int, device: Device, allocate: Callable[[], Any]) -> Any:
        """Allocate for a stream that is not the current one, whose pool may hold memory that is still in use."""
        return allocate()

    def note_write(self, array: Any) -> None:  # noqa: B027
        """Tell the library that an array has changed in place."""

    def keep_for(self, stream: Any, device: Device, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Keep the arrays' memory from being reused until a stream, which is not the current one, is done with it."""

    def pin(self, array: Any) -> object:
        """What keeps the memory that an array has now from being freed, as far as its library allows."""
        return array


@lru_cache(256)
def _element_type(dtype: Any, argument: str) -> DType:
    """NumPy takes microseconds to spell a type."""
    return as_dtype(getattr(dtype, "name", dtype), argument, ARRAY_TYPES)


def _in_elements(array: Any, argument: str, address: int, device: Device, writable: bool) -> View:
    """The view of an array that counts its strides in bytes."""
    shape, size, strides, misaligned = array.shape, (dtype := _element_type(array.dtype, argument)).size, [], address
    for axis, stride in enumerate(array.strides):
        strides.append(stride // size)
        misaligned |= stride * (shape[axis] > 1)
    if misaligned % size or not array.dtype.isnative:
        in_bytes = View(u8, (*shape, size), (*array.strides, 1), device, 1, writable)
        raise IrregularArrayError(
            f"{argument} is byte-swapped, or its elements are not aligned: copy it first", in_bytes
        )
    return View(dtype, shape, (*strides,), device, alignment_of(address), writable)


def gpu_kind(module: Any) -> str:
    """Whose GPUs torch or CuPy was built for. Their ROCm builds still call them "cuda"."""
    is_hip = module.version.hip if module.__name__ == "torch" else module.cuda.runtime.is_hip
    return "hip" if is_hip else "cuda"


def device_named(name: Any) -> Device:
    """For 'cpu', 'cuda:1', 'hip:1' or a device of torch. Beside ROCm's builds, "cuda" means what it does to them."""
    kind, _, number = str(name).lower().partition(":")
    if kind not in ("cpu", *GPU_KINDS) or not (number or "0").isdecimal():
        raise ValueError(f"unknown device {name!r}: use 'cpu', 'cuda:N' or 'hip:N'")
    if kind == "cuda" and "hip" in map(gpu_kind, filter(None, map(sys.modules.get, ("torch", "cupy")))):
        kind = "hip"
    return CPU if kind == "cpu" else Device(kind, int(number or 0))


def _named_in(module: Any, dtype: DType) -> Any:
    if not hasattr(module, dtype.long_name):
        raise TypeError(f"{module.__name__} has no arrays of {dtype}: choose another out_dtype, or use tw.quantize")
    return getattr(module, dtype.long_name)


class NumPy(Library):
    name = "NumPy"

    def layout(self, array: Any) -> tuple[object, ...]:
        return array.shape, array.strides, array.dtype, array.flags.writeable

    def address(self, array: Any) -> int:
        # The data pointer is the first field of NumPy's array struct. Its own accessors cost 1 to 2 µs.
        return _size_at(id(array) + _OBJECT_HEADER).value

    def view(self, array: Any, argument: str) -> View:
        return _in_elements(array, argument, self.address(array), CPU, array.flags.writeable)

    def allocator(self, view: View, like: Any) -> Callable[[], Any]:
        return partial(np.empty, view.shape, view.dtype.numpy)

    def as_result(self, array: Any) -> Any:
        return array if array.ndim else array[()]

    def regular_copy(self, array: Any) -> Any:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def pin(self, array: Any) -> object:
        """NumPy refuses to resize an array that has a weak reference, even with refcheck=False."""
        return [weakref.ref(each) for each in (array, array.base) if isinstance(each, np.ndarray)]


_size_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


class Torch(Library):
    name, moves_arrays = "torch", True

    def __init__(self) -> None:
        import torch

        from tilewright.arrays import tensors

        self._torch, self._tensors = torch, tensors
        self._increment_versions, self._in_flight = torch._C._increment_version, InFlight()
        # These stand in for the methods, to save a frame on each call.
        self.read, self.watcher = tensors.read, tensors.watcher  # type: ignore[method-assign, assignment]
        self.address = torch.Tensor.data_ptr  # type: ignore[method-assign]

    def loss_in_reading(self, array: Any) -> str | None:
        if self._torch._C._functorch.is_functorch_wrapped_tensor(array):
            return "is inside a transform of torch.func, which would not see the call: use tw.torch"
        if array.requires_grad and self._torch.is_grad_enabled():
            return "requires grad, which would be lost: use tw.torch or torch.no_grad(), or detach it"
        if self._tensors.has_tangent(array):
            return "has a forward-mode tangent, which would be lost: use tw.torch, or detach it"
        return None

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def view(self, array: Any, argument: str) -> View:
        if watcher := self.watcher():
            raise WatchedCallError(
                f"{watcher} is active, and would not see this call: use tw.torch, or torch.library.custom_op"
            )
        if array.layout is not self._torch.strided or array.is_nested:
            raise TypeError(f"{argument} is a sparse or nested tensor: make it a plain dense one")
        if not (array.is_cuda or array.is_cpu):
            raise TypeError(f"{argument} is on {array.device}: move it to the CPU or to an NVIDIA or AMD GPU")
        if loss := self.loss_in_reading(array):
            raise TypeError(f"{argument} {loss}")
        dtype, address = _element_type(array.dtype, argument), array.data_ptr()
        device = Device(gpu_kind(self._torch), array.device.index) if array.is_cuda else CPU
        dtype = dtype.conjugate if array.is_conj() else dtype
        view = View(dtype, tuple(array.shape), array.stride(), device, alignment_of(address))
        offset = array.storage_offset() * dtype.size
        if array.numel() and (address in (0, offset) or offset + view.span[1] > array.untyped_storage().nbytes()):
            raise ValueError(f"{argument} has no memory behind it, or too little: pass a tensor that holds its data")
        if array.is_neg() or address % dtype.size:
            raise IrregularArrayError(f"{argument} is lazily negated, or its elements are not aligned: clone it", view)
        return view

    def allocator(self, view: View, like: Any) -> Callable[[], Any]:
        torch = self._torch
        # Sizes are parsed faster one by one than as a tuple.
        return partial(torch.empty, *view.shape or [()], dtype=_named_in(torch, view.dtype), device=like.device)

    def holds(self, dtype: DType, like: Any) -> bool:
        return not dtype.is_packed and hasattr(self._torch, dtype.long_name)

    def threads(self) -> int:
        return int(self._torch.get_num_threads())

    def regular_copy(self, array: Any) -> Any:
        return array.clone().resolve_neg()

    def current_stream(self, device: Device) -> Callable[[], int]:
        # The public torch.cuda.current_stream builds an object, which costs as much as a launch.
        return int if device == CPU else partial(self._torch._C._cuda_getCurrentRawStream, device.number)

    def allocate_on(self, stream: int, device: Device, allocate: Callable[[], Any]) -> Any:
        with self._on(stream, device):
            return allocate()

    def _on(self, stream: int, device: Device) -> Any:
        cuda, number = self._torch.cuda, device.number
        return cuda.stream(cuda.ExternalStream(stream, number) if stream else cuda.default_stream(number))

    def note_write(self, array: Any) -> None:
        self._increment_versions((array,))

    def keep_for(self, stream: Any, device: Device, arrays: Sequence[Any]) -> None:
        cuda = self._torch.cuda
        if isinstance(stream, cuda.Stream) and not isinstance(stream, cuda.ExternalStream):
            for array in arrays:
                array.record_stream(stream)
            return
        # torch would touch a recorded stream when the tensor is freed, and another library's may be gone by then.
        with self._on(stream_handle(stream), device):
            if not cuda.is_current_stream_capturing():
                (event := cuda.Event()).record()
                self._in_flight.keep(arrays, until=event.query)

    def pin(self, array: Any) -> object:
        return array.untyped_storage()


class CuPy(Library):
    name = "CuPy"

    def __init__(self) -> None:
        import cupy

        self._cupy, self._in_flight = cupy, InFlight()

    def layout(self, array: Any) -> tuple[object, ...]:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def view(self, array: Any, argument: str) -> View:
        return _in_elements(array, argument, array.data.ptr, Device(gpu_kind(self._cupy), array.data.device_id), True)

    def allocator(self, view: View, like: Any) -> Callable[[], Any]:
        def allocate() -> Any:
            with self._cupy.cuda.Device(view.device.number):
                return self._cupy.empty(view.shape, view.dtype.numpy)

        return allocate

    def holds(self, dtype: DType, like: Any) -> bool:
        try:
            return not dtype.is_packed and self._cupy.empty(0, dtype.numpy).dtype == dtype.numpy
        except (TypeError, ValueError):  # which of ml_dtypes' types it takes depends on its version
            return False

    def current_stream(self, device: Device) -> Callable[[], int]:
        return lambda: int(self._cupy.cuda.get_current_stream(device.number).ptr)

    def allocate_on(self, stream: int, device: Device, allocate: Callable[[], Any]) -> Any:
        with self._cupy.cuda.Device(device.number), self._external(stream):
            return allocate()

    def _external(self, stream: int) -> Any:
        cuda = self._cupy.cuda
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14, which deprecates the other
            return cuda.Stream.from_external(_Stream(stream))
        return cuda.ExternalStream(stream)

    def keep_for(self, stream: Any, device: Device, arrays: Sequence[Any]) -> None:
        cuda = self._cupy.cuda
        with cuda.Device(device.number):
            side = self._external(stream_handle(stream))
            if device.kind == "hip" or not side.is_capturing():  # CuPy cannot capture on HIP
                event = side.record(cuda.Event(disable_timing=True))
                self._in_flight.keep(arrays, until=lambda: bool(event.done))


class _Stream:
    """A raw handle, under the protocol by which CUDA libraries exchange streams."""

    def __init__(self, handle: int) -> None:
        self.__cuda_stream__ = lambda: (0, handle)


class Loan:
    """An array borrowed through DLPack, for work on one stream."""

    def __init__(self, array: Any, stream: int, argument: str, *, is_fresh: bool = False) -> None:
        self.array, device = array, dlpack.device_of(array, argument)
        self._capsule = dlpack.export(array, device, stream)
        self.view, self.address = dlpack.read(self._capsule, device, argument, is_fresh=is_fresh)


class DLPack(Library):
    """Any other library. Its arrays are handled as `Loan`s, and results come from its array namespace."""

    name, is_lent = "DLPack", True
    _owns_results = False  # whether we know that nothing else shares a new array's memory, though it is read-only

    def borrow(self, array: Any, stream: int, argument: str, *, writes: bool = False) -> Loan:
        return Loan(array, stream, argument)

    def layout(self, array: Loan) -> tuple[object, ...]:
        return array.view, type(array.array), getattr(array.array, "device", None)

    def address(self, array: Loan) -> int:
        return array.address

    def view(self, array: Loan, argument: str) -> View:
        if array.view.alignment < array.view.dtype.size:
            raise ValueError(f"the elements of {argument} are not aligned: copy it first")
        return array.view

    def allocator(self, view: View, like: Loan) -> Callable[[], Any]:
        empty = self._empty(view, like.array)

        def allocate() -> Loan:
            result = Loan(empty(), 0, "the result", is_fresh=self._owns_results)
            if 0 not in view.shape and not result.view.lies_as(view):
                raise TypeError(f"{type(result.array).__name__} does not allocate plain row-major arrays: pass out=")
            return result

        return allocate

    def holds(self, dtype: DType, like: Loan) -> bool:
        """DLPack packs fp6 and fp4, and NumPy cannot lend ml_dtypes' types at all."""
        space = getattr(like.array, "__array_namespace__", lambda: None)()
        return dtype is i8 or (dtype.is_float and dtype.specials != "none" and hasattr(space, dtype.long_name))

    def allocate_on(self, stream: int, device: Device, allocate: Callable[[], Loan]) -> Loan:
        return Loan(allocate().array, stream, "the result")

    def _empty(self, view: View, like: Any) -> Callable[[], Any]:
        if hasattr(like, "__array_namespace__"):
            space = like.__array_namespace__()
            return partial(space.empty, view.shape, dtype=_named_in(space, view.dtype), device=like.device)
        if view.device == CPU:
            return partial(np.empty, view.shape, view.dtype.numpy)
        raise TypeError(f"cannot allocate a {type(like).__name__}, which has no array namespace: pass out=")


class Jax(DLPack):
    name, _owns_results = "JAX", True

    def borrow(self, array: Any, stream: int, argument: str, *, writes: bool = False) -> Loan:
        if writes:
            raise TypeError(f"{argument} cannot be a JAX array, which is immutable: it would be written")
        if len(array.devices()) > 1:
            raise TypeError(f"{argument} is sharded over several devices: put it on one with jax.device_put")
        return Loan(array, stream, argument)

    def _empty(self, view: View, like: Any) -> Callable[[], Any]:
        import jax

        if jax.dtypes.canonicalize_dtype(view.dtype.numpy) != view.dtype.numpy:
            raise TypeError(f"JAX has no {view.dtype} arrays unless jax_enable_x64 is set: choose another out_dtype")
        allocate = super()._empty(view, like)

        def concrete() -> Any:
            with jax.ensure_compile_time_eval():  # the call may stand inside a function that is being traced
                return allocate()

        return concrete


def stream_handle(stream: Any) -> int:
    """The driver's handle for a stream of torch, CuPy or cuda.core, or for a handle itself."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or handle < 0:
        raise TypeError(f"stream must be a torch or CuPy stream, or a handle, not {stream!r}")
    return handle
