"""An `Op` as a custom call of XLA's: describing it while JAX traces, and planning it for the device that runs it."""

import ctypes
import json
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype, bf16, f16, f32, f64
from tilewright.arrays.view import ALIGNMENT, CPU, Device, View, contiguous_strides
from tilewright.float_mode import in_ieee_mode
from tilewright.jax._handlers import BUCKETS, FUNCTIONS, ON_CPU, Environment, Planned
from tilewright.process import immortal
from tilewright.products.grouped import GroupedMatmul
from tilewright.products.interaction import InteractionOp
from tilewright.products.matmul import Matmul
from tilewright.runtime.op import Op
from tilewright.targets.host import functions, jobs, pool
from tilewright.targets.launch import Launcher
from tilewright.targets.launcher.builtin import builtins
from tilewright.targets.launcher.table import VALUE_WORDS
from tilewright.targets.launcher.target import NativeTarget

TARGET = "tilewright"
FORMAT = 1  # of a call's description, which an exported function holds
_PRODUCTS: dict[str, type[Matmul]] = {"matmul": Matmul, "grouped_matmul": GroupedMatmul}


def promoted(**arrays: Any) -> list[Any]:
    """In the one type that JAX gives them. None stays None."""
    given = {name: each for name, each in arrays.items() if each is not None}
    for name, each in given.items():
        if not isinstance(each, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{name} must be a JAX or NumPy array, not {type(each).__name__}")
    dtype = jax.numpy.result_type(*given.values())
    as_dtype(dtype.name, " and ".join(given), (f16, bf16, f32, f64))
    return [
        x if x is None or getattr(x, "dtype", None) == dtype else jax.numpy.asarray(x, dtype) for x in arrays.values()
    ]


def varying_alike(*arrays: Any) -> list[Any]:
    """Inside `shard_map`, each varying over all the mesh's axes that any does. This cast's gradient sums over them."""
    axes: list[frozenset[Any]] = [
        frozenset() if each is None else jax.typeof(each).manual_axis_type.varying for each in arrays
    ]
    lacking = ((*sorted(frozenset().union(*axes) - own, key=str),) for own in axes)
    return [
        jax.lax.pcast(x, y, to="varying") if y and x is not None else x for x, y in zip(arrays, lacking, strict=True)
    ]


def custom_call(kind: str, arrays: Mapping[str, Any], options: Sequence[Any], transposed: Sequence[str] = ()) -> Any:
    """The op's results. Arrays that are named as `transposed` are read with their last two axes swapped."""
    given = {name: each for name, each in arrays.items() if each is not None}
    if not all(isinstance(size, int) for each in given.values() for size in each.shape):
        raise TypeError("tw.jax plans for sizes that are known: export without symbolic shapes")
    layouts = {name: (each.dtype.name, each.shape, name in transposed) for name, each in given.items()}
    call = json.dumps({"format": FORMAT, "op": kind, "arrays": layouts, "options": options})
    results = [jax.ShapeDtypeStruct(view.shape, view.dtype.numpy) for view in _op(call, CPU).results.values()]
    if any(0 in each.shape for each in results):
        made = [jax.numpy.zeros(each.shape, each.dtype) for each in results]
    else:
        if jax.default_backend() == "cpu":  # so that XLA's threads never wait for Python
            PLANS.plan(call, ON_CPU)
        made = jax.ffi.ffi_call(TARGET, results)(*given.values(), call=call, key=np.int64(_key(call)))
    return varying_alike(*made, *given.values())[: len(made)]


def _key(call: str) -> int:
    return int.from_bytes(blake2b(call.encode(), digest_size=8).digest(), signed=True)


@in_ieee_mode
def _op(call: str, device: Device) -> Op:
    described, views = json.loads(call), {}
    if described["format"] != FORMAT:
        raise ValueError(f"this call has format {described['format']}, and this Tilewright reads {FORMAT}: upgrade it")
    for name, (type_name, shape, is_transposed) in described["arrays"].items():
        dtype = as_dtype(type_name, name, ARRAY_TYPES)
        view = View(dtype, (*shape,), contiguous_strides(shape), device, dtype.size if device == CPU else ALIGNMENT)
        views[name] = view.transposed if is_transposed else view
    if described["op"] == "dot_interaction":
        return InteractionOp(views, {}, None, *described["options"])
    (activation,) = described["options"]
    return _PRODUCTS[described["op"]](views, {}, (), None, None, activation, "default", None, False, None)


def _device(ordinal: int) -> Device:
    if ordinal == ON_CPU:
        return CPU
    is_rocm = "rocm" in jax.devices("gpu")[0].client.platform_version.lower()
    return Device("hip" if is_rocm else "cuda", ordinal)


class _Kept(NamedTuple):
    link: Planned
    table: Any
    target: NativeTarget
    launcher: Launcher  # which keeps the kernels loaded
    slots: int


class Plans:
    """They last as long as the process, since an executable may run at any time."""

    def __init__(self) -> None:
        self._buckets, self._lock = (ctypes.c_int64 * BUCKETS)(), threading.Lock()
        self._kept: dict[int, _Kept] = {}  # by the addresses of their links
        self._known: set[tuple[str, int]] = set()
        self._messages: deque[Any] = deque(maxlen=256)  # XLA copies one at once
        attach, _, _, _, self.on_cpu, self.on_gpu, *others = functions.load(*FUNCTIONS)
        libc, key, word = ctypes.CDLL(None), ctypes.c_size_t(), ctypes.c_int64
        if libc.pthread_key_create(ctypes.byref(key), libc.free):
            raise OSError("the process has no key left for a thread's own data")
        self._held = {
            "plan": self._callback(lambda text, size, at: self.plan(ctypes.string_at(text, size).decode(), at), 3),
            "recover": self._callback(self._recover, 4),
            "malformed": ctypes.create_string_buffer(b"Tilewright was called with buffers that it did not plan for"),
            "exhausted": ctypes.create_string_buffer(b"Tilewright could not allocate its workspace"),
            "buckets": self._buckets,
            **{name: getattr(libc, name) for name in Environment._LIBC},
        }
        self._environment = Environment(
            scratch_key=key.value,
            run=jobs.runtime().run,
            **dict(zip(("share", "assist", "drain"), others, strict=True)),
            **builtins().addresses,
            **{name: functions.address_of(each) for name, each in self._held.items()},
        )
        ctypes.CFUNCTYPE(word, word)(attach)(ctypes.addressof(self._environment))

    def _callback(self, function: Callable[..., None], count: int) -> Any:
        def guarded(*words: int) -> int:
            try:
                function(*words)
            except BaseException as error:  # which cannot pass through XLA
                text = f"{type(error).__name__}: {error}".encode(errors="replace")
                self._messages.append(message := ctypes.create_string_buffer(text))
                return ctypes.addressof(message)
            return 0

        return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(guarded)

    @in_ieee_mode
    def plan(self, call: str, ordinal: int) -> None:
        if (call, ordinal) in self._known:
            return
        op = _op(call, _device(ordinal))
        target = cast(NativeTarget, op.target)
        contents = target.contents(op.schedule, op.slots, ())
        table, key = ctypes.create_string_buffer(contents.packed()), _key(call)
        helpers = pool.threads_for(contents.seconds) - 1 if ordinal == ON_CPU else 0
        with self._lock:
            link = Planned(key, ordinal, self._buckets[key % BUCKETS], ctypes.addressof(table), helpers)
            self._kept[ctypes.addressof(link)] = _Kept(link, table, target, target.bind(contents, None), len(op.slots))
            self._buckets[key % BUCKETS] = ctypes.addressof(link)
            self._known.add((call, ordinal))

    def _recover(self, link: int, status: int, values: int, stream: int) -> None:
        kept = self._kept[link]
        if status > 0:
            return kept.target.fail(status)
        words = (ctypes.c_int64 * (kept.slots * VALUE_WORDS)).from_address(values)
        return kept.launcher((*words[::VALUE_WORDS],), stream)


# At the import, so that an exported function finds its handler. JAX holds a GPU's back until its plugin is loaded.
PLANS = immortal(Plans())
for _platform, _handler in (("cpu", PLANS.on_cpu), ("CUDA", PLANS.on_gpu), ("ROCM", PLANS.on_gpu)):
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.c_void_p(_handler)), platform=_platform)
