"""transformers' modules of experts run on our kernels, whatever their gate."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw

from twins import with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")

EXPERTS, HIDDEN, INNER, TOKENS = 3, 64, 32, 7


def module_of_experts(kind):
    """With transformers' own loop as its implementation, or its batched one for a kind that no model has."""
    transformers = pytest.importorskip("transformers", minversion="5")
    from transformers.integrations.moe import use_experts_implementation
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    @use_experts_implementation(has_gate=False, has_post_expert_norm=True, is_transposed=True)
    class Ungated(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_proj = nn.Parameter(torch.empty(EXPERTS, HIDDEN, INNER))
            self.down_proj = nn.Parameter(torch.empty(EXPERTS, INNER, HIDDEN))
            self.act_fn, self.num_experts = nn.Tanh(), EXPERTS

        def _apply_post_expert_norm(self, rows, ids):
            return rows.softmax(1) * (ids[:, None] + 1)

    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_local_experts": EXPERTS}
    sizes["experts_implementation"] = "eager"
    torch.manual_seed(0)
    if kind == "ungated":
        module = Ungated(SimpleNamespace(_experts_implementation="batched_mm"))
    elif kind.startswith("gpt_oss"):
        module = GptOssExperts(transformers.GptOssConfig(**sizes))
        module.limit, module.alpha = 1.0, 1.702 if kind == "gpt_oss" else 1.0
    else:
        module = MixtralExperts(transformers.MixtralConfig(**sizes, hidden_act=kind))
    for each in module.parameters():
        nn.init.normal_(each, std=0.2)
    return module


def routed(device):
    weights, ids = torch.randn(TOKENS, EXPERTS).softmax(1).topk(2)
    return torch.randn(TOKENS, HIDDEN).to(device).requires_grad_(), ids.to(device), weights.to(device)


KINDS = ["silu", "relu2", "gpt_oss", "gpt_oss with another slope", "ungated"]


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
