import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent))  # for twins.py, which the ranks of test_sharding.py import too


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    import torch

    from tilewright.torch import _choice

    monkeypatch.setitem(_choice._standings, torch.empty(0, device=request.param).device, _choice.TUNED)
    return request.param
