"""What a product costs besides time: compiles and memory."""

import pytest

from tilewright.bench.budgets import planned
from tilewright.targets import assembling_target

from support import plan_for, run_python


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("chip", "dtype", "layout", "axis"),
    [
        *(("sm_90", "bf16", "NT", axis) for axis in "MNK"),
        ("sm_90", "f16", "NN", "N"),  # along which both the tile and the alignment change
        ("sm_90", "f32", "NN", "N"),
        ("sm_90", "f32", "TT", "M"),
        ("sm_90", "i8", "TN", "N"),
        ("sm_80", "bf16", "NN", "N"),
        ("sm_80", "bf16", "TN", "M"),
        *((*each, axis) for each in (("avx512", "f32", "NT"), ("avx2", "f64", "NN")) for axis in "MNK"),
    ],
)
def test_a_sweep_over_one_size_compiles_at_most_16_kernels(chip, dtype, layout, axis, monkeypatch):
    """Hopper is slow to plan for. Its bf16 sweeps, which are far from the budget, skip sizes."""
    step = 4 if (chip, dtype) == ("sm_90", "bf16") else 1  # which still meets every alignment
    monkeypatch.setattr(planned, "_SWEEP", planned._SWEEP[::step])
    assert 1 < planned.compiles(assembling_target(chip), dtype, layout, axis).measured <= 16


@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "avx512"])
def test_products_borrow_at_most_64_mib_and_repack_in_chunks_to_at_most_twice_their_size(chip):
    assert [each for each in planned.memory(assembling_target(chip)) if not each.holds] == []


@pytest.mark.parametrize("chip", ["sm_90", "avx512"])
def test_a_forced_split_past_the_limit_is_refused(chip):
    with pytest.raises(ValueError, match=r"split_k=1000 would need \d+ MiB for partial sums, and the limit is 4096"):
        _ = plan_for(chip, 16384, 16384, 65536, "bf16", split_k=1000).choice


def test_a_shared_operand_is_not_copied():
    for chip in ("sm_90", "avx512"):
        plan = plan_for(chip, 4_000_000, 4, 4, "f32")  # how a batch of 4x4 matrices with one b arrives
        assert plan.choice.name.startswith("tiny")
        assert plan.schedule.workspace_bytes == plan.schedule.counter_bytes == 0


def test_importing_leaves_the_heavy_libraries_alone():
    heavy = {"torch", "jax", "cupy", "cuda", "ml_dtypes", "typer", "rich", "filelock", "llvmlite.binding"}
    assert not heavy & set(run_python("import sys, tilewright; print(*sys.modules)").split())
