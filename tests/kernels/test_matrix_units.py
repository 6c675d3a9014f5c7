"""The matrix units of CPUs: Arm's as machine code under qemu, and AMX where there is one, and through a stand-in."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays import dtypes
from tilewright.targets.host.chips import CPUS
from tilewright.targets.host.matrix_units import AMX, Amx
from tilewright.targets.host.target import HostTarget, runnable_chips

from arm.qemu import Qemu
from support import assert_product, bf16, f32, factors, i8, i32, normal, plan_for, poisoned, widened


def flushed(x):
    return x.k.select(abs(x) < 2.0**-126, 0, x)


class PlayedAmx(Amx):
    """Each instruction as Intel's manual has it, on registers in memory. Their shapes come from the configuration."""

    def instruction(self, k, name, *operands):
        if name == "ldtilecfg":
            k.tiles, k.palette = k.shared("tiles", dtypes.u32, 8 * 256), operands[0]
        elif name == "tilerelease":
            k.palette.store(k.constant(0, dtypes.u8, 64))
        else:
            self._on_tile(k, name, *operands)

    def _on_tile(self, k, name, tile, *others):
        is_whole = (k.palette.load() == 1) & ((k.palette.cast(dtypes.u16) + 8 + tile).load() == 64)
        for row in k.range(0, k.select(is_whole, k.index((k.palette + 48 + tile).load()), 0)):
            line = k.tiles + 256 * tile + 16 * row
            if name == "tilezero":
                line.store(k.constant(0, dtypes.u32, 16))
            elif name.startswith("tdp"):
                self._dot(line.cast(self.sums), k.tiles + 256 * others[0] + 16 * row, k.tiles + 256 * others[1])
            else:
                memory = (others[0].cast(dtypes.u8) + row * others[1]).cast(dtypes.u32)
                memory.store(line.load(16)) if name == "tilestored64" else line.store(memory.load(16))

    def _dot(self, sums, left, rights):
        k, depth, settled = sums.k, 4 // self.operand.size, flushed if self.sums.is_float else lambda x: x
        for step in k.range(0, 16):
            a, b = (
                settled(x.bitcast(self.operand).to(self.sums))
                for x in ((left + step).load(), (rights + 16 * step).load(16))
            )
            for place in range(depth):
                sums.store(settled(k.fma(a[place], b[place::depth], sums.load(16))))


@pytest.fixture(scope="module", params=["played amx", "amx", "mmla"])
def options(request):
    if request.param == "mmla":
        return {"target": Qemu(CPUS["neon_mmla"], "max"), "instance": "mmla_8x12"}
    if request.param == "amx":
        if runnable_chips()[0].name != "amx":
            pytest.skip("this processor has no AMX")
        return {"target": "cpu:amx", "instance": "amx_32x32"}
    units = tuple(PlayedAmx(each.operand, each.intrinsic) for each in AMX)
    chip = replace(runnable_chips()[0], name="played", vector_bytes=64, dots=(), matrix_units=units)
    return {"target": HostTarget(chip), "instance": "amx_32x32"}


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_int8_is_exact_on_any_edge(options, layout):
    for sizes, split_k in (((33, 70, 1101), 1), ((1, 5, 3), 1), ((530, 13, 130), 2)):
        a, b = factors(*sizes, i8, layout)
        a[0], b[:, 0] = -128, -128
        out = tw.matmul(a, b, out=poisoned(sizes[:2], i32), split_k=split_k, **options)
        np.testing.assert_array_equal(out, widened(a) @ widened(b))


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_bf16_takes_nothing_from_beyond_k_and_keeps_subnormals(options, layout):
    a, b = factors(37, 45, 550, bf16, layout)
    a[:, -1] = b[-1] = np.nan
    tw.matmul(a, b, out=poisoned((37, 45), f32), **options)  # which leaves NaN in the panels
    a, b = a[:, :-1], b[:-1]
    assert_product(tw.matmul(a, b, out=poisoned((37, 45), f32), **options), a, b)
    a[35], b[:, 40] = 0, 0
    a[35, 300:332], b[300:332, 40] = 2.0**-130, 2.0**120
    out = tw.matmul(a, b, out=poisoned((37, 45), f32), **options)
    assert out[35, 40] == 2.0**-5
    assert_product(out[:35, :40], a[:35], b[:, :40])


def test_quantised_weights_are_rounded_once_to_bf16(options):
    x, q = normal((9, 256), bf16), tw.quantize(normal((40, 256), f32), "i4", block=(1, 32), scale_dtype="bf16")
    out = tw.matmul(x, q.T, out=poisoned((9, 40), f32), **options)
    assert_product(out, x, q.dequantize(f32).astype(bf16).T)


@pytest.mark.parametrize("chip", ["amx", "neon_mmla"])
def test_other_types_get_the_blocks_that_they_have_without_the_unit(chip):
    plans = [plan_for(each, 512, 512, 1600, f32, "TN") for each in (chip, CPUS[chip].extends)]
    assert plans[0].schedule.launches[0].arguments == plans[1].schedule.launches[0].arguments
    assert "fm" in plans[0].assembly()


@pytest.mark.parametrize(
    ("chip", "dtype", "instruction", "count"),
    [("amx", "bf16", "tdpbf16ps", 4), ("amx", "i8", "tdpbssd", 4), ("neon_mmla", "bf16", "bfmmla", 24)],
)
def test_a_large_product_gets_the_unit_and_its_loop_does_not_spill(chip, dtype, instruction, count):
    blocks = re.split(r"^\.LBB.*$", plan_for(chip, 900, 900, 900, dtype, "NT").assembly(), flags=re.MULTILINE)
    loop = max(blocks, key=lambda block: block.count(instruction))
    assert loop.count(instruction) == count
    assert not re.search(r"q\d+, \[sp", loop.rpartition(instruction)[0])
