"""The suites: problems from real workloads, in groups of one kind."""

import csv
from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby
from random import Random
from typing import Any

from tilewright.arrays.view import CPU, Device
from tilewright.bench.case import Case
from tilewright.bench.suites import drawn


def _full(kind: str) -> list[Case]:
    """The table's columns are a case's fields."""
    rows: Any = csv.DictReader((files(__name__) / f"suite_{kind}.csv").read_text().splitlines())
    return [Case(**row | {size: int(row.get(size) or 1) for size in ("m", "n", "k", "batch", "top")}) for row in rows]


def _llm(kind: str) -> list[Case]:
    return _full(f"llm_{kind}")


def _quick(kind: str) -> list[Case]:
    """The first and the last problem in each group, which are the least alike.

    The fused group is left out, since its peer torch.compile would take half of the minute.
    """
    kept = (case for case in _full(kind) if case.group != "fused")
    groups = (list(cases) for _, cases in groupby(kept, lambda case: case.group))
    return [case for cases in groups for case in dict.fromkeys((cases[0], cases[-1]))]


def _sweep(kind: str) -> list[Case]:
    """M from 1 to 4096 at two layers of a language model, at and just past the sizes where tiles change."""
    heights = sorted({*(base * 2**power for base in (2, 3) for power in range(11)), 1, 17, 65, 129, 257, 513, 4096})
    dtype, layers = _LAYERS[kind]
    return [Case(m, n, k, 1, dtype, "NT", group=f"{n}x{k}", origin=origin) for n, k, origin in layers for m in heights]


_LAYERS = {
    "gpu": ("bf16", ((6144, 4096, "Llama-3 8B QKV"), (4096, 14336, "Llama-3 8B down"))),
    "cpu": ("f32", ((2304, 768, "GPT-2 QKV"), (768, 3072, "GPT-2 down"))),
}
SUITES = {"quick": _quick, "full": _full, "llm": _llm, "random": lambda kind: _full(kind) + _llm(kind), "sweep": _sweep}


def load(suite: str, device: Device, groups: Sequence[str] = (), seed: int | None = None) -> list[Case]:
    """A suite's problems for a kind of device: all, or those of some groups."""
    name, kind, wanted = suite.lower(), "cpu" if device == CPU else "gpu", [group.lower() for group in groups]
    if seed is not None and name != "random":
        raise ValueError("a seed is for the random suite: pass --suite random")
    if name not in SUITES:
        raise ValueError(f"unknown suite '{suite}': use one of {', '.join(SUITES)}")
    dice = Random(seed or 0)
    cases = [drawn.like(case, dice) if name == "random" else case for case in SUITES[name](kind)]
    known = dict.fromkeys(case.group for case in cases)
    for group in wanted:
        if group not in known:
            raise ValueError(f"the {kind.upper()}'s {name} suite has no group '{group}': use one of {', '.join(known)}")
    return [case for case in cases if not wanted or case.group in wanted]
