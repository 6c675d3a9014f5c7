"""The CUDA driver, through NVIDIA's bindings."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from tilewright.targets.driver import (
    BROKEN_CAPTURE,
    FORK_ADVICE,
    POOL_BYTES,
    Capture,
    Driver,
    DriverError,
    Stream,
    started_once,
)

OLDEST_DRIVER = 12000  # the first with PTX 8.0
_GREEN_DRIVER = 12040  # the first with green contexts
_DEFAULT_STREAMS = (0, 1, 2)  # handles that stand for another stream in each context
_INSTALL = "install one of version 525 or later"
_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": f"if this process was forked, {FORK_ADVICE}",
    "CUDA_ERROR_NO_DEVICE": "it sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STUB_LIBRARY": f"this libcuda is the toolkit's stub, and no driver; {_INSTALL}",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "its library and its kernel module differ; reboot, or install it again",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "it is too old for this GPU's code; install a later one",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "install its library libnvidia-ptxjitcompiler",
}


@started_once
def api() -> Any:
    """The bindings, with the driver started."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DriverError("NVIDIA GPUs need the 'cuda' extra: pip install cuda-bindings") from error
    try:
        outcome = driver.cuInit(0)
    except (RuntimeError, OSError) as error:  # also from a driver so old that the bindings cannot load it
        raise DriverError(f"no usable NVIDIA driver was found: {_INSTALL}") from error
    check(outcome)
    if (version := check(driver.cuDriverGetVersion())) < OLDEST_DRIVER:
        raise DriverError(f"the NVIDIA driver is too old: {_INSTALL}")
    if (major := version // 1000) < driver.CUDA_VERSION // 1000:
        try:
            driver.cuStreamGetCaptureInfo(0)  # of the functions that we call, the one that has changed last
        except RuntimeError as error:
            raise DriverError(
                f"the NVIDIA driver is too old for these bindings: install a later one, or "
                f"pip install 'cuda-bindings=={major}.*'"
            ) from error
    return driver


def check(outcome: tuple[Any, ...]) -> Any:
    """The result of a driver call, or its failure as an exception."""
    if outcome[0]:
        if (name := outcome[0].name) == "CUDA_ERROR_OUT_OF_MEMORY":
            raise MemoryError("the GPU is out of memory")
        raise DriverError(f"the NVIDIA driver reported {name}" + (f": {_ADVICE[name]}" if name in _ADVICE else ""))
    return outcome[1] if len(outcome) == 2 else outcome[1:]


def device_count() -> int:
    """The GPUs that can be used; none without the bindings or a driver."""
    try:
        return int(check(api().cuDeviceGetCount()))
    except DriverError:
        return 0


def current_device() -> int:
    return int(check(api().cuCtxGetDevice())) if int(check(api().cuCtxGetCurrent())) else 0


@contextmanager
def outside_capture(context: Any) -> Iterator[None]:
    """Make `context` current, and allow set-up calls that a graph capture in progress would forbid."""
    cu = api()
    check(cu.cuCtxPushCurrent(context))
    mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
        cu.cuCtxPopCurrent()


class CudaDriver(Driver):
    """A green context is the primary one with a share of the SMs, and default streams of its own. It stays current."""

    def __init__(self, context: Any, index: int, *, has_pools: bool) -> None:
        self._cu, self._context, self._index, self.has_pools = api(), context, index, has_pools
        self._knows_green = check(self._cu.cuDriverGetVersion()) >= _GREEN_DRIVER

    def is_current(self) -> bool:
        current = int(check(api().cuCtxGetCurrent()))
        if current in (0, int(self._context)):
            return current != 0
        return int(check(self._cu.cuCtxGetDevice())) == self._index and self._green_context() != 0

    def _green_context(self) -> int:
        """The one that is current, or 0."""
        return int(check(self._cu.cuStreamGetGreenCtx(0))) if self._knows_green else 0

    def outside_capture(self) -> AbstractContextManager[None]:
        return outside_capture(check(self._cu.cuCtxGetCurrent()) if self.is_current() else self._context)

    def capture_on(self, stream: int) -> Capture | None:
        if not (status := check(self._cu.cuStreamIsCapturing(stream))):  # which is several times quicker to ask
            return None
        if status == self._cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:  # which has no graph
            raise DriverError(BROKEN_CAPTURE)
        _, number, graph = check(self._cu.cuStreamGetCaptureInfo(stream))[:3]
        return Capture(int(number), graph)

    def identity(self, stream: int) -> Hashable:
        number = int(check(self._cu.cuStreamGetId(stream)))  # handles are reused, but ids are not
        return (number, green) if stream in _DEFAULT_STREAMS and (green := self._green_context()) else number

    def new_stream(self) -> Stream:
        with outside_capture(self._context):  # a green context's streams end with it
            return check(self._cu.cuStreamCreate(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def wait_for(self, stream: Stream) -> None:
        check(self._cu.cuStreamSynchronize(stream))

    def _allocate(self, size: int, stream: Stream) -> int:
        cu = self._cu
        return int(
            check(cu.cuMemAllocFromPoolAsync(size, self._pool, stream) if self.has_pools else cu.cuMemAlloc(size))
        )

    def free(self, block: int, stream: Stream) -> None:
        if not self.has_pools:
            self.wait_for(stream)
        check(self._cu.cuMemFreeAsync(block, stream) if self.has_pools else self._cu.cuMemFree(block))

    def clear(self, block: int, size: int, stream: Stream) -> None:
        check(self._cu.cuMemsetD8Async(block, 0, size, stream))

    def copy_in(self, block: int, host: int, size: int, stream: Stream) -> None:
        check(self._cu.cuMemcpyHtoDAsync(block, host, size, stream))

    def copy_out(self, host: int, block: int, size: int, stream: Stream) -> None:
        check(self._cu.cuMemcpyDtoHAsync(host, block, size, stream))

    def when_destroyed(self, graph: Any, function: int, argument: int) -> None:
        cu = self._cu
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = check(cu.cuUserObjectCreate(argument, cu.CUhostFn(function), 1, flags))
        check(cu.cuGraphRetainUserObject(graph, token, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))

    @cached_property
    def _pool(self) -> Any:
        cu = self._cu
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._index
        pool, setting = check(cu.cuMemPoolCreate(properties)), cu.CUmemPool_attribute
        check(cu.cuMemPoolSetAttribute(pool, setting.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(POOL_BYTES)))
        # Else the driver may reuse a block that is still in use by making one stream wait for another.
        check(cu.cuMemPoolSetAttribute(pool, setting.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0))
        return pool
