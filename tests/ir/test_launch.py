"""Arguments, caches, names, libraries, streams and graphs."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tilewright import ir
from tilewright.targets.nvidia.target import NvidiaTarget

from support import TORCH_GPU, c64, capturing, f16, f32, f64, normal, on, poisoned


def scaling(traces=None):
    @ir.kernel(threads=32)
    def scale(k, x: ir.In[ir.f32], out: "ir.Out", by: ir.f32 = 2):
        if traces is not None:
            traces.append(k)
        i = k.group * k.threads + k.thread
        out.checked[i] = (x.checked[i] * by).to(out.dtype)

    return scale


@on("cpu", "sim:sm_80", TORCH_GPU)
def test_new_sizes_and_numbers_trace_nothing_but_a_new_type_does(run):
    traces = []
    scale = scaling(traces)
    for length, by, dtype in [(40, 0.0, f32), (40, -0.0, f32), (7, np.float64(1e300), f32), (64, 3, f64)]:
        x, out = normal((length,), f32), poisoned(length, dtype)
        run(scale, x, out, by, groups=2)
        with np.errstate(over="ignore"):
            assert out.tobytes() == (x * f32(by)).astype(dtype).tobytes()
    assert len(traces) == 2


def test_arguments_may_be_named_or_left_to_their_defaults_and_no_groups_do_nothing():
    x, out, scale = normal((8,), f32), poisoned(8, f32), scaling()
    scale(x, out, groups=0)
    assert np.isnan(out).all()
    scale(out=out, x=x, groups=np.int64(1))
    assert np.array_equal(out, 2 * x)


@on("cpu", TORCH_GPU)
def test_the_disk_cache_knows_a_kernel_by_what_it_emits(run, monkeypatch):
    def filling(number):
        @ir.kernel(threads=1)
        def fill(k, out: ir.Out):
            out[0] = number

        return fill

    out = poisoned(1, f32)
    for number in (1, 2):
        run(filling(number), out)
        assert out[0] == number
    filling(3).compile(out, target="sm_80")
    monkeypatch.setattr(NvidiaTarget, "code", None)
    filling(3).compile(out, target="sm_80")


@on("cpu", "sim:sm_80", TORCH_GPU)
@pytest.mark.parametrize("name", ["größe", "shared_memory", '7 "a": {0} #%41 $0; \\ ret;'])
def test_names_stay_text(run, backend, name):
    def body(k, größe: ir.Out, workspace: ir.i32, groups: ir.i32):
        tile = k.shared(name, ir.i32, 1)
        tile[workspace] = groups
        größe[0] = tile[0]

    body.__name__ = name
    kernel, out = ir.kernel(threads=1)(body), np.zeros(1, np.int32)
    run(kernel, out, 0, 5)
    assert out[0] == 5
    if backend.name.startswith("sim"):
        assert re.search(r"\.entry tw_\w+\(", kernel.compile(out, 0, 5, target="sm_80").assembly(), re.ASCII)
        with pytest.raises(ir.SimulationError, match=f"^{re.escape(name)} on .* writes '{re.escape(name)}' at"):
            run(kernel, out, 1, 5)


X, OUT, SCALE = np.ones(8, f32), np.zeros(8, f32), scaling()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X,), {}, TypeError, "scale: missing a required argument: 'out'"),
        (([1.0], OUT), {}, TypeError, "x must be a NumPy, torch"),
        ((X.astype(f16), OUT), {}, TypeError, "x must be an array of f32, not of f16"),
        ((X, OUT.astype(c64)), {}, TypeError, "out holds complex64"),
        ((X, np.broadcast_to(OUT, 8)), {}, ValueError, "out is read-only"),
        ((X, as_strided(OUT, (8,), (0,))), {}, ValueError, "out has elements that may share memory"),
        ((X, OUT.astype(">f4")), {}, ValueError, "out is byte-swapped"),
        ((X, np.zeros(33, np.uint8)[1:].view(f32)), {}, ValueError, "its elements are not aligned"),
        ((X, np.ma.array(OUT)), {}, TypeError, "out is a masked array"),
        ((X, OUT.reshape(2, 4)), {}, TypeError, "takes an index for each axis"),
        ((X, OUT), {"shared_bytes": ""}, TypeError, "shared_bytes must be an int"),
        ((np.broadcast_to(f32(0), 1 << 31), OUT), {}, ValueError, "x has an axis of 2147483648 elements"),
        ((X, OUT, "2"), {}, TypeError, "by is an f32, so it must be a real number, not str"),
        ((X, OUT), {"groups": 1.0}, TypeError, "groups must be an int"),
        ((X, OUT), {"groups": -1}, ValueError, "groups must be from 0"),
        ((X, OUT), {"shared_bytes": 64}, ValueError, "scale has no use for shared_bytes"),
        ((X, OUT), {"stream": 0}, ValueError, "stream is for arrays on a GPU"),
        ((X, OUT), {"target": "cuda:0"}, ValueError, "but these are on cpu"),
        ((X, OUT), {"target": "sim:sm_1"}, ValueError, "unknown target"),
    ],
)
def test_a_bad_launch_is_refused_by_a_warm_kernel(arguments, options, error, message):
    SCALE(X, out := poisoned(8, f32), groups=1)
    assert (out == 2).all()
    with pytest.raises(error, match=message):
        SCALE(*arguments, **{"groups": 1, **options})
    assert not OUT.any()


def test_on_a_cpu_no_index_reaches_outside_an_array():
    @ir.kernel(threads=1)
    def stray(k, x: ir.InOut, at: ir.i64):
        x[at, 0] = 1
        x[0, at] = x.load((1, at), 4) + 1

    memory = np.zeros((3, 2, 8), f32)
    for at in (-(2**63), -(2**32), -4, 8, 2**31, 2**32, 2**62, 2**63 - 2):
        stray(memory[1], at, groups=1, target="cpu")
    assert not memory.any()


def test_an_integer_must_fit_and_a_dynamic_array_needs_a_size():
    @ir.kernel(threads=1)
    def staged(k, out: ir.Out, n: ir.u32):
        k.shared("tile", ir.f32, None)

    with pytest.raises(ValueError, match="n is an u32, which cannot hold -1"):
        staged(OUT, -1, groups=1)
    with pytest.raises(ValueError, match="pass shared_bytes="):
        staged(OUT, 1, groups=1)
    with pytest.raises(ValueError, match="1 to 1024 threads"):
        ir.kernel(threads=2048)


def test_torch_learns_of_a_write_and_libraries_do_not_mix():
    torch = pytest.importorskip("torch")
    x, out = torch.arange(8.0), torch.full((8,), torch.nan)
    scaling()(x, out, groups=1)
    assert torch.equal(out, 2 * x)
    assert (x._version, out._version) == (0, 1)
    with pytest.raises(TypeError, match="out is a NumPy array but x is a torch one"):
        scaling()(x, OUT, groups=1)
    with pytest.raises(TypeError, match="x is a sparse"):
        scaling()(x.to_sparse(), out, groups=1)
    SCALE(x, out, groups=1)
    out.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="out has no memory"):
        SCALE(x, out, groups=1)


def test_arrays_of_any_other_library_are_borrowed():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, out = normal((8,), f32), poisoned(8, f32)
    scaling()(Foreign(x), Foreign(out), groups=1)
    assert np.array_equal(out, 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("explicit", [False, True])
def test_launches_run_in_order_on_their_stream(library, explicit):
    torch, cupy, scale = pytest.importorskip("torch"), pytest.importorskip("cupy"), scaling()
    x, out, theirs = torch.zeros(32, device="cuda"), torch.zeros(32, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    stream = torch.cuda.ExternalStream(theirs.ptr)
    arrays = (x, out) if library == "torch" else (cupy.from_dlpack(x), cupy.from_dlpack(out))
    current = torch.cuda.stream(stream) if library == "torch" else theirs
    scale(*arrays, groups=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
    if explicit:
        scale(*arrays, groups=1, stream=stream)
    else:
        with current:
            scale(*arrays, groups=1)
    stream.synchronize()
    assert (out == 2).all()


@pytest.mark.gpu
def test_a_kernels_first_launch_may_be_captured():
    torch = pytest.importorskip("torch")

    @ir.kernel(threads=32)
    def count(k, total: ir.InOut, step: ir.f32):
        total[k.thread] += step

    total, graph = torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()
    with capturing(graph):
        count(total, 1.5, groups=1)
    graph.replay()
    graph.replay()
    assert (total == 3).all()
