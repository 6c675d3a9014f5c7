"""Layers inside what wraps them or goes round them: adapters, offloading, and torch's fused encoder."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw

from twins import drawn

pytestmark = pytest.mark.usefixtures("small_tiles")


def our_products(model, *inputs, **options):
    """Their number and the result. A dispatch mode would itself turn torch's fused paths off."""
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = model(*inputs, **options)
    return sum(event.name == "tilewright::matmul" for event in profile.events()), result


def with_lora(activation, **targets):
    peft = pytest.importorskip("peft")
    model = nn.Sequential(tw.torch.Linear(5, 4, dtype=torch.float64, activation=activation))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def test_an_adapter_is_never_added_after_the_activation():
    with pytest.raises(TypeError, match=r"would be added after this tw\.torch\.Linear's relu"):
        with_lora("relu", target_modules=["0"])


@pytest.mark.parametrize(
    ("activation", "targets"),
    [(None, {"target_modules": ["0"]}), ("relu", {"target_modules": [], "target_parameters": ["0.weight"]})],
)
def test_an_adapter_gives_the_merged_layers_output(activation, targets):
    (x,), model = drawn((3, 5)), with_lora(activation, **targets)
    with model.disable_adapter():
        before = model(x)
    adapted = model(x)
    assert not torch.allclose(adapted, before)
    assert_close(adapted, model.merge_and_unload()(x))


@pytest.mark.parametrize("way", ["cpu_offload", "device_map", "removed"])
def test_accelerate_reaches_layers_under_offloading_hooks(way, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    (x,), model = drawn((3, 5)), nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 4)).double()
    expected = model(x)
    if way == "device_map":
        accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, main_device="cpu", offload_dir=tmp_path)
    else:
        accelerate.cpu_offload(model, torch.device("cpu"))
    if way == "removed":
        accelerate.hooks.remove_hook_from_submodules(model)
    with warnings.catch_warnings(action="error"):
        tw.torch.accelerate(model)
    assert_close(our_products(model, x), (2, expected))


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, dtype=torch.float64).eval()


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_accelerate_reaches_an_encoder_in_eval_mode_and_names_the_rest():
    (x,), model = drawn((2, 3, 8)), nn.TransformerEncoder(encoder_layer(), 2).eval()
    plain, padding = copy.deepcopy(model), torch.tensor([[False, False, True]] * 2)
    with pytest.warns(UserWarning, match=r"padded batches .*Attention \(layers.0.self_attn, layers.1.self_attn\)$"):
        tw.torch.accelerate(model)
    assert_close(our_products(model, x), (4, plain(x)))
    assert_close(*(our_products(each, x, src_key_padding_mask=padding) for each in (model, plain)))


def test_an_encoder_keeps_the_activation_of_a_layer_that_is_put_into_it():
    (x,), layer = drawn((2, 3, 8)), encoder_layer()
    layer.linear2 = tw.torch.Linear(8, 8, dtype=torch.float64, activation="relu")
    assert_close(our_products(layer, x), (1, layer(x)))


def test_accelerate_says_what_it_cannot_reach():
    model = nn.Sequential(*(nn.LazyLinear(2) for _ in range(5)), nn.Linear(2, 2), nn.Linear(2, 2))
    model[5].forward = lambda x, forward=model[5].forward: forward(x)
    with pytest.warns(UserWarning, match=r"LazyLinear \(0, 1, 2 and 2 more\); .* forward has been replaced \(5\)$"):
        tw.torch.accelerate(model)
    with pytest.warns(UserWarning, match="the whole model"):
        tw.torch.accelerate(nn.Conv1d(2, 2, 1))
