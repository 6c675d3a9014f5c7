"""`coverage`."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tilewright as tw

pytestmark = pytest.mark.usefixtures("small_tiles")


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.add_module("[bold]odd", Doubling(8, 4))

    def forward(self, x, *, scale):
        x = self.layers[1](input=self.layers[0](x))
        heads = x[None, None]
        return (
            getattr(self, "[bold]odd")(x) * scale,
            x @ x.T,
            functional.scaled_dot_product_attention(heads, heads, heads),
        )


@pytest.mark.filterwarnings("ignore:.*the subclass Doubling")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_product_is_named_with_who_ran_it_and_why(mode, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    model = tw.torch.accelerate(Mixed())
    with mode():
        found = tw.torch.coverage(model, torch.ones(3, 8), scale=2)
    assert [(each.module, each.by, each.why, each.calls, each.flops) for each in found.products] == [
        ("layers.*", "tilewright", "few rows", 2, 2 * 2 * 3 * 8 * 8),
        ("Mixed", "torch", "we have no kernel for it", 1, 2 * 2 * 3 * 3 * 8),
        ("[bold]odd", "torch", "accelerate cannot reach the subclass Doubling", 1, 2 * 3 * 4 * 8),
        ("Mixed", "torch", "it is outside any linear layer", 1, 2 * 3 * 3 * 8),
    ]
    assert found.share == 768 / 1392
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["layers.*", "3x8x8", "f32", "2", "55.2%", "tilewright", "few", "rows"] in lines
    assert ["[bold]odd", "3x4x8", "f32"] in [line[:3] for line in lines]


def test_it_follows_the_rule_and_quantised_layers_and_leaves_no_hook():
    def whys(rows):
        return [(each.by, each.why) for each in tw.torch.coverage(model, torch.ones(rows, 32)).products]

    model = nn.Sequential(nn.Linear(32, 8))
    assert whys(2) == [("torch", "it has not been accelerated")]
    tw.torch.accelerate(model)
    assert whys(2) == [("torch", "it is small, and needs gradients")]
    model.requires_grad_(False)
    assert whys(40) == [("torch", "torch is as fast with many rows")]
    tw.torch.quantize(model, "int8")
    assert whys(2) == [("tilewright", "quantised weights")]
    with pytest.raises(ValueError, match="takes 32 features"):
        tw.torch.coverage(model, torch.ones(2, 3))
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert tw.torch.coverage(nn.ReLU(), torch.ones(2)).share == 0
