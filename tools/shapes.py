"""Problems drawn at random, of the kinds that the suites hold."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.bench.case import BLOCK_FP8, Case
from tilewright.integers import round_up

Sizes = tuple[int, int, int, int]  # m, n, k and the batch


class Dice(random.Random):
    def size(self, low: int, high: int, multiple: int = 1) -> int:
        """Even on a logarithmic scale."""
        drawn = math.exp(self.uniform(math.log(low), math.log(high)))
        return max(round(drawn / multiple), 1) * multiple

    def width(self, low: int, high: int) -> int:
        """A layer's size: models mostly use multiples of 64 or more."""
        return self.size(low, high, min(self.choice((8, 64, 64, 128, 256)), low))


def _gpu_sizes(shape: str, dice: Dice) -> Sizes:
    size, width = dice.size, dice.width
    match shape:
        case "large":
            return width(2048, 8192), width(2048, 12288), width(1024, 8192), 1
        case "medium":
            return size(128, 4096, dice.choice((1, 8, 128))), width(512, 8192), width(512, 8192), 1
        case "tall":
            return size(8000, 60000, 8), size(128, 768, 64), width(512, 4096), 1
        case "prefill":
            return size(130, 1024, 8), width(4096, 40000), width(2048, 8192), 1
        case "small":
            return size(64, 2048, 8), width(128, 2048), width(64, 2048), 1
        case "attention":
            sequence, head = width(64, 1024), dice.choice((32, 64, 64, 128))
            batch = size(8, max((1 << 26) // sequence**2, 9))
            return (sequence, sequence, head, batch) if dice.random() < 0.5 else (sequence, head, sequence, batch)
        case "decode":
            return size(1, 128), width(512, 32768), width(1024, 16384), 1
        case "few_rows" | "some_rows" | "many_rows":
            least, most = {"few_rows": (1, 16), "some_rows": (17, 160), "many_rows": (161, 4096)}[shape]
            return size(least, most), size(1024, 32768, dice.choice((64, 128, 256))), size(1024, 16384, 128), 1
        case "deep_k":
            return size(8, 512, 8), size(8, 1024, 8), width(4096, 131072), 1
        case "gram":
            return width(128, 1024), width(128, 1024), width(4096, 65536), 1
        case "wide":
            return size(16, 4096, 8), width(128, 4096), width(128, 4096), 1
        case "unaligned":
            return size(64, 4096), size(64, 8192), size(64, 4096), 1
    raise ValueError(shape)


def _cpu_sizes(shape: str, dice: Dice) -> Sizes:
    size = dice.size
    match shape:
        case "large":
            return size(256, 2048), size(256, 2048), size(256, 2048), 1
        case "small":
            return size(16, 256), size(16, 256), size(16, 512), size(1, 16)
        case "skinny":
            short, long = size(1, 64), size(512, 8192)
            return (short, long, size(256, 4096), 1) if dice.random() < 0.7 else (long, short, size(16, 4096), 1)
        case "deep_k":
            return size(4, 64), size(4, 64), size(16384, 262144), 1
    return _tiny_sizes(dice, elements=1 << 21)


def _tiny_sizes(dice: Dice, elements: int) -> Sizes:
    m, n, k = (dice.size(2, 48) for _ in "mnk")
    return m, n, k, elements // (m * k + k * n + m * n)


class Kind(NamedTuple):
    """What a problem is drawn from. Few types and layouts keep the kernels to compile few."""

    shapes: tuple[str, ...]
    forms: tuple[str, ...] = ("bf16 NT", "bf16 NT", "bf16 NN", "bf16 TN")
    ops: tuple[str, ...] = ("matmul",)


PORTABLE = "portable"  # a kind on which only the tiled family competes, as on GPUs other than Hopper
_FOUR_BITS = ("int4", "int4", "mxfp4", "nvfp4")
GPU_KINDS = {
    "large": Kind(("large",)),
    "medium": Kind(("medium", "medium", "tall", "prefill"), ("bf16 NT", "bf16 NT", "bf16 NN")),
    "small": Kind(("small", "small", "attention")),
    "decode": Kind(("decode",), ("bf16 NT", "bf16 NT", "bf16 NN")),
    "deep_k": Kind(("deep_k", "deep_k", "gram")),
    "unaligned": Kind(("unaligned",), ("bf16 NT", "bf16 NN")),
    "f32": Kind(("wide", "wide", "deep_k"), ("f32 NN", "f32 NT")),
    "f64_complex": Kind(("wide",), ("f64 NN", "f64 NN", "c64 NN", "c128 NN")),
    "8_bit": Kind(("large", "medium", "decode", "decode"), ("e4m3 NT", "e4m3 NT", "i8 NT")),
    "fused": Kind(("medium", "tall", "decode"), ("bf16 NT",), ("bias_gelu", "swiglu")),
    "4_bit_decode": Kind(("few_rows",), ("bf16 NT",), (*_FOUR_BITS, "nf4")),
    "4_bit_batch": Kind(("some_rows",), ("bf16 NT",), _FOUR_BITS),
    "4_bit_prefill": Kind(("many_rows",), ("bf16 NT",), _FOUR_BITS),
    "8_bit_weights": Kind(
        ("few_rows", "few_rows", "some_rows", "some_rows", "many_rows"), ("bf16 NT",), ("int8", "fp8")
    ),
    BLOCK_FP8: Kind(("some_rows", "many_rows", "many_rows"), ("e4m3 NT",), (BLOCK_FP8,)),
    PORTABLE: Kind(("medium", "small", "decode", "deep_k", "attention"), ("bf16 NT", "bf16 NN", "f32 NN")),
}
_CPU_FORMS = tuple(f"{dtype} {layout}" for dtype in ("f32", "f64", "bf16") for layout in ("NN", "NT", "TN"))
CPU_KINDS = {shape: Kind((shape,), _CPU_FORMS) for shape in ("large", "small", "skinny", "deep_k", "tiny")}


def draw(on_gpu: bool, seed: int, count: int, kinds: Sequence[str] = ()) -> list[Case]:
    """The kinds take turns, so a survey that stops early still has them all."""
    known, sizes = (GPU_KINDS, _gpu_sizes) if on_gpu else (CPU_KINDS, _cpu_sizes)
    if unknown := [name for name in kinds if name not in known]:
        raise ValueError(f"unknown kind '{unknown[0]}': use one of {', '.join(known)}")
    dice, names, cases = Dice(seed), list(kinds or known), []
    for number in range(count):
        name = names[number % len(names)]
        shape, form, op = map(dice.choice, known[name])
        m, n, k, batch = sizes(shape, dice)
        if name == "8_bit":  # as TMA wants them
            n, k = round_up(n, 16), round_up(k, 16)
        if op == BLOCK_FP8:  # so that the activations' scales, which run along M, are aligned
            m = round_up(m, 4)
        cases.append(Case(m, n, k, batch, *form.split(), op=op, group=name))
    return cases
