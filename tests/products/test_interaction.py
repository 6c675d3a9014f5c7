"""The dot interaction and its gradient, against their definition in a wider type."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.view import View
from tilewright.products.interaction import InteractionOp
from tilewright.targets import assembling_target, running_target

from ptxas import assembled
from support import CUPY_GPU, TORCH_GPU, _root, bf16, capturing, f16, f32, f64, is_poison, normal, on, poisoned

TILES = ["tile_16", "tile_32"]


def call(backend, function, *arrays, out, **options):
    """All the memory around each of `out` comes back from a GPU."""
    blocks = {}
    there = [backend._put(x, blocks) if backend.is_gpu and x is not None else x for x in (*arrays, *out)]
    given = there[len(arrays) :]
    returned = function(
        *there[: len(arrays)], out=given if len(out) > 1 else given[0], target=backend.target, **options
    )
    assert all(a is b for a, b in zip(returned if len(out) > 1 else [returned], given, strict=True))
    for root in map(_root, out) if backend.is_gpu else ():
        root.reshape(-1).view(np.uint8)[:] = backend._get(blocks[id(root)])
    return out


def pairs_of(features, order="lower", diagonal=False):
    kept = [
        (i, j)
        for i in range(features)
        for j in range(features)
        if (diagonal if i == j else (i > j) == (order == "lower"))
    ]
    return tuple(np.array(kept, int).reshape(-1, 2).T)


def wide(array):
    return array.astype(f64) * (np.longdouble(1) if array.dtype == f64 else 1)


def assert_sums(result, expected, scale, terms):
    """Allows one rounding of the result, and a few of the sums for each root of their length."""
    limits = ml_dtypes.finfo(result.dtype)
    allowed = (4 + math.sqrt(terms)) * float(np.finfo(f64 if result.dtype == f64 else f32).eps) * scale
    allowed += float(limits.eps) / 2 * (abs(expected) + allowed) + float(limits.smallest_subnormal)
    wrong = ~(abs(wide(result) - expected) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[:1]}"


def assert_forward(y, x, **options):
    (i, j), dim, exact = pairs_of(x.shape[1], **options), x.shape[2], wide(x)
    np.testing.assert_array_equal(wide(y[:, :dim]), exact[:, 0])
    assert_sums(y[:, dim : dim + len(i)], *((each @ each.mT)[:, i, j] for each in (exact, abs(exact))), dim)
    assert (wide(y[:, dim + len(i) :]) == 0).all()


def assert_backward(grad_x, grad_dense, x, grad, **options):
    (batch, features, dim), (i, j) = x.shape, pairs_of(x.shape[1], **options)
    triangle = wide(np.zeros((batch, features, features), x.dtype))
    triangle[:, i, j] = wide(grad[:, dim : dim + len(i)])
    s = triangle + triangle.mT
    np.testing.assert_array_equal(wide(grad_dense), wide(grad[:, :dim]))
    assert_sums(grad_x, s @ wide(x), abs(s) @ abs(wide(x)), features)


def in_layout(array, layout):
    """The same values, with poison in any gaps."""
    shape = array.shape
    if layout == "plain":
        return array.copy()
    if layout == "transposed":
        return array.T.copy().T if array.size else array
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    margin, step = {"inset": (8, 1), "odd": (1, 1), "spaced": (1, 2)}[layout]
    block = poisoned((shape[0], *(size * step + 2 * margin for size in shape[1:])), array.dtype)
    view = block[(slice(None), *(slice(margin, margin + size * step, step) for size in shape[1:]))]
    view[...] = array
    return view


def check_both_ways(backend, shape, dtype, layout="plain", *, apart=False, pad_to=1, instance=None, **options):
    batch, features, dim = shape
    x, used = normal(shape, dtype), dim + len(pairs_of(features, **options)[0])
    grad = normal((batch, -(-used // pad_to) * pad_to), dtype, 1)
    grad[:, used:] = np.nan  # the padding's gradient is never used
    first, sparse = (in_layout(x[:, 0], layout), in_layout(x[:, 1:], layout)) if apart else (in_layout(x, layout), None)
    y, *gradients = results = [in_layout(poisoned(each, dtype), layout) for each in (grad.shape, shape, (batch, dim))]
    given = {**options, "pad_to": pad_to, "instance": instance}
    call(backend, tw.dot_interaction, first, sparse, out=[y], **given)
    call(backend, tw.dot_interaction_backward, first, in_layout(grad, layout), sparse, out=gradients, **given)
    assert_forward(y, x, **options)
    assert_backward(*gradients, x, grad, **options)
    assert all((~is_poison(_root(each))).sum() == each.size for each in results), "a gap was written"


UPPER, DIAGONAL = {"order": "upper"}, {"diagonal": True}
PROBLEMS = {  # each with the simulator that it runs in
    "padded": ("sm_80", (9, 27, 16), f32, "inset", {"apart": True, "pad_to": 8, **UPPER}),
    "unaligned": ("sm_80", (3, 40, 33), bf16, "odd", DIAGONAL),
    "strided": ("gfx1100", (5, 6, 7), f64, "spaced", {"apart": True, "pad_to": 50, **UPPER, **DIAGONAL}),
    "panels": ("gfx942", (1, 70, 264), f16, "plain", {"instance": "tile_16", "pad_to": 8, **UPPER}),
    "long": ("sm_80", (1, 131, 72), f16, "plain", {"apart": True, "instance": "tile_32", **DIAGONAL}),
    "transposed": ("gfx942", (4, 18, 5), f32, "transposed", {"instance": "tile_16"}),
    "reversed": ("gfx1100", (3, 2, 1), f16, "reversed", {}),
    "alone": ("sm_80", (2, 1, 3), f64, "plain", {"apart": True}),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for name, (chip, *_) in PROBLEMS.items() for backend in ("cpu", f"sim:{chip}")]
    + [pytest.param("cupy" if name == "reversed" else "torch", name, marks=pytest.mark.gpu) for name in PROBLEMS],
    indirect=["backend"],
)
def test_sizes_layouts_and_options(backend, name):
    _, shape, dtype, layout, options = PROBLEMS[name]
    check_both_ways(backend, shape, dtype, layout, **options)


@on("cpu:avx2", "cpu:sse2")
def test_narrower_vectors(backend):
    try:
        running_target(backend.target)
    except ValueError as lack:
        pytest.skip(str(lack))
    check_both_ways(backend, (3, 11, 13), f32 if "avx2" in backend.name else f64, **UPPER)


def rocwmma_error(a, b):
    return (abs(a - b) / (abs(a) + abs(b) + 1)).max()


@pytest.mark.parametrize(("dtype", "limit"), [(f16, 2e-3), (f32, 4e-6)])
@pytest.mark.every_simulator
def test_rocwmmas_golden_data(backend, test_data, dtype, limit):
    """That data is itself up to 1.4e-3, and 1.6e-6, from the f64 result. The simulator is slow, and takes a part."""
    folder, step = test_data / "dlrm_golden", 16 if backend.name.startswith("sim") else 1
    x, y, grad, grad_x, grad_dense = (
        np.fromfile(folder / f"{name}.{as_dtype(dtype, name)}", dtype).reshape(64, *shape)[::step]
        for name, shape in {"x": (27, 128), "y": [-1], "grad_y": [-1], "grad_x": (27, 128), "grad_dense": [-1]}.items()
    )
    out = [poisoned(each.shape, dtype) for each in (y, grad_x, grad_dense)]
    call(backend, tw.dot_interaction, x, out=out[:1])
    call(backend, tw.dot_interaction_backward, x, grad, out=out[1:])
    assert rocwmma_error(wide(out[0]), wide(y)) < limit
    assert rocwmma_error(wide(out[1]), wide(grad_x)) < limit
    np.testing.assert_array_equal(out[2], grad_dense)


@pytest.mark.gpu
@pytest.mark.parametrize("instance", TILES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("features", "dim"), [(32, 32), (32, 128), (128, 128), (1024, 1024)])
def test_rocwmmas_sizes(features, dim, dtype, instance):
    """On whole numbers, as there, but different ones for each sample. Their sums are exact."""
    torch = pytest.importorskip("torch")
    i, j = torch.tril_indices(features, features, -1, device="cuda")
    x, grad = (
        torch.randint(-4, 4, (64, *shape), device="cuda").to(getattr(torch, dtype))
        for shape in ((features, dim), (dim + len(i),))
    )
    y = tw.dot_interaction(x, out=torch.full_like(grad, math.nan), instance=instance)
    assert torch.equal(y, torch.cat([x[:, 0], (x.double() @ x.double().mT)[:, i, j].to(x.dtype)], 1))
    out = torch.full_like(x, math.nan), torch.full_like(x[:, 0], math.nan)
    grad_x, grad_dense = tw.dot_interaction_backward(x, grad, out=out, instance=instance)
    s = x.new_zeros(64, features, features)
    s[:, i, j] = s[:, j, i] = grad[:, dim:]
    assert torch.equal(grad_x, (s.double() @ x.double()).to(x.dtype))
    assert torch.equal(grad_dense, grad[:, :dim])


@on("cpu", TORCH_GPU)
def test_the_two_orders_and_the_gradient_of_a_sum(backend):
    x = np.array([[[2], [3], [5], [7]]], f32)
    for order, expected in {"lower": [2, 6, 10, 15, 14, 21, 35], "upper": [2, 6, 10, 14, 15, 21, 35]}.items():
        assert call(backend, tw.dot_interaction, x, out=[poisoned((1, 7), f32)], order=order)[0].tolist() == [expected]
    out, ones = [poisoned(x.shape, f32), poisoned((1, 1), f32)], np.broadcast_to(np.ones(1, f32), (1, 7))
    grad_x, grad_dense = call(backend, tw.dot_interaction_backward, x, ones, out=out)
    assert (grad_x.ravel().tolist(), grad_dense.tolist()) == ([15, 14, 12, 10], [[1]])


@on("cpu", TORCH_GPU, CUPY_GPU)
def test_a_batch_past_the_grid_limit(backend):
    (y,) = call(backend, tw.dot_interaction, np.ones((65536, 3, 64), f16), out=[poisoned((65536, 67), f16)])
    assert (y[:, :64] == 1).all()
    assert (y[:, 64:] == 64).all()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    torch = pytest.importorskip("torch")
    x = torch.empty(5 << 29, dtype=torch.float16, device="cuda").as_strided((3, 3, 16), (1 << 30, 1 << 27, 1))
    x[...] = torch.arange(1, 4, device="cuda")[:, None, None]
    assert tw.dot_interaction(x)[:, 16:].tolist() == [[16] * 3, [64] * 3, [144] * 3]


@on("cpu", "sim:sm_80", TORCH_GPU)
def test_f32_is_as_accurate_as_sgemm_on_positive_data(backend):
    x, (i, j) = abs(normal((4, 27, 128), f32)), pairs_of(27)
    (y,) = call(backend, tw.dot_interaction, x, out=[poisoned((4, 479), f32)])
    exact = (wide(x) @ wide(x).mT)[:, i, j]
    assert np.linalg.norm(y[:, 128:] - exact) <= 2 * np.linalg.norm((x @ x.mT.copy())[:, i, j] - exact)


@on("cpu", "sim:sm_80", TORCH_GPU)
def test_values_that_do_not_split_come_out_as_in_ieee_arithmetic(backend):
    """Feature 1 picks each other feature's last element, and a gradient of one picks a whole feature."""
    x, grad = np.zeros((5, 27, 128), f32), np.zeros((5, 479), f32)
    x[:, 1, -1], x[:, 20, -1] = 1, [np.finfo(f32).max, 1.2345678e-34, np.inf, np.nan, 1.2345678]
    place = 128 + 20 * 19 // 2 + 1
    grad[:, place] = 1
    (y,) = call(backend, tw.dot_interaction, x, out=[poisoned(grad.shape, f32)])
    grad_x, _ = call(backend, tw.dot_interaction_backward, x, grad, out=[poisoned(x.shape, f32), x[:, 0].copy()])
    np.testing.assert_array_equal(y[:, place], x[:, 20, -1])
    np.testing.assert_array_equal(grad_x[:, 1], x[:, 20])
    assert not y[:, : 128 + 20 * 19 // 2].any()


@on("cpu", TORCH_GPU)
def test_results_may_lie_over_what_is_read(backend):
    x, grad = normal((9, 27, 128), f32), normal((9, 479), f32, 1)
    both = x.copy()
    (y,) = call(backend, tw.dot_interaction, both, out=[both.reshape(-1)[3456 : 3456 + 9 * 479].reshape(9, 479)])
    assert_forward(y, x)
    both = x.copy()
    assert_backward(*call(backend, tw.dot_interaction_backward, both, grad, out=[both, x[:, 0].copy()]), x, grad)


@on("cpu", "sim:sm_80")
def test_empty_sizes(backend):
    assert tw.dot_interaction(np.ones((0, 4, 8), f32), target=backend.target).shape == (0, 14)
    y = tw.dot_interaction(np.ones((2, 3, 0), f32), out=poisoned((2, 3), f32), target=backend.target)
    assert (y == 0).all()
    gradients = tw.dot_interaction_backward(np.ones((2, 3, 0), f32), y, target=backend.target)
    assert [each.shape for each in gradients] == [(2, 3, 0), (2, 0)]


def test_the_bits_do_not_depend_on_the_threads_or_the_batch():
    x = normal((700, 27, 128), f32)
    try:
        tw.set_num_threads(1)
        alone = tw.dot_interaction(x)
        tw.set_num_threads(3)
        np.testing.assert_array_equal(tw.dot_interaction(x), alone)
    finally:
        tw.set_num_threads(None)
    np.testing.assert_array_equal(tw.dot_interaction(x[-1:]), alone[-1:])


def test_each_library_gets_its_own_kind_back():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    x = normal((2, 27, 128), f32)
    y, swapped = tw.dot_interaction(x), poisoned((2, 479), ">f4")
    assert tw.dot_interaction(x.astype(">f4"), out=swapped) is swapped
    np.testing.assert_array_equal(swapped, y)
    for convert in (torch.from_numpy, lambda array: jax.device_put(array, jax.devices("cpu")[0])):
        results = tw.dot_interaction(convert(x)), *tw.dot_interaction_backward(convert(x), convert(y))
        for result, expected in zip(results, (y, *tw.dot_interaction_backward(x, y)), strict=True):
            assert type(result) is type(convert(x))
            np.testing.assert_array_equal(result, expected)
    with pytest.raises(TypeError, match="x requires grad"):
        tw.dot_interaction(torch.from_numpy(x).requires_grad_())
    with pytest.raises(TypeError, match="grad is a torch array but x is a NumPy one"):
        tw.dot_interaction_backward(x, torch.from_numpy(y))


@pytest.mark.gpu
def test_a_first_call_can_be_captured_and_a_chain_is_ordered():
    torch = pytest.importorskip("torch")
    x, graph = torch.zeros(4099, 13, 24, device="cuda"), torch.cuda.CUDAGraph()
    with capturing(graph):
        y = tw.dot_interaction(x)
        gradients = tw.dot_interaction_backward(x, y)
        again = tw.dot_interaction(gradients[0])
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_forward(y.cpu().numpy(), x.cpu().numpy())
        assert_backward(*(each.cpu().numpy() for each in (*gradients, x, y)))
        assert_forward(again.cpu().numpy(), gradients[0].cpu().numpy())


def test_instances_are_listed_best_first():
    x = np.ones((4096, 27, 128), f16)
    assert [each.name for each in tw.interaction_instances(x, target="sim:sm_90")] == TILES[::-1]
    listed = tw.interaction_instances(x[:2], grad=np.ones((2, 479), f16), all=True)
    assert sorted(each.name for each in listed) == TILES
    np.testing.assert_array_equal(tw.dot_interaction(x[:1], instance=listed[0], target="sim:gfx942")[0, 128:], 128)


X, Y = np.ones((2, 3, 4), f32), np.ones((2, 7), f32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"pass \[batch, features, dim\]"),
        ({"x": X[:, :0]}, ValueError, "without features"),
        ({"x": X.tolist()}, TypeError, "x must be a NumPy"),
        ({"x": X.astype(np.int8)}, TypeError, "x has the unsupported type int8"),
        ({"x": np.broadcast_to(f32(1), (1, 5000, 1))}, ValueError, "at most 4096"),
        ({"sparse": X}, ValueError, "beside sparse"),
        ({"x": X[:, 0], "sparse": X[:1]}, ValueError, r"x calls for \(2, features, 4\)"),
        ({"x": X[:, 0], "sparse": X.astype(f16)}, TypeError, "sparse is f16 but x is f32"),
        ({"x": X[:, 0], "sparse": [X[:, 0]]}, TypeError, "sparse must be a NumPy"),
        ({"order": "rows"}, ValueError, "unknown order"),
        ({"diagonal": "no"}, TypeError, "diagonal must be"),
        ({"pad_to": 0}, ValueError, "pad_to must be from 1"),
        ({"pad_to": 2.5}, TypeError, "pad_to must be a whole number"),
        ({"pad_to": 8}, ValueError, r"out has the shape \(2, 7\).* \(2, 8\)"),
        ({"out": np.broadcast_to(f32(1), (2, 7))}, ValueError, "out is read-only"),
        ({"out": np.lib.stride_tricks.as_strided(Y.copy(), strides=(0, 4))}, ValueError, "may share memory"),
        ({"instance": "tile_8"}, ValueError, "use tile_16 or tile_32"),
        ({"instance": 16}, TypeError, "instance must be"),
        ({"stream": 0}, ValueError, "stream is for arrays on a GPU"),
        ({"grad": Y[:, 1:], "out": None}, ValueError, r"grad has the shape \(2, 6\)"),
        ({"grad": None, "out": None}, TypeError, "grad must be a NumPy"),
        ({"grad": Y}, TypeError, "out must be a pair"),
        ({"grad": Y, "out": (X.copy(), Y.copy())}, ValueError, "grad_dense has the shape"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(arguments, error, message):
    out, function = poisoned((2, 7), f32), tw.dot_interaction_backward if "grad" in arguments else tw.dot_interaction
    with pytest.raises(error, match=message):
        function(**{"x": X, "out": out, **arguments})
    assert is_poison(out).all()


def kernels_for(target, dtype, features, dim, instance=None):
    x, grad = (
        View.contiguous(as_dtype(dtype, "x"), (4096, *shape))
        for shape in ((features, dim), (dim + features * (features - 1) // 2,))
    )
    ops = (InteractionOp(views, {}, target, instance=instance) for views in ({"x": x}, {"x": x, "grad": grad}))
    return [op.schedule.launches[0].kernel for op in ops]


@pytest.mark.parametrize(("dtype", "features"), [("f16", 27), ("f32", 27), ("bf16", 128)])
def test_hoppers_kernels_use_the_tensor_cores_and_do_not_spill(tmp_path, dtype, features):
    target = assembling_target("sm_90")
    text = assembled(target, kernels_for(target, dtype, features, 128), tmp_path)
    assert all(word in text for word in ("mma.sync", "cp.async.cg"))


@pytest.mark.parametrize(
    ("chip", "dtype", "instance"),
    [("avx2", "f32", "tile_32"), ("avx2", "f64", "tile_16"), ("avx512", "f32", "tile_32")],
)
def test_a_cpus_innermost_loops_keep_their_sums_in_registers(chip, dtype, instance):
    target = assembling_target(chip)
    for kernel in kernels_for(target, dtype, 40, 128, instance):
        runs = re.split(r"^\.LBB.*$|^\tj.*$", target.assembly(kernel), flags=re.MULTILINE)
        loops = [run for run in runs if "vfmadd" in run]
        assert loops
        assert not any(re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm", loop) for loop in loops)


def test_arms_kernels_assemble():
    target = assembling_target("neon")
    assert all("fmla" in target.assembly(kernel) for kernel in kernels_for(target, "f32", 8, 16))
