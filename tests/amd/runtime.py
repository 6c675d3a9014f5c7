"""A stand-in for libamdhip64.so, beneath AMD's real bindings.

It is a native library whose functions call the methods of a `Runtime`, so it sees the very bytes that the real one
would. Device memory is host memory. A launch takes its arguments from where the code object's metadata says they
are, and runs the same kernel in the simulator; or, given an emulator, runs the code object itself on those bytes.
What HIP refuses, this refuses; what HIP would let pass, it asserts.
"""

import ctypes
import itertools
import struct
import subprocess
import threading
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from rocm.bindings import hip

from tilewright.targets.amd.chips import chip_named
from tilewright.targets.amd.linker import find_linker
from tilewright.targets.host.chips import HOST_TRIPLE
from tilewright.targets.launch import Address
from tilewright.targets.llvm import Backend

from amd.code_objects import elf_size, metadata, own_arguments

P, ERRORS = c_uint64, hip.hipError_t  # P is any pointer or handle
SIGNATURES = {  # as in hip_runtime_api.h
    "hipInit": (c_uint,),
    "hipRuntimeGetVersion": (P,),
    "hipGetLastError": (),
    "hipGetDeviceCount": (P,),
    "hipGetDevicePropertiesR0600": (P, c_int),
    "hipDeviceGetAttribute": (P, c_int, c_int),
    "hipMalloc": (P, c_size_t),
    "hipFree": (P,),
    "hipGetDevice": (P,),
    "hipSetDevice": (c_int,),
    "hipThreadExchangeStreamCaptureMode": (P,),
    "hipModuleLoadData": (P, P),
    "hipModuleGetFunction": (P, P, c_char_p),
    "hipModuleLaunchKernel": (P, *[c_uint] * 7, P, P, P),
    "hipStreamCreateWithFlags": (P, c_uint),
    "hipStreamGetId": (P, P),
    "hipStreamIsCapturing": (P, P),
    "hipStreamGetCaptureInfo_v2": (P,) * 6,
    "hipStreamSynchronize": (P,),
    "hipMemPoolCreate": (P, P),
    "hipMemPoolSetAttribute": (P, c_int, P),
    "hipMallocFromPoolAsync": (P, c_size_t, P, P),
    "hipFreeAsync": (P, P),
    "hipMemsetD8Async": (P, c_ubyte, c_size_t, P),
    "hipMemcpyHtoDAsync": (P, P, c_size_t, P),
    "hipMemcpyDtoHAsync": (P, P, c_size_t, P),
    "hipUserObjectCreate": (P, P, P, c_uint, c_uint),
    "hipGraphRetainUserObject": (P, P, c_uint, c_uint),
}
GLOBAL, RELAXED = 0, 2  # modes of capture
_NAME, _UNITS, _ARCHITECTURE = 0, 388, 1160  # offsets in hipDeviceProp_tR0600


class Library:
    """A process can load it only once, so it outlives each runtime. Without one, it is a machine without a GPU."""

    def __init__(self, folder):
        self.runtime, self.path, self._callbacks = None, folder / "libamdhip64.so", []
        source = ""
        for name, types in SIGNATURES.items():
            arguments = ", ".join(f"i{8 * ctypes.sizeof(each)} %a{at}" for at, each in enumerate(types))
            source += f"""
                @{name}.slot = global ptr null
                define i32 @{name}({arguments}) {{
                    %callback = load ptr, ptr @{name}.slot
                    %status = call i32 %callback({arguments})
                    ret i32 %status
                }}"""
        (folder / "hip.o").write_bytes(Backend(HOST_TRIPLE, "").object_code(source))
        subprocess.run([find_linker(), "-shared", folder / "hip.o", "-o", self.path], check=True)
        loaded = ctypes.CDLL(str(self.path))
        for name, types in SIGNATURES.items():
            self._callbacks.append(callback := ctypes.CFUNCTYPE(c_int, *types)(partial(self._answer, name)))
            c_void_p.in_dll(loaded, f"{name}.slot").value = ctypes.cast(callback, c_void_p).value

    def _answer(self, name, *arguments):
        if (runtime := self.runtime) is None:
            return ERRORS.hipErrorNoDevice
        runtime.calls.append(name)
        try:
            status = runtime.refusals.get(name) or getattr(runtime, name)(*arguments) or 0
        except Exception as error:  # which cannot pass through C
            runtime.faults.append(error)
            status = ERRORS.hipErrorUnknown
        if name != "hipGetLastError":
            runtime.last_error = status or runtime.last_error
        return status


@dataclass
class Graph:
    handle: int
    blocking: bool
    launches: list = field(default_factory=list)
    destructors: list = field(default_factory=list)

    def replay(self):
        for launch in self.launches:
            launch()

    def destroy(self):
        for destructor in self.destructors:
            destructor()


def _store(kind, address, value):
    kind.from_address(address).value = value


class Runtime:
    """Two cards of one chip. A handle is the number of something in `objects`."""

    def __init__(self, architecture, units, simulator):
        self.architecture, self.units, self.version, self._simulator = architecture, units, 70_100_000, simulator
        self.calls, self.faults, self.refusals, self.last_error = [], [], {}, 0
        self.objects, self.memory, self.graphs, self.launched = {}, {}, {}, []
        self.simulates, self.has_pools, self.emulator = True, True, None
        self._numbers, self._thread = itertools.count(0x1000, 16), threading.local()

    @property
    def device(self):
        return getattr(self._thread, "device", 0)

    @property
    def mode(self):
        return getattr(self._thread, "mode", GLOBAL)

    def begin_capture(self, stream, blocking=False):
        self.graphs[stream] = Graph(next(self._numbers), blocking)

    def end_capture(self, stream):
        return self.graphs.pop(stream)

    def alias(self, function, launch, parameters):
        """Our own record of a launch has the kernel's body, and the extents of its arrays."""
        self.objects[handle := next(self._numbers)] = self.objects[function], launch, parameters
        return handle

    def _new(self, result, thing):
        self.objects[handle := next(self._numbers)] = thing
        _store(P, result, handle)

    def _set_up(self, stream=None):
        assert stream not in self.graphs, "a graph would record this call"
        assert not self.graphs or self.mode == RELAXED, "this call would break a capture"

    def _check_device_memory(self, address, size):
        assert any(0 <= address - start <= len(block) - size for start, block in self.memory.items()), "not allocated"

    # ruff: noqa: N802

    def hipInit(self, flags):
        assert flags == 0

    def hipRuntimeGetVersion(self, result):
        _store(c_int, result, self.version)

    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def hipGetDeviceCount(self, result):
        _store(c_int, result, 2)

    def hipGetDevicePropertiesR0600(self, result, device):
        for offset, text in ((_NAME, b"AMD stand-in\0"), (_ARCHITECTURE, self.architecture.encode() + b"\0")):
            ctypes.memmove(result + offset, text, len(text))
        _store(c_int, result + _UNITS, self.units)

    def hipDeviceGetAttribute(self, result, attribute, device):
        assert attribute == hip.hipDeviceAttribute_t.hipDeviceAttributeMemoryPoolsSupported
        _store(c_int, result, self.has_pools)

    def hipGetDevice(self, result):
        _store(c_int, result, self.device)

    def hipSetDevice(self, device):
        self._thread.device = device

    def hipThreadExchangeStreamCaptureMode(self, mode):
        wanted = c_int.from_address(mode).value
        assert wanted in (GLOBAL, RELAXED)
        _store(c_int, mode, self.mode)
        self._thread.mode = wanted

    def hipModuleLoadData(self, result, image):
        self._set_up()
        kernel = metadata(code := ctypes.string_at(image, elf_size(ctypes.string_at(image, 64))))
        chip = chip_named(self.architecture)
        assert (kernel["target"], kernel[".wavefront_size"]) == (chip.name, chip.wave_size)
        assert kernel[".group_segment_fixed_size"] <= chip.shared_bytes
        self._new(result, {**kernel, "device": self.device, "code": self.emulator and self.emulator.load(code)})

    def hipModuleGetFunction(self, result, module, name):
        assert self.objects[module][".symbol"] == f"{name.decode()}.kd"
        self._new(result, self.objects[module])

    def hipModuleLaunchKernel(self, function, groups, *rest):
        *shape, shared_bytes, stream, pointers, extra = rest
        kernel, launch, parameters = self.objects[function]
        assert (shape, shared_bytes, pointers) == ([1, 1, kernel[".max_flat_workgroup_size"], 1, 1], 0, 0)
        assert kernel["device"] == self.device
        assert 0 < groups * shape[2] < 2**32
        first, block, second, size, end = (P * 5).from_address(extra)
        assert (first, second, end) == (1, 2, 3)
        block, listed = ctypes.string_at(block, c_size_t.from_address(size).value), own_arguments(kernel)
        assert [(each[".name"], each[".offset"], each[".size"]) for each in listed] == [
            (name, offset, struct.calcsize(code)) for name, code, offset in parameters
        ]
        assert len(block) == listed[-1][".offset"] + listed[-1][".size"]
        values = {name: struct.unpack_from(code, block, offset)[0] for name, code, offset in parameters}
        arguments = {
            name: replace(ours, slot=name, offset=0) if isinstance(ours := launch.arguments[name], Address) else value
            for name, value in values.items()
        }

        def simulate():
            if not self.simulates:
                return
            for name, ours in launch.arguments.items():
                if name in values and isinstance(ours, Address) and ours.slot in ("workspace", "counters"):
                    self._check_device_memory(values[name] + ours.span[0], ours.span[1] - ours.span[0])
            simulated = self._simulator.launcher(replace(launch, groups=groups, arguments=arguments), list(values))
            simulated(tuple(values.values()), 0)

        def emulate():
            arrays = ((values[name], ours) for name, ours in arguments.items() if isinstance(ours, Address))
            spans = [(address + ours.span[0], address + ours.span[1]) for address, ours in arrays]
            for start, end in spans:
                self._check_device_memory(start, end - start)
            kernel["code"].launch(groups, shape[2], block, spans)

        run = emulate if self.emulator else simulate
        self.launched.append({**kernel, "stream": stream, "values": values, "kernel": launch.kernel})
        self.graphs[stream].launches.append(run) if stream in self.graphs else run()

    def hipStreamCreateWithFlags(self, result, flags):
        assert flags == 1  # non-blocking
        self._new(result, "stream")

    def hipStreamGetId(self, stream, result):
        _store(P, result, stream + 1)

    def hipStreamIsCapturing(self, stream, status):
        _store(c_int, status, stream in self.graphs)

    def hipStreamGetCaptureInfo_v2(self, stream, status, number, graph, dependencies, count):
        _store(c_int, status, stream in self.graphs)
        if stream in self.graphs:  # else HIP leaves them as they are
            _store(P, number, self.graphs[stream].handle)
            _store(P, graph, self.graphs[stream].handle)

    def hipStreamSynchronize(self, stream):
        self._set_up(stream)

    def hipMemPoolCreate(self, result, properties):
        assert self.has_pools
        pinned, shared_as, on_device, device = (c_int * 4).from_address(properties)
        assert (pinned, shared_as, on_device, device) == (1, 0, 1, self.device)
        self._new(result, {})

    def hipMemPoolSetAttribute(self, pool, attribute, value):
        name = hip.hipMemPoolAttr(attribute).name
        self.objects[pool][name] = (P if name.endswith("Threshold") else c_int).from_address(value).value

    def hipMallocFromPoolAsync(self, result, size, pool, stream):
        self._set_up(stream)
        assert self.objects[pool]["hipMemPoolReuseAllowInternalDependencies"] == 0
        self.hipMalloc(result, size)

    def hipMalloc(self, result, size):
        self._set_up()
        block = np.full(size + 256, 0xFF, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block
        _store(P, result, block.ctypes.data)

    def hipFree(self, block):
        assert not self.graphs, "waiting for the device would break a capture"
        del self.memory[block]

    def hipFreeAsync(self, block, stream):
        assert self.has_pools
        self._set_up(stream)
        if any(graph.blocking for graph in self.graphs.values()):
            return ERRORS.hipErrorStreamCaptureUnsupported
        del self.memory[block]
        return None

    def hipMemsetD8Async(self, block, value, size, stream):
        self._set_up(stream)
        self._check_device_memory(block, size)
        ctypes.memset(block, value, size)

    def hipMemcpyHtoDAsync(self, block, host, size, stream):
        self._set_up(stream)
        self._check_device_memory(block, size)
        ctypes.memmove(block, host, size)

    def hipMemcpyDtoHAsync(self, host, block, size, stream):
        self._set_up(stream)
        self._check_device_memory(block, size)
        ctypes.memmove(host, block, size)

    def hipUserObjectCreate(self, result, argument, destructor, references, flags):
        assert (references, flags) == (1, 1)  # no synchronisation, the only setting there is
        self._new(result, partial(ctypes.CFUNCTYPE(None, P)(destructor), argument))

    def hipGraphRetainUserObject(self, graph, token, references, flags):
        assert (references, flags) == (1, 1)  # the graph takes over our reference
        next(each for each in self.graphs.values() if each.handle == graph).destructors.append(self.objects[token])
