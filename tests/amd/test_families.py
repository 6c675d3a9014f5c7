"""Every family on every chip: compiled, linked, loaded and launched through HIP's bindings, and then simulated."""

import os
from contextlib import suppress

import pytest

from tilewright.cli.self_test.checks import CROWDED_SPLIT, checks_for
from tilewright.cli.self_test.comparing import NotHereError, WrongResultError
from tilewright.cli.self_test.site import Site
from tilewright.targets import assembling_target, running_target
from tilewright.targets.amd.chips import AMD_CHIPS

EVERYTHING = bool(os.environ.get("TILEWRIGHT_TEST_ALL"))
# The product that is split is also a skinny one.
FAMILIES = ["Split-K", "Small batched", "Quantise", "Element-wise", "Fused", "Interaction"]
if EVERYTHING:
    FAMILIES = list(dict.fromkeys(each.family for each in checks_for(assembling_target("gfx942"))))
    FAMILIES.remove("Own kernels")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_each_family_links_without_scratch_and_gives_right_results(install, monkeypatch, chip, family):
    """The chips take turns at the family's checks in the self-test."""
    for name, value in {"sizes": (3, 40, 768), "times": 2, "split_k": 3}.items():  # the simulator would take minutes
        monkeypatch.setitem(CROWDED_SPLIT, name, value)
    runtime, target = install(chip, 40), running_target("hip:0")
    checks = [each for each in checks_for(target) if each.family == family]
    for check in checks if EVERYTHING else [checks[list(AMD_CHIPS).index(chip) % len(checks)]]:
        with suppress(NotHereError):  # a tile that is too large for the chip's registers
            check.run(Site(target))
    assert runtime.launched
    assert not any(each[".private_segment_fixed_size"] or each[".uses_dynamic_stack"] for each in runtime.launched)


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_a_users_kernel_links_and_gives_right_results(install, chip):
    """It is traced for one target, so the stand-in cannot pass it on to the simulator."""
    runtime, target = install(chip), running_target("hip:0")
    runtime.simulates, (check,) = False, [each for each in checks_for(target) if each.family == "Own kernels"]
    with suppress(WrongResultError):
        check.run(Site(target))
    assert [each[".private_segment_fixed_size"] for each in runtime.launched] == [0]
    check.run(Site(running_target(f"sim:{chip}")))
