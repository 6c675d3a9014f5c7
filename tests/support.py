"""One test body for every device: tests make NumPy arrays, and a Backend carries them there and back."""

import gc
import math
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import tilewright as tw
from tilewright.arrays.dtypes import RESULT_TYPES, as_dtype
from tilewright.arrays.view import Device, View
from tilewright.bench.case import Case
from tilewright.planning.options import Options
from tilewright.planning.request import Number, Request
from tilewright.runtime.plan import Plan
from tilewright.targets import GPUS, assembling_target, running_target
from tilewright.targets.launch import Address, KernelSpec, Launch

EVERYTHING = bool(os.environ.get("TILEWRIGHT_TEST_ALL"))  # where CI takes a sample
f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
c64, c128, i8, i32 = np.complex64, np.complex128, np.int8, np.int32
e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TYPES, COMPLEX_TYPES = [f16, bf16, f32, f64], [c64, c128]
BYTE_TYPES = [i8, e4m3, e5m2, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz]
BYTE_TYPES += [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn]
LAYOUTS = ["NN", "NT", "TN", "TT"]

SIMULATORS = ["sim:sm_80", "sim:gfx942", "sim:gfx1100", "sim:sm_90"]
FOR_WEIGHTS = ("hopper_decoding", "direct")  # the instances that take only quantised weights
SMALL_HOPPER = "sim:sm_90_of_two"  # with two SMs, so that a small product takes several waves
GPU_LIBRARIES = ["torch", "cupy"]
TORCH_GPU, CUPY_GPU = (pytest.param(name, marks=pytest.mark.gpu) for name in GPU_LIBRARIES)
BACKENDS = ["cpu", *SIMULATORS, TORCH_GPU, CUPY_GPU]


def forget_targets():
    """All but the small Hopper, which only the cache of targets knows."""
    running_target.cache_clear()
    with mock.patch.dict(GPUS, sm_90_of_two=replace(GPUS["sm_90"], sms=2, gpcs=(2,), max_cluster=2)):
        running_target(SMALL_HOPPER)


forget_targets()


def on(*backends):
    """Narrows the `backend` fixture."""
    return pytest.mark.parametrize("backend", backends, indirect=True)


def _root(array):
    while not (isinstance(array, np.ndarray) and array.base is None):
        array = array.base
    return array


class Backend:
    def __init__(self, name):
        self.name, self.is_gpu = name, name in GPU_LIBRARIES
        self.target = None if self.is_gpu else name

    def __repr__(self):
        return self.name

    def call(self, function, a, b, **options):
        """Arrays keep their strides, offsets and overlaps on the way, and all the memory around `out` comes back."""
        if not self.is_gpu:
            return function(a, b, target=self.target, **options)
        blocks = {}
        a, b = self._put(a, blocks), self._put(b, blocks)
        moved = {name: self._put(x, blocks) if isinstance(x, np.ndarray) else x for name, x in options.items()}
        result = function(a, b, **moved)
        if function is not tw.matmul:
            return result
        if options.get("out") is None:
            return self._get(result)
        assert result is moved["out"]
        root = _root(options["out"])
        if root.size:
            root.reshape(-1, order="A").view(np.uint8)[:] = self._get(blocks[id(root)])
        return options["out"]

    def matmul(self, a, b, **options):
        return self.call(tw.matmul, a, b, **options)

    def instances(self, a, b, **options):
        return self.call(tw.instances, a, b, **options)

    def _put(self, array, blocks):
        if self.name == "torch" and min(array.strides, default=0) < 0:
            pytest.skip("torch has no negative strides")
        root = _root(array)
        content = root.reshape(-1, order="A").view(np.uint8)
        offset = array.ctypes.data - byte_bounds(root)[0] if array.size else 0
        if self.name == "cupy":
            import cupy

            block = blocks.setdefault(id(root), cupy.asarray(content))
            pointer = block.data + offset if offset else block.data
            return cupy.ndarray(array.shape, array.dtype, pointer, array.strides)
        import torch

        block = blocks.setdefault(id(root), self.upload(content))
        dtype, strides = (getattr(torch, array.dtype.name), [stride // array.itemsize for stride in array.strides])
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device="cuda")
        return block.view(dtype).as_strided(array.shape, strides, offset // array.itemsize)

    def upload(self, content):
        import torch

        return torch.from_numpy(content.copy()).cuda()

    def _get(self, array):
        if self.name == "cupy":
            return array.get()
        return from_torch(array)


@contextmanager
def capturing(graph, **options):
    """Other threads may call the driver meanwhile, as JAX's do when they like."""
    import torch

    gc.collect()  # a graph that an earlier test dropped must not be destroyed in the middle of this capture
    with torch.cuda.graph(graph, capture_error_mode="thread_local", **options):
        yield


def from_torch(tensor):
    import torch

    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return (
        tensor.cpu()
        .view({1: torch.uint8, 2: torch.int16}.get(dtype.itemsize, tensor.dtype))
        .numpy()
        .view(dtype)
        .copy("K")
    )


def _drawn(draw, dtype):
    return (draw() + 1j * draw() if dtype in COMPLEX_TYPES else draw()).astype(dtype)


def normal(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return _drawn(lambda: rng.standard_normal(shape) * (20 if dtype in (i8, i32) else 1), dtype)


def small_integers(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return _drawn(lambda: rng.integers(-3, 4, shape), dtype)


def widened(array):
    return array.astype(c128 if array.dtype in COMPLEX_TYPES else f64)


def laid_out(array, letter):
    """The same values, row-major for N and column-major for T."""
    return array.copy() if letter == "N" else array.mT.copy().mT


def factors(m, n, k, dtype, layout="NN", batch=(), fill=normal):
    return laid_out(fill((*batch, m, k), dtype, 1), layout[0]), laid_out(fill((*batch, k, n), dtype, 2), layout[1])


def poisoned(shape, dtype):
    """NaN, or for integers the least of them."""
    return np.full(shape, np.iinfo(dtype).min if dtype in (i8, i32) else np.nan, dtype)


def is_poison(array):
    return array == np.iinfo(array.dtype).min if array.dtype in (i8, i32) else np.isnan(widened(array))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc, otypes=[f64])(-x.astype(f64) / math.sqrt(2)),
    "gelu_tanh": lambda x: x * np.exp(-np.logaddexp(0, -2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def assert_product(result, a, b, alpha=1, beta=1, c=0, bias=0, activation=None):
    """Against a wider type. Allows one rounding of the result, and a few of the sums for each root of K."""
    sums = f64 if any(x.dtype in (f64, c128) for x in (a, b)) else f32
    wide = np.longdouble if sums is f64 else f64
    a, b, c, bias, alpha, beta = (widened(np.asarray(x)) * wide(1) for x in (a, b, c, bias, alpha, beta))
    expected = ACTIVATIONS[activation](alpha * (a @ b) + beta * c + bias)
    scale = abs(alpha) * (abs(a) @ abs(b)) + abs(beta * c) + abs(bias) + (activation is not None)
    limits = ml_dtypes.finfo(result.dtype)
    allowed = (4 + math.sqrt(a.shape[-1])) * float(np.finfo(sums).eps) * scale
    allowed += float(limits.eps) / 2 * (abs(expected) + allowed) + float(limits.smallest_subnormal)
    assert result.shape == expected.shape
    error = abs(widened(result) - expected)
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[:1]}"


def plan_for(target, m, n, k, dtype, layout="NN", batch=(), *, bias=False, activation=None, out_dtype=None, **options):
    """A product on a target that need not be present, without its arrays."""
    dtype = as_dtype(dtype, "dtype")

    def view(rows, columns, letter):
        plain = View.contiguous(dtype, (*batch, rows, columns))
        return plain if letter == "N" else View(dtype, plain.shape, (*plain.strides[:-2], 1, rows))

    a, b, row = view(m, k, layout[0]), view(k, n, layout[1]), View.contiguous(dtype, (n,)) if bias else None
    request = Request(
        a, b, None, None, row, Number.ONE, None, out_dtype and as_dtype(out_dtype, "out", RESULT_TYPES), activation
    )
    return Plan(request.problem, Options(**options), assembling_target(target))


def weights_plan(target, scheme, m, dtype="bf16", **options):
    """Likewise, by a prepacked weight."""
    problem = Case(m, 1024, 1024, 1, dtype, "NT", op=scheme).problem(Device("cuda"))
    return Plan(problem, Options(**options), assembling_target(target))


def supported_or_skip(backend, name, a, b, **options):
    """For one of Hopper's instances."""
    listed = {each.name: each for each in backend.instances(a, b, all=True, **options)}
    if name not in listed:
        pytest.skip("this GPU is no Hopper")
    assert listed[name].supported, listed[name].reason


def launch(target, body, threads, groups=1, **arguments):
    """Run a kernel whose arguments are numbers, and pointers to contiguous NumPy arrays."""
    arrays = {name: each for name, each in arguments.items() if isinstance(each, np.ndarray)}
    addresses = {name: Address(name, 0, (0, array.nbytes)) for name, array in arrays.items()}
    kernel = KernelSpec(body, (), threads)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=folder):
        # The cache knows a kernel by its name, which closures share.
        launcher = running_target(target).launcher(Launch(kernel, groups, arguments | addresses), list(arrays))
    launcher(tuple(array.ctypes.data for array in arrays.values()), 0)


def run_python(script):
    """What a script prints in a process of its own."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=120)
    assert run.returncode == 0, run.stderr
    return run.stdout
