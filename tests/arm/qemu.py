"""A target that runs Arm's machine code under qemu-user, a process for each launch."""

import shutil
import struct
import subprocess
import tempfile
from ctypes import memmove, string_at
from pathlib import Path

import pytest

from tilewright.targets.amd.linker import find_linker
from tilewright.targets.host.machine import SCRATCH_BYTES
from tilewright.targets.host.target import HostTarget
from tilewright.targets.launch import COUNTERS, WORKSPACE, Address, plain
from tilewright.targets.launcher.table import VALUE_WORDS, _block
from tilewright.targets.target import host_workspace

BASE, ROOM = 0x2000_0000, 1 << 26  # where the program keeps its image: the groups, the arguments, and the arrays
# `syscall` is these instructions: mov x8, x6; svc 0; ret. LLVM has no assembler for another processor's.
# The calls are mmap, read, write and exit.
PROGRAM = f"""
@code = constant [3 x i32] [i32 u0xAA0603E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text", align 4
@place = global ptr @code
@scratch = global [{SCRATCH_BYTES} x i8] zeroinitializer, align 4096
@cancelled = global i32 0
declare void @KERNEL(ptr, ptr, i64, i64, ptr)

define void @_start() {{
start:
  %syscall = load ptr, ptr @place
  %image = call ptr %syscall(i64 {BASE}, i64 {ROOM}, i64 3, i64 u0x32, i64 -1, i64 0, i64 222)
  %size = call i64 %syscall(i64 0, ptr %image, i64 {ROOM}, i64 0, i64 0, i64 0, i64 63)
  %groups = load i64, ptr %image
  %arguments = getelementptr i64, ptr %image, i64 1
  br label %turn
turn:
  %group = phi i64 [0, %start], [%next, %turn]
  call void @KERNEL(ptr %arguments, ptr @scratch, i64 %group, i64 %groups, ptr @cancelled)
  %next = add i64 %group, 1
  %more = icmp ult i64 %next, %groups
  br i1 %more, label %turn, label %end
end:
  call i64 %syscall(i64 1, ptr %image, i64 %size, i64 0, i64 0, i64 0, i64 64)
  call i64 %syscall(i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 93)
  unreachable
}}
"""


class Qemu(HostTarget):
    runs_tables = False

    def __init__(self, chip, processor):
        if not (shutil.which("qemu-aarch64") and find_linker()):
            pytest.skip("there is no qemu-aarch64 or no ld.lld: install the packages qemu-user and lld")
        super().__init__(chip)
        self._processor = processor

    def prepare(self, schedule, slots, hazards=(), detour=None):
        def run(values, stream):
            borrowed = host_workspace(schedule.workspace_bytes, schedule.counter_bytes)
            for launch in schedule.launches:
                self._launch(launch, dict(zip((*slots, WORKSPACE, COUNTERS), plain(values + borrowed), strict=True)))

        return run

    def _image(self, launch, parameters, at):
        """And for each slot, where its bytes are here and in the image."""
        slots, image, copies, moved = [*at], bytearray(4096), [], dict(at)
        for slot in slots:
            arrays = [each for each in launch.arguments.values() if isinstance(each, Address) and each.slot == slot]
            if ends := [each.offset + end for each in arrays for end in each.span]:
                image += b"\xff" * (64 + (at[slot] + min(ends) - len(image)) % 64)
                copies.append((at[slot] + min(ends), len(image), max(ends) - min(ends)))
                moved[slot] = BASE + len(image) - min(ends)
                image += string_at(*copies[-1][::2])
        layout, constants, patches, _ = _block(
            parameters, launch.arguments, {x: VALUE_WORDS * i for i, x in enumerate(slots)}
        )
        struct.pack_into(f"=q{layout}", image, 0, launch.groups, *constants)
        for offset, word, _ in patches:
            value, part = moved[slots[word // VALUE_WORDS]], word % VALUE_WORDS
            packed = (
                ("d", (value.real, value.imag)[part - 1])
                if part
                else ("q", value + struct.unpack_from("q", image, 8 + offset)[0])
            )
            struct.pack_into(packed[0], image, 8 + offset, packed[1])
        return image, copies

    def _launch(self, launch, at):
        binary = self.binary(launch.kernel)
        image, copies = self._image(launch, binary.parameters, at)
        with tempfile.TemporaryDirectory() as name:
            kernel, start, program, before, after = (
                Path(name, each) for each in ("k.o", "s.o", "program", "in", "out")
            )
            kernel.write_bytes(binary.code)
            start.write_bytes(self.backend.object_code(PROGRAM.replace("KERNEL", launch.kernel.name)))
            before.write_bytes(image)
            subprocess.run([find_linker(), "-static", start, kernel, "-o", program], check=True)
            with before.open("rb") as given, after.open("wb") as taken:
                subprocess.run(
                    ["qemu-aarch64", "-cpu", self._processor, program], stdin=given, stdout=taken, check=True
                )
            result = after.read_bytes()
        for address, place, size in copies:
            assert result[place - 64 : place] == image[place - 64 : place], "memory beside an array was written"
            if result[place : place + size] != image[place : place + size]:
                memmove(address, result[place : place + size], size)
