"""Teams that wait for each other, to share out the adding up of their slices."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels.gpu import grid
from tilewright.targets import running_target

from support import routine_for


def test_a_small_deep_product_waits_in_one_launch_that_fits_the_chip():
    (launch,) = routine_for("sm_90", 256, 256, 32768, "bf16", "NT").schedule.launches
    assert launch.arguments["patience"] > 0
    assert launch.groups <= 132


def test_a_cluster_may_span_slices_where_the_tiles_do_not_fill_it_evenly():
    (launch,) = routine_for("sm_90", 320, 192, 38592, "bf16", "NT", instance="hopper_sliced_64x64").schedule.launches
    assert (launch.arguments["parts"], launch.groups, launch.cluster) == (8, 8 * 15, 8)


def test_a_cluster_covers_a_block_of_tiles_rather_than_a_column():
    routine = routine_for("sm_90", 1024, 512, 32768, "bf16", "NT", instance="hopper_sliced_128x128", split_k=3)
    (launch,) = routine.schedule.launches
    assert (launch.cluster, launch.arguments["order.height"], launch.arguments["order.across"]) == (8, 1, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("patience", [1, 64])
@pytest.mark.parametrize(
    ("tile", "splits", "peers", "batch"),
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
def test_each_share_is_added_once_whoever_gives_up(monkeypatch, patience, tile, splits, peers, batch):
    """Most of these grids cannot all run at once, and two streams compete for the units. c is updated in place."""
    torch = pytest.importorskip("torch")
    if not running_target("cuda").chip.hopper:
        pytest.skip("this GPU is no Hopper")
    monkeypatch.setattr(grid, "PATIENCE", patience)
    monkeypatch.setattr(
        grid.Grid, "regroupings", lambda self: [replace(self, peers=peers, parts=splits // peers, waits=True)]
    )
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
