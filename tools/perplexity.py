"""The perplexity of a language model on a text, with the weights of its linear layers in each scheme.

    python -m tools.perplexity text.txt

The weights are quantised and turned back into f32, so the figures show the formats and no kernel's rounding. The
embedding and the output layer stay as they are. It needs transformers, which would import tools/kernels.py by mistake
if this were run as a file.
"""

from math import exp
from pathlib import Path

import torch
import transformers
import typer

import tilewright as tw
from tilewright.arrays.dtypes import bf16
from tilewright.formats.schemes import SCHEMES

FORMATS = {name: scheme.format(bf16) for name, scheme in SCHEMES.items()}
FORMATS["int4/32"] = FORMATS["int4"]._replace(block=(1, 32))


def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return exp(sum(model(each[None], labels=each[None]).loss.item() for each in windows) / len(windows))


@torch.no_grad()
def main(
    text: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    scheme: list[str] = typer.Option(list(FORMATS), help="May be repeated."),  # noqa: B008
    search: bool = True,
    windows: int = 8,
    tokens: int = typer.Option(512, help="In a window."),
) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(model)(text.read_text(), return_tensors="pt").input_ids
    cut = ids[0, : windows * tokens].reshape(windows, tokens)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    linear = [each for each in network.base_model.modules() if isinstance(each, torch.nn.Linear)]
    originals = [each.weight.clone() for each in linear]
    print(f"as published: perplexity {perplexity(network, cut):.2f}", flush=True)
    for name in scheme:
        format, size = FORMATS[name], 0
        for layer, weight in zip(linear, originals, strict=True):
            q = tw.quantize(weight, format.dtype, block=format.block, scale_dtype=format.scale_dtype, search=search)
            layer.weight.copy_(q.dequantize())
            size += q.nbytes
        bits = 8 * size / sum(each.numel() for each in originals)
        print(f"{name}: {bits:.2f} bits a weight, perplexity {perplexity(network, cut):.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
