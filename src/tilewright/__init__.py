"""Tilewright: matrix multiplication that generates its own kernels, for GPUs and CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilewright.process import delaying_forks
from tilewright.products.matmul import MatmulPlan as Plan
from tilewright.products.matmul import get_num_threads, instances, matmul, plan, set_num_threads

if TYPE_CHECKING:
    from tilewright import bench, blas, check, ir, ops
    from tilewright import jax as jax  # these two are not in __all__, where `import *` would hide their namesakes
    from tilewright import torch as torch
    from tilewright.fusion.fused import fuse
    from tilewright.fusion.steps import Tiling
    from tilewright.products.grouped import grouped_matmul
    from tilewright.products.interaction import dot_interaction, dot_interaction_backward, interaction_instances
    from tilewright.products.quantize import quantize
    from tilewright.products.weights.files import load, save
    from tilewright.products.weights.quantized import Quantized, prepack

__version__ = "0.1.0"
__all__ = [
    "Plan",
    "Quantized",
    "Tiling",
    "bench",
    "blas",
    "check",
    "dot_interaction",
    "dot_interaction_backward",
    "fuse",
    "get_num_threads",
    "grouped_matmul",
    "instances",
    "interaction_instances",
    "ir",
    "load",
    "matmul",
    "ops",
    "plan",
    "prepack",
    "quantize",
    "save",
    "set_num_threads",
]

_MODULES = ("bench", "blas", "check", "ir", "jax", "ops", "torch")
_HOMES = {
    "fuse": "fusion.fused",
    "Tiling": "fusion.steps",
    **dict.fromkeys(("load", "save"), "products.weights.files"),
    "grouped_matmul": "products.grouped",
    "quantize": "products.quantize",
    **dict.fromkeys(("Quantized", "prepack"), "products.weights.quantized"),
    **dict.fromkeys(("dot_interaction", "dot_interaction_backward", "interaction_instances"), "products.interaction"),
}


@delaying_forks()
def __getattr__(name: str) -> object:
    """All but `matmul` is loaded when it is first named, which keeps the import quick."""
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name))
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "jax", "torch", "__version__"]
