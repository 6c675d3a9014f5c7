"""The instructions that the emulator lacks or gets wrong, written from AMD's ISA guides.

For these the check is not independent of us. The lane layouts of matrix instructions are still not ours: they come from
AMD's calculator, and those of gfx950 from the tables in Composable Kernel's tests.
"""

import csv
import ctypes
import re
from functools import cache, partial

import ml_dtypes
import numpy as np

from amd.emulator.wave import VECTOR

_CALCULATED = {"gfx90a": "cdna2", "gfx942": "cdna3", "gfx950": "cdna3", "gfx1100": "rdna3", "gfx1201": "rdna4"}
_GFX90A_OPCODES = {0x55: "v_mfma_i32_16x16x16i8", 0x67: "v_mfma_f32_16x16x16bf16_1k", 0x6E: "v_mfma_f64_16x16x4f64"}
_FACTORS = {"i8": np.int8, "iu8": np.int8, "f64": np.float64, "xf32": np.float32, "f16": np.float16}
_FACTORS |= {"bf16": ml_dtypes.bfloat16, "bf16_1k": ml_dtypes.bfloat16}
_F8F6F4 = (
    (ml_dtypes.float8_e4m3fn, 8),
    (ml_dtypes.float8_e5m2, 8),
    (ml_dtypes.float6_e2m3fn, 6),
    (ml_dtypes.float6_e3m2fn, 6),
    (ml_dtypes.float4_e2m1fn, 4),
)


def undecodable(code, chip):
    """The name, size and behaviour of an instruction that the emulator's tables lack, or else None."""
    word = int.from_bytes(code[:4], "little")
    opcode = word >> 18 & 0x7F
    if word >> 26 == 0b111000 and opcode in {"gfx90a": (40, 41, 62, 63), "gfx1100": (43, 44)}.get(chip, ()):
        return "buffer_inv", 8, _nothing
    return None


def with_known_opcode(code, chip):
    """gfx90a numbers its matrix instructions otherwise, but their fields lie alike. Returns its name too, if so."""
    word = int.from_bytes(code[:4], "little")
    if chip == "gfx90a" and word >> 23 == 0b110100111 and (name := _GFX90A_OPCODES.get(word >> 16 & 0x7F)):
        return code[:2] + bytes([code[2] & 0x80 | 0x4D]) + code[3:], name
    return code, None


def replacement(name, instruction, chip, layouts):
    """A function of a wave, or None where the emulator is right."""
    if re.fullmatch(r"buffer_(wbl2|inv)|global_(wb|inv)", name):  # it has no caches, and takes these for loads
        return _nothing
    if (
        re.fullmatch(r"global_atomic_add(_u32)?", name) and chip != "gfx1100"
    ):  # it knows only RDNA 3's bit for returning
        return partial(_atomic_add, instruction)
    if name == "ds_swizzle_b32":
        return partial(_swizzle, instruction)
    if name == "ds_bpermute_b32":  # it crashes where the address has high bits, which the hardware ignores
        return partial(_read_lanes, instruction)
    if name == "ds_read_b64_tr_b16":
        return partial(_read_transposed, instruction)
    if found := re.fullmatch(r"ds_load_(u8|i8|u16)_d16(_hi)?", name):  # it loses the register's other half
        dtype = {"u8": np.uint8, "i8": np.int8, "u16": np.uint16}[found[1]]
        return partial(_load_half, instruction, dtype, bool(found[2]))
    if found := re.match(r"v_cvt_pk_f32_(fp8|bf8)", name):
        return partial(_widen_pair, instruction, _fp8(found[1], chip))
    if name.endswith("f8f6f4"):  # it has no fp6 or fp4, and gives all of K one scale
        return partial(_scaled_product, instruction)
    if found := re.fullmatch(r"v_(mfma|wmma)_.*?(iu?8|f64|xf32|fp8|bf16_1k|b?f16|f32)", name):
        # It reads the others as f16 or as OCP's fp8, and WMMA's constant C as a register.
        unit, kind = found.groups()
        is_known = kind in ("f16", "bf16", "f32") or (chip, kind) in (("gfx950", "fp8"), ("gfx1100", "iu8"))
        if not is_known or (unit == "wmma" and instruction.src2.offset < VECTOR):
            return partial(_product, instruction, _FACTORS.get(kind) or _fp8(kind, chip), _places(layouts, chip, name))
    return None


def _nothing(wave):
    pass


def _fp8(kind, chip):
    fnuz = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
    return fnuz[kind] if chip == "gfx942" else _F8F6F4[kind == "bf8"][0]


def _atomic_add(instruction, wave):
    is_rdna4 = hasattr(instruction, "th")
    addresses, terms = (
        wave.global_addresses(instruction),
        wave.rows(getattr(instruction, "vsrc", 0) or instruction.data),
    )
    for lane in np.flatnonzero(wave.active):
        cell, term = ctypes.c_uint32.from_address(int(addresses[lane])), int(terms[0, lane])
        if instruction.th & 1 if is_rdna4 else instruction.sc0:
            wave.rows(instruction.vdst)[0, lane] = cell.value
        cell.value += term


def _swizzle(instruction, wave):
    pattern, lanes = instruction.offset1 << 8 | instruction.offset0, np.arange(wave.width)
    assert pattern < 1 << 15, "only the mode with three masks is supplied"
    sources = lanes & 32 | (lanes & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10
    _permute(wave, instruction.vdst, instruction.addr, sources)


def _read_lanes(instruction, wave):
    addresses = wave.rows(instruction.addr)[0] + np.uint32(instruction.offset1 << 8 | instruction.offset0)
    _permute(wave, instruction.vdst, instruction.data0, addresses // 4 % wave.width)


def _permute(wave, target, source, lanes):
    """A masked lane gives zero."""
    np.copyto(wave.rows(target)[0], (wave.rows(source)[0] * wave.active)[lanes], where=wave.active)


def _read_transposed(instruction, wave):
    """As AMD's own translator of gfx950's code has it."""
    assert wave.active.all()
    addresses = wave.rows(instruction.addr)[0] + np.uint32(instruction.offset1 << 8 | instruction.offset0)
    assert not (addresses % 8).any()
    lanes = np.arange(64)[:, None]
    halves = wave.lds.view(np.uint16)[addresses[(lanes & 48) + (lanes >> 2 & 3) + 4 * np.arange(4)] // 2 + lanes % 4]
    wave.rows(instruction.vdst, 2, instruction.acc)[:] = halves.view(np.uint32).T


def _load_half(instruction, dtype, is_high, wave):
    addresses = wave.rows(instruction.addr)[0][wave.active] + np.uint32(instruction.offset1 << 8 | instruction.offset0)
    halves = wave.rows(instruction.vdst)[0].view(np.uint16)[is_high::2]
    halves[wave.active] = wave.lds.view(dtype)[addresses // dtype().nbytes]


def _widen_pair(instruction, dtype, wave):
    if hasattr(instruction, "src0_sel"):  # SDWA, where 5 is the high half
        source, is_high = instruction.vsrc0.offset - VECTOR * instruction.s0, instruction.src0_sel == 5
    elif hasattr(instruction, "opsel") or wave.width == 64:
        source, is_high = instruction.src0.offset, getattr(instruction, "opsel", 0) & 1
    else:  # RDNA 4's short form names a register's high half by the top bit of its number
        is_high = instruction.src0.offset >= VECTOR + 128
        source = instruction.src0.offset - 128 * is_high
    pair = wave.elements(source, 1, dtype)[:, 2 * is_high :][:, :2].astype(np.float32)
    np.copyto(wave.rows(instruction.vdst, 2), pair.view(np.uint32).T, where=wave.active)


@cache
def _places(layouts, chip, name):
    """For A, B and D: the rows and the columns of the elements, by lane and register."""
    if name == "v_mfma_i32_16x16x64_i8":
        lanes, elements = np.indices((64, 16))
        a = np.array([lanes % 16, lanes // 16 * 16 + elements])
        return a, a[::-1], _places(layouts, chip, "v_mfma_i32_16x16x32_i8")[2]
    with open(layouts) as file:
        rows = [row for row in csv.DictReader(file) if (row["family"], row["instruction"]) == (_CALCULATED[chip], name)]
    held = {(row["matrix"], int(row["lane"])): [each.split(":") for each in row["elements"].split()] for row in rows}
    return [np.array([held[x, lane] for lane in range(len(rows) // 3)], int).transpose(2, 0, 1) for x in "ABD"]


def _product(instruction, dtype, places, wave):
    def matrix(operand, place, accumulating):
        whole = np.empty(place.max((1, 2)) + 1)
        whole[*place] = wave.elements(operand, place.shape[2] * np.dtype(dtype).itemsize // 4, dtype, accumulating)
        return whole

    files = getattr(instruction, "acc", 0)
    product = matrix(instruction.src0, places[0], files & 1) @ matrix(instruction.src1, places[1], files & 2)
    _accumulate(
        instruction, wave, product[*places[2]], {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)
    )


def _accumulate(instruction, wave, terms, dtype):
    count, accumulating = terms.shape[1] * dtype().nbytes // 4, getattr(instruction, "acc_cd", 0)
    assert instruction.src2.offset >= VECTOR or instruction.src2.offset == 128, "the only constant C is zero"
    sums = terms + wave.elements(instruction.src2, count, dtype, accumulating)
    sums = np.ascontiguousarray(sums.astype(np.int64) if dtype is np.int32 else sums).astype(dtype)
    wave.rows(instruction.vdst, count, accumulating)[:] = sums.view(np.uint32).T


def _scaled_product(instruction, wave):
    """A quarter of the wave has 32 neighbours along K, or two runs of 16 in fp8. It has the scales of the nth 32."""

    def matrix(operand, kind, accumulating, scale, byte):
        dtype, bits = _F8F6F4[kind]
        stream = np.unpackbits(wave.elements(operand, bits, np.uint8, accumulating), axis=1, bitorder="little")
        codes = np.packbits(stream.reshape(4, 16, 32, bits), axis=3, bitorder="little")[..., 0]
        values = codes.view(dtype).astype(float)
        values = values.reshape(4, 16, 2, 16).transpose(1, 2, 0, 3) if bits == 8 else values.transpose(1, 0, 2)
        scales = wave.elements(scale, 1, ml_dtypes.float8_e8m0fnu)[:, byte].astype(float).reshape(4, 16).T
        return (values.reshape(16, 4, 32) * scales[..., None]).reshape(16, 128)

    x = instruction
    assert x.abid == 1, "the scales are turned off"
    a = matrix(x.src0, x.cbsz, x.acc & 1, x.scale_src0, x.opsel & 1 | (x.opsel_hi & 1) << 1)
    b = matrix(x.src1, x.blgp, x.acc & 2, x.scale_src1, x.opsel >> 1 & 1 | x.opsel_hi & 2)
    _accumulate(x, wave, (a @ b.T).reshape(4, 4, 16).transpose(0, 2, 1).reshape(64, 4), np.float32)
