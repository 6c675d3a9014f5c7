"""Hopper's own instructions, as typed operations: mbarriers, the tensor memory accelerator (TMA) and wgmma."""

from tilewright.builder.hopper.instructions import WARP, WARPGROUP, WARPS, WGMMA_M, WGMMA_RATE, hopper_of
from tilewright.builder.hopper.tma import MappedTensor, Mbarriers
from tilewright.builder.hopper.wgmma import Accumulator, Descriptor, Left, Narrowing, SwizzledTile

__all__ = [
    "WARP",
    "WARPGROUP",
    "WARPS",
    "WGMMA_M",
    "WGMMA_RATE",
    "Accumulator",
    "Descriptor",
    "Left",
    "MappedTensor",
    "Mbarriers",
    "Narrowing",
    "SwizzledTile",
    "hopper_of",
]
