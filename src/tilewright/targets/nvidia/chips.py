"""NVIDIA's chips and their matrix instructions."""

from dataclasses import replace
from itertools import product

from tilewright.arrays.dtypes import DType, accumulator_for, bf16, e4m3, e5m2, f16, f64, i8, tf32
from tilewright.builder.fragments import LaneLayout, MatrixInstruction, across, down
from tilewright.targets.chips import Gpu

# Lanes stand in eight rows of four, and each holds one, two or four neighbours.
_SINGLES, _PAIRS, _FOURS = (across(run, 2 * run) + down(1, 2, 4) for run in (1, 2, 4))

ACCUMULATOR_16X8 = LaneLayout(_PAIRS, across(1) + down(8))
# A and the transpose of B, by the bytes of an element
_WIDE = LaneLayout(_SINGLES, down(8) + across(4)), LaneLayout(_SINGLES, across(4))
OPERAND_LAYOUTS = {
    1: (LaneLayout(_FOURS, across(1, 2) + down(8) + across(16)), LaneLayout(_FOURS, across(1, 2, 16))),
    2: (LaneLayout(_PAIRS, across(1) + down(8) + across(8)), LaneLayout(_PAIRS, across(1, 8))),
    4: _WIDE,
    8: _WIDE,
}


def ptx_type(dtype: DType) -> str:
    return f"s{dtype.bits}" if dtype.kind == "int" else dtype.name


def _mma(a: DType, b: DType, rate: int, layouts: tuple[LaneLayout, ...] = ()) -> MatrixInstruction:
    (left, right, c), sums = layouts or (*OPERAND_LAYOUTS[a.size], ACCUMULATOR_16X8), accumulator_for(a, b)
    name = "m{}n8k{}.row.col.".format(*left.shape) + ".".join(map(ptx_type, (sums, a, b, sums)))
    return MatrixInstruction(name, (a, b), sums, left, right.transposed, c, rate)


def _instructions(rate: int, *, fp8: bool = False) -> tuple[MatrixInstruction, ...]:
    """`rate` is that of 16-bit operands."""
    pairs = [(each, each) for each in (f16, bf16, tf32, i8)] + list(product((e4m3, e5m2), repeat=2)) * fp8
    return tuple(_mma(a, b, 2 * rate // a.size) for a, b in pairs)


_AMPERE_F64 = _mma(f64, f64, 64, (LaneLayout(_SINGLES, ()), LaneLayout(_SINGLES, ()), LaneLayout(_PAIRS, across(1))))
HOPPER_F64 = _mma(f64, f64, 128)
_AMPERE = Gpu(
    "sm_80",
    wave_size=32,
    instructions=(*_instructions(1024), _AMPERE_F64),
    sms=108,
    shared_bytes=163 << 10,
    registers=65536,
    clock=1.4e9,
    bandwidth=1.7e12,
    fma_rate=64,
    async_copy=True,
    block_loads=True,
    pair_types=(f16, bf16),
    splits_f32=True,
)
_CONSUMER = replace(_AMPERE, instructions=_instructions(256), splits_f32=False, shared_bytes=99 << 10, fma_rate=128)
_ADA = replace(_CONSUMER, name="sm_89", instructions=_instructions(256, fp8=True), converts_fp8=True)
_HOPPER = replace(
    _AMPERE,
    name="sm_90",
    # mma.sync reaches five eighths of wgmma's rate. Its fp8 is emulated here, at no more than f16's.
    instructions=(*_instructions(1280), HOPPER_F64),
    sms=132,
    shared_bytes=227 << 10,
    clock=1.7e9,
    bandwidth=3.05e12,
    fma_rate=128,
    converts_fp8=True,
    max_cluster=8,
    gpcs=(18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2),
    hopper=True,
)

# A device that is present overrides the SMs, the shared memory and the bandwidth with its own.
NVIDIA_CHIPS = {
    chip.name: chip
    for chip in (
        _AMPERE,
        replace(_CONSUMER, name="sm_86", sms=82, clock=1.7e9, bandwidth=0.85e12),
        replace(_ADA, sms=128, clock=2.5e9, bandwidth=0.9e12),
        _HOPPER,
    )
}


def chip_for(capability: int, ptx_version: int) -> Gpu:
    """Chips that the table lacks run earlier PTX, which the driver compiles forward."""
    chip = NVIDIA_CHIPS.get(f"sm_{capability}", _AMPERE if capability < 120 else NVIDIA_CHIPS["sm_89"])
    if chip.name == "sm_89" and ptx_version < 84:  # which has no fp8 for this chip
        return replace(chip, instructions=_CONSUMER.instructions, converts_fp8=False)
    return chip
