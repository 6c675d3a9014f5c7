import pytest

import tilewright as tw
from tilewright.bench import cpu, timing, workload
from tilewright.runtime import plan


@pytest.fixture(autouse=True)
def hurried(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "settle", lambda: None)
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 0.002)


@pytest.fixture
def two_instances(monkeypatch):
    """Each one more costs a compile."""
    monkeypatch.setattr(plan, "rank", lambda *problem, rank=plan.rank: rank(*problem)[:2])


@pytest.fixture
def last_k_dropped(monkeypatch):
    monkeypatch.setattr(workload, "matmul", lambda a, b, **options: tw.matmul(a[..., :-1], b[..., :-1, :], **options))
