"""The main loop of the large bf16 tile, as a kernel engineer would read it."""

import os
from collections import Counter

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli.self_test.site import Site
from tilewright.targets import running_target
from tilewright.targets.amd.main_loop import MainLoop

from amd.emulator.gpu import accessed_bytes
from support import LAYOUTS, bf16, factors, plan_for, small_integers, widened

# Between them, NT and TN have every loader.
CASES = [(chip, layout) for chip in ("gfx942", "gfx950") for layout in LAYOUTS]
CASES = CASES if os.environ.get("TILEWRIGHT_TEST_ALL") else [each for each in CASES if each[1] in ("NT", "TN")]

# LDS serves a wave in phases, and lanes conflict only within one. These are the runs of four lanes in each phase of a
# wave's first half, as AMD's manual of Composable Kernel and its notes on CDNA 4 give them.
BANKS = {"gfx942": 32, "gfx950": 64}
PHASES = {
    ("gfx942", "ds_read_b128"): [(0, 5), (1, 4), (2, 7), (3, 6)],
    ("gfx942", "ds_write_b128"): [(0, 1), (2, 3), (4, 5), (6, 7)],
    ("gfx950", "ds_read_b128"): [(0, 3, 5, 6), (1, 2, 4, 7)],
    ("gfx950", "ds_read_b64_tr_b16"): [range(8)],  # taken to be those of ds_read_b64
}


def ways(chip, name, addresses):
    """The most different words that one bank is asked for in one phase."""
    words = addresses.reshape(2, 8, 4, 1) // 4 + np.arange(accessed_bytes(name) // 4)
    phases = (np.unique(half[list(runs)]) for half in words for runs in PHASES[chip, name])
    return max(max(Counter(each % BANKS[chip]).values()) for each in phases)


def large(chip, layout):
    return plan_for(chip, 8192, 8192, 8192, "bf16", layout)


@pytest.mark.parametrize(("chip", "layout"), CASES)
def test_it_has_no_scratch_no_copies_no_early_wait_and_few_other_instructions(chip, layout):
    loop = MainLoop.of(text := large(chip, layout).assembly())
    assert text.endswith(" 0 bytes of scratch\n")
    assert (loop.counts["scratch"], loop.counts["copies"], loop.counts["barriers"]) == (0, 0, 1)
    assert 0 < loop.other_vector <= loop.counts["matrix"]
    assert loop.load_cover >= loop.counts["matrix"] / 2
    assert sum(each.startswith(("s_branch", "s_cbranch")) for each in loop.instructions) == 1
    if chip == "gfx950":
        assert all(each.endswith(" lds") for each in loop.instructions if each.startswith("buffer_load"))
        assert all("16x16x32" in each for each in loop.instructions if each.startswith("v_mfma"))


@pytest.mark.parametrize(("chip", "layout"), CASES)
def test_its_machine_code_is_right_and_has_no_bank_conflict(emulate, emulator, chip, layout):
    since_a_product, in_the_loop = {}, []

    def observe(wave, step):
        """The epilogue's accesses are those that no matrix instruction follows."""
        if step.name.startswith("ds_"):
            offset = step.instruction.offset1 << 8 | step.instruction.offset0
            since_a_product.setdefault(wave, []).append((step.name, wave.rows(step.instruction.addr)[0] + offset))
        elif step.name.startswith("v_mfma"):
            in_the_loop.extend(since_a_product.pop(wave, []))

    emulate(chip)
    emulator.observers.append(observe)
    site, (a, b) = Site(running_target("hip:0")), factors(232, 248, 72, bf16, layout, fill=small_integers)
    out = site.put(np.full((232, 248), np.nan, np.float32))
    tw.matmul(site.put(a), site.put(b), out=out, instance=large(chip, layout).choice.name, split_k=1)
    np.testing.assert_array_equal(site.get(out), widened(a) @ widened(b))
    assert {ways(chip, *access) for access in in_the_loop} == {1}


@pytest.mark.parametrize("chip", BANKS)
def test_the_rule_finds_the_conflicts_of_lines_that_are_not_swizzled(chip):
    lanes = np.arange(64)
    assert ways(chip, "ds_read_b128", lanes % 16 * 64 + lanes // 16 * 16) == 2


def test_the_report_counts_each_kind_and_finds_a_wait_that_drains():
    text = """
        v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], 0
    .LBB0_1: ; =>This Inner Loop Header: Depth=1
        s_barrier
        global_load_dword v0, v[2:3], off
        v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
        global_load_dword v1, v[2:3], off
        s_waitcnt vmcnt(1) ; for the first
        s_cbranch_execz .LBB0_3
    ; %bb.2: ; in Loop: Header=BB0_1 Depth=1
        v_accvgpr_read_b32 v4, a0
        scratch_store_dword off, v4, off
        ds_write_b32 v5, v0
    .LBB0_3: ; in Loop: Header=BB0_1 Depth=1
        v_add_u32_e32 v5, 4, v5
        v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
        s_cbranch_scc1 .LBB0_1
    ; %bb.4:
        s_endpgm
    """
    assert MainLoop.of(text.replace(" " * 8, "\t").replace(" " * 4, "")).report() == [
        "main loop: 2 matrix instructions, 2 scalar, 6 other vector, 3.00 for each matrix instruction",
        "other vector: 1 arithmetic, 1 LDS, 2 global, 1 copies between register files, 1 scratch",
        "waits: 1 for counters, 1 at barriers; a global load has at least 1 matrix instructions to arrive in",
    ]
