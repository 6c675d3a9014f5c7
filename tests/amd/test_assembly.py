"""What the builder's operations and the matrix kernels become on AMD's chips."""

import os
import re
import struct

import pytest
from typer.testing import CliRunner

from tilewright.arrays.dtypes import bf16, e4m3, e4m3fnuz, e5m2fnuz, f16, f32, f64, i32, i64
from tilewright.builder.values import KernelTypeError
from tilewright.cli import app
from tilewright.kernels import instances_for
from tilewright.targets import assembling_target
from tilewright.targets.amd import linker
from tilewright.targets.amd.chips import AMD_CHIPS
from tilewright.targets.driver import DriverError
from tilewright.targets.launch import KernelSpec

from amd.code_objects import metadata, needs_linker, own_arguments
from support import LAYOUTS, plan_for, weights_plan

EVERYTHING = bool(os.environ.get("TILEWRIGHT_TEST_ALL"))
NO_SCRATCH = " 0 bytes of scratch\n"
HEAVY = {"bias": True, "activation": "gelu"}
KINDS = [("bf16", {}), ("f16", HEAVY), ("i8", {}), ("e4m3", {}), ("f32", {}), ("f64", HEAVY), ("c64", {}), ("c128", {})]


def assembly(chip, body, threads=64):
    return assembling_target(chip).assembly(KernelSpec(body, (), threads)).replace("\t", " ")


def largest(chip, dtype, layout, size, options):
    """The product on the first of the chip's instances that takes it, which needs the most registers."""
    usable = {
        each.name for each in plan_for(chip, size, size, size, dtype, layout, **options).candidates if each.supported
    }
    name = next(each.name for each in instances_for(AMD_CHIPS[chip]) if each.name in usable)
    return plan_for(chip, size, size, size, dtype, layout, instance=name, **options)


@pytest.mark.parametrize(
    ("chip", "scheme", "m"),
    [
        ("gfx942", "int4", 1),
        ("gfx942", "nf4", 512),
        ("gfx950", "mxfp4", 8),
        ("gfx1100", "uint4", 1),
        ("gfx1201", "fp8", 4),
    ],
)
def test_weights_are_decoded_for_the_matrix_unit_in_one_launch_without_scratch(chip, scheme, m):
    plan = weights_plan(chip, scheme, m)
    assert len(plan.schedule.launches) == 1
    assert re.search("v_mfma|v_wmma", text := plan.assembly())
    assert text.endswith(NO_SCRATCH)


@pytest.mark.parametrize(("turn", "chip"), list(enumerate(AMD_CHIPS)))
def test_the_largest_tiles_use_the_matrix_unit_and_wide_loads_and_no_scratch(turn, chip):
    for number, (dtype, options) in enumerate(KINDS if EVERYTHING else [KINDS[turn % 4]]):
        plan = largest(chip, dtype, LAYOUTS[(turn + number) % 4], 4096, options)
        text, instruction = plan.assembly(), plan.schedule.launches[0].kernel.facts[1].atom.instruction
        assert instruction.name in text if instruction.on_matrix_unit else not re.search("v_mfma|v_wmma", text)
        assert re.search(r"(global|buffer)_load_(dwordx4|b128)", text)
        allowed = 20 if (chip, dtype) == ("gfx1201", "e4m3") else 0  # it keeps four registers there over its main loop
        assert int(re.search(r"(\d+) bytes of scratch$", text)[1]) <= allowed
        assert "files, 0 scratch" in text or not instruction.on_matrix_unit
        assert not re.search(r"s_swappc|flat_load|hidden_", text)


def test_a_tiny_product_keeps_its_sums_in_registers():
    assert (
        plan_for("gfx1201", 13, 13, 13, "c128", batch=(10_000,), instance="tiny_56KiB").assembly().endswith(NO_SCRATCH)
    )


def mixed_arguments(k):
    total = k.argument("first", i32).to(f64) + k.argument("wide", i64).to(f64) + k.argument("narrow", f32).to(f64)
    k.pointer("out", f64, writable=True).store(total + k.argument("last", i32).to(f64) + k.groups.to(f64))


@needs_linker
@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_the_code_object_has_each_argument_where_the_launcher_packs_it(chip):
    binary = assembling_target(chip).binary(KernelSpec(mixed_arguments, (), 128))
    kernel = metadata(binary.code)
    listed = [(each[".name"], each[".offset"], each[".size"]) for each in own_arguments(kernel)]
    assert listed == [(name, offset, struct.calcsize(code)) for name, code, offset in binary.parameters]
    assert [offset for _, offset, _ in listed] == [0, 8, 16, 24, 32]
    assert (kernel[".args"][5][".value_kind"], kernel[".args"][5][".offset"]) == ("hidden_block_count_x", 40)
    assert (kernel["target"], kernel[".max_flat_workgroup_size"]) == (chip, 128)


def test_arguments_are_read_from_those_offsets():
    text = assembly("gfx942", lambda k: k.pointer("out", i32, writable=True).store(k.groups))
    assert re.search(r"s_load_dword s\d+, s\[0:1\], 0x8", text)


def staged(k):
    with k.shared_scope():
        (k.shared("first", f32, 1000) + k.thread).store(1.0)
        k.barrier()
    k.pointer("out", f32, writable=True).store((k.shared("second", f32, 300) + (k.thread ^ 64)).load())


@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_a_barrier_waits_for_the_stores_to_lds_before_it(chip):
    text = assembly(chip, staged, 256)
    assert re.search(r"(?s)ds_(write|store)_b32.*(lgkmcnt\(0\)|dscnt 0x0).*s_barrier.*ds_(read|load)_b32", text)
    assert "4000 bytes of LDS" in text


def test_an_atomic_writes_back_and_invalidates_a_chiplets_cache():
    text = assembly("gfx942", lambda k: k.pointer("counter", i32, writable=True).atomic_add(1))
    assert re.search(r"(?s)buffer_wbl2 sc1\n.*global_atomic_add.*buffer_inv sc1\n", text)


def test_a_branch_on_the_wave_jumps_since_matrix_instructions_ignore_the_mask():
    def body(k):
        with k.when(k.wave == 1):
            (k.pointer("out", i32, writable=True) + k.thread).store(k.lane)

    text = assembly("gfx942", body, 256)
    assert "s_cbranch_scc" in text
    assert "saveexec" not in text


def mapping(dtype, width, function):
    def body(k):
        result = function((k.pointer("x", dtype) + k.thread * width).load(width))
        (k.pointer("y", result.dtype, writable=True) + k.thread * width).store(result)

    return body


@pytest.mark.parametrize(
    ("chip", "dtype", "width", "function", "expected"),
    [
        ("gfx942", f32, 1, lambda x: x.k.machine.exchange(x, 4), r"ds_swizzle_b32 .*SWAP,4"),
        ("gfx1100", f32, 1, lambda x: x.k.machine.exchange(x, 16), r"ds_swizzle_b32 .*SWAP,16"),
        (
            "gfx942",
            f64,
            1,
            lambda x: x.k.machine.exchange(x, 32),
            r"(?s)v_xor_b32_e32 v\d+, 0x80.*(ds_bpermute_b32.*){2}",
        ),
        ("gfx942", f32, 1, lambda x: x.k.machine.any_lane(x > 0).to(i32), r"s_cmp_lg_u64 vcc, 0"),
        ("gfx1201", f32, 1, lambda x: x.k.machine.any_lane(x > 0).to(i32), r"s_cmp_lg_u32 vcc_lo, 0"),
        ("gfx90a", f32, 2, lambda x: x.k.fma(x, x, x), "v_pk_fma_f32"),
        ("gfx908", f16, 2, lambda x: x.k.machine.on_pairs("fma", x, x, x), "v_pk_fma_f16"),
        ("gfx1100", f16, 2, lambda x: x.k.machine.on_pairs("mul", x, x), "v_pk_mul_f16"),
        ("gfx950", f32, 2, lambda x: x.to(bf16), "v_cvt_pk_bf16_f32"),
        ("gfx942", e4m3fnuz, 4, lambda x: x.to(f32), r"(?s)v_cvt_pk_f32_fp8.*WORD_1"),
        ("gfx942", e5m2fnuz, 1, lambda x: x.to(f32), "v_cvt_pk_f32_bf8"),
        ("gfx1201", e4m3, 3, lambda x: x.to(f32), "v_cvt_pk_f32_fp8"),
        ("gfx942", e4m3, 4, lambda x: x.to(f32), r"(?s)\A(?!.*_fp8)"),  # its instruction would read FNUZ
        ("gfx950", e4m3fnuz, 4, lambda x: x.to(f32), r"(?s)\A(?!.*_fp8)"),
        ("gfx1100", f32, 1, lambda x: x.k.machine.estimate("exp2", x), "v_exp_f32"),
    ],
)
def test_operations_become_the_chips_own_instructions(chip, dtype, width, function, expected):
    assert re.search(expected, assembly(chip, mapping(dtype, width, function)))


def test_an_instruction_that_the_chip_lacks_is_refused_before_llvm_sees_it():
    xf32 = next(each for each in AMD_CHIPS["gfx942"].instructions if each.name.endswith("xf32"))

    def body(k):
        xf32(*[k.constant(0, xf32.operands[0], 2)] * 2, k.constant(0, f32, 4))

    with pytest.raises(KernelTypeError, match="gfx950 does not have the matrix instruction v_mfma_f32_16x16x8_xf32"):
        assembly("gfx950", body)


def test_asm_prints_what_a_kernel_takes_up():
    shown = CliRunner().invoke(
        app, ["asm", "--target", "GFX1151", "--dtype", "f16", "-m", "32", "-n", "32", "-k", "32"]
    )
    assert "v_wmma_f32_16x16x16_f16" in shown.stdout
    assert re.search(r"; main loop: \d+ matrix instructions.*\n.*\n; waits: .*\n; occupancy: \d+ waves", shown.stdout)
    assert re.search(r"on gfx1151, .*: \d+ vector registers, \d+ scalar registers, \d+ bytes of LDS", shown.stdout)


def test_rocms_own_linker_comes_first_and_its_complaint_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(linker, "find_spec", lambda name: None)
    with pytest.raises(DriverError, match=r"need ld\.lld: set ROCM_PATH"):
        linker.link(b"")
    for name in ("ld.lld-19", "llvm/bin/ld.lld"):
        (script := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        script.write_text("#!/bin/sh\necho too old >&2; exit 1\n")
        script.chmod(0o755)
        with pytest.raises(DriverError, match=f"{name} could not link a kernel: too old"):
            linker.link(b"")
