"""What a card does around the instructions: it loads a code object, starts waves, and holds them at barriers.

Registers and LDS start as NaN, workgroups run from last to first, and every access to global memory must lie in one of
the launch's arrays. Each instruction is complete before the next begins, so most missing waits go unseen.
"""

import re
import struct
from collections import Counter
from typing import NamedTuple

import numpy as np

from amd.code_objects import metadata
from amd.emulator import supplied
from amd.emulator.outside import architecture
from amd.emulator.waits import PendingWrites
from amd.emulator.wave import PC, POISON, Wave, lds_memory

_LOADABLE, _SYMBOLS = 1, 11  # a kind of segment, and of section
_USER_SGPRS = {"scratch": 4, "dispatch": 2, "queue": 2, "arguments": 2, "id": 2, "flat scratch": 2, "scratch size": 1}
_TTMP9, _MOST_INSTRUCTIONS = 117, 5_000_000  # RDNA 4 has the workgroup's number there; between a wave's barriers


class FaultError(Exception):
    pass


class Step(NamedTuple):
    name: str
    instruction: object
    size: int
    function: object
    buffers: tuple | None  # that the emulator's function takes; None for one that is supplied, and takes the wave
    accessed: int  # bytes of global memory, by each lane


def accessed_bytes(name):
    if found := re.search(r"dword(?:x(\d))?", name):
        return 4 * int(found[1] or 1)
    return 1 if "byte" in name else 2 if "short" in name else int((re.findall(r"_[biu](\d+)", name) or [32])[0]) // 8


class Emulator:
    """It counts the instructions that have run, and calls its `observers` with a wave and the step ahead of it."""

    def __init__(self, tinygrad, layouts):
        self.tinygrad, self.layouts, self.lds = tinygrad, layouts, lds_memory()
        self.observers, self.emulated, self.supplied = [], Counter(), Counter()

    def load(self, code):
        return Kernel(self, code)

    def step(self, code, chip):
        if known := supplied.undecodable(code, chip):
            self.supplied[known[0]] += 1
            return Step(known[0], None, *known[1:], None, 0)
        code, name = supplied.with_known_opcode(code, chip)
        instruction = self.tinygrad.decode(code, architecture(chip))
        name = name or (instruction.op if hasattr(instruction, "op") else instruction.opx).name.lower()
        accessed = accessed_bytes(name) if re.match(r"(global|buffer)_(load|store|atomic)|s_load", name) else 0
        ours = supplied.replacement(name, instruction, chip, self.layouts)
        (self.supplied if ours else self.emulated)[name] += 1
        behaviour = (ours, None) if ours else self.tinygrad.behaviour(instruction, architecture(chip))
        return Step(name, instruction, instruction.size(), *behaviour, accessed)


class Kernel:
    def __init__(self, emulator, code):
        self._emulator, self._metadata, self._steps = emulator, metadata(code), {}
        segments, sections, segment_size, segment_count, section_size, section_count = struct.unpack_from(
            "<QQ6x4H", code, 32
        )
        segments = [struct.unpack_from("<I4xQQ8xQQ", code, segments + i * segment_size) for i in range(segment_count)]
        self._image = np.zeros(max(address + size for _, _, address, _, size in segments) + 64, np.uint8)
        for kind, offset, address, stored, _ in segments:
            if kind == _LOADABLE:
                self._image[address : address + stored] = np.frombuffer(code, np.uint8, stored, offset)
        sections = [struct.unpack_from("<4xI16xQQ", code, sections + i * section_size) for i in range(section_count)]
        ((start, size),) = (each[1:] for each in sections if each[0] == _SYMBOLS)
        symbols = struct.iter_unpack("<4xB3xQQ", code[start : start + size])
        (descriptor,) = (address for kind, address, size in symbols if (kind & 15, size) == (1, 64))
        self._lds_bytes, self._scratch, entry, self._setup, self._wanted, preloaded = struct.unpack_from(
            "<II8xq28xIHH", self._image, descriptor
        )
        assert not preloaded
        self._base = self._image.ctypes.data
        self._entry = self._base + descriptor + entry

    def launch(self, groups, threads, block, spans):
        """`spans` are the ranges of addresses that it may touch."""
        arguments = np.full(self._metadata[".kernarg_segment_size"] + 64, 0xEE, np.uint8)
        arguments[: len(block)] = list(block)
        for each in self._metadata.get(".args", []):
            if (kind := each[".value_kind"]).startswith("hidden"):
                value = {"hidden_block_count_x": groups, "hidden_group_size_x": threads}.get(kind, 0)
                arguments[each[".offset"] :][: each[".size"]] = list(value.to_bytes(each[".size"], "little"))
        spans = np.array([*spans, *((x.ctypes.data, x.ctypes.data + x.size) for x in (self._image, arguments))])
        lds, width = self._emulator.lds[: 1 << 18].view(np.uint32), self._metadata[".wavefront_size"]
        for group in reversed(range(groups)):
            lds[:] = POISON
            waves = [self._wave(group, range(x, min(x + width, threads)), arguments) for x in range(0, threads, width)]
            with np.errstate(all="ignore"):
                while waves:
                    waves = [wave for wave in waves if self._run_to_barrier(wave, spans)]
            if (lds[-(-self._lds_bytes // 4) :] != POISON).any():
                raise FaultError(f"workgroup {group} wrote past its {self._lds_bytes} bytes of LDS")

    def _wave(self, group, threads, arguments):
        """With the registers that the kernel's descriptor asks for."""
        emulator, register = self._emulator, 0
        wave = Wave(emulator.tinygrad, self._metadata[".wavefront_size"], len(threads), emulator.lds, self._scratch)
        for bit, (what, count) in enumerate(_USER_SGPRS.items()):
            if self._wanted >> bit & 1:
                if what == "arguments":
                    wave.pairs[register // 2] = arguments.ctypes.data
                register += count
        wave.pending = PendingWrites(family := architecture(self._metadata["target"]))
        if family == "rdna4":
            wave.s[_TTMP9] = group
        elif self._setup >> 7 & 1:
            wave.s[self._setup >> 1 & 31] = group
        wave.v[0, : len(threads)], wave.pairs[PC // 2] = threads, self._entry
        return wave

    def _run_to_barrier(self, wave, spans):
        """Returns False if the wave ends first."""
        pairs, steps, observers, end = wave.pairs, self._steps, self._emulator.observers, self._emulator.tinygrad.end
        for _ in range(_MOST_INSTRUCTIONS):
            if (pc := pairs[PC // 2]) == end:
                return False
            if (step := steps.get(pc)) is None:
                code = self._image[pc - self._base :][:16].tobytes()
                step = steps[pc] = self._emulator.step(code, self._metadata["target"])
            for observe in observers:
                observe(wave, step)
            if step.accessed:
                _check_bounds(wave, step, spans)
            if step.name[0] != "v":
                wave.pending.follow(step.name, step.instruction)
            if step.buffers is None:
                step.function(wave)
                pairs[PC // 2] += step.size
            else:
                step.function(*[wave.buffers[each] for each in step.buffers])
            if step.name in ("s_barrier", "s_barrier_wait"):
                if wave.pending:
                    raise FaultError("a wave comes to a barrier without having waited for its writes to LDS")
                return True
        raise FaultError("a wave does not end")


def _check_bounds(wave, step, spans):
    if step.name.startswith("s_"):
        addresses = np.array([[wave.scalar_address(step.instruction)]])
        spans = (spans + np.array([0, 3])) // 4 * 4  # LLVM reads the whole word around a byte
    elif step.name.startswith("buffer"):
        addresses, in_range = wave.buffer_addresses(step.instruction)
        addresses = addresses[wave.active & in_range, None]
    else:
        addresses = wave.global_addresses(step.instruction)[wave.active, None]
    if not (inside := ((addresses >= spans[:, 0]) & (addresses + step.accessed <= spans[:, 1])).any(1)).all():
        raise FaultError(f"{step.name} touches {addresses[~inside][0, 0]:#x}, which is in none of the launch's arrays")
