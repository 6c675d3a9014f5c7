"""Products, experts and the dot interaction for PyTorch: with autograd, autocast, `torch.compile` and DTensor."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.torch needs the 'torch' extra: pip install torch", name="torch")

import torch

if torch.__version__ < "2.8.dev0":  # which compares as a version, not as text
    raise ImportError(f"tw.torch needs torch 2.8 or later, not {torch.__version__}: pip install -U torch", name="torch")

from tilewright.torch._accelerate import accelerate
from tilewright.torch._coverage import coverage
from tilewright.torch._experts import experts
from tilewright.torch._fuse import fuse
from tilewright.torch._grouped import grouped_matmul
from tilewright.torch._interaction import dot_interaction
from tilewright.torch._modules import DotInteraction, Linear
from tilewright.torch._pretrained import from_pretrained
from tilewright.torch._quantized.quantizing import quantize
from tilewright.torch._warm import matmul

__all__ = [
    "DotInteraction",
    "Linear",
    "accelerate",
    "coverage",
    "dot_interaction",
    "experts",
    "from_pretrained",
    "fuse",
    "grouped_matmul",
    "matmul",
    "quantize",
]
