"""transformers' modules of experts run on our kernels, whatever their gate."""

import copy

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw

from tiny_models import KINDS, module_of_experts, routed
from twins import with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.mark.filterwarnings("ignore:tw.torch.accelerate")
@pytest.mark.parametrize("kind", KINDS)
def test_accelerate_reaches_experts_and_keeps_their_results_and_gradients(kind, device):
    module = module_of_experts(kind).to(device)
    plain, (x, ids, weights) = copy.deepcopy(module).double(), routed(device)
    tw.torch.accelerate(module)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = with_gradients(lambda x, *_: module(x, ids, weights), [x, *module.parameters()])
    assert any(event.name == "tilewright::grouped_matmul" for event in profile.events())
    wanted = with_gradients(lambda x, *_: plain(x, ids, weights.double()), [x.double(), *plain.parameters()])
    assert_close(got, wanted, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:tw.torch.accelerate")
def test_an_exported_module_keeps_our_operator():
    module, inputs = tw.torch.accelerate(module_of_experts("silu")), routed("cpu")
    program = torch.export.export(module, (*inputs,))
    assert any(str(node.target).startswith("tilewright.") for node in program.graph.nodes)
    assert_close(program.module()(*inputs), module(*inputs))
