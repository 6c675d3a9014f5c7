"""On a GPU: autocast, CUDA graphs, Inductor, and torch's own setting for tf32. Few shapes, since each one compiles."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.torch import _choice

from support import capturing
from twins import drawn, plain_interaction, plain_product, with_gradients

pytestmark = pytest.mark.gpu
SHAPES = (64, 64), (64, 64), (64,), (64, 5, 64)


@pytest.fixture(autouse=True)
def as_if_tuned(monkeypatch):
    """So that our kernels are the ones under test on any GPU."""
    monkeypatch.setitem(_choice._standings, torch.device("cuda", torch.cuda.current_device()), _choice.TUNED)


def ours(x, weight, bias, sparse):
    with torch.autocast("cuda", torch.bfloat16):
        return tw.torch.dot_interaction(tw.torch.matmul(x, weight, bias=bias, activation="sigmoid"), sparse)


def inputs():
    return drawn(*SHAPES, dtype=torch.float32, device="cuda")


def test_autocast_gives_the_results_and_the_gradients_to_the_precision_of_bf16():
    def exact(*tensors):
        x, weight, bias, sparse = (each.bfloat16().double() for each in tensors)
        return plain_interaction(plain_product(x, weight, bias, "sigmoid"), sparse)

    found = with_gradients(ours, inputs())
    assert [each.dtype for each in found] == [torch.bfloat16, *4 * [torch.float32]]
    for result, expected in zip(found, with_gradients(exact, inputs()), strict=True):
        assert (result - expected).norm() < 0.03 * expected.norm()


def test_a_captured_step_replays_on_new_values():
    tensors, graph, stream = inputs(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with capturing(graph, stream=stream):
        captured = with_gradients(ours, tensors)
    tensors[0].detach().neg_()
    graph.replay()
    fresh = [each.detach().clone().requires_grad_() for each in tensors]
    assert_close(captured, with_gradients(ours, fresh), rtol=0, atol=0)


def test_inductor_with_its_own_cuda_graphs():
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for scale in (1, 2, 3, 4):  # it warms up, records, and then replays
            tensors = [scale * each for each in inputs()]
            assert torch.equal(compiled(*tensors), ours(*tensors))


def test_f32_is_cut_to_tf32_only_where_torch_may_do_so():
    layer, x = tw.torch.Linear(256, 256, bias=False, device="cuda"), torch.rand(256, 256, device="cuda")
    nn.init.eye_(layer.weight)
    with torch.no_grad():
        assert torch.equal(layer(x), x)
        torch.set_float32_matmul_precision("high")
        try:
            assert torch.equal(layer(x), tw.matmul(x, layer.weight.T, math="tf32"))
        finally:
            torch.set_float32_matmul_precision("highest")
