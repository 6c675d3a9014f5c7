"""`tw.torch.quantize`, and what torch, transformers and peft then do with the model."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

from tiny_models import KINDS, TOKENS, module_of_experts, routed, tiny_model
from twins import with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")

SCHEMES = {
    "int4": ("i4", (1, 128), "bf16"),
    "uint4": ("u4", (1, 128), "bf16"),
    "nf4": ("nf4", (1, 64), "f32"),
    "mxfp4": ("e2m1", (1, 32), "e8m0"),
    "nvfp4": ("e2m1", (1, 16), "e4m3"),
    "int8": ("i8", (1, -1), "f32"),
    "fp8": ("e4m3", (128, 128), "f32"),
}
CLOSE = {"check_dtype": False, "rtol": 1e-4, "atol": 1e-4}


def values(weight, scheme="int4"):
    """Of a weight [..., N, K], through `tw.quantize`, which has tests of its own."""
    dtype, block, scale_dtype = SCHEMES[scheme]
    return tw.quantize(weight.detach().contiguous(), dtype, block=block, scale_dtype=scale_dtype).dequantize().double()


def layer_and_twin(scheme="int4", device="cpu", seed=0):
    """Quantised, in f64 on the same values, and an input."""
    torch.manual_seed(seed)
    layer = nn.Linear(64, 64, device=device)
    twin = copy.deepcopy(layer).double()
    twin.weight.data = values(layer.weight, scheme)
    return tw.torch.quantize(layer, scheme), twin, torch.randn(1, 16, 64, device=device)


def quantized_names(model):
    return {key.removesuffix(".format").replace("quantized_", "") for key in model.state_dict() if "format" in key}


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_layer_multiplies_by_the_values_of_its_scheme(scheme, device):
    layer, twin, x = layer_and_twin(scheme, device)
    assert isinstance(layer, nn.Linear)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    assert_close(layer(x), twin(x.double()), **CLOSE)


def test_gradients_pass_through_to_the_input_and_the_bias(device):
    layer, twin, x = layer_and_twin(device=device)
    got = with_gradients(lambda x, _: layer(x), [x.requires_grad_(), layer.bias])
    assert_close(got, with_gradients(lambda x, _: twin(x), [x.double(), twin.bias]), **CLOSE)


def test_transforms_counters_and_autocast_see_the_layer():
    layer, twin, x = layer_and_twin()
    assert_close(torch.vmap(layer)(x), twin(x.double()), **CLOSE)
    assert_close(torch.func.jacrev(layer)(x[0, 0]), twin.weight, **CLOSE)
    assert_close(torch.fx.symbolic_trace(nn.Sequential(layer))(x), twin(x.double()), **CLOSE)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 16 * 64 * 64
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x), twin(x.double()).bfloat16(), rtol=0.02, atol=0.02)


def test_code_that_reads_the_weight_gets_its_values_and_cannot_write_them():
    layer, twin, x = layer_and_twin()
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == ((64, 64), x.dtype, x.device)
    assert_close(x @ layer.weight.T, x.double() @ twin.weight.T, **CLOSE)
    for write in (lambda w: w.data.add_(1), lambda w: setattr(w, "data", x[0]), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(TypeError, match="quantised weight cannot be written to"):
            write(layer.weight)


@torch.no_grad()
def test_a_state_dict_holds_the_portable_layout_and_loads_into_any_quantised_layer(device):
    torch.manual_seed(0)
    q = tw.quantize(nn.Linear(64, 64, device=device).weight, "i4", block=(1, 128), scale_dtype="bf16")
    (layer, _, x), file = layer_and_twin(device=device), io.BytesIO()
    torch.save(layer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(state["quantized_weight.data"], q.data)
    assert torch.equal(state["quantized_weight.scale"], q.scale)
    for scheme, assign in (("int4", False), ("nf4", False), ("int4", True)):
        other = layer_and_twin(scheme, device, seed=1)[0]
        assert not torch.equal(other(x), layer(x))
        other.load_state_dict(state, assign=assign)
        assert torch.equal(other(x), layer(x))


def test_a_state_dict_that_does_not_fit_is_refused():
    layer, twin, _ = layer_and_twin("uint4")
    for state, message in (
        (twin.state_dict(), r"Missing key.*quantized_weight"),
        (layer.state_dict(keep_vars=True), r"quantized_weight\.format is missing"),
        ({key: x for key, x in layer.state_dict().items() if "zero" not in key}, r"quantized_weight\.zero is missing"),
        (tw.torch.quantize(nn.Linear(128, 64), "uint4").state_dict(), r"has shape \(64, 128\) in the state dict"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)


@torch.no_grad()
def test_copies_casts_and_moves_keep_the_codes_and_scales(device):
    layer, twin, x = layer_and_twin("int8")
    layer(x)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert not {each.data_ptr() for each in other.buffers()} & {each.data_ptr() for each in layer.buffers()}
        assert torch.equal(other(x), layer(x))
    other.to(device, torch.bfloat16)
    assert other.weight.dtype is torch.bfloat16
    other.float().bias.copy_(layer.bias)
    assert_close(other(x.to(device)).cpu(), twin(x.double()), **CLOSE)
    assert other.to("meta")(x.to("meta")).shape == x.shape
    other.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


@torch.no_grad()
def test_a_layer_follows_buffers_that_are_replaced():
    (layer, _, x), other = layer_and_twin(), layer_and_twin(seed=1)[0]
    before = layer(x)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(keep_vars=True), x), other(x))
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_multiply_by_their_quantised_values(kind, device):
    module = module_of_experts(kind).to(device)
    twin, (x, ids, weights) = copy.deepcopy(module).double(), routed(device)
    for name, each in module.named_parameters():
        if each.ndim == 3:
            getattr(twin, name).data = values(each.mT).mT if module.is_transposed else values(each)
    module = copy.deepcopy(tw.torch.quantize(module))
    assert len(quantized_names(module)) == 2
    got = with_gradients(lambda x: module(x, ids, weights), [x])
    assert_close(got, with_gradients(lambda x: twin(x, ids, weights.double()), [x.double()]), **CLOSE)


def test_tied_weights_routers_and_skipped_layers_stay():
    model = tw.torch.quantize(tiny_model("Qwen2Moe", tie_word_embeddings=True), skip=["self_attn.[qk]_proj", "o_proj"])
    shared = {f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")}
    wanted = {"self_attn.v_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj", *shared}
    assert quantized_names(model) == {f"model.layers.0.{name}" for name in wanted}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    gated = nn.ModuleDict({"gate": nn.Linear(64, 64), "router": nn.Linear(64, 4)})
    assert quantized_names(tw.torch.quantize(gated)) == {"gate.weight"}
    with warnings.catch_warnings(action="error"):
        tw.torch.accelerate(model)


def test_a_warning_names_the_layers_that_cannot_be_quantised():
    model = nn.Sequential(
        nn.Linear(63, 64), nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), nn.Linear(64, 64)
    )
    with pytest.warns(UserWarning, match=r"odd number of inputs.*\(0\); .*ParametrizedLinear \(1\)"):
        tw.torch.quantize(model)
    assert quantized_names(model) == {"2.weight"}


def test_bad_arguments_are_refused_before_any_layer_changes():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data[3, 4] = torch.nan
    for options, message in (
        ({"weights": "int3"}, "unknown scheme 'int3'"),
        ({"skip": "lm_head"}, "skip names 'lm_head', which matches none"),
        ({"weights": "int8"}, r"1\.weight holds NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            tw.torch.quantize(model, **options)
    assert not quantized_names(model)
    with pytest.raises(ValueError, match="is on meta"):
        tw.torch.quantize(model.to("meta"))
    with pytest.raises(ValueError, match=r"has shape \(2, 63\), but this layer takes 64"), torch.no_grad():
        layer_and_twin()[0](torch.ones(2, 63))


@pytest.mark.parametrize("family", ["GPT2", "Mixtral"])
def test_a_model_generates_with_a_static_cache_as_it_does_on_its_values(family, device):
    model, prompt = tw.torch.quantize(tiny_model(family).to(device)), TOKENS[:, :3].to(device)
    twin = copy.deepcopy(model).dequantize()
    assert not quantized_names(twin)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got = model.generate(prompt, cache_implementation="static", **options)
    assert_close(got.logits, twin.generate(prompt, **options).logits, **CLOSE)


def test_layers_and_experts_compile_without_a_break(device):
    layer, experts = layer_and_twin(device=device)[0], tw.torch.quantize(module_of_experts("silu").to(device))
    x, ids, weights = routed(device)

    def both(x):
        return experts(layer(x.to(layer.weight.dtype)), ids, weights)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, [x]), with_gradients(both, [x]))


def test_lora_trains_as_it_does_on_the_values_and_is_not_merged_into_codes(device):
    peft = pytest.importorskip("peft")
    model, tokens, losses = tw.torch.quantize(tiny_model("Llama").to(device)), TOKENS.to(device), []
    for each in (copy.deepcopy(model).dequantize(), model):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(each, peft.LoraConfig(r=4, target_modules="all-linear"))
        optimizer = torch.optim.SGD([p for p in tuned.parameters() if p.requires_grad], 0.05)
        for _ in range(4):
            optimizer.zero_grad()
            (loss := tuned(tokens, labels=tokens).loss).backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[4:] == pytest.approx(losses[:4], 1e-4)
    assert losses[-1] < 0.9 * losses[4]
    with pytest.raises(TypeError, match="To merge an adapter"):
        tuned.merge_and_unload()
    with torch.no_grad():
        before = tuned(tokens).logits
        tuned.dequantize()
        assert_close(tuned.merge_and_unload()(tokens).logits, before, **CLOSE)
