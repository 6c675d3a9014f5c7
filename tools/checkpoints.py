"""Have each format's makers write a tiny model, and record their logits for it, in tests/torch/checkpoints/.

    python -m tools.checkpoints gptq_v1 nf4 ...

It needs their packages, and no GPU. The fixtures were made with transformers 5.27.1, gptqmodel 7.7.0,
compressed-tensors 0.21.0, nvidia-modelopt 0.49.0, bitsandbytes 0.51.0 and torchao 0.18.0. `awq` and `ct_actorder`
need older ones: transformers 4.53.3, autoawq 0.2.9 and compressed-tensors 0.13.0. Only `own_1`
comes from Tilewright. It is the first version of our own format, which later releases must open: never make it again.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "tests/torch/checkpoints"
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")
VOCABULARY, GROUP = 16, 32
TOKENS = torch.arange(VOCABULARY)[None]  # which the tests feed too
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64}
SIZES |= {"initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def plain(folder, family="Llama", dtype=torch.float16, **options):
    """A seeded model, saved with a tokenizer, since those who calibrate ask for one."""
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SIZES | options))
    for name, each in model.named_parameters():
        if name.endswith("bias"):
            each.data.normal_(std=0.15)
    model.to(dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0").save_pretrained(folder)
    return model.eval()


def samples():
    return torch.randint(3, VOCABULARY, (16, 32), generator=torch.Generator().manual_seed(1))


def through_transformers(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32, **options)


def rewrite(source, out, tensors, quantization):
    save_file({name: each.contiguous() for name, each in tensors.items()}, out / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    (out / "config.json").write_text(json.dumps(config, indent=2))


def gptq(source, out, family="Llama", sizes=None, **options):
    """gptqmodel calibrates, saves, loads and runs it."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    plain(source, family, **sizes or {})
    model = GPTQModel.load(str(source), QuantizeConfig(group_size=GROUP, offload_to_disk=False, **options))
    model.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in samples()])
    model.save(str(out))
    return GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model


def awq(source, out):
    """autoawq calibrates, saves and runs it. Its loader needs a GPU, or an extension of Intel's."""
    from awq import AutoAWQForCausalLM

    plain(source, attention_bias=True, num_key_value_heads=2)
    model, tokenizer = AutoAWQForCausalLM.from_pretrained(source), transformers.AutoTokenizer.from_pretrained(source)
    config = {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"}
    model.quantize(tokenizer, config, calib_data=samples().repeat(2, 1).tolist(), max_calib_seq_len=32)
    model.save_quantized(str(out))
    return model.model


def compressed(source, out, family="Llama", **schemes):
    """compressed-tensors rounds and saves it, and runs it inside transformers. `schemes` has each one's targets."""
    import compressed_tensors.quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def weights_of(name):
        if name.endswith("FP4"):
            return ct.preset_name_to_scheme(f"{name}A16", []).weights
        return ct.QuantizationArgs(**COMPRESSED[name])

    model = plain(source, family, torch.bfloat16)
    groups = {name: ct.QuantizationScheme(targets=schemes[name], weights=weights_of(name)) for name in schemes}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in filter(lambda each: hasattr(each, "quantization_scheme"), model.modules()):
        args, w = layer.quantization_scheme.weights, layer.weight.data
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = (torch.randperm(w.shape[1]) // GROUP).int()
            w = w[:, layer.weight_g_idx.argsort()]
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(w.min(), w.max())
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = w.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)).transpose(1, 2).flatten(2)
        found = calculate_qparams(blocks.amin(2), blocks.amax(2), args, getattr(layer, "weight_global_scale", None))
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(value.reshape(layer.weight_scale.shape))
        layer.quantization_status = ct.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=OLD_FORMATS.get(next(iter(schemes))))
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    dtype = torch.bfloat16 if any(name.endswith("FP4") for name in schemes) else torch.float32  # as it decodes them
    return transformers.AutoModelForCausalLM.from_pretrained(out, torch_dtype=dtype)


COMPRESSED = {
    "int4": {"num_bits": 4, "strategy": "group", "group_size": GROUP},
    "uint4": {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False},
    "ordered": {"num_bits": 4, "strategy": "group", "group_size": GROUP, "actorder": "group"},
    "int8": {"num_bits": 8, "strategy": "channel"},
    "fp8_tensor": {"type": "float", "strategy": "tensor"},
    "fp8_channel": {"type": "float", "strategy": "channel"},
    "fp8_block": {"type": "float", "strategy": "block", "block_structure": [GROUP, GROUP]},
}
OLD_FORMATS = {"ordered": "pack-quantized"}  # which 0.13.0 does not infer


def modelopt(source, out):
    """ModelOpt calibrates and exports it. It has no loader, so its `dequantize` fills a plain model."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    plain(source, "Mixtral", torch.bfloat16, **EXPERTS)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, mtq.W4A16_NVFP4_CFG)
    for each in model.modules():
        if hasattr(each, "disable_quant"):  # export runs the model once, and its simulated NVFP4 needs a GPU
            each.disable_quant()
    export_hf_checkpoint(model, export_dir=out)
    stored, tensors = load_file(out / "model.safetensors"), load_file(source / "model.safetensors")
    for name, each in tensors.items():
        if f"{name}_scale" in stored:
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            codes = NVFP4QTensor(each.shape, torch.float32, stored[name])
            tensors[name] = codes.dequantize(torch.float32, block_sizes={-1: 16}, **scales)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return through_transformers(source)


def block_fp8(source, out):
    """transformers quantises only on a GPU, so its operation is called on each weight. It loads and runs the result."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    plain(source, "Qwen3Moe", torch.bfloat16, moe_intermediate_size=32, **EXPERTS)
    config = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    tensors, operation = (
        load_file(source / "model.safetensors"),
        Fp8Quantize(SimpleNamespace(quantization_config=config)),
    )
    tensors |= operation.convert({name: each for name, each in tensors.items() if name.endswith("_proj.weight")})
    rewrite(source, out, tensors, config.to_dict() | {"fmt": "e4m3"})
    return through_transformers(out)


def gpt_oss(source, out):
    """OpenAI's quantiser needs a GPU, so torchao rounds the experts. transformers loads and runs the result."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    plain(source, "GptOss", torch.bfloat16, **EXPERTS)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        scales, codes = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(2, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(torch.uint8).flatten(2)
    rewrite(source, out, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return through_transformers(out, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()


def nf4(source, out, family="Llama", sizes=None, **options):
    """bitsandbytes quantises, saves, loads and runs it, inside transformers."""
    plain(source, family, torch.bfloat16, **sizes or {})
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    through_transformers(source, quantization_config=config, device_map="cpu").save_pretrained(out)
    return through_transformers(out, device_map="cpu")


def own(source, out):
    """Schemes that no published format has together. The logits are transformers', on the weights' values."""
    import tilewright as tw

    plain(source, "Mixtral", torch.bfloat16, **EXPERTS)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tw.torch.quantize(model, "nvfp4", skip=["self_attn", "lm_head"])
    tw.torch.quantize(model, "nf4", skip="lm_head")
    tw.torch.quantize(model, "uint4").save_pretrained(out)
    return model.float().dequantize()


MAKERS = {
    "gptq_v1": partial(gptq, bits=4, sym=False, desc_act=True, act_group_aware=False, format="gptq"),
    "gptq_v2": partial(gptq, bits=4, sym=True, format="gptq_v2", dynamic={r"+:.*mlp.*": {"bits": 8}}),
    "gptq_experts": partial(gptq, family="Mixtral", sizes=EXPERTS, bits=4, desc_act=True, act_group_aware=False),
    "awq": awq,
    "ct_int": partial(compressed, int4=["re:.*[qk]_proj"], uint4=["re:.*mlp.*_proj"], int8=["re:.*[vo]_proj$"]),
    "ct_actorder": partial(compressed, ordered=["Linear"]),
    "ct_fp8": partial(compressed, fp8_tensor=["re:.*[qk]_proj"], fp8_block=["re:.*mlp.*_proj"], fp8_channel=["Linear"]),
    "ct_fp4": partial(compressed, NVFP4=["re:.*self_attn.*_proj"], MXFP4=["re:.*mlp.*_proj"]),
    "modelopt": modelopt,
    "block_fp8": block_fp8,
    "gpt_oss": gpt_oss,
    # Its blocks of 64 cross the rows of 96.
    "nf4": partial(nf4, sizes={"intermediate_size": 96}, bnb_4bit_use_double_quant=True),
    "nf4_conv1d": partial(nf4, family="GPT2", sizes={"n_inner": 64}, bnb_4bit_quant_storage="bfloat16"),
    "own_1": own,
}


def make(name):
    with TemporaryDirectory() as source, TemporaryDirectory() as out:
        model = MAKERS[name](Path(source), Path(out))
        with torch.no_grad():
            logits = model(TOKENS).logits[0].float()
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir(parents=True)
        for file in filter(Path.exists, (Path(out, each) for each in KEPT)):
            shutil.copyfile(file, FIXTURES / name / file.name)
        np.save(FIXTURES / name / "logits.npy", logits.numpy())


if __name__ == "__main__":
    for each in sys.argv[1:] or sys.exit(f"Name some of: {' '.join(MAKERS)}"):
        make(each)
