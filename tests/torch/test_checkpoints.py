"""`tw.torch.from_pretrained` and `save_pretrained`. tools/checkpoints.py had the formats' makers write the fixtures."""

import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tilewright as tw

from tiny_models import TOKENS, tiny_model

transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.usefixtures("small_tiles")

FIXTURES = Path(__file__).with_name("checkpoints")
NAMES = sorted(each.name for each in FIXTURES.iterdir())
# By the type that the makers computed in. One k that is dropped from one layer is an error of 8e-2 or more.
TOLERANCES = {"ct_fp4": 2e-2, "awq": 3e-3, "gptq_v1": 3e-3, "gptq_v2": 3e-3, "gptq_experts": 3e-3}
FIRST = "model.layers.0.self_attn.q_proj"


def load(folder, **options):
    return tw.torch.from_pretrained(folder, dtype=torch.float32, **options)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits[0].float().cpu()


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def assert_makers_logits(model, name):
    assert error(logits(model), torch.from_numpy(np.load(FIXTURES / name / "logits.npy"))) < TOLERANCES.get(name, 1e-5)


def assert_same_bits(model, other):
    state, others = model.state_dict(), other.state_dict()
    assert state.keys() == others.keys()
    assert [key for key in state if state[key].dtype != others[key].dtype or not state[key].equal(others[key])] == []


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def altered(name, tmp_path, tensors=None, **settings):
    """A copy of a fixture. A setting or a tensor of None is left out."""
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / name))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {k: x for k, x in (settings_in(folder) | settings).items() if x is not None}
    (folder / "config.json").write_text(json.dumps(config))
    changed = load_file(FIXTURES / name / "model.safetensors") | (tensors or {})
    save_file({key: each for key, each in changed.items() if each is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.filterwarnings("error:Tilewright")
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_its_makers_logits_and_is_saved_to_the_same_bits(name, device, tmp_path):
    model = load(FIXTURES / name, device_map=device)
    assert_makers_logits(model, name)
    wide = [key for key, each in model.named_parameters() if each.numel() >= 32 * 64]
    assert wide == [] or name in ("gpt_oss", "nf4_conv1d")  # which leave attention, or positions, as they are
    model.save_pretrained(tmp_path)
    assert_same_bits(model, load(tmp_path, device_map=device))


@pytest.mark.parametrize("name", ["awq", "block_fp8", "ct_actorder", "gpt_oss", "gptq_experts", "modelopt"])
def test_a_checkpoint_is_saved_as_the_tensors_that_its_makers_wrote(name, tmp_path):
    tw.torch.from_pretrained(FIXTURES / name).save_pretrained(tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, FIXTURES / name))
    assert settings_in(tmp_path)["quant_method"] == settings_in(FIXTURES / name)["quant_method"]
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if ours[key].dtype != theirs[key].dtype or not ours[key].equal(theirs[key])] == []


SAVED = [
    ("Llama", "int4", None, "compressed-tensors"),
    ("Llama", "uint4", "k_proj", "compressed-tensors"),
    ("Llama", "int8", None, "compressed-tensors"),
    ("Llama", "mxfp4", None, "compressed-tensors"),
    ("Llama", "nvfp4", None, "compressed-tensors"),
    ("Llama", "fp8", None, "compressed-tensors"),
    ("Llama", "nf4", "k_proj", "bitsandbytes"),
    ("Mixtral", "int4", None, "compressed-tensors"),
    ("Mixtral", "nvfp4", None, "modelopt"),
    ("Mixtral", "fp8", ["self_attn", "lm_head"], "fp8"),
    ("GptOss", "mxfp4", ["self_attn", "lm_head"], "mxfp4"),
    ("GptOss", "int4", None, "tilewright"),
    ("GPT2", "nf4", None, "bitsandbytes"),
    ("GPT2", "int4", None, "tilewright"),
]


def quantized(family, scheme, skip):
    side = 128 if family == "Mixtral" else 192  # whole blocks of fp8, or short ones after those
    sizes = {"hidden_size": side, "intermediate_size": side} if scheme == "fp8" else {}
    return tw.torch.quantize(tiny_model(family, **sizes), scheme, skip=skip)


@pytest.mark.parametrize(("family", "scheme", "skip", "method"), SAVED)
def test_a_quantised_model_is_saved_in_a_format_that_fits_and_loads_to_the_same_bits(
    family, scheme, skip, method, tmp_path
):
    model = quantized(family, scheme, skip)
    model.save_pretrained(tmp_path / "first")
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert settings_in(tmp_path)["quant_method"] == method
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == load_file(tmp_path / "first/model.safetensors").keys()
    assert_same_bits(model, load(tmp_path))


@pytest.mark.parametrize(
    ("family", "scheme", "skip", "method"), [x for x in SAVED if x[3] not in ("tilewright", "modelopt")]
)
def test_transformers_reads_what_is_saved(family, scheme, skip, method, tmp_path):
    """Two formats need no further package."""
    if method in ("compressed-tensors", "bitsandbytes"):
        pytest.importorskip(method.replace("-", "_"))
    model = quantized(family, scheme, skip)
    model.save_pretrained(tmp_path)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}
    dtype = torch.bfloat16 if "fp4" in scheme else torch.float32  # as it decodes them
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, device_map="cpu", **options)
    is_narrow = "fp4" in scheme or (family, scheme) == ("Mixtral", "int4")  # experts take their scales' type
    assert error(logits(theirs), logits(model.dequantize())) < (3e-2 if is_narrow else 1e-5)


@pytest.mark.parametrize("family", ["Mixtral", "GPT2"])
def test_quantising_while_loading_gives_the_same_model_and_holds_one_wide_weight_at_a_time(
    family, device, tmp_path, monkeypatch
):
    from tilewright.torch._checkpoints import quantizer

    plain = tiny_model(family)
    plain.generation_config.max_new_tokens = 7
    plain.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_same_bits(plain.to(device), load(tmp_path, device_map=device))
    rounded, seen = quantizer.rounded, []

    def watched(weight, *rest):
        assert not any(each() is not None for each in seen)
        seen.append(weakref.ref(weight))
        return rounded(weight, *rest)

    monkeypatch.setattr(quantizer, "rounded", watched)
    model = load(tmp_path, weights="int4", skip="lm_head", device_map=device)
    assert len(seen) >= 4
    assert_same_bits(model, tw.torch.quantize(plain, skip="lm_head"))
    assert (model.generation_config.max_new_tokens, model.name_or_path) == (7, str(tmp_path))


def test_a_part_that_was_quantised_by_itself_is_saved_and_loaded(tmp_path):
    model = tiny_model("Mixtral")
    tw.torch.quantize(model.model.layers[0])
    model.save_pretrained(tmp_path)
    assert_same_bits(model, load(tmp_path))


def test_experts_with_a_tensor_scale_each_for_gate_and_up_stay_in_four_bits(tmp_path):
    key = "model.layers.0.block_sparse_moe.experts.1.w3.weight_scale_2"
    folder = altered("modelopt", tmp_path, {key: 2 * load_file(FIXTURES / "modelopt/model.safetensors")[key]})
    model, wanted = load(folder), load(FIXTURES / "modelopt").dequantize()
    wanted.model.layers[0].mlp.experts.gate_up_proj.data[1, 64:] *= 2
    assert not list(model.model.layers[0].mlp.experts.parameters())
    assert error(logits(model), logits(wanted)) < 1e-5


@pytest.mark.parametrize(("version", "word"), [("gptq", 0x7777776F), ("gptq_v2", 0x88888880)])
def test_a_zero_point_of_zero_is_read_in_both_versions_of_gptq(version, word, tmp_path):
    """The zero points are 0 and then seven 8s. In the first version the 0 borrows from its neighbour."""
    tensors = {"qweight": torch.full((8, 64), 0x33333333), "qzeros": torch.full((2, 8), word)}
    tensors = {part: each.int() for part, each in tensors.items()} | {"scales": torch.full((2, 64), 0.5).half()}
    folder = altered(
        "gptq_v1", tmp_path, {f"{FIRST}.{part}": x for part, x in tensors.items()}, checkpoint_format=version
    )
    assert load(folder).get_submodule(FIRST).weight[:8, 0].tolist() == [1.5] + 7 * [-2.5]


def test_a_weight_that_no_layer_can_hold_is_widened_with_a_warning(tmp_path):
    key, tensors = "model.layers.0.mlp.gate.weight", load_file(FIXTURES / "block_fp8/model.safetensors")
    codes = (tensors[key] * 8).to(torch.float8_e4m3fn)
    folder = altered("block_fp8", tmp_path, {key: codes, f"{key}_scale_inv": torch.full((1, 2), 1 / 8)})
    with pytest.warns(UserWarning, match=f"widened them: {key}"):
        assert torch.equal(load(folder).get_parameter(key), codes.float() / 8)


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("awq", {"quant_method": "AWQ", "version": "GEMM"}, {}),
        ("awq", {"version": "AWQLinearVersion.GEMM"}, {}),
        ("gptq_v2", {"checkpoint_format": None, "format": "GPTQ_V2"}, {f"{FIRST}.g_idx": None}),
        ("gptq_v1", {"checkpoint_format": None, "format": None}, {f"{FIRST}.bias": torch.zeros(64)}),
        ("nf4", {"quant_method": None}, {}),
        ("modelopt", {"quant_algo": "NVFP4"}, {f"{FIRST}.input_scale": torch.ones(())}),
    ],
)
def test_a_checkpoint_loads_as_other_writers_spell_it(name, settings, tensors, tmp_path):
    assert_makers_logits(load(altered(name, tmp_path, tensors, **settings)), name)


@pytest.mark.parametrize("name", ["modelopt", "gptq_v1"])
def test_settings_are_found_beside_the_config_and_are_not_guessed(name, tmp_path):
    folder = altered(name, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    side = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [config["architectures"][0].upper()]}))
    if name == "gptq_v1":
        (folder / "quantize_config.json").write_text(json.dumps({key: side[key] for key in ("bits", "group_size")}))
    assert_makers_logits(load(folder), name)
    next(folder.glob("*quant*.json")).unlink()
    with pytest.raises(ValueError, match="part of a quantised weight, but the checkpoint has no quantization_config"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("awq", {"quant_method": "aqlm"}, {}, "quant_method is 'aqlm'"),
        ("awq", {"version": "gemv"}, {}, "version is 'gemv'"),
        ("awq", {"quant_method": "fp8"}, {}, "not one of fp8's"),
        ("gptq_v1", {"bits": 3}, {}, "bits is 3"),
        ("gptq_v1", {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        ("gptq_v1", {}, {f"{FIRST}.g_idx": None}, r"q_proj\.weight lacks its \.g_idx"),
        ("gptq_v1", {}, {f"{FIRST}.g_idx": torch.arange(64, dtype=torch.int32) % 3}, "g_idx does not put"),
        ("gptq_v1", {}, {f"{FIRST}.bias": torch.ones(64)}, "the config gives that layer none"),
        ("gptq_v1", {}, {"model.norm.weight": None}, r"lacks weights that LlamaForCausalLM needs: model\.norm"),
        ("ct_int", {"format": "marlin-24"}, {}, "format is 'marlin-24'"),
        ("ct_int", {"transform_config": {"config_groups": {}}}, {}, "does not rotate"),
        ("ct_int", {}, {"model.layers.0.mlp.up_proj.weight_zero_point": None}, "lacks its .weight_zero_point"),
        ("ct_fp8", {}, {f"{FIRST}.weight_scale": None}, r"q_proj\.weight is part of a quantised weight"),
        ("ct_fp4", {}, {f"{FIRST}.weight_global_scale": None}, "lacks its .weight_global_scale"),
        ("modelopt", {"quant_algo": "INT4_AWQ"}, {}, "quant_algo is 'INT4_AWQ'"),
        ("modelopt", {}, {f"{FIRST}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale is part of"),
        ("block_fp8", {"weight_block_size": [128, 128]}, {}, "need a scale of shape"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, {}, "bnb_4bit_quant_type is 'fp4'"),
        ("nf4", {"load_in_8bit": True}, {}, "load_in_8bit is True"),
        ("own_1", {"version": 2}, {}, "version 2, not 1: upgrade"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused_by_name(name, settings, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(altered(name, tmp_path, tensors, **settings))


def test_a_missing_expert_a_wrong_size_and_a_second_scheme_are_refused(tmp_path):
    last = dict.fromkeys(key for key in load_file(FIXTURES / "modelopt/model.safetensors") if ".experts.1." in key)
    with pytest.raises(ValueError, match=r"has shape \(1, .*but the config asks for \(2, "):
        load(altered("modelopt", tmp_path, last))
    with pytest.raises(ValueError, match=r"that other experts have: .*experts\.1\.w3\.weight"):
        load(altered("modelopt", tmp_path / "up", {key: None for key in last if ".w3." in key}))
    with pytest.raises(ValueError, match=r"has shape \(64, 64\) in the checkpoint"):
        load(FIXTURES / "awq", intermediate_size=128)
    with pytest.raises(ValueError, match="already quantised"):
        load(FIXTURES / "awq", weights="int8")
    with pytest.raises(ValueError, match=r"load it with tw\.torch\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "own_1")


def test_a_missing_or_cut_off_file_is_named(tmp_path):
    tiny_model("Llama").save_pretrained(tmp_path, max_shard_size="40KB")
    shard, index = sorted(tmp_path.glob("model-*"))[1], tmp_path / "model.safetensors.index.json"
    for file, content, kind, message in (
        (shard, shard.read_bytes()[:-1], ValueError, f"{shard.name} is cut off"),
        (shard, b"", ValueError, f"{shard.name} is cut off"),
        (shard, None, FileNotFoundError, f"lacks {shard.name}"),
        (index, index.read_bytes()[:50], ValueError, f"{index.name} is cut off"),
        (index, None, FileNotFoundError, "has no model.safetensors"),
        (tmp_path / "config.json", None, FileNotFoundError, "has no config.json"),
    ):
        file.unlink() if content is None else file.write_bytes(content)
        with pytest.raises(kind, match=message):
            load(tmp_path)
