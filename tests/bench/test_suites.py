"""The suites that are made rather than listed."""

import pytest

from tilewright.arrays.view import CPU, Device
from tilewright.bench import suites


@pytest.mark.parametrize("device", [CPU, Device("cuda")])
def test_a_random_suite_has_fresh_sizes_of_each_rows_kind(device):
    full = suites.load("full", device) + suites.load("llm", device)
    first, again, other = (suites.load("random", device, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sum(row.shape != drawn.shape for row, drawn in zip(full, first, strict=True)) > 0.9 * len(full)
    for row, drawn in zip(full, first, strict=True):
        assert (drawn.group, drawn.op, drawn.dtype, drawn.layout) == (row.group, row.op, row.dtype, row.layout)
        for was, now in zip((row.m, row.n, row.k), (drawn.m, drawn.n, drawn.k), strict=True):
            assert was / 2 <= now <= 2 * was
            assert (
                was <= 8
                or (was % 8 == 0) == (now % 8 == 0)
                or ((row.weight_format or row.is_routed) and now == drawn.m)
            )
        assert (drawn.m <= 16) == (row.m <= 16) or row.group != "4_bit_decode"
    assert suites.load("random", device, ["large"], 1) == [each for each in first if each.group == "large"]


def test_a_sweep_goes_from_1_to_4096_at_two_layers():
    cases = suites.load("sweep", Device("cuda"))
    assert len({(each.n, each.k) for each in cases}) == 2
    assert (cases[0].m, cases[-1].m) == (1, 4096)


def test_a_seed_is_refused_where_it_would_be_ignored():
    with pytest.raises(ValueError, match="--suite random"):
        suites.load("full", CPU, seed=3)
