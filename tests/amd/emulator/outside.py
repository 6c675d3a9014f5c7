"""The one door to tinygrad: it decodes an instruction, and says in LLVM's IR what the instruction does to a wave."""

import ctypes
import re
import sys
import tarfile
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from tilewright.targets.host.chips import HOST_TRIPLE
from tilewright.targets.host.loader import load
from tilewright.targets.llvm import Backend

ARCHIVE = "amd_emulator/tinygrad-a9069c177a9d.tar.xz"  # we use its private names, so no other commit will do


def architecture(chip):
    return {"gfx9": "cdna", "gfx11": "rdna3", "gfx12": "rdna4"}[chip[:-2]]


class Tinygrad:
    def __init__(self, archive, folder):
        with tarfile.open(archive) as packed:
            packed.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python 3.11.2 has none
            packed.extractall(folder)
        _mend_high_registers(folder / "test/mockgpu/amd/emu.py")
        sys.path.insert(0, str(folder))
        self._emu = emu = import_module("test.mockgpu.amd.emu")
        sys.path.append(sys.path.pop(0))  # it imports more later, but must not go on hiding Python's own `test`
        llvm = import_module("tinygrad.renderer.llvmir")

        class Renderer(llvm.CPULLVMRenderer):
            """It stops at the IR. tinygrad would compile that with the system's clang or LLVM, and we have our own."""

            def __init__(self):
                llvm.LLVMRenderer.__init__(self, import_module("tinygrad.helpers").Target("CPU", "LLVM", "x86_64"))
                self.compiler = import_module("tinygrad.device").Compiler()

            def supported_dtypes(self):
                """Without `half` it would convert in software, and flush subnormals."""
                return {*super().supported_dtypes(), import_module("tinygrad.dtype").dtypes.half}

        mock.patch.multiple(emu, Device={"CPU": SimpleNamespace(renderer=Renderer())}, get_runtime=_compiled).start()
        self.decode, self.constants = cache(emu.decode_inst), emu.F32_INLINE
        self.scalar_registers, self.end = emu.SGPR_COUNT, emu.ENDPGM_PC

    def behaviour(self, instruction, architecture):
        """A native function, and which of a wave's buffers it takes. It reads its operands from the code itself."""
        program, function = self._emu._get_runner(instruction.to_bytes(), architecture)
        return function, program.arg.globals


def _mend_high_registers(path):
    """On RDNA, a 16-bit instruction's v128 is the high half of v0. The emulator takes it for that on CDNA too."""
    tests = r"(?<=== 16)(?= and \(v\w+_reg >= |:  # src0 >= 384|:\n +vsrc1_hi)"
    source, count = re.subn(tests, " and ctx.wave_size == 32", path.read_text())
    assert count == 4
    path.write_text(source)


def _compiled(device, program):
    source = program.src[2].arg
    name = re.search(r"define void @(\w+)", source)[1]
    # tinygrad promises the alignment of its own buffers, and gives the address 0 as the start of global memory.
    source = source.replace("noalias align 32 ", "").replace("getelementptr inbounds", "getelementptr")
    source = source.replace("alwaysinline", "null_pointer_is_valid")
    (address,) = load(Backend(HOST_TRIPLE, "x86-64-v3").object_code(source), name)
    return ctypes.CFUNCTYPE(None)(address)
