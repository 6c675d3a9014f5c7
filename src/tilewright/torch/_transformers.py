"""What only programs that use transformers load."""

import torch
from torch import Tensor
from transformers import pytorch_utils

from tilewright.torch._warm import product

torch.fx.wrap("product")


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose weight is [in, out]."""

    batch_invariant = _is_selective = False

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias, None, False, self.batch_invariant, self._is_selective)
