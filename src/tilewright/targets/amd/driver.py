"""The HIP runtime, through AMD's bindings."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from tilewright.process import loaded_libraries
from tilewright.targets.driver import BROKEN_CAPTURE, POOL_BYTES, Capture, Driver, DriverError, Stream, started_once
from tilewright.targets.host.functions import address_of

OLDEST_RUNTIME = 60_200_000  # before HIP 6.2, a graph's instances do not keep its user objects, and so its workspace
_PER_THREAD_STREAM = 2  # a handle that stands for another stream in each thread


def runtimes_in_process() -> list[str]:
    """torch's wheels bring a HIP runtime of their own, and the streams of one runtime mean nothing to another."""
    return loaded_libraries("libamdhip64.")


def require_one_runtime() -> None:
    if len(found := runtimes_in_process()) > 1:
        raise DriverError(
            f"this process has loaded both {' and '.join(found)}: import torch or CuPy before anything else uses HIP"
        )


@cache
def _runtime() -> ctypes.CDLL:
    """The one that the arrays' library has loaded, or else the one that the bindings find. They are bound to it."""
    try:
        from rocm.bindings import hip
        from rocm.bindings.util import paths
    except ImportError as error:
        raise DriverError("AMD GPUs need the 'rocm' extra: pip install rocm-bindings-hip") from error
    require_one_runtime()
    search = paths.get_library_path
    path = next(iter(runtimes_in_process()), None) or os.fsdecode(search("amdhip64"))
    try:
        runtime = ctypes.CDLL(path)
    except OSError as error:
        if os.path.exists(path):
            raise DriverError(f"the HIP runtime could not be loaded: {error}") from error
        raise DriverError("no HIP runtime was found: install ROCm 6.2 or later, or set ROCM_PATH") from error
    # The bindings have no setting for this. They search once, in their first call.
    paths.get_library_path = lambda name, *rest: os.fsencode(path) if name == "amdhip64" else search(name, *rest)
    try:
        hip.has_symbol("hipInit")
    finally:
        paths.get_library_path = search
    return runtime


@started_once
def api() -> Any:
    """The bindings, with the runtime started."""
    _runtime()
    from rocm.bindings import hip

    if check(hip.hipRuntimeGetVersion()) < OLDEST_RUNTIME:
        raise DriverError("the HIP runtime is too old: install ROCm 6.2 or later")
    if status := hip.hipInit(0)[0]:
        raise DriverError(
            f"the HIP runtime did not start ({status.name}): install the amdgpu driver, and check rocminfo"
        )
    return hip


def check(outcome: tuple[Any, ...]) -> Any:
    """The result of a call, or its failure as an exception."""
    if outcome[0]:
        _forget_failure()
        if outcome[0].name == "hipErrorOutOfMemory":
            raise MemoryError("the GPU is out of memory")
        raise DriverError(f"the HIP runtime reported {outcome[0].name}")
    return outcome[1] if len(outcome) == 2 else outcome[1:]


def _forget_failure() -> None:
    """The runtime remembers it, and torch would take it for a failure of its own next launch."""
    _runtime().hipGetLastError()


def function_named(name: str) -> int:
    """Its address, or 0 if the runtime is too old to have it."""
    return address_of(getattr(_runtime(), name, None))


def version() -> str:
    major, rest = divmod(check(api().hipRuntimeGetVersion()), 10_000_000)
    return f"{major}.{rest // 100_000}"


def device_count() -> int:
    """The GPUs that can be used; none without the bindings or a runtime."""
    try:
        return int(check(api().hipGetDeviceCount()))
    except DriverError:
        return 0


def current_device() -> int:
    return int(check(api().hipGetDevice()))


class HipDriver(Driver):
    def __init__(self, index: int) -> None:
        self._hip, self._index = api(), index
        self._unfreed: dict[int, list[int]] = {}  # by stream
        # Older runtimes lack them, but reuse a handle only once its stream has finished.
        self._has_stream_ids = self._hip.has_symbol("hipStreamGetId")
        pools = self._hip.hipDeviceAttribute_t.hipDeviceAttributeMemoryPoolsSupported
        self.has_pools = bool(check(self._hip.hipDeviceGetAttribute(pools, index)))
        self._freeing = threading.Lock()

    def is_current(self) -> bool:
        return current_device() == self._index

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        hip = api()
        device = check(hip.hipGetDevice())
        check(hip.hipSetDevice(self._index))
        mode = self._exchange_capture_mode(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        try:
            yield
        finally:
            self._exchange_capture_mode(mode)
            hip.hipSetDevice(device)

    def _exchange_capture_mode(self, mode: int) -> int:
        """The bindings take this function's argument for a result alone, and so cannot pass a mode."""
        held = ctypes.c_int(mode)
        check((self._hip.hipError_t(_runtime().hipThreadExchangeStreamCaptureMode(ctypes.byref(held))),))
        return held.value

    def capture_on(self, stream: int) -> Capture | None:
        status, number, graph, _ = check(self._hip.hipStreamGetCaptureInfo_v2(stream, None))
        if status == self._hip.hipStreamCaptureStatus.hipStreamCaptureStatusInvalidated:  # which has no graph
            raise DriverError(BROKEN_CAPTURE)
        return Capture(number, graph) if status else None

    def identity(self, stream: int) -> int:
        if self._has_stream_ids:
            return int(check(self._hip.hipStreamGetId(stream)))
        return -threading.get_native_id() if stream == _PER_THREAD_STREAM else stream

    def new_stream(self) -> Stream:
        return int(check(self._hip.hipStreamCreateWithFlags(self._hip.hipStreamNonBlocking)))

    def wait_for(self, stream: Stream) -> None:
        check(self._hip.hipStreamSynchronize(stream))

    def _allocate(self, size: int, stream: Stream) -> int:
        hip = self._hip
        return int(
            check(hip.hipMallocFromPoolAsync(size, self._pool, stream) if self.has_pools else hip.hipMalloc(size))
        )

    def free(self, block: int, stream: Stream) -> None:
        """While a blocking stream records a graph, HIP frees on no other. Such blocks go with the stream's next."""
        if not self.has_pools:
            check(self._hip.hipFree(block))  # which waits for the device
            return None
        with self._freeing:
            blocks = [*self._unfreed.pop(identity := self.identity(stream), []), block]
            while blocks:
                outcome = self._hip.hipFreeAsync(blocks[-1], stream)
                if outcome[0] == self._hip.hipError_t.hipErrorStreamCaptureUnsupported:
                    self._unfreed[identity] = blocks
                    return _forget_failure()
                blocks.pop()
                check(outcome)
        return None

    def clear(self, block: int, size: int, stream: Stream) -> None:
        check(self._hip.hipMemsetD8Async(block, 0, size, stream))

    def copy_in(self, block: int, host: int, size: int, stream: Stream) -> None:
        check(self._hip.hipMemcpyHtoDAsync(block, host, size, stream))

    def copy_out(self, host: int, block: int, size: int, stream: Stream) -> None:
        check(self._hip.hipMemcpyDtoHAsync(host, block, size, stream))

    def when_destroyed(self, graph: Any, function: int, argument: int) -> None:
        hip = self._hip
        token = check(
            hip.hipUserObjectCreate(argument, function, 1, hip.hipUserObjectFlags.hipUserObjectNoDestructorSync)
        )
        check(hip.hipGraphRetainUserObject(graph, token, 1, hip.hipUserObjectRetainFlags.hipGraphUserObjectMove))

    @cached_property
    def _pool(self) -> Any:
        hip = self._hip
        properties = hip.hipMemPoolProps()
        properties.allocType = hip.hipMemAllocationType.hipMemAllocationTypePinned
        properties.location.type = hip.hipMemLocationType.hipMemLocationTypeDevice
        properties.location.id = self._index
        pool, setting = check(hip.hipMemPoolCreate(properties)), hip.hipMemPoolAttr
        check(hip.hipMemPoolSetAttribute(pool, setting.hipMemPoolAttrReleaseThreshold, ctypes.c_uint64(POOL_BYTES)))
        # Else the runtime may reuse a block that is still in use by making one stream wait for another.
        check(hip.hipMemPoolSetAttribute(pool, setting.hipMemPoolReuseAllowInternalDependencies, ctypes.c_int(0)))
        return pool
