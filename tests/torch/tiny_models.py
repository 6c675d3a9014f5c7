"""Seeded models of transformers, and its modules of experts."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

TOKENS = torch.arange(16)[None]  # on which tools/checkpoints.py records logits
EXPERTS, HIDDEN, INNER, ROWS = 3, 64, 64, 16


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
    weights, ids = torch.randn(ROWS, EXPERTS).softmax(1).topk(2)
    return torch.randn(ROWS, HIDDEN).to(device).requires_grad_(), ids.to(device), weights.to(device)


KINDS = ["silu", "relu2", "gpt_oss", "gpt_oss with another slope", "ungated"]


def tiny_model(family, **options):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
    sizes |= {"initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if family != "GPT2":
        sizes |= {"intermediate_size": INNER, "num_key_value_heads": 1, "head_dim": 32, "num_experts_per_tok": 2}
    if family == "Qwen2Moe":
        sizes |= {"num_experts": EXPERTS, "moe_intermediate_size": INNER, "shared_expert_intermediate_size": INNER}
    elif family in ("Mixtral", "GptOss"):
        sizes["num_local_experts"] = EXPERTS
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
