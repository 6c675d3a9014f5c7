"""The instruction sets that CPU kernels are generated for, best first."""

import platform
import sys
from dataclasses import replace

from tilewright.targets.chips import Cpu
from tilewright.targets.host.dot_products import (
    BF16_512,
    PAIRS_128,
    PAIRS_256,
    PAIRS_512,
    SDOT,
    VNNI_256,
    VNNI_512,
    DotInstruction,
)
from tilewright.targets.host.matrix_units import AMX, MMLA

_SYSTEM = {"darwin": "apple-darwin", "win32": "pc-windows-msvc"}.get(sys.platform, "unknown-linux-gnu")
_X86, _ARM = f"x86_64-{_SYSTEM}", f"aarch64-{_SYSTEM}"
_V3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

HOST_TRIPLE = _ARM if platform.machine().lower() in ("aarch64", "arm64") else _X86


def _extended(chip: Cpu, name: str, feature: str, dot: DotInstruction) -> Cpu:
    return replace(chip, name=name, needs=(*chip.needs, feature), dots=(dot, *chip.dots))


_NEON = Cpu("neon", _ARM, "generic", 16, 32, cache_bytes=1 << 20)
_SSE2 = Cpu("sse2", _X86, "x86-64", 16, 16, cache_bytes=1 << 18, fma=False, converts_f16=False, dots=(PAIRS_128,))
_AVX2 = Cpu("avx2", _X86, "x86-64-v3", 32, 16, cache_bytes=1 << 19, masked_sizes=(4, 8), needs=_V3, dots=(PAIRS_256,))
_AVX512 = Cpu(
    "avx512", _X86, "x86-64-v4", 64, 32, cache_bytes=1 << 20, masked_sizes=(1, 2, 4, 8), needs=_V4, dots=(PAIRS_512,)
)
_AVX2_VNNI = _extended(_AVX2, "avx2_vnni", "avxvnni", VNNI_256)
_AVX512_VNNI = _extended(_AVX512, "avx512_vnni", "avx512vnni", VNNI_512)
# Intel's cores with AMX start a vdpbf16ps only every other cycle, which is half the speed of widening to f32.
_AVX512_BF16 = replace(_extended(_AVX512_VNNI, "avx512_bf16", "avx512bf16", BF16_512), slow_with="amx-bf16")
_AMX_NEEDS = (*_AVX512_VNNI.needs, "amx-tile", "amx-bf16", "amx-int8")
_AMX = replace(_AVX512_VNNI, name="amx", needs=_AMX_NEEDS, matrix_units=AMX, extends="avx512_vnni")
_NEON_MMLA = replace(
    _NEON, name="neon_mmla", needs=("dotprod", "bf16", "i8mm"), dots=(SDOT,), matrix_units=MMLA, extends="neon"
)

_ALL = _AMX, _AVX512_BF16, _AVX512_VNNI, _AVX512, _AVX2_VNNI, _AVX2, _SSE2, _NEON_MMLA, _NEON
CPUS = {chip.name: chip for chip in _ALL}
