"""Products and the interaction for JAX: under `jit`, `grad` and `vmap`, through XLA's foreign function interface."""

from importlib.util import find_spec

if find_spec("jax") is None:
    raise ModuleNotFoundError("tw.jax needs the 'jax' extra: pip install jax", name="jax")

from tilewright.jax._grouped import grouped_matmul
from tilewright.jax._interaction import dot_interaction
from tilewright.jax._matmul import matmul

__all__ = ["dot_interaction", "grouped_matmul", "matmul"]
