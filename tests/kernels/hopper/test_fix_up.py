"""Workgroups that wait for each other, to share out the adding up of their slices."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels.gpu import scheduler
from tilewright.targets import running_target

from support import bf16, f32, factors, small_integers, widened


def always_waiting(monkeypatch, spins, splits, together):
    monkeypatch.setattr(scheduler, "SPIN_LIMIT", spins)
    monkeypatch.setattr(
        scheduler.Grid,
        "regroupings",
        lambda self: [replace(self, cluster_splits=together, global_splits=splits // together, is_cooperative=True)],
    )


@pytest.mark.parametrize(("splits", "together"), [(3, 1), (6, 2), (30, 1)])
def test_each_share_is_added_once_in_the_simulator(monkeypatch, splits, together):
    """It holds too few workgroups at a time for the last case, so that the first give up."""
    always_waiting(monkeypatch, 3, splits, together)
    (a, b), c = factors(24, 72, 64 * splits, bf16, "NT", fill=small_integers), small_integers((24, 72), f32)
    expected = c + widened(a) @ widened(b)
    tw.matmul(a, b, c=c, out=c, instance="hopper_sliced_32x64", split_k=splits, target="sim:sm_90")
    np.testing.assert_array_equal(c, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("spin_limit", [1, 64])
@pytest.mark.parametrize(
    ("tile", "splits", "together", "batch"),
    [
        ("64x128", 7, 1, 1),
        ("64x128", 10, 1, 1),
        ("128x128", 12, 2, 1),
        ("128x128", 56, 1, 3),
        ("16x64", 3, 1, 9),
        ("96x128", 12, 2, 1),
        ("64x16", 20, 1, 1),
    ],
)
def test_each_share_is_added_once_whoever_gives_up(monkeypatch, spin_limit, tile, splits, together, batch):
    """Most of these grids cannot all run at once, and two streams compete for the SMs. c is updated in place."""
    torch = pytest.importorskip("torch")
    if not running_target("cuda").chip.hopper:
        pytest.skip("this GPU is no Hopper")
    always_waiting(monkeypatch, spin_limit, splits, together)
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-3, 4, (batch, *shape)) for shape in ((200, 4000), (4000, 264), (200, 264)))
    left, right = (torch.tensor(each, dtype=torch.bfloat16, device="cuda") for each in (a, b))
    totals = {torch.cuda.Stream(): torch.tensor(c, dtype=torch.float32, device="cuda") for _ in range(2)}
    first = next(iter(totals.values()))
    plan = tw.plan(left, right, c=first, out=first, instance=f"hopper_sliced_{tile}", split_k=splits)
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, total in totals.items():
            with torch.cuda.stream(stream):
                plan(left, right, c=total, out=total)
    torch.cuda.synchronize()
    for total in totals.values():
        np.testing.assert_array_equal(total.cpu().numpy(), c + 20 * (a.astype(float) @ b.astype(float)))
