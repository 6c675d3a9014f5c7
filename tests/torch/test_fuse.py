"""`tw.torch.fuse`, against the same function in plain torch, in f64."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

from twins import ACTIVATIONS, drawn, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")
TORCH_OPS = SimpleNamespace(**vars(torch) | {name: each for name, each in ACTIVATIONS.items() if name})


def assert_agree(function, shapes, device="cpu", wrap=lambda each: each):
    """`function` takes the namespace of its operations first."""
    tensors = drawn(*shapes, dtype=torch.float32, device=device)
    found = with_gradients(wrap(tw.torch.fuse(lambda *each: function(tw.ops, *each))), tensors)
    wide = [each.detach().double().requires_grad_() for each in tensors]
    for one, other in zip(found, with_gradients(lambda *each: function(TORCH_OPS, *each), wide), strict=True):
        assert_close(one, other.float(), rtol=0, atol=2e-5 * other.abs().max().item())


def smooth(ops, x, y):
    activations = ops.gelu(x) + ops.gelu_tanh(y) * ops.silu(x) - ops.sigmoid(y) + ops.tanh(x) * ops.erf(-y)
    return activations + ops.log(x**2 + 1) / ops.sqrt(ops.exp(y) + 1) + (abs(x) + 0.5) ** y * 0.01 + 2**x


def kinked(ops, x, y):
    x = x * 1
    x += ops.floor(y)
    chosen = (
        ops.where(x > y, ops.relu(x), 2 * y) + ops.minimum(x, y) * ops.maximum(x, x) + ops.clip(x, min=y, max=y + 1)
    )
    return chosen + ops.clip(y, max=0.3)


@pytest.mark.parametrize("function", [smooth, kinked])
def test_each_element_wise_operation(device, function):
    assert_agree(function, [(7, 9), (7, 9)], device)


def swiglu(ops, x, gate_up, bias, down):
    both = x @ gate_up.T + bias
    half = both.shape[-1] // 2
    return (ops.silu(both[..., :half]) * both[..., half:]) @ down.T


SWIGLU = [(2, 3, 5), (8, 5), (8,), (5, 4)]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (swiglu, SWIGLU),
        (lambda ops, a, b, v, scale: (a @ b).mT @ v * scale, [(2, 1, 3, 5), (2, 5, 4), (3,), (2, 1)]),
        (lambda ops, x: x[1:, None, 1:8:3].reshape(-1) * x[-1, 2] + x.T[2:8, 0], [(3, 9)]),
    ],
    ids=["SwiGLU", "batches, vectors and broadcasts", "views"],
)
@pytest.mark.sampled(2)
def test_products_broadcasts_and_views(device, function, shapes):
    assert_agree(function, shapes, device)


def test_training_keeps_the_products_that_it_reads_and_repeats_none():
    def flops(function, tensors):
        with FlopCounterMode(display=False) as counter:
            with_gradients(function, tensors)
        return counter.get_total_flops()

    def mlp(x, up, down):
        return functional.silu(x @ up.T) @ down.T

    tensors, saved = drawn((6, 5), (8, 5), (4, 8), dtype=torch.float32), []
    assert flops(tw.torch.fuse(mlp), tensors) == flops(mlp, tensors)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        tw.torch.fuse(mlp)(*tensors)
    assert saved == [(6, 5), (8, 5), (4, 8), (6, 8)]


def test_second_derivatives():
    fused = tw.torch.fuse(lambda x, w: (x @ w) ** 2)
    assert torch.autograd.gradgradcheck(fused, drawn((3, 5), (5, 4)), fast_mode=True)


Pair = namedtuple("Pair", "value is_large other")


@tw.torch.fuse
def scaled(x, unused, scale, *, negates=False):
    return Pair(-x * scale if negates else x * scale, x > 1, x + 1)


@pytest.mark.parametrize("compiles", [False, True])
def test_numbers_keywords_several_results_and_autocast(compiles):
    function = copy.deepcopy(scaled)
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function
    x, unused = drawn((7, 9), (7, 9), dtype=torch.float32)
    for scale in (2.0, 3.0):
        with torch.autocast("cpu"):
            result = function(x, unused, scale, negates=True)
        assert torch.equal(result.value, -x.bfloat16() * scale)
        assert torch.equal(result.is_large, x.bfloat16() > 1)
        assert_close(torch.autograd.grad(result.value.sum(), (x, unused)), (0 * x - scale, 0 * unused))


def test_one_compiled_graph_serves_any_size(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled(fused):
        if not graphs:
            compiled.function = torch.compile(fused, backend=backend, fullgraph=True, dynamic=True)
        return compiled.function

    for shapes in (SWIGLU, [(4, 7, 6), (10, 6), (10,), (6, 5)]):
        assert_agree(swiglu, shapes, device, compiled)
    assert ["tilewright.fused" in each.code for each in graphs] == [True]


def test_gradients_pass_through_a_frozen_quantised_weight(device):
    x, weight = drawn((3, 32), (8, 32), dtype=torch.float32, device=device)
    frozen = tw.quantize(weight.detach(), "int8", block=(1, -1))
    found = with_gradients(lambda x: tw.torch.fuse(lambda x, w: (x @ w.T) ** 2)(x, frozen), [x])
    expected = with_gradients(lambda x: ((x.double() @ frozen.dequantize().double().T) ** 2).float(), [x])
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: tw.torch.fuse(lambda x: x.sum())(x), AttributeError, r"test_fuse.py.*no operation 'sum'"),
        (lambda x: tw.torch.fuse(lambda x: 1.0)(x), TypeError, "not a float"),
        (lambda x: tw.torch.fuse(lambda x: x * 1j)(x), TypeError, "no gradients of complex values"),
        (lambda x: tw.torch.fuse(lambda x, y: x + y)(x, x.detach().numpy()), TypeError, "must be a torch tensor"),
        (lambda x: torch.func.jacfwd(tw.torch.fuse(abs))(x), TypeError, r"torch\.func cannot transform it"),
        (lambda x: tw.torch.fuse(math="rough"), ValueError, "rough"),
    ],
)
def test_a_bad_call_says_what_is_wrong(function, error, message):
    with pytest.raises(error, match=message):
        function(torch.ones(3, requires_grad=True))
