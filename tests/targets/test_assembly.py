"""Code for devices that are not here: NVIDIA's through ptxas, and that of every CPU."""

import re
from dataclasses import replace

import pytest

from tilewright.arrays import dtypes
from tilewright.kernels import instances_for, routing
from tilewright.kernels.mirror import mirroring
from tilewright.problem import Triangle
from tilewright.runtime.plan import Plan
from tilewright.targets import GPUS, assembling_target
from tilewright.targets.launch import KernelSpec, Schedule

from ptxas import assembled
from support import FOR_WEIGHTS, LAYOUTS, plan_for, weights_plan

HEAVY = {"bias": True, "activation": "gelu"}


def assemble(plan, folder):
    return assembled(plan.target, (launch.kernel for launch in plan.schedule.launches), folder)


def supported(chip, name, *problem, **options):
    """The product on one instance, or None if that refuses it."""
    listed = plan_for(chip, *problem, **options).candidates
    fits = any(each.name == name and each.supported for each in listed)
    return plan_for(chip, *problem, instance=name, **options) if fits else None


def names(chip, prefix):
    return [
        each.name for each in instances_for(GPUS[chip]) if each.name.startswith(prefix) and "decoding" not in each.name
    ]


KINDS = [
    ("bf16", {}),
    ("e4m3", {}),
    ("f32", {}),
    ("f16", {"out_dtype": "f32", **HEAVY}),
    ("f64", HEAVY),
    ("i8", {}),
    ("c128", {}),
    ("e5m2", {"out_dtype": "e4m3", **HEAVY}),
    ("c64", {}),
    ("f32", {"math": "tf32"}),
]


def in_turn(chip, name, number, size):
    """The instances take turns at the types and layouts, so that each meets each kind of tile."""
    kinds = KINDS[3 * number % len(KINDS) :] + KINDS
    plans = (
        supported(chip, name, size, size, size, dtype, LAYOUTS[(number + turn) % 4], **options)
        for turn, (dtype, options) in enumerate(kinds)
    )
    return next(filter(None, plans), None)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("number", "name"), list(enumerate(names("sm_90", "hopper"))))
def test_hoppers_instances_assemble_without_spills(number, name, tmp_path):
    plan = in_turn("sm_90", name, number, 1024)
    kernels = [each.kernel for each in plan.schedule.launches if each.kernel.name not in ("repack", "fallback_gemm")]
    text = assembled(plan.target, kernels, tmp_path)
    assert ("m16n8k8.row.col.f64" if plan.problem.form.operand.part.size == 8 else "wgmma.mma_async") in text
    assert "cp.async.bulk.tensor" in text


SCHEMES = [("int4", "bf16"), ("uint4", "f16"), ("mxfp4", "bf16"), ("nvfp4", "f16"), ("int8", "bf16"), ("fp8", "bf16")]
DECODING = [each.name for each in instances_for(GPUS["sm_90"]) if each.name.startswith(FOR_WEIGHTS)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("number", "name"), list(enumerate(DECODING)))
def test_the_instances_for_weights_assemble_without_spills(number, name, tmp_path):
    chip = "sm_80" if name.startswith("direct") and number % 2 else "sm_90"
    plans = (weights_plan(chip, scheme, 8, dtype, instance=name) for scheme, dtype in SCHEMES[number % 6 :] + SCHEMES)
    plan = next(x for x in plans if any(each.name == name and each.supported for each in x.candidates))
    assert len(plan.schedule.launches) == 1
    assert ("mma.sync" if name.startswith("direct") else "wgmma.mma_async") in assemble(plan, tmp_path)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("number", "name"), list(enumerate(names("sm_80", "tiled"))))
def test_the_fragment_family_assembles_without_spills(number, name, tmp_path):
    chips = ("sm_80", "sm_90", "sm_89", "sm_80")[number % 3 :]
    plans = [in_turn(chip, name, number + size, size) for chip, size in zip(chips, (512, 511), strict=False)]
    assert any(plans)
    for plan in filter(None, plans):
        assert "mma.sync" in assemble(plan, tmp_path) or plan.problem.form.operand.part.bits >= 32


@pytest.mark.parametrize("dtype", ["f32", "c64"])
def test_a_split_product_has_a_fallback(dtype, tmp_path):
    text = assemble(plan_for("sm_90", 4096, 4096, 4096, dtype), tmp_path)
    assert "f32.bf16.bf16" in text
    assert "entry fallback_gemm" in text


@pytest.mark.parametrize("name", names("sm_90", "tiny"))
@pytest.mark.parametrize(
    "problem", [(4, 4, 4, "f32", "NN"), (23, 23, 23, "f64", "TN"), (16, 16, 16, "f16", "NT"), (1, 1, 100, "f32", "NN")]
)
def test_the_tiny_family_assembles_without_spills(name, problem, tmp_path):
    plan = plan_for("sm_90", *problem, (10_000,), instance=name)
    assert "tiny_gemm" in assemble(plan, tmp_path)


def test_unaligned_operands_are_repacked_for_the_tensor_cores(tmp_path):
    text = assemble(plan_for("sm_90", 4095, 4095, 4095, "bf16"), tmp_path)
    assert "entry repack" in text
    assert "wgmma" in text


@pytest.mark.parametrize("chip", ["sm_86", "sm_89"])
@pytest.mark.parametrize("dtype", ["bf16", "f64"])
def test_consumer_cards_get_kernels_that_fit_them(chip, dtype, tmp_path):
    assert f".target {chip}" in assemble(plan_for(chip, 4096, 4096, 4096, dtype, "NT"), tmp_path)


MULTIPLIES = {"avx512": r"vfmadd\w+ .*zmm", "avx2": r"vfmadd\w+ .*ymm", "sse2": r"mulp[sd]", "neon": r"fmla v\d+"}


PROBLEMS = {
    "packed": (500, 500, 500, "bf16", "NT"),
    "streamed": (4, 900, 900, "f16", "NN"),
    "dots": (1, 900, 900, "f64", "NT"),
    "tiny": (9, 33, 7, "f32", "NN", (99,)),
}


@pytest.mark.parametrize(
    ("chip", "family"), [*zip(MULTIPLIES, PROBLEMS, strict=True), *zip(MULTIPLIES, reversed(PROBLEMS), strict=True)]
)
def test_cpu_kernels_are_vectorised_and_call_no_library(chip, family):
    text = plan_for(chip, *PROBLEMS[family], **HEAVY).assembly().replace("\t", " ")
    assert re.search(MULTIPLIES[chip], text)
    assert not re.search(r"^ (callq?|bl) ", text, re.MULTILINE)


@pytest.mark.parametrize(("dtype", "may_overshoot"), [("bf16", True), ("f32", False), ("f64", False)])
def test_a_triangle_and_its_mirror_image(dtype, may_overshoot, tmp_path):
    whole = plan_for("sm_90", 4096, 4096, 4096, dtype, "NT")
    half = Plan(replace(whole.problem, triangle=Triangle(False, False, may_overshoot)), whole.options, whole.target)
    launches = Schedule.of(half.schedule, mirroring(half.problem.out, whole.target.chip)).launches
    assembled(whole.target, (each.kernel for each in launches), tmp_path)


def test_the_kernels_that_route_tokens(tmp_path):
    target, traffic = assembling_target("sm_90"), routing.Traffic(dtypes.bf16, 8, dtypes.i64, dtypes.f32)
    kernels = [KernelSpec(body, (traffic, 0), 256) for body in (routing.gather_rows, routing.combine_rows)]
    kernels += [KernelSpec(routing.dot_rows, (traffic,), 128), KernelSpec(routing.route_by_expert, (dtypes.i64,), 512)]
    assert "ld.global.v" in assembled(target, kernels, tmp_path)
