"""The chips' data, against AMD's calculator and against what LLVM makes of it."""

import csv
import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.dtypes import i32
from tilewright.kernels.gpu.raster import locate_tile
from tilewright.kernels.gpu.scheduler import Grid, SplitKScheduler
from tilewright.targets import GPUS, assembling_target
from tilewright.targets.amd.chips import AMD_CHIPS, AMD_RELATIVES, chip_named
from tilewright.targets.launch import KernelSpec

from support import factors, i8, launch, plan_for, small_integers, widened

FAMILIES = {"gfx908": "cdna1", "gfx90a": "cdna2", "gfx942": "cdna3", "gfx950": "cdna3"}
FAMILIES |= {"gfx1100": "rdna3", "gfx1201": "rdna4"}
NEW_IN_GFX950 = ("v_mfma_f32_16x16x32_f16", "v_mfma_f32_16x16x32_bf16", "v_mfma_i32_16x16x64_i8")


@pytest.mark.parametrize("chip", AMD_CHIPS.values(), ids=AMD_CHIPS)
def test_lane_layouts_are_those_of_amds_calculator(test_data, chip):
    with open(test_data / "amd_lane_layouts.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["family"] == FAMILIES.get(chip.name)]
    for instruction in chip.instructions:
        if instruction.name in NEW_IN_GFX950:  # the emulator, and tables of Composable Kernel, check those
            continue
        theirs = {
            (row["matrix"], int(row["lane"])): row["elements"] for row in rows if row["instruction"] == instruction.name
        }
        ours = {
            (matrix, lane): " ".join(f"{row}:{column}" for row, column in layout.held(lane))
            for matrix, layout in (("A", instruction.a), ("B", instruction.b), ("D", instruction.c))
            for lane in range(chip.wave_size)
        }
        assert ours == theirs, instruction.name


def one_of_each(k, instructions):
    for number, mma in enumerate(instructions):
        a, b, c = (
            k.pointer(f"{name}{number}", dtype, writable=True) + k.lane * len(layout.registers)
            for name, dtype, layout in zip("abc", (*mma.operands, mma.accumulator), (mma.a, mma.b, mma.c), strict=True)
        )
        c.store(mma(a.load(len(mma.a.registers)), b.load(len(mma.b.registers)), c.load(len(mma.c.registers))))


@pytest.mark.parametrize("name", [*AMD_CHIPS, *AMD_RELATIVES])
def test_llvm_emits_the_instructions_whose_layouts_we_hold(name):
    target = assembling_target(name)
    text = target.assembly(KernelSpec(one_of_each, (target.chip.instructions,), target.chip.wave_size))
    emitted = re.findall(r"^\t(v_(?:mfma|wmma)\w+)(.*)", text, re.MULTILINE)
    assert sorted(name for name, _ in emitted) == sorted(each.name for each in target.chip.instructions)
    for instruction, operands in emitted:  # int8 is signed and wraps, and no lane reads another's operands
        assert re.findall(r" ([a-z_]{4,}\S*)", operands) == ["neg_lo:[1,1,0]"] * instruction.endswith("iu8")


@pytest.mark.parametrize(
    ("chip", "dtype", "math", "instruction"),
    [
        ("gfx908", "f64", "default", "fma_f64"),
        ("gfx90a", "bf16", "fast", "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx90a", "f16", "default", "v_mfma_f32_16x16x4f32"),  # which keeps subnormals
        ("gfx90a", "i8", "ieee", "v_mfma_i32_16x16x16i8"),
        ("gfx942", "f32", "tf32", "v_mfma_f32_16x16x8_xf32"),
        ("gfx950", "f32", "tf32", "v_mfma_f32_16x16x4_f32"),
        ("gfx942", "e4m3fnuz", "default", "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx942", "e4m3", "default", "v_mfma_f32_16x16x16_f16"),
        ("gfx950", "e4m3", "default", "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx950", "e4m3fnuz", "default", "v_mfma_f32_16x16x32_f16"),
        ("gfx950", "i8", "default", "v_mfma_i32_16x16x64_i8"),
        ("gfx950", "f32", "bf16", "v_mfma_f32_16x16x16_bf16"),  # the shortest steps hold only 16 of f32
        ("gfx1100", "f32", "default", "fma_f32"),
        ("gfx1201", "e4m3", "default", "v_wmma_f32_16x16x16_fp8_fp8"),
        ("gfx1250", "f16", "default", "fma_f32"),
        ("gfx1250", "i8", "default", "fma_i32"),
    ],
)
def test_each_type_takes_what_its_chip_has(chip, dtype, math, instruction):
    (launch,) = plan_for(chip, 512, 512, 512, dtype, math=math).schedule.launches
    assert launch.kernel.facts[1].atom.instruction.name.startswith(instruction)


@pytest.mark.parametrize(("dtype", "formats"), [("e4m3", ""), ("e3m2", " cbsz:3 blgp:3"), ("e2m1", " cbsz:4 blgp:4")])
def test_large_products_of_small_floats_take_gfx950s_scaled_instruction(dtype, formats):
    text = plan_for("gfx950", 4096, 4096, 4096, dtype, "NT").assembly()
    assert set(re.findall(r"\t(v_mfma\w+).*\](.*)", text)) == {("v_mfma_scale_f32_16x16x128_f8f6f4", formats)}


@pytest.mark.parametrize("name", ["gfx908", "gfx90a", "gfx950", "gfx1201"])
def test_every_instruction_multiplies_in_the_simulator(name):
    """The chips that are missing here are backends of the whole suite."""
    for turn, instruction in enumerate(AMD_CHIPS[name].instructions):
        dtype = instruction.operands[0].numpy
        a, b = factors(20, 24, 40, dtype, ["NT", "TN"][turn % 2], fill=small_integers)
        options = {"out_dtype": instruction.accumulator.name, "instance": "tiled_32x32x64B_w2x2x1"}
        np.testing.assert_array_equal(tw.matmul(a, b, target=f"sim:{name}", **options), widened(a) @ widened(b))


@pytest.mark.parametrize("name", AMD_RELATIVES)
def test_every_chip_has_a_simulator(name):
    a, b = factors(5, 7, 16, np.float16, "NT", fill=small_integers)
    np.testing.assert_array_equal(tw.matmul(a, b, target=f"sim:{name}"), widened(a) @ widened(b))


def test_int8_on_plain_multiplications_is_exact_past_the_range_of_f32():
    a = np.full((2, 1101), -127, i8)
    assert tw.matmul(a, a.T, target="sim:gfx1250").tolist() == [[127 * 127 * 1101] * 2] * 2


def corners(k, chiplets):
    work = SplitKScheduler(k, plan_for("gfx942", 1, 1, 1, "bf16").problem.form, (128, 128), chiplets)
    _, row, column = locate_tile(work.number)
    (k.pointer("out", i32, writable=True) + 3 * k.group).store(k.vector([work.part, row, column]))


def assigned(m, n, parts, chiplets):
    """The slice, row and column of each workgroup."""
    chip = replace(GPUS["gfx942"], chiplets=chiplets)
    problem = plan_for("gfx942", m, n, 64, "bf16", "NT").problem
    grid = Grid.of(problem, chip, (128, 128, 1), parts)
    out = np.zeros((grid.groups, 3), np.int32)
    launch("sim:gfx942", lambda k: corners(k, chiplets), 1, len(out), out=out, **grid.arguments)
    return out


@pytest.mark.parametrize(("m", "n", "parts"), [(1, 1, 1), (300, 100, 2), (1300, 900, 1), (2100, 300, 3)])
@pytest.mark.parametrize("chiplets", [6, 8])
def test_chiplets_cover_each_slice_of_each_tile_once(m, n, parts, chiplets):
    assert sorted(assigned(m, n, parts, chiplets).tolist()) == sorted(assigned(m, n, parts, 1).tolist())


def test_the_tiles_that_a_chiplet_has_at_once_share_their_rows_and_columns():
    def panels(chiplets):
        at_once = assigned(8192, 8192, 1, chiplets)[:304]
        return sum(len(set(at_once[chiplet::8, side])) for chiplet in range(8) for side in (1, 2))

    assert panels(8) == 8 * (8 + 5)
    assert panels(1) >= 8 * (2 + 19)


@pytest.mark.parametrize(
    ("name", "reported", "units", "chiplets"),
    [("gfx942:sramecc+:xnack-", 304, 304, 8), ("gfx942", 228, 228, 6), ("gfx942", 38, 38, 1), ("gfx1100", 42, 84, 1)],
)
def test_a_card_has_its_own_count_of_units(name, reported, units, chiplets):
    chip = chip_named(name).with_units(reported)
    assert (chip.sms, chip.chiplets) == (units, chiplets)


def test_an_unknown_chip_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"no kernels for the AMD chip gfx1030: it knows gfx908, gfx90a, .*gfx1250"):
        assembling_target("gfx1030")
