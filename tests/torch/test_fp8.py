"""`accelerate(fp8=True)`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw

from twins import drawn

pytestmark = pytest.mark.usefixtures("small_tiles")


def in_fp8(x, tall):
    """Its values in f64, after rounding in blocks of so many rows by 128 columns."""
    result = x.detach().double().cpu()  # where torch divides exactly
    for strip in result.split(tall):
        for block in strip.split(128, 1):
            scale = block.abs().max().float() / 448
            block.copy_((block.float() * (1 / scale)).to(torch.float8_e4m3fn).double() * scale)
    return result.to(x.device)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_all_three_products_round_their_factors_to_fp8_and_nothing_else(device, way):
    layer = tw.torch.accelerate(nn.Linear(144, 160, device=device), fp8=True)
    x, grad = drawn((2, 70, 144), (140, 160), dtype=torch.float32, device=device)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True) if way == "compiled" else layer
    result, rows, weight = run(x), x.flatten(0, 1), in_fp8(layer.weight, 128)
    found = result, *torch.autograd.grad(result, (x, layer.weight, layer.bias), grad.view_as(result))
    products = in_fp8(rows, 1) @ weight.T + layer.bias, in_fp8(grad, 1) @ weight, in_fp8(grad.T, 1) @ in_fp8(rows, 128)
    for one, other in zip(found, (*products, grad.double().sum(0)), strict=True):
        slack = 2e-3 if device == "cuda" else 1e-5  # tensor cores drop bits of fp8's sums
        assert_close(one.view_as(other), other.float(), rtol=0, atol=slack * other.abs().max().item())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.router, self.head = (nn.Linear(144, 144) for _ in range(3))
        self.narrow = nn.Linear(144, 64)

    def get_output_embeddings(self):
        return self.head

    def forward(self, x):
        return sum(layer(x).sum() for layer in self.children())


def test_only_wide_inner_layers_take_it_and_only_in_training():
    def rounded():
        return [each.module for each in tw.torch.coverage(model, x).products if each.why == "fp8=True"]

    model, x = copy.deepcopy(tw.torch.accelerate(Model(), fp8=True)), torch.ones(40, 144)
    assert rounded() == ["wide"]
    model(x).backward()  # whose gradient is a broadcast one
    assert (model.wide.weight.grad == 40).all()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x), model.wide.weight, create_graph=True)
    with torch.no_grad():
        assert rounded() == ["wide"]  # as in a reentrant checkpoint
        model.eval()
        assert rounded() == []
    assert rounded() == ["wide"]
    tw.torch.accelerate(model)
    assert rounded() == []
    with pytest.warns(UserWarning, match="found no layer to train in fp8"):
        tw.torch.accelerate(model.narrow, fp8=True)
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        tw.torch.accelerate(model, fp8="e4m3")


def test_under_autocast_the_result_is_narrow_and_the_gradients_are_not(device):
    layer = tw.torch.accelerate(nn.Linear(144, 160, device=device), fp8=True)
    (x,) = drawn((140, 144), dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        result, empty = layer(x), layer(x[:0])
    assert_close(result, layer(x).bfloat16())
    (result.sum() + empty.sum()).backward()
    assert (layer.bias.grad == 140).all()
    assert_close(layer.weight.grad, in_fp8(x, 128).sum(0).float().expand(160, -1), rtol=0, atol=0.05)
