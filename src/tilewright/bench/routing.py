"""Routing that is as uneven as a trained router's, and the same in every run."""

from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.integers import ceil_div

_BIAS = 0.4  # the deviation of an expert's popularity, beside logits of deviation 1


@lru_cache(4)
def routed(tokens: int, experts: int, top: int, hot: bool) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Each token's experts, and their weights. A `hot` expert is among those of every second token."""
    generator = np.random.default_rng(0)
    logits = _BIAS * generator.standard_normal(experts, np.float32)
    logits = logits + generator.standard_normal((tokens, experts), np.float32)
    if hot:
        logits[::2, 0], logits[1::2, 0] = logits[::2].max(1) + 1, -np.inf
    ids = np.argsort(-logits)[:, :top].copy()
    weights = np.exp(np.take_along_axis(logits, ids, 1))
    return ids, weights / weights.sum(1, keepdims=True)


def group_sizes(rows: int, groups: int, top: int, hot: bool) -> list[int]:
    """A `hot` group has half of all rows, and the others are routed to the rest."""
    if hot and groups > 1:
        return [ceil_div(rows, 2), *group_sizes(rows // 2, groups - 1, min(top, groups - 1), hot=False)]
    ids, _ = routed(ceil_div(rows, top), groups, top, hot=False)
    return [*map(int, np.bincount(ids.ravel()[:rows], minlength=groups))]
