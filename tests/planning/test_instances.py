"""Listing, forcing and explaining instances."""

import re

import numpy as np
import pytest

import tilewright as tw
from tilewright.kernels import instances_for
from tilewright.targets import GPUS
from tilewright.targets.host.chips import CPUS

from support import f32, factors, plan_for, poisoned


@pytest.mark.parametrize("chip", [*GPUS.values(), *CPUS.values()], ids=lambda chip: chip.name)
def test_names_are_unique(chip):
    assert len({each.name for each in instances_for(chip)}) == len(instances_for(chip))


def test_the_list_starts_with_the_pick_and_all_adds_those_that_refuse():
    a, b = factors(300, 200, 100, f32)
    usable, every = tw.instances(a, b), tw.instances(a, b, all=True)
    assert usable[0] == tw.plan(a, b).instance
    assert every[: len(usable)] == usable
    assert all(each.supported and each.reason is None for each in usable)
    assert every[len(usable) :]
    assert all(not each.supported and each.reason for each in every[len(usable) :])


@pytest.mark.parametrize("target", ["cpu", "sim:gfx942"])
def test_forcing_an_instance_that_refuses_raises_its_reason_and_writes_nothing(target):
    (a, b), out = factors(300, 200, 100, f32), poisoned((300, 200), f32)
    for refusing in (each for each in tw.instances(a, b, all=True, target=target) if not each.supported):
        with pytest.raises(ValueError, match="does not support this product") as raised:
            tw.matmul(a, b, out=out, instance=refusing, target=target)
        assert refusing.reason in str(raised.value)
    assert np.isnan(out).all()


def test_a_misspelt_instance_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"no instance 'packed_6x2': did you mean 'packed_6x2v'\?"):
        tw.matmul(*factors(8, 8, 8, f32), instance="packed_6x2")


def test_explain_shows_the_choice_the_runners_up_and_the_roofline():
    a, b = factors(8, 24, 70_000, f32, "NT")
    text, (first, second, *_) = tw.plan(a, b).explain(), tw.instances(a, b)
    lines = {line.split()[0]: line for line in text.splitlines()}
    assert "m=8 n=24 k=70000" in lines["problem"]
    assert f"{first.name} " in lines["chosen"]
    assert f"split_k={first.split_k}" in lines["chosen"]
    assert second.name in lines["runners-up"]
    assert "bound by memory" in lines["roofline"]


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80", "sim:gfx942"])
def test_the_figures_that_are_shown_are_those_that_rank(target):
    weight = tw.Quantized(np.zeros((1024, 2048), np.uint8), np.ones((1024, 128), np.uint8), (1, 32))
    a, b = np.ones((1, 4096), np.float16), weight.T
    listed = [each.seconds for each in tw.instances(a, b, target=target)]
    shown = re.findall(r"split_k=\d+ +([\d,.]+) µs", tw.plan(a, b, target=target).explain())
    assert listed == sorted(listed)
    assert shown == [f"{seconds * 1e6:,.1f}" for seconds in listed[:6]]


@pytest.mark.parametrize(
    ("chip", "problem", "family", "splits"),
    [
        ("sm_90", (8192, 8192, 8192, "bf16", "NT"), ("hopper_128x", "hopper_256x"), False),
        ("sm_90", (4, 4096, 4096, "bf16", "NT"), "hopper_sliced", None),
        ("sm_90", (4, 1024, 8192, "bf16", "NT"), "hopper_sliced", True),
        ("sm_90", (576, 768, 44032, "bf16", "NN"), "hopper_sliced_192x128", True),
        ("sm_90", (64, 64, 200_000, "f16", "NT"), "hopper_sliced", True),
        ("sm_90", (4096, 4096, 4096, "f64", "NN"), "hopper_128x", False),
        ("sm_90", (5, 5, 5, "f64", "NN", (100_000,)), "tiny", False),
        ("sm_80", (4096, 4096, 4096, "f16", "NN"), "tiled_128x", False),
        ("avx512", (900, 900, 900, "f32", "NN"), "packed", False),
        ("avx512", (1, 3000, 3000, "f32", "NT"), "dots", False),
        ("avx512", (4, 3000, 3000, "f32", "NN"), "streamed", False),
        ("avx512", (12, 12, 200_000, "f32", "NT"), "dots", True),
        ("avx2", (5, 5, 5, "f64", "NN", (100_000,)), "tiny", False),
        *(("avx512", (side, side, side, "f64", "NN", (2000,)), "tiny", False) for side in (8, 16, 23, 48)),
        ("avx512", (48, 48, 48, "f64", "NN"), "unpacked", False),
    ],
)
def test_each_kind_of_shape_goes_to_its_family(chip, problem, family, splits):
    plan = plan_for(chip, *problem)
    assert plan.choice.name.startswith(family)
    assert splits in (None, plan.choice.split_k > 1)
    assert len(plan.schedule.launches) == 1
