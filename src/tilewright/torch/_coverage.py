"""`coverage`: who runs each of a model's products, and why."""

import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn
from torch.utils import flop_counter

from tilewright.arrays.dtypes import as_dtype
from tilewright.torch._accelerate import why_unreached
from tilewright.torch._choice import TYPES, ruling
from tilewright.torch._model_experts import matrix_names
from tilewright.torch._modules import Linear
from tilewright.torch._quantized.layers import QuantizedLayer

OURS, TORCH = "tilewright", "torch"
_aten = torch.ops.aten


class ProductRow(NamedTuple):
    """The products that agree in all but the numbers in their modules' names."""

    module: str
    operator: str
    problem: str  # MxNxK and the type
    by: str
    why: str
    calls: int
    flops: int


@dataclass(frozen=True, repr=False)
class Coverage:
    products: tuple[ProductRow, ...]  # those with most flops first

    @property
    def share(self) -> float:
        """Of all flops, ours."""
        return sum(each.flops for each in self.products if each.by == OURS) / self._flops

    @property
    def _flops(self) -> int:
        return sum(each.flops for each in self.products) or 1

    def __repr__(self) -> str:
        return f"<Tilewright runs {self.share:.1%} of the flops>"

    def __rich__(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, caption=Text(repr(self)[1:-1]), caption_justify="left", pad_edge=False)
        for title in ("Module", "Product", "Calls", "Share", "Run by", "Why"):
            table.add_column(title, justify="right" if title in ("Calls", "Share") else "left", overflow="fold")
        for each in self.products:
            name = "".join(letter if letter.isprintable() else "?" for letter in each.module)
            cells = name, each.problem, str(each.calls), f"{each.flops / self._flops:.1%}", each.by, each.why
            table.add_row(*map(Text, cells))
        return table


def coverage(model: nn.Module, /, *args: Any, **kwargs: Any) -> Coverage:
    """Call `model(*args, **kwargs)` once, and print each product, who ran it, why, and its share of the flops.

    Who runs a product depends on its sizes, on autocast and on whether gradients are recorded, so call this as the
    model is used. It returns the table's rows as `.products`, and our share of the flops as `.share`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    counter = _Counter()
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            enter = partial(counter.enter, re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or type(module).__name__)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(counter.leave, always_call=True))
        with counter:
            model(*args, **kwargs)
    rows = (ProductRow(*key, counter.calls[key], flops) for key, flops in counter.flops.most_common())
    Console().print(found := Coverage((*rows,)))
    return found


class _Counter(flop_counter.FlopCounterMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(display=False, custom_mapping=_FORMULAS)
        self.calls, self.flops = Counter[tuple[str, str, str, str, str]](), Counter[tuple[str, str, str, str, str]]()
        self._open: list[tuple[nn.Module, str, str | None]] = []

    def enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open.append((module, name, _why(module, next(iter((*args, *kwargs.values())), None))))

    def leave(self, module: nn.Module, *_: object) -> None:
        if self._open and self._open[-1][0] is module:  # an earlier hook may have raised
            self._open.pop()

    def _count_flops(self, packet: Any, out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        formula = self.flop_registry.get(packet)
        if formula and self._open and (flops := formula(*args, **kwargs, out_val=out)):
            (_, name, why), operator = self._open[-1], str(packet)
            by, kind = OURS if operator.startswith(f"{OURS}.") else TORCH, re.search("attention|convolution", operator)
            why = why or ("it was asked for" if by == OURS else "it is outside any linear layer")
            why = "fp8=True" if operator.endswith("fp8_matmul") else why
            problem, why = (kind[0], "we have no kernel for it") if kind else (_problem(operator, out, flops), why)
            key = name, operator, problem, by, why
            self.calls[key] += 1
            self.flops[key] += flops
        return out


def _why(module: nn.Module, x: object) -> str | None:
    """For the products of its own `forward`, if it is a layer that we know."""
    if isinstance(module, QuantizedLayer):
        return "quantised weights"
    if matrix_names(module):
        return "experts"
    if (reason := why_unreached(module)) or not hasattr(module, "_is_selective") or not isinstance(x, Tensor):
        return reason
    options = getattr(module, "activation", None), isinstance(module, Linear), module.batch_invariant
    return ruling(x, module.weight, module.bias, *options, module._is_selective).why


def _problem(operator: str, out: Any, flops: int) -> str:
    """A batch counts as more rows."""
    if not isinstance(out, Tensor) or not operator.endswith(("mm", "matmul")) or out.ndim < 2:
        return operator.partition(".")[2].strip("_")
    width = out.shape[-1] * (2 if "gated" in operator else 1)
    rows = out.numel() // out.shape[-1]
    dtype = as_dtype(out.dtype, "the result") if out.dtype in TYPES else str(out.dtype).removeprefix("torch.")
    return f"{rows}x{width}x{flops // (2 * rows * width)} {dtype}"


def _attention_flops(query: Any, key: Any, value: Any, *_: object, **__: object) -> int:
    flops: int = 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])
    return flops


def _grouped_flops(a: Any, b: Any, *_: object, **__: object) -> int:
    flops: int = 2 * a.numel() * b[-1]
    return flops


# Of shapes, for the operators that torch's counter leaves out.
_FORMULAS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    _aten._grouped_mm: _grouped_flops,
    _aten.mv: lambda a, *_, **__: 2 * a.numel(),
}
