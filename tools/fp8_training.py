"""Train a language model twice on the same batches, in bf16 and with `accelerate(fp8=True)`, and compare the losses.

    python -m tools.fp8_training text.txt                                                    # on a Hopper GPU
    python -m tools.fp8_training text.txt --device cpu --width 128 --batch 4 --tokens 64 --rate 2e-3

Weights stay in f32 under autocast. With `--width`, a Llama of two layers learns the text's bytes from scratch. It exits
with 1 unless the losses on the text's last tenth, which neither run trains on, are within 1%.
"""

import copy
from pathlib import Path
from statistics import fmean

import torch
import transformers
import typer

import tilewright as tw


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16):
        return model(batch, labels=batch).loss


def train(model: torch.nn.Module, batches: torch.Tensor, rate: float) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, len(batches), pct_start=0.1, cycle_momentum=False)
    for batch in batches:
        (loss := loss_of(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(
    text: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    width: int = 0,
    device: str = "cuda",
    steps: int = 200,
    batch: int = 8,
    tokens: int = 512,
    rate: float = 5e-5,
    seed: int = 0,
) -> None:
    torch.manual_seed(seed)
    if width:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
        network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
        ids = torch.tensor([*text.read_bytes()])
    else:
        network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(model).encode(text.read_text()))
    if len(ids) < 10 * batch * tokens:
        raise typer.BadParameter(f"the text has {len(ids)} tokens, and this needs {10 * batch * tokens}")
    seen, held_out = ids.to(device).tensor_split([len(ids) - len(ids) // 10])
    batches = seen.unfold(0, tokens, 1)[torch.randint(len(seen) - tokens, (steps, batch))]
    tests, found = held_out.unfold(0, tokens, tokens).split(batch)[:32], {}
    for name in ("bf16", "fp8"):
        trained = copy.deepcopy(network).to(device).train()
        if name == "fp8":
            share = tw.torch.coverage(tw.torch.accelerate(trained, fp8=True), batches[0]).products
            if not any(each.why == "fp8=True" for each in share):
                raise typer.BadParameter(f"no product runs in fp8 on {device}")
        losses = train(trained, batches, rate)
        with torch.no_grad():  # it stays in training mode, and so in fp8
            found[name] = fmean(loss_of(trained, each).item() for each in tests)
        print(
            f"{name}: first {losses[0]:.4f}, last tenth {fmean(losses[-steps // 10 :]):.4f}, held out {found[name]:.4f}"
        )
    print(f"fp8 ends {(gap := found['fp8'] / found['bf16'] - 1):+.2%} from bf16.")
    raise typer.Exit(not abs(gap) <= 0.01)


if __name__ == "__main__":
    typer.run(main)
