"""What a device can do, as data."""

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from tilewright.arrays.dtypes import DType, f16
from tilewright.builder import MatrixInstruction
from tilewright.builder.fragments import ScaledInstruction
from tilewright.targets.host.dot_products import DotInstruction
from tilewright.targets.host.matrix_units import MatrixUnit


@cache
def _covered(gpcs: tuple[int, ...], cluster: int) -> int:
    return sum(size // cluster * cluster for size in gpcs)


@dataclass(frozen=True)
class Gpu:
    name: str
    wave_size: int
    instructions: tuple[MatrixInstruction, ...]
    sms: int  # or AMD's CUs
    shared_bytes: int  # for one workgroup
    registers: int  # 32-bit registers in an SM
    clock: float  # Hz, under load
    bandwidth: float  # bytes a second that a kernel can read from device memory
    fma_rate: int  # plain f32 multiply-adds that an SM finishes in a cycle
    async_copy: bool = False
    block_loads: bool = False
    buffer_loads: bool = False  # which give zeros out of bounds, and so need no branch
    direct_loads: bool = False  # of 16 bytes a lane, from a buffer into shared memory
    pair_types: tuple[DType, ...] = (f16,)  # that it has arithmetic for, two to a register
    converts_fp8: bool = False
    splits_f32: bool = False  # whether six bf16 products beat one of f32, and keep subnormal pieces
    max_cluster: int = 1
    gpcs: tuple[int, ...] = ()  # SMs in each; as cards differ, only what all have in common
    hopper: bool = False  # has TMA and wgmma
    chiplets: int = 1  # each with an L2 of its own; workgroups go to them round-robin
    flushes_subnormals: bool = False  # in its matrix instructions for 16-bit floats

    def sms_for(self, cluster: int) -> int:
        """The SMs that clusters of this size can cover at once. A cluster cannot span two GPCs."""
        if cluster <= 2:
            return self.sms // cluster * cluster
        return _covered(self.gpcs, cluster) * self.sms // sum(self.gpcs)

    def fits_at_once(self, groups: int, cluster: int) -> bool:
        """Whether so many workgroups surely get an SM each. On a chip with fewer SMs, the GPCs are a guess."""
        return (cluster <= 2 or self.sms == sum(self.gpcs)) and groups <= self.sms_for(cluster)

    def instruction_for(self, a: DType, b: DType | None = None) -> MatrixInstruction | None:
        return next((each for each in self.instructions if each.operands == (a, b or a)), None)

    def widest(self, instruction: MatrixInstruction, depth: int, *, may_repeat: bool) -> MatrixInstruction:
        """Of those that do the same, the one that takes the longest stretch of K that divides `depth`."""
        return instruction

    def scaled_instruction_for(self, a: DType, b: DType) -> ScaledInstruction | None:
        return None


@dataclass(frozen=True)
class Cpu:
    name: str
    triple: str
    model: str  # LLVM's name for the instruction set
    vector_bytes: int
    registers: int  # vector registers
    cache_bytes: int  # of second-level cache that a core can count on
    fma: bool = True
    converts_f16: bool = True
    masked_sizes: tuple[int, ...] = ()  # of the elements that one instruction can load under a mask
    needs: tuple[str, ...] = ()  # features of the processor, as LLVM names them
    slow_with: str | None = None  # a feature of processors that can run it, but do better without
    dots: tuple[DotInstruction, ...] = ()  # best first
    matrix_units: tuple[MatrixUnit, ...] = ()
    extends: str = ""  # the instruction set that it adds those to, whose tuning file it shares

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.size


Chip: TypeAlias = Gpu | Cpu
