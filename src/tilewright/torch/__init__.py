"""Products and the dot interaction for PyTorch: with autograd, autocast, `torch.compile` and DTensor."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tw.torch needs the 'torch' extra: pip install torch", name="torch")

from tilewright.torch._interaction import dot_interaction
from tilewright.torch._matmul import matmul
from tilewright.torch._modules import DotInteraction, Linear, accelerate

__all__ = ["DotInteraction", "Linear", "accelerate", "dot_interaction", "matmul"]
