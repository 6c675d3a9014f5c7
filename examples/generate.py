"""Generate text with a Hugging Face model and with an accelerated copy of it, and compare tokens and speed.

    python examples/generate.py
    python examples/generate.py --weights int4
    python examples/generate.py --device cuda --dtype bfloat16 --seeded

It needs transformers 5. On a GPU each step of decoding is replayed as a CUDA graph.
"""

import argparse
import copy
import inspect
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

import tilewright as tw

SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


class Decoder:
    """Greedy decoding whose state stays in the same tensors, so that a step can be a CUDA graph."""

    def __init__(self, model: transformers.PreTrainedModel, prompt: Tensor, count: int) -> None:
        self.model, self.prompt, self.count = model, prompt, count
        self.slots = torch.arange(prompt.shape[1] + count, device=prompt.device)
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=len(self.slots))
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.token, self.position = prompt[:, :1].clone(), self.slots[:1].clone()
        self.start()
        self.step = as_cuda_graph(self.advance) if prompt.is_cuda else self.advance

    def feed(self, tokens: Tensor, positions: Tensor) -> None:
        unseen = self.slots > positions[:, None]
        mask = torch.zeros_like(unseen, dtype=self.model.dtype).masked_fill(unseen, -torch.inf)
        logits = self.model(
            tokens,
            position_ids=positions[None],
            attention_mask=mask.expand(len(tokens), 1, -1, -1),
            logits_to_keep=1,
            **{self.keyword: self.cache},
        ).logits
        self.token.copy_(logits.argmax(-1))
        self.position.copy_(positions[-1:] + 1)

    def start(self) -> None:
        self.cache.reset()
        self.feed(self.prompt, self.slots[: self.prompt.shape[1]])

    def advance(self) -> None:
        self.feed(self.token, self.position)

    def generate(self) -> tuple[list[int], float]:
        """The first sequence's tokens, and the tokens a second of all, once the prompt has been read."""
        self.start()
        tokens = [self.token.clone()]
        tokens[0].tolist()  # which waits for the device
        start = time.perf_counter()
        for _ in range(self.count - 1):
            self.step()
            tokens.append(self.token.clone())
        sequences = torch.cat(tokens, 1).tolist()
        return sequences[0], len(sequences) * (self.count - 1) / (time.perf_counter() - start)


def as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # cuBLAS and cuDNN set themselves up at their first call, which cannot be captured
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def load(options: argparse.Namespace) -> tuple[transformers.PreTrainedModel, Tensor, Callable[[list[int]], str]]:
    """A model, the tokens of a prompt, and the way back from tokens to text."""
    dtype = getattr(torch, options.dtype)
    if options.seeded:
        torch.manual_seed(0)
        with torch.device(options.device):
            config = transformers.LlamaConfig(**SMOLLM2_SHAPE)
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), torch.arange(32), str
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(options.model), options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    return model, torch.tensor(tokenizer.encode(text)), tokenizer.decode


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--seeded", action="store_true", help="download nothing: SmolLM2-135M's shape, random weights")
    parser.add_argument("--weights", help="quantise the copy in this scheme, such as int4")
    parser.add_argument("--prompt", default="Why is matrix multiplication important?")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--batch", type=int, default=1, help="copies of the prompt")
    parser.add_argument("--rounds", type=int, default=5, help="the speed is the median over these")
    options = parser.parse_args(arguments)
    if min(options.tokens // 2, options.batch, options.rounds, len(options.prompt)) < 1:
        parser.error("--tokens must be at least 2, --batch and --rounds at least 1, and --prompt not empty")
    return options


@torch.inference_mode()
def main(arguments: list[str] | None = None) -> dict[str, list[int]]:
    options = parse(arguments)
    plain, prompt, decode = load(options)
    plain = plain.to(options.device).eval()
    fast = copy.deepcopy(plain)
    fast = tw.torch.quantize(fast, options.weights) if options.weights else tw.torch.accelerate(fast)

    kinds = (nn.Linear, transformers.Conv1D)
    swapped = [type(each) not in kinds for each in fast.modules() if isinstance(each, kinds)]
    print(f"{sum(swapped)} of {len(swapped)} projections are swapped.")

    prompt = prompt.to(options.device).repeat(options.batch, 1)
    decoders = {"torch": Decoder(plain, prompt, options.tokens), "tilewright": Decoder(fast, prompt, options.tokens)}
    tokens, speeds = {}, {name: [] for name in decoders}
    for turn in range(options.rounds):
        for name in sorted(decoders, reverse=turn % 2 == 1):
            tokens[name], speed = decoders[name].generate()
            speeds[name].append(speed)

    same = sum(one == other for one, other in zip(*tokens.values(), strict=True))
    theirs, ours = map(statistics.median, speeds.values())
    print(decode(tokens["tilewright"]))
    print(f"{same} of {options.tokens} tokens are the same as torch's.")
    print(f"{theirs:.1f} tokens a second in torch and {ours:.1f} in tilewright: {ours / theirs:.2f}x.")
    return tokens


if __name__ == "__main__":
    main()
