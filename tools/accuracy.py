"""How a language model fares on our quantised layers: its perplexity beside bf16's and GGUF's, and whether LoRA learns.

    python -m tools.accuracy perplexities text.txt
    python -m tools.accuracy lora text.txt

The first needs the package gguf, and the second peft.
"""

from math import exp
from pathlib import Path
from unittest import mock

import torch
import transformers
import typer

import tilewright as tw
from tilewright.formats.schemes import SCHEMES

MODEL = "HuggingFaceTB/SmolLM2-135M"
app = typer.Typer()


def windows_of(text: Path, model: str, tokens: int) -> torch.Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(model)(text.read_text(), return_tensors="pt").input_ids[0]
    return ids[: len(ids) // tokens * tokens].reshape(-1, tokens)


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return exp(sum(model(each[None], labels=each[None]).loss.item() for each in windows) / len(windows))


def as_q4_1(model: str) -> torch.nn.Module:
    """GGUF's own rounding of the same layers, turned back into f32."""
    import gguf

    network, kind = (
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        gguf.GGMLQuantizationType.Q4_1,
    )
    for layer in network.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            codes = gguf.quants.quantize(layer.weight.detach().numpy(), kind)
            layer.weight.data = torch.from_numpy(gguf.quants.dequantize(codes, kind))
    return network


@app.command()
def perplexities(text: Path, model: str = MODEL, windows: int = 8, tokens: int = 512) -> None:
    def report(name: str, network: torch.nn.Module) -> None:
        print(f"{name}: {perplexity(network, cut):.2f}", flush=True)

    cut = windows_of(text, model, tokens)[:windows]
    report("bf16", transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16"))
    report("int8", tw.torch.from_pretrained(model, weights="int8", dtype="bfloat16"))
    report("Q4_1", as_q4_1(model))
    with mock.patch.dict(SCHEMES, uint4=SCHEMES["uint4"]._replace(block=(1, 32))):
        report("uint4 in Q4_1's groups of 32", tw.torch.from_pretrained(model, weights="uint4", dtype="float32"))


@app.command()
def lora(text: Path, model: str = MODEL, weights: str = "int4", steps: int = 30, tokens: int = 256) -> None:
    """It trains on a window a step, and is judged on the text's last eight, which it never sees."""
    import peft

    torch.manual_seed(0)
    cut, network = windows_of(text, model, tokens), tw.torch.from_pretrained(model, weights=weights, dtype="float32")
    tuned = peft.get_peft_model(network, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], 5e-4)
    print(f"before: {perplexity(tuned, cut[-8:]):.2f}", flush=True)
    for window in cut[:-8][:steps]:
        optimizer.zero_grad()
        tuned(window[None], labels=window[None]).loss.backward()
        optimizer.step()
    print(f"after {steps} steps: {perplexity(tuned, cut[-8:]):.2f}")


if __name__ == "__main__":
    app()
