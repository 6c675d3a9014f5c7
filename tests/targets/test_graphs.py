"""Launches that recur with the same arguments, and so become a graph."""

import pytest

import tilewright as tw
from tilewright.targets import running_target
from tilewright.targets.nvidia import graphs

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def made(monkeypatch):
    device = running_target("cuda")
    if not device.chip.hopper or device._graphs is None:
        pytest.skip("products here are single launches, or the driver is too old")
    monkeypatch.setattr(graphs, "_REPEATS", 2)
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 3)
    monkeypatch.setattr(device._graphs, "made", {})
    return device._graphs.made


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1031), ("float32", 1024)])
def test_replays_read_new_values_in_order_and_old_graphs_go(torch, made, dtype, size):
    a, b = (torch.empty((size, size), dtype=getattr(torch, dtype), device="cuda") for _ in "ab")
    b.random_(-3, 4)
    for out in [torch.empty((size, size), device="cuda") for _ in range(5)]:
        for _ in range(5):
            tw.matmul(a.random_(-3, 4), b, out=out.fill_(torch.nan))
            assert torch.equal(out.double(), a.double() @ b.double())
    assert len(made) == 3


def test_a_product_that_has_a_graph_can_still_be_captured(torch, made):
    a, out = torch.empty((1024, 1024), device="cuda").random_(-3, 4), torch.empty((1024, 1024), device="cuda")
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(5):
            tw.matmul(a, a, out=out)
    assert made
    with torch.cuda.graph(captured, stream=stream, capture_error_mode="thread_local"):
        for _ in range(5):
            tw.matmul(a, a, out=out)
    a.random_(-3, 4)
    captured.replay()
    assert torch.equal(out.double(), a.double() @ a.double())
