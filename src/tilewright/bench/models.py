"""Whole models at published widths with random weights, beside the same model in plain torch. Host time counts."""

import copy
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from tilewright.bench.timing import Timer, race
from tilewright.torch import accelerate, quantize

GENERATE, STATIC, PREFILL, TRAIN = "generate", "generate, static cache", "prefill", "train"
ACCELERATE, FP8, INT4 = "accelerate", "accelerate(fp8=True)", 'quantize("int4")'
_NEW_TOKENS, _BLOCK_SECONDS = 32, 0.3
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
# transformers' class, its `_SIZES`, and its other settings
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "bert": ("BertForMaskedLM", (30522, 768, 3072, 12, 12), {}),
    "llama": ("LlamaForCausalLM", (128256, 4096, 14336, 8, 32), {"num_key_value_heads": 8}),
    "qwen": ("Qwen3MoeForCausalLM", (151936, 2048, 6144, 4, 32), {"num_key_value_heads": 4, **_EXPERTS}),
    "smollm2": ("LlamaForCausalLM", (49152, 576, 1536, 30, 9), {"num_key_value_heads": 3, "tie_word_embeddings": True}),
}


class ModelJob(NamedTuple):
    model: str
    dtype: str
    job: str
    shape: tuple[int, int]  # sequences and tokens; or samples and counts
    call: str
    target: float

    def __str__(self) -> str:
        return f"{self.model} {self.dtype}, {self.job} {self.shape[0]}x{self.shape[1]}"


ON_GPU = (
    ModelJob("bert", "bfloat16", TRAIN, (16, 128), ACCELERATE, 1.0),
    ModelJob("dlrm", "bfloat16", TRAIN, (16384, 13), ACCELERATE, 0.98),
    ModelJob("llama", "bfloat16", GENERATE, (1, 32), ACCELERATE, 1.0),
    ModelJob("llama", "bfloat16", STATIC, (1, 32), INT4, 1.6),
    ModelJob("llama", "bfloat16", PREFILL, (1, 4096), INT4, 0.93),
    ModelJob("llama", "bfloat16", TRAIN, (2, 4096), FP8, 1.15),
    ModelJob("qwen", "bfloat16", PREFILL, (1, 8192), ACCELERATE, 1.3),
    ModelJob("qwen", "bfloat16", TRAIN, (2, 4096), ACCELERATE, 1.3),
)
ON_CPU = (
    ModelJob("smollm2", "float32", GENERATE, (1, 32), ACCELERATE, 1.0),
    ModelJob("smollm2", "float32", GENERATE, (1, 32), INT4, 1.3),
    ModelJob("bert", "float32", TRAIN, (2, 128), ACCELERATE, 0.98),
    ModelJob("dlrm", "float32", TRAIN, (2048, 13), ACCELERATE, 0.98),
)


@dataclass(frozen=True)
class ModelTiming:
    seconds: float | None = None
    torch_seconds: float | None = None
    speed_up: float | None = None
    note: str = ""  # why it has no speed


class _Dlrm(nn.Module):  # type: ignore[misc]
    """examples/dlrm.py's, in plain torch."""

    def __init__(self) -> None:
        super().__init__()

        def layers(*sizes: int) -> nn.Module:
            return nn.Sequential(*(each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU(True))))

        self.tables, self.bottom = nn.Embedding(5200, 128), layers(13, 512, 256, 128)
        self.top = layers(128 + 351, 512, 256).append(nn.Linear(256, 1))
        self.register_buffer("pairs", (torch.tril_indices(27, 27, -1) * torch.tensor([[27], [1]])).sum(0))

    def forward(self, counts: Tensor, categories: Tensor) -> Tensor:
        features = torch.cat([(dense := self.bottom(counts))[:, None], self.tables(categories)], 1)
        return self.top(torch.cat([dense, (features @ features.mT).flatten(1).index_select(1, self.pairs)], 1))


def _built(job: ModelJob, device: str) -> tuple[Any, tuple[Tensor, ...]]:
    """A plain model, and its inputs."""
    dtype = getattr(torch, job.dtype)
    with torch.device(device):
        if job.model == "dlrm":
            return _Dlrm().to(dtype), (torch.randn(job.shape, dtype=dtype), torch.randint(5200, (job.shape[0], 26)))
        name, sizes, others = MODELS[job.model]
        kind = getattr(transformers, name)
        config = kind.config_class(**dict(zip(_SIZES, sizes, strict=True)), **others)
        return kind._from_config(config, dtype=dtype), (torch.randint(sizes[0], job.shape),)


def _work(job: ModelJob, model: Any, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    if job.job == PREFILL:
        return partial(torch.no_grad()(model.forward), *inputs, logits_to_keep=1)
    if job.job != TRAIN:
        options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        options |= {"attention_mask": torch.ones_like(inputs[0])}
        return lambda: model.generate(*inputs, **options, cache_implementation="static" if job.job == STATIC else None)
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.0, fused=True)  # so that experts keep their loads

    def step() -> None:
        (model(*inputs).square().mean() if job.model == "dlrm" else model(*inputs, labels=inputs[0]).loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _distance(job: ModelJob, ours: Any, plain: Any, inputs: tuple[Tensor, ...]) -> float:
    """The relative error of the median token's logits, since rounding sends a few tokens to other experts."""
    inputs = inputs if job.model == "dlrm" else (inputs[0][:1, : 1 if job.job in (GENERATE, STATIC) else 256],)
    with torch.set_grad_enabled(job.job == TRAIN):
        found, wanted = (getattr(x := each(*inputs), "logits", x).detach().float() for each in (ours, plain))
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).quantile(0.5))


def measure(job: ModelJob, device: str, wait: Callable[[], None], rounds: int) -> ModelTiming:
    """A quantised model is checked against a plain one with the same rounded weights."""
    gc.collect()  # the last job's models
    torch.manual_seed(0)
    plain, inputs = _built(job, device)
    ours = accelerate(copy.deepcopy(plain.eval()), fp8=job.call == FP8)
    if job.call == INT4:
        quantize(ours, "int4")
        for name, layer in plain.named_modules():
            if isinstance(layer, nn.Linear):
                layer.weight.detach().copy_(ours.get_submodule(name).weight.detach())
    allowed = 0.5 if job.call == FP8 else 1e-3 if job.dtype == "float32" else 0.1
    if not (distance := _distance(job, ours, plain, inputs)) <= allowed:
        return ModelTiming(note=f"its results are off by {distance:.2g} of their size")

    def timer(work: Callable[[], object]) -> Timer:
        def run(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                work()
            wait()
            return time.perf_counter() - start

        run(3 if job.job == STATIC else 1)  # on a GPU transformers compiles that step, and then records it
        return Timer(run, block_seconds=_BLOCK_SECONDS)

    timed = race(timer(_work(job, ours, inputs)), timer(_work(job, plain, inputs)), rounds)
    return ModelTiming(timed.seconds, timed.rival_seconds, timed.speed_up)
