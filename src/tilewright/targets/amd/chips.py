"""AMD's chips and their matrix instructions.

Names and lane layouts are those of AMD's Matrix Instruction Calculator. For what is new in gfx950, they are those
of Composable Kernel. Rates and clocks are nominal: none is measured.
"""

from dataclasses import dataclass, replace
from functools import cache

from tilewright.arrays.dtypes import (
    DType,
    accumulator_for,
    bf16,
    e2m1,
    e2m3,
    e3m2,
    e4m3,
    e4m3fnuz,
    e5m2,
    e5m2fnuz,
    f16,
    f32,
    f64,
    i8,
    tf32,
)
from tilewright.builder.fragments import (
    VECTOR_BYTES,
    LaneLayout,
    MatrixInstruction,
    RepeatedInstruction,
    ScaledInstruction,
    across,
    down,
)
from tilewright.integers import ceil_div
from tilewright.targets.chips import Gpu

SCALED_FORMATS = (e4m3, e5m2, e2m3, e3m2, e2m1)  # in the order in which the scaled instruction numbers them


@dataclass(frozen=True)
class AmdGpu(Gpu):
    fp8: tuple[DType, ...] = ()  # what its instructions take "fp8" and "bf8" to mean, if it has any
    rounds_to_bf16: bool = False  # in one instruction
    paired_cus: bool = False  # two compute units form a workgroup processor, and HIP counts those
    has_scaled_mfma: bool = False

    def widest(self, instruction: MatrixInstruction, depth: int, *, may_repeat: bool) -> MatrixInstruction:
        """LDS is at its fastest where each lane reads 16 bytes, and most of CDNA's instructions take fewer."""
        alike = (each for each in self.instructions if each.operands == instruction.operands and depth % each.k == 0)
        deepest = max(alike, key=lambda each: each.k, default=instruction)
        return _repeated(deepest) if may_repeat and self.buffer_loads else deepest

    def scaled_instruction_for(self, a: DType, b: DType) -> ScaledInstruction | None:
        return _scaled_mfma(a, b) if self.has_scaled_mfma and {a, b} <= {*SCALED_FORMATS} else None

    def with_units(self, reported: int) -> "AmdGpu":
        """The chip of a card, or of one of its partitions, with as many multiprocessors as HIP reports."""
        cus = reported * (2 if self.paired_cus else 1)
        chiplets = min(ceil_div(cus * self.chiplets, self.sms), self.chiplets)
        return replace(self, sms=cus, chiplets=chiplets, bandwidth=self.bandwidth * cus / self.sms)


_ROWS, _COLUMNS = down(1, 2, 4, 8), across(1, 2, 4, 8)


def _instruction(name: str, dtype: DType, a: LaneLayout, c: LaneLayout, rate: int) -> MatrixInstruction:
    """On every AMD chip, B lies as A's transpose."""
    return MatrixInstruction(name, (dtype, dtype), accumulator_for(dtype, dtype), a, a.transposed, c, rate)


def _quarters(run: int) -> LaneLayout:
    """Each quarter of the wave holds all 16 rows of A, over a quarter of the depth."""
    return LaneLayout(_ROWS + across(run, 2 * run), across(1, 2, 4, 8, 16)[: run.bit_length() - 1])


def _mfma(name: str, dtype: DType, depth: int, rate: int) -> MatrixInstruction:
    c = LaneLayout(_COLUMNS + down(1, 2), down(4, 8)) if dtype is f64 else LaneLayout(_COLUMNS + down(4, 8), down(1, 2))
    return _instruction(f"v_mfma_{name}", dtype, _quarters(depth // 4), c, rate)


@cache
def _repeated(part: MatrixInstruction) -> MatrixInstruction:
    if (a := _quarters(VECTOR_BYTES // part.operands[0].size)) == part.a:
        return part
    return RepeatedInstruction(
        part.name, part.operands, part.accumulator, a, a.transposed, part.c, part.rate, part=part
    )


@cache
def _scaled_mfma(a: DType, b: DType) -> ScaledInstruction:
    """A lane has 32 neighbours of fp6 or fp4, but two runs of 16 in fp8. Its scale is always that of the former."""
    of_bytes, is_fp8 = (
        LaneLayout(_ROWS + across(16, 32), across(1, 2, 4, 8, 64)),
        (a in (e4m3, e5m2), b in (e4m3, e5m2)),
    )
    left, right = (of_bytes if each else _quarters(32) for each in is_fp8)
    c, scales = LaneLayout(_COLUMNS + down(4, 8), down(1, 2)), LaneLayout(_quarters(32).lane_steps, ())
    name, rate = "v_mfma_scale_f32_16x16x128_f8f6f4", 4096 if any(is_fp8) else 8192
    return ScaledInstruction(name, (a, b), f32, left, right.transposed, c, rate, scales=scales)


def _wmma3(name: str, dtype: DType, rate: int) -> MatrixInstruction:
    """Both halves of the wave hold all of A, and they take the rows of C in turn."""
    a, c = LaneLayout(_ROWS + across(0), _COLUMNS), LaneLayout(_COLUMNS + down(1), down(2, 4, 8))
    return _instruction(f"v_wmma_{name}", dtype, a, c, rate)


def _wmma4(name: str, dtype: DType, rate: int) -> MatrixInstruction:
    """The halves of the wave take A's rows in turn, eight bytes at a time. Each has eight whole rows of C."""
    half, registers = (across(4), across(1, 2, 8)) if dtype.size == 2 else (across(8), across(1, 2, 4))
    a, c = LaneLayout(_ROWS + half, registers), LaneLayout(_COLUMNS + down(8), down(1, 2, 4))
    return _instruction(f"v_wmma_{name}", dtype, a, c, rate)


_CDNA1 = AmdGpu(
    "gfx908",
    wave_size=64,
    instructions=(
        _mfma("f32_16x16x16f16", f16, 16, 512),
        _mfma("f32_16x16x8bf16", bf16, 8, 256),
        _mfma("f32_16x16x4f32", f32, 4, 128),
        _mfma("i32_16x16x16i8", i8, 16, 512),
    ),
    sms=120,
    shared_bytes=64 << 10,
    registers=131072,
    clock=1.5e9,
    bandwidth=1.0e12,
    fma_rate=64,
)
_CDNA2 = replace(
    _CDNA1,
    name="gfx90a",
    instructions=(
        _mfma("f32_16x16x16f16", f16, 16, 512),
        _mfma("f32_16x16x16bf16_1k", bf16, 16, 512),
        _mfma("f32_16x16x4f32", f32, 4, 128),
        _mfma("f64_16x16x4f64", f64, 4, 128),
        _mfma("i32_16x16x16i8", i8, 16, 512),
    ),
    sms=110,
    clock=1.7e9,
    bandwidth=1.3e12,
    flushes_subnormals=True,
    buffer_loads=True,
)
_BOTH_CDNA3_AND_4 = (
    _mfma("f32_16x16x16_f16", f16, 16, 1024),
    _mfma("f32_16x16x16_bf16", bf16, 16, 1024),
    _mfma("f32_16x16x4_f32", f32, 4, 128),
    _mfma("i32_16x16x32_i8", i8, 32, 2048),
)
_CDNA3 = replace(
    _CDNA1,
    name="gfx942",
    instructions=(
        *_BOTH_CDNA3_AND_4,
        _mfma("f64_16x16x4_f64", f64, 4, 128),
        _mfma("f32_16x16x32_fp8_fp8", e4m3fnuz, 32, 2048),
        _mfma("f32_16x16x8_xf32", tf32, 8, 512),
    ),
    sms=304,
    clock=2.1e9,
    bandwidth=4.0e12,
    chiplets=8,
    buffer_loads=True,
    fp8=(e4m3fnuz, e5m2fnuz),
)
_CDNA4 = replace(
    _CDNA3,
    name="gfx950",
    instructions=(
        *_BOTH_CDNA3_AND_4,
        _mfma("f64_16x16x4_f64", f64, 4, 64),
        _mfma("f32_16x16x32_fp8_fp8", e4m3, 32, 2048),
        _mfma("f32_16x16x32_f16", f16, 32, 2048),
        _mfma("f32_16x16x32_bf16", bf16, 32, 2048),
        _mfma("i32_16x16x64_i8", i8, 64, 4096),
    ),
    sms=256,
    shared_bytes=160 << 10,
    clock=2.2e9,
    bandwidth=6.0e12,
    fp8=(e4m3, e5m2),
    rounds_to_bf16=True,
    direct_loads=True,
    has_scaled_mfma=True,
)
_RDNA3 = AmdGpu(
    "gfx1100",
    wave_size=32,
    instructions=(
        _wmma3("f32_16x16x16_f16", f16, 256),
        _wmma3("f32_16x16x16_bf16", bf16, 256),
        _wmma3("i32_16x16x16_iu8", i8, 256),
    ),
    sms=96,
    shared_bytes=64 << 10,
    registers=98304,
    clock=2.3e9,
    bandwidth=0.85e12,
    fma_rate=64,
    paired_cus=True,
)
_RDNA4 = replace(
    _RDNA3,
    name="gfx1201",
    instructions=(
        _wmma4("f32_16x16x16_f16", f16, 512),
        _wmma4("f32_16x16x16_bf16", bf16, 512),
        _wmma4("f32_16x16x16_fp8_fp8", e4m3, 1024),
        _wmma4("i32_16x16x16_iu8", i8, 1024),
    ),
    sms=64,
    clock=2.5e9,
    bandwidth=0.58e12,
    fp8=(e4m3, e5m2),
)
# The calculator does not cover this chip's matrix instructions, so it gets plain FMAs, and the least LDS of any chip.
_UNCHARTED = replace(
    _CDNA1, name="gfx1250", wave_size=32, instructions=(), sms=256, clock=2.2e9, bandwidth=6.0e12, rounds_to_bf16=True
)

AMD_CHIPS = {chip.name: chip for chip in (_CDNA1, _CDNA2, _CDNA3, _CDNA4, _RDNA3, _RDNA4, _UNCHARTED)}

# These have the instructions of a chip above. The smaller ones have two thirds of its registers.
_SMALL_RDNA3 = replace(_RDNA3, registers=65536)
AMD_RELATIVES = {
    chip.name: chip
    for chip in (
        replace(_RDNA3, name="gfx1101", sms=60, bandwidth=0.55e12),
        replace(_SMALL_RDNA3, name="gfx1102", sms=32, bandwidth=0.26e12),
        replace(_SMALL_RDNA3, name="gfx1103", sms=12, bandwidth=0.08e12),
        replace(_SMALL_RDNA3, name="gfx1150", sms=16, bandwidth=0.1e12),
        replace(_RDNA3, name="gfx1151", sms=40, bandwidth=0.22e12),
        replace(_SMALL_RDNA3, name="gfx1152", sms=8, bandwidth=0.08e12),
        replace(_SMALL_RDNA3, name="gfx1153", sms=4, bandwidth=0.08e12),
        replace(_RDNA4, name="gfx1200", sms=32, bandwidth=0.29e12),
    )
}


def chip_named(name: str) -> AmdGpu:
    """Takes HIP's spelling too, such as 'gfx90a:sramecc+:xnack-'. Our code objects suit either setting of both."""
    known, processor = AMD_CHIPS | AMD_RELATIVES, name.partition(":")[0]
    if processor not in known:
        ordered = sorted(known, key=lambda each: (len(each), each))
        raise ValueError(f"Tilewright has no kernels for the AMD chip {processor}: it knows {', '.join(ordered)}")
    return known[processor]
