"""A wave's registers, laid out as the emulator has them."""

import ctypes
import mmap

import numpy as np

POISON = 0x7FC1FFFF  # a NaN in f32, and in both halves of f16 and of bf16
EXEC, PC, _SCRATCH_STRIDE, VECTOR = 126, 256, 259, 256  # places among the scalars; and v0 as an operand
_NO_RESERVE = 0x4000


def lds_memory():
    """The emulator reads LDS for masked lanes too, wherever their registers point. Untouched pages cost nothing."""
    return np.frombuffer(mmap.mmap(-1, 2**32 + 2**20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE), np.uint8)


def _aligned(*shape):
    block = np.full(np.prod(shape) + 16, POISON, np.uint32)
    return block[-block.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


class Wave:
    def __init__(self, tinygrad, width, lanes, lds, scratch):
        self.width, self.lds = width, lds
        self.s, self.v, self.a = _aligned(tinygrad.scalar_registers), _aligned(256, width), _aligned(256, width)
        self.s[106:] = 0
        self.s[128:209] = np.r_[0:65, -1:-17:-1].astype(np.uint32)  # inline constants lie among the registers
        self.s[list(tinygrad.constants)] = list(tinygrad.constants.values())
        self.s[_SCRATCH_STRIDE], self._scratch = scratch, _aligned(scratch * width // 4 + 16)
        self.pairs = memoryview(self.s[: PC + 2].view(np.uint64))
        self.pairs[EXEC // 2] = (1 << lanes) - 1
        places = (self.s, self.v, None, lds, self._scratch, self.a)  # global memory is the host's
        self.buffers = [ctypes.c_void_p(None if each is None else each.ctypes.data) for each in places]

    @property
    def active(self):
        return np.unpackbits(self.s[EXEC : EXEC + 2].view(np.uint8), count=self.width, bitorder="little").view(bool)

    def rows(self, operand, count=1, accumulating=False):
        """So many registers from an operand on, each as a row of lanes. A scalar or a constant fills its row."""
        first = getattr(operand, "offset", operand)
        if first >= VECTOR:
            return (self.a if accumulating else self.v)[first - VECTOR :][:count]
        scalars = self.s[first : first + count] if first < 128 else self.s[[first] * count]
        return scalars[:, None].repeat(self.width, 1)

    def elements(self, operand, count, dtype, accumulating=False):
        """The same as a row of elements for each lane."""
        return np.ascontiguousarray(self.rows(operand, count, accumulating).T).view(dtype)

    def global_addresses(self, instruction):
        """Of a global_ instruction, for each lane."""
        is_rdna4 = hasattr(instruction, "ioffset")
        vector, offset, bits = (
            (instruction.vaddr, instruction.ioffset, 24) if is_rdna4 else (instruction.addr, instruction.offset, 13)
        )
        offset -= (offset >> bits - 1) << bits
        if (scalar := instruction.saddr.offset) >= 124:  # "off"
            return self.elements(vector, 2, np.int64)[:, 0] + offset
        return self.rows(vector)[0].astype(np.int64) + (self.pairs[scalar // 2] + offset)

    def scalar_address(self, instruction):
        """Of an s_load_ instruction."""
        offset, bits = (instruction.ioffset, 24) if hasattr(instruction, "ioffset") else (instruction.offset, 21)
        offset -= (offset >> bits - 1) << bits
        if not getattr(instruction, "imm", True):  # on CDNA, the field may name a register
            offset = int(self.s[offset])
        if getattr(instruction, "soffset_en", instruction.soffset.offset < 124):
            offset += int(self.s[instruction.soffset.offset])
        return self.pairs[instruction.sbase.offset // 2] + offset

    def buffer_addresses(self, instruction):
        """Of a buffer_ instruction on a raw buffer, for each lane; and whether the lane is in the buffer's range."""
        low, high, size, _ = map(int, self.s[instruction.srsrc.offset :][:4])
        assert (high >> 16, instruction.idxen, instruction.soffset.offset) == (0, 0, 128), "it has a stride or a shift"
        offsets = self.rows(instruction.vaddr)[0].astype(np.int64) * instruction.offen + instruction.offset
        return offsets + (high << 32 | low), offsets < size
