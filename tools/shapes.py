"""Problems drawn at random, of the kinds that the suites hold."""

import math
import random
from collections.abc import Sequence

from tilewright.arrays.dtypes import DType
from tilewright.bench.case import LAYOUTS, Case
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


def _gpu_sizes(kind: str, dice: Dice) -> Sizes:
    size, width = dice.size, dice.width
    match kind:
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
        case "deep_k":
            return size(8, 512, 8), size(8, 1024, 8), width(4096, 131072), 1
        case "gram":
            return width(128, 1024), width(128, 1024), width(4096, 65536), 1
        case "low_rank":
            return size(8, 128, 8), width(1024, 8192), width(4096, 16384), 1
        case "wide":
            return size(16, 2048, 8), width(128, 4096), width(128, 4096), 1
        case "unaligned":
            return size(64, 4096), size(64, 8192), size(64, 4096), 1
    return _tiny_sizes(dice, elements=1 << 25)


def _cpu_sizes(kind: str, dice: Dice) -> Sizes:
    size = dice.size
    match kind:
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


_DEEP_KINDS = ("deep_k", "gram", "low_rank")
_LAYER_KINDS = ("large", "medium", "medium", "tall", "prefill", "decode")
GPU_KINDS = (*_LAYER_KINDS, "small", "attention", *_DEEP_KINDS, "unaligned", "wide", "tiny")
CPU_KINDS = ("large", "small", "skinny", "skinny", "deep_k", "tiny")
_LAYOUTS = {**dict.fromkeys(("decode", "medium", "tall", "prefill"), ("NT", "NT", "NN")), "low_rank": ("TN",)}


def draw(on_gpu: bool, seed: int, count: int, dtypes: Sequence[DType] = (), kinds: Sequence[str] = ()) -> list[Case]:
    """Each kind of problem has the types that are usual for it, unless `dtypes` are given to draw from."""
    known = GPU_KINDS if on_gpu else CPU_KINDS
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ValueError(f"unknown kind '{unknown[0]}': use one of {', '.join(dict.fromkeys(known))}")
    dice, kinds, cases = Dice(seed), kinds or known, []
    for number in range(count):
        kind = kinds[number % len(kinds)]
        sizes = _gpu_sizes(kind, dice) if on_gpu else _cpu_sizes(kind, dice)
        if on_gpu:
            dtype = dice.choice({"tiny": ("bf16", "f32", "f64"), "wide": ("f32", "f64")}.get(kind, ("bf16",)))
        else:
            dtype = dice.choice(("f32", "f32", "f64", "bf16"))
        layouts = _LAYOUTS.get(kind, ("NN", "NT", *LAYOUTS))
        if dtypes:
            dtype = (given := dice.choice(dtypes)).name
            if on_gpu and given.size == 1 and kind not in ("unaligned", "tiny"):  # as 8-bit matrix units want them
                sizes, layouts = (sizes[0], round_up(sizes[1], 16), round_up(sizes[2], 16), sizes[3]), ("NT",)
        cases.append(Case(*sizes, dtype, dice.choice(layouts), group=kind))
    return cases
