"""The options of a product that do not change what is computed, only how."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

MATH_MODES = ("default", "ieee", "tf32", "bf16", "fast")


@dataclass(frozen=True)
class Options:
    math: str = "default"
    split_k: int | None = None
    batch_invariant: bool = False
    instance: str | None = None

    @classmethod
    def checked(cls, math: Any, split_k: Any, batch_invariant: Any, instance: Any) -> "Options":
        """From the arguments as a user passed them."""
        if not isinstance(math, str) or math not in MATH_MODES:
            raise ValueError(f"unknown math mode {math!r}: use one of {', '.join(MATH_MODES)}")
        split_k = None if split_k is None else whole_number(split_k, "split_k")
        if split_k is not None and split_k < 1:
            raise ValueError(f"split_k must be at least 1, or None to have it chosen, not {split_k}")
        if not isinstance(name := getattr(instance, "name", instance), str | None):
            raise TypeError(f"instance must be one of tw.instances(a, b), or its name, not {instance!r}")
        return cls(math, split_k, truth_value(batch_invariant, "batch_invariant"), name)


def whole_number(given: Any, argument: str) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise TypeError(f"{argument} must be a whole number, not {given!r}") from None


def truth_value(given: Any, argument: str) -> bool:
    if not isinstance(given, int | np.bool_):
        raise TypeError(f"{argument} must be True or False, not {given!r}")
    return bool(given)
